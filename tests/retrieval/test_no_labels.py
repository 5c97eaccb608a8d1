"""Learning from a teacher where nobody has judged anything, and mining with an embedder."""

import json

from engine import distributed
from engine.errors import UserError
from engine.rerank import groups
from engine.retrieval import mining
from recipes import mine_negatives

import pytest
import reference
import rig
import tiny
from readers import plain, read
from sentence_transformers import SentenceTransformer

TEXTS = ["red cat runs", "red dog eats", "blue fish", "big red bird sees the cat", "slow green tree", "blue moon"]
QUERIES = ["red cat", "blue"]


@pytest.fixture
def lookup(tmp_path):
    corpus = tiny.write(tmp_path / "corpus.jsonl", [{"id": f"d{at}", "text": text} for at, text in enumerate(TEXTS)])
    queries = tiny.write(tmp_path / "queries.jsonl", [{"id": at, "text": text} for at, text in enumerate(QUERIES)])
    return {"corpus": (str(corpus),), "queries": (str(queries),)}


def test_a_run_with_no_qrels_is_a_teachers(lookup, tmp_path, capsys):
    run = tmp_path / "run"
    run.write_text("0 Q0 d1 2 -1.5 x\n0 Q0 d0 1 -0.5 x\n1 Q0 d2 1 3 x\n1 Q0 d5 2 3 x\n1 Q0 d4 3 1 x\n")
    for split in ("train", "dev"):
        found = read(run, split=split, **lookup)
        assert [group.labels for group in found] == [[1, 0], [1, 1, 0]]
        assert [(group.teacher, group.retriever) for group in found] == [([-0.5, -1.5], None), ([3, 3, 1], None)]
        assert "the run is a teacher's" in capsys.readouterr().out
    assert [group.labels for group in read(run, split="score", **lookup)] == [[0, 0], [0, 0, 0]]

    (tmp_path / "ranks").write_text("query_id\tcorpus_id\trank\n0\td1\t2\n0\td0\t1\n")
    (ranks,) = read(tmp_path / "ranks", split="train", **lookup)
    assert (plain([ranks]), ranks.teacher) == ([("red cat", TEXTS[:2], [1, 0])], None)
    with pytest.raises(UserError, match="give --queries"):
        read(run, split="train")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("q.txt", "red cat, or dog\n\nblue\nblue\n"),
        ("q.tsv", "1\tred cat, or dog\n2\tblue\n"),
        ("q.csv", 'query\n"red cat, or dog"\nblue\n'),
        ("q.jsonl", '{"question": "red cat, or dog"}\n{"question": "blue"}\n'),
    ],
)
def test_queries_need_no_ids(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    found = mining.read_queries(groups.Sources(queries=(str(tmp_path / name),)), distributed.alone("cpu"))
    assert [group.query.text for group in mining.with_known_positives(found)] == ["red cat, or dog", "blue"]


def test_what_cannot_be_mined_is_refused(lookup, tmp_path):
    for settings, problem in [
        ({}, "--data must be given"),
        (lookup, "give a --teacher"),
        ({"data": ("d",), "retriever": "r", "run": ("r",)}, "leave one out"),
        ({"data": ("d",), "query_prompt": "query: "}, "belong to --retriever"),
        ({"data": ("d",), "model": "m"}, "not as --model"),
        ({"data": ("d",), "top_k": 5, "teacher": "t"}, "takes no --teacher"),
    ]:
        with pytest.raises(UserError, match=problem):
            mine_negatives.Config(out="out", **settings)
    for name, text, problem in [("q.txt", "1\tred cat\n", "name the file .tsv"), ("q.tsv", "1\t\n2\t\n", "no text")]:
        (tmp_path / name).write_text(text)
        with pytest.raises(UserError, match=problem):
            mining.read_queries(groups.Sources(queries=(str(tmp_path / name),)), distributed.alone("cpu"))


@pytest.mark.slow
def test_from_queries_and_a_corpus_to_a_student(lookup, model, tmp_path):
    teacher = model("bert", seed=1)
    embedder = SentenceTransformer(str(model("bert")), device="cpu")
    embedder.save(str(tmp_path / "embedder"))
    pairs = tiny.write(tmp_path / "pairs", [{"question": "blue", "answer": "blue moon"}])
    mine = {"recipe": "mine_negatives", **lookup}
    dense = mine | {"retriever": tmp_path / "embedder"}
    train = {"model": model("bert"), "loss": "kl", "max_steps": 2, "warmup_steps": 0}
    scoring = {"recipe": "score_rerank", "model": teacher, "data": tmp_path / "lists"}
    *worked, clobber = rig.launch(
        2,
        mine | {"teacher": teacher, "out": tmp_path / "taught"},
        mine | {"top_k": 6, "out": tmp_path / "lists"},
        scoring | {"out": tmp_path / "teacher.trec"},
        mine | {"teacher": teacher, "run": tmp_path / "teacher.trec", "out": tmp_path / "from-run"},
        train | {"train": tmp_path / "taught", "out": tmp_path / "of-rows"},
        train | lookup | {"train": tmp_path / "teacher.trec", "out": tmp_path / "of-run"},
        dense | {"top_k": 3, "out": tmp_path / "dense"},
        dense | {"data": pairs, "queries": None, "window": (1, 4), "out": tmp_path / "negatives"},
        mine | {"top_k": 3, "out": lookup["corpus"][0]},
        ok=False,
    )
    assert [outcome.error for outcome in worked] == [None] * 8
    assert "one of the input files" in clobber.error

    score = reference.scorer(tiny.stock(teacher), teacher)
    for name in ("taught", "from-run"):
        for query, group in zip(QUERIES, read(tmp_path / name), strict=True):
            expected = [float(score(query, doc.text).detach()) for doc in group.docs]
            assert group.teacher == pytest.approx(expected, abs=1e-5)
            assert group.labels == [1, 0, 0, 0, 0, 0] and group.teacher[0] == max(group.teacher)
    of_rows, of_run = (rig.history(tmp_path / name)[0]["loss"] for name in ("of-rows", "of-run"))
    assert of_rows == pytest.approx(of_run, rel=1e-2) and of_run > 0

    best_first = embedder.similarity(embedder.encode(QUERIES), embedder.encode(TEXTS)).argsort(descending=True)
    ranked = [[TEXTS[at] for at in order] for order in best_first]
    assert [[doc.text for doc in group.docs] for group in read(tmp_path / "dense")] == [own[:3] for own in ranked]
    negatives = json.loads((tmp_path / "negatives").read_text())["neg"]
    assert [doc["text"] for doc in negatives] == [text for text in ranked[1][:4] if text != "blue moon"]
