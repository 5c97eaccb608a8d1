"""A tuned model stops: it can write the token that ends a turn, and its generation config says to stop there."""

from collections.abc import Sequence

from engine import log
from engine.data.index import Rows
from engine.sft.format import ChatFormat
from engine.sft.model import TokenLosses

from transformers import PreTrainedModel


def known_ends(model: PreTrainedModel) -> list[int]:
    """The tokens at which `generate` stops."""
    known = model.generation_config.eos_token_id
    return [known] if isinstance(known, int) else list(known or ())


def stop_at(model: PreTrainedModel, chat: ChatFormat, ends: Sequence[str]) -> list[int]:
    """Have `generate` stop at these tokens too. Gives the ids of those at which the model did not stop before."""
    known = known_ends(model)
    new = [token for token in chat.tokenizer.stock.convert_tokens_to_ids(list(ends)) if token not in known]
    if new:
        model.generation_config.eos_token_id = known + new
    return new


def stop_at_every_end(model: PreTrainedModel, chat: ChatFormat) -> None:
    """For data that is not known: at the ends of the templates' turns, and at the token that ends plain text."""
    stop_at(model, chat, chat.template_ends())
    if chat.tokenizer.stock.eos_token:
        stop_at(model, chat, [chat.tokenizer.stock.eos_token])


def turn_ends(chat: ChatFormat, train: Rows) -> list[str]:
    """The tokens that end the supervised turns of this data."""
    if train.facts["has conversations"] or (chat.parses_special_tokens and chat.templates):
        return chat.template_ends()
    eos = chat.tokenizer.stock.eos_token
    return [eos] if eos else []


def report(new_ends: list[int], model: TokenLosses, chat: ChatFormat) -> None:
    """Say whether the model can learn these tokens. A base model may never have, and LoRA does not reach their rows."""
    if not new_ends or model.trains_head:
        return
    names = " and ".join(chat.tokenizer.stock.convert_ids_to_tokens(new_ends))
    if set(new_ends) <= set(model.trained_tokens):
        log.say(f"the model was not made to stop at {names}, so the adapter trains those rows of the vocabulary too")
    else:
        log.warn(
            f"the model was not made to stop at {names}, and its output head is frozen there, so it may not learn to. "
            "A new adapter trains those rows, unless --no-train-turn-ends or --hot-modules rules that out"
        )
