"""The public data sets, as reranking rows. `root` holds trecqa/, scifact/, banking77/ and emoji/."""

import csv
import json
import random
from collections import defaultdict
from pathlib import Path
from typing import Any

from engine.data import stdlib

import bm25s

Row = dict[str, Any]


def _lines(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def _table(path: Path, delimiter: str = ",") -> list[Row]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def code(root: Path, split: str) -> list[Row]:
    """The default job's data, whose dev set stands in for a test set."""
    paths = stdlib.embedded(stdlib.code_search, {"train": 800, "dev": 200})
    return _lines(Path(paths["train" if split == "train" else "dev"][0]))


def trecqa(root: Path, split: str) -> list[Row]:
    rows: dict[str, Row] = {}
    for pair in _table(root / "trecqa" / f"{split}.csv"):
        row = rows.setdefault(pair["qtext"], {"query": pair["qtext"], "pos": [], "neg": []})
        row["pos" if pair["label"] == "1" else "neg"].append(pair["atext"])
    return [
        row | {"neg": [text for text in row["neg"] if text not in row["pos"]]} for row in rows.values() if row["pos"]
    ]


def bm25(queries: list[str], documents: list[str], depth: int) -> Any:
    """The best documents' places and scores for each query."""
    retriever = bm25s.BM25()
    retriever.index(bm25s.tokenize(documents, show_progress=False), show_progress=False)
    return retriever.retrieve(bm25s.tokenize(queries, show_progress=False), k=depth, show_progress=False)


def _retrieved(wanted: list[tuple[str, list[str]]], documents: list[str], depth: int, split: str) -> list[Row]:
    """BM25's candidates. Training rows have all their positives; the others count the missed ones."""
    rows = []
    for (query, pos), places, scores in zip(
        wanted, *bm25([query for query, _ in wanted], documents, depth), strict=True
    ):
        docs = [documents[at] for at in places]
        if split == "train":
            rows.append({"query": query, "pos": pos, "neg": [doc for doc in docs if doc not in pos]})
        else:
            labels, missed = [int(doc in pos) for doc in docs], [1 for doc in pos if doc not in docs]
            rows.append(
                {"query": query, "docs": docs, "labels": labels, "missed": missed, "retriever_scores": scores.tolist()}
            )
    return rows


def scifact(root: Path, split: str) -> list[Row]:
    corpus = {row["_id"]: f"{row['title']} {row['text']}" for row in _lines(root / "scifact/corpus.jsonl")}
    queries, relevant = {row["_id"]: row["text"] for row in _lines(root / "scifact/queries.jsonl")}, defaultdict(list)
    for line in _table(root / f"scifact/qrels/{split}.tsv", "\t"):
        relevant[queries[line["query-id"]]].append(corpus[line["corpus-id"]])
    return _retrieved(list(relevant.items()), list(corpus.values()), 10, split)


def banking77(root: Path, split: str) -> list[Row]:
    wanted = [(row["text"], [row["category"].replace("_", " ")]) for row in _table(root / f"banking77/{split}.csv")]
    return _retrieved(wanted, sorted({pos[0] for _, pos in wanted}), 20, split)


def emoji(root: Path, split: str, subgroups: int = 20) -> list[Row]:
    """A name against the pictures of its subgroup: 8 emoji of each for training, and 6 others for dev."""
    members = defaultdict(list)
    for row in _lines(root / "emoji/annotations.jsonl"):
        members[row["subgroup"]].append(row)
    rng, rows = random.Random(0), []
    for group in rng.sample([group for group in members.values() if len(group) >= 14], subgroups):
        chosen = rng.sample(group, 14)[slice(8) if split == "train" else slice(8, None)]
        shown = [{"image": str(root.absolute() / "emoji" / row["noto"])} for row in chosen]
        rows += [
            {"query": row["name"], "pos": [shown[at]], "neg": shown[:at] + shown[at + 1 :]}
            for at, row in enumerate(chosen)
        ]
    return rows


def drawn(rows: list[Row], count: int, size: int, seed: int = 0) -> list[Row]:
    """`count` groups of one positive and `size - 1` negatives, going round the rows as often as it takes."""
    rng = random.Random(seed)
    usable = [row for row in rows if len(row["neg"]) >= size - 1]
    rng.shuffle(usable)
    picked = (usable[at % len(usable)] for at in range(count))
    return [row | {"pos": [rng.choice(row["pos"])], "neg": rng.sample(row["neg"], size - 1)} for row in picked]
