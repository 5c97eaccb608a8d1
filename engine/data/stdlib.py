"""The recipes' default data sets, most of them made from the documented functions and classes of Python's library."""

import ast
import json
import random
import re
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from engine import files

_SKIPPED = re.compile(r"site-packages|dist-packages|test|idlelib|lib2to3|turtledemo|encodings|__")
_VERBS = {"Add", "Call", "Check", "Close", "Convert", "Create", "Get", "Make", "Parse", "Read", "Remove", "Return"}
_VERBS |= {"Run", "Send", "Set", "Write"}

Row = dict[str, Any]


class Definition(NamedTuple):
    """A documented function or class."""

    summary: str  # the docstring's first sentence
    code: str  # without the docstring
    is_class: bool

    @property
    def signature(self) -> str:
        """A function's `def` line."""
        return next(line for line in self.code.splitlines() if not line.startswith("@"))


def _definitions(path: Path) -> Iterator[Definition]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and (docstring := ast.get_docstring(node)):
            summary = " ".join(re.split(r"(?<=\.)\s|\n\n", docstring)[0].split())
            node.body = node.body[1:]
            if 4 <= len(summary.split()) <= 24 and node.body:
                is_class = isinstance(node, ast.ClassDef)
                yield Definition(summary, "" if is_class else ast.unparse(node), is_class)


def modules(split: str) -> list[list[Definition]]:
    """Each module's definitions. A fifth of the modules are `dev`, the rest `train`."""
    root = Path(sysconfig.get_path("stdlib"))
    found = []
    for path in sorted((*root.glob("*.py"), *root.glob("*/*.py"))):
        name = path.relative_to(root).as_posix()
        is_dev = zlib.crc32(name.encode()) % 5 == 0
        if is_dev == (split == "dev") and not _SKIPPED.search(name):
            by_summary = {definition.summary: definition for definition in _definitions(path)}
            found.append(list(by_summary.values()))
    return found


def short_functions(module: list[Definition]) -> list[Definition]:
    """The functions of 60 to 500 characters."""
    return [each for each in module if not each.is_class and 60 <= len(each.code) <= 500]


def _search(split: str, rng: random.Random, document: Callable[[Definition], str]) -> Iterator[Row]:
    """A summary as the query. Its function is the positive, and others of the same module are the negatives."""
    negatives = 3 if split == "train" else 9
    for functions in map(short_functions, modules(split)):
        documents = [document(function) for function in functions]
        for function, positive in zip(functions, documents, strict=True):
            others = sorted(set(documents) - {positive})
            if len(others) >= negatives:
                yield {"query": function.summary, "pos": [positive], "neg": rng.sample(others, negatives)}


def _held_out(split: str) -> set[str]:
    """The summaries that a split leaves out: dev's, some of which other modules have too, are not trained on."""
    return {each.summary for module in modules("dev") for each in module} if split == "train" else set()


def signature_search(split: str, rng: random.Random) -> Iterator[Row]:
    """For rerankers: a summary against `def` lines, which leave an untuned model room to improve."""
    held_out = _held_out(split)
    return (row for row in _search(split, rng, lambda function: function.signature) if row["query"] not in held_out)


def code_search(split: str, rng: random.Random) -> Iterator[Row]:
    """For rerankers: a summary against whole functions."""
    return _search(split, rng, lambda function: function.code)


def code_pairs(split: str, rng: random.Random) -> Iterator[Row]:
    """For embedders: a summary and its function, with no negatives."""
    held_out = _held_out(split)
    for functions in map(short_functions, modules(split)):
        for function in functions:
            if function.summary not in held_out:
                yield {"query": function.summary, "pos": [function.code]}


def docstrings(split: str, rng: random.Random) -> Iterator[Row]:
    """For SFT: a function, answered with its summary."""
    instruction = "Write this function's docstring."
    for functions in map(short_functions, modules(split)):
        for function in functions:
            yield {"instruction": instruction, "input": function.code, "output": function.summary}


def moods(split: str, rng: random.Random) -> Iterator[Row]:
    """For DPO: PEP 257's "Return the sum." is chosen, and "Returns the sum." is rejected."""
    for row in docstrings(split, rng):
        summary = row.pop("output")
        verb, _, rest = summary.partition(" ")
        if verb in _VERBS and len(row["input"]) <= 200:
            yield row | {"chosen": summary, "rejected": f"{verb}s {rest}"}


def class_or_function(split: str, rng: random.Random) -> Iterator[Row]:
    """For prompt tuning: a summary, labelled with what it describes. The two classes are balanced."""
    every = [definition for module in modules(split) for definition in module]
    classes = [definition for definition in every if definition.is_class]
    functions = [definition for definition in every if not definition.is_class]
    for definition in classes + rng.sample(functions, len(classes)):
        yield {"text": definition.summary, "label": "class" if definition.is_class else "function"}


def apples(split: str, rng: random.Random) -> Iterator[Row]:
    """For GRPO: a question that only asks for one of its numbers, where a small model starts to calculate."""
    rng = random.Random(split)  # dev has other numbers, and other names
    names = ("Tom", "Ann", "Joe", "Mia") if split == "train" else ("Ben", "Eva", "Sam", "Zoe")
    for _ in range(200):
        first, second = rng.sample(names, 2)
        counts = rng.sample(range(11, 100), 2)
        asked = rng.randrange(2)
        facts = f"{first} has {counts[0]} apples and {second} has {counts[1]}."
        question = f"{facts} How many does {(first, second)[asked]} have? Reply with only the number."
        yield {"question": question, "answer": counts[asked]}


# Each set's rows, and the most that it keeps of each split.
_SETS = {
    "apples": (apples, {"train": 96, "dev": 100}),
    "signature_search": (signature_search, {"train": 2500, "dev": 500}),
    "code_search": (code_search, {"train": 800, "dev": 200}),
    "code_pairs": (code_pairs, {"train": 2048, "dev": 500}),
    "docstrings": (docstrings, {"train": 160, "dev": 40}),
    "moods": (moods, {"train": 64, "dev": 32}),
    "class_or_function": (class_or_function, {"train": 800, "dev": 200}),
}


def paths(name: str) -> dict[str, str]:
    """The `train` and `dev` files of the set `name`, which are written to the cache once."""
    make_rows, sizes = _SETS[name]
    version = files.digest(sys.version, files.file_digest(Path(__file__)))[:16]
    found = {}
    for split, size in sizes.items():
        path = files.cache_dir("embedded") / version / name / f"{split}.jsonl"
        if not path.exists():
            rng = random.Random(0)
            rows = list(dict.fromkeys(json.dumps(row) + "\n" for row in make_rows(split, rng)))
            files.write_text(path, "".join(rng.sample(rows, min(size, len(rows)))))
        found[split] = str(path)
    return found
