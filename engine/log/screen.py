"""What people see: notices, one progress bar, tables. Only rank 0 prints."""

import functools
import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from tqdm import tqdm


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    if is_main():
        with suppress(OSError):  # a closed terminal must not cost the run
            tqdm.write(text)
            sys.stdout.flush()


def warn(text: str) -> None:
    say(f"warning: {text}")


warn_once = functools.cache(warn)


def table(rows: Sequence[Sequence[Any]]) -> str:
    """Rows as aligned text, the first column to the left."""
    cells = [[f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells)


def records(rows: Sequence[Mapping[str, Any]]) -> str:
    """A table with a column for each key that any row has."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[f"{v:.4g}" if isinstance(v := row.get(key, ""), float) else v for key in columns] for row in rows]
    return table([columns, *cells])


class Progress:
    """A bar on a terminal, and a plain line every half minute in a log file. An inner one borrows the outer's bar."""

    outer: ClassVar[Any] = None

    def __init__(self, label: str, total: int, start: int = 0) -> None:
        self.label, self.total, self.start, self.done = label, total, start, start
        self.began = self.printed = time.monotonic()
        self.bar = None
        if is_main() and sys.stdout.isatty() and Progress.outer is None:
            layout = "{desc} {percentage:3.0f}%|{bar}| {n}/{total} [{remaining} left{postfix}]"
            self.bar = Progress.outer = tqdm(
                desc=label, total=total, initial=start, file=sys.stdout, leave=False, bar_format=layout, smoothing=0
            )

    def advance(self, count: int = 1, note: str = "") -> None:
        self.done += count
        now = time.monotonic()
        if self.bar is not None:
            self.bar.set_postfix_str(note, refresh=False)
            self.bar.update(count)
        elif Progress.outer is not None:
            Progress.outer.set_postfix_str(f"{self.label} {self.done}/{self.total}")
        elif now - self.printed > 30 or (note and self.done in (self.start + 1, self.total)):
            left = tqdm.format_interval((now - self.began) * (self.total - self.done) / (self.done - self.start))
            say(", ".join(filter(None, [f"{self.label} {self.done}/{self.total}", note, f"{left} left"])))
            self.printed = now

    def restart_clock(self) -> None:
        """What came before the first unit of work says nothing about the time left."""
        if self.done == self.start:
            self.began = time.monotonic()
            if self.bar is not None:
                self.bar.start_t = time.time()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = Progress.outer = None
