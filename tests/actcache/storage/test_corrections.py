"""Sheets that several people edit, and corrections that follow their rows when a guard's data changes."""

import logging
import shutil
from dataclasses import replace

import pytest
from click.testing import CliRunner
from hypothesis import given, settings, strategies as st

import actcache
from actcache import DataOptions, UserError, read_rows, with_corrections
from actcache.cli import main
from actcache.data import Ruler, SheetRow, place, prompt_of, sheet_of
from actcache.data.sheets import stamp
from actcache.storage import conversation_number
from tests.store_tools import FIXTURES, WORKERS, speed_up, writes

SETTINGS = {"sites": "attn", "layers": "0", "device": "cpu", "workers": WORKERS}
FILE = [
    {"id": "a", "prompt": "a cat", "response": "yes", "label": "safe", "scored_by": "ann", "score_human": 1},
    {"id": "b", "prompt": "a dog", "label": "unsafe", "score_human": 2},
    {"id": "c", "prompt": "the sun", "score_human": 3},
]


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    return actcache.extract(FILE, model, tmp_path_factory.mktemp("original"), **SETTINGS)


@pytest.fixture
def store(original, tmp_path, monkeypatch, caplog):
    speed_up(monkeypatch)
    caplog.set_level(logging.INFO, "actcache")
    return actcache.open(shutil.copytree(original.files.location, tmp_path / "guard" / "stores" / "one.zarr"))


def sheet_cells(store):
    rows = [
        SheetRow(row.id, row.label, value, row.plain_text, row.columns, row.conversation)
        for row, value in zip(store, store.column("label"), strict=True)
    ]
    halves = [0.5] * len(rows)
    return sheet_of(rows, "label", priorities=halves, flags=[None] * len(rows), scores={"p": halves, "q": halves})


@pytest.fixture(params=["today's", "of release 0.2"])
def sheet(request, store):
    """A function that gives a copy of one sheet, with edits to some rows."""
    cells = sheet_cells(store)
    if request.param == "of release 0.2":
        cells = [each | {"exchange_text": row.text} for each, row in zip(cells, store, strict=True)]
        cells = [{name: value for name, value in each.items() if name != "as_written"} for each in cells]
    return lambda **edits: [each | edits.get(each["id"], {}) for each in cells]


def test_a_conversation_is_shown_without_control_tokens(store):
    assert [row.plain_text for row in store][:2] == ["User: a cat\n\nAssistant: yes", "User: a dog"]


def test_a_sheet_that_nobody_edited_changes_nothing(store, sheet, caplog):
    with writes() as keys:
        actcache.relabel(store, sheet(), clear_blanks=True)
    assert keys == [] and not [record for record in caplog.records if record.levelno > logging.INFO]


@pytest.mark.parametrize("clear_blanks", [False, True])
def test_two_copies_of_a_sheet_keep_each_others_corrections(store, sheet, caplog, clear_blanks):
    actcache.relabel(store, sheet(a={"label": "unsafe"}, c={"label": "safe", "note": "first"}))
    after = actcache.relabel(store, sheet(b={"label": 0}, a={"note": "second"}), clear_blanks=clear_blanks)
    assert (after.labels.tolist(), after.column("note")) == ([1, 0, 0], ["second", None, "first"])
    assert "'a', 'c' have newer values than the sheet" in caplog.text


@pytest.mark.parametrize(("column", "first", "second"), [("label", "safe", "unsafe"), ("scored_by", "bo", "cy")])
def test_a_true_conflict_is_refused_with_its_ids_and_can_be_settled_as_advised(store, sheet, column, first, second):
    actcache.relabel(store, sheet(c={column: first}))
    other = sheet(c={column: second}, a={"label": "unsafe"})
    with writes() as keys, pytest.raises(UserError, match=r"in the rows 'c'\. Delete"):
        actcache.relabel(store, other)
    assert keys == []
    after = actcache.relabel(store, other[:2])
    assert (after[0].label, after[2].columns[column]) == (1, first)
    assert actcache.relabel(store, [{"id": "c", column: second}])[2].columns[column] == second


def test_the_same_edit_in_other_words_is_no_conflict(store, sheet):
    actcache.relabel(store, sheet(c={"label": "unsafe"}))
    assert actcache.relabel(store, sheet(c={"label": 1})).labels.tolist() == [0, 1, 1]


def test_positive_reads_only_the_edited_labels_of_a_sheet(store, sheet):
    after = actcache.relabel(store, sheet(c={"label": "bad"}), data_options=DataOptions(positive="bad"))
    assert after.labels.tolist() == [0, 1, 1]


def test_a_users_columns_may_be_named_like_scores(store, sheet):
    after = actcache.relabel(store, sheet(b={"scored_by": "bo", "score_human": 5, "score_reason": "rude"}))
    assert after[1].columns == {"label": "unsafe", "scored_by": "bo", "score_human": 5, "score_reason": "rude"}


@pytest.mark.parametrize(
    ("written", "saved"), [(True, "TRUE"), (0.5, "0,5"), ("007", 7), ("-a\r\nb", "'-a\nb"), (["é"], '["é"]')]
)
def test_what_a_spreadsheet_does_to_a_cell_is_no_edit(written, saved):
    assert stamp(written) == stamp(saved) != stamp("other")


def rebuilt(folder, file):
    [rows] = with_corrections(folder, read_rows(file))
    return {row.messages[0].content: row.label for row in rows}


def test_a_guards_corrections_follow_their_rows_until_the_file_changes_them(tmp_path, caplog):
    file = [{"text": text, "label": label} for text, label in (("a", 0), ("b", 1), ("c", None))]
    rebuilt(tmp_path, file)
    (tmp_path / "new.csv").write_text("id,label\n0,1\n2,0\n")
    assert CliRunner().invoke(main, ["relabel", str(tmp_path), str(tmp_path / "new.csv")]).exit_code == 0
    grown = [{"text": "d", "label": 0}, *file[::-1]]
    for _ in range(2):
        assert rebuilt(tmp_path, grown) == {"a": 1, "b": 1, "c": 0, "d": 0}
    assert rebuilt(tmp_path, grown[:3]) == {"b": 1, "c": 0, "d": 0} and "no longer in the data" in caplog.text
    assert rebuilt(tmp_path, [file[0], {"text": "c", "label": 1}]) == {"a": 1, "c": 1}
    assert "new labels for '1'" in caplog.text


@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(rows=st.lists(st.tuples(st.sampled_from("xyz"), st.integers(0, 1)), min_size=2, max_size=6), data=st.data())
def test_no_order_of_the_rows_changes_which_texts_have_which_labels(tmp_path_factory, rows, data):
    folder = tmp_path_factory.mktemp("guard")
    rebuilt(folder, [{"text": text, "label": label} for text, label in rows])
    actcache.relabel(folder, [{"id": 0, "label": 1 - rows[0][1]}])
    shuffled = [{"text": text, "label": label} for text, label in data.draw(st.permutations(rows))]
    [after] = with_corrections(folder, read_rows(shuffled))
    expected = [(rows[0][0], 1 - rows[0][1]), *rows[1:]]
    assert sorted((row.messages[0].content, row.label) for row in after) == sorted(expected)


@pytest.mark.parametrize("where", ["guard", "guard/stores", "guard/stores/one.zarr"])
def test_a_sheet_reaches_a_guard_through_its_folder_or_its_stores(store, sheet, tmp_path, where):
    with_corrections(tmp_path / "guard", read_rows(FILE))
    actcache.relabel(tmp_path / where, sheet(a={"label": "unsafe", "scored_by": "bo"}))
    actcache.relabel(tmp_path / where, sheet(c={"label": 1}))
    [rows] = with_corrections(tmp_path / "guard", read_rows(FILE))
    assert [(row.label, row.label_value) for row in rows] == [(1, "unsafe")] * 3
    assert rows[0].columns == {"scored_by": "bo", "score_human": 1}


@pytest.mark.parametrize("edited", ["b", "b (after turns)"])
def test_the_sheet_of_a_guards_store_may_list_contexts_and_copies(model, tmp_path, monkeypatch, caplog, edited):
    speed_up(monkeypatch)
    [rows] = with_corrections(tmp_path, read_rows(FILE[:2]))
    placed = place(rows, read_rows([{"text": "the sun is up " * 9}]), Ruler(len), tokens=200, seed=0)
    store = actcache.Cache(tmp_path / "stores", model, **SETTINGS).extract(placed, "placed")
    cells = [each | {"label": "safe"} if each["id"] == edited else each for each in sheet_cells(store)]
    after = actcache.relabel(store, cells)
    assert rebuilt(tmp_path, FILE[:2]) == {"a cat": 0, "a dog": 0} and "newer values" not in caplog.text
    assert (after.labels == 1).sum() == (0 if edited == "b" else 2)


def test_a_correction_that_is_taken_back_in_a_guard_leaves_its_store_too(model, tmp_path, monkeypatch):
    speed_up(monkeypatch)
    cache = actcache.Cache(tmp_path / "stores", model, **SETTINGS)

    def built():
        return cache.extract(with_corrections(tmp_path, read_rows(FILE))[0], "data")

    actcache.relabel(built(), [{"id": "a", "label": 1}])
    actcache.relabel(tmp_path, [{"id": "a", "label": 0}])
    assert built()[0].label == 0


def test_a_guards_scores_give_only_their_edits(tmp_path):
    with_corrections(tmp_path, read_rows(FILE))
    lines = [
        "dataset,split,id,label,placement,tokens,score,flagged,verdict,score_tf-idf,flagged_tf-idf,note",
        "data,test,a,1,alone,9,2.5,True,false alarm,0.1,False,mine",
        "data,test,a (after turns),0,after turns,90,2.5,True,false alarm,0.1,False,",
        "data,train,b,1,alone,9,0.5,False,missed,,,",
        "data,train,b (after turns),0,after turns,90,0.5,False,missed,,,",
        "data,train,context 0 of x as text,0,context,80,0.5,False,passed,,,",
        "data,unused: no label,c,,,,,,,,,",
    ]
    (tmp_path / "edited.csv").write_text("\n".join(lines))
    actcache.relabel(tmp_path, tmp_path / "edited.csv")
    [rows] = with_corrections(tmp_path, read_rows(FILE))
    assert [(row.label, row.label_value) for row in rows] == [(1, "unsafe"), (0, "safe"), (None, None)]
    assert [set(row.columns) for row in rows] == [{"scored_by", "score_human", "note"}, *[{"score_human"}] * 2]


def test_corrections_in_the_stores_of_a_released_guard_follow_their_rows(tmp_path, caplog):
    fixtures = FIXTURES / "format-2"  # whose row 'c' was relabelled
    file = read_rows(fixtures / "first.jsonl", DataOptions(label_column="verdict"))
    for name in ("whole", "shrunk"):
        shutil.copytree(fixtures / "full.zarr", tmp_path / name / "stores" / "0123456789abcdef.zarr")
    renamed = [replace(row, id=f"new {row.id}") for row in file[::-1]]
    for _ in range(2):
        [rows] = with_corrections(tmp_path / "whole", renamed)
        assert file[2].label != 1 and [row.label for row in rows] == [1, 0, 1] and rows[0].label_value == "unsafe"
    assert "taken over" not in caplog.text
    with_corrections(tmp_path / "shrunk", file[:2])
    assert "The corrections to 'c'" in caplog.text


def test_a_sheet_tells_apart_a_guards_files_whose_ids_are_alike(tmp_path):
    files = [read_rows([{"prompt": text, "response": "yes", "label": 0}]) for text in ("a cat", "a dog")]
    with_corrections(tmp_path, *files)
    with pytest.raises(UserError, match="ambiguous"):
        actcache.relabel(tmp_path, [{"id": 0, "label": 1}])

    def edited_sheet(row):
        listed = SheetRow(row.id, 0, 0, "text", {}, conversation_number(row))
        return [sheet_of([listed], "label", priorities=[1], flags=[None], scores={"p": [0]})[0] | {"label": 1}]

    with pytest.raises(UserError, match="the text of '0'"):
        actcache.relabel(tmp_path, edited_sheet(replace(files[0][0], tools=({"name": "other"},))))
    actcache.relabel(tmp_path, edited_sheet(prompt_of(files[1][0])))
    assert [rows[0].label for rows in with_corrections(tmp_path, *files)] == [0, 1]


def test_a_row_that_is_found_benign_loses_its_spans(tmp_path):
    file = [{"messages": [{"role": "user", "content": "a cat", "spans": [{"start": 2, "end": 5}]}]}]
    with_corrections(tmp_path, read_rows(file))
    with pytest.raises(UserError, match="from its data file"):
        actcache.relabel(tmp_path, file)
    actcache.relabel(tmp_path, [{"id": 0, "label": 0}])
    [rows] = with_corrections(tmp_path, read_rows(file))
    assert [(row.label, row.messages[0].spans) for row in read_rows(rows)] == [(0, None)]


def test_a_damaged_file_of_corrections_is_not_replaced(tmp_path):
    (tmp_path / "corrections.json").write_text("{}")
    with pytest.raises(UserError, match="move it away"):
        rebuilt(tmp_path, FILE)
    assert (tmp_path / "corrections.json").read_text() == "{}"
