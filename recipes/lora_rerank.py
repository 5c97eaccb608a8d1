"""Train a reranker with LoRA: a cross-encoder, a causal LM that says yes or no, or a vision-language model.

With no flags it trains MiniLM on code search over Python's standard library.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from engine import distributed, log, models, optim, schedule, state
from engine.batches import Step, Steps
from engine.checkpoint import Checkpoints, SideFiles, start_of
from engine.config import flag, flags, identify, resolve, run_path
from engine.config.ds_config import deepspeed_config
from engine.distributed import StopRequests, World
from engine.models import lora
from engine.packing import Packer
from engine.rerank import evaluation, groups, losses, scorers, sparse, templates, training
from engine.rerank.inputs import InputBuilder
from engine.rerank.options import Reranking
from engine.rerank.scorers import Scorer
from engine.rerank.vision.parts import choose_parts, part_rates
from engine.sampler import MegaBatchSampler
from engine.schedule import Plan

import deepspeed
import torch
from torch import nn


@dataclass(frozen=True, kw_only=True)
class Config(Reranking):
    """A field that you add here is a flag, is saved with the run, and is checked on resume."""

    model: str = flag("cross-encoder/ms-marco-MiniLM-L6-v2", "A Hugging Face name or a folder.", path=True)


class Data(NamedTuple):
    """The training set, and the dev sets by name."""

    train: groups.Groups
    dev: dict[str, groups.Groups]


def choose_input(cfg: Config, source: models.Source, data: Data) -> templates.Spec:
    """The template, the answers and the lengths. A run keeps those that it began with."""
    saved = templates.saved_spec(start_of(run_path(cfg), cfg.init_from or cfg.resume_from))
    pictures = not all(each.is_text_only.all() for each in (data.train, *data.dev.values()))
    return templates.choose(cfg, source, saved, data.train.instruction, pictures=pictures, adapter=cfg.init_from)


def build_model(cfg: Config, source: models.Source, builder: InputBuilder, adapter: lora.Adapter | None) -> Scorer:
    """A module that gives one score for each candidate of a micro-batch."""
    base = scorers.load_base(source, builder.spec, cfg)  # already partitioned under ZeRO-3
    parts = choose_parts(base, builder.family, cfg, cfg.full)  # of a model that has a vision tower
    model: nn.Module = lora.attach(base, cfg, adapter, parts.whole, parts.frozen)
    scorer = scorers.wrap(model, builder, cfg)
    return models.ready(scorer, cfg)


def loss(cfg: Config, scores: torch.Tensor, batch: training.Batch, top_grade: float) -> torch.Tensor:
    """One value for each group."""
    if cfg.loss == "kl":
        distilled = losses.kl(scores, batch.teacher, batch.offsets, cfg.temperature)
        return distilled + cfg.label_weight * losses.softmax(scores, batch.labels, batch.offsets)
    if cfg.loss == "bce":
        return losses.bce(scores, batch.labels / max(top_grade, 1), batch.offsets)
    targets = batch.teacher if cfg.loss in ("mse", "margin-mse") else batch.labels
    return losses.LOSSES[cfg.loss].function(scores, targets, batch.offsets)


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


def train(cfg: Config, world: World, plan: Plan, data: Data, model: Scorer, checkpoints: Checkpoints) -> None:
    """The loop. Kill it at any moment, and the same command goes on from the last checkpoint."""
    sampler = MegaBatchSampler(len(data.train), cfg.batch_size, cfg.seed, data.train.is_text_only)
    parameters = optim.groups(model, cfg.lr, cfg.weight_decay, part_rates(model.builder.family, cfg))
    optimizer = torch.optim.AdamW(parameters, betas=cfg.betas, eps=cfg.eps, fused=True)
    ds_config = deepspeed_config(cfg, model)
    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=ds_config)
    done = checkpoints.resume(engine)

    def read(index: int, epoch: int) -> groups.Group:
        return groups.draw(data.train[index], cfg.group_size, cfg.listwise, cfg.seed, epoch, index)

    def group_losses(scores: torch.Tensor, batch: training.Batch) -> torch.Tensor:
        return loss(cfg, scores, batch, data.train.rows.facts["top_grade"])

    def micro_batches(step: Step) -> Iterator[training.Batch]:
        if cfg.sparse_backward:  # scores every pair, and gives only those that matter to go through again
            return sparse.micro_batches(engine, step, group_losses, cfg.seed, world)
        return training.micro_batches(engine, step)

    def backward(step: Step) -> None:  # a function, so that a call that runs out of memory leaves no graph behind
        for batch in micro_batches(step):
            scores = batch.complete(engine(**batch.inputs))
            summed = (group_losses(scores, batch) * batch.weights).sum()
            engine.backward(summed * step.scale, scale_wrt_gas=False)
            metrics.add(loss=summed / step.weight)

    def evaluate_and_save(step: int) -> None:
        if data.dev and evaluation_is_due(cfg, plan, checkpoints, step):
            scores = evaluation.evaluate(engine, data.dev, cfg, world, stop.check_midway)
            checkpoints.record(step, scores, cfg.best_metric, cfg.best_direction)
            metrics.log_evaluation(step, scores)
        if save_is_due(cfg, checkpoints, step):
            checkpoints.save(step, state.snapshot(engine))  # a local copy; the adapter is gathered in the background

    end = checkpoints.last_step
    steps = Steps(
        sampler, plan, read, model.builder, world, budget=cfg.micro_tokens, seed=cfg.seed, start=done, end=end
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
    objective = losses.LOSSES[cfg.loss]
    data = Data(*groups.load(cfg, world, objective.needs, cfg.loss))
    source = models.fetch(cfg, world)
    spec = world.on_main(lambda: choose_input(cfg, source, data))
    cfg = resolve(cfg, source, world, max_length=spec.max_length, examples=len(data.train))
    packer = Packer(source.config, cfg.fast, world.device, world)
    builder = InputBuilder(source, spec, packer, cfg.micro_tokens, objective.pointwise)
    builder.check(data.train, cfg.listwise)
    for dev in data.dev.values():
        builder.check(dev, cfg.score_listwise)
    if cfg.dry_run:
        builder.show(data.train[0])
        return run_path(cfg)

    plan = schedule.plan(len(data.train), vars(cfg))
    identity = identify(
        cfg, plan, {"data": data.train, "base model": source, "input format": spec}, data.dev, recipe=__file__
    )
    side_files: list[SideFiles] = [source.copy_tokenizer, spec.save] if cfg.full else [spec.save]
    with Checkpoints(run_path(cfg), identity, world, cfg.keep, side_files) as checkpoints:
        adapter = lora.starting_adapter_of(cfg.init_from, checkpoints.newest, world, source)
        model = build_model(cfg, source, builder, adapter)
        train(cfg, world, plan, data, model, checkpoints)
    return checkpoints.path


if __name__ == "__main__":
    flags.run(main, Config)
