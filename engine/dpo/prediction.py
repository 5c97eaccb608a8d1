"""A chat model's predictions, for rows that may also be preference pairs."""

from typing import Any

from engine.dpo import pairs
from engine.sft import prediction
from engine.sft.messages import is_given
from engine.sft.rows import Row


class Predictor(prediction.Predictor):
    """For a checkpoint of lora_sft.py or lora_dpo.py, or any causal LM."""

    names = prediction.Predictor.names | pairs.NAMES

    def unanswered(self, record: dict[str, Any]) -> tuple[str, Row]:
        """Of a pair, that is the prompt which its two sides share."""
        if not all(is_given(record.get(side)) for side in pairs.SIDES):
            return super().unanswered(record)
        name, pair = pairs.convert(record)
        row = pair["chosen"]
        return name, row | {"messages": row["messages"][: row["first"]]} if "messages" in row else row
