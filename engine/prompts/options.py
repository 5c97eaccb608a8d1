"""The flags that prompt tuning adds to those of every training recipe."""

from dataclasses import dataclass
from typing import Literal

from engine.config import JUDGES, POSITIVE, Options, Settings, flag
from engine.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Prompting(Settings):
    """The prompt's kind and size."""

    kind: Literal["plain", "residual", "combine"] = flag("plain", "How the prompt is built from what trains.")
    n_tokens: int = flag(20, "The prompt's length.", POSITIVE)
    init_text: str | None = flag(None, "Start from this text, repeated to length. None: sampled vocabulary.")
    mlp_size: int = flag(128, "residual: the width of the bottleneck.", POSITIVE)
    n_comb_tokens: int = flag(32, "combine: the vectors that each token is a sum of.", POSITIVE)
    pretrained_prompts: tuple[str, ...] = flag((), "combine: mix these adapters' prompts instead.", path=True)
    temperature: float | None = flag(None, "combine: weigh by a softmax at this temperature. None: freely.", POSITIVE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.pretrained_prompts or self.temperature) and self.kind != "combine":
            raise UserError("--pretrained-prompts and --temperature need --kind combine")
        if self.init_text and self.kind == "combine":
            raise UserError("--init-text needs --kind plain or residual")

    def experiment(self) -> str:
        """This run's name within its project."""
        if getattr(self, "full", False):
            return "full"
        name = f"{self.kind}-{self.n_tokens}"
        if self.kind == "residual":
            return f"{name}-mlp{self.mlp_size}"
        if self.pretrained_prompts:
            return f"{name}-mix{len(self.pretrained_prompts)}"
        if self.kind == "combine":
            return f"{name}-comb{self.n_comb_tokens}"
        return name


@dataclass(frozen=True, kw_only=True)
class PromptTuning(Prompting, Options):
    """All flags of a recipe that tunes a prompt."""

    label_words: tuple[str, ...] = flag((), "Text to text: a word for each class in sorted order, or LABEL=WORD.")
    max_target_length: int = flag(64, "Longest target, and longest generated text.", POSITIVE)
    metrics: tuple[str, ...] = flag((), "accuracy, f1, mcc, exact_match, or FILE.py:FUNCTION.", free=JUDGES)
