"""The rows of the embedding and the output head: resizing them, and finding those that never trained."""

from collections.abc import Sequence

from engine import zero
from engine.models.source import Source

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

_SAME_DIRECTION = 0.99  # a cosine. Rows that no text has reached get the same updates, and so end up alike.
_NEAR_ZERO = 0.05  # of a usual row's length
_USUAL_ROWS = 1024  # so many stand for the whole vocabulary


def layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The embedding and any output head, by name."""
    wanted = (model.get_input_embeddings(), model.get_output_embeddings())
    return {name: module for name, module in model.named_modules() if module in wanted}


def fit(model: PreTrainedModel, source: Source) -> None:
    """Collective. Give the model the rows that its adapter was trained with, and one for each added token."""
    if not source.stored_rows and not source.trained_tokens and not source.added_tokens:
        return
    present = zero.shape(model.get_input_embeddings().weight)[0]
    prefixes = tuple(f"base_model.model.{name}." for name in layers(model))
    stored = [rows for key, rows in source.stored_rows.items() if key.startswith(prefixes)]
    needed = [token + 1 for token in (*(source.trained_tokens or ()), *source.added_tokens)]
    rows = max([*(stored or [present]), *needed])
    if rows != present:
        _resize(model, present, rows)


@torch.no_grad()
def _resize(model: PreTrainedModel, present: int, rows: int) -> None:
    """New rows are the mean of the old ones, which changes the other tokens' probabilities least."""
    _unpartition(model)
    model.resize_token_embeddings(rows, mean_resizing=False)
    for layer in layers(model).values():
        for parameter in layer.parameters():
            parameter[present:] = parameter[:present].mean(0, dtype=torch.float32)


def _unpartition(model: PreTrainedModel) -> None:
    """Put whole copies in the place of partitioned matrices. `deepspeed.initialize` partitions them again."""
    old = [weight for layer in layers(model).values() for weight in layer.parameters() if hasattr(weight, "ds_id")]
    with zero.whole(old):
        copies = {id(weight): nn.Parameter(weight.data.clone(), weight.requires_grad) for weight in old}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if id(weight) in copies:
                setattr(module, name, copies[id(weight)])


@torch.no_grad()
def untrained(model: PreTrainedModel, tokens: Sequence[int]) -> list[int]:
    """Collective. Those of `tokens` whose row, in the embedding or the head, shows no sign of training."""
    found: set[int] = set()
    for matrix in dict.fromkeys(layer.get_parameter("weight") for layer in layers(model).values()):
        with zero.whole([matrix]):
            found.update(_untrained_rows(matrix, [token for token in tokens if token < len(matrix)]))
    return sorted(found)


def _untrained_rows(matrix: Tensor, tokens: list[int]) -> list[int]:
    """A row that is near zero, or like the mean row, another of these rows, or the last one, which is often spare."""
    usual = matrix[:: max(1, len(matrix) // _USUAL_ROWS)].float()
    rows = matrix[list(dict.fromkeys([*tokens, len(matrix) - 1]))].float()
    directions = nn.functional.normalize(torch.cat([rows, usual.mean(0, keepdim=True)]), dim=1)
    has_twin = (directions @ directions.T).fill_diagonal_(0).amax(1)[:-1] > _SAME_DIRECTION
    is_tiny = rows.norm(dim=1) < _NEAR_ZERO * usual.norm(dim=1).median()
    return [token for token, is_untrained in zip(tokens, (has_twin | is_tiny).tolist(), strict=False) if is_untrained]
