"""The flags that say how rows are put to a chat model."""

from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import TypeVar

from engine.checkpoint import folder
from engine.config import Settings, flag
from engine.distributed import World


def _is_date(text: str) -> bool:
    try:
        date.fromisoformat(text)
    except ValueError:
        return False
    return True


@dataclass(frozen=True, kw_only=True)
class Chat(Settings):
    """How rows are put to a chat model."""

    chat_template: str | None = flag(None, "A Jinja file to use instead of the model's own.", path=True)
    day: str | None = flag(
        None, "The date that the template is told. None: the run's first day.", (_is_date, "a date such as 2026-03-31")
    )
    parse_special_tokens: bool = flag(False, "Read <|im_start|> and its kin in the data as tokens, and not as text.")
    train_turn_ends: bool = flag(True, "Train the rows of an end-of-turn token that is new to the model.")
    train_new_tokens: bool = flag(True, "Train the rows of taught tokens, such as <think>, that the model never has.")


ChatT = TypeVar("ChatT", bound=Chat)


def as_begun(settings: ChatT, run: Path, world: World) -> ChatT:
    """Collective. The settings with the day on which the run in this folder began, or begins now."""
    first_day = world.on_main(lambda: folder.saved_settings(run).get("day") or date.today().isoformat())
    return replace(settings, day=settings.day or first_day)
