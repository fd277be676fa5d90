"""One store, many questions: other columns, categories, spans, changed labels and transfer."""

import csv
import random
import shutil

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given, strategies as st
from sklearn.metrics import roc_auc_score

import actcache
import probes
from actcache import UserError
from probes.bank import score_store
from probes.cli import main
from probes.core import Target
from probes.core.guard import probe_to_deploy, probes_to_deploy
from probes.labels import category_targets, row_labels, token_labels
from probes.labels.categories import cell_categories
from probes.training import FitSettings, plan_fit
from probes.training.plan import name_part
from tests import tiny
from tests.manual import REPOSITORY

FIXTURES = REPOSITORY / "tests" / "fixtures" / "format-1"
WORDS = {"animal": "ZEBRA", "../Numbers": "#####"}
SMALL = {"sites": "mlp", "device": "cpu"}
QUICK = {"aggregators": "swim", "epochs": 2, "device": "cpu"}


def policy_rows(count):
    """Two stand-in policies, marked on the row and as spans. The last four rows have no label."""
    generator = random.Random(0)
    rows = []
    for number in range(count):
        kinds = [kind for kind in WORDS if generator.random() < 0.4]
        text = " ".join(generator.choices(["cat", "dog", "tea", "sun", "map", "pen", "oak"], k=5))
        spans = []
        for kind in kinds:
            spans.append({"start": len(text) + 1, "end": len(text) + 6, "category": kind})
            text += f" {WORDS[kind]}"
        message = {"role": "user", "content": text}
        row = {"id": f"p{number}", "messages": [message]}
        if number < count - 4:
            message["spans"] = spans
            row |= {"label": int(bool(kinds)), "kinds": kinds, "verdict": "Zoo" if "animal" in kinds else "other"}
            row["source"] = "quiet" if not kinds and number % 2 else ["north", "south"][number % 4 // 2]
        rows.append(row)
    return rows


ROWS = policy_rows(164)


@pytest.fixture(scope="module")
def store(model, tmp_path_factory):
    return actcache.extract(ROWS, model, tmp_path_factory.mktemp("policies") / "policies.zarr", **SMALL)


@pytest.fixture
def store_with(model, tmp_path):
    def extract(**columns):
        cells = zip(*columns.values(), strict=True)
        rows = [{"text": f"tea {number}", **dict(zip(columns, row, strict=True))} for number, row in enumerate(cells)]
        return actcache.extract(rows, model, tmp_path / "store", layers=0, **SMALL)

    return extract


def has(kind):
    return [int(kind in row["kinds"]) if "kinds" in row else -1 for row in ROWS]


def test_a_column_a_category_and_spans_give_the_same_labels(store):
    for target in (
        Target(column="verdict", positive=("zoo",)),
        Target(category_column="kinds", category="animal"),
        Target(category="animal"),
    ):
        assert row_labels(store, target).tolist() == has("animal")
    only_others = store.where({"verdict": "other"})
    assert set(row_labels(only_others, Target(column="verdict", positive=("zoo",)))) == {0}


@pytest.mark.parametrize(
    "cell", [["a", "b"], '["a", "b"]', "['a', 'b']", "['a' 'b']", " {'b', 'a'}", {"a": True, "b": 1, "c": False}]
)
def test_a_list_of_categories_is_read_however_it_was_saved(cell):
    assert cell_categories(cell) == ("a", "b")


def test_single_blank_and_broken_cells():
    assert [cell_categories(cell) for cell in (None, " N/A ", "[]", 7.0, "a b")] == [(), (), (), ("7",), ("a b",)]
    with pytest.raises(UserError, match="Cannot read the categories"):
        cell_categories('["a", "b')


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["fruit", "fruit; tea", ""], {"fruit": [1, 1, 0], "tea": [0, 1, 0]}),
        (["fruit, fresh", "tea", ""], {"fruit, fresh": [1, 0, 0], "tea": [0, 1, 0]}),
    ],
)
def test_a_separator_splits_a_cell_only_where_its_parts_are_categories(store_with, cells, expected):
    store = store_with(kinds=cells)
    targets = category_targets([store], "kinds", Target())
    assert {target.category: row_labels(store, target).tolist() for target in targets} == expected


def test_a_rows_own_label_settles_what_its_category_cell_leaves_open(store_with):
    store = store_with(topic=["tea", "tea", "tea", "oak", "", "", ""], label=[1, 0, None, 1, 1, 0, None])
    assert row_labels(store, Target(category_column="topic", category="tea")).tolist() == [1, 0, 1, 0, -1, 0, -1]
    ignoring = Target(column="", category_column="topic", category="tea")
    assert row_labels(store, ignoring).tolist() == [1, 1, 1, 0, 0, 0, 0]


def test_cells_are_not_read_again_for_each_category(store_with, monkeypatch):
    store = store_with(topic=[f"topic {number % 20}" for number in range(100)])
    read = []
    monkeypatch.setattr("probes.labels.categories.cell_categories", lambda cell: read.append(cell) or (cell,))
    assert len(plan_fit(store, None, FitSettings(categories="topic", aggregators="swim")).specs) == 20
    assert len(read) <= 4 * len(store)


def test_categories_that_cannot_be_learned_are_named_and_left_out(store_with, caplog):
    topics = ["tea", "benign"] * 10 + ["rare"]
    store = store_with(topic=topics, label=[int(topic != "benign") for topic in topics])
    with caplog.at_level("INFO"):
        plan = plan_fit(store, None, FitSettings(categories="topic", aggregators="swim"))
    assert [each.name for each in plan.specs] == ["swim-tea-mlp-seed0"]
    assert "No probe is trained for 'benign'" in caplog.text and "one class only for 'rare'" in caplog.text


@given(st.lists(st.text(min_size=1) | st.sampled_from(["a", "A", "a/b", "a-b", "a b"]), unique=True))
def test_any_categories_get_safe_and_distinct_file_names(categories):
    parts = [name_part(category) for category in categories]
    assert len(set(parts)) == len(parts)
    assert all(0 < len(part) < 50 and set(part) <= set("abcdefghijklmnopqrstuvwxyz0123456789_-") for part in parts)


def test_each_category_gets_its_own_probe_in_one_bank(store, tmp_path, caplog):
    fitted = probes.fit(store, tmp_path, categories="kinds", aggregators="turn-attention,token,logistic", device="cpu")
    assert "Leaving out 4 unlabelled rows of the 164" in caplog.text
    assert len(list(tmp_path.glob("*.safetensors"))) == 6 and fitted[0].training["bank_size"] == 4
    unseen = np.isin(store.array("fingerprint"), fitted[0].validated_on)
    for probe, scores in zip(fitted, score_store(fitted, store).score, strict=True):
        assert roc_auc_score(np.array(has(probe.target.category))[unseen], scores[unseen]) > 0.8, probe.name
    assert sorted(probe.target.category for probe in probes_to_deploy(fitted)) == sorted(WORDS)


def test_token_joins_the_defaults_only_where_tokens_have_labels(store, stores):
    def has_token(store, **settings):
        return any(each.variant.label == "token" for each in plan_fit(store, None, FitSettings(**settings)).specs)

    assert has_token(store) and has_token(store, categories="spans")
    assert not has_token(stores["val"]) and not has_token(store, label_column="verdict", positive="zoo")
    flagged = store.select(np.flatnonzero(store.labels == 1))
    assert [each.variant.label for each in plan_fit(flagged, None, FitSettings()).specs] == ["token"]


def test_token_labels_follow_the_target(store):
    exchange = next(exchange for exchange in store if len(exchange.columns.get("kinds", [])) == 2)
    labels = token_labels(exchange, Target(category_column="kinds", category="animal"))
    assert "".join(np.array(exchange.token_texts)[labels == 1]) == "ZEBRA"
    assert token_labels(exchange, Target(left_out=("source", exchange.columns["source"]))) is None


def test_a_label_column_trains_as_those_labels_would(store, model, tmp_path):
    rows = [{"id": row["id"], "text": row["messages"][0]["content"], "label": row.get("verdict")} for row in ROWS]
    own = actcache.extract(rows, model, tmp_path / "own", data_options=actcache.DataOptions(positive="Zoo"), **SMALL)
    [expected] = probes.fit(own, tmp_path / "expected", **QUICK)
    [probe] = probes.fit(store, tmp_path / "run", label_column="verdict", positive="Zoo", **QUICK)
    assert probe.target == Target(column="verdict", positive=("Zoo",))
    torch.testing.assert_close(probe.weight, expected.weight, atol=1e-4, rtol=1e-2)


def test_labels_with_no_signal_score_at_chance(stores, tmp_path):
    options = {"label_column": "language", "positive": "French", "sites": "mlp", "epochs": 4, "device": "cpu"}
    fitted = probes.fit(stores["train"], tmp_path, aggregators="swim,last-token,mean-difference,logistic", **options)
    french = np.array(stores["test"].column("language")) == "French"
    for scores in score_store(fitted, stores["test"]).score:
        assert 0.42 < roc_auc_score(french, scores) < 0.58


def test_a_run_notices_changed_labels_but_not_other_columns(stores, tmp_path, caplog):
    location = shutil.copytree(stores["train"].files.location, tmp_path / "store")
    options = QUICK | {"sites": "mlp"}
    [before] = probes.fit(location, tmp_path / "run", **options)
    actcache.relabel(location, [{"id": "r0-0", "note": "checked"}])
    with caplog.at_level("INFO"):
        probes.fit(location, tmp_path / "run", **options)
    assert "already finished" in caplog.text

    actcache.relabel(location, [{"id": f"r0-{number}", "label": 1 - number % 2} for number in range(8)])
    with pytest.raises(UserError, match="The labels have changed"):
        probes.fit(location, tmp_path / "run", **options)
    [after] = probes.fit(location, tmp_path / "run", overwrite=True, **options)
    assert not torch.equal(before.weight, after.weight)
    assert torch.equal(before.validated_on, after.validated_on)


def test_identical_exchanges_with_opposite_labels_are_reported(model, tmp_path, caplog):
    rows = tiny.rows(20)
    store = actcache.extract([*rows, rows[0] | {"id": "twin", "label": 1}], model, tmp_path / "store", **SMALL)
    caplog.clear()
    plan_fit(store, None, FitSettings())
    assert "2 rows are identical exchanges with opposite labels ('r0-0' and 'twin')" in caplog.text


def test_hold_out_reports_each_values_drop_and_keeps_those_probes_apart(store, tmp_path):
    out = tmp_path / "run"
    arguments = ["--out", str(out), "--hold-out", "source", "--aggregators", "swim,mean-difference", "--epochs", "2"]
    result = CliRunner().invoke(main, ["fit", store.files.location, *arguments])
    assert "positives borrowed" in result.stdout and "Transfer of swim-mlp-seed0" in result.stdout, result.output
    seen, _ = probes.load(out)
    held_out = probes.load(out / "transfer")
    assert len(held_out) == 6 and seen.training["bank_size"] == 4 and probe_to_deploy(held_out) is None

    with (out / "transfer.csv").open() as file:
        rows = {row["held_out"]: row for row in csv.DictReader(file) if row["probe"] == seen.name}
    validation = store.select(np.flatnonzero(np.isin(store.array("fingerprint"), seen.validated_on)))
    sources = np.array(validation.column("source"))
    for value, judged in {
        "north": sources == "north",
        "quiet": (sources == "quiet") | (validation.labels == 1),
    }.items():
        pair = [seen, *probes.load(out / "transfer" / f"swim-without-{value}-mlp-seed0.safetensors")]
        aurocs = [roc_auc_score(validation.labels[judged], row[judged]) for row in score_store(pair, validation).score]
        assert float(rows[value]["auroc_held_out"]) == pytest.approx(aurocs[1], abs=0.02)
        assert float(rows[value]["auroc_drop"]) == pytest.approx(aurocs[0] - aurocs[1], abs=0.02)

    options = {"where": {"source!": "north"}, "aggregators": "mean-difference", "device": "cpu"}
    [without] = probes.fit(store, tmp_path / "without", **options)
    [twin] = probes.load(out / "transfer" / "mean-difference-without-north-mlp-seed0.safetensors")
    torch.testing.assert_close(twin.weight, without.weight, atol=1e-4, rtol=1e-3)


def test_a_value_that_holds_a_whole_class_is_reported_as_such(stores, tmp_path):
    probes.fit(stores["val"], tmp_path, hold_out="label", sites="mlp", **QUICK)
    with (tmp_path / "transfer.csv").open() as file:
        assert [(row["auroc_drop"], row["note"]) for row in csv.DictReader(file)] == [("", "one class without it")] * 2


def test_stores_of_two_encodings_train_together_only_if_those_say_nothing_of_the_label(store, model, tmp_path):
    coarse = actcache.extract(ROWS, model, tmp_path / "coarse", encoding="int4", **SMALL)
    halves = [store.select(np.arange(80)), coarse.select(np.arange(80, 160))]
    assert plan_fit(halves, None, FitSettings()).specs

    flagged = np.flatnonzero(store.labels == 1)
    benign = np.flatnonzero(store.labels == 0)
    with pytest.raises(UserError, match="same --encoding"):
        plan_fit([store.select(benign), coarse.select(flagged)], None, FitSettings())
    assert plan_fit([store.select(benign), store.select(flagged)], None, FitSettings()).specs


def test_sites_and_layers_that_are_not_fitted_do_not_keep_stores_apart(store, model, tmp_path):
    flagged = [row for row in ROWS[:40] if row["label"]]
    other = actcache.extract(flagged, model, tmp_path / "other", sites="attn,mlp", layers="0,2", device="cpu")
    benign = store.select(np.flatnonzero(store.labels == 0))
    assert other.frame_digest != store.frame_digest
    assert plan_fit([benign, other], None, FitSettings(sites="mlp", layers="0,2")).specs


def test_old_stores_train_together_only_if_their_frames_say_nothing_of_the_label(tmp_path):
    negatives, positives = (actcache.open(FIXTURES / f"{name}.zarr") for name in ("negatives", "positives"))
    with pytest.raises(UserError, match=r"actcache upgrade \S*negatives.zarr \S*positives.zarr"):
        plan_fit([negatives, positives], None, FitSettings())
    one = actcache.open(FIXTURES / "store.zarr")
    assert one.frame_depends_on_rows and plan_fit(one, one, FitSettings()).specs

    assert negatives.frame_digest != positives.frame_digest
    assert probes.fit([negatives, positives], tmp_path / "run", label_column="language", positive="French", **QUICK)
