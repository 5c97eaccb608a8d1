"""`zeroloop compare`, against trec_eval and scipy, and its page in a browser."""

import json
import os
import random
import re
import shutil
import subprocess
from html.parser import HTMLParser

from engine import cli
from engine.compare.command import compare
from engine.compare.options import Comparing
from engine.errors import UserError
from engine.rerank import Reranker
from engine.retrieval import trec

import numpy as np
import pytest
import pytrec_eval
import reference
import tiny
from readers import read
from scipy import stats
from sentence_transformers import SentenceTransformer

MARKUP = """</title></bdi><script>document.title = 'ran'</script><img src=x> {{ 7 * 7 }} &amp; "é" 漢"""


def compared(a, b, data, **options):
    return compare(str(a), str(b), Comparing(data=(str(data),), **options))


def write_run(path, run):
    path.write_text("".join(f"{q} Q0 {doc} 1 {score} tag\n" for q in run for doc, score in run[q].items()))
    return path


@pytest.fixture
def judged(tmp_path):
    """A BEIR folder, which also holds its qrels in TREC's form and two runs. The second run is the better."""
    rng = random.Random(0)
    texts = [f"{tiny.sentence(rng)} {'cat ' * at}" for at in range(30)]
    tiny.write(tmp_path / "corpus.jsonl", [{"_id": f"d{at}", "text": text} for at, text in enumerate(texts)])
    tiny.write(tmp_path / "queries.jsonl", [{"_id": f"q{at}", "text": texts[at][:20] + "?"} for at in range(25)])
    qrels = {f"q{at}": {f"d{at}": 2, f"d{at + 1}": 1} for at in range(25)}
    lines = [(query, doc, grade) for query in qrels for doc, grade in qrels[query].items()]
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels/test.tsv").write_text(
        "query-id\tcorpus-id\tscore\n" + "".join(f"{q}\t{doc}\t{grade}\n" for q, doc, grade in lines)
    )
    (tmp_path / "trec.qrels").write_text("".join(f"{q} 0 {doc} {grade}\n" for q, doc, grade in lines))
    for name, skill in (("a", 0), ("b", 0.3)):
        run = {
            query: {f"d{at}": rng.random() + skill * grades.get(f"d{at}", 0) for at in rng.sample(range(30), 25)}
            for query, grades in rng.sample(list(qrels.items()), 24)
        }
        write_run(tmp_path / name, run | {"unjudged": {"d1": 1}} if name == "a" else run)
    (tmp_path / "queries.jsonl").open("a").write(json.dumps({"_id": "unjudged", "text": "what"}) + "\n")
    return tmp_path


@pytest.mark.parametrize("data", ["", "trec.qrels"])
def test_two_runs_give_trec_evals_values_and_scipys_test(judged, data):
    evaluator = pytrec_eval.RelevanceEvaluator(
        pytrec_eval.parse_qrel((judged / "trec.qrels").open()), {"map", "ndcg_cut_10"}
    )
    theirs = [evaluator.evaluate(pytrec_eval.parse_run((judged / name).open())) for name in "ab"]
    found = compared(judged / "a", judged / "b", judged / data)
    for ours, name in (("AP", "map"), ("nDCG@10", "ndcg_cut_10")):
        a, b = (np.array([side.get(f"q{at}", {name: 0})[name] for at in range(25)]) for side in theirs)
        test, difference = stats.ttest_rel(b, a), found.differences[ours]
        assert (difference.before, difference.after, difference.p) == pytest.approx((a.mean(), b.mean(), test.pvalue))
        assert (difference.low, difference.high) == pytest.approx(test.confidence_interval())
        assert (difference.rises, difference.ties, difference.falls) == (sum(b > a), sum(b == a), sum(b < a))
    assert found.verdicts()[0].startswith("On nDCG@10, B is better than A: the difference of +")
    assert "B is worse than A" in compared(judged / "b", judged / "a", judged / data).verdicts()[0]


def test_the_command_prints_and_refuses(judged, capsys):
    def said(*words):
        try:
            cli.main(["compare", *map(str, words)])
        except SystemExit as end:
            return f"{end.code} {capsys.readouterr().err}"
        return capsys.readouterr().out

    a, b, data = judged / "a", judged / "b", ("--data", judged)
    output = said(a, "retriever", *data, "--run", a, "--metrics", "P@5", "--depth", 7)
    assert "On P@5, A and B are equal for every query." in output and "(7 documents a query)" in output
    assert re.search(r"P@5 +(0\.\d+) +\1 +\+0\.0000 +\+0\.0000 to \+0\.0000 +1\.000 +0 +25 +0\n", output)
    assert "lacks a judged query" in output

    before = b.read_text()
    strangers = write_run(judged / "strangers", {"q1": {"x": 1}})
    for words, problem in [
        ((a, *data), "name two sides"),
        ((a, b), "--data must be given"),
        ((a, b, *data, "--out", b), "one of the input files"),
        ((a, b, *data, "--out", judged / "corpus.jsonl"), "which is a data set"),
        ((a, b, "--data", judged / "qrels/dev.tsv"), "its folder has test.tsv"),
        ((a, b, *data, "--metrics", "nothing"), "--metrics"),
        ((a, judged / "absent/run.trec", *data), "is no file or folder"),
        ((a, judged / "trec.qrels", *data), "is no TREC run"),
        ((a, strangers, "--data", judged / "trec.qrels"), "are its ids those of --data"),
        ((a, "retriever", *data), "no retriever's scores"),
    ]:
        assert re.match(f"2 error: .*{problem}", said(*words)), problem
    assert b.read_text() == before


def test_a_reranker_equals_its_own_run_and_stock_transformers(model, adapter, rows, judged):
    base = model("bert")
    found = compared(base, adapter("bert"), rows[1]).differences["AP"]
    scorers = [reference.scorer(tiny.stock(base, own), base) for own in (None, adapter("bert"))]
    expected = [reference.mean_average_precision(score, tiny.groups(7, seed=1)) for score in scorers]
    assert [found.before, found.after] == pytest.approx(expected)

    lines = trec.Lines()
    run = [lines(group, [-float(label) for label in group.labels])[0] for group in read(rows[1])]
    (judged / "worst").write_text("".join(run))
    (judged / "best").write_text("".join(run[1:]).replace("-1.0", "1.0"))
    found = compared(judged / "worst", judged / "best", rows[1]).differences["AP"]
    assert (found.after, found.rises, found.falls) == (pytest.approx(6 / 7), 6, 1)

    with pytest.raises(UserError, match="arbitrary candidates"):
        compared(judged / "best", base, rows[1], depth=2)
    with pytest.raises(UserError, match="needs candidates to put in order"):
        compared(base, base, tiny.write(judged / "positives", [{"query": "cat", "pos": ["a cat"]}]))
    with pytest.raises(UserError, match="the judged documents alone"):
        compared(judged / "a", base, judged / "qrels/test.tsv")
    with pytest.raises(UserError, match="is not in the queries"):
        compared(judged / "a", base, judged / "trec.qrels", run=(str(judged / "a"),))
    reranked = compared(judged / "a", base, judged / "qrels/test.tsv", run=(str(judged / "a"),), metrics=("R@25", "AP"))
    assert reranked.differences["R@25"].ties == 25 > reranked.differences["AP"].ties


def test_models_that_read_to_different_lengths_are_said_to(model, adapter, rows, tmp_path):
    base = model("bert")
    short = shutil.copytree(adapter("bert"), tmp_path / "short")
    Reranker(short, max_length=16).spec.save(short)
    found = compared(base, short, rows[1])
    assert "up to 16 tokens" in found.introductions()[1]
    assert "--max-length 16 compares them alike" in found.verdicts()[-1]
    assert "--max-length" not in compared(base, short, rows[1], max_length=16).verdicts()[-1]


def test_a_run_that_may_hold_the_unnamed_positives_of_a_list_is_refused(tmp_path):
    row = {"query": {"id": "q", "text": "q"}, "docs": [{"id": "a", "text": "a"}], "labels": [1]}
    run = write_run(tmp_path / "run", {"q": {"a": 1, "b": 2}})
    assert compared(run, run, tiny.write(tmp_path / "whole", [row])).differences["AP"].after == 0.5
    with pytest.raises(UserError, match="give qrels as --data"):
        compared(run, run, tiny.write(tmp_path / "missing", [row | {"missed": [1]}]))


def test_an_embedder_retrieves_as_sentence_transformers_does(model, judged):
    theirs = SentenceTransformer(str(model("bert")), device="cpu")
    theirs.save(str(judged / "embedder"))
    corpus, queries = (
        [json.loads(line) for line in (judged / f"{name}.jsonl").open()] for name in ("corpus", "queries")
    )
    scores = theirs.similarity(*(theirs.encode([row["text"] for row in rows]) for rows in (queries, corpus)))
    ids = [doc["_id"] for doc in corpus]
    run = {query["_id"]: dict(zip(ids, own, strict=True)) for query, own in zip(queries, scores.tolist(), strict=True)}
    found = compared(write_run(judged / "theirs", run), judged / "embedder", judged)
    assert [difference.ties for difference in found.differences.values()] == [25] * 3
    assert "an embedder" in found.introductions()[1]
    listed = {"query": "cat", "docs": ["dog", "a cat"], "labels": [0, 1], "retriever_scores": [2, 1], "missed": [1]}
    with pytest.raises(UserError, match="no credit for finding them"):
        compared("retriever", judged / "embedder", tiny.write(judged / "lists", [listed]))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.texts = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def in_a_browser(page):
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={page.parent / 'profile'}"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    return subprocess.check_output([chromium, *flags, "--dump-dom", page.as_uri()], encoding="utf-8", timeout=240)


@pytest.mark.parametrize(
    "opened", [lambda page: page.read_text(encoding="utf-8"), pytest.param(in_a_browser, marks=pytest.mark.slow)]
)
def test_the_page_shows_what_moved_and_text_stays_text(opened, tmp_path):
    docs = [{"id": f"<i>{at}", "text": MARKUP if at == 0 else f"text {at}"} for at in range(8)]
    rows = [
        {"query": {"id": name, "text": name + MARKUP}, "docs": docs, "labels": [1] + [0] * 7} for name in ("up", "down")
    ]
    first, last = ({doc["id"]: sign * at for at, doc in enumerate(docs)} for sign in (-1, 1))
    a = write_run(tmp_path / "<b>a", {"up": last, "down": first})
    b = write_run(tmp_path / "b", {"up": first, "down": last})
    compared(a, b, tiny.write(tmp_path / "rows", rows), out=str(tmp_path / "page.html"))

    page = Page(opened(tmp_path / "page.html"))
    assert not {tag for tag, _ in page.tags} & {"script", "img", "i", "b", "link"}
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert page.texts.index("up" + MARKUP) < page.texts.index("down" + MARKUP)
    assert page.texts.count(MARKUP) == 4 and f"{b} against {a}" in page.texts
    assert [found["value"] for _, found in page.tags if found.get("class") == "relevant"] == ["8", "1", "1", "8"]
    assert [found["class"] for tag, found in page.tags if tag == "rect"] == ["gain", "loss"] * 3
