"""The files with which sentence-transformers' `CrossEncoder` describes a reranker, read and written without it.

Its models are a transformer and then a chain of *modules*, each in a folder of its own: none after a classifier,
`LogitScore` after a causal LM, and the layers of a `pooled.Head` after a bare backbone.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from engine import files
from engine.checkpoint import store
from engine.errors import UserError
from engine.models import Source
from engine.rerank import roles
from engine.rerank.spec import Prompt, Spec, read_json
from engine.retrieval import pooled

import torch
from torch import Tensor

MODULES = "modules.json"
MODEL_CONFIG = "config_sentence_transformers.json"
TRANSFORMER_CONFIG = "sentence_bert_config.json"
WEIGHTS = "model.safetensors"
IDENTITY = "torch.nn.modules.linear.Identity"

_PACKAGES = {  # where sentence-transformers 6 keeps each module's class
    "Transformer": "base.modules.transformer",
    "LogitScore": "cross_encoder.modules.logit_score",
    "Pooling": "sentence_transformer.modules.pooling",
    "Dense": "base.modules.dense",
    "LayerNorm": "sentence_transformer.modules.layer_norm",
    "Dropout": "sentence_transformer.modules.dropout",
    "Normalize": "base.modules.normalize",
}


@dataclass(frozen=True)
class _Task:
    """What the transformer is loaded for, which of its outputs is taken, and under which name that is handed on."""

    name: str
    output: str
    feature: str


_CLASSIFIER = _Task("sequence-classification", "logits", "scores")
_CAUSAL = _Task("text-generation", "logits", "causal_logits")
_MULTIMODAL = _Task("any-to-any", "logits", "causal_logits")
_BACKBONE = _Task("feature-extraction", "last_hidden_state", "token_embeddings")
_TASKS = {task.name: task for task in (_CLASSIFIER, _CAUSAL, _MULTIMODAL, _BACKBONE)}

# Arguments of the tokenizer's call that leave the ids of a pair that fits as they are.
ONLY_SHAPE = {"max_length", "truncation", "padding", "padding_side", "pad_to_multiple_of", "return_tensors"}
ONLY_SHAPE |= {"logits_to_keep", "restore_suffix"}


@dataclass(frozen=True)
class Layout:
    """What a model's files say about how it scores. By default, nothing."""

    scorer: str | None = None
    answers: tuple[int, ...] = ()
    head: tuple[dict[str, Any], ...] = ()
    max_length: int | None = None
    chat: roles.Chat | None = None  # None: a pair goes in the tokenizer's own frame
    default_prompt: str = ""  # a system message, or without a chat template the start of the query

    def prompt(self) -> Prompt:
        """How a pair goes into the model."""
        if self.chat is None:
            return Prompt(None, query_prefix=self.default_prompt)
        return self.chat.as_prompt(self.default_prompt)


@dataclass(frozen=True)
class Module:
    """One link of the chain. `type` is the name of a stock class, and any other class's whole path."""

    type: str
    config: dict[str, Any] = field(default_factory=dict)
    folder: Path = Path()


def modules(folder: Path) -> list[Module]:
    """The transformer and the chain after it, as the files in `folder` list them."""
    found = []
    for entry in read_json(folder / MODULES, list):
        is_stock = entry["type"].startswith("sentence_transformers.")
        kind = entry["type"].rpartition(".")[2] if is_stock else entry["type"]
        own = folder / entry["path"]
        config = _transformer_config(own) if kind == "Transformer" else own / "config.json"
        found.append(Module(kind, read_json(config), own))
    return found


def _transformer_config(folder: Path) -> Path:
    """Early versions named it after the model's family."""
    usual = folder / TRANSFORMER_CONFIG
    return usual if usual.exists() else min(folder.glob("sentence_*_config.json"), default=usual)


def read(source: Source) -> Layout | None:
    """The model's layout, or None where its files don't describe a reranker, as those of an embedding model don't."""
    model_config = read_json(source.folder / MODEL_CONFIG)
    if model_config.get("model_type") != "CrossEncoder" or not read_json(source.folder / MODULES, list):
        chat = _chat(source, None, {})
        return Layout(chat=chat) if chat and chat.is_made_for_pairs() else None
    try:
        return _read(source, model_config)
    except (UserError, KeyError) as error:
        problem = f"its files lack the setting {error}" if isinstance(error, KeyError) else error
        raise UserError(f"--model {source.name} can't be scored as in sentence-transformers: {problem}") from None


def _read(source: Source, model_config: Mapping[str, Any]) -> Layout:
    transformer, *chain = modules(source.folder)
    if transformer.type != "Transformer" or transformer.folder != source.folder:
        raise UserError(f"its first module is a {transformer.type} in {transformer.folder}, not the model itself")
    settings = transformer.config
    task = _task(settings)
    calling = settings.get("processing_kwargs") or {}
    tokenizing = {**calling.get("common", {}), **calling.get("text", {})}
    _refuse_other_ids(source, settings, tokenizing)

    chat = None
    modalities = settings.get("modality_config")
    chat_options = calling.get("chat_template", {})
    if modalities is None or "message" in modalities:
        message_format = modalities["message"].get("format") if modalities else None
        options = {name: value for name, value in chat_options.items() if name not in ONLY_SHAPE}
        chat = _chat(source, message_format, options)
    if chat and "image" in (modalities or ()):  # a processor adds these, where a tokenizer trusts the template
        chat = replace(chat, leading=source.tokenizer.leading())

    return replace(
        _after_the_transformer(task, chain),
        max_length=chat_options.get("max_length") or tokenizing.get("max_length") or settings.get("max_seq_length"),
        chat=chat,
        default_prompt=(model_config.get("prompts") or {}).get(model_config.get("default_prompt_name")) or "",
    )


def _task(settings: Mapping[str, Any]) -> _Task:
    name = settings.get("transformer_task", _BACKBONE.name)
    if name not in _TASKS:
        raise UserError(f"its transformer's task is {name}")
    task = _TASKS[name]
    for call in (settings.get("modality_config") or {}).values():
        if (call["method"], call["method_output_name"]) != ("forward", task.output):
            raise UserError(f"it takes {call['method_output_name']} of the transformer, and not {task.output}")
    return task


def _refuse_other_ids(source: Source, settings: Mapping[str, Any], tokenizing: Mapping[str, Any]) -> None:
    unknown = sorted(tokenizing.keys() - ONLY_SHAPE)
    if unknown:
        raise UserError(f"it calls its tokenizer with {', '.join(unknown)}")
    if settings.get("do_lower_case") and source.tokenizer.text("The") != source.tokenizer.text("the"):
        raise UserError("it sets do_lower_case, which its tokenizer does not: load it there and save it again")


def _chat(source: Source, message_format: str | None, options: Mapping[str, Any]) -> roles.Chat | None:
    """Where the files name no format for a message's content, it is the one that works."""
    if not roles.model_chat_template(source):
        return None
    flat = roles.Chat(source, structured=False, options=options)
    if message_format == "flat" or (message_format != "structured" and flat.takes_pairs()):
        return flat
    return replace(flat, structured=True)


def _after_the_transformer(task: _Task, chain: Sequence[Module]) -> Layout:
    kinds = [module.type for module in chain]
    if task is _CLASSIFIER and not chain:
        return Layout("cross-encoder")
    if task in (_CAUSAL, _MULTIMODAL) and kinds == ["LogitScore"]:
        yes = chain[0].config["true_token_id"]
        no = chain[0].config.get("false_token_id")
        return Layout("yes-no", answers=(yes,) if no is None else (yes, no))
    if task is not _BACKBONE or kinds.count("Pooling") != 1:
        raise UserError(f"zeroloop does not run a {task.name} transformer followed by {', '.join(kinds) or 'nothing'}")
    head = tuple({"type": module.type, "config": module.config} for module in chain)
    pooled.Head(head)  # refuses what it can't run
    check_chain(chain, "scores")
    if pooled.labels(head) not in (1, 2):
        raise UserError(f"it has {pooled.labels(head)} labels, and a reranker needs 1 or 2")
    return Layout("cross-encoder", head=head)


def check_chain(chain: Sequence[Module], result: str) -> None:
    """Modules hand values on by name. Each must take what the one before it gave, and the last give `result`."""
    latest = _BACKBONE.feature
    for module in chain:
        taken = module.config.get("module_input_name", "sentence_embedding")
        given = module.config.get("module_output_name") or taken
        if module.type == "Pooling":
            taken = _BACKBONE.feature
        if taken != latest:
            raise UserError(f"its {module.type} module takes {taken}, where the one before gives {latest}")
        latest = given
    if latest != result:
        raise UserError(f"its last module gives {latest}, and no {result}")


def load_head(folder: Path, layers: Sequence[pooled.Layer], allow_pickle: bool = False) -> pooled.Head:
    """The head with its weights: from the modules' folders, or in a `--full` checkpoint from among the model's."""
    head = pooled.Head(layers)
    if (folder / MODULES).exists():
        weights = dict(_module_weights(modules(folder)[1:], allow_pickle))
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
        weights = {key: file.get_tensor(key) for key, file in store.open_tensors(module.folder, WEIGHTS).items()}
        pickled = module.folder / "pytorch_model.bin"
        if not weights and allow_pickle and pickled.exists():
            weights = torch.load(pickled, map_location="cpu", weights_only=True)
        for key, tensor in weights.items():
            yield f"layers.{at}.{key}", tensor


def write(folder: Path, spec: Spec, head: pooled.Head | None = None) -> None:
    """Describe the model in `folder` to sentence-transformers, so that it gives our scores, which are logits."""
    if head is not None:
        task = _BACKBONE
        chain = [Module(layer["type"], layer["config"]) for layer in spec.head]
    elif spec.answers:
        task = _CAUSAL
        chain = [Module("LogitScore", dict(zip(("true_token_id", "false_token_id"), spec.answers, strict=False)))]
    else:
        task = _CLASSIFIER
        chain = []

    listing = [_entry(0, "", "Transformer")]
    for at, module in enumerate(chain, 1):
        path = folder / f"{at}_{module.type}"
        path.mkdir()
        (path / "config.json").write_text(files.to_json(module.config))
        weights = head.layers[at - 1].state_dict() if head is not None else {}
        if weights:
            store.write_tensors(path / WEIGHTS, weights)
        listing.append(_entry(at, path.name, module.type))
    (folder / MODULES).write_text(files.to_json(listing))

    call = {"method": "forward", "method_output_name": task.output}
    modalities = {"text": call, "message": call | {"format": "flat"}} if spec.template else {"text": call}
    settings = {"transformer_task": task.name, "modality_config": modalities, "module_output_name": task.feature}
    length = {"max_seq_length": spec.max_length}  # text-embeddings-inference refuses the file without it
    (folder / TRANSFORMER_CONFIG).write_text(files.to_json(settings | length))

    model_config: dict[str, Any] = {"model_type": "CrossEncoder", "activation_fn": IDENTITY}
    if spec.query_prefix:
        model_config |= {"prompts": {"query": spec.query_prefix}, "default_prompt_name": "query"}
    (folder / MODEL_CONFIG).write_text(files.to_json(model_config))


def _entry(at: int, path: str, kind: str) -> dict[str, Any]:
    return {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.{_PACKAGES[kind]}.{kind}"}
