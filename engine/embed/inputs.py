"""From a text to the tokens that an embedder reads. Training, evaluation, retrieval and export all use this."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from engine import log
from engine.batches import Piece
from engine.embed.spec import Kind, Spec
from engine.errors import UserError
from engine.models import Source
from engine.packing import Packer, Tokens
from engine.retrieval import pooled, sbert
from engine.sampler import shared_prefix

import numpy as np

_CHARACTERS_A_TOKEN = 4


class Text(NamedTuple):
    """A query or a document. A query's `instruction` takes the place of the model's prompt."""

    text: str
    kind: Kind
    instruction: str | None = None


class Encoded(NamedTuple):
    """A text's tokens, and how many more it had."""

    tokens: Tokens
    cut: int


class TextEncoder:
    """Makes one piece of each `Text`. A prompt may hold special tokens, while a text's own stay text."""

    def __init__(self, source: Source, spec: Spec, packer: Packer) -> None:
        self.source = source
        self.tokenizer = source.tokenizer
        self.spec = spec
        self.packer = packer
        frame = [] if spec.chat else self.tokenizer.frames[1]
        place = next((at for at, slot in enumerate(frame) if slot.token is None), 0)
        self._before = [slot.token for slot in frame[:place]]
        self._after = [slot.token for slot in frame[place + 1 :]]
        has_types = "token_type_ids" in self.tokenizer.stock.model_input_names
        self._types = [slot.type_id for slot in frame] if has_types and any(slot.type_id for slot in frame) else None
        self._prompt_tokens = functools.lru_cache(1024)(self._count_prompt)
        for kind in ("query", "document"):
            self._prompt_tokens(spec.prompt(kind), kind)

    def cost(self, text: Text) -> float:
        """An estimate of its tokens."""
        return min(self.spec.limit(text.kind), 2 + (len(self._prompt(text)) + len(text.text)) / _CHARACTERS_A_TOKEN)

    def prefetch(self, texts: Sequence[Text]) -> None:
        """Tokenise them at once."""
        given = [self._string(self._prompt(text), text.text, text.kind) for text in texts]
        self.tokenizer.prefetch_texts(string for string, is_markup in given if not is_markup)
        self.tokenizer.prefetch_markups(string for string, is_markup in given if is_markup)

    def encode(self, text: Text) -> list[Piece[Tokens]]:
        """Its one piece. The loss is a mean over the queries, so only they have weight."""
        tokens, cut = self._encoded(text)
        counts = {"tokens": len(tokens.ids), "sequences cut": int(cut > 0), "tokens cut": cut}
        weight = 1 if text.kind == "query" else 0
        return [Piece(tokens, self.packer.shape([tokens]), weight, counts=counts)]

    def tokens(self, text: Text) -> Tokens:
        """Its ids, and the positions that are pooled."""
        return self._encoded(text).tokens

    def show(self, text: Text) -> None:
        """Print what the model reads of it."""
        tokens, cut = self._encoded(text)
        more = f", and {cut:,} that are cut" if cut else ""
        log.say(f"a {text.kind} ({len(tokens.ids)} tokens{more}):\n{self.tokenizer.stock.decode(tokens.ids)}")

    def _prompt(self, text: Text) -> str:
        return self.spec.as_prompt(text.instruction) if text.instruction else self.spec.prompt(text.kind)

    def _encoded(self, text: Text) -> Encoded:
        prompt = self._prompt(text)
        limit = self.spec.limit(text.kind)
        prompt_tokens = self._prompt_tokens(prompt, text.kind)
        keeps_end = self.tokenizer.stock.truncation_side == "left"
        kept, cut = (text.text, 0) if keeps_end else self.tokenizer.clip(text.text, limit)

        body = self._body(prompt, kept, text.kind)
        excess = len(self._before) + len(body) + len(self._after) - limit
        if excess > 0:
            end = len(body) - self._closing(prompt, text.kind)
            body = body[excess:] if keeps_end else body[: end - excess] + body[end:]
            cut += excess
        # An empty document of a corpus needs a vector too, even from a tokenizer that adds no token.
        ids = np.array([*self._before, *body, *self._after] or [self.tokenizer.stock.eos_token_id or 0])

        types = None
        if self._types:
            place = len(self._before)
            types = np.array(self._types[:place] + [self._types[place]] * len(body) + self._types[place + 1 :])
        pools_prompt = pooled.pooling(self.spec.head).get("include_prompt", True) or self.spec.chat
        read = pooled.positions_read(self.spec.head, 0 if pools_prompt else prompt_tokens, len(ids))
        return Encoded(Tokens(ids, read, types), cut)

    def _body(self, prompt: str, text: str, kind: Kind) -> list[int]:
        """The ids of the prompt and the text, without the tokenizer's frame."""
        string, is_markup = self._string(prompt, text, kind)
        return self.tokenizer.markup(string)[0] if is_markup else self.tokenizer.text(string)

    def _string(self, prompt: str, text: str, kind: Kind) -> tuple[str, bool]:
        """What is tokenised, and whether the special tokens in it count."""
        has_markup = bool(self.spec.chat or self.tokenizer.pattern.search(prompt))
        if self.spec.lower_case:
            text = _lower_case(text)
            prompt = prompt if has_markup else _lower_case(prompt)
        if not has_markup:
            return prompt + text, False
        text = self.tokenizer.protect(text)
        return self._rendered(prompt, text, kind) if self.spec.chat else prompt + text, True

    def _rendered(self, prompt: str, text: str, kind: Kind) -> str:
        chat = sbert.ChatTemplate(self.source, self.spec.chat == "structured", {"task": kind, **self.spec.chat_options})
        rendered = chat.render({"system": prompt, "user": text} if prompt else {"user": text})
        if not rendered:
            what = "a prompt, which is its system message" if prompt else "a user's message"
            raise UserError(f"the chat template of {self.source.name} refuses {what}")
        return rendered

    def _closing(self, prompt: str, kind: Kind) -> int:
        """How many tokens a chat template puts after the text. A cut spares them."""
        if not self.spec.chat:
            return 0
        one, other = (np.array(self._body(prompt, text, kind)[::-1]) for text in ("0", "1 2 3 4"))
        return shared_prefix(one, other)

    def _count_prompt(self, prompt: str, kind: Kind) -> int:
        """How many of a sequence's first tokens are for its prompt. Refuses one that leaves no room for a text."""
        leading = len(self._before) + len(self._body(prompt, "", kind))
        if leading + len(self._after) >= self.spec.limit(kind):
            raise UserError(
                f"a {kind} may have {self.spec.limit(kind)} tokens, and its prompt and special tokens take "
                f"{leading + len(self._after)}: raise --max-length, or shorten the prompt"
            )
        return leading if prompt else 0


def _lower_case(text: str) -> str:
    """Letter by letter, as tokenizers do it: `str.lower` gives a word's last sigma another form."""
    return "".join(map(str.lower, text))
