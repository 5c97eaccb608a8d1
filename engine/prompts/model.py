"""A model behind its prompt: logits in training, and predictions in evaluation."""

from typing import Any

from engine import models
from engine.batches import MicroBatch
from engine.packing import pad, padding_id
from engine.packing.transfer import to_device
from engine.prompts.data import Encoded, Encoder

import numpy as np
import peft
import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

_IGNORED = -100  # pads the answers; cross_entropy gives it no loss


class Prompted(nn.Module):
    """What DeepSpeed wraps. `model` is what `kinds.attach` returns."""

    def __init__(self, model: "peft.PeftModel | PreTrainedModel", encoder: Encoder, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.encoder = encoder
        self.device = device
        self.padding = padding_id(model.config) or 0

    def collate(self, batch: MicroBatch[Encoded]) -> dict[str, Any]:
        """The arguments of `forward`. Padding goes on the right, so that none comes between the prompt and the text."""
        examples = [piece.data for piece in batch.pieces]
        prompt_length = self.encoder.n_tokens
        inputs = {
            "input_ids": pad([example.ids for example in examples], self.padding),
            "attention_mask": pad([[1] * (prompt_length + len(example.ids)) for example in examples], 0),
        }
        if "token_type_ids" in self.encoder.tokenizer.stock.model_input_names and not self.encoder.to_text:
            inputs["token_type_ids"] = pad([[0] * prompt_length + example.types for example in examples], 0)
        answers = pad([example.answer for example in examples], _IGNORED)
        is_real = np.array([piece.weight > 0 for piece in batch.pieces])  # and not filler

        real, labels, *moved = to_device([is_real, answers, *inputs.values()], self.device)
        return {"inputs": dict(zip(inputs, moved, strict=True)), "answers": labels, "real": real}

    def forward(self, inputs: dict[str, Tensor], answers: Tensor, real: Tensor, logits: bool = False) -> Tensor:
        """Each example's predicted class number or generated ids.

        With `logits`, it gives [examples, the answer's tokens, choices] for the loss instead; a class is one token.
        """
        if logits:
            return self._logits(self._behind_the_prompt(inputs), answers)
        if self.encoder.classes:
            return self.class_logits(inputs).argmax(1)
        return self._generate(self._behind_the_prompt(inputs))

    def class_logits(self, inputs: dict[str, Tensor]) -> Tensor:
        """[examples, classes]: the head's logits, or the log-probability of each class's word."""
        inputs = self._behind_the_prompt(inputs)
        return (
            self._word_log_probabilities(inputs) if self.encoder.to_text else models.base(self.model)(**inputs).logits
        )

    def _behind_the_prompt(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.encoder.n_tokens:  # --full
            return inputs
        base = models.base(self.model)
        reader = base.get_encoder() if self.encoder.to_text else base
        inputs = dict(inputs)
        words = reader.get_input_embeddings()(inputs.pop("input_ids"))
        prompt = self.model.prompt_encoder["default"]().expand(len(words), -1, -1)
        return inputs | {"inputs_embeds": torch.cat([prompt, words], 1)}

    def _logits(self, inputs: dict[str, Any], answers: Tensor) -> Tensor:
        base = models.base(self.model)
        if not self.encoder.to_text:
            return base(**inputs).logits[:, None].float()
        shifted = base.prepare_decoder_input_ids_from_labels(answers)
        return base(**inputs, decoder_input_ids=shifted, use_cache=False).logits.float()

    def _losses(self, inputs: dict[str, Any], answers: Tensor) -> Tensor:
        """Each example's loss, summed over its target's tokens."""
        logits = self._logits(inputs, answers)
        losses = nn.functional.cross_entropy(logits.flatten(0, 1), answers.flatten(), reduction="none")
        return losses.view_as(answers).sum(1)

    def _word_log_probabilities(self, inputs: dict[str, Tensor]) -> Tensor:
        """Only the label words compete, so an answer is always a class. The text is read once for them all."""
        mask = inputs["attention_mask"]
        hidden = models.base(self.model).get_encoder()(**inputs).last_hidden_state
        read = {"encoder_outputs": BaseModelOutput(last_hidden_state=hidden), "attention_mask": mask}
        words = to_device([np.array([ids] * len(mask)) for ids in self.encoder.word_ids], self.device)
        return -torch.stack([self._losses(read, word) for word in words], dim=1)

    def _generate(self, inputs: dict[str, Tensor]) -> Tensor:
        """Greedily, whatever the model's own settings for generation say."""
        return models.base(self.model).generate(
            **inputs,
            num_beams=1,
            do_sample=False,
            min_length=0,
            no_repeat_ngram_size=0,
            max_new_tokens=self.encoder.max_target,
            # Under ZeRO-3 a rank that has finished must keep calling, so that the all-gathers match.
            synced_gpus=dist.is_initialized() and dist.get_world_size() > 1,
        )
