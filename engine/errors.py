"""The two ways in which a job ends early on purpose."""

import importlib
from typing import Any

BAD_INPUT, STOPPED = 2, 75  # exit codes


class UserError(Exception):
    """A problem with the input or the settings. Shown once, with no traceback."""


class Stopped(Exception):
    """All ranks agreed to stop here. The same command resumes the run."""


def require(module: str, extra: str) -> Any:
    """Import a module that comes with an extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"this needs {module}: in a zeroloop checkout, run pip install '.[{extra}]'") from error
