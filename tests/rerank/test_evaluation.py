"""Metrics, evaluation inside a run, and scoring."""

import contextlib
import json
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

from engine import log
from engine.rerank import Reranker, evaluation, scorers
from engine.rerank.inputs import InputBuilder
from engine.rerank.options import Reranking
from engine.retrieval.groups import Group, Item

import pytest
import pytrec_eval
import reference
import rig
import tiny


def metrics(*cases):
    found = evaluation.Metrics()
    for labels, scores, missed in cases:
        found.add(Group(Item("q"), [Item("d")] * len(labels), labels, missed=missed), scores)
    return found.result("dev") | found.counts


def test_metrics_by_hand():
    found = metrics(
        ([0, 0], [1, 2], ()),
        ([1, 0, 0], [2, 3, 1], ()),
        ([1, 1, 1, 0], [10, 9, 7, 8], ()),
        ([1], [0], [1]),
        ([], [], [1]),
    )
    assert found["AP"] == pytest.approx((1 / 2 + (1 + 1 + 3 / 4) / 3 + 1 / 2 + 0) / 4)
    assert found["RR@10"] == pytest.approx((1 / 2 + 1 + 1) / 4) and (found["queries"], found["without_positive"]) == (
        4,
        1,
    )
    assert metrics(([0.5, 1.5], [2, 1], ()))["nDCG@10"] == pytest.approx(
        (0.5 + 1.5 / math.log2(3)) / (1.5 + 0.5 / math.log2(3))
    )


def test_ties_count_against_the_positive_and_constant_scores_draw_a_warning(capsys):
    found = metrics(([1, 0, 0, 0], [0.5] * 4, ()))
    assert (found["AP"], found["with_ties"]) == (0.25, 1) and "the same score" in capsys.readouterr().out


def group(query, *docs):
    return Group(Item(query), [Item(doc) for doc in docs], [float(at == 0) for at in range(len(docs))])


def test_an_evaluation_states_its_direction_and_tells_of_cut_documents(model, capsys):
    reranker = Reranker(model("bert"), max_length=16)
    dev = {"dev": [group("cat", "dog", "red dog " * 20), group("cat"), group("fish", "cat", "dog", "big cat " * 20)]}
    values = evaluation.evaluate(reranker.scorer, dev, Reranking(), reranker.world, lambda: None)
    assert [type(value) for value in values.values()] == [log.HigherIsBetter] * 3
    said = capsys.readouterr().out
    assert "2 of 5 pairs" in said
    assert "--max-length" in said


def test_threads_score_with_one_model_in_turns(model):
    reranker = Reranker(model("llama"))
    groups = [group(row["query"], *row["pos"], *row["neg"]) for row in tiny.groups(40)]

    def scores(one):
        return [found for _, found in evaluation.score(reranker.scorer, [one], reranker.world, listwise=2)]

    expected = list(map(scores, groups))
    inside = []
    at_once = []
    reranker.scorer.register_forward_pre_hook(lambda *_: inside.append(1) or at_once.append(len(inside)))
    reranker.scorer.register_forward_hook(lambda *_: inside.clear())
    unfinished = evaluation.score(reranker.scorer, groups, reranker.world)
    next(unfinished)  # a reader that stops halfway keeps nobody waiting
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(scores, groups)) == expected
    assert max(at_once) == 1


@contextlib.contextmanager
def scored_pairs():
    seen, collate = Counter(), scorers.CrossEncoder.collate

    def watched(self, batch):
        if not self.training:
            seen.update(
                tuple(s.ids)
                for piece, owner in zip(batch.pieces, batch.owners, strict=True)
                if owner is not None
                for s in piece.data.sequences
            )
        return collate(self, batch)

    with patch.object(scorers.CrossEncoder, "collate", watched), rig.no_probe():
        yield seen


def test_each_pair_is_scored_once_over_the_ranks(model, rows, tmp_path):
    lone = tiny.write(tmp_path / "lone.jsonl", tiny.groups(1, seed=9))
    options = {
        "model": model("bert"),
        "train": rows[0],
        "dev": [f"a={rows[1]}", lone],
        "zero": 3,
        "micro_tokens": 30,
        "max_steps": 1,
    }
    first, second = (
        outcomes[0]
        for outcomes in rig.on_ranks(2, rig._all, [options | {"out": tmp_path / "run", "patches": scored_pairs}])
    )
    pairs = sum(len(row["pos"] + row["neg"]) for row in tiny.groups(7, seed=1) + tiny.groups(1, seed=9))
    assert first.seen and second.seen and list((first.seen + second.seen).values()) == [2] * pairs  # at steps 0 and 1
    score, before = reference.scorer(tiny.stock(model("bert")), model("bert")), rig.history(first.out)[0]
    assert before["a/AP"] == pytest.approx(reference.mean_average_precision(score, tiny.groups(7, seed=1)))
    assert before["lone/AP"] == pytest.approx(reference.mean_average_precision(score, tiny.groups(1, seed=9)))


@contextlib.contextmanager
def trained_queries():
    seen, encode = [], InputBuilder.encode
    noting = patch.object(InputBuilder, "encode", lambda self, one: seen.append(one.query.text) or encode(self, one))
    with noting, rig.no_probe():
        yield seen


def test_evaluation_changes_no_weight_the_model_overfits_and_every_row_is_seen(model, rows, tmp_path):
    base = {"model": model("bert"), "train": rows[0], "batch_size": 4, "epochs": 3, "zero": 3, "dropout": 0.1}
    subset = {"dev": rows[0], "dev_queries": 1, "dev_depth": 2, "eval_every": 2, "max_length": None}
    with_dev, without = rig.launch(2, base | subset | {"out": tmp_path / "with"}, base | {"out": tmp_path / "without"})
    rig.assert_close(rig.tensors(with_dev.out / "last"), rig.tensors(without.out / "last"), 0)
    rig.assert_close(rig.tensors(without.out / "best"), rig.tensors(without.out / "last"), 0)
    assert "9 of the 9 queries of dev are in the training data too" in with_dev.output

    counted, overfit, idle = rig.launch(
        1,
        base | {"out": tmp_path / "counted", "patches": trained_queries, "max_length": 12},
        base
        | {
            "out": tmp_path / "overfit",
            "dev": rows[0],
            "epochs": 12,
            "lr": 0.02,
            "dropout": 0,
            "zero": 1,
            "eval_every": 36,
        },
        base | {"out": tmp_path / "idle", "dev": rows[1], "max_steps": 1, "lr": 1e-12},
    )
    assert (
        Counter(counted.seen) == Counter(row["query"] for row in tiny.groups(9) * 3) and "tokens cut" in counted.output
    )
    assert rig.history(overfit.out)[0]["dev/AP"] < 0.9 and rig.history(overfit.out)[-1]["dev/AP"] == 1
    assert "step 0 is still the best" in idle.output and "--max-steps 1 wins over --epochs 3" in idle.output


def test_the_run_file_ignores_labels_and_gives_trec_evals_metrics(model, rows, tmp_path):
    swapped = tiny.write(
        tmp_path / "swapped", [row | {"pos": row["neg"], "neg": row["pos"]} for row in tiny.groups(7, seed=1)]
    )
    unjudged = tiny.write(tmp_path / "unjudged", [{"query": "none", "pos": [], "neg": ["a", "cat"]}])
    base = {"recipe": "score_rerank", "model": model("llama"), "data": [rows[1], unjudged], "micro_tokens": 100}
    scored, other, listed, clobber = rig.launch(
        2,
        base | {"out": tmp_path / "new/run", "qrels_out": tmp_path / "qrels"},
        base | {"out": tmp_path / "other", "data": [swapped, unjudged]},
        base | {"out": tmp_path / "listed", "listwise": 2},
        base | {"out": rows[1]},
        ok=False,
    )
    printed, run = json.loads(scored.output.splitlines()[-1]), pytrec_eval.parse_run(scored.out.open())
    theirs = pytrec_eval.RelevanceEvaluator(
        pytrec_eval.parse_qrel((tmp_path / "qrels").open()), {"map", "ndcg_cut_10"}
    ).evaluate(run)
    for ours, name in (("AP", "map"), ("nDCG@10", "ndcg_cut_10")):
        assert printed[ours] == pytest.approx(sum(values[name] for values in theirs.values()) / len(theirs))
    order, same, reordered = ([line.split()[:3] for line in outcome.out.open()] for outcome in (scored, other, listed))
    ranks = [int(line.split()[3]) for line in scored.out.open()]
    assert order == same and listed.out.read_text() != scored.out.read_text()
    assert all(a == b for a, b, rank in zip(order, reordered, ranks, strict=True) if rank > 2)
    assert printed["with_ties"] == 0 and "one of the input files" in clobber.error
