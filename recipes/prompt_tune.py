"""Tune a prompt for T5 or BART (text to text) or BERT (classification), and save it as a plain PEFT adapter.

With no flags it teaches MiniLM, a small BERT, to tell the docstrings of classes from those of functions.
"""

from dataclasses import dataclass
from pathlib import Path

from engine import distributed, log, models, optim, state, zero
from engine.batches import Step
from engine.checkpoint import Checkpoints
from engine.config import flags, run_path
from engine.config.ds_config import deepspeed_config
from engine.models import lora
from engine.prompts import kinds
from engine.prompts.model import Prompted
from engine.prompts.options import PromptTuning
from engine.prompts.task import PromptTask
from engine.sampler import MegaBatchSampler

import deepspeed
import torch
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification


@dataclass(frozen=True, kw_only=True)
class Config(PromptTuning):
    """`--help` lists all flags. A field that you add is one too, is saved with the run, and is checked on resume."""

    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    batch_size: int = 16  # rows a step, over all ranks
    n_tokens: int = 20  # the prompt's length
    lr: float | None = None  # None: by the size of the model's embeddings


def build_model(cfg: Config, task: PromptTask, adapter: lora.Adapter | None) -> Prompted:
    """The frozen base behind its prompt. An encoder gets a head for the classes."""
    if task.encoder.to_text:
        base = models.load(task.source, cfg, AutoModelForSeq2SeqLM)
    else:
        base = models.load(task.source, cfg, AutoModelForSequenceClassification, task.encoder.classes)
    model = kinds.attach(base, cfg, task.source, task.earlier, adapter)
    return models.ready(Prompted(model, task.encoder, task.world.device), cfg)


def loss(logits: torch.Tensor, answers: torch.Tensor) -> torch.Tensor:
    """One value for each example. `answers` has its class or its target's tokens, padded with -100."""
    by_token = torch.nn.functional.cross_entropy(logits.flatten(0, 1), answers.flatten(), reduction="none")
    return by_token.view_as(answers).sum(1)


def train(cfg: Config, task: PromptTask, model: Prompted, checkpoints: Checkpoints) -> None:
    """The loop. Kill it at any moment, and the same command goes on from the last checkpoint."""
    world = task.world
    parameters = optim.groups(model, cfg.lr, cfg.weight_decay, task.rates)
    optimizer = torch.optim.AdamW(parameters, betas=cfg.betas, eps=cfg.eps, fused=True)
    ds_config = deepspeed_config(cfg, model)
    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=ds_config)
    zero.adopt(engine)  # clipping, skipped updates and fp32 gradient sums, alike at every stage
    done = checkpoints.resume(engine)

    def backward(step: Step) -> None:
        for batch in step.micro_batches:
            inputs = model.collate(batch)
            logits = engine(**inputs, logits=True)
            summed = (loss(logits, inputs["answers"]) * inputs["real"]).sum()  # filler is not real
            engine.backward(summed * step.scale, scale_wrt_gas=False)  # the mean over the whole mega-batch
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
    task = PromptTask(cfg, world)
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
