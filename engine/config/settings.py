"""What a flag is: a dataclass field with its help, its rule, and whether a resumed run may change it."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from engine.errors import UserError

import torch

Rule = tuple[Callable[[Any], bool], str]
POSITIVE: Rule = (lambda x: 0 < x < float("inf"), "above 0")
NOT_NEGATIVE: Rule = (lambda x: 0 <= x < float("inf"), "0 or more")
SHARE: Rule = (lambda x: 0 <= x <= 1, "between 0 and 1")
BELOW_ONE: Rule = (lambda x: 0 <= x < 1, "at least 0 and below 1")
SEED: Rule = (lambda x: 0 <= x < 1 << 63, "0 or more, and below 2^63")
JUDGES = "judges"  # free, but evaluations before and after a change can't be compared
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def flag(default: Any, help: str, rule: Rule | None = None, *, free: bool | str = False, path: bool = False) -> Any:
    """A setting with its help text. A `free` one may change when a run is resumed.

    So may a `path`: it is saved as an absolute one, and a fingerprint watches over what it holds.
    """
    return field(default=default, metadata={"help": help, "rule": rule, "free": free or path, "path": path})


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks each value against its flag's rule. A direct subclass is one group in `--help`."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, rule = getattr(self, spec.name), spec.metadata.get("rule")
            if rule and value is not None and not rule[0](value):
                raise UserError(f"{dashed(spec.name)} must be {rule[1]}, not {value}")

    def resolved(self) -> dict[str, Any]:
        """What flags that were left out stand for, so that a run is saved with its values and not with None."""
        return {}
