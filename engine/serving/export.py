"""`zeroloop export` for any task: the merged model, its ONNX graphs, and a card that says how to serve it."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from engine import files, log
from engine.embed import export as embed_export
from engine.errors import UserError
from engine.models import adapters, card
from engine.models import export as merging
from engine.rerank import export as rerank_export
from engine.retrieval import probe
from engine.serving import adapter, exported, llama_cpp, onnx, tei, vllm
from engine.serving.exported import CannotServe
from engine.serving.tasks import task_of
from engine.sft import export as chat_export

_JOBS: dict[str, Callable[..., merging.Job]] = {
    "rerank": rerank_export.job,
    "embed": embed_export.job,
    "chat": chat_export.job,
}
SERVERS = {"vLLM": vllm, "text-embeddings-inference": tei, "llama.cpp": llama_cpp}
_INTRODUCTION = (
    "Run these commands in this folder. Those for vLLM and text-embeddings-inference follow the servers' source, and "
    "zeroloop's tests do not run them: compare a few results with `zeroloop predict`."
)


def _serving(folder: Path, trust_remote_code: bool) -> str:
    """Write what the servers need into the export, and return the card's section on them."""
    model = exported.read(folder, trust_remote_code)
    parts = ["## Serving", _INTRODUCTION]
    served = []
    for name, server in SERVERS.items():
        parts.append(f"### {name}")
        try:
            found = server.instructions(model)
        except CannotServe as reason:
            parts.append(f"Not for this model. {reason}")
            continue
        served.append(name)
        parts += [card.block("\n".join(found.start), "sh"), card.block(found.ask, "sh"), found.note]
    if served:
        log.say(f"The model's card, README.md, has the commands that serve it with {', '.join(served)}.")
    return "\n\n".join(filter(None, parts))


def export(
    checkpoint: Path,
    out: Path,
    precision: str = "fp32",
    classifier: bool = False,
    with_onnx: bool = False,
    data: Sequence[str] = (),
    adapter_only: bool = False,
    **settings: Any,
) -> None:
    """Write the export to `out`, whole or not at all. `data` has candidates to check the ONNX graphs on.

    `settings` are `base`, `trust_remote_code`, `allow_pickle` and `allow_mismatch`.
    """
    files.check_replaceable(out, folder=True)  # before anything that takes a while
    trust_remote_code = bool(settings.get("trust_remote_code"))
    task = task_of(checkpoint, trust_remote_code, bool(settings.get("allow_pickle")))
    allow_mismatch = bool(settings.get("allow_mismatch"))
    if adapter_only:
        if classifier or with_onnx or data or precision != "fp32":
            raise UserError("--adapter keeps the weights as they are: leave out --precision, --classifier and --onnx")
        adapter.export(checkpoint, out, _JOBS.get(task), allow_mismatch, settings)
        return
    if classifier and task == "embed":
        raise UserError(f"--classifier is for a yes/no scorer, and {checkpoint} is an embedder")
    if classifier:  # anyone's model may be a yes/no scorer
        task = "rerank"
    if task == "prompt":
        raise UserError(
            f"{checkpoint} is from prompt tuning, and a prompt can't be merged into weights: use zeroloop predict, "
            "or load the checkpoint itself with PeftModel.from_pretrained (after --full, with transformers)"
        )
    if data and not with_onnx:
        raise UserError("--data is what the ONNX graphs are checked on: give --onnx too")
    if with_onnx and task == "chat":
        raise UserError("--onnx is for cross-encoders and embedders: serve a chat model with vLLM or llama.cpp")

    def add_graphs(folder: Path, job: merging.Job) -> str:
        assert isinstance(job.probe, probe.RetrievalProbe)
        is_rounded = precision != "fp32" or "quantize" in adapters.base_settings(checkpoint)
        return onnx.write(folder, job.probe, is_rounded)

    def add_servers(folder: Path, job: merging.Job) -> str:
        return _serving(folder, trust_remote_code)

    if classifier:
        settings["classifier"] = True
    if with_onnx:
        onnx.require_libraries()
        settings["for_onnx"] = probe.candidates(data)
    additions = [add_graphs, add_servers] if with_onnx else [add_servers]
    make_job = functools.partial(_JOBS[task], checkpoint, **settings)
    merging.export(make_job, checkpoint, out, precision, additions, allow_mismatch)
