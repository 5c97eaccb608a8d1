"""`zeroloop export --adapter`: what one uploads. It holds no optimizer, and no path of this host."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engine import distributed, files, log, models
from engine.checkpoint import probe, store
from engine.errors import UserError
from engine.models import adapters, card, spec_file
from engine.models import export as merging
from engine.models.source import copy_templates

import torch

_CONFIG = "adapter_config.json"
_COPIED = (
    *(_CONFIG, store.ADAPTER, spec_file.NAME, probe.FILE),
    # What sentence-transformers saves beside an adapter:
    *("modules.json", "*sentence_*.json", "[0-9]*_*/config.json", "[0-9]*_*/model.safetensors"),
)
_NEEDED_SETTINGS = ("precision", "quantize", "day", "parse_special_tokens", "accept")
_PATH_KEYS = ("name_or_path", "_file")  # the endings of the keys under which transformers and PEFT note a path


def export(
    checkpoint: Path,
    out: Path,
    make_job: Callable[..., merging.Job] | None,
    allow_mismatch: bool,
    settings: dict[str, Any],
) -> None:
    """Write the folder `out`, whole or not at all. `settings` are those of `models.open_checkpoint`."""
    if not (checkpoint / _CONFIG).is_file():
        raise UserError(f"{checkpoint} holds no adapter: export it without --adapter")
    saved = models.open_checkpoint(checkpoint, models.Inference, distributed.alone("cpu"), **settings)
    live = merging.LiveComparison()
    if make_job and probe.read(checkpoint):
        with torch.no_grad():
            live = merging.compare_with_live(make_job(checkpoint, **settings), checkpoint, allow_mismatch)

    with files.replacing(out, folder=True) as stage:
        for path in (path for pattern in _COPIED for path in checkpoint.glob(pattern)):
            target = stage / path.relative_to(checkpoint)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
        saved.source.copy_tokenizer(stage)
        copy_templates(checkpoint, stage)
        if settings.get("base") and not Path(saved.source.name).is_absolute():
            _update(stage / _CONFIG, {"base_model_name_or_path": saved.source.name, "revision": saved.source.commit})
        for path in stage.glob("*config.json"):
            _drop_local_paths(path)
        _write_trained_with(saved, stage)
        beside = merging.carry_beside(checkpoint, stage)
        paragraphs = [_usage(saved), live.sentence, merging.not_applied(beside) if beside else ""]
        is_as_evaluated = live.agrees and not beside and not adapters.base_change(checkpoint, saved.source)
        merging.write_card(stage, checkpoint, saved.source, list(filter(None, paragraphs)), is_as_evaluated, "peft")
    log.say("\n".join(filter(None, [*paragraphs, f"the adapter is in {out}"])))


def _update(path: Path, changes: dict[str, Any]) -> None:
    if changes:
        path.write_text(files.to_json(spec_file.read_json(path) | changes), encoding="utf-8")


def _drop_local_paths(path: Path) -> None:
    noted = {key: value for key, value in spec_file.read_json(path).items() if key.endswith(_PATH_KEYS)}
    local = [key for key, value in noted.items() if isinstance(value, str) and Path(value).is_absolute()]
    _update(path, dict.fromkeys(local))


def _write_trained_with(saved: models.SavedModel, stage: Path) -> None:
    needed = {name: saved.trained_with[name] for name in _NEEDED_SETTINGS if name in saved.trained_with}
    trained_on = store.trained_with(saved.folder).get("fingerprints", {}).get("base model", saved.source.fingerprint)
    notes = {"settings": needed, "fingerprints": {"base model": trained_on}}
    (stage / store.TRAINED_WITH).write_text(files.to_json(notes), encoding="utf-8")


def _usage(saved: models.SavedModel) -> str:
    source = saved.source
    sentences = ["Load it onto its base model with `peft.PeftModel.from_pretrained`, and use the tokenizer beside it."]
    if Path(source.name).is_absolute():
        sentences.append(f"The base was a folder, {card.code(Path(source.name).name)}: zeroloop takes it as `--base`.")
    if saved.cfg.quantize:
        sentences.append(f"It was trained with the base quantised to {saved.cfg.quantize}, so load that likewise.")
    if source.tokenizer_files:
        sentences.append(
            "If the tokenizer has more tokens than the base has rows, call `resize_token_embeddings` first."
        )
    return " ".join(sentences)
