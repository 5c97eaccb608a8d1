"""Train an embedder with LoRA: a sentence-transformers model, or a plain encoder or decoder.

Every document of a step is a negative for every query of it, on any number of ranks. With no flags it trains MiniLM on
code search over Python's standard library.
"""

from dataclasses import dataclass
from pathlib import Path

from engine import distributed, log, models, optim, state, zero
from engine.batches import Step
from engine.checkpoint import Checkpoints
from engine.config import flags, run_path
from engine.config.ds_config import deepspeed_config
from engine.embed.model import Vectorizer, load_base, unread
from engine.embed.options import Embedding
from engine.embed.spec import Spec
from engine.embed.task import EmbedTask
from engine.embed.training import Block, Contrast, Passes
from engine.models import lora
from engine.rerank import losses
from engine.sampler import MegaBatchSampler

import deepspeed
import peft
import torch
from torch.nn import functional as F


@dataclass(frozen=True, kw_only=True)
class Config(Embedding):
    """`--help` lists all flags. A field that you add is one too, is saved with the run, and is checked on resume."""

    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    batch_size: int = 64  # pairs a step, over all ranks
    group_size: int = 8  # documents a pair: its positive, then negatives
    scale: float | None = None  # of the similarities. None: 20, or 1 where they are unbounded
    matryoshka: tuple[int, ...] = ()
    distill: float = 0.0  # the weight of a teacher's scores
    temperature: float = 1.0  # of those
    lr: float | None = None  # None: by the model's size
    lora_rank: int = 16


def build_model(cfg: Config, task: EmbedTask, adapter: lora.Adapter | None) -> Vectorizer:
    """A module that gives one vector for each text of a micro-batch."""
    base = load_base(task.source, task.spec, cfg)  # already partitioned under ZeRO-3
    config = peft.LoraConfig(r=cfg.lora_rank, lora_alpha=cfg.lora_alpha, bias=cfg.lora_bias, use_dora=cfg.lora_dora)
    model = lora.attach(base, cfg, adapter, frozen=unread(base), config=config)
    return models.ready(Vectorizer(model, task.encoder), cfg)


def loss(cfg: Config, spec: Spec, block: Block) -> torch.Tensor:
    """One value for each query: its positive against the step's documents, summed over the Matryoshka widths."""
    scale = cfg.scale or spec.default_scale
    terms = []
    for width in spec.widths(cfg.matryoshka):
        scores = scale * spec.scores(block.queries, block.documents, width)
        terms.append(F.cross_entropy(scores.masked_fill(block.ignored, -torch.inf), block.positives, reduction="none"))
        if cfg.distill:
            terms.append(cfg.distill * losses.kl(scores[block.own], block.teacher, block.offsets, cfg.temperature))
    return torch.stack(terms).sum(0)


def train(cfg: Config, task: EmbedTask, model: Vectorizer, checkpoints: Checkpoints) -> None:
    """The loop. Kill it at any moment, and the same command goes on from the last checkpoint."""
    world = task.world
    parameters = optim.groups(model, cfg.lr, cfg.weight_decay)
    optimizer = torch.optim.AdamW(parameters, betas=cfg.betas, eps=cfg.eps, fused=True)
    ds_config = deepspeed_config(cfg, model)
    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=ds_config)
    zero.adopt(engine)  # clipping, skipped updates and fp32 gradient sums, alike at every stage
    done = checkpoints.resume(engine)

    def backward(step: Step) -> None:
        passes = Passes(engine, step, world)  # GradCache: every rank now has all the step's vectors
        for block in passes.blocks():
            summed = loss(cfg, task.spec, block).sum()
            (summed * step.scale).backward()  # as far as the vectors
            metrics.add(loss=summed / step.weight)
        for term in passes.second_pass():
            engine.backward(term, scale_wrt_gas=False)  # and on into the model

    def evaluate_and_save(step: int) -> None:
        if task.dev and checkpoints.evaluation_is_due(step, every=cfg.eval_every or task.plan.steps_per_epoch):
            scores = task.evaluate(engine, steps.budget, stop.check_midway)
            checkpoints.record(step, scores, cfg.best_metric, cfg.best_direction)
            metrics.log_evaluation(step, scores)
        if checkpoints.save_is_due(step, every=cfg.save_every, minutes=10):
            checkpoints.save(step, state.snapshot(engine))  # a local copy; the adapter is gathered in the background

    sampler = MegaBatchSampler(len(task.train), cfg.batch_size, cfg.seed)
    steps = task.steps(sampler, start=done, end=checkpoints.last_step, join=Contrast)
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
    task = EmbedTask(cfg, world)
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
