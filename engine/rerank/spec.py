"""How a query and a document become a model's input and its score: the settings that are saved with the weights."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.models.spec_file import SavedSpec

# The fields of a template; any other brace is text. At {break}, tokenising starts anew.
FIELD = re.compile(r"\{(instruction|query|query_pictures|documents?|break)\}")


@dataclass(frozen=True)
class Spec(SavedSpec):
    """All that decides the token ids, and what is read of the model. Training, evaluation and export share it."""

    task = "rerank"

    scorer: str
    max_length: int
    template: str | None = None  # None: the tokenizer's own frame for a pair
    instruction: str = ""
    answers: tuple[int, ...] = ()  # token ids of yes and no
    listwise: str | None = None  # the template that lists several documents
    numbers: tuple[int, ...] = ()  # token ids of 1 to 5
    max_query_length: int | None = None
    image_tokens: int | None = None
    without_instruction: str | None = None  # stands in for `template` where there is no instruction
    trimmed: tuple[str, ...] = ()  # the fields whose text loses the white space at its ends
    query_prefix: str = ""  # goes before the query where there is no template
    head: tuple[dict[str, Any], ...] = ()  # the layers after a bare backbone, as `pooled.Head` takes them
    spares_query: bool = False  # without `max_query_length`, a query keeps whatever room its document leaves
    stock_truncation: bool = False  # a pair that fits is whole, and the rest are cut as published rerankers cut them

    @property
    def caps_every_query(self) -> bool:
        """Whether a long query is cut even where its pair fits."""
        return bool(self.max_query_length) or not self.spares_query


def saved_spec(folder: Path | None) -> dict[str, Any]:
    """The fields of the `Spec` that was saved in `folder`, or {} where there is none."""
    return Spec.saved_fields(folder)


@dataclass(frozen=True)
class Prompt:
    """A template with what belongs to it. The fields are those of `Spec`, but that the answers are still words."""

    template: str | None
    instruction: str = ""
    answers: tuple[str, ...] = ("yes", "no")
    without_instruction: str | None = None
    trimmed: tuple[str, ...] = ()
    query_prefix: str = ""
