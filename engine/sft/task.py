"""A chat model's data, template and encoder, set up for a run."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from engine import log, models, zero
from engine.config import NOT_NEGATIVE, Lora, Options, flag, resolve, run_path
from engine.data.index import Rows
from engine.distributed import World
from engine.models import generation, vocabulary
from engine.models.task import SHOWN, Check, Task
from engine.models.text import any_of
from engine.packing import Packer
from engine.sft import evaluation, prefixes, questions, reading, stopping
from engine.sft.encoder import Encoder, Weigh
from engine.sft.format import ChatFormat, inherited_templates
from engine.sft.model import TokenLosses
from engine.sft.options import Chat, as_begun
from engine.sft.rows import Row

from deepspeed import DeepSpeedEngine
from transformers import AutoModelForCausalLM, PreTrainedModel

_SHOWN_TOKENS = 128  # of an answer for --show-answers
_SEARCHED_ROWS = 2000  # for tokens that the model never trained


@dataclass(frozen=True, kw_only=True)
class ChatOptions(Chat, Lora, Options):
    """All flags of a recipe that tunes a chat model."""

    show_answers: int = flag(
        0, "Print the model's answers to so many dev rows at each evaluation.", NOT_NEGATIVE, free=True
    )


ConfigT = TypeVar("ConfigT", bound=ChatOptions)


class ChatTask(Task[ConfigT]):
    """What the tasks that train a causal LM have in common."""

    train: Rows
    dev: dict[str, Rows]
    chat: ChatFormat
    packer: Packer
    _new_ends: list[int]

    def _begin(self, cfg: ConfigT, world: World, max_length: int) -> ConfigT:
        """Fetch the model's files, and settle what rows are read by: the template's day, and the longest sequence."""
        self.world = world
        self.source = models.fetch(cfg, world)
        self.packer = Packer(self.source.config, cfg.fast, world.device, world)
        cfg = as_begun(cfg, run_path(cfg), world)
        return replace(cfg, max_length=self.source.max_length(cfg.max_length, max_length))

    def load_base(self) -> tuple[PreTrainedModel, list[int]]:
        """The model, set to stop where the template ends a turn, and the tokens whose rows should train."""
        base = models.load(self.source, self.cfg, AutoModelForCausalLM)
        self._new_ends = stopping.stop_at(base, self.chat, stopping.turn_ends(self.chat, self.train))
        if self.source.trained_tokens is not None:  # an adapter keeps its shape, whatever the data is now
            return base, list(self.source.trained_tokens)
        if self.cfg.hot_modules:
            return base, []
        ends = self._new_ends if self.cfg.train_turn_ends else []
        return base, ends + (self._new_tokens(base) if self.cfg.train_new_tokens and not self.cfg.full else [])

    def _new_tokens(self, base: PreTrainedModel) -> list[int]:
        """Collective. The tokens that the data teaches and whose rows the model never trained."""
        added = self.chat.tokenizer.stock.get_added_vocab()
        untrained = set(vocabulary.untrained(base, sorted(added.values())))
        # Where the model stops is for --train-turn-ends. It may have learnt that with a row that has hardly moved.
        untrained -= {*stopping.known_ends(base), *self.source.added_tokens}
        candidates = [token for token, number in added.items() if number in untrained]
        taught = self.world.on_main(lambda: self._taught_among(candidates))
        if taught:
            log.say(f"the model has never trained {' or '.join(taught)}, so the adapter trains those rows too")
        return [added[token] for token in taught]

    def _taught_among(self, tokens: list[str]) -> list[str]:
        if not tokens:
            return []
        pattern = any_of(tokens)
        found: set[str] = set()
        for at in range(0, len(self.train), -(-len(self.train) // _SEARCHED_ROWS)):
            for row in self._taught_rows(self.train[at]):
                for text, spans in self.chat.transcripts(row):
                    found.update(token for span in spans for token in pattern.findall(text, span.start, span.end))
        return sorted(found)

    def _taught_rows(self, example: Any) -> Iterable[Row]:
        """The conversations or texts of a training example that hold targets."""
        return [example]

    def ready(self, model: PreTrainedModel) -> TokenLosses:
        """`models.ready` for the module that gives each target's loss, around the model with its adapter."""
        module = models.ready(TokenLosses(model, self.packer), self.cfg)
        stopping.report(self._new_ends, module, self.chat)
        return module

    def sample(
        self, engine: DeepSpeedEngine, prompts: list[list[int]], max_new_tokens: int, **options: Any
    ) -> list[list[generation.Answer]]:
        """Collective. `generation.sample` from the model that is training, at any stage."""
        world = self.world if engine.zero_optimization_stage() == 3 else None
        model = models.base(next(part for part in engine.modules() if isinstance(part, TokenLosses)).model)
        return zero.within_forward(
            engine, lambda: generation.sample(model, prompts, max_new_tokens, world=world, **options)
        )

    def show_answers(self, engine: DeepSpeedEngine) -> None:
        """Collective. Print the greedy answers to the first `--show-answers` rows of the first dev set."""
        rows = next(iter(self.dev.values()))
        room = self.source.max_length(None, 1 << 20) - _SHOWN_TOKENS
        prompts = [self._prompt_ids(rows[at])[-room:] for at in range(min(self.cfg.show_answers, len(rows)))]
        if not prompts:
            return
        for at, (prompt, (answer,)) in enumerate(
            zip(prompts, self.sample(engine, prompts, _SHOWN_TOKENS), strict=True)
        ):
            log.say(f"the answer to {rows.place(at)}: {questions.answer_text(self.chat, prompt, answer)}")

    def _prompt_ids(self, row: Any) -> list[int]:
        """What the model reads before the row's last answer."""
        *_, transcript = self.chat.transcripts(row)
        ids, _ = self.chat.tokenizer.markup(transcript.text[: transcript.spans[-1].start] or transcript.text[:100])
        return ids


class SftTask(ChatTask[ConfigT]):
    """`train` holds conversations or texts. `max_length` is the default of `--max-length`.

    `reshape` turns a record of one's own into a known format, and `weigh` gives each taught token a factor.
    """

    encoder: Encoder

    def __init__(
        self,
        cfg: ConfigT,
        world: World,
        max_length: int = 2048,
        reshape: reading.Reshape | None = None,
        weigh: Weigh | None = None,
    ) -> None:
        cfg = self._begin(cfg, world, max_length)
        self.chat = ChatFormat(self.source.tokenizer, cfg, inherited_templates(cfg, world))
        self.train, self.dev = reading.load(cfg, world, self.chat, reshape=reshape)
        cpu_tokens = prefixes.cpu_tokens(self.chat, self.packer, self.train)
        self.cfg = resolve(cfg, self.source, world, cpu_tokens=cpu_tokens, examples=len(self.train))
        self.encoder = Encoder(self.chat, self.packer, cfg.max_length, self.cfg.micro_tokens, weigh)
        self.encoder.require_targets(self.train)
        self.fixed = {"input format": self.encoder}
        self.side_files = [self.chat.save]

    def show(self) -> None:
        """Print what the model reads of the first rows, and what it learns."""
        for at in range(min(SHOWN, len(self.train))):
            self.encoder.show(self.train[at])

    def evaluate(self, engine: DeepSpeedEngine, budget: int, check: Check) -> dict[str, float]:
        """Collective. Loss and perplexity."""
        self.show_answers(engine)
        return evaluation.evaluate(engine, self.dev, self.encoder, budget, self.world, check)
