"""The model card of an export. What users named or wrote stays text, in its YAML and in its Markdown."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from huggingface_hub import ModelCardData


def _fence(text: str, shortest: int) -> str:
    """More backticks than stand in a row anywhere in `text`."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(shortest, longest + 1)


def code(text: str) -> str:
    """Markdown that shows `text` as it is within a line, but for its line breaks."""
    line = " ".join(text.splitlines())
    fence = _fence(line, 1)
    return f"{fence} {line} {fence}" if "`" in line else f"{fence}{line}{fence}"


def block(text: str, language: str = "text") -> str:
    """Markdown that shows `text` as it is, as a paragraph of its own."""
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def listing(names: Sequence[str]) -> str:
    """The first few of `names`, as code."""
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(map(code, names[:4])) + more


def card(
    base: str, steps: int | None, metrics: Mapping[str, float], paragraphs: Sequence[str], library: str = "transformers"
) -> str:
    """The text of README.md. `paragraphs` are Markdown already."""
    is_on_the_hub = not Path(base).is_absolute()
    header = ModelCardData(library_name=library, base_model=base if is_on_the_hub else None, tags=["zeroloop"])
    parts = [f"---\n{header.to_yaml()}\n---", f"# {code(Path(base).name)}, fine-tuned"]
    if steps == 0:
        parts.append("These are the weights that a zeroloop run started from: none of its steps is in them.")
    elif steps:
        parts.append(f"Trained with zeroloop for {steps} steps.")
    if metrics:
        parts.append("\n".join(f"- {code(name)}: {value:.4f}" for name, value in metrics.items()))
    return "\n\n".join([*parts, *paragraphs]) + "\n"
