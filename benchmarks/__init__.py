"""Each benchmark is one command that prints a table and writes JSON. docs/benchmarks.md has the figures."""
