"""A tuned model stops: it can write the token that ends a turn, and its generation config says to stop there."""

from engine import log
from engine.config import Options
from engine.data.index import Rows
from engine.sft.format import ChatFormat
from engine.sft.options import Chat

from transformers import PreTrainedModel


def stop_at(model: PreTrainedModel, chat: ChatFormat, ends: list[str]) -> list[int]:
    """Have `generate` stop at these tokens too. Gives the ids of those at which the model did not stop before."""
    known = model.generation_config.eos_token_id
    known = [known] if isinstance(known, int) else list(known or ())
    new = [token for token in chat.tokenizer.stock.convert_tokens_to_ids(ends) if token not in known]
    if new:
        model.generation_config.eos_token_id = known + new
    return new


def new_turn_ends(model: PreTrainedModel, chat: ChatFormat, train: Rows) -> list[int]:
    """`stop_at` the tokens that end the taught turns of this data."""
    eos = chat.tokenizer.stock.eos_token
    if train.facts["has conversations"] or (chat.parses_special_tokens and chat.templates):
        return stop_at(model, chat, chat.template_ends())
    return stop_at(model, chat, [eos] if eos else [])


def rows_to_train(new_ends: list[int], chat: ChatFormat, cfg: Options, settings: Chat) -> list[int]:
    """The tokens for `lora.attach`. A base model may never have learned these, and LoRA does not reach their rows."""
    if not new_ends or cfg.full:
        return []
    names = " and ".join(chat.tokenizer.stock.convert_ids_to_tokens(new_ends))
    if settings.train_turn_ends and not (cfg.init_from or cfg.hot_modules):
        log.say(f"the model was not made to stop at {names}, so the adapter trains those rows of its embedding and head")
        return new_ends
    log.warn(
        f"the model was not made to stop at {names}. Unless the adapter holds those rows of its head, it may never "
        "learn to: a new adapter does by default, as does one with --hot-modules 'lora_*' lm_head"
    )
    return []
