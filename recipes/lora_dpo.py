"""Tune a chat model on preferences (DPO) with LoRA, from TRL's or LLaMA-Factory's formats.

The reference is the model that the run starts from: the base, or the base with the adapter of --init-from.
With no flags it teaches SmolLM2-135M to prefer docstrings in the imperative, as PEP 257 asks.
"""

from dataclasses import dataclass
from pathlib import Path

from engine import distributed, log, optim, state, zero
from engine.batches import Step
from engine.checkpoint import Checkpoints
from engine.config import POSITIVE, flag, flags, run_path
from engine.config.ds_config import deepspeed_config
from engine.dpo.encoder import Answers
from engine.dpo.task import DpoTask
from engine.models import lora
from engine.sampler import MegaBatchSampler
from engine.sft.model import TokenLosses
from engine.sft.task import ChatOptions

import deepspeed
import peft
import torch


@dataclass(frozen=True, kw_only=True)
class Config(ChatOptions):
    """`--help` lists all flags. A field that you add is one too, is saved with the run, and is checked on resume."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    batch_size: int = 8  # pairs a step, over all ranks
    beta: float = flag(0.1, "How closely the model is held to the reference.", POSITIVE)
    dropout: float | None = 0.0  # the reference is computed with none
    lora_rank: int = 16

    def experiment(self) -> str:
        """The run's name, apart from that of an SFT run on the same model."""
        return f"dpo-{super().experiment()}"


def build_model(cfg: Config, task: DpoTask, adapter: lora.Adapter | None) -> TokenLosses:
    """A module that gives each answer token's loss. There is no second model for the reference."""
    base, new_tokens = task.load_base()  # already partitioned under ZeRO-3
    config = peft.LoraConfig(r=cfg.lora_rank, lora_alpha=cfg.lora_alpha, bias=cfg.lora_bias, use_dora=cfg.lora_dora)
    model = lora.attach(base, cfg, adapter, tokens=new_tokens, config=config)
    return task.ready(model)


def pair_losses(chosen: Answers, rejected: Answers, beta: float) -> torch.Tensor:
    """One loss for each pair, in training and in evaluation. A step's loss is their mean."""
    margin = chosen.log_ratio - rejected.log_ratio
    return -torch.nn.functional.logsigmoid(beta * margin)


def train(cfg: Config, task: DpoTask, model: TokenLosses, checkpoints: Checkpoints) -> None:
    """The loop. Kill it at any moment, and the same command goes on from the last checkpoint."""
    world = task.world
    parameters = optim.groups(model, cfg.lr, cfg.weight_decay)
    optimizer = torch.optim.AdamW(parameters, betas=cfg.betas, eps=cfg.eps, fused=True)
    ds_config = deepspeed_config(cfg, model)
    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=ds_config)
    zero.adopt(engine)  # clipping, skipped updates and fp32 gradient sums, alike at every stage
    done = checkpoints.resume(engine)

    def backward(step: Step) -> None:
        for batch in step.micro_batches:
            pairs = task.encoder.compare(engine, batch)
            losses = pair_losses(pairs.chosen, pairs.rejected, cfg.beta)
            engine.backward((losses * pairs.weights).sum() * step.scale, scale_wrt_gas=False)  # filler has weight 0
            logged = {"loss": losses, **pairs.rewards(cfg.beta)}
            metrics.add(**{name: values * pairs.weights / step.weight for name, values in logged.items()})

    def evaluate_and_save(step: int) -> None:
        if task.dev and checkpoints.evaluation_is_due(step, every=cfg.eval_every or task.plan.steps_per_epoch):
            scores = task.evaluate(engine, steps.budget, stop.check_midway)
            checkpoints.record(step, scores, cfg.best_metric, cfg.best_direction)
            metrics.log_evaluation(step, scores)
        if checkpoints.save_is_due(step, every=cfg.save_every, minutes=10):
            checkpoints.save(step, state.snapshot(engine))  # a local copy; the adapter is gathered in the background

    sampler = MegaBatchSampler(len(task.train), cfg.batch_size, cfg.seed)
    steps = task.steps(sampler, start=done, end=checkpoints.last_step)
    with (
        log.Metrics(checkpoints.history, world) as metrics,
        distributed.StopRequests(world, cfg.max_minutes, checkpoints, cfg.stall_minutes) as stop,
    ):
        task.compute_reference(checkpoints, sampler, stop)
        evaluate_and_save(done)
        for step in steps:
            try:
                backward(step)  # a function, so that a call that fails leaves no graph behind
            except torch.OutOfMemoryError as error:
                steps.repeat_smaller(engine, error)
                metrics.discard()
                continue
            optim.set_lr(optimizer, step.lr_factor)
            engine.step()
            metrics.log(step.number, step.counts, **optim.report(engine))
            evaluate_and_save(step.number)
            stop.check()  # on a signal or at --max-minutes: saves, and leaves
        checkpoints.finish()
    log.say(checkpoints.summary())


def main(cfg: Config) -> Path:
    """Check the data and the model, then train. Returns the run folder."""
    world = distributed.start(cfg)
    task = DpoTask(cfg, world, pair_losses, cfg.beta, lr=1e-6 if cfg.full else 2e-5, max_length=1024)
    cfg = task.cfg  # with the rate, the precision and the memory plan filled in
    if cfg.dry_run:
        task.show()
        return run_path(cfg)
    with task.checkpoints(recipe=__file__) as checkpoints:
        model = build_model(cfg, task, task.starting_adapter(checkpoints))
        train(cfg, task, model, checkpoints)
    return checkpoints.path


if __name__ == "__main__":
    flags.run(main, Config)
