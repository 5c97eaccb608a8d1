"""A resumable checkpoint of a LoRA run: how long training stalls, against Trainer and DeepSpeed."""

import os
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import sharded
from engine import zero
from engine.checkpoint import tensors

import torch
import torch.distributed as dist
import tyro
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from safetensors.torch import load_file


def contenders(trainer: Any) -> sharded.Contenders:
    engine = trainer.model_wrapped
    trained = [p for p in trainer.model.parameters() if p.requires_grad]
    count = 4 * sum(zero.shape(p).numel() for p in trained)  # weights, masters and two moments
    part = torch.zeros(count // dist.get_world_size(), device=engine.device)
    whole, payload = part.repeat(dist.get_world_size()), bytes(4 * count)

    def trainers(folder: Path) -> None:
        trainer.args.output_dir = str(folder)
        trainer._save_checkpoint(engine, None)

    def deepspeeds(folder: Path) -> None:
        engine.save_checkpoint(str(folder), exclude_frozen_parameters=True)

    def write(folder: Path) -> None:
        if dist.get_rank() == 0:
            folder.mkdir(parents=True)
            with (folder / "bytes").open("wb") as file:
                file.write(payload)
                os.fsync(file)

    return {
        "zeroloop": lambda folder: tensors.snapshot(engine, folder, {}),
        "Trainer's checkpoint": trainers,
        "DeepSpeed, without frozen weights": deepspeeds,
        "floor: bare all-gather": lambda _: dist.all_gather_single(whole, part),
        "floor: bare write": write,
    }


def check(trainer: Any, results: dict[str, Any]) -> None:
    """Our adapter is Trainer's, and our optimizer file is the state that DeepSpeed's own getters give."""
    dist.barrier()
    theirs = next(results["Trainer's checkpoint"].rglob("adapter_model.safetensors"))
    torch.testing.assert_close(load_file(results["zeroloop"] / theirs.name), load_file(theirs), rtol=0, atol=0)
    ours, engine = load_file(results["zeroloop"] / "optimizer.safetensors"), trainer.model_wrapped
    for name, p in trainer.model.named_parameters():
        if p.requires_grad and engine.zero_optimization_stage():
            found = [safe_get_full_fp32_param(p), *(safe_get_full_optimizer_state(p, kind) for kind in zero.KINDS[1:])]
            assert all(torch.equal(ours[f"{kind}/{name}"], x.cpu()) for kind, x in zip(zero.KINDS, found, strict=True))


if __name__ == "__main__":
    sharded.main("save", tyro.cli(sharded.Config, description=__doc__), contenders, check)
