"""Pictures as people have them: local files, or bytes inside the data."""

import functools
import hashlib
import os
import threading
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from engine import files
from engine.data.index import Builder, Rows
from engine.data.values import BadRow
from engine.errors import require

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_OPENING = threading.Lock()  # warnings' filters are global, and pictures are loaded on several threads


class Picture(NamedTuple):
    """A checked file: its content's digest, and its size when upright."""

    digest: str
    path: str
    width: int
    height: int


def load(path: str) -> "Image":
    """The picture upright and in RGB, with white behind what is transparent."""
    pillow = require("PIL.Image", "pictures")
    with _OPENING, warnings.catch_warnings(action="ignore"):
        opened = pillow.open(path, formats=FORMATS)
    with opened as image:
        if image.width * image.height > MAX_PIXELS or max(image.size) > 200 * min(image.size):
            raise ValueError(f"{image.width}×{image.height} is over {MAX_PIXELS:,} pixels, or narrower than 1:200")
        image = require("PIL.ImageOps", "pictures").exif_transpose(image)
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no agreed range: save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # 16-bit grey, which a conversion would clip to white
        image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


@functools.lru_cache(1 << 16)
def _describe(path: str, stamp: str) -> Picture:
    pillow = require("PIL.Image", "pictures")
    try:
        return Picture(files.file_digest(Path(path))[:32], path, *load(path).size)
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        raise BadRow(f"the picture {path} can't be used: {getattr(error, 'strerror', None) or error}") from None


def describe(path: str) -> Picture:
    """Decode the whole file, so that a damaged one is found now."""
    return _describe(path, files.stamp(path))


def sample() -> Picture:
    """A picture to check a model with."""
    path = files.cache_dir("embedded") / "gradient.png"
    with files.replacing(path) as scratch:
        require("PIL.Image", "pictures").radial_gradient("L").save(scratch, "PNG")
    return describe(str(path))


def extracted(content: bytes) -> str:
    """The path of a file in the cache that holds a picture from inside the data."""
    path = files.cache_dir("extracted").absolute() / hashlib.sha256(content).hexdigest()[:32]
    if not path.exists():
        with files.replacing(path) as scratch:
            scratch.write_bytes(content)
    return str(path)


def add(builder: Builder, name: str, folder: str) -> str:
    """Check a row's picture, and return the digest by which the row refers to it."""
    if "://" in name or name.startswith("data:"):
        raise BadRow(f"the picture {name[:60]} is not a local path: download it first")
    path = os.path.abspath(os.path.join(folder, name))
    builder.watch(path)
    picture = describe(path)
    builder.db.execute("INSERT OR IGNORE INTO pictures VALUES (?, ?, ?, ?)", picture)
    return picture.digest


def find(rows: Rows, digest: str) -> Picture:
    """The picture that a row refers to."""
    return Picture(*rows.db.execute("SELECT * FROM pictures WHERE digest = ?", (digest,)).fetchone())
