"""A model behind its prompt: the loss in training, and predictions in evaluation."""

from typing import Any

from engine import models
from engine.batches import MicroBatch
from engine.packing import pad
from engine.prompts.data import Encoder

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput


class Prompted(nn.Module):
    def __init__(self, model: Any, encoder: Encoder, device: torch.device) -> None:
        super().__init__()
        self.model, self.encoder, self.device = model, encoder, device
        self.padding = model.config.pad_token_id or 0

    def _padded(self, rows: Any, filling: int) -> Tensor:
        return torch.from_numpy(pad(rows, filling)).to(self.device, non_blocking=True)

    def collate(self, batch: MicroBatch) -> dict[str, Any]:
        """Padding goes on the right, so that none comes between the prompt and the text."""
        ids, types, answers = zip(*(piece.data for piece in batch.pieces), strict=True)
        prompt = [1] * self.encoder.n_tokens
        inputs = {"input_ids": self._padded(ids, self.padding)}
        inputs["attention_mask"] = self._padded([prompt + [1] * len(row) for row in ids], 0)
        if "token_type_ids" in self.encoder.tokenizer.stock.model_input_names and not self.encoder.to_text:
            inputs["token_type_ids"] = self._padded([[0] * len(prompt) + row for row in types], 0)
        real = self._padded([[piece.weight > 0] for piece in batch.pieces], 0)[:, 0]
        return {"inputs": inputs, "answers": self._padded(answers, -100), "real": real}

    def _embedded(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.encoder.n_tokens:
            return inputs
        base, inputs = models.base(self.model), dict(inputs)
        words = (base.get_encoder() if self.encoder.to_text else base).get_input_embeddings()(inputs.pop("input_ids"))
        prompt = self.model.prompt_encoder["default"]().expand(len(words), -1, -1)
        return inputs | {"inputs_embeds": torch.cat([prompt, words], 1)}

    def _losses(self, inputs: dict[str, Any], answers: Tensor) -> Tensor:
        """Each example's loss, summed over its target's tokens."""
        base = models.base(self.model)
        if self.encoder.to_text:
            inputs = inputs | {
                "decoder_input_ids": base.prepare_decoder_input_ids_from_labels(answers),
                "use_cache": False,
            }
        logits = base(**inputs).logits.float()
        return (
            nn.functional.cross_entropy(logits.flatten(0, -2), answers.flatten(), reduction="none")
            .view_as(answers)
            .sum(1)
        )

    def forward(self, inputs: dict[str, Tensor], answers: Tensor, real: Tensor, predict: bool = False) -> Any:
        """The summed loss; or with `predict`, each example's class number or generated ids."""
        base, inputs = models.base(self.model), self._embedded(inputs)
        if not predict:
            return (self._losses(inputs, answers) * real).sum()
        if not self.encoder.to_text:
            return base(**inputs).logits.argmax(1)
        if not self.encoder.classes:  # under ZeRO-3 a rank that has finished must keep the others company
            greedy = {"num_beams": 1, "do_sample": False, "min_length": 0, "no_repeat_ngram_size": 0}
            return base.generate(
                **inputs, **greedy, max_new_tokens=self.encoder.max_target, synced_gpus=dist.get_world_size() > 1
            )
        # The likeliest label word wins, so an answer is always a class.
        read = BaseModelOutput(last_hidden_state=base.get_encoder()(**inputs).last_hidden_state)
        given = {"encoder_outputs": read, "attention_mask": inputs["attention_mask"]}
        words = (self._padded([ids] * len(real), -100) for ids in self.encoder.word_ids)
        return torch.stack([self._losses(given, word) for word in words]).argmin(0)
