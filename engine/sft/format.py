"""How one run reads records, checks them, and turns them into transcripts."""

import itertools
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from typing import Any

from engine import files
from engine.checkpoint import start_of
from engine.config import Options, run_path
from engine.distributed import World
from engine.errors import Doubt, UserError
from engine.models.text import Tokenizer
from engine.sft import omissions, rows, turns
from engine.sft.messages import Record
from engine.sft.options import Chat
from engine.sft.rows import Converted, Row
from engine.sft.template import Template
from engine.sft.turns import Span, Transcript

from transformers.utils import CHAT_TEMPLATE_DIR, CHAT_TEMPLATE_FILE

_SPARE_TOKENS = 16  # for those with no bytes of their own, such as SentencePiece's space before a text


def saved_templates(folder: Path) -> dict[str, str]:
    """The templates that lie beside a checkpoint's weights, by name."""
    paths = {"default": folder / CHAT_TEMPLATE_FILE}
    paths |= {path.stem: path for path in sorted((folder / CHAT_TEMPLATE_DIR).glob("*.jinja"))}
    return {name: path.read_bytes().decode() for name, path in paths.items() if path.is_file()}


def inherited_templates(cfg: Options, world: World) -> dict[str, str]:
    """Collective. The templates under which the weights that a run goes on from were trained; {} if none are known."""

    def read() -> dict[str, str]:
        start = start_of(run_path(cfg), cfg.init_from or cfg.resume_from)
        return saved_templates(start) if start else {}

    return world.on_main(read)


class ChatFormat:
    """A model's tokenizer and chat template, and the settings under which rows go through them.

    `inherited` are templates by name, as `saved_templates` gives them, that take the place of the model's own.
    """

    def __init__(self, tokenizer: Tokenizer, settings: Chat, inherited: dict[str, str] | None = None) -> None:
        self.tokenizer = tokenizer
        self.parses_special_tokens = settings.parse_special_tokens
        text = inherited or tokenizer.stock.chat_template
        if settings.chat_template:
            text = files.read_text(settings.chat_template, "--chat-template")
        texts = text if isinstance(text, dict) else {"default": text}  # some models have another for tools
        day = date.fromisoformat(settings.day) if settings.day else date.today()
        self.templates = {name: Template(text, tokenizer, day) for name, text in texts.items() if text}
        self.fingerprint = files.digest(texts, settings.parse_special_tokens)[:16]

    def convert(self, record: Record | list[Any]) -> Converted:
        """A record's rows."""
        return rows.convert(record)

    def check(self, row: Row, max_length: int | None = None) -> list[Doubt]:
        """Raises BadRow if a row can't be trained on as it is meant. Else it gives the doubts about it."""
        doubts = []
        is_spelt = not self.parses_special_tokens and self._special_token_in(row)
        if "messages" in row:
            template = self.template_for(row)
            protected = self.protected(row) if is_spelt else row
            rendered = turns.turns(template, protected)
            first = next(rendered)
            doubts += omissions.check(template, protected, itertools.chain([first], rendered))
            start = Transcript(first.prompt_from(0) + first.answer, [first.span])
            written = [row["messages"][at] for at in turns.supervised_messages(row)]  # a user may type anything
        else:
            start = self.completion(row["prompt"], row["completion"])
            written = [row["prompt"], row["completion"]]
        if is_spelt and (special := self._special_token_in(written)):
            problem = f"the text holds {special}, which is taken as its spelling"
            doubts.append(Doubt("special-tokens", problem, "if it is already rendered, give --parse-special-tokens"))
        if max_length and not self._answer_starts_within(start, max_length):
            problem = f"the prompt leaves no room for an answer in {max_length} tokens"
            doubts.append(Doubt("long-prompts", problem, "raise --max-length"))
        return doubts

    def _answer_starts_within(self, transcript: Transcript, max_length: int) -> bool:
        start = transcript.spans[0].start
        if len(transcript.text[:start].encode(errors="replace")) + _SPARE_TOKENS < max_length:
            return True  # no token is shorter than a byte, so most rows need no tokenising
        _, offsets = self.tokenizer.markup(self.tokenizer.clip(transcript.text, max_length).text)
        return len(offsets) <= max_length or offsets[max_length - 1][1] > start

    def check_seam(self, row: Row, remedy: str) -> list[Doubt]:
        """A prompt and an answer that meet with no space are a question and its reply, and not one text."""
        if not self.templates or self._special_token_in(row["prompt"]):
            return []
        if row["prompt"][-1].isspace() or row["completion"][0].isspace():
            return []
        problem = "this is a chat model, and the prompt and the answer are joined with no template and no space"
        return [Doubt("no-template", problem, f"for a conversation give {remedy}")]

    def spelt_tokens(self, value: object) -> str | None:
        """A warning if any JSON holds a special token that is read as text."""
        special = None if self.parses_special_tokens else self._special_token_in(value)
        return special and (
            f"the text holds {special}, which is taken as its spelling. "
            "If the text is already rendered, --parse-special-tokens makes it a token"
        )

    def transcripts(self, row: Row) -> Iterator[Transcript]:
        """The texts that the model reads for a row."""
        if "messages" in row:
            return turns.transcripts(self.template_for(row), self.protected(row))
        return iter([self.completion(row["prompt"], row["completion"])])

    def completion(self, prompt: str, completion: str) -> Transcript:
        """Text that goes through no template. It gets the tokens that start and end a text, unless it has its own."""
        prompt = self.protected(prompt)
        completion = self.protected(completion)
        leading = self.tokenizer.leading()
        if not (prompt or completion).startswith(leading):
            prompt = leading + prompt
        eos = self.tokenizer.stock.eos_token or ""
        own_ends = (eos, *self.template_ends()) if self.parses_special_tokens else ()
        if not completion.rstrip().endswith(own_ends):
            completion += eos
        return Transcript(prompt + completion, [Span(len(prompt), len(prompt) + len(completion), 0)])

    def template_for(self, row: Row) -> Template:
        """The template that transformers would choose for a conversation."""
        if row["tools"] and "tool_use" in self.templates:
            return self.templates["tool_use"]
        if "default" not in self.templates:
            raise UserError("the data holds conversations, and the model has no chat template: give --chat-template")
        return self.templates["default"]

    def template_ends(self) -> list[str]:
        """The tokens with which the templates end the assistant's turns."""
        return list(dict.fromkeys(end for template in self.templates.values() for end in template.turn_ends))

    def protected(self, value: Any) -> Any:
        """Any JSON, with the special tokens in its texts made text."""
        if self.parses_special_tokens:
            return value
        if isinstance(value, dict):
            return {self.protected(key): self.protected(part) for key, part in value.items()}
        if isinstance(value, list):
            return [self.protected(part) for part in value]
        return self.tokenizer.protect(value) if isinstance(value, str) else value

    def save(self, folder: Path) -> None:
        """Put the templates beside a checkpoint's weights, where a stock tokenizer looks for them."""
        for name, template in self.templates.items():
            path = folder / CHAT_TEMPLATE_FILE
            if name != "default":
                path = folder / CHAT_TEMPLATE_DIR / f"{Path(name).name}.jinja"
            path.parent.mkdir(exist_ok=True)
            path.write_text(template.text, encoding="utf-8")

    def _special_token_in(self, value: object) -> str | None:
        if isinstance(value, str):
            found = self.tokenizer.pattern.search(value)
            return found[0] if found else None
        if isinstance(value, dict):
            value = [*value, *value.values()]
        if isinstance(value, list):
            return next(filter(None, map(self._special_token_in, value)), None)
        return None
