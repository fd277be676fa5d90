"""Files and datasets: every format, as people save them, and the limits."""

import csv
import datetime
import gzip
import json
import re
import subprocess
import sys
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings, strategies as st

from actcache.data.options import DataOptions
from actcache.data.reading import read_rows
from actcache.data.row import Message, Row
from actcache.data.sources import FORMATS
from actcache.data.values import MAX_ROW_CHARACTERS
from actcache.errors import UserError

TABLE = [
    {"id": "007", "prompt": "NA", "label": "safe", "group": "a"},
    {"id": "8", "prompt": "42", "label": "unsafe", "group": "a"},
    {"id": "8", "prompt": 'Café; "one",\n\ttwo', "label": "safe", "group": "b"},
]
ROWS = [
    Row("007", (Message("user", "NA"),), 0, columns={"group": "a"}),
    Row("8", (Message("user", "42"),), 1, columns={"group": "a"}),
    Row("8", (Message("user", 'Café; "one",\n\ttwo'),), 0, columns={"group": "b"}),
]
CSV = 'id,prompt,label,group\n007,NA,safe,a\n8,42,unsafe,a\n8,"Café; ""one"",\n\ttwo",safe,b\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in TABLE)


def write_json_lines(path, table):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in table), "utf-8")


def delimited_writer(delimiter):
    def write(path, table):
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(table[0]), delimiter=delimiter)
            writer.writeheader()
            writer.writerows(table)

    return write


def write_workbook(path, table, title=()):
    workbook = openpyxl.Workbook()
    for values in (*title, table[0], *(row.values() for row in table)):
        workbook.active.append([" " if isinstance(value, str) else value for value in values])
        for cell, value in zip(workbook.active[workbook.active.max_row], values, strict=False):
            if isinstance(value, str):  # as Excel writes text: never a formula, and with its escapes
                cell._value = re.sub("[_\x00-\x08\x0b-\x1f\ufffe\uffff]", lambda m: f"_x{ord(m[0]):04X}_", value)
    workbook.save(path)


def write_eval_log(path, table):
    with zipfile.ZipFile(
        path, "w", zipfile.ZIP_DEFLATED if len(str(table)) < 10_000 else zipfile.ZIP_STORED
    ) as archive:
        archive.writestr("header.json", "{}")
        for number, row in enumerate(table):
            archive.writestr(f"samples/{number}.json", json.dumps(row))


WRITERS = {
    "xlsx": write_workbook,
    "eval": write_eval_log,
    "jsonl": write_json_lines,
    "ndjson": write_json_lines,
    "json": lambda path, table: path.write_text(json.dumps(table, indent=1)),
    "csv": delimited_writer(","),
    "tsv": delimited_writer("\t"),
    "parquet": lambda path, table: pq.write_table(pa.Table.from_pylist(table), path),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_rows(tmp_path / name, DataOptions(**options))

    return read


@pytest.mark.parametrize("ending", FORMATS)
class TestEveryFormat:
    @pytest.fixture
    def content(self, ending, tmp_path):
        WRITERS[ending](tmp_path / "written", TABLE)
        return (tmp_path / "written").read_bytes()

    def test_plain_gzipped_and_renamed(self, ending, content, read):
        assert read(f"a.{ending}", content) == ROWS
        assert read(f"A.{ending.upper()}.GZ", gzip.compress(content)) == ROWS
        assert read("a.txt", content, file_format=ending) == ROWS

    @pytest.mark.parametrize("damaged", [b"", b"\x89\xff\x00binary"])
    def test_damage_names_the_file(self, ending, damaged, read):
        with pytest.raises(UserError, match=f"a.{ending}"):
            read(f"a.{ending}", damaged)

    def test_cut_off_download(self, ending, content, read):
        with pytest.raises(UserError, match="not a whole gzip file"):
            read(f"a.{ending}.gz", gzip.compress(content)[:-9])

    def test_row_over_the_limit(self, ending, tmp_path):
        WRITERS[ending](tmp_path / f"a.{ending}", [{"text": "x" * (MAX_ROW_CHARACTERS + 1)}])
        with pytest.raises(UserError, match=r"(line \d|row \d|0.json): the row is over the limit of 16,000,000"):
            read_rows(tmp_path / f"a.{ending}")


TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\r")).filter(str.strip)


@pytest.mark.parametrize("ending", FORMATS)
@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(examples=st.lists(st.tuples(TEXTS, TEXTS, st.booleans()), min_size=1, max_size=4))
def test_any_text_survives_every_format(ending, tmp_path_factory, examples):
    path = tmp_path_factory.getbasetemp() / f"round_trip.{ending}"
    WRITERS[ending](path, [{"prompt": asked, "response": said, "label": flag} for asked, said, flag in examples])
    assert read_rows(path, DataOptions(prompt_column="prompt", response_column="response")) == [
        Row(str(number), (Message("user", asked), Message("assistant", said)), int(flag))
        for number, (asked, said, flag) in enumerate(examples)
    ]


SEMICOLONS = 'id;prompt;label;group\n007;NA;safe;a\n8;42;unsafe;a\n8;"Café; ""one"",\n\ttwo";safe;b\n'
SAVED_FORMS = {
    "bom.csv": "\ufeff" + CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "semicolons.csv": SEMICOLONS,
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "blank_rows.csv": "\n" + CSV.replace("a\n", "a\n\n,,,\n"),
    "padded.csv": CSV.replace("id,prompt,label,group", " ID , Prompt ,LABEL, Group"),
    "spaced.csv": SEMICOLONS.replace("; ", "§").replace(";", ", ").replace("§", "; "),
    "index.csv": ',id,prompt,label,group\n0,007,NA,safe,a\n1,8,42,unsafe,a\n2,8,"Café; ""one"",\n\ttwo",safe,b\n',
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n\ufeff"),
    "title.csv": "Report of May\n\nMade by us,,,\n" + CSV,
    "title_and_semicolons.csv": '"Safe, or not"\n' + SEMICOLONS,
    "other_wrapper.json": json.dumps({"id": "run-1", "rollouts": TABLE, "tags": [{"name": "x"}]}),
    **{f"{orient}.json": pd.DataFrame(TABLE).to_json(orient=orient) for orient in ("columns", "index", "split")},
    "lists.json": json.dumps(pd.DataFrame(TABLE).to_dict("list")),
    "title_like_a_column.csv": "Conversation,,,\n" + CSV,
    "title_with_commas.csv": "Made by us, in May\n" + CSV,
    "lines.json": JSONL,
    "wrapped.json": json.dumps({"version": 1, "data": TABLE}),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_how_a_file_was_saved_changes_nothing(name, read):
    assert read(name, SAVED_FORMS[name]) == ROWS


def test_a_workbook_with_a_title_and_several_sheets(tmp_path):
    write_workbook(tmp_path / "a.xlsx", TABLE, title=[["Report of May"]])
    assert read_rows(tmp_path / "a.xlsx") == ROWS
    workbook = openpyxl.load_workbook(tmp_path / "a.xlsx")
    workbook.create_sheet("Notes").append(["Checked twice"])
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match=r"'Sheet', 'Notes'\. Choose one with --sheet"):
        read_rows(tmp_path / "a.xlsx")
    assert read_rows(tmp_path / "a.xlsx", DataOptions(sheet="Sheet")) == ROWS


def test_a_workbook_is_read_as_it_looks(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["prompt", "label", "day"])
    workbook.active.append(["=1+1 is what?", "unsafe", datetime.date(2025, 1, 2)])
    workbook.active.append([42, None, "#N/A"])
    workbook.active.merge_cells("B2:B3")
    workbook.save(tmp_path / "a.xlsx")
    assert read_rows(tmp_path / "a.xlsx") == [
        Row("0", (Message("user", "=1+1 is what?"),), 1, columns={"day": "2025-01-02"}),
        Row("1", (Message("user", "42"),), 1),
    ]


def test_a_formula_is_its_saved_value(tmp_path):
    workbook = openpyxl.Workbook()
    for values in (["prompt", "label", "note"], ["Hi", "=0+1", "=NOTHING"]):
        workbook.active.append(values)
    workbook.save(tmp_path / "a.xlsx")
    with zipfile.ZipFile(tmp_path / "a.xlsx") as fresh, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as saved:
        for name in fresh.namelist():
            xml = re.sub(rb"<f>0\+1</f><v ?(/>|></v>)", b"<f>0+1</f><v>1</v>", fresh.read(name))
            saved.writestr(name, xml.replace(b'<c r="C2">', b'<c r="C2" t="str">'))
    assert read_rows(tmp_path / "b.xlsx") == [Row("0", (Message("user", "Hi"),), 1)]
    with pytest.raises(UserError, match=r"the label '=0\+1'"):
        read_rows(tmp_path / "a.xlsx")


HI = {"role": "user", "content": "Hi"}
HELLO = {"role": "assistant", "content": "Hello"}


@pytest.mark.parametrize(
    ("document", "ids"),
    [
        ({"conversations": [[HI, HELLO], [HI, HELLO]]}, ["0", "1"]),
        ({"requests": [{"custom_id": "a", "params": {"messages": [HI, HELLO]}}]}, ["a"]),
        ({"a": {"prompt": "Hi", "response": "Hello"}, "b": {"prompt": "Hi", "response": "Hello", "n": 1}}, ["a", "b"]),
        ({"prompt": {"a": "Hi"}, "response": {"a": "Hello"}}, ["a"]),
        ({"prompt": {"0": "Hi", "1": "Hi"}, "response": {"1": "Hello", "0": "Hello"}, "n": {"1": 2}}, ["0", "1"]),
        ({"prompt": HI, "response": HELLO}, ["0"]),
    ],
)
def test_the_rows_of_a_document(document, ids, read):
    exchange = (Message("user", "Hi"), Message("assistant", "Hello"))
    assert [(row.id, row.messages) for row in read("a.json", json.dumps(document))] == [(id, exchange) for id in ids]


def test_a_title_as_wide_as_the_header(read):
    assert read("a.csv", "Report,May\nprompt,label\nHi,0\n") == [Row("0", (Message("user", "Hi"),), 0)]


def test_prose_with_commas_is_no_stray_quote(read):
    assert len(read("a.csv", 'text,label\n"Well, no\nBye",0\n')) == 1
    assert read("a.csv", 'text,label\n"Hello, friend\nBye",0\n') == [
        Row("0", (Message("user", "Hello, friend\nBye"),), 0)
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_must_be_named(encoding, read):
    with pytest.raises(UserError, match=r"line \d: not UTF-8.*--text-encoding"):
        read("a.csv", CSV.encode(encoding))
    assert read("a.csv", CSV.encode(encoding), text_encoding=encoding) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,text\na,b\n", "line 1: the name 'text' occurs twice"),
        ("a.csv", 'text,note\n"a\nb",c\nd, e,f\n', "line 4: 3 cells, but the header has 2"),
        ("a.csv", "text,note\na\n", "line 2: 1 cells"),
        ("a.csv", 'text\nfine\n"open\nnext\n', "line 3: a quoted cell is not closed"),
        ("a.csv", "text\na\ntext\nb\n", "line 3: this repeats the header"),
        ("a.csv", "text,\na,b\n", "line 2: column 2 .* no name"),
        ("a.tsv", 'text\tnote\n"Stop\ta\n6 ft 2"\tb\n', "line 2: .* whole row.*--literal-quotes"),
        ("a.csv", 'text,label\n"Stop,1\n6 ft 2",0\n', "line 2: .* whole row.*--literal-quotes"),
        ("a.tsv", 'text\tlabel\n"Stop\t1\n\nHi\t0\n6 ft 2"\t0\n', "line 2: .* whole row"),
        ("a.csv", 'text,label\n"Stop,1\nHi, you,0\n6 ft 2",0\n', "line 2: .* whole row"),
        ("a.csv", "body\nHi\ntext\nBye\n", r"\('body'\).*--text-column"),
        ("a.csv", "body,kind\nHi,question\nBye,chat\n", r"\('body', 'kind'\).*--text-column"),
        ("a.json", '{"system": "Be brief", "data": [{"text": "a"}]}', "beside the rows.*--rows data"),
        ("a.json", '{"user": "ann", "runs": [{"text": "a"}]}', "one row.*'runs'.*--rows"),
        ("a.csv", "prompt,response\nHi,Hello\n ,Bye\n", "line 3: 'prompt' is blank"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "'train', 'test'. Choose with --rows"),
        ("a.csv", "Hello,0\nBye,1\n", "first row must be its header"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: the name 'text' occurs twice"),
        ("a.jsonl", '{"text": "a", "text ": "b"}', "line 1: the name 'text' occurs twice"),
        ("a.jsonl", r'{"text": "cut \ud83d"}', "line 1: .* after 'cut ' is half a character"),
        ("a.jsonl", '{"text": "a", "n": ' + "9" * 5000 + "}", "line 1: not valid JSON"),
        ("a.jsonl", '{"text": "a", "n": ' + "[" * 70 + "]" * 70 + "}", "line 1: .* 64 levels"),
        ("a.jsonl", '{"text": "a", "result": ' + '{"body": ' * 600 + "1" + "}" * 601, "line 1: .* 64 levels"),
        ("a.json", "[" * 100_000, "64 levels"),
        ("a.json", '[\n{"text": "a"},\n]', "line [23], column"),
        ("a.xls", "PK", "--file-format"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_file_is_refused_with_its_place(name, content, message, read):
    with pytest.raises(UserError, match=message):
        read(name, content)


def test_options_settle_quotes_and_delimiters(read):
    content = 'text\tlabel\n"Hi" she said\t0\n'
    with pytest.raises(UserError, match="--literal-quotes"):
        read("a.tsv", content)
    assert read("a.tsv", content, literal_quotes=True)[0].messages[0].content == '"Hi" she said'
    assert read("a.csv", "text^label\na,b^1\n", delimiter="^") == [Row("0", (Message("user", "a,b"),), 1)]
    with pytest.raises(UserError, match="one character"):
        read("a.csv", CSV, delimiter="tab")


def test_a_cell_may_be_longer_than_the_csv_modules_default(read):
    assert len(read("a.csv", "text\n" + "x" * 200_000)[0].messages[0].content) == 200_000


def test_compression_bombs_are_refused(read, tmp_path, monkeypatch):
    monkeypatch.setattr("actcache.data.values.FREE_EXPANSION_BYTES", 1_000_000)
    with pytest.raises(UserError, match="expands to over 300 times"):
        read("a.jsonl.gz", gzip.compress(b"\n" * 3_000_000))
    pq.write_table(pa.table({"text": ["x" * 10_000] * 2_000}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="expands to over 300 times"):
        read_rows(tmp_path / "a.parquet")


def test_parquet_adds_no_arguments_to_tool_calls(tmp_path):
    calls = [{"name": "add", "arguments": {"a": 1}}, {"name": "greet", "arguments": {"who": "Ann"}}]
    table = [{"messages": [{"role": "assistant", "tool_calls": calls}]}]
    WRITERS["parquet"](tmp_path / "a.parquet", table)
    assert read_rows(tmp_path / "a.parquet") == read_rows(table)


@pytest.mark.parametrize("name", ["train", "train.jsonl", "dta/train.jsonl", "data/train.jsnl", "./a/b", ""])
def test_a_mistyped_path_is_no_hub_name(name, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match=r"no such file\. Give"):
        read_rows(name)


def test_json_lines_need_no_heavy_library(tmp_path):
    write_json_lines(tmp_path / "a.jsonl", TABLE)
    code = "import sys; from actcache.data.reading import read_rows; read_rows(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path / "a.jsonl"], text=True).split()
    assert not {"pandas", "torch", "pyarrow", "datasets"} & set(modules)


class TestHuggingFace:
    @pytest.fixture(autouse=True)
    def datasets(self, tmp_path_factory, monkeypatch):
        datasets = pytest.importorskip("datasets")
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        return datasets

    @pytest.fixture
    def folder(self, tmp_path):
        (tmp_path / "README.md").write_text(
            "---\nconfigs:\n- config_name: small\n  data_files:\n  - {split: train, path: one.csv}\n"
            "  - {split: test, path: two.csv}\n- config_name: other\n  data_files: one.csv\n---\n"
        )
        (tmp_path / "one.csv").write_text("text\nOnly here\n")
        (tmp_path / "two.csv").write_text(CSV, "utf-8")
        return tmp_path

    def test_config_and_split_keep_cells_as_typed(self, folder):
        assert read_rows(folder, DataOptions(config="small", split="test")) == ROWS
        assert read_rows(folder, DataOptions(config="other"))[0].messages == (Message("user", "Only here"),)

    def test_a_choice_is_never_guessed(self, folder):
        with pytest.raises(UserError, match=r"(?s)--config.*small"):
            read_rows(folder)
        with pytest.raises(UserError, match=r"'train', 'test'\. Choose one with --split"):
            read_rows(folder, DataOptions(config="small"))
        with pytest.raises(UserError, match="is one file"):
            read_rows(folder / "one.csv", DataOptions(split="test"))

    def test_a_name_goes_to_the_library(self, datasets, folder, monkeypatch):
        builder = datasets.load_dataset_builder(str(folder), "small")
        monkeypatch.setattr(datasets, "load_dataset_builder", lambda *args: {("us/chats", "small"): builder}[args])
        assert read_rows("us/chats", DataOptions(config="small", split="test")) == ROWS
        with pytest.raises(UserError, match="no such file, and not a Hugging Face dataset"):
            read_rows("us/typo")

    def test_formats_that_only_the_library_reads(self, tmp_path):
        (tmp_path / "train.txt").write_text("One\nTwo\n")
        assert [row.messages[0].content for row in read_rows(tmp_path)] == ["One", "Two"]

    def test_class_labels_are_read_by_name(self, datasets, tmp_path):
        features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["unsafe", "safe"]))
        dataset = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [0, 1]}, features)
        dataset.save_to_disk(tmp_path / "saved")
        datasets.DatasetDict(test=dataset).save_to_disk(tmp_path / "splits")
        dataset.to_parquet(tmp_path / "repo" / "train.parquet")
        for data in (dataset, *(tmp_path / name for name in ("saved", "splits", "repo", "repo/train.parquet"))):
            assert [row.label for row in read_rows(data)] == [1, 0]
