"""The public data sets, as reranking rows. `root` holds trecqa/, scifact/, banking77/ and emoji/."""

import csv
import json
import random
from collections import defaultdict
from pathlib import Path
from typing import Any

from engine.data import stdlib

import bm25s
import numpy as np

Row = dict[str, Any]
_EMOJI_TO_TRAIN = 8  # of each subgroup
_EMOJI_FOR_DEV = 6


def json_lines(path: Path) -> list[Row]:
    """The rows of a file of JSON lines."""
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


def _table(path: Path, delimiter: str = ",") -> list[Row]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def code(root: Path, split: str) -> list[Row]:
    """Code search over the standard library, whose dev set stands in for a test set."""
    path = stdlib.paths("code_search")["train" if split == "train" else "dev"]
    return json_lines(Path(path))


def trecqa(root: Path, split: str) -> list[Row]:
    """The questions that have an answer among their sentences."""
    rows: dict[str, Row] = {}
    for pair in _table(root / "trecqa" / f"{split}.csv"):
        row = rows.setdefault(pair["qtext"], {"query": pair["qtext"], "pos": [], "neg": []})
        row["pos" if pair["label"] == "1" else "neg"].append(pair["atext"])
    for row in rows.values():
        row["neg"] = [text for text in row["neg"] if text not in row["pos"]]
    return [row for row in rows.values() if row["pos"]]


def bm25(queries: list[str], documents: list[str], depth: int) -> tuple[np.ndarray, np.ndarray]:
    """The best documents' places, and their scores, with a row for each query."""
    retriever = bm25s.BM25()
    retriever.index(bm25s.tokenize(documents, show_progress=False), show_progress=False)
    return retriever.retrieve(bm25s.tokenize(queries, show_progress=False), k=depth, show_progress=False)


def _retrieved(judged: list[Row], documents: list[str], depth: int, split: str) -> list[Row]:
    """BM25's candidates for each `query` and its `pos`. Training keeps all positives; a test counts the missed."""
    all_places, all_scores = bm25([row["query"] for row in judged], documents, depth)
    rows = []
    for row, places, scores in zip(judged, all_places, all_scores, strict=True):
        docs = [documents[at] for at in places]
        if split == "train":
            rows.append(row | {"neg": [doc for doc in docs if doc not in row["pos"]]})
        else:
            test_row = {
                "query": row["query"],
                "docs": docs,
                "labels": [int(doc in row["pos"]) for doc in docs],
                "missed": [1 for doc in row["pos"] if doc not in docs],
                "retriever_scores": scores.tolist(),
            }
            rows.append(test_row)
    return rows


def scifact(root: Path, split: str) -> list[Row]:
    """A claim against BM25's ten best abstracts."""
    corpus = {row["_id"]: f"{row['title']} {row['text']}" for row in json_lines(root / "scifact/corpus.jsonl")}
    queries = {row["_id"]: row["text"] for row in json_lines(root / "scifact/queries.jsonl")}
    relevant = defaultdict(list)
    for line in _table(root / f"scifact/qrels/{split}.tsv", "\t"):
        relevant[queries[line["query-id"]]].append(corpus[line["corpus-id"]])
    judged = [{"query": query, "pos": docs} for query, docs in relevant.items()]
    return _retrieved(judged, list(corpus.values()), 10, split)


def banking77(root: Path, split: str) -> list[Row]:
    """A customer's message against BM25's twenty best names of intents."""
    table = _table(root / f"banking77/{split}.csv")
    judged = [{"query": row["text"], "pos": [row["category"].replace("_", " ")]} for row in table]
    intents = sorted({intent for row in judged for intent in row["pos"]})
    return _retrieved(judged, intents, 20, split)


def emoji(root: Path, split: str, subgroups: int = 20) -> list[Row]:
    """A name against the pictures of its subgroup: 8 emoji of each for training, and 6 others for dev."""
    members = defaultdict(list)
    for row in json_lines(root / "emoji/annotations.jsonl"):
        members[row["subgroup"]].append(row)
    needed = _EMOJI_TO_TRAIN + _EMOJI_FOR_DEV
    large_enough = [subgroup for subgroup in members.values() if len(subgroup) >= needed]

    rng = random.Random(0)
    rows = []
    for subgroup in rng.sample(large_enough, subgroups):
        both = rng.sample(subgroup, needed)
        chosen = both[:_EMOJI_TO_TRAIN] if split == "train" else both[_EMOJI_TO_TRAIN:]
        shown = [{"image": str(root.absolute() / "emoji" / row["noto"])} for row in chosen]
        for at, row in enumerate(chosen):
            rows.append({"query": row["name"], "pos": [shown[at]], "neg": shown[:at] + shown[at + 1 :]})
    return rows


def drawn(rows: list[Row], count: int, size: int, seed: int = 0) -> list[Row]:
    """`count` groups of one positive and `size - 1` negatives, going round the rows as often as it takes."""
    rng = random.Random(seed)
    usable = [row for row in rows if len(row["neg"]) >= size - 1]
    rng.shuffle(usable)
    picked = (usable[at % len(usable)] for at in range(count))
    return [row | {"pos": [rng.choice(row["pos"])], "neg": rng.sample(row["neg"], size - 1)} for row in picked]
