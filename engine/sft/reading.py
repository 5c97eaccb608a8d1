"""From the files that the flags name to checked, indexed rows."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from engine import files
from engine.config import Options
from engine.data import index, sets
from engine.data.index import Rows
from engine.data.values import BadRow
from engine.distributed import World
from engine.errors import Doubt
from engine.models.text import Tokenizer
from engine.sft.format import ChatFormat
from engine.sft.messages import Record
from engine.sft.options import Chat
from engine.sft.rows import NAMES, TEXTS, Converted

MAX_LENGTH = 2048  # of a row, where the config has none
# From a record of one's own to one in any format that we know. It may raise BadRow.
Reshape = Callable[[Record], Record]


class _Checked(NamedTuple):
    converted: Converted
    doubts: list[Doubt]


def chat_format(tokenizer: Tokenizer, settings: Chat, inherited: dict[str, str] | None = None) -> ChatFormat:
    """The format that the settings ask for. `inherited` is as for `ChatFormat`."""
    return ChatFormat(tokenizer, settings, inherited)


def _reshaped(record: Any, reshape: Reshape) -> Record:
    if not isinstance(record, dict):
        raise BadRow("the row has no named fields: add a header")
    try:
        reshaped = reshape(record)
    except KeyError as error:
        raise BadRow(f"{reshape.__name__} finds no {error} in it") from None
    for name in reshaped if reshaped is not record else ():
        record.get(name)  # a field that is handed on counts as read
    return reshaped


def data_format(chat: ChatFormat, reshape: Reshape | None = None, max_length: int | None = None) -> sets.Format:
    """Conversations and texts. A set's `facts["has conversations"]` says if any row is a conversation."""

    def prepare(record: Any, place: str) -> _Checked:
        converted = chat.convert(_reshaped(record, reshape) if reshape else record)
        doubts = [doubt for row in converted.rows for doubt in chat.check(row, max_length)]
        if converted.format == TEXTS:
            doubts += chat.check_seam(converted.rows[0], "--columns question=prompt answer=completion")
        return _Checked(converted, doubts)

    def fill(builder: index.Builder, sources: Sequence[str]) -> None:
        def take(checked: _Checked, place: str) -> None:
            for doubt in checked.doubts:
                builder.doubt(place, doubt)
            builder.recognised(place.rpartition(":")[0], checked.converted.format)
            for row in checked.converted.rows:
                builder.add(row, place)
                builder.facts["has conversations"] |= "messages" in row

        builder.prose = True
        builder.facts["has conversations"] = False
        for source in sources:
            builder.read(source, NAMES, take, convert=prepare)

    stock = chat.tokenizer.stock
    key = (chat.fingerprint, stock.name_or_path, len(stock), max_length, _code_of(reshape) if reshape else None)
    return sets.Format(fill, key)


def _code_of(reshape: Reshape) -> tuple[str, str]:
    """The index is cached, and must be made anew when the recipe that reshapes its records is edited."""
    return reshape.__qualname__, files.file_digest(Path(inspect.getfile(reshape)))


def load(cfg: Options, world: World, chat: ChatFormat, reshape: Reshape | None = None) -> tuple[Rows, dict[str, Rows]]:
    """Collective. The training set and the dev sets; without `--train`, docstrings from the standard library.

    A row whose prompt fills `--max-length` is a bad one.
    """
    return sets.load(cfg, world, data_format(chat, reshape, cfg.max_length or MAX_LENGTH), "docstrings")
