"""Which task a model's folder is for, and that task's predictor."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from engine import distributed, models
from engine.config import Model, dashed
from engine.data.index import Builder, Rows
from engine.dpo import prediction as chat
from engine.embed import prediction as embed
from engine.embed.layout import describes_embedder
from engine.errors import UserError
from engine.models import spec_file
from engine.models.adapters import refuse_run_folder
from engine.prompts import prediction as prompt
from engine.rerank import prediction as rerank
from engine.rerank.export import is_reranker
from engine.serving.request import Request

Record = dict[str, Any] | list[Any]  # a row as a file has it: a list where a table has no header
Prediction = dict[str, Any]


class Predictor(Protocol):
    """One task's reading and predicting. It loads no weights until the rows are read."""

    names: set[str]  # the columns by which a table's header is known

    def read(self, record: Record, place: str, builder: Builder) -> Any:
        """What to predict for, as JSON. It raises BadRow, and passes over any labels."""

    def predict(self, inputs: Sequence[Any], rows: Rows) -> Iterator[Prediction]:
        """One prediction for each of `inputs`, in order. `rows` is the index that holds them and their pictures."""


_PREDICTORS: dict[str, Callable[..., Predictor]] = {
    "rerank": rerank.Predictor,
    "prompt": prompt.Predictor,
    "chat": chat.Predictor,
    "embed": embed.Predictor,
}
_ONLY_FOR = {"max_new_tokens": "chat", "parse_special_tokens": "chat", "embed_as": "embed", "image_root": "rerank"}


def task_of(model: str | Path, trust_remote_code: bool = False, allow_pickle: bool = False) -> str:
    """rerank, embed, prompt, or for anything else chat. What is no folder is fetched from the hub."""
    folder = Path(model)
    refuse_run_folder(folder)
    if not folder.is_dir():
        named = Model(model=str(model), trust_remote_code=trust_remote_code, allow_pickle=allow_pickle)
        folder = models.fetch(named, distributed.alone("cpu")).folder
    if spec_file.task_of(folder) == "prompt":
        return "prompt"
    if describes_embedder(folder):
        return "embed"
    return "rerank" if is_reranker(folder) else "chat"


def predictor(request: Request) -> Predictor:
    """That of `--task`, or of the checkpoint's own."""
    task = request.task or task_of(request.checkpoint, request.trust_remote_code, request.allow_pickle)
    given = {name: getattr(request, name) for name in _ONLY_FOR if getattr(request, name) is not None}
    for name in given:
        only = _ONLY_FOR[name]
        if task != only:
            raise UserError(f"{dashed(name)} is for the task {only}, and that of {request.checkpoint} is {task}")
    return _PREDICTORS[task](request.checkpoint, **given, **request.loading)
