"""Other tools' formats, and the way from a BEIR folder to mined rows."""

import contextlib
import functools
import json
from unittest.mock import patch

from engine import distributed
from engine.cli import plot
from engine.errors import UserError
from engine.rerank import evaluation, groups
from engine.rerank.inputs import InputBuilder
from engine.retrieval import mining
from engine.retrieval.groups import Group, Groups, Item

import numpy as np
import pytest
import rig
import tiny
from PIL import Image
from readers import plain, read


def turn(text, role="assistant"):
    return [{"role": role, "content": text}]


FORMS = {
    "FlagEmbedding": [{"query": "q", "pos": ["a"], "neg": ["b", "c"], "prompt": "Find"}],
    "Tevatron": [
        {
            "query_id": 1,
            "query": "q",
            "positive_passages": [{"docid": 7, "title": "", "text": "a"}],
            "negative_passages": [{"text": "b"}, {"text": "c"}],
        }
    ],
    "Tevatron ids": [
        {"query_id": 1, "query_text": "q", "positive_document_ids": [7], "negative_document_ids": ["8", 9.0]}
    ],
    "triplets": [{"anchor": "q", "positive": "a", "negative": doc} for doc in "bc"],
    "n-tuples": [{"anchor": "q", "positive": "a", "negative_1": "b", "negative_2": "c"}],
    "labelled pairs": [{"sentence1": "q", "sentence2": doc, "label": doc == "a"} for doc in "abc"],
    "ms-swift": [
        {"messages": turn("q", "user"), "positive_messages": [turn("a")], "negative_messages": [turn("b"), turn("c")]}
    ],
    "MS MARCO triples": [["q", "a", "b"], ["q", "a", "c"]],
}


@pytest.mark.parametrize("name", FORMS)
def test_recognised_by_content(name, tmp_path, capsys):
    corpus = tiny.write(tmp_path / "corpus", [{"docid": 7 + at, "text": text} for at, text in enumerate("abc")])
    assert plain(read(tiny.write(tmp_path / "data", FORMS[name]), corpus=(str(corpus),))) == [
        ("q", ["a", "b", "c"], [1, 0, 0])
    ]
    assert name in capsys.readouterr().out.splitlines()[0].rpartition(": ")[2]


def test_pictures_by_m_beir_and_ms_swift(tmp_path):
    Image.new("RGB", (9, 9), "red").save(tmp_path / "red.png")
    pool = tiny.write(
        tmp_path / "pool",
        [{"did": "8:1", "txt": None, "img_path": "red.png"}, {"did": "8:2", "txt": "b", "img_path": None}],
    )
    query = {
        "qid": "8:1",
        "query_txt": None,
        "query_img_path": "red.png",
        "query_modality": "image",
        "pos_cand_list": ["8:1"],
        "neg_cand_list": ["8:2"],
    }
    (tmp_path / "how.tsv").write_text(
        "query_modality\tcand_modality\tdataset\tdataset_id\tprompt_1\nimage\timage\tCIRR\t8\tFind its like.\n"
    )
    (group,) = read(
        tiny.write(tmp_path / "queries", [query]), corpus=(str(pool),), instructions=str(tmp_path / "how.tsv")
    )
    assert (
        group.instruction == "Find its like."
        and group.query.pictures == group.docs[0].pictures
        and group.docs[1].text == "b"
    )
    (tmp_path / "qrels").write_text("8:1 0 8:1 1\n")
    beside = {
        "corpus": (str(pool),),
        "queries": (str(tmp_path / "queries"),),
        "instructions": str(tmp_path / "how.tsv"),
    }
    assert read(tmp_path / "qrels", **beside)[0].instruction == "Find its like."
    swift = {
        "messages": turn("<image>q", "user"),
        "images": ["red.png"],
        "positive_messages": [turn("<image>")],
        "positive_images": [["red.png"]],
    }
    (other,) = read(tiny.write(tmp_path / "swift", [swift]))
    assert (other.query.text, other.query.pictures, other.docs[0].pictures) == ("q", *[group.query.pictures] * 2)


@pytest.fixture
def beir(tmp_path):
    (tmp_path / "qrels").mkdir()
    texts = ["red cat", "red cat", "red dog", "red fish", "blue moon", "green tree"]
    tiny.write(
        tmp_path / "corpus.jsonl", [{"_id": f"d{at}", "title": "", "text": text} for at, text in enumerate(texts)]
    )
    tiny.write(
        tmp_path / "queries.jsonl",
        [{"_id": 1, "text": "red cat", "metadata": {"d0": "secret"}}, {"_id": 2, "text": "blue"}],
    )
    (tmp_path / "qrels/train.tsv").write_text("query-id\tcorpus-id\tscore\n1\td0\t2\n2\td5\t1\n")
    (tmp_path / "run").write_text("1 Q0 d2 2 1.5 x\n1 Q0 d0 1 2.5 x\n1 Q0 d3 3 0.5 x\n2 Q0 d4 1 9 x\n")
    return tmp_path


def test_qrels_with_a_run_count_what_the_retriever_missed(beir):
    first, second = read(beir / "qrels/train.tsv", run=(str(beir / "run"),))
    assert plain([first]) == [("red cat", ["red cat", "red dog", "red fish"], [2, 0, 0])] and first.retriever == [
        2.5,
        1.5,
        0.5,
    ]
    assert (second.labels, second.missed) == ([0], [1])
    assert read(beir, split="train", run=(str(beir / "run"),))[1].labels == [0, 1]
    with pytest.raises(UserError, match="has no qrels/dev.tsv"):
        read(beir)


def test_mining_fusion_and_distillation(beir, model, tmp_path_factory):
    mine, qrels = {"recipe": "mine_negatives", "data": beir}, beir / "qrels/train.tsv"
    train = {"model": model("bert"), "train": beir / "taught"}
    earlier = tmp_path_factory.mktemp("mined") / "strict"
    earlier.write_text("earlier")
    (taught,) = rig.launch(2, mine | {"out": beir / "taught", "teacher": model("bert", seed=1), "margin": -99})
    bm25, windowed, strict, lists, fused, positives_only, dry, *distilled = rig.launch(
        1,
        mine | {"out": beir / "bm25", "window": (1, 4)},
        mine | {"out": beir / "windowed", "window": (3, 3), "run": beir / "run"},
        mine | {"out": earlier, "teacher": model("bert"), "margin": 99},
        mine | {"out": beir / "lists", "top_k": 1},
        {"recipe": "score_rerank", "model": model("bert"), "data": qrels, "run": beir / "run", "fuse": 1},
        train | {"train": beir},
        train | {"dry_run": True, "out": beir / "dry"},
        *(
            train | {"out": beir / loss, "loss": loss} | more
            for loss, more in (("kl", {"label_weight": 0.5}), ("margin-mse", {}), ("lambdaloss", {}))
        ),
        ok=False,
    )
    assert plain(read(bm25.out))[0] == (
        "red cat",
        ["red cat", "red dog", "red fish"],
        [2, 0, 0],
    )  # d1 repeats the positive
    assert plain(read(windowed.out)) == [("red cat", ["red cat", "red fish"], [2, 0])]
    assert all(len(group.teacher) == len(group.docs) > 1 for group in read(taught.out))
    assert strict.out.read_text() == "earlier" and "8 likely false negatives dropped" in strict.error
    assert [(group.labels, group.missed) for group in read(lists.out)] == [([2], []), ([0], [1])]
    assert json.loads(fused.output.splitlines()[-1])["AP"] == 0.5 and "mine_negatives" in positives_only.error
    assert "[CLS]red cat[SEP]red cat[SEP]" in dry.output and not dry.out.exists()
    assert all(rig.history(outcome.out)[0]["grad_norm"] > 0 for outcome in distilled)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("flagembedding/normal.jsonl", {}),
        ("flagembedding/prompt_based.jsonl", {}),
        ("sentence_transformers/stsb-en-train.csv", {}),
        ("sentence_transformers/otel_anchor_positive_negatives.json", {}),
        ("sentence_transformers/trecqa_pairs.csv", {}),
        ("tevatron/otel.converted.jsonl", {}),
        ("msmarco/triples.converted.tsv", {}),
        ("ms_swift/reranker.converted.jsonl", {}),
        ("beir/qrels/train.tsv", {}),
        (
            "trec/qrels_toy",
            {"run": "trec/toy.trec", "queries": "trec/queries_toy.jsonl", "corpus": "trec/docs_toy.jsonl"},
        ),
    ],
)
def test_real_samples(public, name, options):
    found = read(public / "formats" / name, **{key: (str(public / "formats" / path),) for key, path in options.items()})
    assert all(group.query.text and all(doc.text for doc in group.docs) for group in found)
    assert any(label > 0 for group in found for label in group.labels)
    assert all(group.teacher for group in found) == ("flagembedding" in name or "stsb" in name)


def test_fields_are_never_confused_or_dropped_in_silence(beir, capsys):
    Image.new("RGB", (9, 9)).save(beir / "a.png")
    queries = tiny.write(beir / "asked", [{"query_id": "q-1", "doc_id": 5, "question": "why", "answer": "secret"}])
    corpus = tiny.write(beir / "bodies", [{"id": 7, "title": "A", "body": "b"}])
    (beir / "judged.csv").write_text("q-1,7.0,1\n")
    assert plain(read(beir / "judged.csv", queries=(str(queries),), corpus=(str(corpus),))) == [("why", ["A b"], [1])]
    (beir / "flat.csv").write_text("query,title,document,image_path,label,note\nq,A,b,a.png,1,x\n")
    ((query, (doc,)),) = ((group.query, group.docs) for group in read(beir / "flat.csv"))
    assert (query.pictures, doc.text, len(doc.pictures)) == (
        (),
        "A b",
        1,
    ) and "not read: note" in capsys.readouterr().out
    (beir / "words.csv").write_text("a query,a document,yes\n")
    unknown = tiny.write(beir / "unknown", [{"query": "q", "docs": [{"page_content": "a"}]}])
    for path, columns, message in (
        (beir / "words.csv", (), "can't tell what the columns"),
        (unknown, (), "no text among the fields"),
        (beir / "flat.csv", ("label=lable",), "has no field 'lable'"),
    ):
        with pytest.raises(UserError, match=message):
            read(path, split="train", columns=columns)


def test_a_depth_ignores_the_labels_and_a_mined_negative_is_no_positive_by_id(tmp_path):
    sides = ({"pos": tiny.WORDS[:5], "neg": tiny.WORDS[5:]}, {"pos": tiny.WORDS[5:], "neg": tiny.WORDS[:5]})
    path = tiny.write(tmp_path / "rows", [{"query": "q"} | side for side in sides])
    first, second = Groups(groups.read([str(path)], groups.Sources(), distributed.alone("cpu"), "dev", "dev"), depth=5)
    assert first.docs == second.docs and len(first.missed) == first.labels.count(0) > 0
    judged = Group(Item("q"), [Item("body", (), "7")], [1])
    assert mining.with_window(judged, Group(Item("q"), [Item("title body", (), "7")], [0]), 1, 9).docs == judged.docs


def test_a_label_beside_a_positive_counts_and_a_text_like_a_list_stays_text(tmp_path, capsys):
    rows = [{"anchor": "q", "positive": doc, "label": label} for doc, label in (("a", 1), ("b", 0), ("b", 1))]
    assert plain(read(tiny.write(tmp_path / "pairs", rows))) == [("q", ["a", "b", "b"], [1, 0, 1])]
    assert "judged both positive and negative" in capsys.readouterr().out
    lists = tiny.write(tmp_path / "lists", [{"anchor": "q", "positive": "[1, 2]", "negative": "[]"}])
    assert plain(read(lists)) == [("q", ["[1, 2]", "[]"], [1, 0])]


def test_three_columns_of_ids_are_never_taken_for_qrels(tmp_path, capsys):
    files = {"corpus": "".join(f"{at}\tx\ty\tdoc {at}\n" for at in (10, 11, 12)), "queries": "1\twhy so\n2\thow so\n"}
    files |= {"triples": "1\t10\t11\n1\t10\t12\n", "ranks": "1\t12\t1\n1\t11\t2\n1\t10\t3\n"}
    files |= {"qrels": "1\t10\t1\n2\t11\t1\n", "named": "qid,docid,rank,score\n1,12,1,0.5\n1,10,2,0.25\n"}
    files |= {"stale": "1 Q0 10 1 2 x\n1 Q0 99 2 1 x\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    beside = {name: (str(tmp_path / name),) for name in ("corpus", "queries")}
    beside["columns"] = ("corpus.id=1", "corpus.text=4")
    assert plain(read(tmp_path / "triples", **beside)) == [("why so", ["doc 10", "doc 11", "doc 12"], [1, 0, 0])]
    with pytest.raises(UserError, match="ranks:3: the third column may be a grade, a rank or an id"):
        read(tmp_path / "ranks", **beside)
    ranked, unranked = read(tmp_path / "qrels", run=(str(tmp_path / "ranks"),), **beside)
    assert (ranked.labels, unranked.missed) == ([0, 0, 1], [1]) and "lacks a judged query" in capsys.readouterr().out
    (named,) = read(tmp_path / "named", split="score", **beside)
    assert (named.labels, named.retriever) == ([0, 0], [0.5, 0.25])
    with pytest.raises(UserError, match="stale:2: the id 99 is not in the corpus"):
        read(tmp_path / "qrels", run=(str(tmp_path / "stale"),), **beside)
    with pytest.raises(UserError, match="goes with qrels, and the rows list their own"):
        read(tmp_path / "triples", split="score", run=(str(tmp_path / "ranks"),), **beside)


def test_mining_knows_the_positives_of_a_querys_other_rows_and_takes_no_empty_document(tmp_path):
    path = tiny.write(tmp_path / "rows", [{"query": "cat", "pos": [text]} for text in ("cat runs", "cat eats")])
    rows = Groups(groups.read([str(path)], groups.Sources(), distributed.alone("cpu"), "data", "train"))
    bm25 = mining.Bm25([Item(text) for text in ("cat runs", "cat eats", "cat naps", "")])
    for group in mining.with_known_positives(rows):
        assert mining.training_row(mining.with_window(group, bm25(group, 4), 1, 4))["neg"] == ["cat naps"]
    with pytest.raises(UserError, match="no word in the corpus"):
        mining.Bm25([Item("the")])


def test_a_group_of_one_is_drawn_from_all_candidates():
    group = Group(Item("q"), [Item("a"), Item("b")], [1, 0])
    assert {groups.draw(group, 1, 0, epoch).labels[0] for epoch in range(20)} == {0, 1}


@contextlib.contextmanager
def counting_queries(fail_at=None):
    """How many queries each rank encodes; or a failure on every rank when so many have been scored."""
    counts = [0]
    encode, add = InputBuilder.encode, evaluation.Metrics.add

    def counted(builder, group):
        counts[0] += 1
        return encode(builder, group)

    def failing(metrics, group, scores):
        if metrics.counts["queries"] == fail_at:
            raise UserError("a failure midway")
        add(metrics, group, scores)

    with patch.object(InputBuilder, "encode", counted), patch.object(evaluation.Metrics, "add", failing):
        yield counts
    counts[:] = distributed.start().gather(counts[0])


def test_scoring_uses_every_rank_and_loses_no_file(model, tmp_path):
    data = tiny.write(
        tmp_path / "data", [{"query": f"{word} runs", "pos": ["cat"], "neg": ["dog"]} for word in "abcdef"]
    )
    before = data.read_text()
    for name in ("run", "qrels"):
        (tmp_path / name).write_text("earlier")
    (tmp_path / "link").symlink_to(tmp_path / "new/run")
    score = {"recipe": "score_rerank", "model": model("bert"), "data": data}
    outputs = {"out": tmp_path / "run", "qrels_out": tmp_path / "qrels"}
    unlabelled = tiny.write(tmp_path / "unlabelled", [{"query": "q", "docs": ["a"]}])
    shared, failed, same, over_input, no_labels = rig.launch(
        2,
        score | {"out": tmp_path / "link", "patches": counting_queries},
        score | outputs | {"patches": functools.partial(counting_queries, 3)},
        score | outputs | {"out": tmp_path / "new/../qrels"},
        score | {"out": data},
        score | outputs | {"data": unlabelled},
        ok=False,
    )
    assert shared.seen == [3, 3]
    assert (tmp_path / "link").is_symlink() and len((tmp_path / "new/run").read_text().splitlines()) == 12
    assert "midway" in failed.error and "each needs a file of its own" in same.error
    assert "one of the input files" in over_input.error and "would be empty" in no_labels.error
    assert [path.read_text() for path in (*outputs.values(), data)] == ["earlier", "earlier", before]
    assert not list(tmp_path.glob(".*"))


def test_a_plots_running_mean_and_outline():
    values = np.random.default_rng(0).random(10_000)
    expected = [values[max(0, at - 9) : at + 1].mean() for at in range(len(values))]
    assert plot.running_mean(values, 10) == pytest.approx(expected)
    values[4321] = 50
    steps, kept = plot._outline(np.arange(len(values)), values)
    assert len(steps) < len(values) / 2 and kept[steps == 4321] == 50
