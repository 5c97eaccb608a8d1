"""The default job's data: code search."""

import random
from collections.abc import Iterator
from typing import Any

from engine.data import stdlib

SIZES = {"train": 800, "dev": 200}


def code_search(split: str, rng: random.Random) -> Iterator[dict[str, Any]]:
    """A summary, against its function and others of the same module."""
    negatives = 3 if split == "train" else 9
    for functions in map(stdlib.short_functions, stdlib.modules(split)):
        for function in functions:
            others = sorted({other.code for other in functions} - {function.code})
            if len(others) >= negatives:
                yield {"query": function.summary, "pos": [function.code], "neg": rng.sample(others, negatives)}
