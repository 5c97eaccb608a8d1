"""Tune a prompt for T5 or BART (text to text) or BERT (classification), and save it as a plain PEFT adapter.

With no flags it teaches MiniLM, a small BERT, to tell the docstrings of classes from those of functions.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from engine import distributed, log, models, optim, schedule, state
from engine.batches import Step, Steps
from engine.checkpoint import Checkpoints, SideFiles
from engine.config import Options, flag, flags, identify, resolve, run_path
from engine.config.ds_config import deepspeed_config
from engine.data.index import Rows
from engine.distributed import StopRequests, World
from engine.models import lora
from engine.prompts import data as tables
from engine.prompts import evaluation, kinds
from engine.prompts.model import Prompted
from engine.prompts.options import PromptTuning
from engine.sampler import MegaBatchSampler
from engine.schedule import Plan

import deepspeed
import torch
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification


@dataclass(frozen=True, kw_only=True)
class Config(PromptTuning, Options):
    """A field that you add here is a flag, is saved with the run, and is checked on resume."""

    model: str = flag("sentence-transformers/all-MiniLM-L6-v2", "A Hugging Face name or a folder.", path=True)


class Data(NamedTuple):
    """The training set, and the dev sets by name."""

    train: Rows
    dev: dict[str, Rows]


def build_model(
    cfg: Config, source: models.Source, encoder: tables.Encoder, earlier: kinds.Earlier, adapter: lora.Adapter | None
) -> Prompted:
    """The frozen base behind its prompt. An encoder gets a head for the classes."""
    if encoder.to_text:
        model = models.load(source, cfg, AutoModelForSeq2SeqLM)
    else:
        model = models.load(source, cfg, AutoModelForSequenceClassification, encoder.classes)
    model = kinds.attach(model, cfg, source, earlier, adapter)
    device = distributed.current().device
    return models.ready(Prompted(model, encoder, device), cfg)


def rates(cfg: Config, source: models.Source) -> tuple[float | None, dict[str, float | None]]:
    """The default rate, and the rates that differ from --lr. T5's embeddings are hundreds of times BERT's in size."""
    if cfg.full:
        return None, {}
    default = 3.0 if "t5" in source.config.model_type and not cfg.pretrained_prompts else 0.01
    # These three have the embeddings' size, and take --lr itself. The other weights take a rate that moves with it.
    own: dict[str, float | None] = {"vectors": None, "gain": None, "shift": None}
    own["*"] = (cfg.lr or default) * 0.01 / default
    return default, own


def loss(logits: torch.Tensor, answers: torch.Tensor) -> torch.Tensor:
    """One value for each example. `answers` has its class or its target's tokens, padded with -100."""
    by_token = torch.nn.functional.cross_entropy(logits.flatten(0, 1), answers.flatten(), reduction="none")
    return by_token.view_as(answers).sum(1)


def evaluation_is_due(cfg: Config, plan: Plan, checkpoints: Checkpoints, step: int) -> bool:
    """At the start, at the end, and every `--eval-every` steps or else every epoch."""
    every = cfg.eval_every or plan.steps_per_epoch
    is_due = step % every == 0 or step == plan.total_steps or checkpoints.best_step is None
    return is_due and not checkpoints.is_evaluated(step)


def save_is_due(cfg: Config, checkpoints: Checkpoints, step: int) -> bool:
    """At the start, at a new best, and every `--save-every` steps or else at each evaluation and every ten minutes."""
    if step in (0, checkpoints.best_step):
        return True
    if cfg.save_every:
        return step % cfg.save_every == 0
    return checkpoints.is_evaluated(step) or checkpoints.minutes_since_save() > 10


def train(
    cfg: Config,
    world: World,
    plan: Plan,
    data: Data,
    model: Prompted,
    checkpoints: Checkpoints,
    own_rates: dict[str, float | None],
) -> None:
    """The loop. Kill it at any moment, and the same command goes on from the last checkpoint."""
    sampler = MegaBatchSampler(len(data.train), cfg.batch_size, cfg.seed)
    parameters = optim.groups(model, cfg.lr, cfg.weight_decay, own_rates)
    optimizer = torch.optim.AdamW(parameters, betas=cfg.betas, eps=cfg.eps, fused=True)
    ds_config = deepspeed_config(cfg, model)
    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=ds_config)
    done = checkpoints.resume(engine)

    def read(index: int, epoch: int) -> dict[str, Any]:
        return data.train[index]

    def backward(step: Step) -> None:  # a function, so that a call that runs out of memory leaves no graph behind
        for batch in step.micro_batches:
            inputs = model.collate(batch)
            logits = engine(**inputs, logits=True)
            summed = (loss(logits, inputs["answers"]) * inputs["real"]).sum()
            engine.backward(summed * step.scale, scale_wrt_gas=False)
            metrics.add(loss=summed / step.weight)

    def evaluate_and_save(step: int) -> None:
        if data.dev and evaluation_is_due(cfg, plan, checkpoints, step):
            fitting = replace(cfg, micro_tokens=steps.budget)  # which is lowered when memory runs out
            scores = evaluation.evaluate(engine, data.dev, fitting, world, stop.check_midway)
            checkpoints.record(step, scores, cfg.best_metric, cfg.best_direction)
            metrics.log_evaluation(step, scores)
        if save_is_due(cfg, checkpoints, step):
            checkpoints.save(step, state.snapshot(engine))  # a local copy; the adapter is gathered in the background

    end = checkpoints.last_step
    steps = Steps(
        sampler, plan, read, model.encoder, world, budget=cfg.micro_tokens, seed=cfg.seed, start=done, end=end
    )
    with (
        log.Metrics(checkpoints.history, world) as metrics,
        StopRequests(world, cfg.max_minutes, checkpoints, cfg.stall_minutes) as stop,
    ):
        evaluate_and_save(done)
        for step in steps:
            try:
                backward(step)
            except torch.OutOfMemoryError as error:
                steps.repeat_smaller(engine, error)
                metrics.discard()
                continue
            optim.set_lr(optimizer, step.lr_factor)
            engine.step()
            metrics.log(step.number, step.counts, **optim.report(engine))
            evaluate_and_save(step.number)
            if step.number < end:
                stop.check()  # on a signal or at --max-minutes: saves, and leaves
        checkpoints.finish()
    log.say(checkpoints.summary())


def main(cfg: Config) -> Path:
    """Check the data and the model, then train. Returns the run folder."""
    world = distributed.start(cfg)
    for name in cfg.metrics:
        evaluation.find(name)  # a mistyped one is refused before the slow work
    data = Data(*tables.load(cfg, world))
    source = models.fetch(cfg, world)
    default_lr, own_rates = rates(cfg, source)
    cfg = resolve(cfg, source, world, default_lr)
    encoder = tables.Encoder(source, data.train.facts["classes"], cfg)
    encoder.require_writable(data.train)
    if cfg.dry_run:
        encoder.show(data.train[0])
        return run_path(cfg)
    earlier = world.on_main(lambda: kinds.Earlier(cfg, source.width))

    plan = schedule.plan(len(data.train), vars(cfg))
    identity = identify(
        cfg,
        plan,
        {"data": data.train, "base model": source, "input format": encoder, "set of earlier prompts": earlier},
        data.dev,
        recipe=__file__,
    )
    side_files: list[SideFiles] = [encoder.save, source.copy_tokenizer if cfg.full else earlier.save]
    with Checkpoints(run_path(cfg), identity, world, cfg.keep, side_files) as checkpoints:
        adapter = lora.starting_adapter_of(cfg.init_from, checkpoints.newest, world)
        model = build_model(cfg, source, encoder, earlier, adapter)
        train(cfg, world, plan, data, model, checkpoints, own_rates)
    return checkpoints.path


if __name__ == "__main__":
    flags.run(main, Config)
