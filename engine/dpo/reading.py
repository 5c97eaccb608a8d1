"""From the files that the flags name to checked, indexed pairs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from engine.config import Options, Reading
from engine.data import index, sets, stdlib
from engine.data.doubts import Doubt
from engine.data.index import Rows
from engine.distributed import World
from engine.dpo import embedded, pairs
from engine.dpo.encoder import PairEncoder
from engine.models import Source
from engine.sft import rows as sft_rows


class _Checked(NamedTuple):
    converted: pairs.Converted
    doubts: list[Doubt]
    is_cut: bool


def read(
    sources: Sequence[str],
    settings: Reading,
    world: World,
    source: Source,
    encoder: PairEncoder,
    name: str = "train",
    split: str = "train",
) -> Rows:
    """Collective. One set's pairs, which are reported under `name`. `facts["has conversations"]` says if any is one."""

    def prepare(record: Any, place: str) -> _Checked:
        converted = pairs.convert(record)
        doubts, is_cut = encoder.check(converted.pair)
        if converted.format == pairs.TEXTS:
            for side in pairs.SIDES:
                doubts += encoder.chat.check_seam(converted.pair[side], "--columns question=prompt")
        return _Checked(converted, list(dict.fromkeys(doubts)), is_cut)

    def fill(builder: index.Builder) -> None:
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

    # Which pairs fit depends on the tokenizer and on SFT's code too.
    key = (encoder.fingerprint, source.fingerprint, index.code_digest(sft_rows.convert))
    rows = world.host_first(lambda: index.index(sources, settings, split, fill, *key))
    rows.report(name, f"{len(rows):,} pairs")
    return rows


def load(cfg: Options, world: World, source: Source, encoder: PairEncoder) -> tuple[Rows, dict[str, Rows]]:
    """Collective. The training set and the dev sets; without `--train`, docstrings from the standard library."""

    def read_set(paths: Sequence[str], name: str, train: Rows | None) -> Rows:
        return read(paths, cfg, world, source, encoder, name, "train" if train is None else "dev")

    return sets.load(cfg, world, read_set, lambda: stdlib.embedded(embedded.moods, embedded.SIZES), "pairs")
