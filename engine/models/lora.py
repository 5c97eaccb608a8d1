"""Putting an adapter on a model: which layers a new one adapts, and strict loading of anyone's."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import cast

from engine import log, state, zero
from engine.config import Lora, Options
from engine.config.model import trained_tokens
from engine.errors import UserError
from engine.models import lora_fields, quantize
from engine.models.adapters import Adapter
from engine.models.adapters import base_and_adapter as base_and_adapter  # recipes take these two from here
from engine.models.adapters import starting_adapter_of as starting_adapter_of
from engine.models.fused import FusedLinear
from engine.models.loading import LoadConfig, partitioned, seeded
from engine.models.parts import bypassed_layers, heads, is_expert, is_within, stacked_experts, towers, trains
from engine.patterns import matches, select

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

_TASK_TYPES = {
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
    "ForMultipleChoice": None,
    "ForMaskedLM": None,
    "ForPreTraining": None,
}
# The fields of a recipe's config that `attach` or PEFT completes, so that a saved config has other values.
_COMPLETED = ("target_modules", "modules_to_save", "trainable_token_indices", "lora_dropout", "peft_version")


def attach(
    model: PreTrainedModel,
    cfg: Options,
    adapter: Adapter | None = None,
    whole: Sequence[str] = (),
    frozen: Sequence[str] = (),
    tokens: Sequence[int] = (),
    config: peft.LoraConfig | None = None,
) -> peft.PeftModel | PreTrainedModel:
    """The model with the given adapter, or else a new one as `config` says; with `--full`, the model itself.

    What `config` leaves open follows the model and the flags: the targets and the task type. The base's revision is
    that of the files. Without one, the `Lora` flags in `cfg` make it.

    The modules in `whole` train fully, and those in `frozen` not at all. A new adapter also trains the rows of
    `tokens`, and of `--add-tokens`, in the embedding and the output head.
    """
    if cfg.full:
        if adapter:
            raise UserError("--init-from takes an adapter, and --full trains none: export it and name it in --model")
        for name in towers(model):  # all weights are part of a --full checkpoint, even those that get no gradient
            model.get_submodule(name).requires_grad_(True)
        _freeze(model, frozen)
        return model

    added = getattr(model, "added_tokens", ())
    if adapter:
        _say_what_is_ignored(config, adapter.config)
        _check_added_tokens(model, added, adapter.config, cfg)
        wrapped = attach_saved(model, cfg, adapter, whole)
    else:
        config = _completed(config or _from_flags(cast(Lora, cfg)), model, cfg, whole, frozen, [*tokens, *added])
        _check_added_tokens(model, added, config, cfg)
        wrapped = _wrap(model, config, cfg, is_new=True)
    _freeze(model, frozen)
    return wrapped


def attach_saved(
    model: PreTrainedModel, cfg: LoadConfig, adapter: Adapter, whole: Sequence[str] = ()
) -> peft.PeftModel:
    """The model with an adapter that was read from disk, which must hold the modules in `whole`."""
    config = adapter.config
    _check_given_adapter(model, config, whole)
    if cfg.dropout and isinstance(config, peft.LoraConfig) and not config.target_parameters:
        config.lora_dropout = cfg.dropout  # at 0, PEFT would make no module that could be set later
    wrapped = _wrap(model, config, cfg, is_new=False)
    _load_adapter(wrapped, adapter.tensors)
    return wrapped


def _wrap(model: PreTrainedModel, config: peft.PeftConfig, cfg: LoadConfig, is_new: bool) -> peft.PeftModel:
    _refuse_quantized(model, config.modules_to_save or ())
    if config.peft_type == "LORA":
        lora_fields.check(config, quantize.is_quantized(model), is_new)
        # A quantised layer is a kind of nn.Linear, so PEFT would put the fused layer on that too. Nor would it
        # correct `fan_in_fan_out` for a layer that is not its own.
        if cfg.fast and not quantize.is_quantized(model) and not config.fan_in_fan_out:
            config._register_custom_module({nn.Linear: FusedLinear})
    with seeded(cfg.seed):
        wrapped = inject(model, config, cfg)
    for name, layer in model.named_modules():
        has_lora_bias = isinstance(layer, LoraLayer) and any(layer.lora_bias.values())
        if has_lora_bias and getattr(layer.get_base_layer(), "bias", None) is None:
            raise UserError(f"the adapter sets lora_bias, and {name} has no bias into which that could be merged")
    return wrapped


@contextmanager
def disabled(model: peft.PeftModel) -> Iterator[None]:
    """Within the block the model is its base. Afterwards the same parameters train as before."""
    start = lora_fields.start(model.active_peft_config)
    if start in ("pissa", "olora"):
        raise UserError(f"init_lora_weights={start!r} moves part of the base into the adapter, so it can't be disabled")
    if getattr(model.active_peft_config, "bias", "none") != "none":
        raise UserError("--lora-bias trains the base's own biases, so the adapter can't be disabled")
    trains = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        with model.disable_adapter():
            yield
    finally:
        for parameter, requires_grad in trains:
            parameter.requires_grad = requires_grad


def find_targets(model: PreTrainedModel, patterns: Sequence[str] = (), outside: Sequence[str] = ()) -> list[str]:
    """What LoRA adapts: the linear layers, but for the heads and what lies within the modules in `outside`.

    With `patterns`, only what matches. Experts are adapted only where a pattern names them.
    """
    excluded = [*heads(model), *bypassed_layers(model), *outside]
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)]
    names = [name for name in (*names, *stacked_experts(model)) if not is_within(name, excluded)]
    if not any(is_expert(pattern) for pattern in patterns):
        names = [name for name in names if not is_expert(name)]
    return select(names, patterns, "--lora-targets") if patterns else names


def whole_modules(model: PreTrainedModel, cfg: Options, parts: Sequence[str] = ()) -> list[str]:
    """The modules that train fully beside an adapter: a classifier's head, what is new or hot, and `parts`."""
    head = [] if model.can_generate() else heads(model)
    patterns = [*cfg.hot_modules, *parts, *getattr(model, "new_modules", ())]
    names: list[str] = []
    for name, module in model.named_modules():
        is_hot = any(matches(key, patterns) for key, _ in module.named_parameters(name, recurse=False))
        if name and (is_hot or name in head) and not is_within(name, names):
            names.append(name)
    return names


def inject(model: PreTrainedModel, config: peft.PeftConfig, cfg: LoadConfig) -> peft.PeftModel:
    """`get_peft_model`, at any stage. Within `models.seeded`, the new weights are the same on any layout."""
    config.inference_mode = False
    config.base_model_name_or_path = model.name_or_path
    config.revision = cfg.commit
    try:
        with _readable(model, config, cfg):
            return peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    except ValueError as error:
        raise UserError(f"the adapter does not fit the model: {error}") from None


def _readable(model: PreTrainedModel, config: peft.PeftConfig, cfg: LoadConfig) -> AbstractContextManager[object]:
    """A block within which PEFT can read the base weights that it starts from, even if they are partitioned."""
    if cfg.zero != 3 or not getattr(config, "trainable_token_indices", None) or torch.cuda.is_available():
        return partitioned(cfg)
    # PEFT gathers the rows of trainable tokens through CUDA. Without that, it is handed whole matrices.
    return zero.whole(model.parameters(), write=lora_fields.starts_from_the_base(config))


def load_weights(live: dict[str, Tensor], tensors: dict[str, Tensor]) -> None:
    """Copy an adapter file's tensors into the model's, before `deepspeed.initialize`. Any mismatch is an error."""
    found = {key: tensor.shape for key, tensor in tensors.items()}
    wanted = {key: zero.shape(parameter) for key, parameter in live.items()}
    state.check_fit("the adapter", found, wanted)
    for key, parameter in live.items():
        with zero.whole([parameter], write=True), torch.no_grad():
            parameter.copy_(tensors[key])


def dequantized(model: peft.PeftModel) -> peft.PeftModel:
    """The same adapter on plain layers that hold the quantised weights' values, into which it merges with no loss.

    The given model is used up. One that is not quantised is returned as it is.
    """
    if not isinstance(model, peft.PeftModel) or not quantize.is_quantized(model):
        return model
    config = model.active_peft_config
    tensors = {name: tensor.cpu() for name, tensor in state.adapter_parameters(model).items()}
    plain = quantize.move(model.unload(), torch.device("cpu")).dequantize()  # in fp32 it would not fit on a GPU
    with seeded(0):  # what is drawn is overwritten
        wrapped = peft.get_peft_model(plain, config, autocast_adapter_dtype=False)
    _load_adapter(wrapped, tensors)
    return wrapped.eval()


def _from_flags(flags: Lora) -> peft.LoraConfig:
    alpha = flags.lora_alpha or 2 * flags.lora_rank
    return peft.LoraConfig(r=flags.lora_rank, lora_alpha=alpha, bias=flags.lora_bias, use_dora=flags.lora_dora)


def _completed(
    given: peft.LoraConfig,
    model: PreTrainedModel,
    cfg: Options,
    whole: Sequence[str],
    frozen: Sequence[str],
    tokens: Sequence[int],
) -> peft.LoraConfig:
    config = copy.deepcopy(given)
    config.task_type = config.task_type or _task_type(model)
    config.lora_alpha = config.lora_alpha or 2 * config.r
    if cfg.dropout is not None:
        config.lora_dropout = cfg.dropout
    named = [name for name, _ in model.named_modules() if name.endswith(tuple(config.modules_to_save or ()))]
    if config.modules_to_save and not named:
        raise UserError(f"the model has none of the modules_to_save: {', '.join(config.modules_to_save)}")
    saved = whole_modules(model, cfg, whole)
    config.modules_to_save = [*(config.modules_to_save or ()), *(name for name in saved if name not in named)] or None
    saved += named
    config.trainable_token_indices = _token_rows(model, tokens, saved, config.trainable_token_indices)

    patterns = getattr(cfg, "lora_targets", ())
    if config.target_modules is None and not config.target_parameters:
        _set_targets(config, model, patterns, saved, frozen)
    elif patterns:
        raise UserError("the recipe's LoraConfig names its own targets: leave out --lora-targets")
    return config


def _set_targets(
    config: peft.LoraConfig, model: PreTrainedModel, patterns: Sequence[str], saved: list[str], frozen: Sequence[str]
) -> None:
    idle = [name for name in towers(model) if not trains(model.get_submodule(name))]
    targets = find_targets(model, patterns, [*saved, *frozen, *idle])
    if not targets:  # PEFT insists on one. It lies in a frozen module, and is frozen with it.
        targets = find_targets(model, outside=[*saved, *idle])[-1:]
    if not targets:
        raise UserError("no linear layer is left for LoRA: use --full")

    has_experts = any(is_expert(name) for name, _ in model.named_parameters())
    if has_experts and not any(is_expert(name) for name in (*targets, *saved)):
        log.say_once("LoRA does not reach this model's experts: --lora-targets '*' experts adapts them too")
    stacked = set(stacked_experts(model))
    config.target_modules = {name for name in targets if name not in stacked}
    config.target_parameters = [name for name in targets if name in stacked] or None
    if config.layers_to_transform is not None:  # PEFT does not apply it to a target that is named in full
        config.target_modules = {name.partition(".")[2] or name for name in config.target_modules}


def _task_type(model: PreTrainedModel) -> str | None:
    """What makes stock PEFT wrap this class of model. None is its wrapper for any model."""
    if model.base_model is model:
        return None
    if model.can_generate():
        return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    return next((kind for ending, kind in _TASK_TYPES.items() if type(model).__name__.endswith(ending)), "SEQ_CLS")


def _token_rows(
    model: PreTrainedModel, tokens: Sequence[int], saved: list[str], given: list[int] | dict[str, list[int]] | None
) -> list[int] | dict[str, list[int]] | None:
    """PEFT's `trainable_token_indices`, with those `given`. It carries the embedding's rows over to a tied head."""
    if not tokens:
        return given
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    layers = [embedding] if head is None or head.weight is embedding.weight else [embedding, head]
    rows = dict(given) if isinstance(given, dict) else {}
    for name, module in model.named_modules():
        if module in layers and not is_within(name, saved):
            own = [token for key in list(rows) if name.endswith(key) for token in rows.pop(key)]
            if isinstance(given, list) and module is embedding:
                own = given
            rows[name] = list(dict.fromkeys([*own, *tokens]))
    return rows or None


def _check_added_tokens(model: PreTrainedModel, added: Sequence[int], config: peft.PeftConfig, cfg: Options) -> None:
    if not added:
        return
    embedding = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    if matches(embedding, config.modules_to_save or ()):
        return
    if cfg.hot_modules:
        raise UserError(f"--hot-modules would freeze the rows of --add-tokens: name {embedding} there too")
    if not set(added) <= set(trained_tokens(config)):
        raise UserError("the adapter has no rows for --add-tokens: export it, and name the export in --model")


def _say_what_is_ignored(given: peft.LoraConfig | None, saved: peft.PeftConfig) -> None:
    """Weights mean something only under the config that they were trained with."""
    if given is None or saved.peft_type != "LORA":
        return
    asked = {name: value for name, value in lora_fields.changed(given).items() if name not in _COMPLETED}
    ignored = [f"{name}={value}" for name, value in asked.items() if value not in (None, getattr(saved, name, None))]
    if ignored:
        log.warn(f"a saved adapter keeps its own config, so the recipe's {', '.join(ignored)} is not applied")


def _check_given_adapter(model: PreTrainedModel, config: peft.PeftConfig, whole: Sequence[str]) -> None:
    if config.is_prompt_learning:
        raise UserError("this recipe takes no prompt adapter")
    held = list(config.modules_to_save or ())
    if config.task_type in ("SEQ_CLS", "TOKEN_CLS"):  # PEFT saves these whether or not the config names them
        held += ["classifier", "score"]
    for name, _ in model.named_parameters():
        if matches(name, whole) and not matches(name, held):
            raise UserError(f"the adapter of --init-from does not hold {name}, so that can't train fully")
    for name in getattr(model, "new_modules", ()):
        if heads(model) and not matches(name, held):
            raise UserError(f"neither the adapter nor its base model holds {name}, so its outputs would be random")


def _refuse_quantized(model: PreTrainedModel, saved: Sequence[str]) -> None:
    for name in quantize.quantized_layers(model):
        if matches(name, saved):
            raise UserError(f"{name} is to train fully, and a quantised layer can't: leave out --quantize")


def _load_adapter(model: peft.PeftModel, tensors: dict[str, Tensor]) -> None:
    """PEFT also stores an embedding that was adapted, resized or asked for. That goes into every checkpoint too."""
    own = state.adapter_parameters(model)
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    model.stored_base_weights = [name for name in names if name in tensors and name not in own]
    # With the embedding, it writes a second copy of one that trains fully.
    repeated = {key for key in tensors if ".modules_to_save." in key and key.replace(".modules_to_save", "") in tensors}
    load_weights(state.adapter_parameters(model), {key: tensors[key] for key in tensors.keys() - repeated})


def _freeze(model: PreTrainedModel, modules: Sequence[str]) -> None:
    for name in modules:
        model.get_submodule(name).requires_grad_(False)
