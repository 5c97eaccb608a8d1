"""Base models: fetched once per host, fingerprinted, loaded (already partitioned under ZeRO-3) and made ready."""

import copy
import math
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from engine import files, zero
from engine.checkpoint import store
from engine.config import DTYPES, Model, Options
from engine.config.ds_config import deepspeed_config
from engine.distributed import World, seed_everything
from engine.errors import UserError
from engine.models import freeze
from engine.models.text import Tokenizer
from engine.packing import dropout, first_position
from engine.patterns import matches

import torch
import transformers
from huggingface_hub import snapshot_download
from torch import nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

_TOKENIZER = ("*token*.json", "vocab.*", "merges.txt", "*.model", "*processor_config.json", "chat_template.*")
_WEIGHTS, _PICKLES = "model*.safetensors", "pytorch_model*.bin"


@dataclass(frozen=True)
class Source:
    """A model's files on this host."""

    name: str
    folder: Path
    config: Any
    tokenizer: Tokenizer
    parameters: int
    fingerprint: str

    @property
    def width(self) -> int:
        return self.config.get_text_config().hidden_size

    @property
    def layers(self) -> int:
        return self.config.get_text_config().num_hidden_layers

    @property
    def is_decoder(self) -> bool:
        return self.config.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES

    def max_length(self, asked: int | None, default: int) -> int:
        """`--max-length`, or the default, within what the model's positions allow."""
        text = self.config.get_text_config()
        limit = (getattr(text, "max_position_embeddings", None) or 1 << 30) - first_position(text)
        if asked and asked > limit:
            raise UserError(f"--max-length {asked} is more than the {limit} positions of {self.name}")
        return asked or min(default, limit)

    def copy_tokenizer(self, target: Path) -> None:
        for path in _matching(self.folder, *_TOKENIZER, "*.py"):
            shutil.copyfile(path, target / path.name)


def _matching(folder: Path, *patterns: str) -> list[Path]:
    return sorted(path for path in folder.iterdir() if any(fnmatch(path.name, pattern) for pattern in patterns))


def _download(cfg: Model) -> Path:
    if not cfg.model:
        raise UserError("there is no model: give --model")
    if Path(cfg.model).is_dir():
        return Path(cfg.model).absolute()
    wanted = ["config.json", "generation_config.json", "zeroloop.json", "*.index.json", _WEIGHTS, *_TOKENIZER]
    wanted += ["*.py"] * cfg.trust_remote_code
    try:
        folder = Path(snapshot_download(cfg.model, allow_patterns=wanted, ignore_patterns="*/*"))
        if cfg.allow_pickle and not _matching(folder, _WEIGHTS):
            snapshot_download(cfg.model, allow_patterns=_PICKLES)
    except Exception as error:
        cause = type(error).__name__
        raise UserError(
            f"--model {cfg.model} is no folder, and the hub did not give it ({cause}): check the name"
        ) from None
    return folder


def _inspect(cfg: Model) -> Source:
    folder = _download(cfg)
    if (folder / "adapter_config.json").exists():
        raise UserError(f"--model {cfg.model} is an adapter: name its base model, and give the adapter to --init-from")
    weights = _matching(folder, _WEIGHTS) or (_matching(folder, _PICKLES) if cfg.allow_pickle else [])
    if not weights:
        raise UserError(f"--model {cfg.model} has no safetensors weights; --allow-pickle loads pickled ones")
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=cfg.trust_remote_code)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=cfg.trust_remote_code)
    except (OSError, ValueError) as error:
        cause = "its own code, which --trust-remote-code runs" if "custom code" in str(error) else str(error)
        raise UserError(f"--model {cfg.model} can't be loaded without {cause.splitlines()[0]}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers makes up an empty one
        raise UserError(f"--model {cfg.model} has no tokenizer files: save the tokenizer beside the model")
    tensors = store.open_tensors(folder, _WEIGHTS)
    count = sum(math.prod(handle.get_slice(name).get_shape()) for name, handle in tensors.items())
    parts = [files.cached_digest(path) for path in (*weights, *_matching(folder, "config.json", *_TOKENIZER))]
    name = str(folder) if Path(cfg.model).is_dir() else cfg.model
    count = count or sum(path.stat().st_size for path in weights) // 2
    return Source(name, folder, config, Tokenizer(tokenizer), count, files.digest(parts)[:16])


def fetch(cfg: Model, world: World) -> Source:
    return world.host_first(lambda: _inspect(cfg))


@contextmanager
def partitioned(cfg: Options) -> Iterator[None]:
    """At stage 3, transformers loads models already partitioned within this block, and PEFT gathers what it reads."""
    held = HfDeepSpeedConfig(deepspeed_config(cfg)) if cfg.zero == 3 else None  # transformers keeps a weak reference
    try:
        yield
    finally:
        if held is not None:
            unset_hf_deepspeed_config()


def load(source: Source, cfg: Options, auto_class: Any, labels: Sequence[str] = ()) -> Any:
    """The model; with `labels`, a classifier for those. `model.new_modules` names the modules that start untrained."""
    config = copy.deepcopy(source.config)
    for part in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
        for key, value in vars(part).items():
            if key.endswith("layerdrop"):  # ranks that skip different layers would hang
                setattr(part, key, 0.0)
            elif cfg.dropout is not None and re.search("dropout|pdrop|drop_path", key) and type(value) in (int, float):
                setattr(part, key, cfg.dropout)
    options = {"dtype": DTYPES[cfg.precision], "trust_remote_code": cfg.trust_remote_code, "output_loading_info": True}
    if not cfg.trust_remote_code and type(config) not in auto_class._model_mapping:
        raise UserError(f"--model {source.name} ({config.model_type}) can't be loaded as {auto_class.__name__}")
    try:
        with partitioned(cfg):
            model, report = auto_class.from_pretrained(source.folder, config=config, **options)
    except RuntimeError as error:
        if "mismatch" not in str(error):
            raise
        raise UserError(f"--model {source.name}: its weights do not have the sizes that its config gives") from None
    model.name_or_path = source.name
    new = sorted(report["missing_keys"])
    if lacking := [name for name in new if not matches(name, [*heads(model), "pooler"]) or "lm_head" in name]:
        raise UserError(f"--model {source.name} has no weights for {lacking[0]}, which {type(model).__name__} needs")
    if labels:
        name, last = last_layer(model)
        if last.out_features != len(labels):
            model.set_submodule(
                name,
                nn.Linear(last.in_features, len(labels), "bias" in dict(last.named_parameters()), dtype=model.dtype),
            )
            new += [f"{name}.weight", f"{name}.bias"]
        model.config.id2label, model.config.label2id = dict(enumerate(labels)), {c: i for i, c in enumerate(labels)}
        model.num_labels = len(labels)
    _initialise(model, new, cfg.seed)
    model.new_modules = sorted({name.rpartition(".")[0] for name in new})
    return model


def _initialise(model: Any, names: list[str], seed: int) -> None:
    """Draw new weights from the seed alone: transformers' draws depend on whether the model is partitioned."""
    generator, spread = torch.Generator().manual_seed(seed), getattr(model.config, "initializer_range", 0.02)
    for name, parameter in model.named_parameters():
        if name in names:
            with zero.whole([parameter], write=True), torch.no_grad():
                drawn = torch.randn(parameter.shape, generator=generator) * spread
                parameter.copy_(drawn) if parameter.ndim > 1 else parameter.fill_(not name.endswith("bias"))


def heads(model: Any) -> list[str]:
    """The modules that turn the backbone's hidden states into outputs."""
    if model.base_model is model:  # a bare backbone, or T5
        return ["lm_head"] * hasattr(model, "lm_head")
    return [
        name for name, child in model.named_children() if child is not model.base_model and list(child.parameters())
    ]


def last_layer(model: Any) -> tuple[str, Any]:
    """The linear layer that gives a classifier's logits, and its name."""
    head = next(name for name in ("score", "classifier", "classification_head") if hasattr(model, name))
    return [
        entry for entry in active(getattr(model, head)).named_modules(prefix=head) if isinstance(entry[1], nn.Linear)
    ][-1]


def ready(module: nn.Module, cfg: Options) -> Any:
    """The last step before `deepspeed.initialize`: hot modules, dtypes, dropout, checkpointing, ZeRO-3's units."""
    freeze.keep_hot(module, cfg.hot_modules)
    for parameter in module.parameters():
        if parameter.requires_grad:  # one policy at every stage: the model's dtype, over fp32 masters
            parameter.data = parameter.data.to(DTYPES[cfg.precision])
    for child in module.modules():
        if type(child) is nn.Dropout:
            child.p = child.p if cfg.dropout is None else cfg.dropout
            if cfg.fast:
                child.__class__ = dropout.Dropout
    if cfg.grad_checkpoint:
        model = next(child for child in module.modules() if isinstance(child, transformers.PreTrainedModel))
        if not model.supports_gradient_checkpointing:
            raise UserError(f"{type(model).__name__} has no gradient checkpointing: use --no-grad-checkpoint")
        # The reentrant kind gives no gradient to a layer whose input needs none.
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if cfg.zero == 3:
        zero.fetch_by_layer(module)
        zero.gather_without_copies()
    seed_everything(cfg.seed)
    return module


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give a module another attribute, a `forward` or a submodule say, for the length of the block."""
    vars(owner)[name] = value  # found before the class's methods and the registered submodules
    try:
        yield
    finally:
        del vars(owner)[name]


def base(model: Any) -> Any:
    """The transformers model, with any adapter's layers in place."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def active(module: Any) -> Any:
    """The copy that trains, where PEFT has wrapped a module to save it."""
    return module.modules_to_save[module.active_adapters[0]] if hasattr(module, "original_module") else module
