"""`zeroloop inspect`: verify and describe a run, a checkpoint or anyone's adapter."""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from engine import log
from engine.checkpoint import folder, store
from engine.errors import UserError
from engine.log import tracking

import torch


def _tensors(path: Path, manifest: dict) -> list[str]:
    weights = store.open_tensors(path, "adapter_model*.safetensors") or store.open_tensors(path, "model*.safetensors")
    if not weights:
        raise UserError(f"{path} holds no safetensors weights" + ", and pickles are not read" * any(path.glob("*.bin")))
    moments = {
        k: h for k, h in store.open_tensors(path, "optimizer*.safetensors").items() if k.startswith("exp_avg_sq/")
    }
    flagged, count = defaultdict(list), 0
    for name, handle in weights.items():
        tensor = handle.get_tensor(name)
        count += tensor.numel()
        if not tensor.numel():
            flagged["empty"].append(name)
        elif not torch.isfinite(tensor).all():
            flagged["not finite"].append(name)
        elif not manifest and ("lora_B" in name or "lora_embedding_A" in name) and not tensor.any():
            flagged["never trained"].append(name)
    # With our own checkpoints there is better evidence: Adam has seen no gradient.
    unmoved = [name.partition("/")[2] for name, handle in moments.items() if not handle.get_tensor(name).any()]
    log.say(f"  {len(weights):,} tensors, {count:,} parameters")
    if manifest and not manifest["adam_step"]:
        log.say("  never trained: it is from before the first update")
    if unmoved and len(unmoved) < len(moments):  # as LoRA's A after one step, or a layer that nothing reads
        log.say(f"  never trained: {len(unmoved)} of the tensors, such as {unmoved[0]}")
    elif unmoved:
        flagged["never trained"] = unmoved
    return [f"{path}: {kind}: {len(names)} of the tensors, such as {names[0]}" for kind, names in flagged.items()]


def _checkpoint(path: Path, deep: bool = True) -> list[str]:
    try:
        manifest = store.verify(path) if (path / store.MANIFEST).exists() or not deep else {}
        metrics = "".join(f", {key} {value:.4f}" for key, value in manifest.get("metrics", {}).items())
        state = (
            f"format {manifest['format']}, step {manifest.get('step', '?')}, checksums hold"
            if manifest
            else "no manifest"
        )
        log.say(f"{path}: {state}{metrics}")
        if deep and (path / "adapter_config.json").exists():
            config = json.loads((path / "adapter_config.json").read_bytes())
            size = f"rank {config['r']}" if "r" in config else f"{config.get('num_virtual_tokens')} tokens"
            log.say(f"  {config.get('peft_type')} adapter, {size}, for {config.get('base_model_name_or_path')}")
        return _tensors(path, manifest) if deep else []
    except (UserError, ValueError) as error:
        return [str(error)]


def inspect(path: Path) -> list[str]:
    """Print what is there, and return the problems."""
    if not path.is_dir():
        raise UserError(f"{path} is not a folder")
    if not (settings := folder.read_config(path)):
        return _checkpoint(path)
    steps, problems = [row["step"] for row in tracking.read_metrics(path) if "lr" in row], []
    saved = [*folder.checkpoints(path).values(), *(path / name for name in folder.ALIASES if (path / name).exists())]
    step, state = 0, "unfinished"
    for checkpoint in saved:
        with suppress(UserError):
            if (manifest := store.verify(checkpoint)).get("step", -1) >= step:
                step = manifest["step"]
                state = "finished" if manifest["ended"] or step == settings["total_steps"] else "unfinished"
    log.say(f"{path}: a run of {settings['model']}, {state}, saved at step {step} of {settings['total_steps']}")
    log.say(settings["trains"])
    if steps != list(range(1, max(step, len(steps)) + 1)):
        problems.append(f"{path / tracking.METRICS} has a doubled or missing step")
    problems += [f"{path / name} is missing" for name in folder.ALIASES if saved and not (path / name).exists()]
    for checkpoint in saved:
        problems += _checkpoint(checkpoint, deep=checkpoint.name == "last")
    return problems if saved else [*problems, f"{path} has no checkpoint"]
