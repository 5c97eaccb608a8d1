"""Fine-tune a chat model with LoRA, on messages, ShareGPT, Alpaca, prompt/completion or plain text.

With no flags it teaches SmolLM2-135M to write the docstrings of Python's standard library.
"""

from dataclasses import dataclass
from pathlib import Path

from engine import distributed, log, optim, state, zero
from engine.batches import Step
from engine.checkpoint import Checkpoints
from engine.config import flags, run_path
from engine.config.ds_config import deepspeed_config
from engine.models import lora
from engine.sampler import MegaBatchSampler
from engine.sft.model import TokenLosses
from engine.sft.task import ChatOptions, SftTask

import deepspeed
import peft
import torch


@dataclass(frozen=True, kw_only=True)
class Config(ChatOptions):
    """`--help` lists all flags. A field that you add is one too, is saved with the run, and is checked on resume."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    batch_size: int = 8  # rows a step, over all ranks
    lr: float | None = None  # None: by the model's size
    lora_rank: int = 16

    def experiment(self) -> str:
        """The run's name, apart from that of a reranker's run on the same model."""
        return f"sft-{super().experiment()}"


def build_model(cfg: Config, task: SftTask, adapter: lora.Adapter | None) -> TokenLosses:
    """A module that gives each taught token's loss."""
    base, new_tokens = task.load_base()  # already partitioned under ZeRO-3
    config = peft.LoraConfig(r=cfg.lora_rank, lora_alpha=cfg.lora_alpha, bias=cfg.lora_bias, use_dora=cfg.lora_dora)
    model = lora.attach(base, cfg, adapter, tokens=new_tokens, config=config)
    return task.ready(model)


def train(cfg: Config, task: SftTask, model: TokenLosses, checkpoints: Checkpoints) -> None:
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
            inputs, weights = task.encoder.collate(batch)  # filler has weight 0
            token_losses = engine(**inputs)  # -log p of each taught token
            summed = (token_losses * weights).sum()
            engine.backward(summed * step.scale, scale_wrt_gas=False)  # the mean over the whole mega-batch's tokens
            metrics.add(loss=summed / step.weight)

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
    task = SftTask(cfg, world, max_length=2048)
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
