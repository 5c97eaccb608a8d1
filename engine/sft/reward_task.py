"""Questions with a reward for their answers, set up for a run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from engine import batches, log
from engine.batches import MicroBatch, Step
from engine.config import resolve
from engine.data import fields, index, sets
from engine.data.values import BadRow
from engine.distributed import World
from engine.errors import UserError
from engine.models.task import SHOWN, Check
from engine.sft import questions, rows
from engine.sft.encoder import Encoder
from engine.sft.format import ChatFormat, inherited_templates
from engine.sft.messages import is_given
from engine.sft.rollouts import Group, Prompt, PromptEncoder, Reward, Rollout, checked_reward
from engine.sft.task import ChatTask, ConfigT

import numpy as np
from deepspeed import DeepSpeedEngine

_CPU_TOKENS = 1024  # a call's budget: a group then seldom needs a second call, which would compute its prompt again
_CACHED_FOR_ONE = 16  # a token's activations in training take more than the keys and values of so many


def _data_format(chat: ChatFormat, longest: int, day: str | None) -> sets.Format:
    """Rows with their prompts' ids. Every field of a record is kept, for the reward to read."""

    def fill(builder: index.Builder, sources: Sequence[str]) -> None:
        def take(record: Any, place: str) -> None:
            record = rows.name_columns(record) if isinstance(record, list) else record
            question = questions.question(*questions.unanswered(record), chat)
            for doubt in questions.doubts(question, record, chat):
                builder.doubt_file(place.rpartition(":")[0], doubt)
            if not is_given(record.get("answer")):
                raise BadRow("there is no answer for the reward to go by: name its field with --columns answer=FIELD")
            ids, _ = chat.tokenizer.markup(chat.tokenizer.clip(question.text, longest).text)
            if not 0 < len(ids) <= longest:
                raise BadRow(f"the prompt has {len(ids):,} tokens, and --max-length less --max-new-tokens is {longest}")
            builder.recognised(place.rpartition(":")[0], question.format)
            builder.facts["has conversations"] |= question.is_conversation
            builder.add([fields.handed_on(record), ids], place, key=ids)

        builder.prose = True
        builder.facts["has conversations"] = False
        for source in sources:
            builder.read(source, rows.NAMES, take)

    stock = chat.tokenizer.stock
    return sets.Format(fill, (chat.fingerprint, stock.name_or_path, len(stock), longest, day), "question")


def _prompt(data: index.Rows, at: int) -> Prompt:
    row, ids = data[at]
    return Prompt(row, data.place(at), ids)


class RewardTask(ChatTask[ConfigT]):
    """`train` holds questions. The model samples `group_size` answers to each, and `reward` scores them.

    An answer that is empty, or cut at `max_new_tokens`, is scored by its text and trained on like any other.
    `max_length`, for a prompt with its answer, and `lr` are the flags' defaults.
    """

    encoder: PromptEncoder

    def __init__(
        self,
        cfg: ConfigT,
        world: World,
        reward: Reward,
        group_size: int,
        max_new_tokens: int,
        temperature: float,
        lr: float | None = None,
        max_length: int = 2048,
    ) -> None:
        cfg = self._begin(cfg, world, max_length)
        longest_prompt = (cfg.max_length or max_length) - max_new_tokens
        if longest_prompt < 1:
            raise UserError(f"--max-new-tokens {max_new_tokens} leaves no prompt within --max-length {cfg.max_length}")
        self.reward = reward
        self.temperature = temperature
        self.chat = ChatFormat(self.source.tokenizer, cfg, inherited_templates(cfg, world))
        self.train, self.dev = sets.load(cfg, world, _data_format(self.chat, longest_prompt, cfg.day), "apples")
        self.cfg = resolve(cfg, self.source, world, lr, cpu_tokens=_CPU_TOKENS, examples=len(self.train))
        self.encoder = PromptEncoder(group_size, max_new_tokens, 1 if self.cfg.grad_checkpoint else _CACHED_FOR_ONE)
        self._answers = Encoder(self.chat, self.packer, cfg.max_length)
        self.fixed = {"input format": self._answers}
        self.side_files = [self.chat.save]

    def read(self, index: int, epoch: int) -> Prompt:
        """A training prompt."""
        return _prompt(self.train, index)

    def rollout(self, engine: DeepSpeedEngine, step: Step[Prompt], budget: int) -> Rollout:
        """Collective. Sample and score a step's answers. Each follows from the seed, the step and its place alone."""
        sampled = []
        for batch in step.micro_batches:
            prompts = [piece.data for piece in batch.pieces]
            answers = self.sample(
                engine,
                [prompt.ids for prompt in prompts],
                self.encoder.max_new_tokens,
                count=self.encoder.count,
                temperature=self.temperature,
                keys=[(self.cfg.seed, step.number, place or 0) for place in batch.owners],
            )
            for place, prompt, own in zip(batch.owners, prompts, answers, strict=True):
                if place is not None:  # and not filler
                    sampled.append((prompt, own))

        def score() -> list[Group]:
            groups = []
            for prompt, answers in sampled:
                texts = [questions.answer_text(self.chat, prompt.ids, answer) for answer in answers]
                rewards = [checked_reward(self.reward, prompt, text) for text in texts]
                groups.append(Group(prompt, answers, np.array(rewards)))
            return groups

        return Rollout(self.world.each(score) or [], self._answers, budget, self.world)

    def show(self) -> None:
        """Print the first prompts as the model gets them."""
        for at in range(min(SHOWN, len(self.train))):
            row, place, ids = self.read(at, 0)
            log.say(f"\n{place}:\n{self.chat.tokenizer.stock.decode(ids)}\n\nwhose answer is:\n{row['answer']}")

    def _taught_rows(self, example: Any) -> list[Any]:
        return []

    def _prompt_ids(self, row: Any) -> list[int]:
        return row[1]

    def evaluate(self, engine: DeepSpeedEngine, budget: int, check: Check) -> dict[str, float]:
        """Collective. The mean reward of greedy answers."""
        encoder = replace(self.encoder, count=1)

        def greedy_texts(batch: MicroBatch[Prompt]) -> list[str]:
            prompts = [piece.data.ids for piece in batch.pieces]
            answers = self.sample(engine, prompts, encoder.max_new_tokens)
            return [questions.answer_text(self.chat, ids, own) for ids, (own,) in zip(prompts, answers, strict=True)]

        def mean_reward(data: index.Rows) -> float:
            prompts = [_prompt(data, at) for at in range(len(data))]
            answered = list(batches.predict(engine, prompts, encoder, greedy_texts, budget, self.world, check))
            rewards = self.world.on_main(lambda: [checked_reward(self.reward, p, text) for p, (text,) in answered])
            return log.HigherIsBetter.mean_of(rewards)

        self.show_answers(engine)
        return {f"{name}/reward": mean_reward(data) for name, data in self.dev.items()}
