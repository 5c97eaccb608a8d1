"""The one function that samples from a causal LM: for training on rewards, for evaluation and for `predict`."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from engine.batches.prediction import evaluating
from engine.distributed import World
from engine.packing import pad

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

_CHECK_EVERY = 4  # tokens between two looks at which answers have ended; each makes the host wait for the device
_DROP_SHARE = 0.125  # ended answers leave the batch once they are this share of it, as that copies the cache
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_SPARE = 64  # tokens by which the cache grows


class Answer(NamedTuple):
    """What the model wrote. If it `finished`, the last id is the token that ended its turn."""

    ids: list[int]
    finished: bool


class _GrowingLayer(DynamicLayer):
    """A layer's keys and values, with room to spare. transformers' own layer copies them all for each new token."""

    _storage: list[Tensor] | None = None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if self._storage is None or end > self._storage[0].shape[-2]:
            self._storage = [torch.nn.functional.pad(old, (0, 0, 0, end - start + _SPARE)) for old in self._held()]
        for storage, new in zip(self._storage, (key_states, value_states), strict=True):
            storage[..., start:end, :] = new
        self.keys, self.values = (storage[..., :end, :] for storage in self._storage)
        return self._held()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        length = self.get_seq_length()
        self._storage = [storage.index_select(0, beam_idx) for storage in self._storage or self._held()]
        self.keys, self.values = (storage[..., :length, :] for storage in self._storage)

    def _held(self) -> tuple[Tensor, Tensor]:
        return self.keys, self.values


class _Decoder:
    """A batch of left-padded sequences that grow by a token a call."""

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Sequence[int]]) -> None:
        self.model = model
        self.takes = inspect.signature(model.forward).parameters
        self.has_attention = hasattr(model.config.get_text_config(), "num_attention_heads")
        self.ids = torch.tensor(pad([prompt[::-1] for prompt in prompts], 0), device=model.device).flip(1)
        self.mask = torch.tensor(pad([[1] * len(prompt) for prompt in prompts], 0), device=model.device).flip(1)
        self.cache: dict[str, Cache] = {}  # by the model's keyword for it. Without one, every call reads all tokens

    def next_logits(self) -> Tensor:
        """[sequences, vocabulary], in fp32."""
        if self.takes.keys().isdisjoint(_CACHE_NAMES):
            return self._next_logits_without_cache()
        unread = slice(-1 if self.cache else 0, None)
        inputs = {"input_ids": self.ids[:, unread], "use_cache": True, **self.cache}
        if self.has_attention or not self.cache:  # a recurrence has left the padding behind
            inputs["attention_mask"] = self.mask
        if "position_ids" in self.takes:
            inputs["position_ids"] = (self.mask.cumsum(1) - 1).clamp(min=0)[:, unread]
        if "logits_to_keep" in self.takes:
            inputs["logits_to_keep"] = 1
        output = self.model(**inputs)
        if not self.cache:
            self.cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
            for layer in (layer for cache in self.cache.values() for layer in cache.layers):
                if type(layer) is DynamicLayer and layer.get_seq_length():
                    layer.__class__ = _GrowingLayer
        return output.logits[:, -1].float()

    def _next_logits_without_cache(self) -> Tensor:
        """Such a model, as RWKV, may ignore the mask too. On the right, padding is out of its sight."""
        ids = self.ids.gather(1, self.mask.argsort(dim=1, descending=True, stable=True))
        logits = self.model(input_ids=ids, use_cache=False).logits
        return logits[torch.arange(len(ids)), self.mask.sum(1) - 1].float()

    def append(self, tokens: Tensor) -> None:
        self.ids = torch.cat([self.ids, tokens[:, None]], 1)
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)

    def select(self, rows: Tensor) -> None:
        """Keep these sequences, each as often as it is named."""
        self.ids = self.ids[rows]
        self.mask = self.mask[rows]
        for cache in self.cache.values():
            cache.reorder_cache(rows)


def _draw(logits: Tensor, uniforms: Tensor, temperature: float) -> Tensor:
    """By the inverse of the cumulative distribution, so that a token depends on its own random number alone."""
    if not temperature:
        return logits.argmax(1)
    cumulative = (logits / temperature).softmax(1).cumsum(1)
    thresholds = uniforms[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, thresholds, right=True)[:, 0].clamp(max=logits.shape[1] - 1)


def sample(
    model: PreTrainedModel,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    *,
    count: int = 1,
    temperature: float = 0.0,
    keys: Sequence[Sequence[int]] = (),
    world: World | None = None,
) -> list[list[Answer]]:
    """`count` answers to each prompt, which is computed once. They end at the model's `eos_token_id`.

    At a `temperature` of 0 decoding is greedy. Otherwise a prompt's answers follow from its entry of `keys`, such as
    (seed, step, place), whatever else is in the batch. Under ZeRO-3 give the `world`: the call is then collective.
    """
    device = model.device
    uniforms = np.zeros((len(prompts) * count, max_new_tokens), np.float32)
    if temperature:
        own = [np.random.default_rng([*key, answer]) for key in keys for answer in range(count)]
        uniforms = np.stack([rng.random(max_new_tokens, np.float32) for rng in own])
    draws = torch.tensor(uniforms, device=device)
    end_ids = model.generation_config.eos_token_id
    ends = torch.tensor([] if end_ids is None else end_ids, dtype=torch.long, device=device)

    written = torch.zeros(draws.shape, dtype=torch.long, device=device)
    live = torch.arange(len(draws), device=device)  # the answer that each of the decoder's sequences is
    has_ended = torch.zeros(len(draws), dtype=torch.bool, device=device)
    with evaluating(model):
        decoder = _Decoder(model, prompts)
        logits = decoder.next_logits()[live // count]
        decoder.select(live // count)
        for length in range(1, max_new_tokens + 1):
            tokens = _draw(logits, draws[live, length - 1], temperature)
            written[live, length - 1] = tokens
            has_ended |= torch.isin(tokens, ends)
            decoder.append(tokens)
            if length == max_new_tokens:
                break
            if length % _CHECK_EVERY == 0:
                going = (~has_ended).nonzero()[:, 0]
                if not (world.greatest(len(going)) if world else len(going)):
                    break
                if len(going) <= (1 - _DROP_SHARE) * len(live):
                    kept = going if len(going) else live.new_zeros(1)  # to keep the other ranks company
                    live, has_ended = live[kept], has_ended[kept]
                    decoder.select(kept)
            logits = decoder.next_logits()

    answers = [_up_to_its_end(ids[:length], end_ids) for ids in written.cpu().numpy()]
    return [answers[start : start + count] for start in range(0, len(answers), count)]


def _up_to_its_end(ids: np.ndarray, end_ids: int | list[int] | None) -> Answer:
    ends = np.flatnonzero(np.isin(ids, [] if end_ids is None else end_ids))
    return Answer(ids[: ends[0] + 1].tolist(), True) if len(ends) else Answer(ids.tolist(), False)
