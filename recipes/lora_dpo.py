"""Tune a chat model on preferences (DPO) with LoRA, from TRL's or LLaMA-Factory's formats.

The reference is the model that the run starts from: the base, or the base with the adapter of --init-from.
With no flags it teaches SmolLM2-135M to prefer docstrings in the imperative, as PEP 257 asks.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from engine import distributed, log, models, optim, schedule, state
from engine.batches import Step, Steps
from engine.checkpoint import Checkpoints, SideFiles
from engine.config import BELOW_ONE, POSITIVE, Lora, Options, flag, flags, identify, resolve, run_path
from engine.config.ds_config import deepspeed_config
from engine.data.index import Rows
from engine.distributed import StopRequests, World
from engine.dpo import reading
from engine.dpo.encoder import Answers, Example, PairEncoder
from engine.dpo.evaluation import evaluate
from engine.dpo.format import AnswerFormat
from engine.dpo.reference import Reference, drawn
from engine.models import lora
from engine.packing import Packer
from engine.sampler import MegaBatchSampler
from engine.schedule import Plan
from engine.sft import prefixes, stopping
from engine.sft.format import inherited_templates
from engine.sft.model import TokenLosses
from engine.sft.options import Chat, as_begun

import deepspeed
import torch
from transformers import AutoModelForCausalLM

MAX_LENGTH = 1024  # of the prompt with one answer, unless --max-length is given


@dataclass(frozen=True, kw_only=True)
class Config(Chat, Lora, Options):
    """A field that you add here is a flag, is saved with the run, and is checked on resume."""

    model: str = flag("HuggingFaceTB/SmolLM2-135M-Instruct", "A Hugging Face name or a folder.", path=True)
    batch_size: int = flag(8, "Pairs per optimizer step, over all ranks.", POSITIVE)
    beta: float = flag(0.1, "How closely the model is held to the reference.", POSITIVE)
    dropout: float | None = flag(0.0, "Overrides every dropout. The reference is computed with none.", BELOW_ONE)

    def experiment(self) -> str:
        """The run's name, apart from that of an SFT run on the same model."""
        return f"dpo-{super().experiment()}"


class Data(NamedTuple):
    """The training set, the dev sets by name, and what turns their rows into tokens."""

    train: Rows
    dev: dict[str, Rows]
    encoder: PairEncoder


def build_model(cfg: Config, source: models.Source, data: Data, adapter: lora.Adapter | None) -> TokenLosses:
    """A module that gives each answer token's loss. There is no second model for the reference."""
    base = models.load(source, cfg, AutoModelForCausalLM)  # already partitioned under ZeRO-3
    chat = data.encoder.chat
    new_ends = stopping.stop_at(base, chat, stopping.turn_ends(chat, data.train))
    trains_ends = cfg.train_turn_ends and not cfg.hot_modules
    adapted = lora.attach(base, cfg, adapter, tokens=new_ends if trains_ends else ())
    model = models.ready(TokenLosses(adapted, data.encoder.packer), cfg)
    stopping.report(new_ends, model, chat)
    return model


def pair_losses(chosen: Answers, rejected: Answers, beta: float) -> torch.Tensor:
    """One loss for each pair, in training and in evaluation. A step's loss is their mean."""
    margin = chosen.log_ratio - rejected.log_ratio
    return -torch.nn.functional.logsigmoid(beta * margin)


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
    reference = Reference(checkpoints, data.encoder, cfg.micro_tokens)

    def read(index: int, epoch: int) -> Example:
        return reference.example(data.train, index)

    def backward(step: Step) -> None:  # a function, so that a call that runs out of memory leaves no graph behind
        for batch in step.micro_batches:
            pairs = data.encoder.compare(engine, batch)
            losses = pair_losses(pairs.chosen, pairs.rejected, cfg.beta)
            engine.backward((losses * pairs.weights).sum() * step.scale, scale_wrt_gas=False)
            logged = {"loss": losses, **pairs.rewards(cfg.beta)}
            metrics.add(**{name: values * pairs.weights / step.weight for name, values in logged.items()})

    def evaluate_and_save(step: int) -> None:
        if data.dev and evaluation_is_due(cfg, plan, checkpoints, step):
            scores = evaluate(data.dev, reference, pair_losses, cfg.beta, stop.check_midway)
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
        reference.compute(data.train, drawn(sampler, done, end), data.dev, stop)  # once a pair, and saved with the run
        evaluate_and_save(done)
        for step in steps:
            try:
                backward(step)
            except torch.OutOfMemoryError as error:
                steps.repeat_smaller(engine, error)
                reference.budget = steps.budget  # for the evaluations to come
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
    chat = AnswerFormat(source.tokenizer, cfg, inherited_templates(cfg, world))
    packer = Packer(source.config, cfg.fast, world.device, world)
    encoder = PairEncoder(chat, packer, source.max_length(cfg.max_length, MAX_LENGTH))
    train_rows, dev_rows = reading.load(cfg, world, source, encoder)
    cpu_tokens = prefixes.cpu_tokens(chat, packer, [pair["chosen"] for pair in prefixes.sample(train_rows)])
    lr = 1e-6 if cfg.full else 2e-5
    cfg = resolve(
        cfg, source, world, lr=lr, max_length=MAX_LENGTH, cpu_tokens=cpu_tokens, sequences=2, examples=len(train_rows)
    )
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
        start = cfg.resume_from or cfg.init_from or cfg.model
        log.say("the reference is this run's step 0" if checkpoints.newest else f"the reference is {start}")
        adapter = lora.starting_adapter_of(cfg.init_from, checkpoints.newest, world, source)
        model = build_model(cfg, source, data, adapter)
        train(cfg, world, plan, data, model, checkpoints)
    return checkpoints.path


if __name__ == "__main__":
    flags.run(main, Config)
