"""`zeroloop export`: a merged model that stock transformers loads. It is reloaded and compared before it is kept."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, cast

from engine import files, log, models
from engine.checkpoint import store
from engine.checkpoint.identity import mismatch
from engine.config import DTYPES, Model
from engine.errors import UserError
from engine.models import adapters, card, lora, on_disk

import peft
import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

# How far the reloaded model's outputs may be from the checkpoint's, relative to the largest.
TOLERANCE = 1e-3
_ROUNDED_TOLERANCE = 0.1  # where either of the two computes with fewer bits than fp32


def _as_it_is(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    return model


class Job(NamedTuple):
    """What a task has to say about its export."""

    source: models.Source
    model: nn.Module  # as trained: an adapter is not yet merged
    expected: Tensor  # [cases, candidates]: the checkpoint's outputs on a few inputs
    outputs: Callable[[Path], Tensor]  # the same, from a folder and stock transformers
    usage: str  # for the model card, in Markdown
    # Given the merged model and the folder, writes more files, and returns the model to save.
    finish: Callable[[PreTrainedModel, Path], PreTrainedModel] = _as_it_is


def merge(model: nn.Module) -> PreTrainedModel:
    """The plain model. Embeddings that training has set apart from the head are no longer tied."""
    if not isinstance(model, peft.PeftModel):
        return model
    adapted = lora.dequantized(model)
    base = models.base(adapted)
    head = base.get_output_embeddings()
    is_changed = head is not None and (_is_wrapped(head) or _is_wrapped(base.get_input_embeddings()))
    if is_changed:
        _give_own_weight(head)
    merged = adapted.base_model.merge_and_unload()
    if is_changed and base.get_output_embeddings().weight is not base.get_input_embeddings().weight:
        base.config.tie_word_embeddings = False
        base.config.get_text_config().tie_word_embeddings = False
    return merged


def _give_own_weight(head: nn.Module) -> None:
    """So that what is merged into a tied head or its embedding does not reach the other, unless it trained in both."""
    if isinstance(head, ModulesToSaveWrapper):  # PEFT has made a copy already
        return
    layer = getattr(head, "token_adapter", head)  # where single rows train
    if getattr(layer, "tied_adapter", None) is None:
        plain = cast(nn.Linear, getattr(layer, "base_layer", layer))
        plain.weight = nn.Parameter(plain.weight.clone())


def _is_wrapped(layer: nn.Module) -> bool:
    """Whether PEFT has put an adapter on it, or a copy that trains."""
    return hasattr(layer, "base_layer") or hasattr(layer, "original_module")


def is_causal_lm(source: models.Source) -> bool:
    """Whether its weights are those of a decoder with an output head."""
    is_classifier = "Classif" in str(source.config.architectures)
    return source.is_decoder and not source.config.is_encoder_decoder and not is_classifier


def export(
    make_job: Callable[[], Job],
    checkpoint: Path,
    out: Path,
    precision: str = "fp32",
    additions: Sequence[Callable[[Path], str]] = (),
) -> None:
    """Write the merged model to the new or empty folder `out`, whole or not at all.

    Each of `additions` is given the folder with the model in it, may write more files, and returns a section for the
    card. The model is checked after them, as it is shipped.
    """
    with torch.no_grad(), files.replacing(out, folder=True) as stage:
        job = make_job()
        was_quantized = models.is_quantized(job.model)
        job.source.copy_tokenizer(stage)
        _save(job, stage, DTYPES[precision], on_disk.is_needed(job.source) and not was_quantized)
        beside = store.trained_beside(checkpoint)
        if beside:
            _carry(beside, checkpoint, stage)
        sections = [add(stage) for add in additions]

        comparison = _compare(job.outputs(stage), job.expected, precision, was_quantized)
        if beside:
            comparison += f" {_not_applied(beside)}"
        is_as_evaluated = not beside and not adapters.base_change(checkpoint, job.source)
        _write_card(stage, checkpoint, job.source, [comparison, job.usage, *sections], with_metrics=is_as_evaluated)
    log.say(f"{comparison}\n{job.usage}")
    log.say(f"the model is in {out}")


def _save(job: Job, stage: Path, dtype: torch.dtype, is_large: bool) -> None:
    if not is_large:
        job.finish(merge(job.model), stage).to(dtype).save_pretrained(stage)
        return
    on_disk.merge_layers(job.model)
    model = job.finish(merge(job.model), stage)
    on_disk.cast(model, dtype)
    model.to(dtype).save_pretrained(stage, max_shard_size=on_disk.SHARD_BYTES)


def _compare(found: Tensor, expected: Tensor, precision: str, was_quantized: bool) -> str:
    """A sentence on how far the reloaded model is from the checkpoint. Refuses one that is too far."""
    error = float((found - expected).abs().max())
    size = max(1.0, float(expected.abs().max()))
    tolerance = TOLERANCE if precision == "fp32" and not was_quantized else _ROUNDED_TOLERANCE
    if not error <= size * tolerance:  # true of NaN too
        raise UserError(f"the merged model differs from the checkpoint by {error:.2g}, so nothing was written")

    def best_five(outputs: Tensor) -> Tensor:
        return outputs.argsort(dim=1, descending=True)[:, :5]

    reordered = (best_five(found) != best_five(expected)).any(dim=1)
    reference = "the checkpoint's on its quantised base, as evaluated" if was_quantized else "the checkpoint's"
    return (
        f"Reloaded in {precision}, its outputs are within {error:.2g} of {reference}. The five largest change their "
        f"order for {int(reordered.sum())} of {len(reordered)} test inputs."
    )


def _carry(beside: list[str], checkpoint: Path, stage: Path) -> None:
    """Put the tensors that trained beside the model into the export. The first format holds them only as masters."""
    if (checkpoint / store.BESIDE).exists():
        shutil.copyfile(checkpoint / store.BESIDE, stage / store.BESIDE)
        return
    stored = store.open_tensors(checkpoint, store.OPTIMIZER_FILES)
    masters = {name: stored[f"master/{name}"].get_tensor(f"master/{name}") for name in beside}
    store.write_tensors(stage / store.BESIDE, masters)


def _listing(names: list[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(map(card.code, names[:4])) + more


def _not_applied(beside: list[str]) -> str:
    return (
        f"This model does not apply {_listing(beside)}, which trained beside it and are in `{store.BESIDE}`. "
        "Its outputs are not those that were evaluated, unless your own code applies them as the recipe did."
    )


def check_checkpoint(folder: Path, source: models.Source, cfg: Model, base: str | None = None) -> None:
    """Refuse a checkpoint or an export that on `source` would not give the results that were evaluated.

    `base` is the user's `--base`, which says that they mean this base model.
    """
    if change := adapters.base_change(folder, source):
        mismatch(change, "name the right one with --base", cfg.allow_mismatch or bool(base))
    if beside := store.trained_beside(folder):
        problem = f"{_listing(beside)} trained beside the model of {folder}, and only your own code can apply that"
        mismatch(problem, "load it as its recipe does", cfg.allow_mismatch)
    if (folder / store.MANIFEST).exists() and store.read_manifest(folder).get("step") == 0:
        log.warn(
            f"{folder} is from before its run's first update. It stays `best` while no evaluation beats the start; "
            "`last` has the newest weights"
        )


def _write_card(
    stage: Path, checkpoint: Path, source: models.Source, paragraphs: list[str], with_metrics: bool
) -> None:
    manifest = store.read_manifest(checkpoint) if (checkpoint / store.MANIFEST).exists() else {}
    base = manifest.get("settings", {}).get("model", source.name)
    metrics = manifest.get("metrics", {}) if with_metrics else {}
    (stage / "README.md").write_text(card.card(base, manifest.get("step"), metrics, paragraphs), encoding="utf-8")
