"""Digests, atomic writes and the cache folder."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engine.errors import UserError


def cache_dir(kind: str) -> Path:
    """A folder for what can be made again. `ZEROLOOP_CACHE` moves it."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "zeroloop"
    folder = Path(os.environ.get("ZEROLOOP_CACHE") or default) / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp(path: str | Path) -> str:
    """Changes whenever the file does."""
    try:
        stat = os.stat(path)
    except OSError:
        return "missing"
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def cached_digest(path: Path) -> str:
    """`file_digest`, computed once for each state of a large file."""
    note = cache_dir("digests") / digest(path.resolve(), stamp(path))
    if not note.exists():
        write_text(note, file_digest(path))
    return note.read_text()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has succeeded."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def read_text(path: str | Path, flag: str) -> str:
    """A small file that the user has written, and named in `flag`."""
    try:
        raw = Path(path).read_bytes()
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").replace("\r\n", "\n")
    except (OSError, ValueError) as error:
        raise UserError(f"{flag} {path}: {getattr(error, 'strerror', 'save it as UTF-8')}") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Tensors are hard-linked where that is possible. Small files, which people edit, are copied."""
    try:
        (os.link if str(source).endswith(".safetensors") else shutil.copyfile)(source, target)
    except OSError:
        shutil.copyfile(source, target)


def to_json(value: Any) -> str:
    return json.dumps(value, indent=2, default=str) + "\n"
