"""Tune a chat model on a reward (GRPO) with LoRA. A row is a `question` or `messages`, and an `answer`.

With no flags it teaches SmolLM2-135M to answer briefly who has how many apples.
"""

import re
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from engine import distributed, log, optim, state, zero
from engine.batches import Step
from engine.checkpoint import Checkpoints
from engine.config import NOT_NEGATIVE, POSITIVE, flag, flags, run_path
from engine.config.ds_config import deepspeed_config
from engine.errors import UserError
from engine.models import lora
from engine.sampler import MegaBatchSampler
from engine.sft.model import TokenLosses
from engine.sft.reward_task import RewardTask
from engine.sft.rollouts import Batch, Rollout
from engine.sft.task import ChatOptions

import deepspeed
import numpy as np
import peft
import torch


@dataclass(frozen=True, kw_only=True)
class Config(ChatOptions):
    """`--help` lists all flags. A field that you add is one too, is saved with the run, and is checked on resume."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    batch_size: int = 8  # questions a step, over all ranks
    group_size: int = flag(8, "Answers sampled for each question.", (lambda size: size > 1, "2 or more"))
    max_new_tokens: int | None = flag(None, "The longest answer. None: 256, or 16 without --train.", POSITIVE)
    temperature: float = flag(1.0, "Of sampling. Evaluation is greedy.", POSITIVE)
    beta: float = flag(0.0, "The weight of the KL divergence from the base model.", NOT_NEGATIVE)
    dropout: float | None = 0.0  # answers are sampled with none
    lora_rank: int = 16

    def experiment(self) -> str:
        """The run's name, apart from that of an SFT run on the same model."""
        return f"grpo-{super().experiment()}"


def numbers_in(text: str) -> list[Fraction]:
    """Such as -3, $1,250 and .5."""
    found = re.findall(r"((?<![\w)])[-−])?\$?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.)])\.\d+)", text)
    return [Fraction(digits.replace(",", "")) * (-1 if minus else 1) for minus, digits in found]


def reward(row: dict[str, Any], text: str) -> float:
    """1 where the text's last number is the answer, which in GSM8K follows a worked solution and ####."""
    answer = str(row["answer"]).rpartition("####")[2]
    expected = [Fraction(answer)] if isinstance(row["answer"], float) else numbers_in(answer)
    if len(expected) != 1:
        raise ValueError("the row's answer is not one number, so this recipe needs a reward of your own")
    return float(numbers_in(text)[-1:] == expected)


def advantages(rewards: np.ndarray) -> np.ndarray:
    """How much better each answer is than the others to its question."""
    if rewards.min() == rewards.max():
        return np.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)


def build_model(cfg: Config, task: RewardTask, adapter: lora.Adapter | None) -> TokenLosses:
    """A module that gives -log p of each answer token."""
    if cfg.beta and cfg.full:
        raise UserError("--beta compares with the model under the adapter, and --full has none: leave out one of them")
    base, new_tokens = task.load_base()  # already partitioned under ZeRO-3
    config = peft.LoraConfig(r=cfg.lora_rank, lora_alpha=cfg.lora_alpha, bias=cfg.lora_bias, use_dora=cfg.lora_dora)
    model = lora.attach(base, cfg, adapter, tokens=new_tokens, config=config)
    return task.ready(model)


def token_losses(cfg: Config, engine: deepspeed.DeepSpeedEngine, batch: Batch) -> torch.Tensor:
    """The answers are on-policy, so the ratio is 1 and needs no clipping. It carries the gradient."""
    if cfg.beta:
        with torch.no_grad(), lora.disabled(engine.module.model):
            base_log_probs = -engine(**batch.inputs, temperature=cfg.temperature)
    log_probs = -engine(**batch.inputs, temperature=cfg.temperature)
    ratio = (log_probs - log_probs.detach()).exp()
    losses = -batch.advantages * ratio
    if cfg.beta:
        gap = base_log_probs - log_probs
        losses = losses + cfg.beta * ratio * (gap.exp() - gap - 1)
    return losses


def train(cfg: Config, task: RewardTask, model: TokenLosses, checkpoints: Checkpoints) -> None:
    """The loop. Kill it at any moment, and the same command goes on from the last checkpoint."""
    world = task.world
    parameters = optim.groups(model, cfg.lr, cfg.weight_decay)
    optimizer = torch.optim.AdamW(parameters, betas=cfg.betas, eps=cfg.eps, fused=True)
    ds_config = deepspeed_config(cfg, model)
    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=ds_config)
    zero.adopt(engine)  # clipping, skipped updates and fp32 gradient sums, alike at every stage
    done = checkpoints.resume(engine)

    def backward(step: Step) -> Rollout:
        rollout = task.rollout(engine, step, steps.budget)  # samples the answers, and calls `reward` on each
        for batch in rollout.micro_batches(advantages, keep_zeros=cfg.beta > 0):
            summed = (token_losses(cfg, engine, batch) * batch.weights).sum()  # filler has weight 0
            engine.backward(summed * rollout.scale, scale_wrt_gas=False)  # the mean over the whole step's tokens
            metrics.add(loss=summed / rollout.tokens)
        return rollout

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
                rollout = backward(step)  # a function, so that a call that fails leaves no graph behind
            except torch.OutOfMemoryError as error:
                steps.repeat_smaller(engine, error)
                metrics.discard()
                continue
            optim.set_lr(optimizer, step.lr_factor)
            engine.step()
            metrics.log(step.number, rollout.counts, **rollout.means, **optim.report(engine, may_be_zero=True))
            evaluate_and_save(step.number)
            stop.check()  # on a signal or at --max-minutes: saves, and leaves
        checkpoints.finish()
    log.say(checkpoints.summary())


def main(cfg: Config) -> Path:
    """Check the data and the model, then train. Returns the run folder."""
    world = distributed.start(cfg)
    longest = cfg.max_new_tokens or (256 if cfg.train else 16)
    lr = 1e-6 if cfg.full else 2e-5 if cfg.train else 1e-3  # the built-in task has a dozen steps to learn in
    task = RewardTask(cfg, world, reward, cfg.group_size, longest, cfg.temperature, lr)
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
