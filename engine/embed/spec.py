"""How a text becomes a vector, and two vectors a score: the settings that are saved with the weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from engine.errors import UserError
from engine.models.spec_file import SavedSpec
from engine.retrieval import pooled

import torch
from torch import Tensor
from torch.nn import functional as F

Kind = Literal["query", "document"]
SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")


@dataclass(frozen=True)
class Spec(SavedSpec):
    """All that decides the token ids and what is made of the states. Training, evaluation and export share it."""

    task = "embed"

    head: tuple[dict[str, Any], ...]  # the pooling and the layers around it, as `pooled.Head` takes them
    width: int  # of a vector: so many of the head's outputs are kept
    max_length: int
    query_prompt: str = ""  # a *prompt* goes before the text, or under a chat template is the system message
    document_prompt: str = ""
    similarity: str = "cosine"
    lengths: dict[str, int] = field(default_factory=dict)  # in place of `max_length`, by the kind of text
    lower_case: bool = False
    chat: str | None = None  # a message's content is "flat" or "structured"; None: the tokenizer's own frame
    chat_options: dict[str, Any] = field(default_factory=dict)
    other_prompts: dict[str, str] = field(default_factory=dict)  # by name; these two only pass to the export
    default_prompt_name: str | None = None

    def prompt(self, kind: Kind) -> str:
        """That of this kind of text."""
        return self.query_prompt if kind == "query" else self.document_prompt

    def as_prompt(self, instruction: str) -> str:
        """A row's instruction as a prompt. Before a text, it gets a space unless it ends in white space."""
        return instruction if self.chat or instruction[-1].isspace() else instruction + " "

    def limit(self, kind: Kind) -> int:
        """The most tokens of this kind of text."""
        return self.lengths.get(kind, self.max_length)

    @property
    def is_bounded(self) -> bool:
        """Whether scores lie in a narrow range, as they do between vectors of length 1."""
        return self.similarity == "cosine" or self.head[-1]["type"] == "Normalize"

    @property
    def default_scale(self) -> float:
        """What the loss multiplies scores by, unless it is told."""
        return 20.0 if self.is_bounded else 1.0

    def widths(self, shorter: Sequence[int]) -> list[int]:
        """That of the whole vector, and then the others that `--matryoshka` names."""
        if max(shorter, default=0) > self.width:
            raise UserError(f"--matryoshka {max(shorter)} is more than the {self.width} dimensions of the vectors")
        return sorted({self.width, *shorter}, reverse=True)

    def scores(self, queries: Tensor, documents: Tensor, width: int | None = None) -> Tensor:
        """[queries, documents], higher for the more alike. With `width`, by so many of the first dimensions."""
        queries = queries[:, :width]
        documents = documents[:, :width]
        is_shortened = width is not None and width < self.width
        if self.similarity == "cosine" or (is_shortened and self.is_bounded):  # a cut takes a unit vector's length away
            queries = F.normalize(queries, dim=1)
            documents = F.normalize(documents, dim=1)
        if self.similarity in ("cosine", "dot"):
            return queries @ documents.T
        return -torch.cdist(queries, documents, p=2 if self.similarity == "euclidean" else 1)

    def summary(self) -> str:
        """One line for the screen."""
        pooling = " + ".join(pooled.modes(self.head)) + " pooling"
        layers = [pooling if one["type"] == "Pooling" else one["type"] for one in self.head]
        prompts = f"prompts {self.query_prompt!r} and {self.document_prompt!r}"
        return ", ".join([*layers, self.similarity, prompts + (" in the chat template" if self.chat else "")])


def saved_spec(folder: Path | None) -> Spec | None:
    """The one that was saved in `folder`, if any was."""
    saved = Spec.saved_fields(folder)
    return Spec(**saved) if saved else None
