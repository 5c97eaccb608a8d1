"""The flags that embedders add to those of every training recipe."""

from dataclasses import dataclass

from engine.config import BELOW_ONE, JUDGES, NOT_NEGATIVE, POSITIVE, Lora, Options, Settings, flag
from engine.errors import UserError
from engine.retrieval.groups import Lookup
from engine.retrieval.metrics import Metrics

MEASURES = ("nDCG@10", "RR@10", "R@100")
_WIDTHS = (lambda widths: all(width > 0 for width in widths) and len(set(widths)) == len(widths), "distinct, above 0")


@dataclass(frozen=True, kw_only=True)
class Prompts(Settings):
    """What an embedder reads before a text."""

    query_prompt: str | None = flag(None, "Before a query, such as 'query: '. None: the model's own.")
    document_prompt: str | None = flag(None, "Before a document, such as 'passage: '. None: the model's own.")


@dataclass(frozen=True, kw_only=True)
class Embedding(Prompts, Lora, Lookup, Options):
    """How an embedder learns, and how it is evaluated."""

    batch_size: int = flag(64, "Pairs a step, over all ranks. Each query is set against all their documents.", POSITIVE)
    dropout: float | None = flag(0.0, "Overrides every dropout of model and adapter. None: the model's own.", BELOW_ONE)
    group_size: int = flag(8, "Documents for each pair: its positive, then a draw of the query's negatives.", POSITIVE)
    one_positive: bool = flag(False, "An epoch draws one positive for each query, and does not use every pair.")
    scale: float | None = flag(None, "Multiplies similarities. None: 20, or 1 where they are unbounded.", POSITIVE)
    matryoshka: tuple[int, ...] = flag((), "Also train and evaluate the vectors' first so many dimensions.", _WIDTHS)
    distill: float = flag(0.0, "Add this much of the KL divergence from a teacher's scores.", NOT_NEGATIVE)
    temperature: float = flag(1.0, "Of --distill.", POSITIVE)
    metrics: tuple[str, ...] = flag(MEASURES, "Measures, as ir-measures names them.", (bool, "given"), free=JUDGES)
    dev_queries: int | None = flag(None, "Evaluate on a fixed subset of this many queries.", POSITIVE, free=True)
    dev_documents: int | None = flag(
        None, "Retrieve from this many documents: those that rows list, then a fixed subset.", POSITIVE, free=True
    )

    def experiment(self) -> str:
        """The run's name, apart from that of another recipe's run on the same model."""
        return f"embed-{super().experiment()}"

    def __post_init__(self) -> None:
        super().__post_init__()
        Metrics(self.metrics)  # refuses a name that ir-measures does not know
        if self.distill and self.group_size < 2:
            raise UserError("--distill compares a query's own documents, so --group-size must be 2 or more")
        if self.temperature != 1 and not self.distill:
            raise UserError("--temperature belongs to --distill; --scale is what sharpens the contrastive loss")
