"""Which pairs of a retrieval set are positive, and how many of them an epoch sees."""

import json
from collections import Counter
from pathlib import Path

from engine import distributed, schedule
from engine.embed import data, training
from engine.embed.options import Embedding
from engine.errors import UserError
from engine.rerank import groups, losses
from engine.rerank.options import Reranking
from engine.retrieval import labels, mining
from engine.sampler import MegaBatchSampler

import numpy as np
import pytest
import tiny

CASES = Path(__file__).parents[1] / "cases"
EMBED = CASES / "embed"
ALONE = distributed.alone("cpu")
SHOP = [
    ("When do you open?", "At nine."),
    ("Is the kettle in stock?", "Yes, two are left."),
    ("Can I pay by card?", "Cards are fine."),
]


def examples(path, **options):
    return data.load(Embedding(train=(str(path),), **options), ALONE).train


def drawn(path, **options):
    """Each example of an epoch as its query, its positive and its negatives."""
    train = examples(path, **options)
    found = (train.draw(at, 8) for at in range(len(train)))
    return [(one.query.text, one.documents[0], *sorted(one.documents[1:])) for one in found]


def reranked(path, loss="softmax", **options):
    cfg = Reranking(train=(str(path),), loss=loss, **options)
    return groups.load(cfg, ALONE, losses.LOSSES[loss].needs, loss)[0]


def test_ms_swifts_label_says_whether_a_pair_is_positive(capsys):
    assert drawn(EMBED / "labelled-positives.jsonl") == [
        ("reset my password", 'Choose "Forgot password".', "We ship on Mondays."),
        ("delivery days", "We ship on Mondays.", "Gift cards never expire."),
    ]
    assert [group.labels for group in reranked(EMBED / "labelled-positives.jsonl")] == [[1, 0], [1, 0]]
    assert "warning" not in capsys.readouterr().out
    assert len(examples(EMBED / "labelled-positives.jsonl", accept=("swift-labels", "unread-fields"))) == 4


@pytest.mark.parametrize(
    "row",
    [
        {"query": "q", "pos": ["a", "b"], "neg": ["c"], "label": 0},
        {"anchor": "q", "positive": "a", "label": "contradiction"},
        {"anchor": "q", "positive": "a", "negative_1": "b", "negative_2": "c", "label": 0},
        {"anchor": "q", "positive": "a", "negative": "b", "weight": 0},
        json.loads((EMBED / "labelled-positives.jsonl").read_text().splitlines()[1])
        | {"negative_messages": [[{"role": "user", "content": "a"}]]},
    ],
)
def test_a_label_that_no_format_reads_is_refused(row, tmp_path):
    with pytest.raises(UserError, match="(label|weight) is not read"):
        examples(tiny.write(tmp_path / "rows", [row, row]))


def test_scores_need_a_threshold_wherever_they_would_count_as_positive(tmp_path):
    scores = EMBED / "similarity-scores.jsonl"
    lists = tiny.write(tmp_path / "lists", [{"query": "q", "docs": ["a", "b", "c"], "scores": [0.9, 0.1, 0]}])

    def mined(path):
        return next(
            mining.with_known_positives(groups.Groups(groups.read([str(path)], groups.Sources(), ALONE, "", "train")))
        )

    for path in (scores, lists):
        for use in (examples, reranked, mined):
            with pytest.raises(UserError, match=":1: the labels are scores.*--positive-above"):
                use(path)
    with pytest.raises(UserError, match="--positive-above"):
        examples(EMBED / "instruction-and-text.jsonl", dev=(str(scores),))
    assert drawn(scores, positive_above=0.05) == [("cat runs", "a cat runs"), ("red sun", "slow fish")]
    assert drawn(lists, positive_above=0.5) == [("q", "a", "b", "c")]
    assert [group.labels for group in reranked(scores, "bce")] == [[0.95], [0.04], [0.08]]
    (group,) = reranked(lists, positive_above=0.5)
    assert (group.labels, group.teacher) == ([0.9, 0, 0], [0.9, 0.1, 0])
    assert len(examples(scores, accept=("odd-labels",))) == 3


def test_classes_need_the_positive_one_named(tmp_path):
    numbered = EMBED / "three-classes.jsonl"
    rows = [json.loads(line) for line in numbered.open()]
    names = ["entailment", "neutral", "contradiction"]
    named = tiny.write(tmp_path / "named", [row | {"label": names[row["label"]]} for row in rows])
    for use in (examples, reranked, lambda path: reranked(path, "bce")):
        with pytest.raises(UserError, match=":2: the labels may be classes.*--positive-class"):
            use(numbered)
    expected = [("cat runs", "a cat moves", "the cat is red", "the cat sleeps")]
    assert drawn(numbered, positive_class="0") == drawn(named, positive_class="Entailment") == expected
    assert reranked(numbered, positive_class="0")[0].labels == [1, 0, 0]
    assert reranked(numbered, positive_above=0)[0].labels == [0, 2, 1]


def test_grades_need_no_flag_and_take_a_threshold(tmp_path):
    rows = [{"query": "q", "document": doc, "relevance": grade} for grade, doc in enumerate("abc")]
    assert drawn(tiny.write(tmp_path / "pairs", rows)) == [("q", "b", "a"), ("q", "c", "a")]
    (tmp_path / "qrels").write_text("1 0 d0 0\n1 0 d1 1\n1 0 d2 2\n")
    corpus = tiny.write(tmp_path / "corpus", [{"id": f"d{at}", "text": text} for at, text in enumerate("abc")])
    queries = tiny.write(tmp_path / "queries", [{"id": 1, "text": "q"}])
    beside = {"corpus": (str(corpus),), "queries": (str(queries),)}
    assert drawn(tmp_path / "qrels", **beside) == [("q", "b", "a"), ("q", "c", "a")]
    assert drawn(tmp_path / "qrels", positive_above=1, **beside) == [("q", "c", "a", "b")]


def test_llamaindex_has_queries_a_corpus_and_qrels_in_one_object(tmp_path, capsys):
    path = EMBED / "queries-corpus-relevant.json"
    assert drawn(path) == SHOP
    whole = json.loads(path.read_text()) | {"mode": "text"}
    whole["corpus"]["n3"] = "No query needs this."
    (tmp_path / "dev.json").write_text(json.dumps(whole))
    (dev,) = data.load(Embedding(train=(str(path),), dev=(str(tmp_path / "dev.json"),)), ALONE).dev.values()
    assert sorted(doc.id for doc in dev.corpus) == ["n0", "n1", "n2", "n3"]
    rows = examples(tmp_path / "dev.json").groups
    assert [doc.id for doc in mining.own_documents(rows)] == ["n0", "n1", "n2", "n3"]
    assert "not read" not in capsys.readouterr().out
    whole["relevant_docs"]["q1"] = ["n9"]
    with pytest.raises(UserError, match="the id n9 is not in the corpus"):
        examples(tiny.write(tmp_path / "stale.json", [whole]))


def test_gritlm_gives_each_text_with_its_instruction(tmp_path):
    path = EMBED / "instruction-and-text.jsonl"
    assert drawn(path) == [(*pair, "We are closed.") for pair in SHOP]
    assert examples(path).groups.instruction == "Find the reply:"
    with pytest.raises(UserError, match=":1: a positive has an instruction.*--document-prompt"):
        examples(tiny.write(tmp_path / "rows", [{"query": ["Find:", "q"], "pos": [["Represent:", "a"]]}]))


def test_a_file_of_ids_is_refused_and_a_few_codes_are_texts(tmp_path, capsys):
    ids = CASES / "rerank/ids-as-candidates.jsonl"
    with pytest.raises(UserError, match="look like ids.*--corpus.*--accept ids-as-texts"):
        reranked(ids)
    rows = [*tiny.groups(3), {"query": "six times seven", "pos": ["42"], "neg": ["41"]}]
    assert len(reranked(tiny.write(tmp_path / "rows", rows))) == 4
    assert "warning" not in capsys.readouterr().out
    assert reranked(ids, accept=("ids-as-texts",))[0].docs[0].text == "d1"


def test_a_reranker_refuses_to_leave_out_most_of_its_positives(tmp_path):
    path = tiny.write(tmp_path / "rows", [*tiny.groups(1), *({"query": word, "pos": ["a"]} for word in "xy")])
    with pytest.raises(UserError, match="2 queries lack .* and 1 are left: .*--accept left-out"):
        reranked(path)
    assert len(reranked(path, accept=("left-out",))) == 1


def test_an_embedders_epoch_has_every_pair_and_no_false_negative(tmp_path):
    pairs = [(f"class {at % 3}", f"text {at}") for at in range(20)]
    path = tiny.write(tmp_path / "pairs", [{"anchor": anchor, "positive": text} for anchor, text in pairs])
    train = examples(path)
    class_of = {text: anchor for anchor, text in pairs}
    seen = Counter()
    for batch in MegaBatchSampler(len(train), 8):
        contrast = training.Contrast([train.draw(at, 8, 0, 0) for at in batch])
        documents = [text.text for text in contrast.texts[len(batch) :]]
        for example, (own,), ignored in zip(contrast.examples, contrast.own, contrast.ignored, strict=True):
            seen[example.query.text, documents[own]] += 1
            negatives = {text for at, text in enumerate(documents) if at != own and at not in ignored}
            assert negatives == {text for text in documents if class_of[text] != example.query.text}
    assert seen == Counter(pairs)

    once = examples(path, one_positive=True)
    assert len(once) == 3
    assert len({once.draw(0, 8, 0, epoch).documents[0] for epoch in range(60)}) == 7


def test_banking77_as_classes_has_all_its_pairs(public):
    train = examples(public / "banking77/train.csv", columns=("anchor=category", "positive=text"))
    assert schedule.plan(len(train), {"batch_size": 64}).total_steps == 157
    assert len({train.draw(at, 8).documents[0] for at in range(len(train))}) == len(train) == 10_003


@pytest.mark.parametrize(("size", "epochs"), [(1, 3), (4, 1), (8, 2)])
def test_a_reranker_says_how_much_its_epochs_will_see(size, epochs, tmp_path, capsys):
    shapes = [(10, 30), (1, 2), (12, 1), (1, 20), (9, 0)]
    rows = [
        {
            "query": f"q {at}",
            "docs": [f"text {n}" for n in range(pos + neg)],
            "labels": [1] * pos + [0] * neg,
        }
        for at, (pos, neg) in enumerate(shapes)
    ]
    train = reranked(tiny.write(tmp_path / "rows", rows), "bce", group_size=size, epochs=epochs)
    counts = []
    for seed in range(60):
        draws = [
            groups.draw(group, size, 0, seed, at, epoch) for at, group in enumerate(train) for epoch in range(epochs)
        ]
        seen = {(one.query, *pair) for one in draws for pair in zip(one.docs, one.labels, strict=True)}
        counts.append((len(seen), sum(label for *_, label in seen)))
    pairs, positives = groups.expected_seen(train.sizes(), size, epochs)
    assert (pairs, positives) == pytest.approx(np.mean(counts, axis=0), abs=0.5)
    assert f"about {pairs:.0f} of the 86 pairs, and {positives:.0f} of the 33 positives" in capsys.readouterr().out


@pytest.mark.parametrize(
    "field", [{"similarity_score": 0.0}, {"relevant": False}, {"is_duplicate": 0}, {"gold_label": 0}]
)
@pytest.mark.parametrize("split", ["train", "score"])
def test_a_pair_with_a_verdict_under_another_name_is_not_taken_as_positive(field, split, tmp_path):
    path = tiny.write(tmp_path / "pairs.jsonl", [{"sentence1": "a cat", "sentence2": "the sun"} | field])
    with pytest.raises(UserError, match=f"{next(iter(field))} is not read"):
        data.read([str(path)], groups.Sources(), distributed.alone("cpu"), "data", split)


def test_a_teachers_whole_scores_are_no_grades(tmp_path):
    path = tiny.write(tmp_path / "lists.jsonl", [{"query": "a cat", "docs": ["a", "b", "c"], "scores": [9, 2, 1]}])
    with pytest.raises(UserError, match="--positive-above"):
        labels.refuse_unclear(data.read([str(path)], groups.Sources(), distributed.alone("cpu"), "data", "train"))
