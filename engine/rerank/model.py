"""Scorers: a model with all that turns a micro-batch into flat fp32 scores, one for each candidate."""

from collections.abc import Callable

from engine import models, zero
from engine.batches import MicroBatch
from engine.packing.layers import has_users_hook
from engine.packing.tail import with_part
from engine.rerank.inputs import InputBuilder
from engine.retrieval import pooled, probe
from engine.retrieval.groups import Group, Item
from engine.retrieval.pooled import Index, Inputs, linear32

import torch
from torch import Tensor, nn


class Scorer(pooled.PackedModel):
    """Call it with what `collate` gives. All happens in `forward`, where ZeRO-3 expects submodules to be called."""

    def __init__(self, model: nn.Module, builder: InputBuilder) -> None:
        super().__init__(model, builder.packer)
        self.builder = builder

    def collate(self, batch: MicroBatch) -> Inputs:
        """The arguments of `forward`."""
        return self.inputs([sequence for piece in batch.pieces for sequence in piece.data.sequences])

    def probe_inputs(self) -> list[str]:
        """A query, and then its documents."""
        return list(probe.LIVE_TEXTS)

    def probe_arguments(self, texts: list[str]) -> Inputs:
        """For the documents' scores."""
        query, *documents = map(Item, texts)
        pieces = self.builder.encode(Group(query, documents, [0.0] * len(documents)))
        return self.collate(MicroBatch(pieces, frozenset(), [0] * len(pieces)))


def relevance(logits: Tensor) -> Tensor:
    """The score in each row of a classifier's logits: the only one, or of two labels the second less the first."""
    logits = logits.float()
    return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]


def _again_in_fp32(layer: nn.Linear, args: tuple[Tensor, ...], rounded: Tensor) -> Tensor:
    return rounded if rounded.dtype == torch.float32 else linear32(args[0], layer.weight, layer.bias)


class CrossEncoder(Scorer):
    """A sequence classifier with one label, or with two, of which the second means relevant."""

    def __init__(self, model: nn.Module, builder: InputBuilder) -> None:
        super().__init__(model, builder)
        _, last_layer = models.last_layer(self.base)
        last_layer.register_forward_hook(_again_in_fp32)
        # A causal model's own pooling hunts for the padding id, which a packed row lacks. But code that came with a
        # model may pool in any way, and is left to do so wherever it can run a batch.
        is_stock = type(self.base).__module__.startswith("transformers.")
        can_pad = getattr(builder.packer.config, "pad_token_id", None) is not None
        self._pools_here = builder.reads_last and hasattr(self.base, "score") and (is_stock or not can_pad)

    def forward(self, tokens: Inputs, read: Index) -> Tensor:
        """One score for each sequence."""
        base = self.base
        if self._pools_here:
            return relevance(base.score(base.base_model(**tokens).last_hidden_state[read]))
        return relevance(base(**tokens).logits)


class Pooled(Scorer, pooled.PooledModel):
    """A bare backbone whose head ends in a score."""

    def forward(self, tokens: Inputs, read: Index, segments: pooled.Segments) -> Tensor:
        """One score for each sequence."""
        return relevance(super().forward(tokens, read, segments))


class _TrainedHead(nn.Linear):
    """An output head that can give a few words' logits alone. It is still called, so that ZeRO-3 gathers it."""

    def forward(self, input: Tensor, words: Tensor | None = None) -> Tensor:
        if words is None:
            return super().forward(input)
        return linear32(input, self.weight[words], None if self.bias is None else self.bias[words])


class _AnswerHead(nn.Module):
    """Takes the place of the output head for one call, and gives [1, positions that are read, our words]."""

    def __init__(self, logits_of: Callable[[Tensor], Tensor], read: Index, dtype: torch.dtype) -> None:
        super().__init__()
        self.logits_of = logits_of
        self.read = read
        self.weight = torch.empty(0, dtype=dtype)  # some models ask their head for its dtype

    def forward(self, hidden: Tensor) -> Tensor:
        return self.logits_of(hidden[self.read])[None]


class YesNo(Scorer):
    """logit(yes) − logit(no) after the template, or in a listwise prompt the logit of each candidate's number.

    The model's own forward runs, so whatever its family does to logits (a cap, a scale) is done to ours. But its
    head computes only these few words, and only where they are read.
    """

    def __init__(self, model: nn.Module, builder: InputBuilder) -> None:
        super().__init__(model, builder)
        self.words = [*builder.spec.answers, *builder.spec.numbers]
        self._word_ids = builder.packer.tensor(self.words)
        output = self.base.get_output_embeddings()
        self._head_path = next(name for name, module in self.base.named_modules() if module is output)

        self.rows: tuple[Tensor, Tensor | None] | None = None  # of a frozen head: the words' weights, and any biases
        head = self._head()
        if type(head) is not nn.Linear:
            return
        if any(parameter.requires_grad for parameter in head.parameters()):
            head.__class__ = _TrainedHead
            return
        with zero.whole(head.parameters()):  # once, so that ZeRO-3 never gathers the head for these few rows
            weight = head.weight[self.words].to(builder.packer.device)
            bias = None if head.bias is None else head.bias[self.words].to(builder.packer.device)
        self.rows = weight, bias

    def _head(self) -> nn.Module:
        return models.active(self.base.get_submodule(self._head_path))

    def _word_logits(self, hidden: Tensor) -> Tensor:
        head = self._head()
        is_hooked = has_users_hook([head])
        if self.rows and not is_hooked:
            return linear32(hidden, *self.rows)
        if isinstance(head, _TrainedHead) and not is_hooked:
            return head(hidden, self._word_ids)
        return head(hidden)[:, self._word_ids].float()  # also a head of the family's own, or someone's adapter on one

    def collate(self, batch: MicroBatch) -> Inputs:
        """Adds what to `pick` for each candidate, from a row for each sequence: its score, then the five numbers."""
        rows: list[int] = []
        columns: list[int] = []
        first_row = 0
        for piece in batch.pieces:
            candidates = piece.data
            for at in range(candidates.size):
                rows.append(first_row if candidates.listed else first_row + at)
                columns.append(1 + at if candidates.listed else 0)
            first_row += len(candidates.sequences)
        return super().collate(batch) | {"pick": tuple(self.packer.tensors(rows, columns))}

    def forward(self, tokens: Inputs, read: Index, pick: Index) -> Tensor:
        """One score for each candidate."""
        base = self.base
        if base.config.is_encoder_decoder:  # the answer is the decoder's first token
            start = torch.full_like(tokens["input_ids"][:, :1], base.config.decoder_start_token_id)
            tokens = tokens | {"decoder_input_ids": start}
        twin = with_part(base, self._head_path, _AnswerHead(self._word_logits, read, base.dtype))
        logits = type(base).forward(twin, **tokens).logits[0]  # not a call of it: its hooks belong to the original
        answers = len(self.builder.spec.answers)
        score = logits[:, :1] - logits[:, 1:2] if answers == 2 else logits[:, :1]
        return torch.cat([score, logits[:, answers:]], dim=1)[pick]
