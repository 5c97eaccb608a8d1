"""Sequences to model inputs: one *packed* row with no padding and no repeated prefix, or else padded rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from engine import log
from engine.distributed import World, alone
from engine.packing import attention, layers, tail, trial
from engine.packing.blocks import Span
from engine.packing.families import Family, Path, family_of, first_position
from engine.packing.transfer import to_device
from engine.sampler import saving, shared_prefix

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

Inputs = dict[str, Any]  # the keyword arguments of a model's call
Index = tuple[Tensor, Tensor]  # into the first two axes of its hidden states


@dataclass(frozen=True)
class Tokens:
    """One sequence."""

    ids: np.ndarray
    read: np.ndarray  # the positions whose output is wanted
    types: np.ndarray | None = None
    positions: np.ndarray | None = None  # [axes, length], where they aren't 0, 1, 2, …


def padding_id(config: PreTrainedConfig) -> int | None:
    """The token with which a model pads, if it has one. Some configs say -1 for none, and some lack the field."""
    token = getattr(config, "pad_token_id", None)
    return token if token is not None and token >= 0 else None


def pad(rows: Sequence[ArrayLike], filling: int) -> np.ndarray:
    """Right-pad along the last axis, and stack along a new one before it."""
    arrays = [np.asarray(row) for row in rows]
    width = max(array.shape[-1] for array in arrays)
    padded = np.full((*arrays[0].shape[:-1], len(arrays), width), filling, np.result_type(*{a.dtype for a in arrays}))
    for at, array in enumerate(arrays):
        padded[..., at, : array.shape[-1]] = array
    return padded


class Packer:
    """Lays sequences out for one model. They are padded where its `path` has no family, which `install` may yet decide.

    Ranks that deal batches among themselves pass their `world`, so that they all decide alike.
    """

    def __init__(self, config: PreTrainedConfig, fast: bool, device: torch.device, world: World | None = None) -> None:
        self.config = config.get_text_config()
        self.device = device
        self.world = world or alone(device)
        self.path = Path(family_of(config) if fast else None)  # the kernel follows the model's precision, in `install`
        self.mean_pooled = getattr(self.config, "classifier_pooling", None) == "mean"
        if fast and not self.family:
            log.warn_once(f"{self.config.model_type} has no padding-free path, so batches are sorted and padded")

    @property
    def family(self) -> Family | None:
        """None where sequences are padded."""
        return self.path.family

    def shape(self, sequences: Sequence[Tokens]) -> tuple[int, int]:
        """What they cost together; see sampler.split."""
        lengths = [len(sequence.ids) for sequence in sequences]
        if self.family:
            return sum(lengths) - sum(self._savings(sequences)), 1
        return len(lengths), max(lengths)

    def bounds(self, sequences: Sequence[Tokens], budget: int) -> list[tuple[int, int]]:
        """Cut a list of sequences into stretches that each fit the budget, or hold one sequence."""
        starts = [0]
        cost = longest = 0
        is_packed = self.family is not None
        for at, (sequence, saved) in enumerate(zip(sequences, self._savings(sequences), strict=True)):
            length = len(sequence.ids)
            longest = max(longest, length)
            if is_packed:
                cost += length - saved
            else:
                cost = (at + 1 - starts[-1]) * longest
            if cost > budget and at > starts[-1]:
                starts.append(at)
                cost = longest = length
        return list(pairwise([*starts, len(sequences)]))

    def _shared(self, sequences: Sequence[Tokens]) -> list[int]:
        """How many of each sequence's first tokens the one before has already computed."""
        if self.family and self.family.causal:
            return [0] + [shared_prefix(a.ids, b.ids) for a, b in pairwise(sequences)]
        return [0] * len(sequences)

    def _savings(self, sequences: Sequence[Tokens]) -> list[int]:
        """What each sequence's shared prefix saves of the budget."""
        return [shared and math.ceil(saving(shared)) for shared in self._shared(sequences)]

    def tensor(self, array: ArrayLike) -> Tensor:
        """An array on the device, without making the host wait."""
        return self.tensors(array)[0]

    def tensors(self, *arrays: ArrayLike) -> list[Tensor]:
        """Several arrays on the device, in one copy for each dtype."""
        return to_device([np.asarray(array) for array in arrays], self.device)

    def collate(self, sequences: Sequence[Tokens]) -> tuple[Inputs, Index]:
        """The model's inputs, and the index into its hidden states of the positions that are read, in order."""
        return self._packed(sequences, self.family) if self.family else self._padded(sequences)

    def _columns(self, sequences: Sequence[Tokens], with_positions: bool) -> dict[str, list[np.ndarray]]:
        """For each argument of the model that has a value a token, each sequence's values."""
        columns = {"input_ids": [sequence.ids for sequence in sequences]}
        if sequences[0].types is not None:
            columns["token_type_ids"] = [np.asarray(sequence.types) for sequence in sequences]
        if with_positions:
            counting = first_position(self.config) + np.arange(max(len(sequence.ids) for sequence in sequences))
            columns["position_ids"] = [
                counting[: len(sequence.ids)] if sequence.positions is None else sequence.positions
                for sequence in sequences
            ]
        return columns

    def _moved(self, arrays: dict[str, np.ndarray]) -> Inputs:
        """The arrays on the device, beside the arguments that every call takes."""
        inputs: Inputs = dict(zip(arrays, self.tensors(*arrays.values()), strict=True))
        if getattr(self.config, "use_cache", False):
            inputs["use_cache"] = False
        return inputs

    def _padded(self, sequences: Sequence[Tokens]) -> tuple[Inputs, Index]:
        columns = self._columns(sequences, with_positions=sequences[0].positions is not None)
        columns["attention_mask"] = [np.ones_like(sequence.ids) for sequence in sequences]
        pad_id = padding_id(self.config) or 0
        arrays = {name: pad(rows, pad_id if name == "input_ids" else 0) for name, rows in columns.items()}
        arrays["owners"] = np.repeat(np.arange(len(sequences)), [len(sequence.read) for sequence in sequences])
        arrays["read"] = np.concatenate([sequence.read for sequence in sequences])
        inputs = self._moved(arrays)
        index = inputs.pop("owners"), inputs.pop("read")
        return inputs, index

    def _packed(self, sequences: Sequence[Tokens], family: Family) -> tuple[Inputs, Index]:
        shared = self._shared(sequences)
        spans, tokens = _spans(sequences, shared)
        arrays = {}
        for name, rows in self._columns(sequences, with_positions=True).items():
            own_parts = [row[..., skip:] if skip else row for row, skip in zip(rows, shared, strict=True)]
            arrays[name] = np.concatenate(own_parts, axis=-1)[..., None, :]
        read = np.concatenate([span.key_index[sequence.read] for span, sequence in zip(spans, sequences, strict=True)])
        arrays["index"] = np.stack([np.arange(len(read)), np.zeros(len(read), np.int64)])

        layout = attention.Layout(spans, tokens, family.causal, self.device, self.path.varlen)

        if self.mean_pooled:
            owners = np.repeat(np.arange(len(sequences)), [len(sequence.ids) for sequence in sequences])
            inputs = self._moved(arrays | {"owners": owners})
            inputs["tail"] = tail.MeanOfEach(inputs.pop("owners"), len(sequences))
        else:
            is_read = np.zeros(tokens, dtype=bool)
            is_read[read] = True
            inputs = self._moved(arrays | {"wanted": np.flatnonzero(is_read), "read": read})
            inputs["tail"] = tail.ReadPositions(layout, is_read, inputs.pop("wanted"), inputs.pop("read"))
        inputs["layout"] = layout
        first_axis, second_axis = inputs.pop("index")
        return inputs, (first_axis, second_axis)

    def install(self, model: PreTrainedModel) -> None:
        """Collective. Have a transformers model, with its adapter in place, take packed rows beside ordinary ones.

        The model is moved to the device and checked. Where its kernel fails that check it gets another, and where
        that fails too, padded rows.
        """
        family = self.family
        if not family:
            return
        self.mean_pooled = self.mean_pooled and hasattr(model, "classifier")  # a bare backbone pools nothing
        torch.nn.Module.to(model, self.device)  # transformers' own `to` refuses some quantised models
        self.path = Path.choose(model.config, True, self.device, model.dtype)
        backbone = family.backbone(model)
        stock_attention = backbone.config._attn_implementation
        try:
            _switch(model, family)
        except AttributeError as error:
            problem: str | None = f"its layers are not where they were: {error}"
        else:
            problem = self.check(model)
        if problem and self.path.varlen:
            self.path = Path(family)
            with_kernel = problem
            problem = self.check(model)
            if not problem:
                log.warn_once(f"flash attention's variable-length kernel does not suit this model ({with_kernel})")
        if problem:
            self.path = Path()
            backbone.config._attn_implementation = stock_attention
            log.warn_once(f"packed rows change what {self.config.model_type} computes ({problem}), so they are padded")
        else:
            model.packer = self  # for the check of its compiled layers

    def check(self, model: PreTrainedModel) -> str | None:
        """Collective. How an installed model's packed calls differ from its ordinary ones on any rank, or None."""
        rows = self._trial_rows()
        problems = []
        for layer in self._each_alone(model):
            expected = self._padded_result(model, layer, rows)
            try:
                problems.append(trial.disagreement(model, self._packed_result(model, layer, rows), expected))
            except Exception as error:  # the ordinary call has just worked, so packing is the cause
                problems.append(trial.cause(error))
        return self._first_of_any_rank(problems)

    def warm_up(self, model: PreTrainedModel, tokens: int) -> str | None:
        """Collective. A call as training makes it, dropout included, for which the compiler then tunes its kernels.

        Returns why that failed on any rank, or None. torch reports a failure to compile the backward pass only there.
        """
        rows = self._trial_rows()
        rows *= max(1, tokens // sum(len(row.ids) for row in rows))
        problems = []
        for layer in self._each_alone(model):
            model.train()
            try:
                self._packed_result(model, layer, rows)
            except Exception as error:
                problems.append(trial.cause(error))
        return self._first_of_any_rank(problems)

    def _each_alone(self, model: PreTrainedModel) -> Iterator[nn.Module]:
        """One layer of each kind, while the others do nothing."""
        assert self.family is not None
        backbone = self.family.backbone(model)
        all_layers = backbone.get_submodule(self.family.layers)
        for layer in trial.layers_to_try(self.config, all_layers):
            with trial.alone(layer, all_layers, backbone, model):
                yield layer

    def _first_of_any_rank(self, problems: Sequence[str | None]) -> str | None:
        return next((problem for theirs in self.world.gather(problems) for problem in theirs if problem), None)

    def _trial_rows(self) -> list[Tokens]:
        """Three sequences of unlike lengths, of which two share a prefix. Their last positions are read."""
        vocabulary = self.config.vocab_size
        ids = np.random.default_rng(0).integers(vocabulary // 8, vocabulary // 2, 12 + trial.longest_row(self.config))
        rows = [ids[12:], np.concatenate([ids[12:16], ids[:5]]), ids[5:12]]
        reads = 1 if self.mean_pooled else 3
        return [Tokens(row, np.arange(len(row) - reads, len(row))) for row in rows]

    def _padded_result(self, model: PreTrainedModel, layer: nn.Module, rows: list[Tokens]) -> trial.Result:
        """With the gradient laid out as the packed row is, where a shared prefix gets the sum of its copies'."""
        inputs, read = self._padded(rows)
        with trial.input_of(layer) as leaves:
            hidden = model.base_model(**inputs).last_hidden_state
        states = hidden[read]
        if self.mean_pooled:
            states = torch.stack([own[: len(row.ids)].float().mean(0) for own, row in zip(hidden, rows, strict=True)])
        result = trial.backward(states, leaves[0])
        spans, tokens = _spans(rows, self._shared(rows))
        gradient = result.gradient.new_zeros(tokens, result.gradient.shape[-1])
        for span, own in zip(spans, result.gradient, strict=True):
            gradient[self.tensor(span.key_index)] += own[: len(span.key_index)]
        return result._replace(gradient=gradient)

    def _packed_result(self, model: PreTrainedModel, layer: nn.Module, rows: list[Tokens]) -> trial.Result:
        inputs, read = self.collate(rows)
        with trial.input_of(layer) as leaves:
            states = model.base_model(**inputs).last_hidden_state[read]
        result = trial.backward(states, leaves[0])
        return result._replace(gradient=result.gradient[0])


def _skip_masks(_: nn.Module, args: tuple, kwargs: Inputs) -> tuple[tuple, Inputs]:
    """transformers hands on a mask that has four axes. Given none, it would build one from the positions."""
    if "layout" in kwargs:
        kwargs["attention_mask"] = torch.empty(1, 1, 0, 0, dtype=torch.bool, device=kwargs["layout"].device)
    return args, kwargs


def _switch(model: PreTrainedModel, family: Family) -> None:
    """None of this changes an ordinary call."""
    backbone = family.backbone(model)
    last_layer = backbone.get_submodule(family.layers)[-1]
    for path in family.per_token:
        last_layer.get_submodule(path)
    final_norms = [child for name, child in backbone.named_children() if name.endswith("norm")]
    holder = backbone.get_submodule(family.layers.rpartition(".")[0])
    last_layer.forward = layers.LayerForward(last_layer, family.per_token, [*final_norms, holder])
    tail.select_output_of(holder)
    model.base_model.register_forward_pre_hook(_skip_masks, with_kwargs=True)
    backbone.config._attn_implementation = attention.NAME


def _spans(sequences: Sequence[Tokens], shared: list[int]) -> tuple[list[Span], int]:
    """Where each sequence lies in a row that holds a shared prefix once, and the row's length."""
    counting = np.arange(sum(len(sequence.ids) for sequence in sequences))
    spans: list[Span] = []
    tokens = 0
    for sequence, skip in zip(sequences, shared, strict=True):
        length = len(sequence.ids)
        index = counting[tokens : tokens + length - skip]
        if skip:
            index = np.concatenate([spans[-1].key_index[:skip], index])
        spans.append(Span(index, counting[skip:length]))
        tokens += length - skip
    return spans, tokens
