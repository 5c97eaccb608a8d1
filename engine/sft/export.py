"""`zeroloop export` for a chat model."""

from pathlib import Path
from typing import Any

from engine.models import export
from engine.sft.format import ChatFormat
from engine.sft.options import Chat
from engine.sft.stopping import stop_at

from transformers import PreTrainedModel


def chat_model(checkpoint: str, base: str | None = None, **settings: Any) -> export.Job:
    """`export.language_model`, with a generation config that stops where the trained template ends a turn."""
    job = export.language_model(checkpoint, base, **settings)
    template = Path(checkpoint, "chat_template.jinja")
    chat = ChatFormat(job.source.tokenizer, Chat(chat_template=str(template) if template.exists() else None))
    eos = job.source.tokenizer.stock.eos_token  # it ends plain text and completions
    ends = dict.fromkeys([*chat.template_ends(), *([eos] if eos else [])])

    def finish(merged: PreTrainedModel, folder: Path) -> PreTrainedModel:
        model = job.finish(merged, folder)
        stop_at(model, chat, list(ends))
        if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
            # Rows that trained in a tied embedding leave it tied, and the weight is then saved once.
            model.config.tie_word_embeddings = True
            model.config.get_text_config().tie_word_embeddings = True
        return model

    return job._replace(finish=finish)
