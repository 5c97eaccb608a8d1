"""Digests, locks, atomic writes, small text files and the cache folder."""

import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from engine.errors import UserError

import webencodings

STAGED = ".staged-"  # name prefix of a temporary folder that holds a write in progress
REPLACED = ".replaced-"  # name prefix of an old folder while the new one is renamed into place
_STAGES = STAGED + "*-" + "[0-9a-f]" * 32
_LOCK = ".lock"
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)
_swept: set[Path] = set()


class WriteError(OSError):
    """A write has failed, as on a full disk. Its text names the cause and the output."""

    def __str__(self) -> str:
        return str(self.strerror)


class LockUnsupported(OSError):
    """The file system has no locks."""


def cache_dir(kind: str) -> Path:
    """A folder for data that can be rebuilt. `ZEROLOOP_CACHE` moves it."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "zeroloop"
    folder = Path(os.environ.get("ZEROLOOP_CACHE") or default) / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(*values: Any) -> str:
    """The SHA-256 of some values, taken as JSON."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp(path: str | Path) -> str:
    """A file's size and times, which change whenever it does."""
    try:
        stat = os.stat(path)
    except OSError:
        return "missing"
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def cached_digest(path: Path) -> str:
    """`file_digest` of a large file, cached on disk by its `stamp`. It can't detect silent corruption."""
    note = cache_dir("digests") / digest(path.resolve(), stamp(path))
    if not note.exists():
        write_text(note, file_digest(path))
    return note.read_text()


def sync(path: Path) -> None:
    """fsync a file or a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _errno_of(error: Exception) -> int | None:
    """SQLite, safetensors and tokenizers each have an exception of their own for a failure of the disk."""
    if isinstance(error, OSError):
        return error.errno
    if isinstance(error, sqlite3.Error):
        name = getattr(error, "sqlite_errorname", "")
        return errno.ENOSPC if name == "SQLITE_FULL" else errno.EIO if name.startswith("SQLITE_IOERR") else None
    from_rust = re.search(r"\(os error (\d+)\)", str(error))
    return int(from_rust[1]) if from_rust else None


@contextmanager
def disk_errors(target: str | Path) -> Iterator[None]:
    """Turn a failure of the disk within the block into a `WriteError` that names `target`."""
    try:
        yield
    except (WriteError, UserError):
        raise
    except Exception as error:
        code = _errno_of(error)
        is_about_a_stage = STAGED in str(getattr(error, "filename", ""))
        if code is None or not (code in _DISK_ERRORS or is_about_a_stage):
            raise
        raise WriteError(code, f"{os.strerror(code)} while writing {target}") from error


def lock(path: Path, wait: bool = True) -> TextIO:
    """Hold an exclusive lock until the returned file is closed, or its process dies.

    Without `wait`, a lock that another process holds raises `BlockingIOError`, and a file system with no locks raises
    `LockUnsupported`.
    """
    file = path.open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if wait:  # a file system with no locks: go on without one
            return file
        file.close()
        if isinstance(error, BlockingIOError):
            raise
        raise LockUnsupported(error.errno, error.strerror) from None
    return file


def sweep(folder: Path, pattern: str = _STAGES) -> None:
    """Remove the scratch folders that killed processes have left. A live one is locked by its process."""
    _swept.add(folder)
    for leftover in folder.glob(pattern):
        with suppress(OSError), lock(leftover / _LOCK, wait=False):  # in use, or another user's
            shutil.rmtree(leftover)


@contextmanager
def scratch(folder: Path, name: str) -> Iterator[Path]:
    """Yield a hidden folder within `folder`. It is removed after the block, or after a kill by the next write."""
    if folder not in _swept:  # once a process, as a cache may have a million files
        sweep(folder)
    while True:
        own = folder / f"{STAGED}{name[:40]}-{uuid.uuid4().hex}"
        own.mkdir()
        try:
            held = lock(own / _LOCK)
        except FileNotFoundError:  # another process has swept it away before it was locked
            continue
        try:
            with held:
                if (own / _LOCK).exists():
                    yield own
                    return
        finally:
            shutil.rmtree(own, ignore_errors=True)


@contextmanager
def replacing(path: str | Path, folder: bool = False, overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty file, or `folder`, that atomically replaces `path` once the block has succeeded.

    A symlink is followed, and missing parents are created. New files get the user's umask whichever library wrote
    them, and a replaced file keeps its mode. Without `overwrite`, a folder replaces only an empty one.
    """
    if not overwrite:
        check_replaceable(path, folder)
    target = Path(path).absolute() if overwrite else Path(os.path.realpath(path))
    with disk_errors(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        if folder:
            sweep(target.parent)
        with scratch(target.parent, target.name) as own:
            staged = own / f"new{target.suffix}"
            if folder:
                staged.mkdir()
            else:
                staged.touch()
            mode = (target if target.is_file() else staged).stat().st_mode & 0o666
            yield staged
            for written in (*staged.rglob("*"), staged):
                if written.is_file() and not written.is_symlink():
                    with suppress(PermissionError):  # some file systems have no modes
                        written.chmod(mode)
                sync(written)
            if overwrite:
                _swap(staged, target)
            else:
                check_replaceable(path, folder)  # another process may have been there since
                staged.replace(target)


def _swap(staged: Path, target: Path) -> None:
    """Put `staged` at `target`, and what was there into the scratch folder. `put_back` undoes a kill in between."""
    old = target.with_name(REPLACED + target.name)
    if os.path.lexists(target):
        if os.path.lexists(old):
            old.rename(staged.with_name("older"))
        target.rename(old)
    staged.rename(target)
    sync(target.parent)
    if os.path.lexists(old):
        old.rename(staged)


def put_back(target: Path) -> None:
    """Restore the old `target` if a kill came between the two renames of `replacing`."""
    old = target.with_name(REPLACED + target.name)
    if old.exists() and not target.exists():
        old.rename(target)


def remove(path: Path) -> None:
    """Delete a folder atomically: rename it first."""
    with scratch(path.parent, path.name) as own:
        path.rename(own / "old")


def recover(folder: Path) -> None:
    """Clear up a folder of ours after a process that was killed inside `replacing`."""
    for old in folder.glob(REPLACED + "*"):
        put_back(folder / old.name.removeprefix(REPLACED))
        if old.exists():
            remove(old)
    sweep(folder, STAGED + "*")


def descriptor_of(path: Path) -> int | None:
    """The open descriptor that a name such as /dev/stdout or /dev/fd/3 stands for, wherever a shell has pointed it."""
    named = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", str(path))
    if named:
        return int(named[1])
    if str(path) == os.devnull:
        return None
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a device or an open descriptor, which is written to and never replaced."""
    return path.is_fifo() or path.is_char_device() or descriptor_of(path) is not None


@contextmanager
def writing(path: str | Path | None) -> Iterator[TextIO]:
    """A UTF-8 file that is written atomically, or a stream. With no `path`, the output is discarded."""
    target = Path(path or os.devnull)
    if is_stream(target):
        descriptor = descriptor_of(target)  # opening it anew would empty a file that the shell appends to
        stream = target if descriptor is None else os.dup(descriptor)
        with disk_errors(target), open(stream, "w", encoding="utf-8") as file:
            yield file
    else:
        with replacing(target) as staged, staged.open("w", encoding="utf-8") as file:
            yield file


def check_replaceable(named: str | Path, folder: bool = False) -> None:
    """Raise early if `replacing` would refuse this path."""
    target = Path(os.path.realpath(named))
    if not folder and target.exists() and not target.is_file():
        raise UserError(f"{named} is {'a folder' if target.is_dir() else 'a pipe or a device'}: name a file")
    if folder and target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{named} is not an empty folder: name a new one, or move it away")
    if folder and (os.path.ismount(target) or target == Path.cwd()):
        raise UserError(f"{named} is a mount point or the current folder: name a new folder inside it")


def read_text(path: str | Path, flag: str) -> str:
    """A small file that the user has written, and named in `flag`."""
    try:
        text, _ = webencodings.decode(Path(path).read_bytes(), "utf-8", errors="strict")
        return text.replace("\r\n", "\n")
    except (OSError, ValueError) as error:
        raise UserError(f"{flag} {path}: {getattr(error, 'strerror', 'save it as UTF-8')}") from None


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically."""
    with writing(path) as file:
        file.write(text)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Tensors are hard-linked where that is possible. Small files, which people edit, are copied."""
    if str(source).endswith(".safetensors"):
        with suppress(OSError):
            os.link(source, target)
            return
    shutil.copyfile(source, target)


def to_json(value: Any) -> str:
    """JSON for people to read."""
    return json.dumps(value, indent=2, default=str) + "\n"
