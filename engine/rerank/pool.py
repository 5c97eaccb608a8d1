"""What rows refer to by id: the corpus, the queries and M-BEIR's instructions."""

import json
import os
from pathlib import Path
from typing import Any

from engine.data import pictures
from engine.data.index import Builder, encode
from engine.data.values import BadRow, as_id, as_text, shown
from engine.errors import UserError
from engine.rerank import formats
from engine.rerank.formats import Draft, Entry

_SCHEMA = "CREATE TEMP TABLE pool (kind TEXT, id TEXT, body BLOB, folder TEXT, modality TEXT, PRIMARY KEY (kind, id))"


def beir_files(source: str, split: str) -> tuple[str, dict[str, list[str]]]:
    """The qrels that a BEIR folder, or a file in its qrels/, stands for, and its corpus and queries."""
    path = Path(source)
    root = path if path.is_dir() else path.absolute().parent.parent
    found = {kind: sorted(map(str, root.glob(f"{kind}.*")))[:1] for kind in ("corpus", "queries")}
    if (
        not all(found.values())
        or not (root / "qrels").is_dir()
        or (path.is_file() and path.absolute().parent.name != "qrels")
    ):
        return source, {}
    if path.is_dir():
        wanted = {"train": "train", "dev": "dev", "score": "test"}[split]
        if not (qrels := sorted(root.glob(f"qrels/{wanted}.*"))):
            have = ", ".join(str(file) for file in sorted(root.glob("qrels/*")))
            raise UserError(f"{source} has no qrels/{wanted}.tsv: name one of {have}")
        source = str(qrels[0])
    return source, found


class Pool:
    """Kept on disk, beside the index that is being filled."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.db, self.cfg = builder, builder.db, builder.cfg
        self.db.execute(_SCHEMA)
        self.done: set[str] = set()
        self.instructions: dict[tuple[str, ...], str] = {}
        if self.cfg.instructions:
            names = {"query_modality", "cand_modality", "dataset_id", "prompt"}
            builder.read(self.cfg.instructions, names, self._instruction, "instructions")

    def read(self, kind: str, source: str) -> None:
        """A corpus or a list of queries, by id."""

        def take(record: Any, place: str) -> None:
            if isinstance(record, list):
                if len(record) > 3:
                    raise BadRow(
                        f"with no header the columns are id, text, title: use --columns {kind}.id=1 {kind}.text=4"
                    )
                record = dict(zip(("id", "text", "title"), record, strict=False))
            item = formats.entry(record, "the row", may_be_empty=kind == "corpus", is_query=kind == "queries")
            if item.id is None:
                raise BadRow(f"no id among the fields {shown(list(record))}: name it with --columns {kind}.id=FIELD")
            row = (kind, item.id, encode(item), folder, formats.modality(record))
            added = self.db.execute("INSERT OR IGNORE INTO pool VALUES (?, ?, ?, ?, ?)", row).rowcount
            if not added and self.find(kind, item.id)[0] != row[2]:
                raise BadRow(f"the id {item.id} is already that of another text")

        folder = formats.picture_folder(source, self.cfg.image_root)
        if os.path.abspath(source) + kind not in self.done:
            self.done.add(os.path.abspath(source) + kind)
            self.builder.read(source, formats.NAMES, take, kind)

    def find(self, kind: str, key: str | None) -> Any:
        asked = "SELECT body, folder, modality FROM pool WHERE kind = ? AND id = ?"
        return self.db.execute(asked, (kind, key)).fetchone()

    def _instruction(self, record: Any, place: str) -> None:
        if not isinstance(record, dict) or not {"dataset_id", "query_modality", "cand_modality"} <= set(record):
            raise BadRow("M-BEIR's instructions have query_modality, cand_modality, dataset_id and prompt_1")
        key = tuple(as_id(record[name], name) for name in ("dataset_id", "query_modality", "cand_modality"))
        self.instructions[key] = as_text(record.get("prompt_1"), "prompt_1")

    def resolve(self, draft: Draft, folder: str) -> None:
        """Look ids up, and put checked pictures' digests in place of their paths."""

        def resolved(item: Entry, kind: str) -> Entry:
            home = folder
            if item.text is None:
                if not (found := self.find(kind, item.id)):
                    raise BadRow(f"the id {item.id} is not in the {kind}: give --{kind} the file that has it")
                item, home = Entry(*json.loads(found[0])), found[1]
            if not item.images:
                return item
            return item._replace(images=tuple(pictures.add(self.builder, name, home) for name in item.images))

        draft.query, draft.docs = resolved(draft.query, "queries"), [resolved(doc, "corpus") for doc in draft.docs]
        if draft.modality and self.instructions and draft.docs:
            modality = ",".join(["image"] * bool(draft.docs[0].images) + ["text"] * bool(draft.docs[0].text))
            key = (str(draft.query.id).partition(":")[0], draft.modality, modality)
            if key not in self.instructions:
                raise BadRow(f"--instructions has none for dataset, query and candidate modality {key}")
            draft.instruction = self.instructions[key]
