"""Serving an export with text-embeddings-inference."""

from collections.abc import Mapping
from typing import Any

from engine import files
from engine.serving import onnx
from engine.serving.exported import DOCUMENTS, CannotServe, Exported, Instructions, curl

_PORT = 8080
_IMAGE = "ghcr.io/huggingface/text-embeddings-inference"
_RERANKERS = ("bert", "roberta", "xlm-roberta", "camembert", "modernbert")
_ONLY_ON_A_GPU = ("mistral", "qwen2")
_EMBEDDERS = (*_RERANKERS, *_ONLY_ON_A_GPU, "distilbert", "mpnet", "qwen3", "gemma3_text")
# By family: the names under which transformers 4 saved the rotary base of the global layers, and of the local ones.
_TWO_BASES = {
    "modernbert": ("global_rope_theta", "local_rope_theta"),
    "gemma3_text": ("rope_theta", "rope_local_base_freq"),
}


def instructions(model: Exported) -> Instructions:
    """Writes into config.json the settings that this server reads, under their older names."""
    if model.embedding:
        families: tuple[str, ...] = _EMBEDDERS
        model.embedding.pooling()
        ask = curl(_PORT, "/embed", {"inputs": model.embedding.texts, "normalize": model.embedding.normalises})
        note = model.embedding.note
    elif model.reranker:
        families = _RERANKERS
        if model.reranker.template or model.reranker.head:
            raise CannotServe("It reranks only with a plain classifier that takes a pair without a template.")
        ask = curl(_PORT, "/rerank", {"query": model.query, "texts": DOCUMENTS, "raw_scores": True})
        note = "With `raw_scores` the scores are logits, and without it their sigmoid." + model.query_note
    else:
        raise CannotServe("It does not generate text.")
    if model.model_type not in families:
        raise CannotServe(f"It has no implementation of {model.model_type} for this task.")

    older = _older_settings(model.config)
    if older:
        config = {**model.config, **older}
        if model.model_type in _TWO_BASES:  # from 1.9.2 on it parses the key, and knows no entry for each kind of layer
            del config["rope_parameters"]
        (model.folder / "config.json").write_text(files.to_json(config), encoding="utf-8")

    if model.model_type in _ONLY_ON_A_GPU:
        image = f"--gpus all {_IMAGE}:1.9 --dtype float16"
        note += " It has this family only in fp16."
    else:
        image = f"{_IMAGE}:cpu-1.9 --dtype float32"  # on a GPU it would choose fp16
        note += " On a GPU, add `--gpus all` and take the image for that GPU, such as `1.9` for an A100."
        if (model.folder / onnx.GRAPH).exists():
            note += f" On a CPU it runs `{onnx.GRAPH}`."
    start = f'docker run --rm -p 127.0.0.1:{_PORT}:80 -v "$PWD":/model:ro \\\n    {image} --model-id /model'
    return Instructions([start], ask, note.strip())


def _older_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """What transformers 5 keeps in `rope_parameters` and `layer_types`."""
    rope = config.get("rope_parameters")
    if not rope:
        return {}
    family = config["model_type"]
    if family in _TWO_BASES:
        by_name = dict(zip(_TWO_BASES[family], (rope["full_attention"], rope["sliding_attention"]), strict=True))
    else:
        by_name = {"rope_theta": rope}
    if any(own.get("rope_type", "default") != "default" for own in by_name.values()):
        raise CannotServe("It would not scale the rotary positions as this model does.")
    older = {name: own["rope_theta"] for name, own in by_name.items()}
    if family == "modernbert":
        older["global_attn_every_n_layers"] = _global_period(config["layer_types"])
    return older


def _global_period(layer_types: list[str]) -> int:
    """The n such that every n-th layer, from the first on, attends to the whole text."""
    global_layers = [at for at, kind in enumerate(layer_types) if kind == "full_attention"]
    period = global_layers[1] if len(global_layers) > 1 else len(layer_types)
    if global_layers != list(range(0, len(layer_types), period)):
        raise CannotServe("It needs the layers with global attention to be evenly spaced, and this model's are not.")
    return period
