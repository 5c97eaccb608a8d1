"""The flags that reranking adds to those of every training recipe."""

from dataclasses import dataclass
from typing import Literal

from engine.config import BELOW_ONE, JUDGES, NOT_NEGATIVE, POSITIVE, Lora, Options, flag
from engine.errors import UserError
from engine.rerank.losses import LOSSES
from engine.rerank.templates import Scoring
from engine.rerank.vision.parts import Vision
from engine.retrieval.groups import Lookup
from engine.retrieval.metrics import MEASURES, Metrics

LIST_SIZE = (lambda count: count in (0, 2, 3, 4, 5), "0, or 2 to 5")
LossName = Literal["softmax", "bce", "ranknet", "lambdaloss", "listnet", "listmle", "mse", "margin-mse", "kl"]


@dataclass(frozen=True, kw_only=True)
class Reranking(Vision, Scoring, Lora, Lookup, Options):
    """How a reranker learns, and how it is evaluated."""

    dropout: float | None = flag(0.0, "Overrides every dropout of model and adapter. None: the model's own.", BELOW_ONE)
    loss: LossName = flag("softmax", "mse, margin-mse and kl learn from a teacher's scores.")
    label_weight: float = flag(0.0, "Add this much of the softmax loss on the labels to kl.", NOT_NEGATIVE)
    temperature: float = flag(1.0, "Of kl.", POSITIVE)
    group_size: int = flag(8, "Candidates drawn for each query and epoch.", POSITIVE)
    sparse_backward: bool = flag(False, "Back-propagate a sample of the pairs, drawn by their gradients.")
    listwise: int = flag(0, "Also train on prompts that list up to this many candidates.", LIST_SIZE)
    score_listwise: int = flag(
        0, "In evaluation, order this many of the best by a listwise prompt.", LIST_SIZE, free=JUDGES
    )
    metrics: tuple[str, ...] = flag(MEASURES, "Measures, as ir-measures names them.", (bool, "given"), free=JUDGES)
    dev_queries: int | None = flag(None, "Evaluate on a fixed subset of this many queries.", POSITIVE, free=True)
    dev_depth: int | None = flag(
        None, "Evaluate on so many candidates a query, the retriever's best.", POSITIVE, free=True
    )
    default_data: str = flag("signature_search", "The set that stands in for --train.", free=True, hidden=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        Metrics(self.metrics)  # refuses a name that ir-measures does not know
        is_pointwise = self.loss in LOSSES and LOSSES[self.loss].pointwise  # a recipe may add losses of its own
        if self.group_size < 2 and not is_pointwise:
            raise UserError(f"--loss {self.loss} compares candidates, so --group-size must be 2 or more")
        if self.sparse_backward and self.dropout != 0:
            raise UserError("--sparse-backward runs a pair twice and needs the same score both times: use --dropout 0")
        if self.listwise and self.loss != "softmax":
            raise UserError("--listwise trains by a softmax over the numbers, so it needs --loss softmax")
        if (self.label_weight or self.temperature != 1) and self.loss != "kl":
            raise UserError("--label-weight and --temperature belong to --loss kl")
