"""Fine-tune a chat model with LoRA, on messages, ShareGPT, Alpaca, prompt/completion or plain text.

With no flags it teaches SmolLM2-135M to write the docstrings of Python's standard library.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from engine import distributed, log, models, optim, schedule, state
from engine.batches import MicroBatch, Step, Steps
from engine.checkpoint import Checkpoints, SideFiles
from engine.config import POSITIVE, Lora, Options, flag, flags, identify, resolve, run_path
from engine.config.ds_config import deepspeed_config
from engine.data.index import Rows
from engine.distributed import StopRequests, World
from engine.models import lora
from engine.packing import Packer
from engine.sampler import MegaBatchSampler
from engine.schedule import Plan
from engine.sft import prefixes, reading, stopping
from engine.sft.encoder import Encoder, Lesson
from engine.sft.evaluation import evaluate
from engine.sft.format import inherited_templates
from engine.sft.model import TokenLosses
from engine.sft.options import Chat, as_begun
from engine.sft.rows import Row

import deepspeed
import torch
from transformers import AutoModelForCausalLM

MAX_LENGTH = 2048  # of a row, unless --max-length is given


@dataclass(frozen=True, kw_only=True)
class Config(Chat, Lora, Options):
    """A field that you add here is a flag, is saved with the run, and is checked on resume."""

    model: str = flag("HuggingFaceTB/SmolLM2-135M-Instruct", "A Hugging Face name or a folder.", path=True)
    batch_size: int = flag(8, "Examples per optimizer step, over all ranks.", POSITIVE)


class Data(NamedTuple):
    """The training set, the dev sets by name, and what turns their rows into tokens."""

    train: Rows
    dev: dict[str, Rows]
    encoder: Encoder


def build_model(
    cfg: Config, source: models.Source, encoder: Encoder, adapter: lora.Adapter | None, turn_ends: Sequence[str] = ()
) -> TokenLosses:
    """A module that gives each taught token's loss. The model learns to stop at the tokens in `turn_ends`."""
    base = models.load(source, cfg, AutoModelForCausalLM)  # already partitioned under ZeRO-3
    new_ends = stopping.stop_at(base, encoder.chat, turn_ends)
    trains_ends = cfg.train_turn_ends and not cfg.hot_modules
    adapted = lora.attach(base, cfg, adapter, tokens=new_ends if trains_ends else ())
    model = models.ready(encoder.token_losses(adapted), cfg)
    stopping.report(new_ends, model, encoder.chat)
    return model


def loss(engine: deepspeed.DeepSpeedEngine, encoder: Encoder, batch: MicroBatch[list[Lesson]]) -> torch.Tensor:
    """A micro-batch's summed loss. The loop divides it by the sum of the weights over the whole step."""
    inputs, weights = encoder.collate(batch)
    token_losses = engine(**inputs)  # -log p of each taught token
    return (token_losses * weights).sum()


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


def train(cfg: Config, world: World, plan: Plan, data: Data, model: TokenLosses, checkpoints: Checkpoints) -> None:
    """The loop. Kill it at any moment, and the same command goes on from the last checkpoint."""
    sampler = MegaBatchSampler(len(data.train), cfg.batch_size, cfg.seed)
    parameters = optim.groups(model, cfg.lr, cfg.weight_decay)
    optimizer = torch.optim.AdamW(parameters, betas=cfg.betas, eps=cfg.eps, fused=True)
    ds_config = deepspeed_config(cfg, model)
    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=ds_config)
    done = checkpoints.resume(engine)

    def read(index: int, epoch: int) -> Row:
        return data.train[index]

    def backward(step: Step) -> None:  # a function, so that a call that runs out of memory leaves no graph behind
        for batch in step.micro_batches:
            summed = loss(engine, data.encoder, batch)
            engine.backward(summed * step.scale, scale_wrt_gas=False)
            metrics.add(loss=summed / step.weight)

    def evaluate_and_save(step: int) -> None:
        if data.dev and evaluation_is_due(cfg, plan, checkpoints, step):
            scores = evaluate(engine, data.dev, data.encoder, steps.budget, world, stop.check_midway)
            checkpoints.record(step, scores, cfg.best_metric, cfg.best_direction)
            metrics.log_evaluation(step, scores)
        if save_is_due(cfg, checkpoints, step):
            checkpoints.save(step, state.snapshot(engine))  # a local copy; the adapter is gathered in the background

    end = checkpoints.last_step
    steps = Steps(sampler, plan, read, data.encoder, world, budget=cfg.micro_tokens, seed=cfg.seed, start=done, end=end)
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
    source = models.fetch(cfg, world)
    cfg = as_begun(cfg, run_path(cfg), world)  # a resumed run keeps the day on which it began
    chat = reading.chat_format(source.tokenizer, cfg, inherited_templates(cfg, world))
    cfg = replace(cfg, max_length=source.max_length(cfg.max_length, MAX_LENGTH))  # rows are checked against it
    train_rows, dev_rows = reading.load(cfg, world, chat)
    packer = Packer(source.config, cfg.fast, world.device, world)
    cfg = resolve(
        cfg, source, world, cpu_tokens=prefixes.cpu_tokens(chat, packer, train_rows), examples=len(train_rows)
    )
    encoder = Encoder(chat, packer, cfg.max_length, cfg.micro_tokens)
    encoder.require_targets(train_rows)
    data = Data(train_rows, dev_rows, encoder)
    if cfg.dry_run:
        encoder.show(data.train[0])
        return run_path(cfg)

    plan = schedule.plan(len(data.train), vars(cfg))
    identity = identify(
        cfg, plan, {"data": data.train, "base model": source, "input format": encoder}, data.dev, recipe=__file__
    )
    side_files: list[SideFiles] = [source.copy_tokenizer, chat.save] if cfg.full else [chat.save]
    with Checkpoints(run_path(cfg), identity, world, cfg.keep, side_files) as checkpoints:
        adapter = lora.starting_adapter_of(cfg.init_from, checkpoints.newest, world, source)
        model = build_model(cfg, source, encoder, adapter, stopping.turn_ends(chat, data.train))
        train(cfg, world, plan, data, model, checkpoints)
    return checkpoints.path


if __name__ == "__main__":
    flags.run(main, Config)
