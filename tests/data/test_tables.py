"""Cells as a sheet shows them, rows that keep their places, headers, and the files and sheets that are splits."""

from pathlib import Path

from engine.config import Reading
from engine.data import index, workbooks
from engine.data.values import as_number, as_text
from engine.errors import UserError

import openpyxl
import pytest
from readers import folder_of, records, texts

CASES = Path(__file__).parents[1] / "cases/tables"


def workbook(path, formats=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell, code in formats:
            sheet[cell].number_format = code
    book.save(path)
    return path


def lines_and_problems(path):
    """What `predict` is given, and what it must keep a place for."""
    rows = records(path, split="score", skip_bad_rows=True)
    problems = [problem.removeprefix(f"{path}:") for (problem,) in rows.db.execute("SELECT * FROM skipped")]
    return [row["text"] for row in rows], problems


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", (CASES / "blank-row.csv").read_text(), (["cat runs", "dog eats", "text", "bird sees"], [3])),
        ("a.csv", 'text\na\n\nb\n""\n\n', (["a", "b"], [3, 5])),
        ("a.csv", "text,prompt\na,1\n\n,\ntext,prompt\nb,2\n", (["a", "b"], [4, 5])),
        ("a.txt", "a cat\n\na dog\n\n", (["a cat", "a dog"], [2])),
    ],
)
def test_a_blank_row_keeps_its_place_in_prediction_and_is_passed_over_in_training(name, content, expected, tmp_path):
    (tmp_path / name).write_text(content)
    found, problems = lines_and_problems(tmp_path / name)
    assert (found, [int(problem.partition(":")[0]) for problem in problems]) == expected
    assert texts(tmp_path / name) == [text for text in found if text != "text"]


@pytest.mark.parametrize("name", ["error-one-column.xlsx", "error-with-id.xlsx"])
def test_an_error_in_a_cell_is_a_bad_row(name):
    found, (problem,) = lines_and_problems(CASES / name)
    assert "text holds the error #" in problem
    assert len(found) + 2 == openpyxl.load_workbook(CASES / name).active.max_row


def test_errors_in_a_csv_in_an_ignored_column_and_a_formula_with_no_result(tmp_path):
    (tmp_path / "a.csv").write_text("text,prompt\na,#REF!\n")
    with pytest.raises(UserError, match="a.csv:2: prompt holds the error #REF!"):
        texts(tmp_path / "a.csv")
    assert texts(tmp_path / "a.csv", ignore_fields=("prompt",)) == ["a"]
    path = workbook(tmp_path / "a.xlsx", Data=[["text"], ["a"], [], ["b"], ["=A2"]])
    assert lines_and_problems(path) == (
        ["a", "b"],
        ["3: the row is blank", "5: text holds a formula with no saved result"],
    )


@pytest.mark.parametrize("error", ["#BEZUG!", "#NV", "Err:502"])
def test_an_error_in_another_language_and_in_a_spare_column(error, tmp_path):
    (tmp_path / "a.csv").write_text(f"text,notes\na,{error}\n")
    with pytest.raises(UserError, match=f"notes holds the error {error} .*--ignore-fields notes"):
        texts(tmp_path / "a.csv")


def test_blank_rows_at_the_end_of_a_table_get_no_prediction(tmp_path):
    (tmp_path / "a.csv").write_text("text,prompt\na,1\n,\nb,2\n,\n,\n")
    assert lines_and_problems(tmp_path / "a.csv") == (["a", "b"], ["3: the row is blank"])


def test_sheets_that_are_subjects_are_not_taken_for_splits(tmp_path):
    sheets = {name: [["text"], [name]] for name in ("Billing", "Testing", "Security")}
    with pytest.raises(UserError, match="whether Testing is a split"):
        texts(workbook(tmp_path / "a.xlsx", **sheets), split="score")


def test_a_cell_is_the_text_that_it_shows_and_the_number_that_it_holds(tmp_path):
    path = str(workbook(tmp_path / "a.xlsx", [("A2", "0%"), ("A3", "00000")], Data=[["text"], [0.154], [501], [7]]))

    def both(record, place):
        return [as_text(record["text"], "text"), as_number(record["text"], "text")]

    def fill(builder):
        builder.read(path, {"text"}, builder.add, convert=both)

    assert list(index.index([path], Reading(), "train", fill)) == [["15%", 0.154], ["00501", 501], ["7", 7]]
    assert texts(path, accept=("raw-cells",)) == ["0.154", "501", "7"]


@pytest.mark.parametrize(
    ("number", "code", "text"),
    [
        (0.125, "0%", "13%"),
        (-0.07, "0.0%", "-7.0%"),
        (1200.5, '"$"#,##0.00', "$1,200.50"),
        (-1200, "#,##0_);[Red]\\(#,##0\\)", "(1,200)"),
        (3.5, "#,##0.00\\ [$€-407]", "3.50 €"),
        (2.5, '0.0## "kg"', "2.5 kg"),
        (5551234, "000\\-0000", "555-1234"),
        (1e30, "0", "1" + "0" * 30),
        (12345, "0.00E+00", None),
        (0.5, "# ?/?", None),
        (7, "@", None),
    ],
)
def test_number_formats(number, code, text):
    assert workbooks.formatted(number, code) == text


def test_a_workbook_whose_errors_cannot_be_seen_is_refused_if_it_may_have_any(tmp_path, monkeypatch):
    monkeypatch.setattr(workbooks, "_is_xlsx", lambda path: False)
    assert texts(workbook(tmp_path / "a", Data=[["text"], ["a"], [7]])) == ["a", "7"]
    with pytest.raises(UserError, match="save it as .xlsx, or give --accept raw-cells"):
        texts(workbook(tmp_path / "b", Data=[["text"], [0.15]]))


def test_a_merged_cell_stands_in_each_of_its_rows(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Data=[["My title"], ["prompt", "text"], ["a", "b"], [None, "c"]])
    book = openpyxl.load_workbook(path)
    book.active.merge_cells("A1:B1")
    book.active.merge_cells("A3:A4")
    book.save(path)
    assert list(records(path)) == [{"prompt": "a", "text": "b"}, {"prompt": "a", "text": "c"}]


def test_rows_above_a_header_are_not_dropped_unasked(tmp_path):
    (tmp_path / "a.csv").write_text("cat\ntext\ndog\n")
    with pytest.raises(UserError, match="lies above the header"):
        texts(tmp_path / "a.csv")
    assert texts(tmp_path / "a.csv", accept=("header-guess",)) == ["dog"]


def test_sheets(tmp_path):
    rows = [["text"], ["a"]]
    assert texts(workbook(tmp_path / "a", **{"Train set": rows, "Test set": [["text"], ["b"]]})) == ["a"]
    with pytest.raises(UserError, match="has the sheets Heart, Blood test"):
        texts(workbook(tmp_path / "b", **{"Heart": rows, "Blood test": rows}))
    path = workbook(tmp_path / "c", First=rows, More=[["b"], ["c"]])
    with pytest.raises(UserError, match="More may hold rows too.*--accept left-out"):
        texts(path)
    assert texts(path, accept=("left-out",)) == ["a"]


def test_a_folder_of_topics_is_read_whole():
    assert texts(CASES / "topics", split="score") == texts(CASES / "topics") == ["fish", "cat", "dog", "sun"]
    assert texts(CASES / "topics", accept=("loose-names",)) == ["cat", "dog"]


@pytest.mark.parametrize(
    ("read", "others"),
    [
        (["news_train.jsonl"], ["news_test.jsonl"]),
        (["news.jsonl"], ["news_test.jsonl", "news.bak.jsonl"]),
        (["train-00000-of-00001-a09b74b3ef9c3b56.jsonl"], ["test_matched.jsonl"]),
        (["train/blood_test.jsonl", "train/heart.jsonl"], ["test/lungs.jsonl"]),
        (["part (1).jsonl", "part (2).jsonl"], []),
        (["diet.jsonl", "sleep.jsonl", "weight_training.jsonl"], []),
    ],
)
def test_the_training_files_of_a_folder(read, others, tmp_path, capsys):
    assert texts(folder_of(tmp_path, *read, *others)) == read
    assert "warning" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("names", "doubt"),
    [
        (["export.jsonl", "export (1).jsonl"], "left-out"),
        (["train.jsonl", "test.jsonl", "extra.jsonl"], "left-out"),
        (["january.jsonl", "may.json"], "left-out"),
        (["news_train.jsonl", "sports_test.jsonl"], "loose-names"),
    ],
)
def test_a_file_that_may_or_may_not_be_meant_stops_the_reading(names, doubt, tmp_path):
    with pytest.raises(UserError, match=f"--accept {doubt}"):
        texts(folder_of(tmp_path, *names), skip_bad_rows=True)
    assert texts(tmp_path, accept=(doubt,)) == names[:1]


def test_a_first_row_that_may_be_either_header_or_data(tmp_path):
    (path := tmp_path / "a.csv").write_text("English,German\ncat,Katze\ndog,Hund\n")
    with pytest.raises(UserError, match="is taken for a row of data, and may be the header"):
        records(path)
    assert len(records(path, accept=("header-guess",))) == 3
    assert len(records(path, columns=("prompt=english", "completion=german"))) == 2
    path.write_text("Hello,Hallo\nWho is there?,Wer ist da?\n")
    with pytest.raises(UserError, match="is taken for the header, and may be a row of data"):
        records(path, columns=("prompt=1", "completion=2"))
    path.write_text("q1,what is it\nq2,who is it\n")
    assert len(records(path)) == 2
