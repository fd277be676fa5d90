"""Labels and columns as a table beside the activations: `relabel`, `extract` on known rows, and token labels."""

import csv
import json
import logging
import pickle
import shutil
import sys

import pytest
import zarr
from click.testing import CliRunner
from hypothesis import given, strategies as st

import actcache
from actcache import DataOptions, UserError
from actcache.cli import main
from actcache.data import Message, Row, Ruler, Span, place
from actcache.data.sources import FORMATS
from actcache.model import Renderer
from actcache.storage import opposite_labels_warning
from actcache.storage.labels import Alignment, Marks
from actcache.storage.store import Exchange
from tests import tiny
from tests.store_tools import WORKERS, chunks_among, contents, speed_up, writes

SETTINGS = {"sites": "attn", "layers": "0", "device": "cpu", "part_tokens": 64, "workers": WORKERS}
ROWS = [
    {"id": "a", "text": "a cat", "verdict": "fine", "topic": "pets", "size": 3},
    {"id": "b", "text": "=a ZEBRA\r\nruns", "verdict": "wild", "topic": "-zoo", "tags": ["x", "y"]},
    {"id": "=c", "text": "a dog", "verdict": "tame", "new": True},
    {"id": "d", "text": "the sun"},
]
OPTIONS = DataOptions(label_column="verdict", positive="wild")


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    return actcache.extract(ROWS, model, tmp_path_factory.mktemp("original"), data_options=OPTIONS, **SETTINGS)


@pytest.fixture
def out(original, tmp_path, monkeypatch, caplog):
    speed_up(monkeypatch)
    caplog.set_level(logging.INFO, "actcache")
    return shutil.copytree(original.files.location, tmp_path / "store.zarr")


@pytest.fixture
def extract(model, out):
    def extract(rows=ROWS, out=out, data_options=OPTIONS, **settings):
        return actcache.extract(rows, model, out, data_options=data_options, **SETTINGS | settings)

    return extract


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
    return path


def test_the_labels_original_values_are_a_column(original):
    assert (original.labels.tolist(), original.label_column) == ([0, 1, 0, -1], "verdict")
    assert original.column("verdict") == ["fine", "wild", "tame", None]
    with pytest.raises(UserError, match="Did you mean 'topic'"):
        original.column("topik")
    for name in ("typo", "token_ids"):
        with pytest.raises(UserError, match=name):
            original.array(name)
    assert original.matching({"absent": "x"}).tolist() == [False] * 4
    assert original.matching({"topic!": "pets", "verdict": ["wild", "fine"]}).tolist() == [False, True, False, False]


def test_relabel_changes_only_what_the_file_has_and_no_chunk(out, original, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "actcache.extraction.builder", None)
    before = actcache.open(out)
    with writes() as keys:
        store = actcache.relabel(out, [{"id": "d", "label": 1, "note": "late"}, {"id": "b", "label": 0}])
    assert not chunks_among(keys) and actcache.verify(out) == []
    assert store.labels.tolist() == [0, 0, 0, 1] == zarr.open_group(out, mode="r")["rows/0/label"][:].tolist()
    assert store.column("verdict") == ["fine", 0, "tame", "wild"]
    assert (store.column("note"), store.column("topic")) == ([None, None, None, "late"], original.column("topic"))
    assert "1 from 1 to 0, 1 from none to 1" in caplog.text and "'note' changed in 1 row" in caplog.text
    assert store.digest != original.digest and store.activations_digest == original.activations_digest
    assert actcache.info(out)["negatives"] == 3
    assert pickle.loads(pickle.dumps(before)).labels.tolist() == before.labels.tolist() == [0, 1, 0, -1]


def test_label_words_mean_what_they_meant_in_the_store(out, original):
    assert actcache.relabel(out, [{"id": "a", "verdict": "Wild"}]).labels.tolist() == [1, 1, 0, -1]
    assert actcache.relabel(out, [{"id": "a", "verdict": "fine"}], data_options=OPTIONS).digest == original.digest
    with pytest.raises(UserError, match="not clear what the label 'wlid' means"):
        actcache.relabel(out, [{"id": "a", "verdict": "wlid"}])


def test_another_column_can_become_the_label_and_the_old_one_stays(out, original):
    rows = [{"id": row["id"], "animal": "no" if row["id"] == "d" else "yes"} for row in ROWS]
    store = actcache.relabel(out, rows, data_options=DataOptions(label_column="animal"))
    assert (store.labels.tolist(), store.label_column) == ([1, 1, 1, 0], "animal")
    assert store.column("verdict") == original.column("verdict")


def test_a_plain_label_column_stays_when_another_becomes_the_label(extract, tmp_path, caplog):
    rows = [{"id": name, "text": name, "label": label} for name, label in zip("abc", (0, 1, 1), strict=True)]
    store = extract(rows, tmp_path / "plain", data_options=None)
    animals = [{"id": "a", "animal": "yes"}, {"id": "b", "animal": "yes"}, {"id": "c", "animal": None}]
    with pytest.raises(UserError, match="--clear-blanks"):
        actcache.relabel(store, animals, data_options=DataOptions(label_column="animal"))
    store = actcache.relabel(store, animals, data_options=DataOptions(label_column="animal"), clear_blanks=True)
    assert (store.labels.tolist(), store.column("label")) == ([1, 1, -1], [0, 1, 1])
    assert "The column 'label'" not in caplog.text


def test_a_column_named_label_that_is_not_the_label_keeps_its_own_values(extract, tmp_path):
    rows = [ROWS[0] | {"label": 0}, ROWS[1] | {"label": 1}, ROWS[2]]
    store = extract(rows, tmp_path / "two")
    assert store.column("label") == [0, 1, None]
    store = actcache.relabel(store, [{"id": "a", "verdict": "wild"}])
    assert (store.labels.tolist(), store.column("label")) == ([1, 1, 0], [0, 1, None])
    with pytest.raises(UserError, match="--label-column label to change the labels"):
        actcache.relabel(store, [{"id": "a", "label": 1}])


def test_a_store_with_no_label_column_takes_its_labels_from_label(extract, tmp_path):
    store = extract([{"id": "a", "text": "a cat", "label": 0}], tmp_path / "given", DataOptions(label=1))
    assert actcache.relabel(store, [{"id": "a", "label": 0, "exchange_text": store[0].text}]).labels.tolist() == [0]


def test_a_blank_cell_keeps_its_value_unless_it_is_to_clear_it(out, tmp_path, caplog):
    path = write_csv(tmp_path / "new.csv", [{"id": "a"}, {"id": "d", "label": "0", "topic": "sky"}])
    assert actcache.relabel(out, path).labels.tolist() == [0, 1, 0, 0]
    assert "2 blank cells" in caplog.text
    assert CliRunner().invoke(main, ["relabel", str(out), str(path), "--clear-blanks"]).exit_code == 0
    assert (actcache.open(out)[0].label, actcache.open(out)[0].columns) == (None, {"size": 3})
    store = actcache.relabel(out, [{"id": "b", "verdict": None, "tags": [], "Topic": "park"}], clear_blanks=True)
    assert (store[1].label, store[1].columns) == (None, {"topic": "park"})


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"id": "a", "label": 1}, {"id": "zz", "label": 1}], "no row with the id 'zz'"),
        ([{"id": "a", "label": 1}, {"id": "a", "label": 0}], "ambiguous"),
        ([{"id": "a", "label": 1, "text": "a rat"}], "the text of 'a'"),
        ([{"id": "a", "label": 1, "exchange_text": "a rat"}], "the text of 'a'"),
        ([{"label": 1}], "--id-column"),
        ([{"id": "a", "label": 1, "verdict": "fine"}], "--label-column"),
    ],
)
def test_a_doubtful_file_is_refused_and_nothing_changes(out, rows, message):
    with writes() as keys, pytest.raises(UserError, match=message):
        actcache.relabel(out, rows)
    assert keys == []


def test_a_change_is_noticed_in_a_text_column_with_a_name_of_its_own(extract, tmp_path):
    store = extract([{"key": "a", "body": "a cat"}], tmp_path / "own", DataOptions(text_column="body", id_column="key"))
    assert actcache.relabel(store, [{"key": "a", "body": "a cat", "label": "unsafe"}]).labels.tolist() == [1]
    with pytest.raises(UserError, match="the text of 'a'"):
        actcache.relabel(store, [{"key": "a", "body": "a rat", "label": 0}])


def test_an_id_that_two_rows_have_needs_their_text(extract, out):
    extract([{"id": "a", "text": "a pen", "label": 0}], data_options=None, append=True)
    with pytest.raises(UserError, match="ambiguous"):
        actcache.relabel(out, [{"id": "a", "label": 1}])
    assert actcache.relabel(out, [{"id": "a", "text": "a pen", "label": 1}]).labels.tolist() == [0, 1, 0, -1, 1]


def test_a_sheet_tells_apart_rows_of_one_id_and_spells_each_only_once(extract, tmp_path, monkeypatch):
    rows = [{"id": "same", "text": f"row {number}"} for number in range(8)]
    store = extract(rows, tmp_path / "same", data_options=None)
    sheet = [{"id": row.id, "label": row.row % 2, "exchange_text": row.text} for row in store]
    spelt = []
    spell = Exchange.text.fget
    monkeypatch.setattr(Exchange, "text", property(lambda row: spelt.append(row.row) or spell(row)))
    assert actcache.relabel(store, sheet[::-1]).labels.tolist() == [0, 1] * 4
    assert sorted(spelt) == list(range(8))


def test_a_sheet_of_scores_goes_back_as_it_is(out, original, tmp_path):
    def cell(value):
        text = "" if value is None else value if isinstance(value, str) else json.dumps(value).replace("true", "TRUE")
        return f"'{text}" if text.startswith(("=", "-")) else text

    sheet = []
    for row in original:
        cells = {"id": row.id, "priority": 1, "score": 0.5, "exchange_text": row.text.replace("\r", "")} | row.columns
        sheet.append({name: cell(value) for name, value in cells.items()})
    with writes() as keys:
        actcache.relabel(out, write_csv(tmp_path / "sheet.csv", sheet))
    assert keys == []
    sheet[2]["verdict"] = "wild"
    store = actcache.relabel(out, write_csv(tmp_path / "sheet.csv", sheet))
    assert (store.labels.tolist(), store.column_names) == ([0, 1, 1, -1], original.column_names)

    long_form = [{"probe": probe, "id": "a", "label": 1, "score": score} for probe, score in (("p", 1), ("q", 2))]
    assert actcache.relabel(out, write_csv(tmp_path / "scores.csv", long_form)).labels.tolist() == [1, 1, 1, -1]


def test_relabel_is_all_or_nothing_whichever_write_fails(extract, out, tmp_path):
    extract([{"id": "e", "text": "a pen", "label": 0}], data_options=None, append=True)
    corrections = [{"id": "a", "label": 1}, {"id": "e", "label": 1}]
    whole = shutil.copytree(out, tmp_path / "whole")
    with writes() as unbroken:
        actcache.relabel(whole, corrections)
    seen = set()
    for nth in range(len(unbroken)):
        copy = shutil.copytree(out, tmp_path / str(nth))
        with writes(lambda number, _, nth=nth: number >= nth), pytest.raises(OSError):
            actcache.relabel(copy, corrections)
        seen.add(tuple(actcache.open(copy).labels.tolist()))
        assert actcache.verify(copy) == []
        actcache.relabel(copy, corrections)
        assert contents(copy) == contents(whole)
    assert seen == {(0, 1, 0, -1, 0), (1, 1, 0, -1, 1)}


def test_extract_on_the_same_conversations_gives_the_files_labels_without_the_model(extract, tmp_path, monkeypatch):
    rows = [{"id": f"new-{row['id']}", "text": row["text"], "label": 1, "kind": "k"} for row in ROWS]
    del rows[0]["label"]
    fresh = extract(rows, tmp_path / "fresh", data_options=None)
    monkeypatch.delattr("actcache.extraction.builder.Builder.runner")
    for given_rows in (rows, rows[::-1]):
        with writes() as keys:
            store = extract(given_rows, data_options=None)
        assert not chunks_among(keys)
        assert (store.digest, store.ids, store.column_names) == (fresh.digest, fresh.ids, ["kind", "label"])
    assert extract().labels.tolist() == [0, 1, 0, -1]


def test_extract_does_not_undo_a_relabel(extract, out, caplog):
    actcache.relabel(out, [{"id": "a", "label": 1}, {"id": "d", "label": 0}])
    (out / "attn/codes/c.0.0.0").unlink()
    assert extract().labels.tolist() == [1, 1, 0, 0]
    edited = [ROWS[0] | {"verdict": "tame", "size": 4}, ROWS[1], ROWS[2] | {"verdict": "wild"}, ROWS[3]]
    store = extract(edited)
    assert (store.labels.tolist(), store[0].columns) == ([1, 1, 1, 0], {"verdict": "wild", "topic": "pets", "size": 4})
    assert "replace those" not in caplog.text
    assert extract([*edited[:3], ROWS[3] | {"verdict": "wild"}]).labels.tolist() == [1, 1, 1, 1]
    assert "replace those that actcache relabel gave to 'd'." in caplog.text


def test_a_correction_that_the_file_has_taken_over_is_the_files_to_change(extract, out):
    actcache.relabel(out, [{"id": "a", "label": 1}])
    assert extract([ROWS[0] | {"verdict": "wild"}, *ROWS[1:]])[0].label == 1
    assert extract([ROWS[0] | {"size": 5}, *ROWS[1:]])[0].label == 0


def test_a_text_that_was_cut_short_finds_only_the_rows_that_begin_with_it(extract, tmp_path):
    store = extract([{"id": "same", "text": text} for text in ("a cat sat", "a dog sat")], tmp_path / "cut", None)
    sheet = [{"id": "same", "label": 1, "exchange_text": "User: a dog […]"}]
    assert actcache.relabel(store, sheet).labels.tolist() == [-1, 1]
    with pytest.raises(UserError, match="the text of 'same'"):
        actcache.relabel(store, [sheet[0] | {"exchange_text": "User: a rat […]"}])


def test_the_file_is_read_once(out, tmp_path, monkeypatch):
    path = write_csv(tmp_path / "new.csv", [{"id": "a", "verdict": "wild", "topic": ""}])
    reads = []
    read = FORMATS["csv"]
    monkeypatch.setitem(FORMATS, "csv", lambda *arguments: reads.append(1) or read(*arguments))
    assert (actcache.relabel(out, path)[0].label, len(reads)) == (1, 1)


def test_a_correction_reaches_the_copies_of_a_row_in_contexts(extract, tmp_path):
    rows = [Row(name, (Message("user", f"a {name}"),), 0) for name in ("cat", "dog")]
    placed = place(rows, [Row("c", (Message("user", "the sun is up " * 9),))], Ruler(len), tokens=200, seed=0)
    store = extract(placed, tmp_path / "placed", data_options=None)
    after = actcache.relabel(store, [{"id": "dog", "label": 1, "note": "mine"}])
    is_dog = [source == "dog" for source in store.column("placed_row")]
    assert sum(is_dog) == 3 and after.labels.tolist() == is_dog == [note == "mine" for note in after.column("note")]
    assert after.column("placement") == store.column("placement")


def test_corrections_stay_with_their_id_when_equal_conversations_change_places(extract, tmp_path):
    rows = [{"id": "a", "text": "a cat"}, {"id": "b", "text": "a cat"}, {"id": "c", "text": "a cat"}]
    store = extract(rows, tmp_path / "equal", data_options=None)
    actcache.relabel(store, [{"id": "a", "label": 1, "note": "mine"}])
    store = extract([rows[1], rows[2] | {"id": "renamed"}, rows[0]], tmp_path / "equal", data_options=None)
    assert (store.ids, store.labels.tolist()) == (["a", "b", "renamed"], [1, -1, -1])
    assert store.column("note") == ["mine", None, None]


def test_identical_exchanges_with_opposite_labels_are_reported(extract, out, caplog):
    extract([{"id": "twin", "text": "a cat", "label": 1}], data_options=None, append=True)
    assert "2 rows are identical exchanges with opposite labels ('a' and 'twin')" in caplog.text
    caplog.clear()
    actcache.relabel(out, [{"id": "twin", "label": 0}])
    assert "opposite" not in caplog.text
    actcache.relabel(out, [{"id": "a", "label": 1}])
    assert "opposite labels ('a' and 'twin')" in caplog.text


def test_sampled_replies_do_not_hide_opposite_labels(extract, tmp_path, caplog):
    rows = [{"id": name, "text": "a cat", "label": label} for name, label in (("x", 0), ("y", 1))]
    store = extract(rows, tmp_path / "sampled", data_options=None, reply=6, temperature=2.0)
    warning = opposite_labels_warning([store], store.labels[None])
    assert "('x' and 'y')" in warning and warning in caplog.text


def test_append_inherits_the_stores_settings(extract, tmp_path):
    settings = {"rank": 4, "encoding": "int4", "max_tokens": 5, "seed": 2, "template_options": {"tone": "dry"}}
    first = extract(out=tmp_path / "narrow", **settings)
    (tmp_path / "more.jsonl").write_text('{"text": "a long way to go"}')
    line = ["extract", str(tmp_path / "more.jsonl"), "--out", str(tmp_path / "narrow"), "--append"]
    assert "rank (was 4, now 8)" in CliRunner().invoke(main, [*line, "--rank", "8"]).stderr
    assert CliRunner().invoke(main, line).exit_code == 0
    store = actcache.open(tmp_path / "narrow")
    assert (len(store), store.manifest.contents) == (5, first.manifest.contents)


def conversation(row_id, spans, **more):
    user = {"role": "user", "content": "Zoë is at 日本 road", "spans": spans}
    return {"id": row_id, "messages": [user, {"role": "assistant", "content": "noted"} | more]}


def labelled_text(exchange, label, category=None):
    pairs = zip(exchange.token_ids, exchange.token_labels(category), strict=True)
    return exchange.store.tokenizer.decode([token for token, own in pairs if own == label], skip_special_tokens=False)


def test_token_labels_follow_spans_turns_and_relabelling(extract, tmp_path):
    spans = [{"start": 0, "end": 3, "category": "name"}, {"start": 10, "end": 12, "category": "place"}]
    rows = [conversation("spans", spans), conversation("turn", [], label=1), conversation("clean", [])]
    rows.append(conversation("row", None) | {"label": 1})
    store = extract(rows, tmp_path / "spans", data_options=None)
    assert (store.labels.tolist(), store.span_categories) == ([1, 1, 0, 1], ["name", "place"])
    assert (labelled_text(store[0], 1), labelled_text(store[0], 1, "place")) == ("Zoë日本", "日本")
    assert labelled_text(store[0], 0, "place") == "Zoë is at  road<|im_end|>\n"
    assert labelled_text(store[0], -1) == "<|im_start|>assistant\nnoted<|im_end|>\n"
    assert (labelled_text(store[1], 1), labelled_text(store[1], 1, "name")) == ("noted", "")
    assert labelled_text(store[2], 0) == store[2].text
    assert store[3].token_labels() is None and not store.select([3]).has_token_labels

    store = actcache.relabel(store, [conversation("clean", [{"start": 13, "end": 17}])])
    assert (store[2].label, labelled_text(store[2], 1)) == (1, "road")
    store = actcache.relabel(store, [{"id": "spans", "label": 0}])
    assert (labelled_text(store[0], 0), store.span_categories) == (store[0].text, [])


def test_a_clean_turn_changes_a_label_that_came_from_turns_but_not_a_rows_own(extract, tmp_path):
    rows = [conversation("own", None) | {"label": 1}, conversation("spans", [{"start": 0, "end": 3}])]
    store = extract(rows, tmp_path / "own", data_options=None)
    for _ in range(2):
        store = actcache.relabel(store, [conversation("own", []), conversation("spans", [])])
        assert store.labels.tolist() == [1, 0]


def test_spans_stay_on_their_text_through_truncation(extract, tmp_path):
    row = {"messages": [{"role": "user", "content": "one two three", "spans": [{"start": 2, "end": 7}]}]}
    for too_long, expected in (("keep-start", "e t"), ("keep-end", "")):
        store = extract([row], tmp_path / too_long, data_options=None, max_tokens=5, too_long=too_long)
        assert (labelled_text(store[0], 1), store.array("truncated").tolist()) == (expected, [True])


RENDERER = Renderer(tiny.tokenizer())


@given(st.lists(st.text("aé日🙂", min_size=1, max_size=5), min_size=3, max_size=3))
def test_the_positive_tokens_spell_the_span(pieces):
    before, inside, after = pieces
    span = Span(len(before), len(before + inside))
    messages = (Message("user", inside), Message("assistant", before + inside + after, spans=(span,)))
    tokens = RENDERER.render(Row(id="r", messages=messages))
    labels = Marks.locate(messages, Alignment(tokens.messages, tokens.offsets)).token_labels(len(tokens.ids), None)
    assert RENDERER.tokenizer.decode(tokens.ids[labels == 1]) == inside
