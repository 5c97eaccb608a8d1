"""Files as they are really saved give the clean file's groups, or a message with the line and the cause."""

import gzip
import json
import os
import tempfile
from pathlib import Path

from engine import distributed
from engine.data import containers
from engine.errors import UserError
from engine.rerank import groups
from engine.retrieval import formats, reading

import pytest
import tiny
from hypothesis import example, given
from hypothesis import strategies as st
from readers import EXPECTED, HEADER, PAIRS, RECORDS, lines, plain, read, records, table

SAVED = {
    "bom.jsonl": lines(RECORDS).encode("utf-8-sig"),
    "crlf-and-blank.jsonl": lines(RECORDS).replace("\n", "\r\n\r\n"),
    "pretty.json": json.dumps(RECORDS, indent=2).encode("utf-16"),
    "objects.json": "".join(json.dumps(row, indent=1) for row in RECORDS),
    "no-suffix": gzip.compress(lines(RECORDS).encode()),
    "plain.csv": table([HEADER, *PAIRS]),
    "spaced.csv": "".join(", ".join(table([[cell]]).strip() for cell in row) + "\n" for row in (HEADER, *PAIRS)),
    "headless.csv": table(PAIRS),
    "european.csv": table(
        [[" Query", "DOCUMENT", "Label "], *((q, d, str(y).replace(".", ",")) for q, d, y in PAIRS)], delimiter=";"
    ),
    "titled.csv": table([["My export", "", ""], [], HEADER, *PAIRS[:2], ["", "", ""], HEADER, *PAIRS[2:]]),
    "excel.csv": "sep=;\n" + table([(*row, "", "") for row in (HEADER, *PAIRS)], delimiter=";"),
    "unicode.txt": table([HEADER, *PAIRS], delimiter="\t").encode("utf-16"),
    "stray-quotes.tsv": "".join("\t".join(map(str, row)) + "\n" for row in (HEADER, *PAIRS)),
    "lists.jsonl": lines({"query": q, "docs": docs, "labels": labels} for q, docs, labels in EXPECTED),
    "lists.csv": table([("query", "docs", "labels"), *EXPECTED]),
    "strings.jsonl": lines(
        {"query": q, "pos": d[0], "neg": int(d[1]) if d[1] == "12" else d[1], "pos_labels": y[0]}
        for q, d, y in EXPECTED
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_saved_forms(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name] if isinstance(SAVED[name], bytes) else SAVED[name].encode())
    assert plain(read(tmp_path / name)) == EXPECTED


def test_parquet_datasets_and_other_column_names(tmp_path):
    import datasets

    data = datasets.Dataset.from_list([row | {"label": float(row["label"])} for row in RECORDS])
    data.to_parquet(tmp_path / "data.bin")
    datasets.DatasetDict(train=data.select([0]), validation=data).save_to_disk(tmp_path / "set")
    (tmp_path / "named.csv").write_text(
        table([("Frage", "text", "Antwort", "Note"), *((q, "no", d, y) for q, d, y in PAIRS)])
    )
    (tmp_path / "turned.csv").write_text(table(row[::-1] for row in PAIRS))
    assert plain(read(tmp_path / "data.bin")) == plain(read(tmp_path / "set")) == EXPECTED
    assert len(read(f"hf:{tmp_path / 'set'}:train")) == 1
    assert plain(read(tmp_path / "named.csv", columns=("query=frage", "document=Antwort", "label=4"))) == EXPECTED
    assert plain(read(tmp_path / "turned.csv", columns=("query=3", "document=2", "label=1"))) == EXPECTED


texts = st.text(st.sampled_from("ab ,;\t\"'\n|[]{}é\u2028\\"), max_size=12).map(lambda text: f"x {text}")


@given(
    st.lists(st.tuples(texts, st.integers(0, 3)), min_size=1, max_size=6),
    texts,
    st.sampled_from([",", ";", "\t", "json", "jsonl"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_text_survives_any_writer(docs, query, form, encoding):
    rows = [(query, doc, label) for doc, label in docs]
    records = [dict(zip(HEADER, row, strict=True)) for row in rows]
    text = (
        json.dumps(records)
        if form == "json"
        else lines(records)
        if form == "jsonl"
        else table([HEADER, *rows], delimiter=form)
    )
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "data")).write_bytes(text.encode(encoding))
        assert plain(read(path)) == [(query, [doc for doc, _ in docs], [label for _, label in docs])]


values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["text", "id", "role", "content"]), inner, max_size=2)
    ),
    max_leaves=4,
)
fields = st.sampled_from(
    [
        "query",
        "pos",
        "neg",
        "pos_scores",
        "docs",
        "labels",
        "label",
        "text",
        "positive",
        "messages",
        "positive_messages",
        "qid",
        "pos_cand_list",
        "docid",
    ]
)


@given(
    st.binary(max_size=60)
    | st.lists(st.dictionaries(fields, values, max_size=5), min_size=1, max_size=8).map(
        lambda rows: lines(rows).encode()
    )
)
def test_anything_is_read_or_refused_by_name(content):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "data")).write_bytes(content)
        try:
            assert all(len(group.docs) == len(group.labels) for group in read(path))
        except UserError as error:
            assert str(path) in str(error)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("query,document,label\nq,d,1\nq,d,e,1\n", ":3: 4 cells, where the table has 3"),
        ('query,document,label\nq,"d,1\nq,d,1\n', ":2: a quote is not closed"),
        ("query;document;label\nq;d;1,234\n", ":2: the comma in label '1,234' may mark decimals or thousands"),
        ("query,document,label\nq,café,1\n".encode("cp1252"), ":2: the text is not valid UTF-8"),
        ("query,document,label\nq,d,1\n".encode("utf-16-le"), "byte-order mark"),
        ("Frage,Antwort,Note\na b,c d,1\n", ":2: no candidates among the fields ['frage', 'antwort', 'note']"),
        ("Search query,Passage text,Judgement\na b,c d,Good\n", ":2: no candidates among the fields ['search"),
        ("what is it,it is a thing,Good\n", ":1: can't tell what the columns"),
        ("My export\na b,c d,1\na b,e f,0\n", "delete a title"),
        ("My export,,\na b,c d,1\na b,e f,0\n", ":1: 'My export' stands alone: delete a title"),
        ("query,document,label\nq,d,5e9\n", "a label is over 1,000,000"),
        ("query,label,label\nq,1,1\n", "the column label appears twice"),
        ('{"query": "q", "pos": ["a"], "pos": ["b"]}\n{"query": "q", "pos": ["a"]}', ":1: the key 'pos' appears twice"),
        ('[{"query": "q", "pos": ["a"]},\n{"query": "q", "pos": ["a', ":2: not valid JSON"),
        ('{"query": "q", "pos": ["a"]}\n{"query": ' + "[" * 99999, ":2: nested deeper"),
        ('{"query": "q", "pos": ["a"], "x": ' + "[" * 70 + "]" * 70 + "}", ":1: nested deeper"),
        ('{"query": "q", "docs": ["a"], "labels": [NaN]}', ":1: labels must be a finite number"),
        ("", "no rows"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_name_the_line_and_the_cause(content, message, tmp_path):
    (tmp_path / "data").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError) as refusal:
        read(tmp_path / "data")
    assert message in str(refusal.value)


odd_texts = st.sampled_from(["a b", "c", "é d ", "d1", "d2", "", " ", "a\r\nb", '["a"]', 7, None, {"text": "a"}])


@given(odd_texts, st.lists(odd_texts, max_size=2) | odd_texts, st.lists(odd_texts, max_size=2))
@example("q", ["d1"], ["d2"])
@example("q", ["a"], ["a"])
@example("q", ["a"], ["b\r\n"])
def test_the_short_cut_gives_what_the_long_way_gives(query, pos, neg):
    record = {"query": query, "pos": pos, "neg": neg}
    short = reading._plain_row(record)
    assert short is None or short == reading._checked(formats.draft(record))


def test_the_short_cut_is_taken_for_plain_texts():
    record = {"query": "q", "pos": ["a b", "d1"], "neg": [" é", '["a"]']}
    assert reading._plain_row(record) == reading._checked(formats.draft(record))


def test_a_row_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "MAX_ROW", 1000)
    with pytest.raises(UserError, match=":2: a row is longer than the limit"):
        read(tiny.write(tmp_path / "data", [*tiny.groups(1), {"query": "q" * 2000}]))


def test_every_bad_row_is_listed_or_skipped_and_counted(tmp_path, capsys):
    (tmp_path / "cut.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0")
    good = {"query": "q", "pos": ["a"], "neg": ["b"]}
    rows = [
        good,
        good | {"pos_scores": [1, 2]},
        good | {"neg": ["a"]},
        good | {"pos": [{"image": "cut.png"}]},
        good | {"neg": "b"},
        good | {"neg": []},
    ]
    path = tiny.write(tmp_path / "data", rows)
    with pytest.raises(UserError) as refusal:
        read(path)
    causes = (":2: pos_scores has 2 values for 1", ":3: one document is both", ":4: the picture")
    assert all(cause in str(refusal.value) for cause in causes)
    rows = groups.read([str(path)], groups.Sources(skip_bad_rows=True), distributed.alone("cpu"), "train", "train")
    assert (len(groups._usable(rows, 3, "softmax")), len(groups._usable(rows, 0, "bce"))) == (2, 3)
    output = capsys.readouterr().out
    assert all(part in output for part in (*causes, "skipped 3 bad rows", f"left out ({path}:6)"))


def test_the_index_is_made_once_and_again_when_the_file_changes(tmp_path, monkeypatch):
    path = tiny.write(tmp_path / "data", tiny.groups(3))
    first = read(path)
    with monkeypatch.context() as patched:
        patched.setattr(containers, "read", None)
        assert read(path) == first
    assert len(read(tiny.write(path, tiny.groups(4)))) == 4


def test_an_absolute_path_has_one_index_from_any_directory_and_a_relative_one_does_not(tmp_path, monkeypatch):
    shared = tiny.write(tmp_path / "data", [{"text": "shared"}])
    indexes = set()
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        indexes.add(records(shared).path)
        assert list(records(tiny.write(Path("own"), [{"text": name}]))) == [{"text": name}]
        indexes.add(records("own").path)
    assert len(indexes) == 3


def test_an_index_that_is_long_unused_is_pruned(tmp_path, monkeypatch):
    monkeypatch.setenv("ZEROLOOP_CACHE", str(tmp_path / "cache"))
    unused, used, new = (tiny.write(tmp_path / name, [{"text": name}]) for name in ("unused", "used", "new"))
    indexes = [records(path).path for path in (unused, used)]
    for path in indexes:
        os.utime(path, (0, 0))
    records(used)
    records(new)
    assert [path.exists() for path in indexes] == [False, True]


def test_an_unclosed_quote_is_not_skipped_with_the_rows_that_it_takes_in(tmp_path):
    (tmp_path / "data.csv").write_text('query,document,label\nq,a,1\nq,"b,0\n' + "q,c,0\n" * 100)
    with pytest.raises(UserError, match=":3: a quote is not closed .* at line 103"):
        read(tmp_path / "data.csv", skip_bad_rows=True)


@pytest.mark.parametrize(
    ("row", "columns", "warning"),
    [
        ({"query": "q", "pos": [{"text": "a", "image_url": "a.png"}]}, (), "not read: pos.image_url"),
        ({"anchor": "q", "positive": "a", "positive_2": "b", "note": ""}, (), "not read: positive_2\n"),
        ({"question": "q", "answer": "a", "text": "b", "label": 1}, (), "not read: text"),
        ({"query": "q", "docs": ["a", "b"], "scores": [0.9, 0.1]}, (), "each score above 0 marks a positive"),
    ],
)
def test_what_may_not_be_read_as_meant_draws_a_warning(row, columns, warning, tmp_path, capsys):
    read(tiny.write(tmp_path / "data", [row, row]), columns=columns)
    assert warning in capsys.readouterr().out


def test_a_new_field_late_in_a_file_is_noticed_and_a_clean_file_draws_no_warning(tmp_path, capsys):
    rows = [
        {"query": {"id": at, "text": "q"}, "pos": [{"title": "A", "text": "a"}], "neg": ["b"]} for at in range(1100)
    ]
    read(tiny.write(tmp_path / "clean", rows))
    assert "warning" not in capsys.readouterr().out
    read(tiny.write(tmp_path / "late", [*rows, rows[0] | {"hint": "x"}]))
    assert ":1101: not read: hint" in capsys.readouterr().out
