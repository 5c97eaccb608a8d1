"""Notices, one progress bar, and tables. Only rank 0 prints."""

import functools
import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import ClassVar

from tqdm import tqdm

_BAR = "{desc} {percentage:3.0f}%|{bar}| {n}/{total} [{remaining} left{postfix}]"
_LINE = "{desc} {n}/{total}{postfix}, {remaining} left"
_LINE_SECONDS = 30


def is_main() -> bool:
    """Whether this is rank 0, which prints for the job."""
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    """Print once for the whole job, above any progress bar."""
    if is_main():
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        with suppress(OSError):  # a closed terminal must not end the run
            tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()


def warn(text: str) -> None:
    """`say`, marked as a warning."""
    say(f"warning: {text}")


say_once = functools.cache(say)
warn_once = functools.cache(warn)


def counted(number: int, noun: str) -> str:
    """Such as "1 query" or "2,000 queries"."""
    plural = noun.removesuffix("y") + "ies" if noun.endswith("y") else noun + "s"
    return f"{number:,} {noun if number == 1 else plural}"


def _cell(value: object, form: str) -> str:
    return format(value, form) if isinstance(value, float) else str(value)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Rows as aligned text, the first column to the left."""
    cells = [[_cell(value, ".4f") for value in row] for row in rows]
    first_width, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = ("  ".join([first.ljust(first_width), *map(str.rjust, rest, widths)]) for first, *rest in cells)
    return "\n".join(map(str.rstrip, lines))


def records(rows: Sequence[Mapping[str, object]]) -> str:
    """A table with a column for each key that any row has."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[_cell(row.get(key, ""), ".4g") for key in columns] for row in rows]
    return table([columns, *cells])


class Progress:
    """tqdm's bar on a terminal, and a line every 30 seconds in a log file. A nested one shows on the outer bar."""

    outer: ClassVar["tqdm | None"] = None

    def __init__(self, label: str, total: int, start: int = 0) -> None:
        self.label = label
        self.total = total
        self.start = start
        self.done = start
        self.began = time.monotonic()
        self.printed = self.began
        self.bar = None
        if is_main() and sys.stdout.isatty() and Progress.outer is None:
            self.bar = tqdm(
                desc=label, total=total, initial=start, file=sys.stdout, leave=False, bar_format=_BAR, smoothing=0
            )
            Progress.outer = self.bar

    def advance(self, count: int = 1, note: str = "") -> None:
        """Count work as done. In a log file, a `note` also gets a line at the first and the last unit."""
        self.done += count
        outer = Progress.outer
        if self.bar is not None:
            self.bar.set_postfix_str(note, refresh=False)
            self.bar.update(count)
        elif outer is not None:
            outer.set_postfix_str(f"{self.label} {self.done}/{self.total}")
        elif time.monotonic() - self.printed > _LINE_SECONDS or (note and self.done in (self.start + 1, self.total)):
            self._print_line(note)

    def _print_line(self, note: str) -> None:
        self.printed = time.monotonic()
        elapsed = self.printed - self.began
        options = {"prefix": self.label, "postfix": note, "initial": self.start, "bar_format": _LINE}
        say(tqdm.format_meter(self.done, self.total, elapsed, **options))

    def restart_clock(self) -> None:
        """Leave start-up time out of the estimate of the time left."""
        if self.done == self.start:
            self.began = time.monotonic()
            if self.bar is not None:
                self.bar.start_t = time.time()

    def close(self) -> None:
        """Take the bar off the screen."""
        if self.bar is not None:
            self.bar.close()
            self.bar = None
            Progress.outer = None
