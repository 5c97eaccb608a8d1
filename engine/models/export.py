"""`zeroloop export`: a merged model that stock transformers loads. It is reloaded and compared before it is kept."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from engine import distributed, log, models
from engine.checkpoint import store
from engine.config import DTYPES, Options
from engine.errors import UserError
from engine.models import lora

import peft
import torch
import transformers

TOLERANCE = 1e-3  # in fp32, relative to the largest output


class Job(NamedTuple):
    """What a task has to say about its export."""

    source: models.Source
    model: Any  # as trained: an adapter is not yet merged
    expected: torch.Tensor  # [cases, candidates]: the checkpoint's outputs on a few inputs
    outputs: Callable[[Path], torch.Tensor]  # the same, from a folder and stock transformers
    usage: str  # for the model card
    finish: Callable[[Any, Path], Any] = lambda model, folder: model  # writes more files; may return another model


def merge(model: Any) -> Any:
    """The plain model. Embeddings that training has set apart from the head are no longer tied."""
    if not isinstance(model, peft.PeftModel):
        return model
    base = model.get_base_model()
    head, embedding = base.get_output_embeddings(), base.get_input_embeddings()
    if head is not None and any(hasattr(m, "base_layer") or hasattr(m, "original_module") for m in (head, embedding)):
        inner = getattr(head, "base_layer", head)
        if not hasattr(head, "original_module"):
            inner.weight = torch.nn.Parameter(inner.weight.clone())
        for config in (base.config, base.config.get_text_config()):
            config.tie_word_embeddings = False
    return model.merge_and_unload()


def language_model(checkpoint: str, base: str | None = None, **settings: Any) -> Job:
    base, adapter = lora.base_and_adapter(checkpoint, base)
    if adapter and adapter[0].is_prompt_learning:
        raise UserError(
            "a prompt can't be merged into weights: load the checkpoint itself with PeftModel.from_pretrained"
        )
    cfg = Options(model=base, precision="fp32", full=adapter is None, fast=False, **settings)
    source = models.fetch(cfg, distributed.alone("cpu"))
    auto = transformers.AutoModelForCausalLM
    if source.config.is_encoder_decoder or not source.is_decoder or "Classif" in str(source.config.architectures):
        raise UserError(f"{checkpoint} is neither a reranker nor a causal LM: merge it with PEFT's merge_and_unload")
    model = lora.attach(models.load(source, cfg, auto), cfg, adapter).eval()
    ids = torch.tensor([source.tokenizer.text("The sum of two and three is five, and a week has seven days.")])

    def finish(merged: Any, folder: Path) -> Any:
        if (template := Path(checkpoint, "chat_template.jinja")).exists():
            shutil.copyfile(template, folder / template.name)
        return merged

    def outputs(folder: Path) -> torch.Tensor:
        return auto.from_pretrained(folder, trust_remote_code=cfg.trust_remote_code)(ids).logits[0].float()

    usage = (
        "Load it with `AutoModelForCausalLM.from_pretrained`, and prompt it through `tokenizer.apply_chat_template`."
    )
    return Job(source, model, model(input_ids=ids).logits[0], outputs, usage, finish)


def _card(job: Job, checkpoint: Path, comparison: str) -> str:
    manifest = store.read_manifest(checkpoint) if (checkpoint / store.MANIFEST).exists() else {}
    base = manifest.get("settings", {}).get("model", job.source.name)
    origin = "" if Path(base).is_absolute() else f"base_model: {base}\n"
    metrics = "".join(f"- `{key}`: {value:.4f}\n" for key, value in manifest.get("metrics", {}).items())
    return (
        f"---\nlibrary_name: transformers\n{origin}tags: [zeroloop]\n---\n\n# {Path(base).name}, fine-tuned\n\n"
        + (f"Trained with zeroloop for {manifest['step']} steps.\n\n" if "step" in manifest else "")
        + f"{metrics}\n{job.usage}\n\n{comparison}\n"
    )


def export(
    make_job: Callable[[], Job], checkpoint: Path, out: Path, precision: str = "fp32", any_base: bool = False
) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"--out {out} is not an empty folder")
    with torch.no_grad(), store.staged(out.absolute()) as stage:
        job = make_job()
        if (change := lora.base_change(checkpoint, job.source)) and not any_base:
            raise UserError(f"{change}: name the right one with --base, or this one to merge into it all the same")
        job.source.copy_tokenizer(stage)
        job.finish(merge(job.model), stage).to(DTYPES[precision]).save_pretrained(stage)
        found = job.outputs(stage)
        error, size = float((found - job.expected).abs().max()), max(1.0, float(job.expected.abs().max()))
        ranks = (outputs.argsort(1, descending=True)[:, :5] for outputs in (found, job.expected))
        moved = torch.ne(*ranks).any(1)
        comparison = (
            f"Reloaded in {precision}, its outputs are within {error:.2g} of the checkpoint's, and the order of the "
            f"best differs in {int(moved.sum())} of {len(moved)} test inputs."
        )
        if not error <= size * (TOLERANCE if precision == "fp32" else 0.1):
            raise UserError(f"the merged model differs from the checkpoint by {error:.2g}, so nothing was written")
        (stage / "README.md").write_text(_card(job, checkpoint, comparison), encoding="utf-8")
    log.say(f"{comparison}\n{job.usage}\nthe model is in {out}")
