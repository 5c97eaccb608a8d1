"""`zeroloop compare` treats both sides alike, and gives a run file the values of trec_eval."""

import json
import random
from pathlib import Path

from engine import distributed
from engine.compare.command import compare
from engine.compare.options import Comparing
from engine.rerank import Reranker, evaluation, groups
from engine.rerank.options import Reranking
from engine.retrieval import mining, trec
from engine.retrieval.groups import Group, Item

import ir_measures
import pytest
import pytrec_eval
import tiny
from sentence_transformers import SentenceTransformer

CASES = Path(__file__).parents[1] / "cases/compare"
ALONE = distributed.alone("cpu")


def compared(a, b, data, **options):
    return compare(str(a), str(b), Comparing(data=(str(data),), **options))


def means(comparison):
    return {measure: (found.before, found.after) for measure, found in comparison.differences.items()}


def is_equal(comparison):
    return all(found.rises == found.falls == 0 for found in comparison.differences.values())


def write_run(path, run):
    path.write_text("".join(f"{q} Q0 {doc} 1 {score!r} tag\n" for q in run for doc, score in run[q].items()))
    return path


def write_beir(folder, corpus, queries, qrels):
    (folder / "qrels").mkdir()
    for name, texts in (("corpus", corpus), ("queries", queries)):
        tiny.write(folder / f"{name}.jsonl", [{"_id": key, "text": text} for key, text in texts.items()])
    lines = "".join(f"{query}\t{doc}\t{grade}\n" for query in qrels for doc, grade in qrels[query].items())
    (folder / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n" + lines)


@pytest.fixture(scope="module")
def embedder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    SentenceTransformer(str(model("bert")), device="cpu").save(str(folder), create_model_card=False)
    return folder


def run_of(embedder, folder):
    """What a script of the user's own writes: every document of the corpus, scored once for each distinct text."""
    corpus, queries = (
        {row["_id"]: row["text"] for row in map(json.loads, (folder / f"{name}.jsonl").open())}
        for name in ("corpus", "queries")
    )
    theirs = SentenceTransformer(str(embedder), device="cpu")
    texts = sorted(set(corpus.values()))
    scores = theirs.similarity(theirs.encode(list(queries.values())), theirs.encode(texts)).tolist()
    return {
        query: {name: own[texts.index(text)] for name, text in corpus.items()}
        for query, own in zip(queries, scores, strict=True)
    }


@pytest.mark.parametrize("depth", [None, 1])
def test_ties_fall_to_the_greatest_id(depth):
    found = compared(CASES / "untied.trec", CASES / "tied.trec", CASES / "qrels.txt", depth=depth)
    assert means(found) == dict.fromkeys(evaluation.MEASURES, (1, 1))


@pytest.mark.parametrize("depth", [None, 4])
def test_any_run_has_trec_evals_values(depth, tmp_path):
    """It has ties, scores that tie only in fp32, unjudged documents, and queries with no relevant document."""
    rng = random.Random(0)
    docs = [f"d{at}" for at in range(14)]
    qrels = {f"q{at}": {doc: rng.choice([0, 0, 1, 2]) for doc in rng.sample(docs, 3)} for at in range(30)}
    assert not all(any(grades.values()) for grades in qrels.values())
    run = {query: {doc: rng.choice([1, 1 + 1e-10, 2, 3]) for doc in rng.sample(docs, 11)} for query in qrels}
    (tmp_path / "qrels").write_text("".join(f"{q} 0 {doc} {n}\n" for q in qrels for doc, n in qrels[q].items()))
    names = {"P@3": "P_3", "nDCG@4": "ndcg_cut_4"}
    if not depth:
        names |= {"AP": "map", "RR": "recip_rank", "Bpref": "bpref"}
    theirs = pytrec_eval.RelevanceEvaluator(qrels, set(names.values())).evaluate(run)
    path = write_run(tmp_path / "run", run)
    found = compared(path, "retriever", tmp_path / "qrels", run=(str(path),), metrics=tuple(names), depth=depth)
    for ours, name in names.items():
        assert found.values(ours) == (pytest.approx([theirs[query][name] for query in qrels]),) * 2, ours


@pytest.mark.parametrize("depth", [None, 2])
def test_an_embedder_equals_its_own_run_where_texts_repeat(embedder, depth, tmp_path):
    run = write_run(tmp_path / "run", run_of(embedder, CASES / "repeated-texts"))
    assert is_equal(compared(run, embedder, CASES / "repeated-texts", depth=depth))


@pytest.mark.slow
def test_minilm_equals_the_run_that_it_made():
    found = compared(CASES / "repeated-texts.trec", "sentence-transformers/all-MiniLM-L6-v2", CASES / "repeated-texts")
    assert means(found)["nDCG@10"] == (0.5, 0.5)


def test_a_querys_own_entry_counts_between_runs_and_for_neither_side_against_a_model(embedder, tmp_path):
    write_beir(tmp_path, {"1": "red cat", "2": "a dog", "3": "red cat"}, {"1": "red cat"}, {"1": {"2": 1}})
    run = write_run(tmp_path / "run", run_of(embedder, tmp_path))
    assert means(compared(run, run, tmp_path))["AP"] == (1 / 3, 1 / 3)
    assert means(compared(run, embedder, tmp_path))["AP"] == (1 / 2, 1 / 2)


def test_a_reranker_equals_its_own_run_where_it_gives_ties(model, tmp_path):
    docs = [{"id": name, "text": "a cat"} for name in "abc"]
    rows = [{"query": word, "docs": docs, "labels": [0, 0, 1]} for word in ("cat", "dog")]
    data = tiny.write(tmp_path / "rows", rows)
    reranker = Reranker(model("bert"))
    listed = groups.Groups(groups.read([str(data)], groups.Sources(), ALONE, "data", "score"))
    lines = trec.Lines()
    scored = evaluation.score(reranker.scorer, listed, ALONE)
    (tmp_path / "run").write_text("".join(lines(group, scores)[0] for group, scores in scored))
    assert means(compared(tmp_path / "run", model("bert"), data))["AP"] == (1, 1)


def test_the_retrievers_baseline_in_training_breaks_ties_as_trec_eval(model):
    group = Group(Item("cat"), [Item("dog", id="a"), Item("fish", id="z")], [0, 1], retriever=[1, 1])
    values = evaluation.evaluate(Reranker(model("bert")).scorer, {"dev": [group]}, Reranking(), ALONE, lambda: None)
    assert values["dev/AP"].baselines == {evaluation.RETRIEVER: 1}


@pytest.mark.slow
def test_bm25_on_scifact_with_rounded_scores_has_the_values_of_ir_measures(public, tmp_path):
    data = str(public / "scifact")
    judged = groups.Groups(groups.read([data], groups.Sources(), ALONE, "data", "score"))
    bm25 = mining.Bm25(groups.read_corpus(mining.corpus([data], groups.Sources()), groups.Sources(), ALONE))
    ranked = [bm25(group, 100) for group in judged]
    qrels = {one.query.id: {doc.id: 1 for doc in one.docs} for one in judged}
    runs = [
        {
            one.query.id: {doc.id: form(score) for doc, score in zip(one.docs, one.retriever, strict=True)}
            for one in ranked
        }
        for form in (float, round)
    ]
    found = compared(*(write_run(tmp_path / name, run) for name, run in zip("ab", runs, strict=True)), data)
    for name in ("nDCG@10", "AP"):
        measure = ir_measures.parse_measure(name)
        assert means(found)[name] == pytest.approx(
            [ir_measures.calc_aggregate([measure], qrels, run)[measure] for run in runs]
        )
