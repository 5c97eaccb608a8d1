"""Between an embedder's `Spec` and the way sentence-transformers lays a model out in its files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine.embed.options import Prompts
from engine.embed.spec import SIMILARITIES, Spec, saved_spec
from engine.errors import UserError
from engine.models import Source
from engine.models.spec_file import read_json
from engine.retrieval import pooled, sbert

_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_LOADING = ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs")
_HARMLESS_IN_LOADING = {"trust_remote_code", "padding_side", "dtype", "torch_dtype", "attn_implementation"}
_NO_STATED_LIMIT = 10**9  # a tokenizer with no limit says 10^30


def describes_embedder(folder: Path) -> bool:
    """Whether a checkpoint of ours or sentence-transformers' files say that the model in `folder` is an embedder."""
    return bool(saved_spec(folder)) or sbert.model_type(folder) == sbert.EMBEDDER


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
    if ours or not checkpoint or not sbert.model_type(checkpoint):
        return ours
    with sbert.refusing(f"{checkpoint} can't be used as an embedder"):
        spec = _described(source, checkpoint)
        if pooled.Head(spec.head).state_dict():
            raise UserError("its layers after the pooling have weights: merge it in sentence-transformers first")
    return spec


def read(source: Source) -> Spec:
    """The settings that the model's files give, or for a plain model those that sentence-transformers would."""
    with sbert.refusing(f"--model {source.name} can't be used as an embedder"):
        if source.config.get_text_config() is not source.config or hasattr(source.config, "vision_config"):
            raise UserError("it reads more than text")
        if sbert.model_type(source.folder):
            return _described(source, source.folder)
        return saved_spec(source.folder) or _plain(source)


def _plain(source: Source) -> Spec:
    """That library's own rule: the last token for a class named ForCausalLM, and the mean for any other."""
    is_causal = source.architecture.endswith("ForCausalLM") and getattr(source.config, "is_causal", True)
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
    if not sbert.model_chat_template(source):
        return None
    if stated in ("flat", "structured"):
        return stated
    return "flat" if "{text}" in sbert.ChatTemplate(source).render({"user": "{text}"}) else "structured"


def _described(source: Source, folder: Path) -> Spec:
    model_type = sbert.model_type(folder)
    if model_type != sbert.EMBEDDER:
        raise UserError(f"it is a {model_type}, which does not give one dense vector for a text")
    pipeline = sbert.read(folder, [sbert.BACKBONE])
    head = pipeline.head("sentence_embedding")
    _refuse_other_settings(pipeline)

    settings = pipeline.transformer
    message = (settings.get("modality_config") or {}).get("message")
    forced_length = pipeline.forced_length(as_messages=bool(message))
    by_kind = {kind: settings.get(f"{kind}_length") for kind in _PROMPT_NAMES}
    model_config = pipeline.model_config
    prompts = pipeline.prompts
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
        chat_options=pipeline.chat_options,
        other_prompts={name: text for name, text in prompts.items() if name not in _PROMPT_NAMES},
        default_prompt_name=default_name,
    )


def _refuse_other_settings(pipeline: sbert.Pipeline) -> None:
    settings = pipeline.transformer
    unknown = pipeline.tokenizer_options
    for name in _LOADING:
        unknown |= (settings.get(name) or {}).keys() - _HARMLESS_IN_LOADING
    if settings.get("query_expansion"):
        unknown.add("query_expansion")
    if unknown:
        raise UserError(f"its transformer is set up with {', '.join(sorted(unknown))}, which zeroloop does not apply")


def _width(head: Sequence[pooled.Layer]) -> int:
    width = 0
    for layer in head:
        if layer["type"] == "Pooling":
            width = layer["config"]["embedding_dimension"] * len(pooled.modes(head))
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
    """Describe the model in `folder` to sentence-transformers."""
    settings: dict[str, Any] = {"max_seq_length": spec.max_length, "do_lower_case": spec.lower_case}
    settings |= {f"{kind}_length": length for kind, length in spec.lengths.items()}
    if spec.chat:
        settings |= sbert.BACKBONE.calls(spec.chat)
        settings["processing_kwargs"] = {"chat_template": spec.chat_options}

    prompts = spec.other_prompts | {"query": spec.query_prompt, "document": spec.document_prompt}
    prompts |= {name: spec.document_prompt for name in _PROMPT_NAMES["document"] if name in prompts}
    # A default prompt would stand in for one that was emptied.
    reads_back = all(_prompt(kind, prompts, spec.default_prompt_name) == prompts[kind] for kind in _PROMPT_NAMES)
    model_config: dict[str, Any] = {
        "model_type": sbert.EMBEDDER,
        "prompts": prompts,
        "default_prompt_name": spec.default_prompt_name if reads_back else None,
        "similarity_fn_name": spec.similarity,
    }
    if spec.width < _width(spec.head):
        model_config["truncate_dim"] = spec.width
    chain = [sbert.Module(**layer) for layer in spec.head]
    sbert.write(folder, sbert.Pipeline(sbert.BACKBONE, settings, chain, model_config), head)
