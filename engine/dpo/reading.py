"""From the files that the flags name to checked, indexed pairs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from engine.config import Options
from engine.data import index, sets
from engine.data.index import Rows
from engine.distributed import World
from engine.dpo import pairs
from engine.dpo.encoder import PairEncoder
from engine.errors import Doubt
from engine.models import Source


class _Checked(NamedTuple):
    converted: pairs.Converted
    doubts: list[Doubt]
    is_cut: bool


def data_format(source: Source, encoder: PairEncoder) -> sets.Format:
    """Preference pairs. A set's `facts["has conversations"]` says if any pair is a conversation."""

    def prepare(record: Any, place: str) -> _Checked:
        converted = pairs.convert(record)
        doubts, is_cut = encoder.check(converted.pair)
        if converted.format == pairs.TEXTS:
            for side in pairs.SIDES:
                doubts += encoder.chat.check_seam(converted.pair[side], "--columns question=prompt")
        return _Checked(converted, list(dict.fromkeys(doubts)), is_cut)

    def fill(builder: index.Builder, sources: Sequence[str]) -> None:
        def take(checked: _Checked, place: str) -> None:
            format, pair = checked.converted
            for doubt in checked.doubts:
                builder.doubt(place, doubt)
            builder.add(pair, place)
            builder.recognised(place.rpartition(":")[0], format)
            builder.facts["has conversations"] |= "messages" in pair["chosen"]
            if checked.is_cut:
                builder.warn(place, f"an answer is cut at {encoder.sides.max_length} tokens, which --max-length sets")

        builder.facts["has conversations"] = False
        for path in sources:
            builder.read(path, pairs.NAMES, take, convert=prepare)

    # Which pairs fit depends on the tokenizer too.
    return sets.Format(fill, (encoder.fingerprint, source.fingerprint), "pair")


def load(cfg: Options, world: World, source: Source, encoder: PairEncoder) -> tuple[Rows, dict[str, Rows]]:
    """Collective. The training set and the dev sets; without `--train`, docstrings from the standard library."""
    return sets.load(cfg, world, data_format(source, encoder), "moods")
