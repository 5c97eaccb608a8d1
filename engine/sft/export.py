"""`zeroloop export` for a chat model."""

from pathlib import Path
from typing import Any

from engine.models import export
from engine.models.text import Tokenizer
from engine.sft.format import ChatFormat
from engine.sft.options import Chat
from engine.sft.stopping import stop_at

from transformers import AutoTokenizer, PreTrainedModel


def chat_model(checkpoint: str, base: str | None = None, **settings: Any) -> export.Job:
    """`export.language_model`, with a generation config that stops where the trained template ends a turn."""
    job = export.language_model(checkpoint, base, **settings)
    trust_remote_code = bool(settings.get("trust_remote_code"))

    def finish(merged: PreTrainedModel, folder: Path) -> PreTrainedModel:
        model = job.finish(merged, folder)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        chat = ChatFormat(Tokenizer(tokenizer), Chat())  # under the templates that were trained
        stop_at(model, chat, chat.template_ends())
        if tokenizer.eos_token:  # it ends plain text and completions
            stop_at(model, chat, [tokenizer.eos_token])
        return model

    return job._replace(finish=finish)
