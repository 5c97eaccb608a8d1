"""The ways in which a job ends early on purpose, and the doubts about data for which it does."""

import importlib
from types import ModuleType
from typing import Literal, NamedTuple

BAD_INPUT = 2  # an exit code
STOPPED = 75  # an exit code: saved, and the same command goes on


class UserError(Exception):
    """A problem with the input or the settings. Shown once, with no traceback."""


class BadStep(UserError):
    """A step can't be taken, and every rank has learned so before its update. The steps before it are saved."""


class Stopped(Exception):
    """All ranks agreed to stop here. The same command resumes the run."""


DoubtKind = Literal[
    "header-guess",
    "ids-as-texts",
    "left-out",
    "long-prompts",
    "loose-names",
    "no-template",
    "odd-labels",
    "raw-cells",
    "special-tokens",
    "swift-labels",
    "template",
    "unknown-characters",
    "unread-fields",
]


class Doubt(NamedTuple):
    """Data that can be read, but perhaps not as it was meant. It is refused, unless `--accept` names the kind."""

    kind: DoubtKind
    problem: str
    remedy: str

    @property
    def refusal(self) -> str:
        """The message for one who has not accepted it."""
        return f"{self.problem}: {self.remedy}, or give --accept {self.kind}"


def require(module: str, extra: str) -> ModuleType:
    """Import a module that comes with an extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        command = f"pip install '.[{extra}]' --constraint constraints.txt"
        raise UserError(f"this needs {module}: in a zeroloop checkout, run {command}") from error
