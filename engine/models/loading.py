"""From a model's files to the model, with an account of every weight that goes unused or starts at random."""

import copy
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from engine import log, zero
from engine.config import DTYPES, Device, Model, Options
from engine.config.ds_config import deepspeed_config
from engine.errors import UserError
from engine.models import parts, quantize, vocabulary
from engine.models.source import Source
from engine.patterns import matches

import numpy as np
import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config
from transformers.models.auto.auto_factory import _BaseAutoModelClass

AutoClass = type[_BaseAutoModelClass]
_FOR_TEXT = ("AutoModelForCausalLM", "AutoModelForSequenceClassification")


@dataclass(frozen=True, kw_only=True)
class Inference(Device, Model):
    """How a model is loaded when it is not going to train."""

    # Each rank holds the whole model, as it was saved.
    zero: ClassVar[None] = None
    dropout: ClassVar[None] = None
    hot_modules: ClassVar[tuple[str, ...]] = ()
    seed: ClassVar[int] = 0


LoadConfig = Options | Inference


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """New weights made within the block follow from `seed` alone. Outside it, torch draws as if it had never run."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        state = int(np.random.SeedSequence([seed]).generate_state(1)[0])
        torch.default_generator.manual_seed(state)
        if devices:
            torch.cuda.manual_seed(state)
        yield


@contextmanager
def partitioned(cfg: LoadConfig) -> Iterator[None]:
    """At stage 3, transformers loads models already partitioned within this block, and PEFT gathers what it reads."""
    held = HfDeepSpeedConfig(deepspeed_config(cfg)) if cfg.zero == 3 else None  # transformers keeps a weak reference
    try:
        yield
    finally:
        if held is not None:
            unset_hf_deepspeed_config()


def pretrained(auto_class: AutoClass, folder: Path, **options: Any) -> Any:
    """`from_pretrained`. On CUDA it would fetch kernels from the hub and run them, unless told not to."""
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    return auto_class.from_pretrained(folder, **options)


def load(
    source: Source,
    cfg: LoadConfig,
    auto_class: AutoClass,
    labels: Sequence[str] = (),
    read_elsewhere: Sequence[str] = (),
) -> PreTrainedModel:
    """The model, already partitioned at stage 3; with `labels`, a classifier for those.

    `model.new_modules` names the modules that start untrained. Loaded as a causal LM or a classifier, a model is for
    text alone, and any towers are frozen. The modules in `read_elsewhere` are the caller's concern: they count
    neither as unused nor as untrained.
    """
    _refuse_what_cannot_load(source, cfg, auto_class)
    with seeded(cfg.seed):
        model, missing, unexpected = _read(source, cfg, auto_class)
        new = [name for name in missing if not parts.is_within(name, read_elsewhere)]
        unused = [name for name in unexpected if not parts.is_within(name, read_elsewhere)]
        _refuse_missing_or_unused(model, source, new, unused, cfg.trust_remote_code)
        if labels:
            replaced = [name for name in _fit_head(model, labels) if not parts.is_within(name, read_elsewhere)]
            unused += [name for name in replaced if name not in new]
            new += replaced
        vocabulary.fit(model, source)
    _initialise(model, new, cfg.seed)
    model.name_or_path = source.name
    model.added_tokens = source.added_tokens  # an adapter trains their rows
    # Checkpoints hold these. Which named templates go with them is for the run's chat format to say.
    model.tokenizer_files = {name: content for name, content in source.tokenizer_files.items() if "/" not in name}
    model.new_modules = sorted({name.rpartition(".")[0] for name in new})

    if auto_class.__name__ in _FOR_TEXT:
        for name in parts.towers(model):
            model.get_submodule(name).requires_grad_(False)
    if hasattr(source.config, "vision_config") and not hasattr(model.config, "vision_config"):
        log.say_once(f"{source.name} is loaded for text alone: a model that is saved from it has no vision tower")
    if unused:
        log.say_once(f"{type(model).__name__} does not use these weights of {source.name}: {_listing(unused)}")
    if new:
        log.say_once(f"these weights are not from {source.name}, and are random until trained: {_listing(new)}")
    _check_vocabulary(model, source)
    return model


def _refuse_what_cannot_load(source: Source, cfg: LoadConfig, auto_class: AutoClass) -> None:
    has_own_class = cfg.trust_remote_code and auto_class.__name__ in getattr(source.config, "auto_map", {})
    if not has_own_class and type(source.config) not in auto_class._model_mapping:
        raise UserError(f"--model {source.name} ({source.config.model_type}) can't be loaded as {auto_class.__name__}")
    comes_quantized = bool(getattr(source.config, "quantization_config", None))
    if cfg.quantize and comes_quantized:
        raise UserError(f"--model {source.name} is quantised already: leave out --quantize")
    if cfg.zero == 3 and (cfg.quantize or comes_quantized):
        raise UserError("ZeRO-3 can't partition quantised weights, which are packed with their scales: use --zero 2")


def _config_for_training(stored: PreTrainedConfig, dropout: float | None) -> PreTrainedConfig:
    config = copy.deepcopy(stored)
    inner = [getattr(config, name, None) for name in config.sub_configs]
    for part in (config, *filter(None, inner)):
        for key, value in vars(part).items():
            is_dropout = re.search("dropout|pdrop|drop_path", key) and type(value) in (int, float)
            if key.endswith("layerdrop"):  # ranks that skip different layers would hang
                setattr(part, key, 0.0)
            elif is_dropout and dropout is not None:
                setattr(part, key, dropout)
            elif key == "output_router_logits" and value:
                log.warn_once("the router's balancing loss is left out: it would depend on how a batch is split")
                setattr(part, key, False)
    return config


def _read(source: Source, cfg: LoadConfig, auto_class: AutoClass) -> tuple[PreTrainedModel, list[str], list[str]]:
    """The model, the names of the weights that its files lack, and of those in its files that it has no place for."""
    config = _config_for_training(source.config, cfg.dropout)
    options: dict[str, Any] = {"dtype": DTYPES[cfg.precision], "trust_remote_code": cfg.trust_remote_code}

    def from_pretrained(**more: Any) -> tuple[PreTrainedModel, dict[str, Any]]:
        return pretrained(auto_class, source.folder, config=config, output_loading_info=True, **options, **more)

    try:
        if cfg.quantize:
            with torch.device("meta"):
                skeleton = auto_class.from_config(copy.deepcopy(config), **options)
            bits = quantize.config_for(cfg.quantize, skeleton, options["dtype"], cfg.hot_modules)
            model, report = from_pretrained(quantization_config=bits)
        elif cfg.zero == 3:
            # A partitioned load reports no unused weight, and finds a wrong size on one rank only.
            _, report = from_pretrained(device_map="meta", use_kernels=False)
            with partitioned(cfg):
                model, _ = from_pretrained()
        else:
            model, report = from_pretrained()
    except ImportError as error:
        raise UserError(f"--model {source.name} needs a library: {' '.join(str(error).split())}") from None
    except RuntimeError as error:
        if "mismatch" not in str(error):
            raise
        raise UserError(f"--model {source.name}: its weights do not have the sizes that its config gives") from None
    quantize.configure_loaded(model)
    return model, sorted(report["missing_keys"]), sorted(report["unexpected_keys"])


def _refuse_missing_or_unused(
    model: PreTrainedModel, source: Source, new: list[str], unused: list[str], trusted: bool
) -> None:
    """Only a classifier's head may be new, and a model that has code of its own must not lose weights without it."""
    may_be_new = [*parts.heads(model), "pooler"]
    lacking = [name for name in new if not matches(name, may_be_new) or "lm_head" in name]
    if lacking:
        raise UserError(f"--model {source.name} has no weights for {lacking[0]}, which {type(model).__name__} needs")
    if unused and getattr(source.config, "auto_map", None) and not trusted:
        foreign = [name for name in source.config.architectures or () if not hasattr(transformers, name)]
        if foreign:
            raise UserError(
                f"--model {source.name} is a {foreign[0]}, whose code --trust-remote-code runs. Without it, these "
                f"weights would go unused: {_listing(unused)}"
            )


def _listing(weights: Iterable[str]) -> str:
    """The modules that hold these weights, with one entry for all the layers."""
    modules = sorted({re.sub(r"\.(weight|bias)$", "", re.sub(r"\.\d+\.", ".*.", name)) for name in weights})
    more = f" and {len(modules) - 6} more" if len(modules) > 6 else ""
    return ", ".join(modules[:6]) + more


def _fit_head(model: PreTrainedModel, labels: Sequence[str]) -> list[str]:
    """Give a classifier one logit for each label. Returns the names of the weights that had to be replaced."""
    model.config.id2label = dict(enumerate(labels))
    model.config.label2id = {label: number for number, label in enumerate(labels)}
    model.num_labels = len(labels)
    name, old = parts.last_layer(model)
    if old.out_features == len(labels):
        return []
    layer = nn.Linear(old.in_features, len(labels), old.bias is not None, old.weight.device, model.dtype)
    model.set_submodule(name, layer)
    return [key for key, _ in layer.named_parameters(prefix=name)]


def _initialise(model: PreTrainedModel, names: list[str], seed: int) -> None:
    """Draw new weights from the seed alone: transformers' draws depend on whether the model is partitioned."""
    generator = torch.Generator().manual_seed(seed)
    spread = getattr(model.config, "initializer_range", 0.02)
    for name, parameter in model.named_parameters():
        if name not in names:
            continue
        with zero.whole([parameter], write=True), torch.no_grad():
            drawn = torch.randn(parameter.shape, generator=generator) * spread  # for vectors too, to keep the order
            if parameter.ndim > 1:
                parameter.copy_(drawn)
            elif name.endswith("bias"):
                parameter.zero_()
            else:  # a norm's gain
                parameter.fill_(1)


def _check_vocabulary(model: PreTrainedModel, source: Source) -> None:
    """Refuse a tokenizer that gives ids for which the embedding has no row."""
    embedding = model.get_input_embeddings()
    if not isinstance(embedding, nn.Embedding):
        return
    rows = embedding.num_embeddings
    stock = source.tokenizer.stock
    beyond = {token: number for token, number in stock.get_vocab().items() if number >= rows}
    if not beyond:
        return
    # Users' text never becomes a special token, so one that nothing else writes does no harm. Gemma 3 has one.
    written = {stock.eos_token_id, *stock("", "").input_ids}
    for token, number in sorted(beyond.items(), key=lambda entry: entry[1]):
        if number not in source.tokenizer.special or number in written or token in str(stock.chat_template):
            raise UserError(
                f"the tokenizer of {source.name} has {len(stock):,} tokens and its embedding {rows:,} rows, so {token} "
                "has none: use the model's own tokenizer, or call resize_token_embeddings and save the model again"
            )
    log.say_once(f"{source.name} has no embedding for {', '.join(sorted(beyond)[:6])}: no template may use that")
