"""zeroloop.json: the task of a model and how its input is built, saved beside its weights."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

from engine import files
from engine.errors import UserError

NAME = "zeroloop.json"


def read_json(path: Path, kind: type = dict) -> Any:
    """A model's file of settings, which holds one `kind` of value. A missing file is an empty one."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else kind()
    except ValueError as error:
        raise UserError(f"{path} is no JSON: {error}") from None
    if not isinstance(content, kind):
        raise UserError(f"{path} holds a {type(content).__name__} in place of its settings")
    return content


def task_of(folder: Path) -> str | None:
    """The task that the file in `folder` names, if there is one."""
    return read_json(folder / NAME).get("task")


def read(folder: Path | None, task: str) -> dict[str, Any]:
    """The settings that were saved in `folder` for this task, or {} where there are none."""
    saved = read_json(folder / NAME) if folder else {}
    return saved if saved.pop("task", None) == task else {}


def write(folder: Path, task: str, settings: Mapping[str, Any]) -> None:
    """Save the settings beside the weights in `folder`."""
    (folder / NAME).write_text(files.to_json({"task": task, **settings}), encoding="utf-8")


@dataclass(frozen=True)
class SavedSpec:
    """Base of a task's settings. The names of a subclass's fields are the file's keys, and so stored format."""

    task: ClassVar[str]

    @property
    def fingerprint(self) -> str:
        """Stored runs hold this, so a field that is not set must leave it as it is."""
        return files.digest({name: value for name, value in vars(self).items() if value})[:16]

    def save(self, folder: Path) -> None:
        """Write it beside the weights in `folder`."""
        write(folder, self.task, asdict(self))

    @classmethod
    def saved_fields(cls, folder: Path | None) -> dict[str, Any]:
        """The fields that were saved in `folder`, or {} where there are none."""
        saved = read(folder, cls.task)
        unknown = sorted(saved.keys() - {field.name for field in fields(cls)})
        if unknown:
            raise UserError(
                f"{folder}/{NAME} sets {', '.join(unknown)}, which this release does not know: upgrade zeroloop"
            )
        return {name: tuple(value) if isinstance(value, list) else value for name, value in saved.items()}
