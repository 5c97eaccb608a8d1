"""Containers, folders, globs and the hub, under any format; the index on several cores; a row format of one's own."""

import json
import multiprocessing
import os
import runpy
import time
import zipfile
from pathlib import Path

from engine import distributed
from engine.config import Reading
from engine.data import index, jsons, parallel
from engine.errors import UserError
from engine.rerank import groups

import openpyxl
import psutil
import pyarrow
import pyarrow.feather
import pytest
import rig
import tiny
from readers import EXPECTED, HEADER, PAIRS, RECORDS, folder_of, lines, plain, read, records, table, texts
from xopen import xopen

CASES = Path(__file__).parents[1] / "cases/containers"


@pytest.mark.parametrize("kind", ["gz", "bz2", "xz", "zst"])
def test_compressed_files_are_read_by_content_and_a_cut_one_is_refused(kind, tmp_path):
    with xopen(tmp_path / "rows.csv.gz", "wb", format=kind, threads=0) as file:
        file.write(table([HEADER, *PAIRS]).encode("utf-16"))
    assert plain(read(tmp_path / "rows.csv.gz")) == EXPECTED
    (tmp_path / "cut").write_bytes((tmp_path / "rows.csv.gz").read_bytes()[:-12])
    with pytest.raises(UserError, match="cut can't be read"):
        read(tmp_path / "cut", skip_bad_rows=True)


def test_arrow_a_zip_and_a_workbook(tmp_path, capsys):
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(RECORDS), tmp_path / "rows.arrow")
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
        archive.writestr("rows.jsonl", lines(RECORDS))
    workbook = openpyxl.Workbook()
    workbook.active.append(["Some notes"])
    sheet = workbook.create_sheet("Pairs")
    for row in ([], HEADER, *PAIRS[:3], ("q 2", 12, 0)):
        sheet.append([None, *row])
    workbook.save(tmp_path / "rows.xlsx")
    for name in ("rows.arrow", "rows.zip", "rows.xlsx"):
        assert plain(read(tmp_path / name)) == EXPECTED
    assert "only Pairs is read" in capsys.readouterr().out
    sheet.append([None, "q", "no label"])
    workbook.save(tmp_path / "rows.xlsx")
    with pytest.raises(UserError, match="rows.xlsx:7: label must be"):
        read(tmp_path / "rows.xlsx")


@pytest.mark.parametrize("indent", [None, 1])
def test_json_is_streamed_whatever_wraps_it(indent, tmp_path, monkeypatch):
    monkeypatch.setattr(jsons, "_CHUNK", 64)
    for name, value in (("list", RECORDS), ("wrapped", {"about": {"v": 1}, "data": RECORDS, "count": 4})):
        (tmp_path / name).write_text(json.dumps(value, indent=indent))
        assert plain(read(tmp_path / name)) == EXPECTED
        (tmp_path / name).write_text(json.dumps(value, indent=indent)[:-1])
        with pytest.raises(UserError, match="not valid JSON"):
            read(tmp_path / name)
    row = {"text": "a", "data": [{"text": "b"}]}
    assert list(records(tiny.write(tmp_path / "row", [row]))) == [row]


def test_parquets_added_nulls_are_dropped():
    assert records(CASES / "two-tools.parquet").fingerprint == records(CASES / "two-tools.jsonl").fingerprint
    assert records(CASES / "two-tools.parquet", raw_values=True)[0]["messages"][0]["tool_calls"] is None


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("rows.parquet", (CASES / "not-downloaded.parquet").read_text(), "Git LFS pointer"),
        ("rows.zip", (CASES / "not-downloaded.parquet").read_text(), "Git LFS pointer"),
        ("notes.md", "# Bees\n\nThey make honey, and wax.\n", "is a document"),
        ("rows.csv", "<!DOCTYPE html>\n<html>Sign in, please</html>\n", "is a web page"),
        ("NOTES", "Bees make honey, and wax.\nAnts dig, all day.\n", "looks like prose"),
        ("rows.txt", "```\na text\n```\n", "code fence"),
        ("rows.json", '{"text":{"0":"a","1":"b"}}', "orient='records'"),
    ],
)
def test_what_holds_no_rows_is_refused(name, content, cause, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=cause):
        records(tmp_path / name, skip_bad_rows=True)


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="is a pipe"):
        records(tmp_path / "pipe")


def test_an_unknown_header_is_no_row_and_a_short_first_row_is_no_header(tmp_path):
    assert list(records(CASES / "unknown-header.csv")[0]) == ["customer_message", "agent_reply"]
    mapped = records(CASES / "unknown-header.csv", columns=("prompt=Customer message", "completion=2"))
    assert [row["prompt"] for row in mapped] == ["Where is my parcel?", "Can I pay later?"]
    (tmp_path / "rows.csv").write_text("Great fun,good\nIt is much too long.,bad\nI liked it a lot.,good\n")
    assert len(records(tmp_path / "rows.csv")) == 3


def test_a_folder_gives_its_split_and_names_what_is_left_out(tmp_path, capsys):
    others = ("test.jsonl", "train-1.bak.jsonl", "train-1.csv", "script.py")
    folder = folder_of(tmp_path, "train-1.jsonl", "train-2.jsonl", "val.jsonl", "README.md", *others)
    assert texts(folder) == ["train-1.jsonl", "train-2.jsonl"]
    assert f"left out: {', '.join(sorted([*others, 'val.jsonl']))}\n" in capsys.readouterr().out
    assert texts(folder, split="dev") == ["val.jsonl"]
    assert texts(f"hf:{folder}:test") == ["test.jsonl"]
    assert len(texts(folder_of(folder, "train-3.jsonl"))) == 3  # the cache notices a new file
    with pytest.raises(UserError, match="can't tell what to read .* de/train.jsonl, en/train.jsonl"):
        texts(folder_of(tmp_path / "configs", "en/train.jsonl", "de/train.jsonl", "README.md"))


def test_a_folders_test_split_and_backups_are_not_trained_on(tmp_path, capsys):
    folder = folder_of(tmp_path, "data.jsonl", "license_questions.jsonl", "data_backup_2024.jsonl", "test.jsonl")
    assert texts(folder) == ["data.jsonl", "license_questions.jsonl"]
    assert "left out: data_backup_2024.jsonl, test.jsonl\n" in capsys.readouterr().out
    assert texts(folder, split="score") == ["test.jsonl"]


@pytest.mark.parametrize(
    ("names", "doubt"),
    [
        (["testing.jsonl", "deployment.jsonl", "security.jsonl"], "loose-names"),
        (["train.jsonl", "blood_test.jsonl"], "loose-names"),
        (["data.jsonl", "reviews_test.jsonl"], "loose-names"),
        (["imdb.jsonl", "reviews_test.jsonl"], "loose-names"),
        (["reviews_all.jsonl", "tweets.jsonl", "reviews_test.jsonl"], "loose-names"),
        (["reviews_train.jsonl", "reviews_holdout.jsonl"], "loose-names"),
        (["part (1).jsonl", "part (2).jsonl", "weight_training.jsonl"], "loose-names"),
        (["cloud_backup.jsonl", "email.jsonl"], "left-out"),
        (["train.jsonl", "old/b.jsonl"], "left-out"),
        (["train.jsonl", "train_v1_old.jsonl"], "left-out"),
    ],
)
@pytest.mark.parametrize("split", ["train", "score"])
def test_a_subject_is_not_taken_for_a_split_or_a_backup(names, doubt, split, tmp_path):
    with pytest.raises(UserError, match=f"--accept {doubt}"):
        texts(folder_of(tmp_path, *names), split=split)


def test_a_name_that_starts_with_its_split_is_one(tmp_path):
    assert texts(folder_of(tmp_path, "train.jsonl", "dev_matched.jsonl"), split="dev") == ["dev_matched.jsonl"]


def test_a_stored_runs_folder_is_read_as_datasets_reads_it(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = folder_of(tmp_path / "parts", "train-part1.jsonl", "part2.jsonl")
    assert texts(folder, datasets_folders=True) == ["train-part1.jsonl"]
    assert texts(folder) == ["part2.jsonl", "train-part1.jsonl"]


def test_a_second_list_in_a_wrapper_and_a_folder_in_a_glob_are_left_out_only_on_request(tmp_path, capsys):
    (tmp_path / "rows.json").write_text(json.dumps({"test": [{"text": "a"}], "data": [{"text": "b"}]}))
    folder_of(tmp_path, "more/rows.jsonl")
    for source in ("rows.json", "m*"):
        with pytest.raises(UserError, match="--accept left-out"):
            texts(tmp_path / source)
    assert texts(tmp_path / "[mr]*", accept=("left-out",)) == ["b"]
    output = capsys.readouterr().out
    assert "the list 'test' beside the rows is not read" in output and f"left out: {tmp_path / 'more'}" in output


def test_a_glob_and_each_rows_source(tmp_path):
    folder_of(tmp_path, "b/x.jsonl", "a/x.jsonl", "lone.jsonl")
    rows = records(tmp_path / "lone.jsonl", tmp_path / "*/x.jsonl")
    assert ([row["text"] for row in rows], rows.files.tolist()) == (["lone.jsonl", "a/x.jsonl", "b/x.jsonl"], [0, 1, 1])
    folder_of(tmp_path, "c/x.jsonl")
    assert len(records(tmp_path / "lone.jsonl", tmp_path / "*/x.jsonl")) == 4
    with pytest.raises(UserError, match="No such file"):
        records(tmp_path / "*.csv")


def test_joined_and_judged_groups_know_their_source(tmp_path):
    paths = [tiny.write(tmp_path / "pairs", RECORDS), CASES.parent / "rerank/beir-with-backup"]
    paths.append(tiny.write(tmp_path / "lists", tiny.groups(1)))
    rows = groups.read(list(map(str, paths)), groups.Sources(), distributed.alone("cpu"), "train", "train")
    assert rows.files.tolist() == [2, 0, 0, 1, 1]
    assert groups.Groups(rows, rows.files.argsort()[:3]).files.tolist() == [0, 0, 1]


def test_a_hub_data_set_with_a_config_and_a_missing_network(tmp_path, monkeypatch):
    import datasets

    for config in ("en", "de"):
        folder_of(tmp_path / config, "train.jsonl", "test.jsonl")
    load = datasets.load_dataset

    def hub(name, config):
        if name != "team/set":
            raise ConnectionError(f"Couldn't reach '{name}' on the Hub")
        return load(str(tmp_path / config), cache_dir=tmp_path / "cache")

    monkeypatch.setattr(datasets, "load_dataset", hub)
    assert texts("hf:team/set:de:") == ["train.jsonl"]
    assert texts("hf:team/set:de:test") == ["test.jsonl"]
    with pytest.raises(UserError, match="has the splits train, test: name one as hf:team/set:de:SPLIT"):
        texts("hf:team/set:de:", split="dev")
    with pytest.raises(UserError, match="the network can't reach the hub"):
        texts("hf:team/other")


def test_several_cores_give_what_one_gives(tmp_path, monkeypatch, capsys):
    rows = [{"query": f"q{at}", "pos": ["a"], "neg": [f"b {at}"]} for at in range(2500)]
    rows += [{"anchor": f"t{at % 1200}", "positive": "a", "negative": f"b {at}"} for at in range(2400)]
    rows[2001] |= {"neg": ["a"]}
    rows[2002] |= {"hint": "x", "Wie": "How"}
    options = groups.Sources(skip_bad_rows=True, columns=("instruction=wie",))
    found = []
    for cores in (1, 2):
        monkeypatch.setattr(parallel, "usable_cores", lambda cores=cores: cores)
        path = str(tiny.write(tmp_path / "rows", rows))
        built = groups.read([path], options, distributed.alone("cpu"), "train", "train")
        found.append((built.facts, built.tags.tolist(), built.keys.tolist(), capsys.readouterr().out))
    assert found[0] == found[1]
    assert len(built) == 3699
    assert ":2002: one document is both" in found[1][-1] and ":2003: not read: hint" in found[1][-1]
    assert set(parallel.ordered_map(lambda _: os.getpid(), range(1500))) > {os.getpid()}


def test_workers_end_with_a_killed_reader(monkeypatch):
    monkeypatch.setattr(parallel, "usable_cores", lambda: 2)
    context = multiprocessing.get_context("fork")
    has_workers = context.Event()

    def read_and_wait():
        for pid in parallel.ordered_map(lambda _: os.getpid(), range(10_000)):
            if pid != os.getpid():
                has_workers.set()
                time.sleep(600)

    reader = context.Process(target=read_and_wait)
    reader.start()
    has_workers.wait(60)
    workers = psutil.Process(reader.pid).children()
    reader.kill()
    assert len(workers) == 2
    rig.wait_for(lambda: not rig.alive(workers), 60)


def test_a_recipes_own_format_is_read_again_when_its_code_changes(tmp_path):
    recipe = """
def fill(builder):
    builder.read(PATH, {"word"}, lambda record, place: builder.add(spelled(record["word"]), place))

def spelled(word):
    return word.%s()
"""
    path = str(tiny.write(tmp_path / "rows", [{"word": "Bee"}]))
    for method, expected in (("upper", "BEE"), ("lower", "bee")):
        (tmp_path / "recipe.py").write_text(recipe % method)
        module = runpy.run_path(str(tmp_path / "recipe.py"), {"PATH": path})
        assert list(index.index([path], Reading(), "train", module["fill"])) == [expected]
