"""The flags of `zeroloop compare`."""

from dataclasses import dataclass

from engine.config import POSITIVE, Device, Model, flag
from engine.embed.options import Prompts
from engine.rerank.templates import Scoring
from engine.retrieval.groups import Sources
from engine.retrieval.metrics import MEASURES, Metrics


@dataclass(frozen=True, kw_only=True)
class Comparing(Prompts, Scoring, Device, Sources, Model):
    """What to compare on. A flag that says how a model is loaded holds for both sides."""

    model: str = flag("", "The sides name the models.", hidden=True)
    data: tuple[str, ...] = flag((), "Judged queries: qrels, a BEIR folder, or labelled candidates.", (bool, "given"))
    out: str | None = flag(None, "Write an HTML page here.")
    metrics: tuple[str, ...] = flag(
        MEASURES, "Measures, as ir-measures names them. The first picks the queries that are shown.", (bool, "given")
    )
    depth: int | None = flag(None, "Judge each side on so many documents a query, its retriever's best.", POSITIVE)
    base: str | None = flag(None, "Where the adapters' base model is now. None: where it was in training.")

    def __post_init__(self) -> None:
        super().__post_init__()
        Metrics(self.metrics)  # refuses a name that ir-measures does not know
