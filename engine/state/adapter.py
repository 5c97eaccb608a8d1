"""Gathers the trained weights of a model at any ZeRO stage. No frozen weight is touched."""

from __future__ import annotations

import copy
import sys
import weakref
from typing import TYPE_CHECKING, NamedTuple

from engine import zero
from engine.errors import UserError
from engine.state.shards import gather
from engine.zero import Shard

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

PROMPT = "prompt_embeddings"  # PEFT's key for a tuned prompt's vectors


class _Location(NamedTuple):
    owner: nn.Module
    attribute: str


class _CachedLocations(NamedTuple):
    adapters: object  # which adapters the model had
    locations: dict[str, _Location]


_LOCATIONS: weakref.WeakKeyDictionary[nn.Module, _CachedLocations] = weakref.WeakKeyDictionary()


def is_peft(module: nn.Module) -> bool:
    """Whether it is a PEFT model, found out without importing PEFT."""
    return "peft" in sys.modules and isinstance(module, sys.modules["peft"].PeftModel)


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is a transformers model, found out without importing transformers."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def shipped_model(module: nn.Module) -> PeftModel | PreTrainedModel | None:
    """The model whose files a checkpoint holds: the first PEFT or transformers model in `module` that trains."""
    if is_peft(module) or is_pretrained(module):
        return module if any(parameter.requires_grad for parameter in module.parameters()) else None
    models = map(shipped_model, module.children())
    return next((model for model in models if model is not None), None)


def _find_locations(model: PeftModel) -> dict[str, _Location]:
    """Ask PEFT which tensors go into its file, by passing it a placeholder for each."""
    from peft import get_peft_model_state_dict
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    names = {name for layer in layers for name in layer._all_available_adapter_names()}
    others = (names | set(model.peft_config)) - {model.active_adapter}  # such as a teacher's
    placeholders = {}
    locations = {}
    for path, owner in model.named_modules(remove_duplicate=False):
        parent, _, last = path.rpartition(".")
        if last in others and isinstance(model.get_submodule(parent), nn.ModuleDict):
            continue
        for attribute, _ in (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)):
            if not (attribute in others and isinstance(owner, nn.ParameterDict)):
                placeholder = placeholders[f"{path}.{attribute}"] = torch.zeros(1)
                locations[id(placeholder)] = _Location(owner, attribute)
    shallow = copy.copy(model)
    shallow.get_prompt_embedding_to_save = lambda adapter_name: torch.zeros(1)  # PEFT's own would run the model
    chosen = get_peft_model_state_dict(shallow, placeholders, model.active_adapter, save_embedding_layers=False)
    return {key: locations[id(placeholder)] for key, placeholder in chosen.items() if key != PROMPT}


def adapter_parameters(model: PeftModel) -> dict[str, Tensor]:
    """The live tensors of the active adapter, under the keys of PEFT's own file. Not collective."""
    # Walking the model takes longer than the gather, so that is done once for a set of adapters.
    adapters = model.active_adapter, [(name, id(config)) for name, config in model.peft_config.items()]
    if model not in _LOCATIONS or _LOCATIONS[model].adapters != adapters:
        _LOCATIONS[model] = _CachedLocations(adapters, _find_locations(model))
    own = {key: getattr(location.owner, location.attribute) for key, location in _LOCATIONS[model].locations.items()}
    # An adapter that came with weights of its base model, such as an embedding, needs them wherever it goes.
    return own | {name: model.get_parameter(name) for name in vars(model).get("stored_base_weights", ())}


def prompt_encoder(model: PeftModel) -> nn.Module | None:
    """The module that makes a tuned prompt's vectors; None for other adapters."""
    config = model.active_peft_config
    if not config.is_prompt_learning:
        return None
    if config.peft_type != "PROMPT_TUNING":
        raise UserError(f"{config.peft_type.value} adapters can't be gathered")
    return model.prompt_encoder[model.active_adapter]


def adapter_parts(model: PeftModel) -> dict[str, Tensor]:
    """All the live tensors that the adapter's file is made from."""
    encoder = prompt_encoder(model)
    parts = adapter_parameters(model) | dict(encoder.named_parameters() if encoder else ())
    for key, tensor in parts.items():
        if not zero.shape(tensor).numel():
            raise UserError(f"{key} is empty: it was copied while partitioned, and an empty tensor is never saved")
    return parts


def adapter_file(encoder: nn.Module | None, parts: dict[str, Tensor]) -> dict[str, Tensor]:
    """PEFT's file from whole copies of `adapter_parts`. A prompt encoder may have a `fold` that makes its vectors."""
    if encoder is None:
        return parts
    own = {name: parts[name] for name, _ in encoder.named_parameters()}
    fold = getattr(encoder, "fold", None)
    vectors = fold(own) if fold else own["embedding.weight"]
    return {key: tensor for key, tensor in parts.items() if key not in own} | {PROMPT: vectors}


def gather_adapter(peft_model: nn.Module) -> dict[str, Tensor]:
    """Collective. On rank 0, the keys and values of PEFT's own adapter file; elsewhere {}.

    It takes a PEFT model, or an engine or any module that has one inside.
    """
    model = peft_model if is_peft(peft_model) else shipped_model(peft_model)
    if model is None or not is_peft(model):
        raise UserError("there is no PEFT adapter in this model: gather_trained gives all that trains")
    parts = gather(zero.weight_shards(adapter_parts(model)))
    return adapter_file(prompt_encoder(model), parts) if parts else {}


def gather_trained(model: nn.Module) -> dict[str, Tensor]:
    """Collective. On rank 0, every parameter of any module that needs a gradient, by name; elsewhere {}."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return gather(zero.weight_shards(trained))


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """All that `from_pretrained` needs of a model. A tied weight appears once, under the name that it is tied to."""
    tied = getattr(model, "all_tied_weights_keys", {})
    sources_first = sorted(model.state_dict(keep_vars=True).items(), key=lambda item: item[0] in tied)
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in sources_first:
        unique.setdefault(id(tensor), (name, tensor))
    return dict(unique.values())


def model_shards(model: nn.Module) -> dict[str, Shard]:
    """This rank's part of each of `model_tensors`."""
    return zero.weight_shards(model_tensors(model))
