"""Two races against TRL, on the same rows, steps and starting weights: SFT with a long shared system prompt, and DPO.

Each contender has a fresh process, warmed up alike. It is timed from its first real input to its last update, so
the reference's log-probabilities count for both sides, and loading and tokenising for neither.
"""

import random
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, get_args

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import common, peers, sets, sorted_loop
from benchmarks.common import CUDA, DTYPE, PRECISION, SMOLLM
from benchmarks.sets import Row
from benchmarks.throughput import LR, OURS, Contender, Watch, sorted_loops
from engine import distributed
from engine.data.stdlib import docstrings
from engine.models.text import Tokenizer
from engine.sft.encoder import tokenise
from engine.sft.format import ChatFormat
from engine.sft.options import Chat

import numpy as np
import peft
import torch
import transformers
import tyro
from torch import Tensor, nn

Work = Literal["sft", "dpo-long-prompts", "dpo-long-answers"]
_TRIAL_TOKENS = 40  # our check of packed rows at start-up has fewer, and every real call more


@dataclass(frozen=True)
class Config:
    """The benchmark's flags."""

    data: Path
    """The folder that holds gsm8k/."""
    work: tuple[Work, ...] = get_args(Work)
    """What to measure."""
    rounds: int = 2 if CUDA else 1
    """Turns of each contender; its best counts."""
    steps: int = 20 if CUDA else 2
    """Of each contender."""
    sft_batch_size: int = 32 if CUDA else 8
    """Rows a step."""
    dpo_batch_size: int = 32 if CUDA else 4
    """Pairs a step."""
    sft_calls: tuple[int, ...] = (4, 8, 16, 32) if CUDA else (1,)
    """The rows a call that TRL is tried with. On a CPU, one is its fastest in throughput.py."""
    dpo_calls: tuple[int, ...] = (4, 8, 16, 32) if CUDA else (1, 2, 4)
    """The pairs a call that TRL is tried with."""


class Turn(NamedTuple):
    """What was measured of one contender."""

    seconds: float
    peak_bytes: int
    losses: list[float]


class _FromRealInput(Watch):
    def _on_input(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0].numel() > _TRIAL_TOKENS:
            super()._on_input(module, inputs)


def _warm_up() -> None:
    """A small model's forward and backward pass, so that no contender is timed while the libraries start."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("llama", **sizes))
    model.to("cuda" if CUDA else "cpu", DTYPE)
    ids = torch.arange(64, device=model.device)[None]
    model(ids, labels=ids).loss.backward()


def measured(contender: Contender) -> Turn:
    """In a process of its own."""
    _warm_up()
    watch = _FromRealInput()
    watch.install()
    losses = contender()
    assert watch.first_input is not None
    return Turn(watch.updates[-1] - watch.first_input, common.peak(), losses or [])


def race(contenders: dict[str, Contender], examples: int, rounds: int) -> list[Row]:
    """A row for each contender, printed as it comes. Ours is the first."""
    turns: dict[str, Turn] = {}
    rows = []
    for name, contender in contenders.items():
        own_turns = [common.run(measured, contender, join=name == OURS) for _ in range(rounds)]
        turn = turns[name] = min(own_turns, key=lambda turn: turn.seconds)
        gaps = [abs(theirs - own) for theirs, own in zip(turn.losses, turns[OURS].losses, strict=True)]
        row = {
            "contender": name,
            "examples/s": examples / turn.seconds,
            "peak MB": turn.peak_bytes >> 20,
            "zeroloop ×": turn.seconds / turns[OURS].seconds,
            "greatest loss gap": max(gaps),
        }
        print(row, flush=True)
        rows.append(row)
    return rows


def ours(recipe: str, rows: list[Row], batch_size: int) -> list[float]:
    """A recipe at the peers' rate and precision, and otherwise as it comes."""
    steady = ("--lr", LR, "--schedule", "constant", "--warmup-steps", 0, "--precision", PRECISION)
    with tempfile.TemporaryDirectory() as scratch:
        train = common.write_rows(Path(scratch, "rows"), rows)
        history = common.history(recipe, "--model", SMOLLM, "--train", train, "--batch-size", batch_size, *steady)
    return [row["loss"] for row in history]


def trl_dpo(rows: list[Row], batch_size: int, micro: int, ahead: int | None) -> list[float]:
    """DPOTrainer, on steps that are sorted by length. With `ahead`, it precomputes the reference for so many a call."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    class Lean(DPOTrainer):
        """It would copy a new adapter to be the reference, which adds nothing but time."""

        def drop_copy(self) -> None:
            if "ref" in self.model.peft_config:
                self.model.delete_adapter("ref")

        def compute_ref_log_probs(self, model: nn.Module, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
            self.drop_copy()
            return super().compute_ref_log_probs(model, inputs)

    def length(row: Row) -> int:
        return len(str(row["prompt"])) + max(len(str(row[side])) for side in ("chosen", "rejected"))

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, use_cache=False, **peers.loading())
    settings = peers.arguments(
        batch_size,
        micro,
        LR,
        warmup_steps=0,
        lr_scheduler_type="constant",
        logging_steps=1,
        train_sampling_strategy="sequential",
        pad_to_multiple_of=None,
        precompute_ref_log_probs=ahead is not None,
        precompute_ref_batch_size=ahead,
    )
    steps = peers.in_our_order(rows, batch_size)
    dataset = Dataset.from_list([row for step in steps for row in sorted(step, key=length)])
    adapted = peft.get_peft_model(model, peers.lora_config(model))
    trainer = Lean(adapted, args=DPOConfig(**settings), train_dataset=dataset)
    trainer.drop_copy()
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def _turn(role: str, text: str) -> dict[str, str]:
    return {"role": role, "content": text}


def shared_prompt(cfg: Config, problems: list[Row]) -> list[Row]:
    """GSM8K under a system prompt of worked examples."""
    worked = "\n\n".join(f"Problem: {row['question']}\nSolution: {row['answer']}" for row in problems[-2:])
    system = _turn("system", f"Solve the user's problem step by step, as in these examples.\n\n{worked}")
    rows = [
        {"messages": [system, _turn("user", row["question"]), _turn("assistant", row["answer"])]}
        for row in problems[: cfg.steps * cfg.sft_batch_size]
    ]
    chat = ChatFormat(Tokenizer(transformers.AutoTokenizer.from_pretrained(SMOLLM)), Chat())
    examples = []
    for row in rows:
        tokens = tokenise(chat.tokenizer, next(chat.transcripts(chat.convert(row).rows[0])))
        labels = np.where(tokens.messages >= 0, tokens.ids, -100)
        examples.append({"input_ids": tokens.ids.tolist(), "labels": labels.tolist()})
    mean = np.mean([len(example["input_ids"]) for example in examples])
    print(f"a row has {mean:.0f} tokens, {len(chat.tokenizer.text(system['content']))} of them the system prompt's")

    contenders: dict[str, Contender] = {OURS: partial(ours, "lora_sft", rows, cfg.sft_batch_size)}
    for micro in cfg.sft_calls:
        peer = partial(peers.sft, SMOLLM, examples, cfg.sft_batch_size, micro, LR, packed=False)
        contenders[f"TRL, {micro} a call"] = peer
    steps = peers.in_our_order(examples, cfg.sft_batch_size)
    contenders |= sorted_loops(sorted_loop.next_token, SMOLLM, cfg.sft_calls, steps)
    return race(contenders, len(rows), cfg.rounds)


def preferences(cfg: Config, exchanges: list[tuple[str, str]]) -> list[Row]:
    """Each question's own answer is chosen, and the next one's is rejected."""
    count = cfg.steps * cfg.dpo_batch_size
    rows = [
        {
            "prompt": [_turn("user", question)],
            "chosen": [_turn("assistant", own)],
            "rejected": [_turn("assistant", other)],
        }
        for (question, own), (_, other) in zip(exchanges[:count], exchanges[1:], strict=False)
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    prompt = np.mean([len(tokenizer.apply_chat_template(row["prompt"])["input_ids"]) for row in rows])
    answer = np.mean([len(tokenizer.encode(row["chosen"][0]["content"])) for row in rows])
    print(f"a prompt has {prompt:.0f} tokens, and an answer {answer:.0f}")

    contenders: dict[str, Contender] = {OURS: partial(ours, "lora_dpo", rows, cfg.dpo_batch_size)}
    trl = partial(trl_dpo, rows, cfg.dpo_batch_size)
    contenders[f"TRL, {cfg.dpo_calls[0]} a call"] = partial(trl, cfg.dpo_calls[0], None)
    for micro in cfg.dpo_calls:
        contenders[f"TRL, {micro} a call, reference ahead at {2 * micro}"] = partial(trl, micro, 2 * micro)
    return race(contenders, len(rows), cfg.rounds)


def _docstrings() -> list[tuple[str, str]]:
    rng = random.Random(0)
    rows = list(docstrings("dev", rng))
    rng.shuffle(rows)
    return [(f"{row['instruction']}\n\n{row['input']}", row["output"]) for row in rows]


def main(cfg: Config) -> None:
    """A report for each race."""
    distributed.quiet()
    problems = sets.json_lines(cfg.data / "gsm8k/train_first3000.jsonl")
    for work in cfg.work:
        if work == "sft":
            rows = shared_prompt(cfg, problems)
        elif work == "dpo-long-prompts":
            rows = preferences(cfg, _docstrings())
        else:
            rows = preferences(cfg, [(row["question"], row["answer"]) for row in problems])
        common.report(f"chat-{work}", rows)


if __name__ == "__main__":
    main(tyro.cli(Config, description=__doc__))
