"""Getting a LoRA adapter out of a sharded model: `gather_adapter` against the usual ways."""

import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import sharded
from engine import state, zero

import deepspeed
import peft
import torch
import torch.distributed as dist
import tyro
from safetensors.torch import load_file
from transformers import Trainer


def contenders(trainer: Trainer) -> sharded.Contenders:
    """Each gives rank 0 the adapter's tensors."""
    model = trainer.model
    engine = trainer.model_wrapped
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    count = sum(zero.shape(p).numel() for p in trained.values())
    part = next(iter(trained.values())).new_zeros(count // dist.get_world_size())
    whole = part.repeat(dist.get_world_size())

    def gathered(names: list[str]) -> dict[str, torch.Tensor]:
        with deepspeed.zero.GatheredParameters([trained[name] for name in names]):
            return {name: trained[name].detach().to("cpu", copy=True) for name in names}

    def state_dict(_: Path) -> dict[str, torch.Tensor] | None:
        if engine.zero_optimization_stage() == 3:
            return engine._zero3_consolidated_16bit_state_dict()
        return model.state_dict()

    return {
        "zeroloop": lambda _: state.gather_adapter(model),
        "one gather a tensor": lambda _: {name: gathered([name])[name] for name in trained},
        "one GatheredParameters": lambda _: gathered(list(trained)),
        "full state dict": state_dict,
        "Trainer.save_model": lambda folder: trainer.save_model(str(folder)),
        "floor: bare all-gather": lambda _: dist.all_gather_single(whole, part),
    }


def check(trainer: Trainer, results: dict[str, Any]) -> None:
    """All give the same tensors."""
    if dist.get_rank() == 0:
        ours = results["zeroloop"]
        others = [load_file(results["Trainer.save_model"] / "adapter_model.safetensors")]
        for name in ("one gather a tensor", "one GatheredParameters", "full state dict"):
            others.append(peft.get_peft_model_state_dict(trainer.model, results[name], save_embedding_layers=False))
        for theirs in others:
            torch.testing.assert_close(ours, dict(theirs), rtol=0, atol=0, check_device=False)


if __name__ == "__main__":
    sharded.main("gather", tyro.cli(sharded.Config, description=__doc__), contenders, check)
