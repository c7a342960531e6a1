import csv
import gzip
import io
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strop.core.errors import UsageError
from strop.data import json_file
from strop.data.rows import read_rows

ROWS = [
    {"question": 'Zoë says "hi",\nthen; what?', "answer": "007"},
    {"question": "Half of one?", "answer": "1/2"},
    {"question": "A thousand €?", "answer": "1e3"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows(str(tmp_path / name), **options))

    return read


FORMS = {
    "plain.csv": table(),
    "crlf.csv": table().replace("\n", "\r\n"),
    "old-mac.csv": table().replace("\n", "\r"),
    "semicolons.CSV": table(delimiter=";"),
    "told.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.txt": table(delimiter="\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "title.csv": "Week 3, revised\nExported,Monday\n,\n" + table(),
    "blank-rows.csv": table().replace("Half", "\n  \n,\nHalf") + ",\n\n",
    "capitals.csv": table(header=(" Question", "ANSWER ")),
    "fenced.csv": f"```csv\n{table()}```\n",
    "plain.jsonl": JSONL,
    "untidy.jsonl": "\n" + JSONL.replace("\n", ",\r\n \r\n"),
    "joined.jsonl": JSONL.replace("\n", "\n\ufeff"),
    "lines.json": JSONL,
    "no-suffix": JSONL,
    "array.jsonl": json.dumps(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(read, name):
    assert [row.values for row in read(name, FORMS[name])] == ROWS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["plain.csv", "plain.jsonl"])
def test_every_encoding_gives_the_same_rows(read, name, encoding):
    assert [row.values for row in read(name, FORMS[name].encode(encoding))] == ROWS


@pytest.mark.parametrize(
    "content",
    [
        "question,answer\nСколько будет?,1\n".encode("cp1251"),
        "question,answer\n一加一等于几,2\n".encode("gbk"),
        "question,answer\nZoë,1\n".encode("cp1252") + "Zoë,2\n".encode(),
    ],
)
def test_other_encodings_are_refused_and_not_garbled(read, content):
    with pytest.raises(UsageError, match=r"a\.csv, line 2: .* Save the file as UTF-8"):
        read("a.csv", content)


@given(st.lists(st.text(st.sampled_from('ab1 ,;|\t"\n\\é'), min_size=1).map(lambda text: f"x{text}"), min_size=1))
def test_any_text_survives_csv(tmp_path_factory, texts):
    rows = [{"question": text, "answer": text} for text in texts]
    for separator in ",;\t":
        path = tmp_path_factory.getbasetemp() / "any.csv"
        path.write_text(table(rows, delimiter=separator), encoding="utf-8")
        assert [row.values for row in read_rows(str(path))] == rows


def test_rows_have_the_numbers_that_a_spreadsheet_or_editor_shows(read):
    assert [row.where for row in read("a.csv", "Title\n\n" + table())] == [f"a.csv, row {n}" for n in (4, 5, 6)]
    assert [row.where for row in read("a.jsonl", '{"a": 1}\n\n{"a": 2}')] == ["a.jsonl, row 1", "a.jsonl, row 3"]


def test_an_unusual_header_is_found_by_the_names_given(read):
    rows = read("a.csv", "Made;Monday\nFrage;Lösung\n1+1;2\n", columns=["Frage"])
    assert [row.values for row in rows] == [{"frage": "1+1", "lösung": "2"}]


def test_names_that_differ_only_in_case_are_both_kept(read):
    assert read("a.jsonl", '{"A": 1, "a": 2, "Solve Rate": 3}')[0].values == {"A": 1, "a": 2, "solve_rate": 3}


def test_a_json_number_keeps_its_spelling(read):
    values = read("a.jsonl", '{"a": 2.50, "b": 1e3, "c": 0.12345678901234567890123}')[0].values
    assert [str(value) for value in values.values()] == ["2.50", "1e3", "0.12345678901234567890123"]
    assert values["a"] == 2.5


def test_an_array_is_read_across_blocks(read):
    rows = [{"question": "x" * size} for size in (10, 3_000_000, *range(2000))]
    assert [row.values for row in read("a.json", json.dumps(rows))] == rows


def test_a_row_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(json_file, "MAX_ROW_CHARACTERS", 1 << 20)
    with pytest.raises(UsageError, match="row 1 is over 1,048,576 characters"):
        read("a.json", json.dumps([{"question": "x" * 5_000_000}]))


def test_parquet_keeps_nesting_and_short_floats(tmp_path):
    columns = {"Reward Model": [{"ground_truth": "007"}], "rate": pa.array([0.1], pa.float32())}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    (row,) = read_rows(str(tmp_path / "a.parquet"))
    assert row.values == {"reward_model": {"ground_truth": "007"}, "rate": 0.1}


def test_a_pipe_is_read():
    out, into = os.pipe()
    os.write(into, JSONL.encode())
    os.close(into)
    assert [row.values for row in read_rows(f"/dev/fd/{out}")] == ROWS
    os.close(out)


def test_a_decimal_comma_is_pointed_out(read, caplog):
    assert read("a.csv", "question;answer\nHalf of five?;2,5\n")[0].values["answer"] == "2,5"
    assert 'a.csv, row 2: "2,5" may have a decimal comma' in caplog.text


MISTAKES = {
    "empty.csv": ("", "has no rows"),
    "header.csv": ("question,answer\n", "has no rows"),
    "empty.json": ("[]", "has no rows"),
    "comma.csv": ("question,answer,\nIs 1,000 even?,yes\n", "row 2 has 3 cells, but the header has 2"),
    "quote.csv": ('question,answer\na,1\n"b,2\nc,3\n', "row 3 has a stray or unclosed double quote"),
    "twice.csv": ("question,answer,answer\na,1,2\n", 'two columns named "answer"'),
    "latex.jsonl": ('{"a": 1}\n{"a": "\\sqrt 2"}', "row 2 is not valid JSON.*backslash twice"),
    "fence.jsonl": ('```json\n{"a": 1}\n```', "row 1 .* Remove the Markdown code fence"),
    "comment.json": ('// mine\n[{"a": 1}]', "Remove the comment"),
    "broken.json": ('[{"a": 1}, {"a": }]', "row 2 is not valid JSON"),
    "cut.json": ('[{"a": 1},', "cut short"),
    "numbers.json": ("[1, 2]", "row 1 is 1. Each row must be an object"),
    "deep.jsonl": ('{"a": ' + "[" * 100_000, "nested too deeply"),
    "cut.parquet": (b"PAR1 and no more", "cannot be read as Parquet"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-20], "cannot be read"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "sheet.xlsx": (b"PK\x03\x04", "Save the sheet as CSV"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_names_the_file_and_the_cause(read, name):
    content, message = MISTAKES[name]
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        read(name, content)


def test_a_missing_file_is_not_taken_for_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").touch()
    with pytest.raises(UsageError, match=r'does not exist\. Did you mean "data/train\.jsonl"'):
        list(read_rows("data/trian.jsonl"))
