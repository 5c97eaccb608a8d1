"""Shared flags, the command line, DeepSpeed's config and the memory plan."""

from engine.config.defaults import choose_precision, resolve
from engine.config.identity import identify
from engine.config.model import Lora, Model
from engine.config.options import DTYPES, Data, Device, Options, OptionsT, Output, Sharding, Training, run_path
from engine.settings import (
    BELOW_ONE,
    JUDGES,
    NOT_NEGATIVE,
    POSITIVE,
    SEED,
    SHARE,
    Reading,
    Rule,
    Settings,
    dashed,
    flag,
)

__all__ = [
    "BELOW_ONE",
    "DTYPES",
    "Data",
    "Device",
    "JUDGES",
    "Lora",
    "Model",
    "NOT_NEGATIVE",
    "Options",
    "OptionsT",
    "Output",
    "POSITIVE",
    "Reading",
    "Rule",
    "SEED",
    "SHARE",
    "Settings",
    "Sharding",
    "Training",
    "choose_precision",
    "dashed",
    "flag",
    "identify",
    "resolve",
    "run_path",
]
