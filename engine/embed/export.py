"""An embedder's part of `zeroloop export`: the files with which sentence-transformers loads it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from engine import distributed, models
from engine.checkpoint import probe as live
from engine.config import Model
from engine.embed import layout
from engine.embed.data import query_of
from engine.embed.embedder import Embedder
from engine.embed.inputs import Text
from engine.embed.spec import Spec
from engine.models import card, export
from engine.retrieval import pooled, probe
from engine.retrieval.groups import Group

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel


def is_embedder(model: str | Path, world: distributed.World | None = None, **loading: Any) -> bool:
    """Whether it is a checkpoint or an export of an embedder, or sentence-transformers saved it as one.

    What is no folder is fetched from the hub, with the flags of `Model` in `loading`.
    """
    if Path(model).is_dir():
        return layout.describes_embedder(Path(model))
    source = models.fetch(Model(model=str(model), **loading), world or distributed.alone("cpu"))
    return layout.describes_embedder(source.folder)


class _Probe(probe.RetrievalProbe):
    """A sequence for each query, and then one for each distinct document."""

    def __init__(self, ours: Embedder, groups: Sequence[Group], trust_remote_code: bool) -> None:
        self.spec = ours.spec
        self.groups = groups
        documents = list(dict.fromkeys(doc.text for group in groups for doc in group.docs))
        self.places = {text: at for at, text in enumerate(documents, len(groups))}
        texts = [*map(query_of, groups), *(Text(text, "document") for text in documents)]
        self.sequences = list(map(ours.encoder.tokens, texts))
        self.rows = torch.cat([ours.vectors.of(groups, "query"), ours.vectors.of(documents, "document")])
        self.auto_class = pooled.auto_class(ours.source)
        self.head = ours.spec.head
        self.trust_remote_code = trust_remote_code

    def row(self, output: Tensor) -> Tensor:
        return output[: self.spec.width]

    def scores(self, rows: Tensor) -> list[Tensor]:
        scores = []
        for at, group in enumerate(self.groups):
            documents = rows[[self.places[doc.text] for doc in group.docs]]
            scores.append(self.spec.scores(rows[at, None], documents)[0])
        return scores

    def compared(self, rows: Tensor) -> Sequence[Tensor]:
        """The vectors themselves, scaled: the tolerance is for outputs of about 1, and a unit vector's are far less."""
        return list(rows / self.rows.abs().max())


def job(checkpoint: str | Path, for_onnx: Sequence[Group] = (), **settings: Any) -> export.Job:
    """The export of an embedder.

    `for_onnx` has the candidates to check it on, if it is to have ONNX graphs. `settings` are those of `Embedder`.
    """
    ours = Embedder(checkpoint, distributed.alone("cpu"), for_export=True, **export.EXACT, **settings)
    trust_remote_code = bool(settings.get("trust_remote_code"))

    def finish(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        tokenizer.model_max_length = ours.spec.max_length
        tokenizer.padding_side = "right"  # on the left, padding would move the positions of some models
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.save_pretrained(folder)
        head = ours.vectorizer.weightless_head
        if head is None:  # it goes into folders of its own
            head = model.get_submodule(pooled.ATTRIBUTE)
            delattr(model, pooled.ATTRIBUTE)
        layout.write(folder, ours.spec, head)
        return model

    checked = _Probe(ours, for_onnx or probe.samples(), trust_remote_code)
    repeat = partial(live.outputs, ours.vectorizer)
    return export.Job(ours.source, ours.vectorizer.model, checked, _usage(ours.spec), finish, repeat)


def _usage(spec: Spec) -> str:
    paragraphs = [
        "Load it with `sentence_transformers.SentenceTransformer`, and call `encode_query` and `encode_document`; or "
        f"with `engine.embed.Embedder`. Its vectors have {spec.width} dimensions, and their similarity is "
        f"{spec.similarity}. A stock tokenizer gives other ids where a text holds a special token."
    ]
    for kind, prompt in (("query", spec.query_prompt), ("document", spec.document_prompt)):
        if prompt:
            paragraphs.append(f"The prompt of a {kind}, which those calls add, is:\n\n{card.block(prompt)}")
    return "\n\n".join(paragraphs)
