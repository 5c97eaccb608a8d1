"""One checkpoint on disk: written to a temporary folder with a manifest, renamed into place, verified before use."""

import fnmatch
import itertools
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engine import files, log
from engine.checkpoint import upgrade
from engine.errors import UserError

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

FORMAT = 2
MANIFEST = "manifest.json"
TRAINED_WITH = "trained_with.json"  # in an exported adapter: the part of the manifest that loading needs
ADAPTER = "adapter_model.safetensors"
BESIDE = "beside.safetensors"  # what trained outside the PEFT or transformers model
STATE = "state.safetensors"  # the tensors of a loop's own state
FIRST_BY_EXAMPLE = "first_by_example.json"  # the first evaluation's per-example values
OPTIMIZER_FILES = "optimizer*.safetensors"
_DIGESTS: dict[tuple[int, ...], str] = {}


class Damaged(UserError):
    """A checkpoint is incomplete or corrupt."""


def own_names(manifest: Mapping[str, Any]) -> set[str]:
    """The top-level names that belong to a checkpoint."""
    return {MANIFEST, *(name.partition("/")[0] for name in manifest["files"])}


def foreign(path: Path) -> list[Path]:
    """What someone else has put into a checkpoint, such as an export."""
    try:
        ours = own_names(read_manifest(path))
    except UserError:
        return []
    return [entry for entry in path.iterdir() if entry.name not in ours]


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield an empty folder that atomically replaces the checkpoint at `target`.

    Files that a user added to the old checkpoint belong to the old weights, so they are moved aside.
    """
    with files.replacing(target, folder=True, overwrite=True) as stage:
        yield stage
        if not target.is_symlink():  # else only the link is replaced
            _set_aside(target)


def _set_aside(checkpoint: Path) -> None:
    entries = [entry for entry in foreign(checkpoint) if not entry.name.startswith(files.STAGED)]
    if not entries:
        return
    step = read_manifest(checkpoint).get("step")
    stem = f"from-{checkpoint.name}" if step is None else f"from-{checkpoint.name}-at-step-{step}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    aside = next(path for path in map(checkpoint.with_name, names) if not path.exists())
    aside.mkdir()
    for entry in entries:
        entry.rename(aside / entry.name)
    log.say(f"{checkpoint} is written anew, so what you put there is now in {aside}")


def _is_finite_and_not_empty(tensor: Tensor) -> bool:
    if not tensor.numel():
        return False
    return not tensor.is_floating_point() or all(end.isfinite() for end in tensor.aminmax())


def write_tensors(path: Path, tensors: Mapping[str, Tensor], must_be_finite: bool = True) -> None:
    """One safetensors file. Weights that are empty or not finite are refused."""
    for name, tensor in tensors.items():
        if must_be_finite and not _is_finite_and_not_empty(tensor):
            raise UserError(f"{name} is empty or not finite, so this state is not saved: lower --lr")
    save_file(dict(tensors), path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone
    _DIGESTS.pop(_content_key(path), None)  # it may have the inode, the size and the coarse time of a file now pruned


def _content_key(path: Path) -> tuple[int, ...]:
    stat = path.stat()
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns


def _digest(path: Path) -> str:
    """`file_digest`, cached by inode, since `best/` and `last/` hard-link a checkpoint's tensors."""
    key = _content_key(path)
    is_small = path.suffix != ".safetensors"  # and perhaps edited by hand, so it is always read again
    if is_small or key not in _DIGESTS:
        _DIGESTS[key] = files.file_digest(path)
    return _DIGESTS[key]


def entry(path: Path) -> dict[str, Any]:
    """A file's entry in the manifest."""
    return {"bytes": path.stat().st_size, "sha256": _digest(path)}


def seal(stage: Path, manifest: Mapping[str, Any], entries: Mapping[str, Any] | None = None) -> None:
    """Write the manifest, with every file's checksum and its own. `entries` has those that other ranks have made."""
    listed = dict(entries or {})
    for path in stage.rglob("*"):
        name = path.relative_to(stage).as_posix()
        if path.is_file() and name not in listed:
            listed[name] = entry(path)
    content = json.loads(files.to_json({**manifest, "format": FORMAT, "files": dict(sorted(listed.items()))}))
    (stage / MANIFEST).write_text(files.to_json(content | {"sha256": files.digest(content)}))


def read_manifest(path: Path) -> dict[str, Any]:
    """The manifest of the checkpoint at `path`, upgraded to the current format."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version = manifest["format"]
        checksum = manifest.pop("sha256")
    except (OSError, ValueError, KeyError, TypeError):
        raise Damaged(f"{path} has no readable {MANIFEST}") from None
    if checksum != files.digest(manifest):
        raise Damaged(f"{path / MANIFEST} fails its checksum")
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, and this release reads up to {FORMAT}: upgrade zeroloop")
    return upgrade.manifest(manifest, path)


def trained_with(path: Path) -> dict[str, Any]:
    """The manifest of a checkpoint of ours, what an exported adapter keeps of it, and {} for any other folder."""
    if (path / MANIFEST).exists():
        return read_manifest(path)
    try:
        return json.loads((path / TRAINED_WITH).read_bytes()) if (path / TRAINED_WITH).exists() else {}
    except ValueError as error:
        raise UserError(f"{path / TRAINED_WITH} is no JSON: {error}") from None


def verify(path: Path, pattern: str = "*") -> dict[str, Any]:
    """A checkpoint's manifest, after checking the checksums of the files that match."""
    manifest = read_manifest(path)

    def check(name: str) -> None:
        if not (path / name).is_file():
            raise Damaged(f"{path / name} is missing")
        if _digest(path / name) != manifest["files"][name]["sha256"]:
            raise Damaged(f"{path / name} fails its checksum")

    with ThreadPoolExecutor() as threads:
        list(threads.map(check, fnmatch.filter(manifest["files"], pattern)))
    return manifest


def open_tensors(path: Path, pattern: str) -> dict[str, safe_open]:
    """The open file that holds each tensor, among the safetensors files that match."""
    try:
        handles = [safe_open(file, "pt") for file in sorted(path.glob(pattern))]
    except SafetensorError as error:
        raise Damaged(f"{path / pattern} can't be read: {error}") from None
    return {name: handle for handle in handles for name in handle.keys()}  # noqa: SIM118


def trained_beside(folder: Path) -> list[str]:
    """The tensors that trained outside a checkpoint's adapter or model, which PEFT and transformers don't load."""
    if not (folder / MANIFEST).exists() or not read_manifest(folder).get("beside_in_masters"):
        return list(open_tensors(folder, BESIDE))
    masters = [key for key in open_tensors(folder, OPTIMIZER_FILES) if key.startswith("master/")]
    names = [key.removeprefix("master/") for key in masters]
    if (folder / ADAPTER).exists():
        return [name for name in names if not {"base_model", "prompt_encoder"} & set(name.split("."))]
    shipped = open_tensors(folder, "model*.safetensors")
    return [name for name in names if name not in shipped and name.partition(".")[2] not in shipped]
