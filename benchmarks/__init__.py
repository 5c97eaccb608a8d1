"""Each benchmark is one command that prints a table and writes JSON. docs/benchmarks.md has the figures."""

import os

os.environ.setdefault("USE_HUB_KERNELS", "NO")  # on CUDA, the stock contenders would download code and run it
