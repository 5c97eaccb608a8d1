"""The one guard for a command's `--out`: nothing in a model, a run or a data set is replaced."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from engine import files
from engine.errors import UserError

# A folder is known by holding a match for each of the patterns. So the guard also covers what a command reads
# without being given its name: an adapter's base model, a checkpoint's run, the corpus beside some qrels.
_FOLDERS = (
    ("a model", ("config.json", "*.safetensors")),
    ("a model", ("config.json", "pytorch_model*.bin")),
    ("an adapter", ("adapter_config.json",)),
    ("a checkpoint", ("manifest.json", "optimizer*.safetensors")),
    ("a run", ("config.json", "metrics.jsonl")),
    ("a search", ("search.json", "trials.json")),
    ("a data set", ("corpus*", "qrels/*")),
)
_SUBFOLDERS = ("qrels", "onnx", "[0-9]*_*", "additional_chat_templates")  # those that such a folder has of its own


def _owner(file: Path) -> str | None:
    """The model, run or data set that a file belongs to, in words."""
    folders = [file.parent]
    if any(map(file.parent.match, _SUBFOLDERS)):
        folders.append(file.parent.parent)
    for folder in folders:
        for kind, patterns in _FOLDERS:
            if all(any(folder.glob(pattern)) for pattern in patterns):
                return f"{folder}, which is {kind}"
    return None


def refuse_overwriting(out: str | Path, inputs: Iterable[str | Path] = ()) -> None:
    """Refuse an output that would replace a file of a model, a run or a data set, or one that is in `inputs`.

    `inputs` are files and folders; other names are passed over. A new file may go anywhere.
    """
    path = Path(out)
    if not path.is_file():
        return
    read = [Path(name).resolve() for name in inputs if os.path.exists(name)]
    if any(map(path.samefile, read)):
        raise UserError(f"{out} is one of the input files: write to another")
    if files.is_stream(path):  # it is added to
        return
    for place in (path.parent.resolve() / path.name, path.resolve()):  # the files in the hub's cache are symlinks
        owner = _owner(place) or next((f"{name}, which is read" for name in read if place.is_relative_to(name)), None)
        if owner:
            raise UserError(f"{out} would replace a file in {owner}: name a new file, or remove that one first")


def claim(out: str | Path | None, inputs: Iterable[str | Path | None] = ()) -> None:
    """Check an output file at the start of a command. If it is standard output, the log moves to standard error."""
    if not out:
        return
    refuse_overwriting(out, filter(None, inputs))
    if not files.is_stream(Path(out)):
        files.check_replaceable(out)
    elif files.descriptor_of(Path(out)) == 1:
        sys.stdout = sys.stderr
