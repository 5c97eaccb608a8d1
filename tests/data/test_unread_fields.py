"""A field that may change what a row means is honoured, or the row is refused."""

import csv
import json

from engine.data import parallel
from engine.errors import UserError

import pytest
import tiny
from chats import assistant, taught, user
from readers import read, read_chats, taught_in

PLAIN = {"messages": [user("a"), assistant("b")]}
MARKED = {"messages": [user("a"), assistant("b", skipLoss=True)]}


def test_masked_turns_are_not_taught():
    assert taught_in("turn-masks.jsonl") == ["Fifty-six.<|im_end|>", "Lima.<|im_end|>"]
    rows = read_chats("turn-masks.jsonl", ignore_fields=("step_loss_mask",))
    assert [len(taught(row)) for row in rows] == [2, 2]


@pytest.mark.parametrize(("name", "off"), [("loss_mask", 0), ("trainable", False), ("masked", True)])
def test_each_name_for_a_mask(name, off):
    turns = [user("a") | {name: off}, assistant("b") | {name: off}, user("c"), assistant("d") | {name: not off}]
    assert taught({"messages": turns}) == ["d<|im_end|>"]


@pytest.mark.parametrize(
    ("record", "path", "name"),
    [
        (MARKED, "messages.skipLoss", "skiploss"),
        ({"messages": [user("a") | {"hidden": 0}, assistant("b")]}, "messages.hidden", "hidden"),
        ({"messages": [user("a"), assistant([{"type": "text", "text": "b", "on": 0}])]}, "messages.content.on", "on"),
        (PLAIN | {"sample_weight": 0}, "sample_weight", "sample_weight"),
        (PLAIN | {"labels": [-100, 5]}, "labels", "labels"),
    ],
)
def test_an_unread_field_that_matters_makes_a_bad_row(record, path, name, tmp_path):
    file = tiny.write(tmp_path / "rows", [PLAIN, record])
    with pytest.raises(UserError, match=f"rows:2: {path} is not read.*--ignore-fields {name}$"):
        read_chats(file)
    (row,) = read_chats(file, skip_bad_rows=True)
    assert read_chats(file, ignore_fields=(name,)) == read_chats(file, accept=("unread-fields",)) == [row, row]


def test_it_is_seen_late_in_a_file_and_in_a_cell(tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "SERIAL_ITEMS", 2)
    monkeypatch.setattr(parallel, "usable_cores", lambda: 1)
    empty = {"messages": [user("a"), assistant("b", skipLoss=None)]}
    with pytest.raises(UserError, match="rows:5: messages.skipLoss"):
        read_chats(tiny.write(tmp_path / "rows", [PLAIN, PLAIN, PLAIN, empty, MARKED]))
    with open(tmp_path / "rows.csv", "w") as file:
        csv.writer(file).writerows([["messages"], [json.dumps(MARKED["messages"])]])
    with pytest.raises(UserError, match="rows.csv:2: messages.skipLoss"):
        read_chats(tmp_path / "rows.csv")


def test_a_tools_argument_and_a_labels_spelling_are_no_such_fields(tmp_path):
    call = assistant("", tool_calls=[{"name": "f", "arguments": {"masked": True}}])
    path = tiny.write(tmp_path / "rows", [{"messages": [user("a"), call], "label_text": "x", "glossary": "y"}])
    (row,) = read_chats(path, "qwen2_5", ignore_fields=("masked",))
    assert row["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"masked": True}


def test_the_rule_serves_other_formats(tmp_path):
    row = {"query": "q", "docs": [{"text": "a", "label": 0}], "labels": [1]}
    with pytest.raises(UserError, match="docs.label is not read"):
        read(tiny.write(tmp_path / "rows", [row]))
