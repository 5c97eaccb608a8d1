"""What a server needs to know of an export, read from its folder, and what we say about serving it there."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine import distributed, models
from engine.config import Model
from engine.embed import layout
from engine.embed.spec import Spec as EmbedderSpec
from engine.models.spec_file import read_json
from engine.rerank.spec import Spec, saved_spec
from engine.retrieval import pooled, probe, sbert

from transformers import AutoTokenizer, PreTrainedTokenizerBase

QUERY = probe.QUERIES[0]
DOCUMENTS = probe.DOCUMENTS[:2]


class CannotServe(Exception):
    """Why a server would refuse the model, or give other results than it does. The text is a whole sentence."""


@dataclass(frozen=True)
class Instructions:
    """Shell commands that start a server from within the export's folder, and one that asks it."""

    start: Sequence[str]
    ask: str
    note: str = ""


@dataclass(frozen=True)
class Embedding:
    """How an embedder makes a vector."""

    spec: EmbedderSpec
    is_shortened: bool  # whether its vectors are only the start of what its head gives

    @property
    def max_length(self) -> int:
        """In tokens."""
        return self.spec.max_length

    @property
    def normalises(self) -> bool:
        """Whether the vectors have length 1."""
        return self.spec.head[-1]["type"] == "Normalize"

    @property
    def has_prompts(self) -> bool:
        """Whether anything goes before a query or a document."""
        return bool(self.spec.query_prompt or self.spec.document_prompt)

    @property
    def texts(self) -> list[str]:
        """A query and a document, as a server must be given them."""
        return [self.spec.query_prompt + QUERY, self.spec.document_prompt + DOCUMENTS[0]]

    @property
    def note(self) -> str:
        """What a client must do."""
        duties = []
        if self.has_prompts:
            duties.append("Put the prompts before queries and documents yourself, as this request does.")
        if self.spec.lower_case:
            duties.append("Send all texts in lower case.")
        if self.is_shortened:
            duties.append(f"Keep the first {self.spec.width} dimensions of each vector.")
        return " ".join(duties)

    def pooling(self, may_follow: Sequence[str] = ("Normalize",)) -> str:
        """cls, mean or lasttoken, which all servers have. Any other, or a layer that may not follow it, is refused."""
        if self.spec.chat:
            raise CannotServe("It would not put plain texts into this model's chat template.")
        for at, layer in enumerate(self.spec.head):
            is_known = layer["type"] in (may_follow if at else ("Pooling",))
            if not is_known or layer["config"].get("use_residual"):
                raise CannotServe(f"It would not apply this model's {layer['type']} layer as it was trained.")
        mode, *more = pooled.modes(self.spec.head)
        if more or mode not in ("cls", "mean", "lasttoken"):
            raise CannotServe("It does not pool as this model does.")
        if self.has_prompts and not pooled.pooling(self.spec.head).get("include_prompt", True):
            raise CannotServe("It would pool the prompt's tokens too, which this model leaves out.")
        return mode


@dataclass(frozen=True)
class Exported:
    """A chat model, unless it has a `reranker`'s spec or an `embedding`."""

    folder: Path
    config: Mapping[str, Any]  # config.json
    tokenizer: PreTrainedTokenizerBase
    reranker: Spec | None
    embedding: Embedding | None

    @property
    def model_type(self) -> str:
        """As transformers names it."""
        return self.config["model_type"]

    @property
    def dtype(self) -> str:
        """That of the weights, in which the export was checked, as torch names it."""
        return self.config.get("dtype") or "float32"

    @property
    def query(self) -> str:
        """A reranker's query, as a server must be given it."""
        return (self.reranker.query_prefix if self.reranker else "") + QUERY

    @property
    def query_note(self) -> str:
        """What a reranker's client must know."""
        return "" if self.query == QUERY else " Put the prefix before each query yourself, as this request does."


def read(folder: Path, trust_remote_code: bool = False) -> Exported:
    """The export in `folder`."""
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    reranker = saved_spec(folder)
    embedding = None
    if not reranker and layout.describes_embedder(folder):
        source = models.fetch(Model(model=str(folder), trust_remote_code=trust_remote_code), distributed.alone("cpu"))
        embedding = Embedding(layout.read(source), "truncate_dim" in sbert.model_config(folder))
    config = read_json(folder / "config.json")
    return Exported(folder, config, tokenizer, Spec(**reranker) if reranker else None, embedding)


def curl(port: int, path: str, body: Mapping[str, Any]) -> str:
    """The command that posts `body` to a server on this host."""
    data = shlex.quote(json.dumps(body))
    return f"curl http://127.0.0.1:{port}{path} -H 'Content-Type: application/json' \\\n    -d {data}"


def ask_chat_model(port: int, model: Exported) -> str:
    """A request in OpenAI's form."""
    if not model.tokenizer.chat_template:
        return curl(port, "/v1/completions", {"prompt": "Bees make honey by", "max_tokens": 32, "temperature": 0})
    return curl(port, "/v1/chat/completions", {"messages": [{"role": "user", "content": QUERY}], "temperature": 0})
