"""An embedder's part of `zeroloop export`: the files with which sentence-transformers loads it."""

from pathlib import Path
from typing import Any

from engine import distributed, models
from engine.config import Model, Options
from engine.embed import layout
from engine.embed.embedder import Embedder
from engine.embed.inputs import Text
from engine.embed.model import auto_class, load_base, load_head
from engine.embed.spec import Spec
from engine.models import card, on_disk
from engine.models.export import Job
from engine.retrieval import pooled

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

_QUERIES = ("how do bees make honey", "what is the capital of France?")
_DOCUMENTS = ("Bees turn nectar into honey.", "Paris is the capital of France", "def add(a, b):\n    return a + b")


def is_embedder(model: str | Path, world: distributed.World | None = None, **loading: Any) -> bool:
    """Whether it is a checkpoint or an export of an embedder, or sentence-transformers saved it as one.

    What is no folder is fetched from the hub, with the flags of `Model` in `loading`.
    """
    if Path(model).is_dir():
        return layout.describes_embedder(Path(model))
    source = models.fetch(Model(model=str(model), **loading), world or distributed.alone("cpu"))
    return layout.describes_embedder(source.folder)


class _MayBeLarge(Embedder):
    """Its weights stay on disk where they would not fit in memory."""

    def _load_base(self, cfg: Options) -> PreTrainedModel:
        with on_disk.in_fp32(self.source, cfg.quantize) as readable:
            return load_base(readable, self.spec, cfg)


def embedder(checkpoint: str, **settings: Any) -> Job:
    """The export of an embedder. `settings` are those of `Embedder`."""
    ours = _MayBeLarge(checkpoint, distributed.alone("cpu"), precision="fp32", fast=False, **settings)
    trust_remote_code = bool(settings.get("trust_remote_code"))
    texts = [Text(text, "query") for text in _QUERIES] + [Text(text, "document") for text in _DOCUMENTS]
    expected = torch.cat([ours.vectors.of(_QUERIES, "query"), ours.vectors.of(_DOCUMENTS, "document")])
    size = expected.abs().max()  # the check takes outputs to be about 1 or more, and a unit vector's are far less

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

    def outputs(folder: Path) -> Tensor:
        stock = models.pretrained(auto_class(ours.source), folder, trust_remote_code=trust_remote_code)
        head = load_head(folder, ours.spec)
        vectors = []
        for tokens in map(ours.encoder.tokens, texts):
            types = {} if tokens.types is None else {"token_type_ids": torch.tensor(tokens.types)[None]}
            states = stock(input_ids=torch.tensor(tokens.ids)[None], **types).last_hidden_state
            read = torch.tensor(tokens.read)
            vectors.append(head(states[0, read], pooled.Stretches(torch.tensor([len(read)]), read)))
        return torch.cat(vectors)[:, : ours.width] / size

    return Job(ours.source, ours.vectorizer.model, expected / size, outputs, _usage(ours.spec), finish)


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
