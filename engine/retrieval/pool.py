"""What rows refer to by id: the corpus, the queries and M-BEIR's instructions."""

import glob
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from engine.config import NOT_NEGATIVE, Reading, Settings, flag
from engine.data import pictures, sources
from engine.data.index import Builder, encode
from engine.data.values import BadRow, as_id, as_text, shown
from engine.errors import UserError
from engine.retrieval import entries, formats
from engine.retrieval.entries import Entry
from engine.retrieval.formats import Draft

import orjson

_SCHEMA = "CREATE TEMP TABLE pool (kind TEXT, id TEXT, body BLOB, folder TEXT, modality TEXT, PRIMARY KEY (kind, id))"


@dataclass(frozen=True, kw_only=True)
class Lookup(Settings):
    """The files that rows refer to, and what their labels mean."""

    corpus: tuple[str, ...] = flag((), "Documents by id, for qrels, runs, Tevatron ids and M-BEIR.", path=True)
    queries: tuple[str, ...] = flag((), "Queries by id, for qrels and runs.", path=True)
    run: tuple[str, ...] = flag((), "TREC runs whose documents are the candidates for qrels.", path=True)
    instructions: str | None = flag(None, "M-BEIR's table of instructions.", path=True)
    image_root: str | None = flag(None, "Where pictures' paths start. None: beside the file.", path=True)
    positive_above: float | None = flag(None, "Only a label above this marks a positive.", NOT_NEGATIVE, free=True)
    positive_class: str | None = flag(None, "Only this label, a number or a name, marks a positive.", free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.positive_above and self.positive_class:
            raise UserError("--positive-above and --positive-class each choose the positives: leave one out")


@dataclass(frozen=True, kw_only=True)
class Sources(Lookup, Reading):
    """All the flags that say how groups are read."""


def cache_key(lookup: Lookup) -> list[Any]:
    """What an index depends on among these flags. A relative path means another file in another directory."""
    paths = [*lookup.corpus, *lookup.queries, *lookup.run, lookup.instructions, lookup.image_root]
    values = [getattr(lookup, setting.name) for setting in fields(Lookup)]
    return [values, [os.path.abspath(path) for path in paths if path]]


def beir_files(source: str, split: str) -> tuple[str, dict[str, list[str]]]:
    """The qrels that a BEIR or MTEB folder, or a file among its qrels, stands for, and the files that go with them.

    Those are listed under `corpus`, `queries` and `top_ranked`, and their namesakes, such as backups, under `left_out`.
    Any other source comes back as it is, with none.
    """
    path = Path(sources.unpacked(source))
    if path.is_dir():
        folder = next((path / name for name in ("qrels", "data") if _holds_qrels(path / name)), None)
        wanted: str | None = "test" if split == "score" else split
    else:
        folder = path.absolute().parent
        wanted = sources.split_of(path.name)
    if folder is None or not _holds_qrels(folder):
        return source, {}
    found = {kind: _part(folder.parent, kind, wanted) for kind in ("corpus", "queries", "top_ranked")}
    if not found["corpus"] or not found["queries"]:
        return source, {}
    namesakes = ((kind, str(file)) for kind in found for file in sorted(folder.parent.glob(f"{kind}.*")))
    found["left_out"] = [file for kind, file in namesakes if file not in found[kind]]
    if not path.is_dir():
        return source, found
    qrels = _files_of_split(folder, wanted)
    if not qrels:
        have = ", ".join(map(str, sorted(folder.iterdir())))
        raise UserError(f"{source} has no {folder.name}/{wanted}.tsv: name one of {have}")
    for file in qrels:
        if os.path.basename(file).partition(".")[0] == wanted:
            return file, found
    shards = glob.escape(os.path.commonprefix(qrels)) + "*" + Path(qrels[0]).suffix
    return qrels[0] if len(qrels) == 1 else shards, found


def _holds_qrels(folder: Path) -> bool:
    """MTEB, whose corpus is a folder, has two names for it."""
    is_mtebs = folder.name == "data" and (folder.parent / "corpus").is_dir()
    return folder.is_dir() and (folder.name == "qrels" or is_mtebs)


def _files_of_split(folder: Path, split: str | None) -> list[str]:
    names = sorted(filter(sources.is_data, os.listdir(folder)))
    return [str(folder / name) for name in names if sources.split_of(name) == split]


def _part(root: Path, kind: str, split: str | None) -> list[str]:
    """BEIR has one file named after the kind; MTEB has a folder with files for each split."""
    if (root / kind).is_dir():
        return _files_of_split(root / kind, split) or [str(root / kind)]
    files = [path for path in root.glob(f"{kind}.*") if sources.is_data(path.name)]
    plainest_first = sorted(files, key=lambda path: (Path(path.stem).suffix not in ("", ".jsonl", ".tsv"), path.name))
    return [str(path) for path in plainest_first[:1]]


def row_entry(record: Any, kind: str) -> Entry:
    """A row of a source of the kind `corpus` or `queries`."""
    if isinstance(record, list):
        if len(record) > 3:
            advice = f"use --columns {kind}.id=1 {kind}.text=4"
            raise BadRow(f"with no header the columns are id, text, title: {advice}")
        record = dict(zip(("id", "text", "title"), record, strict=False))
    return entries.entry(record, "the row", may_be_empty=kind == "corpus", is_query=kind == "queries")


class Stored(NamedTuple):
    """A row of the pool."""

    body: bytes  # an Entry, as JSON
    folder: str  # where the paths of its pictures start
    modality: str


class Pool:
    """Queries and documents by id. It is kept on disk, beside the index that is being filled."""

    def __init__(self, builder: Builder, lookup: Lookup) -> None:
        self.builder = builder
        self.db = builder.db
        self.lookup = lookup
        self.db.execute(_SCHEMA)
        self.done: set[tuple[str, str]] = set()  # the kinds and the sources that have been read
        self.needs_texts = True  # if not, an id may stand alone where no source of its kind is given
        self.instructions: dict[tuple[str, ...], str] = {}
        if self.lookup.instructions:
            names = {"query_modality", "cand_modality", "dataset_id", "prompt"}
            builder.read(self.lookup.instructions, names, self._instruction, "instructions")

    def _instruction(self, record: Any, place: str) -> None:
        names = ("dataset_id", "query_modality", "cand_modality")
        if not isinstance(record, dict) or not record.keys() >= set(names):
            raise BadRow("M-BEIR's instructions have query_modality, cand_modality, dataset_id and prompt_1")
        key = tuple(as_id(record[name], name) for name in names)
        self.instructions[key] = as_text(record.get("prompt_1"), "prompt_1")

    def read(self, kind: str, source: str) -> None:
        """Add a source of the kind `corpus` or `queries`."""

        def convert(record: Any, place: str) -> tuple[str, Stored]:
            item = row_entry(record, kind)
            if item.id is None:
                raise BadRow(f"no id among the fields {shown(list(record))}: name it with --columns {kind}.id=FIELD")
            folder = self.picture_folder(source, place) if item.images else ""
            modality = formats.modality(record) if isinstance(record, dict) else ""
            return item.id, Stored(encode(item), folder, modality)

        def take(converted: tuple[str, Stored], place: str) -> None:
            self.add(kind, *converted)

        if (kind, os.path.abspath(source)) not in self.done:
            self.done.add((kind, os.path.abspath(source)))
            self.builder.read(source, formats.NAMES, take, kind, convert)

    def add(self, kind: str, name: str, stored: Stored) -> None:
        """Keep a query or a document under its id. It may repeat an earlier one, but not contradict it."""
        added = self.db.execute("INSERT OR IGNORE INTO pool VALUES (?, ?, ?, ?, ?)", (kind, name, *stored)).rowcount
        earlier = None if added else self.find(kind, name)
        if earlier and earlier.body != stored.body:
            raise BadRow(f"the id {name} is already that of another text")

    def picture_folder(self, source: str, place: str) -> str:
        """Where the paths start that the row at `place` gives."""
        return formats.picture_folder(
            source if os.path.isdir(source) else place.rpartition(":")[0], self.lookup.image_root
        )

    def find(self, kind: str, key: str | None) -> Stored | None:
        """The query or the document with this id."""
        row = self.db.execute(
            "SELECT body, folder, modality FROM pool WHERE kind = ? AND id = ?", (kind, key)
        ).fetchone()
        return Stored(*row) if row else None

    def resolve(self, draft: Draft, folder: str) -> None:
        """Look ids up, and put checked pictures' digests in place of their paths."""
        (query,) = self._as_ids("queries", [draft.query])
        draft.query = self._resolved("queries", query, folder)
        draft.docs = [self._resolved("corpus", doc, folder) for doc in self._as_ids("corpus", draft.docs)]
        if draft.modality and self.instructions and draft.docs:
            first = draft.docs[0]
            modality = ",".join(name for name, part in (("image", first.images), ("text", first.text)) if part)
            dataset = str(draft.query.id).partition(":")[0]
            key = (dataset, draft.modality, modality)
            if key not in self.instructions:
                raise BadRow(f"--instructions has none for dataset, query and candidate modality {key}")
            draft.instruction = self.instructions[key]

    def _as_ids(self, kind: str, items: list[Entry]) -> list[Entry]:
        """Bare texts are ids if the pool has them all as that; or some, and the others are single words too."""
        if not all(item.text and item.text.strip() and item.id is None and not item.images for item in items):
            return items
        ids = [entries.by_id(item.text) for item in items]
        encode(ids)  # which refuses what is not valid text
        found = sum(self.find(kind, item.id) is not None for item in ids)
        are_words = not any(" " in str(item.id) for item in ids)
        return ids if found == len(ids) or (found and are_words) else items

    def _resolved(self, kind: str, item: Entry, folder: str) -> Entry:
        if item.text is None:
            encode(item)
            stored = self.find(kind, item.id)
            if stored is None and not self.needs_texts and all(kind != given for given, _ in self.done):
                return item._replace(text="")
            if stored is None:
                raise BadRow(f"the id {item.id} is not in the {kind}: give --{kind} the file that has it")
            item = Entry(*orjson.loads(stored.body))
            folder = stored.folder
        if not item.images:
            return item
        return item._replace(images=tuple(pictures.add(self.builder, name, folder) for name in item.images))
