"""What `engine.sft.formats` had. A program written against it reads rows by the rules of its release."""

from collections.abc import Sequence

from engine import log
from engine.config import Options
from engine.data.index import Rows
from engine.distributed import World
from engine.released.sft_chat import Renderer
from engine.sft import reading
from engine.sft.options import Chat
from engine.sft.rows import NAMES, Row
from engine.sft.rules_0_1 import FormatOf01, convert

__all__ = ["NAMES", "convert", "load", "read"]


class _Format(FormatOf01):
    """Checks rows through the renderer's public method, which a program may have overridden."""

    renderer: Renderer

    def check(self, row: Row) -> list[str]:
        return self.renderer.check(**row) if "messages" in row else []


def _format_of(renderer: Renderer) -> FormatOf01:
    log.warn_once(
        "this program reads chats as zeroloop 0.1 did, which teaches the wrong tokens for some tool calls, reasoning "
        "and marked turns: `zeroloop copy lora_sft` gives a recipe that does not"
    )
    chat = _Format(renderer.tokenizer, Chat())
    chat.renderer = renderer
    chat.fingerprint = renderer.fingerprint
    return chat


def read(
    sources: Sequence[str], cfg: Options, world: World, name: str, renderer: Renderer, split: str = "train"
) -> Rows:
    """One set's rows."""
    return reading.read(sources, cfg, world, _format_of(renderer), name, split)


def load(cfg: Options, world: World, renderer: Renderer) -> tuple[Rows, dict[str, Rows]]:
    """The training set and the dev sets."""
    return reading.load(cfg, world, _format_of(renderer))
