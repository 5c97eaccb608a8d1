"""The one place for old names. A program written against a release imports them as it did; no recipe uses them.

A module that has moved whole is listed in `MOVED`. Names that one of today's modules has lost live in the file here
that is named after it: `engine.checkpoint.run` falls back on `checkpoint_run.py`. Where today has no such module at
all, that file stands in for it. Nothing here is imported until an old name is asked for.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

MOVED = {
    "engine.attention": "engine.packing.attention",
    "engine.checkpoint.inspect": "engine.cli.inspect",
    "engine.dropout": "engine.packing.dropout",
    "engine.ds_config": "engine.config.ds_config",
    "engine.export": "engine.models.export",
    "engine.flags": "engine.config.flags",
    "engine.freeze": "engine.models.freeze",
    "engine.lora": "engine.models.lora",
    "engine.plot": "engine.cli.plot",
    "engine.stopping": "engine.distributed.stopping",
    "engine.text": "engine.models.text",
    "engine.tracking": "engine.log.tracking",
}


def _old_names_of(module: str) -> str | None:
    """The module in this package that holds what `module` has lost, if it has lost anything."""
    stem = module.removeprefix("engine.").replace(".", "_")
    return f"{__name__}.{stem}" if Path(__file__).with_name(f"{stem}.py").is_file() else None


class _Alias(Loader):
    """Importing the old name gives the very module that has the new one."""

    def __init__(self, target: str) -> None:
        self.target = target

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self.target)


class _WithOldNames(Loader):
    """Loads a module as usual, and has it look among the old names for what it lacks."""

    def __init__(self, usual: Loader, old_names: str) -> None:
        self.usual = usual
        self.old_names = old_names

    def exec_module(self, module: ModuleType) -> None:
        self.usual.exec_module(module)

        def old_name(name: str) -> Any:
            is_submodule = PathFinder.find_spec(name, vars(module).get("__path__", [])) is not None
            if not name.startswith("_") and not is_submodule:
                old_names = importlib.import_module(self.old_names)
                if name in old_names.__all__:
                    return getattr(old_names, name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = old_name


class Finder(MetaPathFinder):
    """Answers for modules within `engine`, and for nothing else."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """How to import `name`, or None where the usual way will do."""
        if name in MOVED:
            return ModuleSpec(name, _Alias(MOVED[name]))
        old_names = _old_names_of(name) if name.startswith("engine.") else None
        if old_names is None:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return ModuleSpec(name, _Alias(old_names))
        spec.loader = _WithOldNames(spec.loader, old_names)
        return spec
