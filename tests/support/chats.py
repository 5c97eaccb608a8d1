"""What the tests of chat data share: TRL's templates, a tokenizer that knows their markers, and what a row teaches."""

import functools
import importlib.util
import re
from pathlib import Path

from engine.models.text import Tokenizer
from engine.sft.encoder import tokenise
from engine.sft.format import ChatFormat
from engine.sft.options import Chat

import tiny

CASES = Path(__file__).parents[1] / "cases/chat"
_FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {path.stem: path for path in sorted(_FOLDER.glob("*.jinja"))}


@functools.cache
def tokenizer():
    stock = tiny.tokenizer("llama")
    texts = "".join(path.read_text() for path in TEMPLATES.values())
    markers = set(re.findall(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>", texts))
    stock.add_tokens(sorted(markers), special_tokens=True)
    stock.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "<assistant>", "</assistant>"])
    stock.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    return Tokenizer(stock)


def chat(template=None, **settings):
    """A format under one of TRL's templates, one in a file, or ChatML."""
    path = TEMPLATES.get(template, template)
    return ChatFormat(tokenizer(), Chat(chat_template=path and str(path), **settings))


def lessons(chat, record):
    """For each taught turn, what its tokens follow and what they are, as text."""
    found = []
    decode = chat.tokenizer.stock.decode
    for row in chat.convert(record).rows:
        chat.check(row)
        for transcript in chat.transcripts(row):
            tokens = tokenise(chat.tokenizer, transcript)
            for span in transcript.spans:
                (taught,) = (tokens.messages == span.message).nonzero()
                found.append((decode(tokens.ids[: taught[0]]), decode(tokens.ids[taught])))
    return found


def taught(record, template=None, **settings):
    return [answer for _, answer in lessons(chat(template, **settings), record)]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}
