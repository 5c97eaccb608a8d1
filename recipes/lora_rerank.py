"""Train a reranker with LoRA: a cross-encoder, a causal LM that says yes or no, or a vision-language model.

With no flags it trains MiniLM on code search over Python's standard library.
"""

from dataclasses import dataclass
from pathlib import Path

from engine import distributed, log, models, optim, state, zero
from engine.batches import Step
from engine.checkpoint import Checkpoints
from engine.config import flags, run_path
from engine.config.ds_config import deepspeed_config
from engine.models import lora
from engine.rerank import losses, scorers, sparse, training
from engine.rerank.options import LossName, Reranking
from engine.rerank.task import RerankTask
from engine.rerank.vision.parts import choose_parts, part_rates
from engine.sampler import MegaBatchSampler

import deepspeed
import peft
import torch


@dataclass(frozen=True, kw_only=True)
class Config(Reranking):
    """`--help` lists all flags. A field that you add is one too, is saved with the run, and is checked on resume."""

    model: str = "cross-encoder/ms-marco-MiniLM-L6-v2"
    batch_size: int = 16  # queries a step, over all ranks
    group_size: int = 8  # candidates a query
    loss: LossName = "softmax"
    temperature: float = 1.0  # of the kl loss
    label_weight: float = 0.0  # of the labels, beside the teacher in the kl loss
    sparse_backward: bool = False
    lr: float | None = None  # None: by the model's size
    lora_rank: int = 16


def build_model(cfg: Config, task: RerankTask, adapter: lora.Adapter | None) -> scorers.Scorer:
    """A module that gives one score for each candidate of a micro-batch."""
    base = scorers.load_base(task.source, task.encoder.spec, cfg)  # already partitioned under ZeRO-3
    parts = choose_parts(base, task.encoder.family, cfg, cfg.full)  # of a model that has a vision tower
    config = peft.LoraConfig(r=cfg.lora_rank, lora_alpha=cfg.lora_alpha, bias=cfg.lora_bias, use_dora=cfg.lora_dora)
    model = lora.attach(base, cfg, adapter, parts.whole, parts.frozen, config=config)
    scorer = scorers.wrap(model, task.encoder, cfg)
    return models.ready(scorer, cfg)


def loss(cfg: Config, scores: torch.Tensor, batch: training.Batch, top_grade: float) -> torch.Tensor:
    """One value for each query."""
    if cfg.loss == "kl":
        distilled = losses.kl(scores, batch.teacher, batch.offsets, cfg.temperature)
        return distilled + cfg.label_weight * losses.softmax(scores, batch.labels, batch.offsets)
    if cfg.loss == "bce":
        return losses.bce(scores, batch.labels / top_grade, batch.offsets)
    targets = batch.teacher if cfg.loss in ("mse", "margin-mse") else batch.labels
    return losses.LOSSES[cfg.loss].function(scores, targets, batch.offsets)


def train(cfg: Config, task: RerankTask, model: scorers.Scorer, checkpoints: Checkpoints) -> None:
    """The loop. Kill it at any moment, and the same command goes on from the last checkpoint."""
    world = task.world
    parameters = optim.groups(model, cfg.lr, cfg.weight_decay, part_rates(task.encoder.family, cfg))
    optimizer = torch.optim.AdamW(parameters, betas=cfg.betas, eps=cfg.eps, fused=True)
    ds_config = deepspeed_config(cfg, model)
    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=ds_config)
    zero.adopt(engine)  # clipping, skipped updates and fp32 gradient sums, alike at every stage
    done = checkpoints.resume(engine)

    def query_losses(scores: torch.Tensor, batch: training.Batch) -> torch.Tensor:
        return loss(cfg, scores, batch, task.top_grade)

    def backward(step: Step) -> None:
        if cfg.sparse_backward:  # scores every pair, and gives only those that matter to go through again
            batches = sparse.micro_batches(engine, step, query_losses, cfg.seed, world)
        else:
            batches = training.micro_batches(engine, step)
        for batch in batches:
            scores = batch.complete(engine(**batch.inputs))
            summed = (query_losses(scores, batch) * batch.weights).sum()  # filler has weight 0
            engine.backward(summed * step.scale, scale_wrt_gas=False)  # the mean over the whole mega-batch
            metrics.add(loss=summed / step.weight)

    def evaluate_and_save(step: int) -> None:
        if task.dev and checkpoints.evaluation_is_due(step, every=cfg.eval_every or task.plan.steps_per_epoch):
            scores = task.evaluate(engine, steps.budget, stop.check_midway)
            checkpoints.record(step, scores, cfg.best_metric, cfg.best_direction)
            metrics.log_evaluation(step, scores)
        if checkpoints.save_is_due(step, every=cfg.save_every, minutes=10):
            checkpoints.save(step, state.snapshot(engine))  # a local copy; the adapter is gathered in the background

    sampler = MegaBatchSampler(len(task.train), cfg.batch_size, cfg.seed, task.train.is_text_only)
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
    task = RerankTask(cfg, world)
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
