"""`zeroloop export`: a merged model that stock transformers loads. It is reloaded and compared before it is kept."""

import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from engine import files, log, models
from engine.checkpoint import probe, store
from engine.checkpoint.identity import mismatch
from engine.config import DTYPES
from engine.errors import UserError
from engine.models import adapters, card, lora, on_disk

import peft
import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

# How far the reloaded model's outputs may be from the checkpoint's, relative to the largest.
_TOLERANCE = 1e-3
_ROUNDED_TOLERANCE = 0.1  # where either of the two computes with fewer bits than fp32

# How far the checkpoint's outputs may be from the live model's, relative to their norm. Published models of up to
# 135M parameters differ by under 2% between bf16 and fp32. Quantising turns some of that rounding into whole levels.
_HALF_TOLERANCE = 0.06
_QUANTISED_TOLERANCE = 0.15

# The settings with which a checkpoint is opened for export: plain layers, in full precision.
EXACT: dict[str, Any] = {"precision": "fp32", "fast": False}


class Probe(Protocol):
    """A few inputs on which an export must agree with its checkpoint. Outputs are one vector for each input."""

    @property
    def expected(self) -> Sequence[Tensor]:
        """The checkpoint's outputs."""

    def outputs(self, folder: Path) -> Sequence[Tensor]:
        """Those of the model in `folder`, as stock transformers loads it."""


class Job(NamedTuple):
    """What a task supplies for its export."""

    source: models.Source
    model: nn.Module  # as trained: an adapter is not yet merged
    probe: Probe
    usage: str  # for the model card, in Markdown
    # Given the merged model and the folder, writes more files, and returns the model to save.
    finish: Callable[[PreTrainedModel, Path], PreTrainedModel]
    repeat: Callable[[Any], Tensor | None]  # what `model` gives for the inputs of the live model's probe
    usual_norm: float = 1.0  # of those outputs, where the probe's may be small by chance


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


def export(
    make_job: Callable[[], Job],
    checkpoint: Path,
    out: Path,
    precision: str = "fp32",
    additions: Sequence[Callable[[Path, Job], str]] = (),
    allow_mismatch: bool = False,
) -> None:
    """Write the merged model to the new or empty folder `out`, whole or not at all.

    Each of `additions` is given the model's folder and the job, may write more files, and returns a section for the
    card. The model is checked after them, as it is shipped.
    """
    with torch.no_grad(), files.replacing(out, folder=True) as stage:
        job = make_job()
        live = compare_with_live(job, checkpoint, allow_mismatch)
        was_quantized = models.is_quantized(job.model)
        job.source.copy_tokenizer(stage)
        _save(job, stage, DTYPES[precision], on_disk.is_needed(job.source) and not was_quantized)
        beside = carry_beside(checkpoint, stage)
        sections = [add(stage, job) for add in additions]

        comparison = _compare(job.probe.outputs(stage), job.probe.expected, precision, was_quantized)
        comparison = f"{comparison} {live.sentence}".rstrip()
        if beside:
            comparison += f" {not_applied(beside)}"
        is_as_evaluated = live.agrees and not beside and not adapters.base_change(checkpoint, job.source)
        write_card(stage, checkpoint, job.source, [comparison, job.usage, *sections], with_metrics=is_as_evaluated)
    log.say(f"{comparison}\n{job.usage}")
    log.say(f"the model is in {out}")


class LiveComparison(NamedTuple):
    """The outcome of `compare_with_live`."""

    agrees: bool = True
    sentence: str = ""  # for the card


def compare_with_live(job: Job, checkpoint: Path, allow_mismatch: bool) -> LiveComparison:
    """Refuse a checkpoint that, loaded afresh, is not the model that was training. One with no probe passes."""
    live = probe.read(checkpoint)
    if live is None:
        return LiveComparison()
    expected = torch.tensor(live.outputs)
    found = job.repeat(live.inputs)
    gaps = found - expected if found is not None and found.shape == expected.shape else torch.tensor(math.inf)
    error = float(gaps.abs().max())
    settings = store.trained_with(checkpoint).get("settings", {})
    if gaps.norm() <= _live_tolerance(settings, job.model) * max(float(expected.norm()), job.usual_norm):
        return LiveComparison(True, f"The checkpoint's outputs are within {error:.2g} of the live model's in training.")
    problem = f"loaded afresh, {checkpoint} differs by {error:.2g} from the model that was training"
    mismatch(problem, "put what the recipe changes, by a hook or in `forward`, into the weights", allow_mismatch)
    return LiveComparison(False, f"The checkpoint's outputs differ by {error:.2g} from the live model's in training.")


def _live_tolerance(trained_with: dict[str, Any], model: nn.Module) -> float:
    is_exact = trained_with.get("precision") == "fp32"
    if not models.is_quantized(model):
        return _TOLERANCE if is_exact else _HALF_TOLERANCE
    # 8-bit layers round their inputs too.
    return _TOLERANCE if is_exact and trained_with.get("quantize") == "nf4" else _QUANTISED_TOLERANCE


def _save(job: Job, stage: Path, dtype: torch.dtype, is_large: bool) -> None:
    if not is_large:
        job.finish(merge(job.model), stage).to(dtype).save_pretrained(stage)
        return
    on_disk.merge_layers(job.model)
    model = job.finish(merge(job.model), stage)
    on_disk.cast(model, dtype)
    model.to(dtype).save_pretrained(stage, max_shard_size=on_disk.SHARD_BYTES)


def difference(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest between two sets of outputs."""
    return float((torch.cat([*found]) - torch.cat([*expected])).abs().max())


def refuse_if_far(what: str, found: Sequence[Tensor], expected: Sequence[Tensor], is_rounded: bool = False) -> None:
    """Refuse outputs that are not the `expected` ones. `is_rounded` says that either side has fewer bits than fp32."""
    error = difference(found, expected)
    size = max(1.0, float(torch.cat([*expected]).abs().max()))
    if not error <= size * (_ROUNDED_TOLERANCE if is_rounded else _TOLERANCE):  # true of NaN too
        raise UserError(f"{what} differs from the checkpoint by {error:.2g}, so nothing was written")


def _compare(found: Sequence[Tensor], expected: Sequence[Tensor], precision: str, was_quantized: bool) -> str:
    """A sentence on how far the reloaded model is from the checkpoint. Refuses one that is too far."""
    refuse_if_far("the merged model", found, expected, is_rounded=precision != "fp32" or was_quantized)
    error = difference(found, expected)

    def best_five(outputs: Tensor) -> list[int]:
        return outputs.argsort(descending=True)[:5].tolist()

    reordered = sum(best_five(ours) != best_five(theirs) for ours, theirs in zip(found, expected, strict=True))
    reference = "the checkpoint's on its quantised base, as evaluated" if was_quantized else "the checkpoint's"
    return (
        f"Reloaded in {precision}, its outputs are within {error:.2g} of {reference}. The five largest change their "
        f"order for {reordered} of {len(expected)} test inputs."
    )


def carry_beside(checkpoint: Path, stage: Path) -> list[str]:
    """Put the tensors that trained beside the model into the export, and return their names."""
    beside = store.trained_beside(checkpoint)
    if (checkpoint / store.BESIDE).exists():
        shutil.copyfile(checkpoint / store.BESIDE, stage / store.BESIDE)
    elif beside:  # the first format holds them only as masters
        stored = store.open_tensors(checkpoint, store.OPTIMIZER_FILES)
        masters = {name: stored[f"master/{name}"].get_tensor(f"master/{name}") for name in beside}
        store.write_tensors(stage / store.BESIDE, masters)
    return beside


def not_applied(beside: list[str]) -> str:
    """For the card of an export that holds such tensors."""
    return (
        f"This model does not apply {card.listing(beside)}, which trained beside it and are in `{store.BESIDE}`. "
        "Its outputs are not those that were evaluated, unless your own code applies them as the recipe did."
    )


def write_card(
    stage: Path,
    checkpoint: Path,
    source: models.Source,
    paragraphs: list[str],
    with_metrics: bool,
    library: str = "transformers",
) -> None:
    """README.md, with what the checkpoint knows of its run."""
    manifest = store.trained_with(checkpoint)
    base = manifest.get("settings", {}).get("model", source.name)
    if Path(base).is_absolute():  # --base may give its name on the hub
        base = source.name
    metrics = manifest.get("metrics", {}) if with_metrics else {}
    text = card.card(base, manifest.get("step"), metrics, paragraphs, library)
    (stage / "README.md").write_text(text, encoding="utf-8")
