"""The same training in stock transformers and PEFT, as fast as they go. It is the reference and the rival.

Text is tokenised beforehand. A step's sequences are sorted by length and cut into calls. A causal model is padded on
the right and gets no mask, which lets it use the flash kernel. The adapter is in the model's precision, the optimizer
is fused, and a yes/no scorer computes two logits a sequence.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.gpu.works import CUDA, DEVICE, TEMPLATE, Work

import peft
import torch
import transformers
from torch import Tensor, nn

_IGNORED = -100


@dataclass(frozen=True)
class Example:
    """One sequence, with its relevance or with the label of each of its tokens."""

    ids: list[int]
    relevant: bool = False
    labels: list[int] | None = None

    @property
    def weight(self) -> int:
        """Its share of the loss's denominator."""
        return 1 if self.labels is None else len(self.labels) - self.labels.count(_IGNORED)


def encode(work: Work, rows: list[dict[str, Any]]) -> list[list[Example]]:
    """Each row's sequences."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)

    def chat(messages: list[dict[str, str]]) -> Example:
        ids = tokenizer.apply_chat_template(messages, return_dict=False)
        asked = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False))
        return Example(ids, labels=[_IGNORED] * asked + ids[asked:])

    def pair(query: str, document: str, relevant: bool) -> Example:
        texts = [TEMPLATE.format(query=query, document=document)] if work.task == "yes-no" else [query, document]
        return Example(tokenizer(*texts).input_ids, relevant)

    if work.task == "sft":
        return [[chat(row["messages"])] for row in rows]
    return [[pair(row["query"], text, side == "pos") for side in ("pos", "neg") for text in row[side]] for row in rows]


def _calls(examples: list[Example], budget: int) -> Iterator[list[Example]]:
    left = sorted(examples, key=lambda example: -len(example.ids))
    while left:
        count = max(1, budget // len(left[0].ids))
        yield left[:count]
        left = left[count:]


def _tensor(values: list[Any]) -> Tensor:
    return torch.tensor(values, pin_memory=CUDA).to(DEVICE, non_blocking=True)


def _padded(rows: list[Any], filling: int) -> Tensor:
    width = -(-len(rows[0]) // 8) * 8  # the kernels like multiples of 8
    return _tensor([row + [filling] * (width - len(row)) for row in rows])


class Stock:
    """A work's model and adapter. `options` go to `from_pretrained`."""

    def __init__(self, work: Work, dtype: torch.dtype, **options: Any) -> None:
        self.task = work.task
        self.base = work.auto_class.from_pretrained(work.model, dtype=dtype, device_map=DEVICE.type, **options)
        self.model = peft.PeftModel.from_pretrained(self.base, work.adapter, is_trainable=True).train()
        self.trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        for parameter in self.trained.values():
            parameter.data = parameter.data.to(dtype)
        self.answers = _tensor([*transformers.AutoTokenizer.from_pretrained(work.model)("yes no").input_ids])

    def _loss(self, call: list[Example], denominator: int) -> Tensor:
        ids = _padded([example.ids for example in call], 0)
        if self.task == "sft":
            labels = _padded([example.labels for example in call], _IGNORED)
            return self.model(input_ids=ids, labels=labels, num_items_in_batch=denominator, use_cache=False).loss
        if self.task == "cross-encoder":
            scores = self.model(input_ids=ids, attention_mask=(ids != 0).long()).logits[:, 0].float()
        else:
            hidden = self.base.model(input_ids=ids, use_cache=False).last_hidden_state
            last = hidden[torch.arange(len(call), device=DEVICE), _tensor([len(example.ids) - 1 for example in call])]
            logits = last.float() @ self.base.lm_head.weight[self.answers].float().T
            scores = logits[:, 0] - logits[:, 1]
        targets = _tensor([float(example.relevant) for example in call])
        return nn.functional.binary_cross_entropy_with_logits(scores, targets, reduction="sum") / denominator

    def backward(self, examples: list[Example], budget: int, scale: float = 1.0) -> Tensor:
        """Add the gradient of `scale` times the mean loss, in calls of at most `budget` tokens. Returns that loss."""
        denominator = sum(example.weight for example in examples)
        total = torch.zeros((), device=DEVICE)
        for call in _calls(examples, budget):
            loss = self._loss(call, denominator)
            (loss * scale).backward()
            total += loss.detach()
        return total
