"""Train an embedder with LoRA: a sentence-transformers model, or a plain encoder or decoder.

Every document of a step is a negative for every query of it, on any number of ranks. With no flags it trains MiniLM on
code search over Python's standard library.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from engine import distributed, log, models, optim, schedule, state
from engine.batches import Step, Steps
from engine.checkpoint import Checkpoints, SideFiles, start_of
from engine.config import flag, flags, identify, resolve, run_path
from engine.config.ds_config import deepspeed_config
from engine.distributed import StopRequests, World
from engine.embed import evaluation, layout
from engine.embed.data import Data, Example, load
from engine.embed.inputs import Text, TextEncoder
from engine.embed.model import Vectorizer, load_base, unread
from engine.embed.options import Embedding
from engine.embed.spec import Spec
from engine.embed.training import Block, Contrast, Passes
from engine.models import lora
from engine.packing import Packer, Tokens
from engine.rerank import losses
from engine.sampler import MegaBatchSampler
from engine.schedule import Plan

import deepspeed
import torch
from torch.nn import functional as F


@dataclass(frozen=True, kw_only=True)
class Config(Embedding):
    """A field that you add here is a flag, is saved with the run, and is checked on resume."""

    model: str = flag("sentence-transformers/all-MiniLM-L6-v2", "A Hugging Face name or a folder.", path=True)


def choose_input(cfg: Config, source: models.Source, data: Data) -> Spec:
    """The prompts, the length, the pooling and the similarity. A run keeps those that it began with."""
    saved = layout.saved_with(start_of(run_path(cfg), cfg.init_from or cfg.resume_from), source)
    return layout.choose(source, saved, cfg.max_length, cfg, data.train.groups.instruction)


def build_model(cfg: Config, source: models.Source, encoder: TextEncoder, adapter: lora.Adapter | None) -> Vectorizer:
    """A module that gives one vector for each text of a micro-batch."""
    base = load_base(source, encoder.spec, cfg)  # already partitioned under ZeRO-3
    model = lora.attach(base, cfg, adapter, frozen=unread(base))
    return models.ready(Vectorizer(model, encoder), cfg)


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


def train(cfg: Config, world: World, plan: Plan, data: Data, model: Vectorizer, checkpoints: Checkpoints) -> None:
    """The loop. Kill it at any moment, and the same command goes on from the last checkpoint."""
    sampler = MegaBatchSampler(len(data.train), cfg.batch_size, cfg.seed)
    parameters = optim.groups(model, cfg.lr, cfg.weight_decay)
    optimizer = torch.optim.AdamW(parameters, betas=cfg.betas, eps=cfg.eps, fused=True)
    ds_config = deepspeed_config(cfg, model)
    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=ds_config)
    done = checkpoints.resume(engine)

    def read(index: int, epoch: int) -> Example:
        return data.train.draw(index, cfg.group_size, cfg.seed, epoch)

    def backward(step: Step[Tokens]) -> None:
        passes = Passes(engine, step, world)  # every rank now has all the step's vectors
        for block in passes.blocks():
            summed = loss(cfg, model.spec, block).sum()
            (summed * step.scale).backward()  # as far as the vectors
            metrics.add(loss=summed / step.weight)
        for term in passes.second_pass():
            engine.backward(term, scale_wrt_gas=False)  # and on into the model

    def evaluate_and_save(step: int) -> None:
        if data.dev and evaluation_is_due(cfg, plan, checkpoints, step):
            scores = evaluation.evaluate(engine, data.dev, cfg, steps.budget, world, stop.check_midway)
            checkpoints.record(step, scores, cfg.best_metric, cfg.best_direction)
            metrics.log_evaluation(step, scores)
        if save_is_due(cfg, checkpoints, step):
            checkpoints.save(step, state.snapshot(engine))  # a local copy; the adapter is gathered in the background

    end = checkpoints.last_step
    budget = cfg.micro_tokens
    steps = Steps(
        sampler, plan, read, model.encoder, world, budget=budget, seed=cfg.seed, start=done, end=end, join=Contrast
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
    data = load(cfg, world)
    source = models.fetch(cfg, world)
    spec = world.on_main(lambda: choose_input(cfg, source, data))
    cfg = resolve(cfg, source, world, max_length=spec.max_length, examples=len(data.train))
    cfg = replace(cfg, scale=cfg.scale or spec.default_scale)  # so that the run is saved with its value
    encoder = TextEncoder(source, spec, Packer(source.config, cfg.fast, world.device, world))
    log.say(f"vectors of {', '.join(map(str, spec.widths(cfg.matryoshka)))} dimensions; {spec.summary()}")
    if cfg.dry_run:
        example = data.train.draw(0, 1)
        encoder.show(example.query)
        encoder.show(Text(example.documents[0], "document"))
        return run_path(cfg)

    plan = schedule.plan(len(data.train), vars(cfg))
    identity = identify(
        cfg, plan, {"data": data.train, "base model": source, "input format": spec}, data.dev, recipe=__file__
    )
    side_files: list[SideFiles] = [source.copy_tokenizer, spec.save] if cfg.full else [spec.save]
    with Checkpoints(run_path(cfg), identity, world, cfg.keep, side_files) as checkpoints:
        adapter = lora.starting_adapter_of(cfg.init_from, checkpoints.newest, world, source)
        model = build_model(cfg, source, encoder, adapter)
        train(cfg, world, plan, data, model, checkpoints)
    return checkpoints.path


if __name__ == "__main__":
    flags.run(main, Config)
