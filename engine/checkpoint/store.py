"""One checkpoint on disk: staged, sealed with a manifest, committed by a rename, verified before use."""

import errno
import fnmatch
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engine import files
from engine.errors import UserError

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

FORMAT = 1
MANIFEST, ADAPTER = "manifest.json", "adapter_model.safetensors"
STAGED, REPLACED = ".staged-", ".replaced-"  # prefixes of folders that are on their way in and out


class Damaged(UserError):
    """A checkpoint is not what was written."""


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `target` when the block ends, and vanishes if it fails."""
    stage, old = (target.with_name(prefix + target.name) for prefix in (STAGED, REPLACED))
    shutil.rmtree(stage, ignore_errors=True)
    try:
        stage.mkdir(parents=True)
        yield stage
        for path in (*stage.rglob("*"), stage):
            files.sync(path)
        if target.exists():  # a kill between the two renames is undone by `recover`
            shutil.rmtree(old, ignore_errors=True)
            target.rename(old)
        stage.rename(target)
        files.sync(target.parent)
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror} while writing {target}") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def recover(folder: Path) -> None:
    """Clear up after a process that was killed inside `staged`."""
    for old in folder.glob(REPLACED + "*"):
        if not (target := folder / old.name.removeprefix(REPLACED)).exists():
            old.rename(target)
    for leftover in (*folder.glob(REPLACED + "*"), *folder.glob(STAGED + "*")):
        shutil.rmtree(leftover)


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    if broken := [name for name, tensor in tensors.items() if not _is_sound(tensor)]:
        raise UserError(f"{broken[0]} is empty or not finite, so this state is not saved: lower --lr")
    try:
        save_file(dict(tensors), path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(errno.ENOSPC if "No space" in str(error) else errno.EIO, str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone


def _is_sound(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and (not tensor.is_floating_point() or all(x.isfinite() for x in tensor.aminmax()))


def seal(stage: Path, manifest: Mapping[str, Any]) -> None:
    listed = {p.name: {"bytes": p.stat().st_size, "sha256": files.file_digest(p)} for p in sorted(stage.iterdir())}
    content = json.loads(files.to_json({"format": FORMAT, **manifest, "files": listed}))
    (stage / MANIFEST).write_text(files.to_json(content | {"sha256": files.digest(content)}))


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version, checksum = manifest["format"], manifest.pop("sha256")
    except (OSError, ValueError, KeyError, TypeError):
        raise Damaged(f"{path} has no readable {MANIFEST}") from None
    if checksum != files.digest(manifest):
        raise Damaged(f"{path / MANIFEST} fails its checksum")
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, and this release reads up to {FORMAT}: upgrade zeroloop")
    return manifest


def verify(path: Path, pattern: str = "*") -> dict[str, Any]:
    """The manifest of a checkpoint whose files, or those that match, are whole."""
    manifest = read_manifest(path)
    for name in fnmatch.filter(manifest["files"], pattern):
        if not (path / name).is_file():
            raise Damaged(f"{path / name} is missing")
        if files.file_digest(path / name) != manifest["files"][name]["sha256"]:
            raise Damaged(f"{path / name} fails its checksum")
    return manifest


def open_tensors(path: Path, pattern: str) -> dict[str, Any]:
    """The open file that holds each tensor, among the safetensors files that match."""
    try:
        handles = [safe_open(file, "pt") for file in sorted(path.glob(pattern))]
    except SafetensorError as error:
        raise Damaged(f"{path / pattern} can't be read: {error}") from None
    return {name: handle for handle in handles for name in handle.keys()}  # noqa: SIM118
