"""The files with which sentence-transformers describes an embedder, read and written without that library."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine import files
from engine.checkpoint import store
from engine.embed.options import Prompts
from engine.embed.spec import SIMILARITIES, Spec, modes, saved_spec
from engine.errors import UserError
from engine.models import Source
from engine.rerank import layouts, roles
from engine.rerank.spec import read_json
from engine.retrieval import pooled

_MODEL_TYPE = "SentenceTransformer"
_CALL = {"method": "forward", "method_output_name": "last_hidden_state"}
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
# Up to its version 5 the library has a switch for each pooling mode. Servers read that form too.
_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_LOADING = ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs")
_HARMLESS_IN_LOADING = {"trust_remote_code", "padding_side", "dtype", "torch_dtype", "attn_implementation"}
_NO_STATED_LIMIT = 10**9  # a tokenizer with no limit says 10^30


def describes_embedder(folder: Path) -> bool:
    """Whether a checkpoint of ours or sentence-transformers' files say that the model in `folder` is an embedder."""
    return bool(saved_spec(folder)) or ((folder / layouts.MODULES).exists() and _model_type(folder) == _MODEL_TYPE)


def _model_type(folder: Path) -> str:
    return read_json(folder / layouts.MODEL_CONFIG).get("model_type", _MODEL_TYPE)


def choose(
    source: Source, saved: Spec | None, max_length: int | None, prompts: Prompts, instruction: str | None = None
) -> Spec:
    """The `saved` settings of a checkpoint, or else the model's own, with those that are given in their place.

    `instruction` is one that every training row has. It becomes the query's prompt, so that it ships with the model.
    """
    spec = saved or read(source)
    if max_length and max_length != spec.max_length:
        spec = replace(spec, max_length=source.max_length(max_length, max_length), lengths={})
    if prompts.query_prompt is not None:
        spec = replace(spec, query_prompt=prompts.query_prompt)
    if prompts.document_prompt is not None:
        spec = replace(spec, document_prompt=prompts.document_prompt)
    if instruction and prompts.query_prompt not in (None, spec.as_prompt(instruction)):
        raise UserError("every training row has an instruction, which takes the place of --query-prompt: drop either")
    if instruction:
        spec = replace(spec, query_prompt=spec.as_prompt(instruction))
    return spec


def saved_with(checkpoint: Path | None, source: Source) -> Spec | None:
    """The settings that lie beside trained weights: our own, or those that sentence-transformers gave an adapter."""
    ours = saved_spec(checkpoint)
    if ours or not checkpoint or not (checkpoint / layouts.MODULES).exists():
        return ours
    try:
        spec = _described(source, checkpoint)
        if pooled.Head(spec.head).state_dict():
            raise UserError("its layers after the pooling have weights: merge it in sentence-transformers first")
    except (UserError, KeyError) as error:
        raise _unusable(str(checkpoint), error) from None
    return spec


def _unusable(name: str, error: Exception) -> UserError:
    problem = f"its files lack the setting {error}" if isinstance(error, KeyError) else error
    return UserError(f"{name} can't be used as an embedder: {problem}")


def read(source: Source) -> Spec:
    """The settings that the model's files give, or for a plain model those that sentence-transformers would."""
    try:
        if source.config.get_text_config() is not source.config or hasattr(source.config, "vision_config"):
            raise UserError("it reads more than text")
        if (source.folder / layouts.MODULES).exists():
            return _described(source, source.folder)
        return saved_spec(source.folder) or _plain(source)
    except (UserError, KeyError) as error:
        raise _unusable(f"--model {source.name}", error) from None


def _plain(source: Source) -> Spec:
    """A causal LM is read at its last token, and any other model by the mean."""
    architecture = (source.config.architectures or [""])[0]
    is_causal = architecture.endswith("ForCausalLM") and getattr(source.config, "is_causal", True)
    pooling = {"embedding_dimension": source.width, "pooling_mode": "lasttoken" if is_causal else "mean"}
    head = ({"type": "Pooling", "config": pooling},)
    return Spec(head, source.width, _max_length(source, None), chat=_message_format(source, None))


def _max_length(source: Source, stated: int | None) -> int:
    stated = stated or source.tokenizer.stock.model_max_length
    if stated >= _NO_STATED_LIMIT:
        stated = max(getattr(source.config, "max_position_embeddings", None) or 0, 512)
    return source.max_length(None, int(stated))


def _message_format(source: Source, stated: str | None) -> str | None:
    """None for a model with no chat template. Where the files name no format, it is the one that works."""
    if not roles.model_chat_template(source):
        return None
    if stated in ("flat", "structured"):
        return stated
    return "flat" if "{text}" in roles.Chat(source).render({"user": "{text}"}) else "structured"


def _described(source: Source, folder: Path) -> Spec:
    if _model_type(folder) != _MODEL_TYPE:
        raise UserError(f"it is a {_model_type(folder)}, which does not give one dense vector for a text")
    transformer, *chain = layouts.modules(folder)
    if transformer.type != "Transformer" or transformer.folder != folder:
        raise UserError(f"its first module is a {transformer.type} in {transformer.folder}, not the model itself")
    head = _head(chain)
    settings = transformer.config
    calling = settings.get("processing_kwargs") or {}
    tokenizing = {**calling.get("common", {}), **calling.get("text", {})}
    _refuse_other_calls(settings, tokenizing)

    message = (settings.get("modality_config") or {}).get("message")
    chat_options = calling.get("chat_template", {})
    forced_length = (message and chat_options.get("max_length")) or tokenizing.get("max_length")
    by_kind = {kind: settings.get(f"{kind}_length") for kind in _PROMPT_NAMES}
    model_config = read_json(folder / layouts.MODEL_CONFIG)
    prompts = {name: text or "" for name, text in (model_config.get("prompts") or {}).items()}
    default_name = model_config.get("default_prompt_name")
    similarity = model_config.get("similarity_fn_name")
    of_tokenizer = read_json(folder / "tokenizer_config.json").get("model_max_length")
    width = _width(head)
    return Spec(
        head=head,
        width=min(width, model_config.get("truncate_dim") or width),
        max_length=_max_length(source, forced_length or settings.get("max_seq_length") or of_tokenizer),
        query_prompt=_prompt("query", prompts, default_name),
        document_prompt=_prompt("document", prompts, default_name),
        similarity=similarity if similarity in SIMILARITIES else "cosine",
        lengths={kind: _max_length(source, length) for kind, length in by_kind.items() if length and not forced_length},
        lower_case=bool(settings.get("do_lower_case")),
        chat=_message_format(source, message.get("format")) if message else None,
        chat_options={name: value for name, value in chat_options.items() if name not in layouts.ONLY_SHAPE},
        other_prompts={name: text for name, text in prompts.items() if name not in _PROMPT_NAMES},
        default_prompt_name=default_name,
    )


def _refuse_other_calls(settings: Mapping[str, Any], tokenizing: Mapping[str, Any]) -> None:
    task = settings.get("transformer_task", "feature-extraction")
    if task != "feature-extraction":
        raise UserError(f"its transformer's task is {task}")
    for call in (settings.get("modality_config") or {}).values():
        if not _CALL.items() <= call.items():
            raise UserError(f"it takes {call['method_output_name']} of the transformer, and not its hidden states")
    unknown = tokenizing.keys() - layouts.ONLY_SHAPE
    for name in _LOADING:
        unknown |= (settings.get(name) or {}).keys() - _HARMLESS_IN_LOADING
    if settings.get("query_expansion"):
        unknown.add("query_expansion")
    if unknown:
        raise UserError(f"its transformer is set up with {', '.join(sorted(unknown))}, which zeroloop does not apply")


def _head(chain: Sequence[layouts.Module]) -> tuple[dict[str, Any], ...]:
    head = tuple(
        {"type": module.type, "config": _with_modes(module.config) if module.type == "Pooling" else module.config}
        for module in chain
    )
    pooled.Head(head)  # refuses what it can't run
    poolings = sum(module.type == "Pooling" for module in chain)
    if poolings != 1:
        raise UserError(f"it has {poolings} Pooling modules, and needs one")
    layouts.check_chain(chain, "sentence_embedding")
    return head


def _with_modes(config: Mapping[str, Any]) -> dict[str, Any]:
    """A pooling's settings in the form that has `pooling_mode`."""
    switched_on = [mode for mode, switch in _SWITCHES.items() if config.get(switch)]
    return {
        "embedding_dimension": config.get("embedding_dimension") or config["word_embedding_dimension"],
        "pooling_mode": config.get("pooling_mode") or switched_on or "mean",
        "include_prompt": config.get("include_prompt", True),
    }


def _width(head: Sequence[pooled.Layer]) -> int:
    width = 0
    for layer in head:
        if layer["type"] == "Pooling":
            width = layer["config"]["embedding_dimension"] * len(modes(head))
        elif layer["type"] == "Dense":
            width = layer["config"]["out_features"]
    return width


def _prompt(kind: str, prompts: Mapping[str, str], default_name: str | None) -> str:
    """The one that is named for this kind of text; or else the default, unless that is named for the other kind."""
    for name in _PROMPT_NAMES[kind]:
        if prompts.get(name):
            return prompts[name]
    if default_name is None or any(default_name in names for names in _PROMPT_NAMES.values()):
        return ""
    return prompts[default_name]


def write(folder: Path, spec: Spec, head: pooled.Head) -> None:
    """Describe the model in `folder` to sentence-transformers, in the oldest form of its files that can say it."""
    listing = [_entry(0, "", "Transformer")]
    for at, (layer, module) in enumerate(zip(spec.head, head.layers, strict=True), 1):
        path = folder / f"{at}_{layer['type']}"
        path.mkdir()
        config = _with_switches(spec.head) if layer["type"] == "Pooling" else layer["config"]
        (path / "config.json").write_text(files.to_json(config))
        if module.state_dict():
            store.write_tensors(path / layouts.WEIGHTS, module.state_dict())
        listing.append(_entry(at, path.name, layer["type"]))
    (folder / layouts.MODULES).write_text(files.to_json(listing))

    settings: dict[str, Any] = {"max_seq_length": spec.max_length, "do_lower_case": spec.lower_case}
    settings |= {f"{kind}_length": length for kind, length in spec.lengths.items()}
    if spec.chat:
        settings["modality_config"] = {"text": _CALL, "message": _CALL | {"format": spec.chat}}
        settings["module_output_name"] = "token_embeddings"
        settings["processing_kwargs"] = {"chat_template": spec.chat_options}
    (folder / layouts.TRANSFORMER_CONFIG).write_text(files.to_json(settings))

    prompts = spec.other_prompts | {"query": spec.query_prompt, "document": spec.document_prompt}
    prompts |= {name: spec.document_prompt for name in _PROMPT_NAMES["document"] if name in prompts}
    # A default prompt would stand in for one that was emptied.
    reads_back = all(_prompt(kind, prompts, spec.default_prompt_name) == prompts[kind] for kind in _PROMPT_NAMES)
    model_config: dict[str, Any] = {
        "model_type": _MODEL_TYPE,
        "prompts": prompts,
        "default_prompt_name": spec.default_prompt_name if reads_back else None,
        "similarity_fn_name": spec.similarity,
    }
    if spec.width < _width(spec.head):
        model_config["truncate_dim"] = spec.width
    (folder / layouts.MODEL_CONFIG).write_text(files.to_json(model_config))


def _with_switches(head: Sequence[pooled.Layer]) -> Mapping[str, Any]:
    """A pooling's settings with a switch for each mode, unless its modes are in another order than those are."""
    config = pooled.pooling(head)
    used = modes(head)
    if used != [mode for mode in _SWITCHES if mode in used]:
        return config
    return {
        "word_embedding_dimension": config["embedding_dimension"],
        **{switch: mode in used for mode, switch in _SWITCHES.items()},
        "include_prompt": config.get("include_prompt", True),
    }


def _entry(at: int, path: str, kind: str) -> dict[str, Any]:
    return {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
