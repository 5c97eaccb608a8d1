"""Data that can be read, but perhaps not as it was meant. It is refused, unless `--accept` names the doubt."""

from typing import Literal, NamedTuple

Kind = Literal[
    "header-guess",
    "ids-as-texts",
    "left-out",
    "long-prompts",
    "loose-names",
    "no-template",
    "odd-labels",
    "raw-cells",
    "special-tokens",
    "swift-labels",
    "template",
    "unknown-characters",
    "unread-fields",
]


class Doubt(NamedTuple):
    """What is doubtful, and how to say something else."""

    kind: Kind
    problem: str
    remedy: str

    @property
    def refusal(self) -> str:
        """The message for one who has not accepted it."""
        return f"{self.problem}: {self.remedy}, or give --accept {self.kind}"
