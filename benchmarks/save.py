"""A resumable checkpoint: how long training stalls, against Trainer, DeepSpeed and torch's asynchronous save."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import sharded
from engine import distributed, state, zero
from engine.checkpoint import Checkpoints, Identity, store

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import tyro
from deepspeed import DeepSpeedEngine
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from safetensors.torch import load_file
from transformers import Trainer


def _as_a_recipe_saves(engine: DeepSpeedEngine) -> sharded.Contender:
    """The recipes' own line, in a run folder. Its checkpoint is then moved to where the rig looks."""
    world = distributed.start()
    run = Path(world.on_main(tempfile.mkdtemp))
    checkpoints = Checkpoints(run, Identity(total_steps=10**6), world, keep=1).__enter__()
    engine.global_steps = 0
    checkpoints.resume(engine)

    def save(folder: Path) -> Callable[[], None]:
        engine.global_steps += 1
        checkpoints.save(engine.global_steps, state.snapshot(engine))

        def finish() -> None:
            checkpoints.wait()
            world.on_main(lambda: (run / "last").rename(folder))

        return finish

    return save


def contenders(trainer: Trainer) -> sharded.Contenders:
    """Each saves the trained weights and Adam's state."""
    engine = trainer.model_wrapped
    own = zero.state_buffers(engine)  # this rank's masters and moments, as DeepSpeed holds them
    ours = _as_a_recipe_saves(engine)
    payload = bytes(sum(4 * 4 * zero.shape(p).numel() for p in trainer.model.parameters() if p.requires_grad))
    group = dist.new_group(backend="gloo")

    def trainers(folder: Path) -> None:
        trainer.args.output_dir = str(folder)
        trainer._save_checkpoint(engine, None)

    def deepspeeds(folder: Path) -> None:
        engine.save_checkpoint(str(folder), exclude_frozen_parameters=True)

    def torchs(folder: Path) -> Callable[[], object]:
        shards = {f"{dist.get_rank()}/{at}": tensor.detach() for at, tensor in enumerate(own)}
        future: Any = dcp.async_save(shards, checkpoint_id=folder, process_group=group)
        return future.result

    def write(folder: Path) -> None:
        if dist.get_rank() == 0:
            folder.mkdir(parents=True)
            with (folder / "bytes").open("wb") as file:
                file.write(payload)
                os.fsync(file)

    found: sharded.Contenders = {"zeroloop": ours, "torch's async_save": torchs}
    if hasattr(trainer.model, "peft_config"):
        found["Trainer's checkpoint"] = trainers
        found["DeepSpeed, without frozen weights"] = deepspeeds
    found["floor: bare local copy"] = lambda _: [tensor.detach().to("cpu", copy=True) for tensor in own]
    found["floor: bare write"] = write
    return found


def check(trainer: Trainer, results: dict[str, Path]) -> None:
    """Our adapter is Trainer's, and our optimizer's files hold the state that DeepSpeed's own getters give."""
    dist.barrier()
    if "Trainer's checkpoint" in results:
        theirs = next(results["Trainer's checkpoint"].rglob(store.ADAPTER))
        torch.testing.assert_close(load_file(results["zeroloop"] / store.ADAPTER), load_file(theirs), rtol=0, atol=0)
    if not trainer.model_wrapped.zero_optimization_stage():  # where it has no getters
        return
    ours = store.open_tensors(results["zeroloop"], "optimizer*.safetensors")
    for name, parameter in trainer.model.named_parameters():
        if parameter.requires_grad:
            expected = {key: safe_get_full_optimizer_state(parameter, key) for key in ("exp_avg", "exp_avg_sq")}
            expected["master"] = safe_get_full_fp32_param(parameter)
            for key, tensor in expected.items():
                assert torch.equal(ours[f"{key}/{name}"].get_tensor(f"{key}/{name}"), tensor.cpu())


if __name__ == "__main__":
    sharded.main("save", tyro.cli(sharded.Config, description=__doc__), contenders, check)
