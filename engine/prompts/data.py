"""The sets that a prompt is tuned on, and their token ids."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from engine import files, log
from engine.batches import Piece
from engine.config import Options
from engine.data import index, sets
from engine.distributed import World
from engine.errors import Doubt, UserError
from engine.models import Source, spec_file
from engine.prompts import reading
from engine.prompts.options import PromptTuning

Row = dict[str, Any]  # `texts`, and a `label` or a `target` unless it is to be predicted


def data_format(train: index.Rows | None = None) -> sets.Format:
    """Texts with a label or a target. A dev set is given `train`, and may have only its classes."""
    known = {key: train.facts[key] for key in ("classes", "declared")} if train else None

    def fill(builder: index.Builder, sources: Sequence[str]) -> None:
        reading.Reader(builder, known).read(sources)

    def details(rows: index.Rows) -> list[str]:
        return [f"{len(rows.facts['classes'])} classes"] if rows.facts["classes"] else []

    return sets.Format(fill, known, details=details)


def load(cfg: Options, world: World) -> tuple[index.Rows, dict[str, index.Rows]]:
    """The training set and the dev sets; without `--train`, whether a docstring is a class's or a function's."""
    return sets.load(cfg, world, data_format(), "class_or_function", dev_format=data_format)


class Encoded(NamedTuple):
    """An example as the model takes it."""

    ids: list[int]
    types: list[int]
    answer: list[int]  # for an encoder the class's number, else the ids of the target or of the class's word


def _label_words(classes: list[str], given: Sequence[str]) -> list[str]:
    """A word for each class, from `--label-words`: in the classes' order, or as LABEL=WORD."""
    named = dict(word.split("=", 1) for word in given if "=" in word)
    if not named:
        words = list(given) or classes
    elif named.keys().isdisjoint(classes):  # by the numbers that a data set's named classes have
        words = [named[str(number)] for number in range(len(classes)) if str(number) in named]
        words = [] if any(label.isdecimal() for label in classes) else words
    else:
        words = [named[label] for label in classes if label in named]
    if len(words) != len(classes):
        raise UserError(f"--label-words needs a word, or LABEL=WORD, for each of {', '.join(classes)}")
    return words


class Encoder:
    """Turns rows into token ids. With no `classes`, the rows have targets."""

    def __init__(self, source: Source, classes: list[str], cfg: PromptTuning) -> None:
        self.tokenizer = source.tokenizer
        self.classes = classes
        self.to_text = source.config.is_encoder_decoder  # whether the model writes its answer
        self.n_tokens = 0 if cfg.full else cfg.n_tokens
        assert cfg.max_length is not None, "the recipe has not resolved --max-length"
        self.max_length = cfg.max_length
        self.accepts_unknown = "unknown-characters" in cfg.accept
        self.max_target = cfg.max_target_length
        self._check(source, has_label_words=bool(cfg.label_words))
        self.words = _label_words(classes, cfg.label_words)
        self.word_ids = [self._target(word)[0] for word in self.words] if self.to_text else []
        if len(set(map(tuple, self.word_ids))) < len(self.word_ids):
            raise UserError("two classes have the same tokens: give them other --label-words")
        self.settings = {"task": "prompt", "classes": classes, "label_words": self.words, "max_length": self.max_length}
        self.fingerprint = files.digest(self.settings)[:16]

    def _check(self, source: Source, has_label_words: bool) -> None:
        if self.max_length - self.n_tokens <= len(self.tokenizer.frames[2]):
            raise UserError(f"--n-tokens {self.n_tokens} leaves no room for text within --max-length {self.max_length}")
        if not self.to_text and source.is_decoder:
            raise UserError(f"--model {source.name} is a causal LM: prompts are tuned for T5, BART and encoders")
        if not self.classes and (has_label_words or not self.to_text):
            raise UserError("the data has targets, which only T5 and BART write: for classes, --columns label=target")
        if not self.to_text and has_label_words:
            raise UserError(f"--model {source.name} only classifies: --label-words needs T5 or BART")
        if len(self.classes) == 1:
            raise UserError(f"every training row has the label {self.classes[0]!r}")

    def require_writable(self, rows: index.Rows) -> None:
        """Refuse targets with a character that the model has no token for, as T5 has none for a brace."""
        unknown = self.tokenizer.stock.unk_token_id
        places = {char: at for char, at in rows.facts["characters"].items() if unknown in self.tokenizer.text(char)}
        if places and not self.accepts_unknown:
            problem = f"the model has no token for {' '.join(list(places)[:10])}, so it can't write these targets"
            doubt = Doubt("unknown-characters", problem, "choose another --model")
            raise UserError(f"{next(iter(places.values()))}: {doubt.refusal}")

    def _target(self, text: str) -> tuple[list[int], int]:
        """Its ids, and how many tokens were cut."""
        ids, _, cut = self.tokenizer.framed([text], self.max_target)
        return ids, cut

    def save(self, folder: Path) -> None:
        """Write the settings that an input must be built with."""
        spec_file.write(folder, "prompt", self.settings | {"max_target_length": self.max_target})

    def cost(self, row: Row) -> float:
        """An estimate of the row's tokens."""
        return min(self.n_tokens + sum(map(len, row["texts"])) / 4, self.max_length)

    def prefetch(self, rows: list[Row]) -> None:
        """Tokenise their texts at once."""
        self.tokenizer.prefetch_texts(text for row in rows for text in row["texts"])

    def encode(self, row: Row) -> "list[Piece[Encoded]]":
        """The row as one piece."""
        ids, types, cut = self.tokenizer.framed(row["texts"], self.max_length - self.n_tokens)
        if "label" in row:
            number = self.classes.index(row["label"])
            answer = self.word_ids[number] if self.to_text else [number]
        elif "target" not in row:
            answer = [0]  # a piece with none would count as filler
        else:
            answer, cut_from_target = self._target(row["target"])
            cut += cut_from_target
            if self.tokenizer.stock.unk_token_id in answer:
                log.warn_once("some targets hold characters that the model has no token for, and can't write")
        length = self.n_tokens + len(ids)
        counts = {"tokens": length, "rows cut": int(cut > 0), "tokens cut": cut}
        return [Piece(Encoded(ids, types, answer), (1, length), len(answer), counts=counts)]

    def show(self, row: Row) -> None:
        """Print the row as the model sees it."""
        (piece,) = self.encode(row)
        decode = self.tokenizer.stock.decode
        answer = decode(piece.data.answer) if self.to_text else row["label"]
        log.say(f"\nan example:\n{decode(piece.data.ids)}\n\nits answer: {answer}")
