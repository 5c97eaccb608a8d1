"""Adapters: LoRA's targets, its fused layer, and strict loading of anyone's PEFT adapter."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine import models, state, zero
from engine.checkpoint import store
from engine.config import Options
from engine.config.model import read_peft_config
from engine.distributed import World, seed_everything
from engine.errors import UserError
from engine.patterns import matches, select

import peft
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

Adapter = tuple[Any, dict[str, Tensor]]  # a PEFT config, and the tensors of its file


class _Fused(torch.autograd.Function):
    """x Wᵀ + b + s (x Aᵀ) Bᵀ for a frozen W and b. The low-rank term is added inside a matrix product, both ways."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float) -> Tensor:
        low = (x @ a.T).mul_(scale)
        ctx.save_for_backward(x, weight, a, b, low)
        ctx.scale = scale
        return nn.functional.linear(x, weight, bias).addmm_(low, b.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, low = ctx.saved_tensors
        grad_low = (grad @ b).mul_(ctx.scale)
        grad_x = (grad @ weight).addmm_(grad_low, a) if ctx.needs_input_grad[0] else None
        return grad_x, None, None, grad_low.T @ x, grad.T @ low, None


class FusedLinear(peft.tuners.lora.Linear):
    """PEFT's layer, with its weights and its results, in fewer passes over the activations."""

    fused = True

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        base, name = self.base_layer, self.active_adapters[0]
        plain = type(base) is nn.Linear and not (args or kwargs or self.lora_variant or self.merged)
        if plain and not self.disable_adapters and len(self.lora_A) == 1:
            a, b = self.lora_A[name], self.lora_B[name]
            drops = self.training and getattr(self.lora_dropout[name], "p", 0)
            if not (drops or b.bias is not None or any(p.requires_grad for p in base.parameters())):
                rows = x.reshape(-1, x.shape[-1])
                out = _Fused.apply(rows, base.weight, base.bias, a.weight, b.weight, self.scaling[name])
                return out.view(*x.shape[:-1], -1)
        return super().forward(x, *args, **kwargs)


def find_targets(model: Any, patterns: Sequence[str] = (), outside: Sequence[str] = ()) -> list[str]:
    """All linear layers, or those that match, but never the output head nor any within the modules in `outside`."""
    excluded = tuple(f"{name}." for name in (*models.heads(model), *outside))
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)]
    names = [name for name in linear if not f"{name}.".startswith(excluded)]
    return select(names, patterns, "--lora-targets") if patterns else names


def whole_modules(model: Any, cfg: Options, parts: Sequence[str] = ()) -> list[str]:
    """The modules that train fully beside an adapter: a classifier's head, what is new or hot, and `parts`."""
    head = [] if model.can_generate() else models.heads(model)
    names: list[str] = []
    for name, module in model.named_modules():
        own = [f"{name}.{key}" for key, _ in module.named_parameters(recurse=False)]
        hot = any(matches(key, [*cfg.hot_modules, *parts, *model.new_modules]) for key in own)
        if name and (name in head or hot) and not name.startswith(tuple(f"{outer}." for outer in names)):
            names.append(name)
    return names


def read_adapter(folder: Path) -> Adapter:
    if not (folder / store.ADAPTER).is_file() or not (folder / "adapter_config.json").is_file():
        raise UserError(f"{folder} is no adapter: it needs adapter_config.json and {store.ADAPTER}")
    if (folder / store.MANIFEST).exists():
        store.verify(folder)
    store.open_tensors(folder, store.ADAPTER)  # a clear error for a file that is cut short
    return read_peft_config(folder), load_file(folder / store.ADAPTER)


def starting_adapter_of(init_from: str | None, newest: Path | None, world: World) -> Adapter | None:
    """Collective. The adapter that a run builds its model from, or None where it makes a new one.

    That is the one in `init_from`. On a resume it is the run's own `newest` checkpoint, as `init_from` may be gone.
    """
    if not init_from:
        return None
    folder = newest or Path(init_from)
    return world.on_main(lambda: read_adapter(folder))


def base_and_adapter(model: str | Path, base: str | None = None) -> tuple[str, Adapter | None]:
    """For an adapter's folder, its base model (now at `base`, if that is given) and itself. Else the model itself."""
    if (Path(model) / "adapter_config.json").exists():
        adapter = read_adapter(Path(model))
        base = base or adapter[0].base_model_name_or_path
        if not base or (Path(base).is_absolute() and not Path(base).is_dir()):
            raise UserError(f"the base model of {model} is not at {base}: say where it is with --base")
        return base, adapter
    if base:
        raise UserError(f"--base is for an adapter, and {model} is none")
    if (Path(model) / "best").is_dir():
        raise UserError(f"{model} is a run folder: name one of its checkpoints, such as {Path(model) / 'best'}")
    if (Path(model) / store.MANIFEST).exists():
        store.verify(Path(model))
    return str(model), None


def base_change(checkpoint: str | Path, source: models.Source) -> str | None:
    """A message if an adapter of ours was trained on another base model than this."""
    if (Path(checkpoint) / store.MANIFEST).exists() and (Path(checkpoint) / store.ADAPTER).exists():
        trained_on = store.read_manifest(Path(checkpoint)).get("fingerprints", {}).get("base model")
        if trained_on not in (None, source.fingerprint):
            return f"{source.name} differs from the base model that {checkpoint} was trained on"
    return None


def load_weights(live: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Copy an adapter file's tensors into the model's, before `deepspeed.initialize`. Any mismatch is an error."""
    state.check_fit(
        "the adapter", {k: t.shape for k, t in tensors.items()}, {k: zero.shape(p) for k, p in live.items()}
    )
    for key, parameter in live.items():
        with zero.whole([parameter], write=True), torch.no_grad():
            parameter.copy_(tensors[key])


def wrap(model: Any, config: Any, cfg: Options) -> Any:
    """`get_peft_model`, with the same new weights on any layout."""
    config.inference_mode, config.base_model_name_or_path = False, model.name_or_path
    seed_everything(cfg.seed)
    try:
        with models.partitioned(cfg):
            return peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    except ValueError as error:
        raise UserError(f"the adapter does not fit the model: {error}") from None


def attach(
    model: Any, cfg: Any, adapter: Adapter | None = None, whole: Sequence[str] = (), frozen: Sequence[str] = ()
) -> Any:
    """The model with a new adapter or the given one; with `--full`, the model itself.

    The modules in `whole` train fully, and those in `frozen` not at all.
    """
    if cfg.full:
        if adapter:
            raise UserError("--init-from takes an adapter, and --full trains none: export it and name it in --model")
        for name in frozen:
            model.get_submodule(name).requires_grad_(False)
        return model
    targets = None
    if adapter:
        config = adapter[0]
        if config.is_prompt_learning:
            raise UserError("this recipe takes no prompt adapter")
        for name in (name for name in whole if not matches(name, config.modules_to_save or ())):
            raise UserError(f"the adapter of --init-from does not hold {name}, so that can't train fully")
    else:
        saved = whole_modules(model, cfg, whole)
        targets = find_targets(model, cfg.lora_targets, [*saved, *frozen])
        if not (anywhere := targets or find_targets(model, outside=saved)[-1:]):  # PEFT insists on one target
            raise UserError("no linear layer is left for LoRA: use --full")
        config = peft.LoraConfig(
            task_type=None if model.base_model is model else "CAUSAL_LM" if model.can_generate() else "SEQ_CLS",
            r=cfg.lora_rank,
            lora_alpha=cfg.lora_alpha or 2 * cfg.lora_rank,
            lora_dropout=cfg.dropout or 0.0,
            bias=cfg.lora_bias,
            use_dora=cfg.lora_dora,
            target_modules=anywhere,
            modules_to_save=saved or None,
        )
    if cfg.fast and config.peft_type == "LORA":
        config._register_custom_module({nn.Linear: FusedLinear})
    wrapped = wrap(model, config, cfg)
    if adapter:
        live = state.adapter_parameters(wrapped)
        # PEFT also stores an embedding matrix that was adapted or resized.
        live |= {name: p for name, p in wrapped.named_parameters(remove_duplicate=False) if name in adapter[1]}
        load_weights(live, adapter[1])
    for name, parameter in model.named_parameters():
        if ("lora_" in name and targets == []) or name.startswith(tuple(f"{part}." for part in frozen)):
            parameter.requires_grad_(False)
    return wrapped
