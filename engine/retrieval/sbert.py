"""The files with which sentence-transformers describes a model, read and written without that library.

Its models are a transformer and then a chain of *modules*, each in a folder of its own: none after a classifier,
`LogitScore` after a causal LM, and the layers of a `pooled.Head` after a bare backbone.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine import files, models
from engine.checkpoint import store
from engine.errors import UserError
from engine.models.loading import LoadConfig
from engine.models.spec_file import read_json
from engine.retrieval import pooled

import jinja2
import torch
from torch import Tensor
from transformers import PreTrainedModel

EMBEDDER = "SentenceTransformer"
RERANKER = "CrossEncoder"

_MODULES = "modules.json"
_MODEL_CONFIG = "config_sentence_transformers.json"
_TRANSFORMER_CONFIG = "sentence_bert_config.json"
_WEIGHTS = "model.safetensors"

_PACKAGES = {  # where sentence-transformers 6 keeps each module's class
    "Transformer": "base.modules.transformer",
    "LogitScore": "cross_encoder.modules.logit_score",
    "Pooling": "sentence_transformer.modules.pooling",
    "Dense": "base.modules.dense",
    "LayerNorm": "sentence_transformer.modules.layer_norm",
    "Dropout": "sentence_transformer.modules.dropout",
    "Normalize": "base.modules.normalize",
}
# Up to its version 5 the library has a switch for each pooling mode. Servers read that form too.
_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# Arguments of the tokenizer's call that leave the ids of a pair that fits as they are.
_ONLY_SHAPE = {"max_length", "truncation", "padding", "padding_side", "pad_to_multiple_of", "return_tensors"}
_ONLY_SHAPE |= {"logits_to_keep", "restore_suffix"}


@dataclass(frozen=True)
class Task:
    """What the transformer is loaded for, which of its outputs is taken, and under which name that is handed on."""

    name: str
    output: str
    feature: str

    def calls(self, message_format: str | None) -> dict[str, Any]:
        """The settings that say how it is called: with a text, and given a format with messages too."""
        call = {"method": "forward", "method_output_name": self.output}
        modalities = {"text": call, "message": call | {"format": message_format}} if message_format else {"text": call}
        return {"modality_config": modalities, "module_output_name": self.feature}


CLASSIFIER = Task("sequence-classification", "logits", "scores")
CAUSAL = Task("text-generation", "logits", "causal_logits")
MULTIMODAL = Task("any-to-any", "logits", "causal_logits")
BACKBONE = Task("feature-extraction", "last_hidden_state", "token_embeddings")


@dataclass(frozen=True)
class Module:
    """One link of the chain. `type` is the name of a stock class, and any other class's whole path."""

    type: str
    config: dict[str, Any] = field(default_factory=dict)
    folder: Path = Path()


@dataclass(frozen=True)
class Pipeline:
    """What a model's files say."""

    task: Task
    transformer: dict[str, Any]  # its settings
    chain: list[Module]
    model_config: dict[str, Any]

    def _call_options(self, *names: str) -> dict[str, Any]:
        by_name = self.transformer.get("processing_kwargs") or {}
        return {key: value for name in names for key, value in by_name.get(name, {}).items()}

    @property
    def tokenizer_options(self) -> set[str]:
        """The arguments of the tokenizer's call that could change the ids of a text that fits."""
        return self._call_options("common", "text").keys() - _ONLY_SHAPE

    @property
    def chat_options(self) -> dict[str, Any]:
        """The same for `apply_chat_template`, with their values."""
        return {name: value for name, value in self._call_options("chat_template").items() if name not in _ONLY_SHAPE}

    def forced_length(self, as_messages: bool) -> int | None:
        """A length in the call's own arguments, which overrides every other."""
        in_chat = self._call_options("chat_template").get("max_length") if as_messages else None
        return in_chat or self._call_options("common", "text").get("max_length")

    @property
    def prompts(self) -> dict[str, str]:
        """By name."""
        return {name: text or "" for name, text in (self.model_config.get("prompts") or {}).items()}

    def head(self, result: str) -> tuple[dict[str, Any], ...]:
        """The chain as `pooled.Head` takes it. Refuses one that it can't run, or that does not end in `result`."""
        layers = tuple({"type": module.type, "config": module.config} for module in self.chain)
        if result == "sentence_embedding":  # stored fingerprints hold an embedder's pooling in this form
            layers = tuple(_with_modes(layer) if layer["type"] == "Pooling" else layer for layer in layers)
        pooled.Head(layers)  # raises for a layer that it lacks
        poolings = sum(module.type == "Pooling" for module in self.chain)
        if poolings != 1:
            raise UserError(f"it has {poolings} Pooling modules, and needs one")
        _check_chain(self.chain, result)
        return layers


def model_config(folder: Path) -> dict[str, Any]:
    """The settings of the model as a whole."""
    return read_json(folder / _MODEL_CONFIG)


def model_type(folder: Path) -> str | None:
    """The library's class that saved the model in `folder`, if it did."""
    if not read_json(folder / _MODULES, list):
        return None
    return model_config(folder).get("model_type", EMBEDDER)


@contextmanager
def refusing(start: str) -> Iterator[None]:
    """Whatever is wrong with the files that the block reads becomes one refusal, which begins with `start`."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{start}: its files lack the setting {error}") from None
    except UserError as error:
        raise UserError(f"{start}: {error}") from None


def read(folder: Path, tasks: Sequence[Task]) -> Pipeline:
    """The files in `folder`, whose transformer must be loaded for one of `tasks`."""
    transformer, *chain = _modules(folder)
    if transformer.type != "Transformer" or transformer.folder != folder:
        raise UserError(f"its first module is a {transformer.type} in {transformer.folder}, not the model itself")
    name = transformer.config.get("transformer_task", BACKBONE.name)
    task = next((known for known in tasks if known.name == name), None)
    if task is None:
        raise UserError(f"its transformer's task is {name}")
    for call in (transformer.config.get("modality_config") or {}).values():
        if (call["method"], call["method_output_name"]) != ("forward", task.output):
            raise UserError(f"it takes {call['method_output_name']} of the transformer, and not {task.output}")
    return Pipeline(task, transformer.config, chain, model_config(folder))


def _modules(folder: Path) -> list[Module]:
    """The transformer and the chain after it, as the files in `folder` list them."""
    found = []
    for entry in read_json(folder / _MODULES, list):
        is_stock = entry["type"].startswith("sentence_transformers.")
        kind = entry["type"].rpartition(".")[2] if is_stock else entry["type"]
        own = folder / entry["path"]
        config = _transformer_config(own) if kind == "Transformer" else own / "config.json"
        found.append(Module(kind, read_json(config), own))
    return found


def _transformer_config(folder: Path) -> Path:
    """Early versions named it after the model's family."""
    usual = folder / _TRANSFORMER_CONFIG
    return usual if usual.exists() else min(folder.glob("sentence_*_config.json"), default=usual)


def _check_chain(chain: Sequence[Module], result: str) -> None:
    """Modules hand values on by name. Each must take what the one before it gave, and the last give `result`."""
    latest = BACKBONE.feature
    for module in chain:
        taken = module.config.get("module_input_name", "sentence_embedding")
        given = module.config.get("module_output_name") or taken
        if module.type == "Pooling":
            taken = BACKBONE.feature
        if taken != latest:
            raise UserError(f"its {module.type} module takes {taken}, where the one before gives {latest}")
        latest = given
    if latest != result:
        raise UserError(f"its last module gives {latest}, and no {result}")


def load_head(folder: Path, layers: Sequence[pooled.Layer], allow_pickle: bool = False) -> pooled.Head:
    """The head with its weights: from the modules' folders, or in a `--full` checkpoint from among the model's."""
    head = pooled.Head(layers)
    if not head.state_dict():
        return head.eval()
    if (folder / _MODULES).exists():
        weights = dict(_module_weights(_modules(folder)[1:], allow_pickle))
    else:
        prefix = f"{pooled.ATTRIBUTE}."
        stored = store.open_tensors(folder, "model*.safetensors")
        weights = {
            key.removeprefix(prefix): file.get_tensor(key) for key, file in stored.items() if key.startswith(prefix)
        }
    try:
        head.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{folder} lacks its head's weights, or --allow-pickle must load them: {cause}") from None
    return head.eval()


def _module_weights(chain: Sequence[Module], allow_pickle: bool) -> Iterator[tuple[str, Tensor]]:
    for at, module in enumerate(chain):
        weights = {key: file.get_tensor(key) for key, file in store.open_tensors(module.folder, _WEIGHTS).items()}
        pickled = module.folder / "pytorch_model.bin"
        if not weights and allow_pickle and pickled.exists():
            weights = torch.load(pickled, map_location="cpu", weights_only=True)
        for key, tensor in weights.items():
            yield f"layers.{at}.{key}", tensor


def load_backbone(source: models.Source, layers: Sequence[pooled.Layer], cfg: LoadConfig) -> PreTrainedModel:
    """The model for a `pooled.PooledModel`. It holds the head if that has weights."""
    model = models.load(source, cfg, pooled.auto_class(source), read_elsewhere=[pooled.ATTRIBUTE, pooled.POOLER])
    head = load_head(source.folder, layers, cfg.allow_pickle)
    if head.state_dict():
        model.add_module(pooled.ATTRIBUTE, head.to(model.device, model.dtype))
    return model


def write(folder: Path, pipeline: Pipeline, head: pooled.Head | None) -> None:
    """Describe the model in `folder`. An embedder's files have the oldest form that fits, which servers read too."""
    is_embedder = pipeline.model_config["model_type"] == EMBEDDER

    def entry(at: int, path: str, kind: str) -> dict[str, Any]:
        package = "models" if is_embedder else _PACKAGES[kind]
        return {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.{package}.{kind}"}

    listing = [entry(0, "", "Transformer")]
    for at, module in enumerate(pipeline.chain, 1):
        path = folder / f"{at}_{module.type}"
        path.mkdir()
        config = _with_switches(module.config) if is_embedder and module.type == "Pooling" else module.config
        (path / "config.json").write_text(files.to_json(config))
        weights = head.layers[at - 1].state_dict() if head is not None else {}
        if weights:
            store.write_tensors(path / _WEIGHTS, weights)
        listing.append(entry(at, path.name, module.type))
    (folder / _MODULES).write_text(files.to_json(listing))
    (folder / _TRANSFORMER_CONFIG).write_text(files.to_json(pipeline.transformer))
    (folder / _MODEL_CONFIG).write_text(files.to_json(pipeline.model_config))


def _with_modes(pooling: pooled.Layer) -> dict[str, Any]:
    """A pooling layer in the form that has `pooling_mode`."""
    given = pooling["config"]
    switched_on = [mode for mode, switch in _SWITCHES.items() if given.get(switch)]
    config = {
        "embedding_dimension": given.get("embedding_dimension") or given["word_embedding_dimension"],
        "pooling_mode": given.get("pooling_mode") or switched_on or "mean",
        "include_prompt": given.get("include_prompt", True),
    }
    return {"type": "Pooling", "config": config}


def _with_switches(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """A pooling's settings with a switch for each mode, unless its modes are in another order than those are."""
    used = pooled.modes([{"type": "Pooling", "config": config}])
    if used != [mode for mode in _SWITCHES if mode in used]:
        return config
    return {
        "word_embedding_dimension": config["embedding_dimension"],
        **{switch: mode in used for mode, switch in _SWITCHES.items()},
        "include_prompt": config.get("include_prompt", True),
    }


def model_chat_template(source: models.Source) -> str | dict[str, str] | None:
    """The model's chat template, or its several by name. Older processors kept theirs in a file of their own."""
    processors = source.folder / "chat_template.json"
    if not source.tokenizer.stock.chat_template and processors.exists():
        return json.loads(processors.read_bytes())["chat_template"]
    return source.tokenizer.stock.chat_template


@dataclass(frozen=True)
class ChatTemplate:
    """A model's chat template, with the way to call it."""

    source: models.Source
    structured: bool = False  # a message's content is a list of parts, and not a string
    options: Mapping[str, Any] = field(default_factory=dict)  # of `apply_chat_template`
    leading: str = ""  # special tokens that are put first, unless the template does so itself

    def render(self, contents: Mapping[str, str]) -> str:
        """One message for each role in `contents`. Gives "" where the template refuses them."""
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self.structured else text}
            for role, text in contents.items()
        ]
        template = model_chat_template(self.source)
        options = {"chat_template": template if isinstance(template, str) else None, **self.options}
        try:
            rendered = self.source.tokenizer.stock.apply_chat_template(messages, tokenize=False, **options)
        except (jinja2.TemplateError, TypeError, ValueError):
            return ""
        return self.leading + rendered.removeprefix(self.leading)
