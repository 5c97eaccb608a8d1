"""GRPO: a step against TRL's on GSM8K's prompts, and the reward on held-out rows of the default task.

    python -m benchmarks.grpo --data DATA

A step is sampling, scoring, backward and the update. Each side draws its own answers, with the same settings.
"""

import itertools
import tempfile
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from benchmarks import common, sets
from benchmarks.common import CUDA, DTYPE, PRECISION, SMOLLM
from benchmarks.embed import reuse_freed_memory
from benchmarks.sets import Row
from engine.sampler import MegaBatchSampler, mega_batches
from recipes import lora_grpo

import peft
import torch
import tyro
from torch.optim.optimizer import register_optimizer_step_post_hook

LR = 1e-5


@dataclass(frozen=True)
class Config:
    """The benchmark's flags."""

    data: Path
    """The folder that holds gsm8k/."""
    work: tuple[Literal["speed", "reward"], ...] = ("speed", "reward")
    """What to measure."""
    steps: int = 10 if CUDA else 2
    """Timed steps of each contender."""
    questions: int = 16 if CUDA else 8
    """Of a step, with 8 answers each."""
    max_new_tokens: int = 256
    """Of an answer."""
    calls: tuple[int, ...] = (16, 64) if CUDA else (4,)
    """The answers a training call that TRL is tried with. It samples all of a step's at once."""
    seeds: tuple[int, ...] = (0, 1, 2)
    """Of the runs on the default task."""


def _seconds_a_step(train: Callable[[], object], steps: int) -> float:
    """From the model's first call on a real prompt to the last update."""
    ticks: list[float] = []

    def tick(*_: object) -> None:
        if CUDA:
            torch.cuda.synchronize()
        ticks.append(time.perf_counter())

    def first_prompt(module: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        if isinstance(module, torch.nn.Embedding) and args[0].shape[-1] > 40:  # longer than the start-up check's rows
            tick()
            watching.remove()

    watching = torch.nn.modules.module.register_module_forward_pre_hook(first_prompt)
    with register_optimizer_step_post_hook(tick):
        train()
    return (ticks[-1] - ticks[0]) / steps


def ours(cfg: Config, rows: list[Row], trains_all: bool) -> Row:
    """The recipe at its defaults. With `trains_all` the rewards are noise, so no group is spared its backward pass."""
    if trains_all:
        lora_grpo.reward = lambda row, text: zlib.crc32(text.encode()) / 2**32
    history: list[Row] = []
    with tempfile.TemporaryDirectory() as scratch:
        argv = ["--train", common.write_rows(Path(scratch, "rows.jsonl"), rows), "--batch-size", cfg.questions]
        argv += ["--max-new-tokens", cfg.max_new_tokens, "--lr", LR, "--precision", PRECISION]
        seconds = _seconds_a_step(lambda: history.extend(common.history("lora_grpo", *argv)), cfg.steps)
    means = {name: sum(row[name] for row in history) / cfg.steps for name in ("length", "reward")}
    return {"contender": "zeroloop, all groups trained" if trains_all else "zeroloop", "s a step": seconds} | means


def trl(cfg: Config, rows: list[Row], call: int) -> Row:
    """GRPOTrainer without vLLM, on the same questions in the same steps, and with no recomputation."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def rewards(completions: list[list[Row]], answer: list[str], **_: Any) -> list[float]:
        texts = [turns[0]["content"] for turns in completions]
        return [lora_grpo.reward({"answer": own}, text) for text, own in zip(texts, answer, strict=True)]

    reuse_freed_memory()
    order = itertools.chain(*mega_batches(MegaBatchSampler(len(rows), cfg.questions), 0, cfg.steps))
    data = [
        {"prompt": [{"role": "user", "content": rows[at]["question"]}], "answer": rows[at]["answer"]} for at in order
    ]
    with tempfile.TemporaryDirectory() as scratch:
        settings = GRPOConfig(
            scratch,
            model_init_kwargs={"dtype": DTYPE},
            per_device_train_batch_size=call,
            gradient_accumulation_steps=8 * cfg.questions // call,
            num_generations=8,
            max_completion_length=cfg.max_new_tokens,
            max_steps=cfg.steps,
            learning_rate=LR,
            shuffle_dataset=False,
            gradient_checkpointing=False,
            use_cpu=not CUDA,
            bf16=PRECISION == "bf16",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        trainer = GRPOTrainer(SMOLLM, rewards, settings, Dataset.from_list(data), peft_config=lora)
        seconds = _seconds_a_step(trainer.train, cfg.steps)
    logged = trainer.state.log_history[: cfg.steps]
    names = {"length": "completions/mean_length", "reward": "reward"}
    means = {name: sum(row[theirs] for row in logged) / cfg.steps for name, theirs in names.items()}
    return {"contender": f"TRL, {call} answers a call", "s a step": seconds} | means


def held_out_reward(seed: int) -> Row:
    """The recipe with no flags but the seed."""
    rewards = [row["dev/reward"] for row in common.history("lora_grpo", "--seed", seed) if "dev/reward" in row]
    return {"seed": seed, "before": rewards[0], "after": rewards[-1]}


def main(cfg: Config) -> None:
    """Run what is asked for."""
    if "speed" in cfg.work:
        rows = sets.json_lines(cfg.data / "gsm8k/train_first3000.jsonl")[: cfg.steps * cfg.questions]
        results = [common.run(ours, cfg, rows, trains_all) for trains_all in (False, True)]
        peers = [common.run(trl, cfg, rows, call, join=False) for call in cfg.calls]
        fastest = min(peer["s a step"] for peer in peers)
        results += peers
        common.report("grpo-speed", [result | {"of TRL's": result["s a step"] / fastest} for result in results])
    if "reward" in cfg.work:
        common.report("grpo-reward", [common.run(held_out_reward, seed) for seed in cfg.seeds])


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
