"""What `engine.data.containers` had."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from engine.data import containers, jsons, sources
from engine.data.jsons import MAX_DEPTH
from engine.data.sources import HUB
from engine.data.tables import Record

__all__ = ["HUB", "MAX_DEPTH", "records"]


def records(
    source: str, names: Collection[str], split: str, watch: Callable[[Any], None], prose: bool = False
) -> Iterator[Record]:
    """(line or row number, record). `watch` is told of every file that is read."""
    for path in sources.expand(source, split).paths:
        watch(path)
        for number, record in containers.read(Path(path), containers.Hints(names, split, prose=prose)):
            yield number, jsons.parse(record) if isinstance(record, str) else record
