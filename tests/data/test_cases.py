"""Kinds of reranking and labelled files that people bring, each with its right reading. The inputs are in cases/."""

import io
import json
import shutil
import zipfile
from pathlib import Path

from engine import distributed
from engine.config import Reading
from engine.data import sets
from engine.errors import UserError
from engine.prompts import data
from engine.rerank import groups
from engine.retrieval import mining, reading, trec
from engine.retrieval.groups import Group, Groups, Item

import pyarrow
import pyarrow.parquet
import pytest
import tiny
from PIL import Image
from readers import plain, read

CASES = Path(__file__).parents[1] / "cases"
RERANK = CASES / "rerank"
WORLD = distributed.alone("cpu")
BEES, WASPS, TRAM = "Bees make honey from nectar.", "Wasps build paper nests.", "The tram leaves at nine."
FERRIES = "Ferries stop in a storm."
CORPUS = (str(RERANK / "beir-with-backup/corpus.jsonl"),)


def indexed(path, split="train", **options):
    return groups.read([str(path)], groups.Sources(**options), WORLD, "data", split)


def parquet(path, rows, **features):
    notes = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows).replace_schema_metadata(notes), path)
    return path


def named_classes(*names):
    return {"_type": "ClassLabel", "names": names}


@pytest.mark.parametrize(
    ("name", "docs", "labels", "teacher"),
    [
        ("mined-labelled-list.jsonl", [BEES, WASPS, TRAM], [1, 0, 0], None),
        ("mined-labelled-list-named-positive.jsonl", [BEES, WASPS, TRAM], [1, 0, 0], None),
        ("mined-triplet-scores.jsonl", [BEES, WASPS], [1, 0], [0.91, 0.42]),
        ("tevatron-teacher-scores.jsonl", [BEES, WASPS], [1, 0], [8.5, -2]),
        ("hits.jsonl", [BEES, WASPS], [1, 0], None),
        ("class-names.parquet", [BEES, WASPS], [1, 0], None),
    ],
)
def test_labels_and_a_teachers_scores(name, docs, labels, teacher, capsys):
    (group,) = read(RERANK / name)
    assert plain([group]) == [("what do bees make", docs, labels)]
    assert group.teacher == teacher
    assert "warning" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("columns", [("anchor", "positive"), ("question", "answer")])
def test_all_that_the_real_miner_writes(columns, model, tmp_path):
    import datasets
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.util import mine_hard_negatives

    answers = {"what do bees make": BEES, "what do wasps build": WASPS, "when is the tram": TRAM, "ferries": FERRIES}
    pairs = datasets.Dataset.from_dict(dict(zip(columns, (list(answers), list(answers.values())), strict=True)))
    embedder = SentenceTransformer(str(model("bert")), device="cpu")
    for form in ("triplet", "n-tuple", "labeled-pair", "labeled-list"):
        for scored in (False, True):
            options = {"output_format": form, "output_scores": scored, "num_negatives": 2, "range_max": 2}
            path = tmp_path / f"{form}-{scored}.parquet"
            mine_hard_negatives(pairs, embedder, verbose=False, **options).to_parquet(path)
            found = read(path)
            assert {group.query.text for group in found} == set(answers), options
            assert all(bool(group.teacher) == scored and len(group.docs) > 1 for group in found), options
            if (form, scored) != ("labeled-pair", True):  # which holds scores, and no word of what is positive
                for group in found:
                    assert group.labels == [doc.text == answers[group.query.text] for doc in group.docs], options


def test_a_teachers_scores_aside_count_only_under_a_loss_that_uses_them(tmp_path):
    row = json.loads((RERANK / "mined-triplet-scores.jsonl").read_text())
    first, second = (indexed(tiny.write(tmp_path / f"{n}", [row | {"scores": [n, 0]}])) for n in (1, 2))
    del row["scores"]
    assert first.fingerprint == second.fingerprint == indexed(tiny.write(tmp_path / "bare", [row])).fingerprint
    taught = {groups._usable(rows, reading.HAS_TEACHER, "kl").fingerprint for rows in (first, second)}
    assert len(taught) == 2


def test_tevatrons_input_for_reranking_has_a_retrievers_scores_and_no_labels():
    (group,) = read(RERANK / "tevatron-rerank-input.jsonl", split="score")
    assert (group.labels, group.retriever, group.teacher) == ([0, 0], [14.2, 3.1], None)


def test_classes_that_say_nothing_of_relevance_are_shown(tmp_path):
    rows = [{"query": "q", "document": doc, "label": label} for label, doc in enumerate("ab")]
    path = parquet(tmp_path / "rows", rows, label=named_classes("exact", "substitute"))
    with pytest.raises(UserError, match="which of the classes exact, substitute are relevant"):
        read(path)
    assert read(path, raw_values=True)[0].labels == [0, 1]
    assert read(parquet(path, rows, label=named_classes("not_duplicate", "duplicate")))[0].labels == [0, 1]


def test_a_folder_of_parts_is_read_whole():
    assert [group.docs[0].text for group in read(RERANK / "folder-of-parts", split="train")] == [TRAM, BEES]


def test_a_backup_is_not_the_corpus_in_a_folder_or_a_zip(tmp_path, capsys):
    archive = shutil.make_archive(tmp_path / "beir", "zip", RERANK, "beir-with-backup")
    with zipfile.ZipFile(archive, "a") as packed:
        for name in (".DS_Store", "__MACOSX/._beir-with-backup", "README.md"):
            packed.writestr(name, "no rows")
    for source in (RERANK / "beir-with-backup", archive):
        assert [docs for _, docs, _ in plain(read(source, split="train"))] == [[BEES, WASPS], [TRAM, FERRIES]]
        assert "corpus.bak.jsonl" in capsys.readouterr().out.partition("left out")[2]


def test_candidates_given_as_ids_are_looked_up(tmp_path):
    expected = [("what do bees make", [BEES, WASPS, FERRIES], [1, 0, 0])]
    assert plain(read(RERANK / "ids-as-candidates.jsonl", corpus=CORPUS)) == expected
    objects = {"query": "what do bees make", "docs": [{"id": f"d{n}"} for n in (1, 2, 4)], "labels": [1, 0, 0]}
    assert plain(read(tiny.write(tmp_path / "objects", [objects]), corpus=CORPUS)) == expected
    with pytest.raises(UserError, match="the id d9 is not in the corpus"):
        read(tiny.write(tmp_path / "stale", [{"query": "q", "pos": ["d1"], "neg": ["d9"]}]), corpus=CORPUS)


def test_an_empty_run_is_refused():
    with pytest.raises(UserError, match="empty.trec has no rows"):
        read(RERANK / "beir-with-backup/qrels/train.tsv", run=(str(RERANK / "empty.trec"),), split="score")


def mined(folder, depth):
    (group,) = mining.with_known_positives(Groups(indexed(folder)))
    corpus = groups.read_corpus(mining.corpus([str(folder)], groups.Sources()), groups.Sources(), WORLD)
    return group, mining.Bm25(corpus)(group, depth)


def test_a_querys_own_entry_is_no_candidate_but_a_stranger_with_its_id_is(tmp_path):
    group, ranked = mined(RERANK / "query-in-corpus", 2)
    assert [doc.id for doc in ranked.docs] == ["2", "3"]
    listed = Group(group.query, [Item("A title " + group.query.text, (), "1"), Item(TRAM, (), "1")], [0, 0])
    assert [doc.text for doc in mining.with_window(group, listed, 1, 2).docs[1:]] == [TRAM]
    (tmp_path / "run").write_text("1 Q0 1 1 9 x\n1 Q0 2 2 8 x\n1 Q0 3 3 7 x\n")
    (scored,) = read(RERANK / "query-in-corpus/qrels/train.tsv", run=(str(tmp_path / "run"),), split="score")
    assert ([doc.id for doc in scored.docs], scored.labels, scored.retriever) == (["2", "3"], [1, 0], [8, 7])


@pytest.mark.parametrize(
    ("content", "run"),
    [
        ("1 0 2 1\n1 0 1 0\n", None),
        ("1 0 2 1\n", "1 Q0 2 1 9 x\n1 Q0 1 2 8 x\n"),
        ('{"query": "1", "pos": ["2"], "neg": ["1"]}\n', None),
        ('{"query_id": 1, "positive_document_ids": [2], "negative_document_ids": [1]}\n', None),
    ],
    ids=["qrels", "run", "bare ids", "Tevatron"],
)
def test_queries_and_documents_that_are_numbered_alike_stay_apart(content, run, tmp_path):
    stranger = "Wasps are often taken for bees"
    (tmp_path / "corpus.tsv").write_text(f"1\t{stranger}\n2\t{BEES}\n")
    (tmp_path / "queries.tsv").write_text("1\tbees\n2\tthe tram\n")
    (tmp_path / "rows").write_text(content)
    (tmp_path / "run").write_text(run or "")
    beside = {kind: (str(tmp_path / f"{kind}.tsv"),) for kind in ("corpus", "queries")}
    (group,) = read(tmp_path / "rows", run=(str(tmp_path / "run"),) if run else (), **beside)
    assert plain([group]) == [("bees", [BEES, stranger], [1, 0])]
    assert mining.with_window(group, group, 1, 2).docs == group.docs
    assert trec.Lines()(group, [2, 1])[1] == "1 0 2 1\n1 0 1 0\n"


def test_bm25_finds_words_that_no_space_sets_apart():
    _, ranked = mined(RERANK / "chinese", 1)
    assert [doc.id for doc in ranked.docs] == ["d4"]
    assert ranked.retriever[0] > 0
    japanese = mining.Bm25([Item("電車は九時に出ます。"), Item("ミツバチはGPUで蜜を作る。")])
    for query in ("ミツバチとは", "gpu"):
        assert japanese(Group(Item(query), [], []), 1).docs == [japanese.corpus[1]]


def test_rows_that_share_a_query_are_mined_once(tmp_path):
    rows = [{"query": query, "pos": [text]} for query, text in ("qa", "rb", "qc", "qa")]
    merged = mining.with_known_positives(Groups(indexed(tiny.write(tmp_path / "rows", rows))))
    assert plain(merged) == [("q", ["a", "c"], [1, 1]), ("r", ["b"], [1])]


def test_rows_that_each_number_their_documents_share_no_positive(tmp_path):
    rows = [{"query": query, "pos": [{"id": 1, "text": text}]} for query, text in (("bees", BEES), ("tram", TRAM))]
    found = Groups(indexed(tiny.write(tmp_path / "rows", rows)))
    ranked = mining.Bm25(mining.own_documents(found))(found[0], 2)
    assert plain([ranked]) == [("bees", [BEES, TRAM], [1, 0])]


def test_a_run_that_is_not_used_is_still_an_input():
    run = str(RERANK / "empty.trec")
    with pytest.raises(UserError, match="is one of the input files"):
        indexed(RERANK / "hits.jsonl", "train", run=(run,)).refuse_overwriting(run)


def test_a_runs_ids_never_collide():
    docs = [Item("x", (), name) for name in ("7", "7", "7-2", "missed-0")]
    _, qrels = trec.Lines()(Group(Item("q", (), "7"), docs, [1, 0, 0, 0], missed=[1]), [4, 3, 2, 1])
    assert len({line.split()[2] for line in qrels.splitlines()}) == 5


def test_mtebs_folder_with_top_ranked(tmp_path):
    tables = {
        "corpus": [{"_id": f"d{at}", "title": "", "text": text} for at, text in enumerate((BEES, WASPS, TRAM))],
        "queries": [{"_id": "q", "text": "bees"}],
        "data": [{"query-id": "q", "corpus-id": name, "score": 1} for name in ("d0", "d2")],
        "top_ranked": [{"query-id": "q", "corpus-ids": ["d0", "d1"]}],
    }
    for name, rows in tables.items():
        parquet(tmp_path / name / "test-00000-of-00001.parquet", rows)
    parquet(tmp_path / "queries/dev-00000-of-00001.parquet", [{"_id": "q", "text": "another split's"}])
    (group,) = read(tmp_path, split="score")
    assert plain([group]) == [("bees", [BEES, WASPS], [1, 0])]
    assert (group.missed, group.retriever) == ([1], None)


def test_pictures_inside_parquet(tmp_path):
    def picture(width):
        Image.new("RGB", (width, 9)).save(content := io.BytesIO(), "PNG")
        return {"bytes": content.getvalue(), "path": "gone.png"}

    pairs = [{"query": "q", "image": picture(width), "label": width == 10} for width in (10, 11)]
    triplet = [{"anchor": "q", "positive": picture(10), "negative": picture(11)}]
    for name, rows in (("pairs", pairs), ("triplet", triplet)):
        (group,) = read(parquet(tmp_path / name, rows))
        assert ([doc.pictures[0].width for doc in group.docs], group.labels) == ([10, 11], [1, 0])


def test_ms_swifts_system_message_for_each_document(tmp_path):
    def row(*systems):
        docs = [[{"role": "system", "content": text}, {"role": "assistant", "content": "d"}] for text in systems]
        query = [{"role": "system", "content": "General"}, {"role": "user", "content": "q"}]
        return {"messages": query, "positive_messages": docs}

    assert read(tiny.write(tmp_path / "rows", [row("By date", "By date")]))[0].instruction == "By date"
    with pytest.raises(UserError, match="system messages differ"):
        read(tiny.write(tmp_path / "rows", [row("By date", "By place")]))


def labelled(path, train=None, **options):
    return sets.read(
        [str(CASES / "labels" / path)],
        Reading(**options),
        WORLD,
        data.data_format(train),
        "data",
        "dev" if train else "train",
    )


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("letter-case.csv", ["negative", "positive"]),
        ("class-names.parquet", ["negative", "positive"]),
        ("superscript.csv", ["²", "1"]),
        ("wrapped.json", ["bad", "good"]),
    ],
)
def test_two_classes(name, classes):
    rows = labelled(name)
    assert rows.facts["classes"] == sorted(classes)
    assert [row["label"] for row in rows] == classes[::-1] * 2


def test_raw_values_and_bare_numbers_beside_named_classes(tmp_path):
    assert labelled("class-names.parquet", raw_values=True).facts["classes"] == ["0", "1"]
    assert len(labelled("letter-case.csv", raw_values=True).facts["classes"]) == 4
    train = labelled("class-names.parquet")
    dev = tiny.write(tmp_path / "dev", [{"text": "a", "label": 1}, {"text": "b", "label": "NEGATIVE"}])
    assert [row["label"] for row in labelled(dev, train)] == ["positive", "negative"]
    assert data._label_words(train.facts["classes"], ["1=good", "0=bad"]) == ["bad", "good"]


def test_minus_one_is_no_label_or_a_class(tmp_path):
    with pytest.raises(UserError, match="unlabelled.jsonl:5: the label is -1, which means that the row has none"):
        labelled("unlabelled.jsonl")
    assert labelled("unlabelled.jsonl", skip_bad_rows=True).facts["classes"] == ["0", "1"]
    assert labelled("unlabelled.jsonl", raw_values=True).facts["classes"] == ["-1", "0", "1"]
    for classes in (["-1", "1"], ["-1", "0", "1"]):
        path = tiny.write(tmp_path / "rows", [{"text": "a", "label": int(label)} for label in classes * 2])
        assert labelled(path).facts["classes"] == classes
    stars = tiny.write(tmp_path / "stars", [{"text": "a", "label": label} for label in (1, 2, 3, -1)])
    assert labelled(stars, skip_bad_rows=True).facts["classes"] == ["1", "2", "3"]


def test_a_cut_emoji_is_no_fault_of_the_encoding(tmp_path):
    (tmp_path / "rows").write_text('{"text": "a", "label": 0}\n{"text": "b \\ud83d", "label": 1}\n')
    with pytest.raises(UserError, match="rows:2: the row holds half a character") as refusal:
        labelled(tmp_path / "rows")
    assert "--skip-bad-rows" in str(refusal.value) and "--encoding" not in str(refusal.value)


def test_another_encoding_is_named_and_never_guessed():
    with pytest.raises(UserError, match="--encoding") as refusal:
        labelled("windows-1252.csv")
    assert "--skip-bad-rows" not in str(refusal.value)
    assert labelled("windows-1252.csv", encoding="cp1252")[0]["texts"] == ["un café très bon"]
    with pytest.raises(UserError, match="--encoding ansi is unknown"):
        Reading(encoding="ansi")
