"""Tables of one or two texts with a label or a target, and their token ids."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine import files, log
from engine.batches import Piece
from engine.data import index, sets, stdlib
from engine.data.values import BadRow, as_id, as_number, as_text, first_key, is_number, shown
from engine.distributed import World
from engine.errors import UserError
from engine.models import Source

TEXT = ("text", "sentence", "text1", "sentence1", "premise", "question1", "question", "source", "input")
SECOND = ("text2", "sentence2", "hypothesis", "question2", "text_2", "sentence")
LABEL = ("label", "category", "class", "intent", "labels", "is_duplicate", "gold_label")
TARGET = ("target", "output", "answer", "summary")
_WHICH = "can't tell what the columns are: add a header, or --columns text=2 label=1"
MOST_CLASSES = 1000


def _label(value: Any) -> str:
    """1, 1.0 and "1" are one class, and so are true and TRUE."""
    text = as_id(str(value) if isinstance(value, bool) else value, "the label")
    if text.lower() in ("true", "false"):
        return text.lower()
    if text.isdigit() or not is_number(text):
        return text
    return str(int(number)) if (number := as_number(text, "the label")).is_integer() else text.replace(",", ".")


def _convert(record: Any) -> dict[str, Any]:
    if isinstance(record, list):
        if len(record) not in (2, 3) or (is_number(record[0]) and (len(record) == 3 or not is_number(record[1]))):
            raise BadRow(_WHICH)
        record = dict(zip(("text", "text2", "label") if len(record) == 3 else ("text", "label"), record, strict=True))
    first = "question" if "question" in record and "text" not in record else first_key(record, TEXT)
    answer = first_key(record, ("target", *LABEL, *TARGET))
    second = first_key(record, [key for key in (*SECOND, "answer") if key not in (first, answer)])
    if first is None or answer is None:
        raise BadRow(f"no text and label among the fields {shown(list(record))}: name them with --columns text=FIELD …")
    texts = [as_text(record[key], key) for key in (first, second) if key]
    return {"texts": texts} | (
        {"label": _label(record[answer])} if answer in LABEL else {"target": as_text(record[answer], answer)}
    )


def read(sources: Sequence[str], cfg: Any, world: World, name: str, train: index.Rows | None = None) -> index.Rows:
    """A dev set is read against `train`, whose classes are all that it may have."""
    known = train.facts["classes"] if train is not None else None

    def fill(builder: index.Builder) -> None:
        classes, kinds = set(), [] if known is None else ["label" if known else "target"]

        def take(record: Any, place: str) -> None:
            row = _convert(record)
            kinds[:] = kinds or ["label" if "label" in row else "target"]
            if kinds[0] not in row:
                raise BadRow(f"the other rows have a {kinds[0]}, and this one does not")
            if known and row["label"] not in known:
                raise BadRow(f"the label {row['label']!r} is not in the training data")
            classes.update([row["label"]] if "label" in row else [])
            if isinstance(record, list) and len(classes) > max(20, 0.9 * len(builder.tags)) and " " in row["label"]:
                raise UserError(f"{place}: the last column holds texts, not labels, so it {_WHICH}")
            if len(classes) > MOST_CLASSES:
                raise UserError(f"{place}: over {MOST_CLASSES} labels; if they are texts, use --columns target=FIELD")
            builder.recognised(
                place.rpartition(":")[0], f"{'two texts' if row['texts'][1:] else 'a text'} and a {kinds[0]}"
            )
            builder.add(row, place, key=row["texts"])

        for source in sources:
            builder.read(source, {*TEXT, *SECOND, *LABEL, *TARGET}, take)
        builder.facts["classes"] = sorted(classes, key=float if all(c.lstrip("-").isdigit() for c in classes) else None)

    rows = world.host_first(lambda: index.index(sources, cfg, "dev" if train else "train", fill, known))
    classes = rows.facts["classes"]
    rows.report(name, f"{len(rows):,} examples" + f", {len(classes)} classes" * bool(classes))
    return rows


def load(cfg: Any, world: World) -> tuple[index.Rows, dict[str, index.Rows]]:
    """The training set and the dev sets; without `--train`, whether a docstring is a class's or a function's."""
    return sets.load(
        cfg,
        world,
        lambda paths, name, train: read(paths, cfg, world, name, train),
        lambda: stdlib.embedded(stdlib.class_or_function, {"train": 800, "dev": 200}),
    )


class Encoder:
    """A piece's data is (ids, type ids, answer): a class's number for an encoder, else the target's ids."""

    def __init__(self, source: Source, classes: list[str], cfg: Any) -> None:
        self.tokenizer, self.classes, self.to_text = source.tokenizer, classes, source.config.is_encoder_decoder
        self.n_tokens, self.max_target = 0 if cfg.full else cfg.n_tokens, cfg.max_target_length
        self.max_length = cfg.max_length
        if self.max_length - self.n_tokens <= len(self.tokenizer.frames[2]):
            raise UserError(f"--n-tokens {cfg.n_tokens} leaves no room for text within --max-length {self.max_length}")
        if not self.to_text and source.is_decoder:
            raise UserError(f"--model {source.name} is a causal LM: prompts are tuned for T5, BART and encoders")
        if not classes and (cfg.label_words or not self.to_text):
            raise UserError("the data has targets, which only T5 and BART write: for classes, --columns label=target")
        if not self.to_text and cfg.label_words:
            raise UserError(f"--model {source.name} only classifies: --label-words needs T5 or BART")
        if len(classes) == 1:
            raise UserError(f"every training row has the label {classes[0]!r}")
        named = dict(word.split("=", 1) for word in cfg.label_words if "=" in word)
        self.words = [named.get(label) for label in classes] if named else list(cfg.label_words) or classes
        if len(self.words) != len(classes) or None in self.words:
            raise UserError(f"--label-words needs a word, or LABEL=WORD, for each of {', '.join(classes)}")
        self.word_ids = (
            [self.tokenizer.framed([word], self.max_target)[0] for word in self.words] if self.to_text else []
        )
        if len({tuple(ids) for ids in self.word_ids}) < len(self.word_ids):
            raise UserError("two classes have the same tokens: give them other --label-words")
        self.settings = {"task": "prompt", "classes": classes, "label_words": self.words, "max_length": self.max_length}
        self.fingerprint = files.digest(self.settings)[:16]

    def save(self, folder: Path) -> None:
        (folder / "zeroloop.json").write_text(files.to_json(self.settings))

    def cost(self, row: dict[str, Any]) -> float:
        return min(self.n_tokens + sum(map(len, row["texts"])) / 4, self.max_length)

    def encode(self, row: dict[str, Any]) -> list[Piece]:
        ids, types, removed = self.tokenizer.framed(row["texts"], self.max_length - self.n_tokens)
        if "label" in row:
            number = self.classes.index(row["label"])
            answer = self.word_ids[number] if self.to_text else [number]
        else:
            answer, _, more = self.tokenizer.framed([row["target"]], self.max_target)
            removed += more
            if self.tokenizer.stock.unk_token_id in answer:
                log.warn_once("some targets hold characters that the model has no token for, and can't write")
        counts = {"tokens": len(ids) + self.n_tokens, "rows cut": int(removed > 0), "tokens cut": removed}
        return [Piece((ids, types, answer), (1, len(ids) + self.n_tokens), len(answer), counts=counts)]

    def show(self, row: dict[str, Any]) -> None:
        (ids, _, answer), decode = self.encode(row)[0].data, self.tokenizer.stock.decode
        log.say(
            f"\nthe first example:\n{decode(ids)}\n\nits answer: {decode(answer) if self.to_text else row['label']}"
        )
