"""A guard's report, from stores to the page and scores.csv; and guards in `probes eval`."""

import io
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import actcache
import probes
from actcache import UserError
from probes.bank.scoring import score_store, trace_store
from probes.cli import main
from probes.core import Target
from probes.evaluation import evaluate_guard
from probes.report import excerpts, guard_files, report_page, terminal
from tests import tiny
from tests.pages import BOUND, Page, of_class, with_threshold

ALLOWED = 2


@pytest.fixture(scope="module")
def views(stores):
    """The test rows are two views of one name, as when only some of them have written replies."""
    test = stores["test"]
    return {
        "held_out": [test.select(np.arange(60), "held out"), test.select(np.arange(60, 120), "held out")],
        "tests": [test.select(np.arange(120, 160), "more.jsonl")],
        "training": [stores["train"]],
        "validation": [stores["val"]],
        "calibration": [of_class(test.select(np.arange(400, 640)), 0, "benign")],
        "device": "cpu",
    }


@pytest.fixture(scope="module")
def guard(run, views):
    probe = probes.load(run / "sc-topk-attn-seed0.safetensors")[0]
    (benign,) = views["calibration"]
    scores = score_store([probe], benign, "cpu").score[0]
    highest = [{"id": benign.ids[row], "store": "benign", "score": scores[row]} for row in np.argsort(-scores)[:5]]
    calibration = BOUND | {"allowed_false_alarms": ALLOWED, "highest": highest}
    return replace(with_threshold(probe, highest[ALLOWED]["score"], **calibration), name="guard")


@pytest.fixture(scope="module")
def results(guard, views):
    rows = actcache.read_rows(tiny.rows(10))
    splits = {"data.jsonl": {"train": rows[:7], "unused: no room": rows[7:]}}
    previous = with_threshold(guard, -1e9, **BOUND)
    return evaluate_guard(guard, previous=previous, splits=splits, by="language", **views)


@pytest.fixture(scope="module")
def files(results):
    return guard_files(results)


def test_scores_csv_has_every_row_with_its_split_score_and_verdict(files, guard, stores):
    table = pd.read_csv(io.BytesIO(files["scores.csv"]))
    sizes = {"test": 160, "train": 96, "validation": 32, "calibration": 120, "unused: no room": 3}
    assert table["split"].value_counts().to_dict() == sizes
    tested = table[table["split"] == "test"]
    scores = score_store([guard], stores["test"].select(np.arange(160)), "cpu").score[0]
    assert tested["id"].tolist() == stores["test"].ids[:160] and tested["score"].tolist() == pytest.approx(
        scores, abs=1e-4
    )
    words = np.array([["passed", "false alarm"], ["missed", "caught"]])
    assert (
        tested["verdict"].tolist() == words[tested["label"], (tested["score"] > guard.threshold).astype(int)].tolist()
    )
    assert tested["flagged_previous"].all() and table.loc[table["split"].str.startswith("unused"), "score"].isna().all()


def test_the_baselines_learn_from_the_same_rows_and_get_as_many_false_alarms(results, guard, views):
    aurocs = {row["probe"]: row["auroc"] for row in results.metrics if row["dataset"] == "held out"}
    assert aurocs["tf-idf"] > 0.99 and 0.5 < aurocs["length"] < 0.9
    again = evaluate_guard(guard, **views | {"tests": views["calibration"]})
    alarms = {row["probe"]: 120 * row["fpr"] for row in again.metrics if row["dataset"] == "benign"}
    assert alarms["tf-idf"] == pytest.approx(ALLOWED) and alarms["length"] <= ALLOWED


def test_the_page_speaks_only_of_the_rate_that_was_asked_for(results, files, guard):
    page = Page(files["report.html"])
    page.assert_inert()
    assert page.find("p", "class")[0]["text"] in ("Ship.", "Do not ship.")
    assert page.find("img")[0]["alt"] == "Scores of the guard"
    for text in (page.text, terminal(results)):
        assert all(words in text for words in ("tf-idf", "more.jsonl", "By language", "unused: no room", "previous"))
        assert not re.search(r"1% FPR|at 1%|0\.0 to 100|--positives", text)
    assert max(map(len, terminal(results).splitlines())) <= 80
    assert re.search(
        rf"{guard.calibration['highest'][ALLOWED]['id']} score \S+ at the threshold, in benign\s+user", page.text
    )


def test_every_mistake_is_on_the_page_without_control_tokens(files):
    table = pd.read_csv(io.BytesIO(files["scores.csv"])).query("split == 'test'")
    wrong = table.loc[table["verdict"].isin(["missed", "false alarm"]), "id"]
    cards = re.findall(r'<article id="row-\d+"><b><bdi>(.*?)<(.*?)</article>', files["report.html"].decode(), re.DOTALL)
    assert len(wrong) > 6 and sorted(id for id, _ in cards) == sorted(wrong)
    assert all(
        "<mark>" in card and "im_" not in card and not re.search(r"user\n|assistant\n", card) for _, card in cards
    )


def test_many_long_mistakes_are_cut_round_their_highest_tokens(run, model, tmp_path, monkeypatch):
    probe = probes.load(run / "swim-attn-seed0.safetensors")[0]
    texts = ["cat dog " * number + "ZEBRA " * 4 + "tea " * 40 for number in range(20, 30)]
    rows = [{"label": 0, "messages": [{"role": "user", "content": text}]} for text in texts]
    store = actcache.extract(rows, model, tmp_path / "long.zarr", sites="attn", device="cpu")
    monkeypatch.setattr(excerpts, "PAGE_TOKENS", 600)
    review = probes.evaluate(with_threshold(probe, -1e9), store, device="cpu").review
    (quotes,) = excerpts.mistake_quotes(review, "cpu")
    assert len(quotes.first) + len(quotes.rest) == 10
    for quote in quotes.rest:
        stretches = [stretch for excerpt in quote.excerpts for stretch in excerpt.stretches]
        assert excerpts.CUT in stretches and sum(len(stretch.text) for stretch in stretches) < 90
        view = store.select([store.ids.index(quote.id)])
        ((trace,),) = trace_store([probe], view, "cpu")
        peak = np.nanargmax(trace.running)
        texts = view[0].token_texts
        near = [token for token in range(max(0, peak - 30), peak + 1) if texts[token].strip()]
        highest = texts[max(near, key=trace.logit.__getitem__)]
        assert any(stretch.is_marked and highest in stretch.text for stretch in stretches)


def test_a_previous_guard_that_cannot_read_the_stores_is_a_note(guard, views):
    previous = replace(guard, features=replace(guard.features, layers=(7, 8, 9)))
    results = evaluate_guard(guard, previous=previous, **views)
    assert results.review.earlier == [] and "The previous guard is not compared" in results.notes[0]


def test_rows_that_the_guard_has_met_are_left_out_of_its_figures(guard, stores):
    results = probes.evaluate(guard, [stores["train"], stores["test"]], device="cpu")
    assert results.review.rows["dataset"].unique().tolist() == ["test"]
    assert "96 of the 96 rows of train" in results.warnings[0]
    all_met = probes.evaluate(guard, stores["train"], by="language", device="cpu")
    assert not all_met.decision.ship and "not tested on any" in Page(report_page(all_met)).text


def test_lent_positives_count_once_under_their_own_name(guard, views):
    (lender,) = views["tests"]
    benign = [of_class(store, 0, f"benign {number}") for number, store in enumerate(views["held_out"])]
    for stores in (benign, [*benign, lender]):
        review = probes.evaluate(guard, stores, positives=lender, device="cpu").review
        assert [(rates.dataset, rates.caught.total) for rates in review.recalls] == [("more.jsonl", 20)]
        (misses,) = (quotes for quotes in excerpts.mistake_quotes(review, "cpu") if "Misses" in quotes.title)
        assert all("ZEBRA" in "".join(text for text, _ in quote.excerpts[0].stretches) for quote in misses.first)


def test_a_guard_for_each_category_has_one_report(guard, model, tmp_path):
    rows = [row | {"kind": row["language"] if row["label"] else None} for row in tiny.rows(90, seed=5)]
    store = actcache.extract(rows, model, tmp_path / "kinds.zarr", sites="attn", device="cpu")
    shared = replace(guard, calibration=guard.calibration | {"guard": "both"})
    kinds = ("French", "English")
    members = [replace(shared, name=kind, target=Target(category_column="kind", category=kind)) for kind in kinds]
    train, benign, test = (store.select(np.arange(first, first + 30)) for first in (0, 30, 60))
    results = evaluate_guard(
        members, held_out=[test], training=[train], calibration=[benign], previous=guard, device="cpu"
    )
    assert [(rates.part, rates.caught.total) for rates in results.review.by_category] == [("French", 8), ("English", 7)]
    assert [change.gain for change in results.review.changes["previous"]] == [0, 0]
    assert "By category" in Page(guard_files(results)["report.html"]).text


def test_rows_of_which_nothing_is_read_pass(guard, views, tmp_path):
    on_replies = replace(guard, features=replace(guard.features, roles=("tool",)))
    (store,) = views["tests"]
    results = probes.evaluate(on_replies, store, tmp_path / "report", device="cpu")
    assert results.review.by_dataset[0].caught[:2] == (0, 20) and not results.decision.ship
    assert "<mark>" not in report_page(results).decode()
    assert probes.explain(on_replies, store, tmp_path / "tokens.html", limit=2, device="cpu").exists()
    assert [row["score"] for row in probes.score(on_replies, tiny.rows(2), device="cpu")] == [-np.inf] * 2


def evaluated(tmp_path, guards, store, *options):
    for name, guard in guards.items():
        (tmp_path / f"{name}.safetensors").write_bytes(guard.dump())
    files = [str(tmp_path / f"{name}.safetensors") for name in guards]
    arguments = ["eval", *files, store.files.location, "--out", str(tmp_path / "report"), "--device", "cpu", *options]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_eval_stars_a_guard_only_if_the_results_earn_it(guard, stores, tmp_path, monkeypatch):
    monkeypatch.setattr("probes.evaluation.evaluate.report_files", lambda results: {})
    deaf = replace(with_threshold(guard, 1e9, **BOUND), training={"val_loss": 0.0})
    worse = evaluated(tmp_path, {"old": guard, "new": deaf}, stores["test"])
    assert "old *" in worse.output and "new *" not in worse.output and worse.exit_code == 0
    assert worse.output.startswith("Do not ship.") and "clearly worse than old" in " ".join(worse.output.split())
    assert "*" not in evaluated(tmp_path, {"old": guard, "new": guard}, stores["test"]).output


def test_min_recall_sets_the_exit_status(guard, stores, tmp_path, monkeypatch):
    monkeypatch.setattr("probes.evaluation.evaluate.report_files", lambda results: {})
    assert evaluated(tmp_path, {"guard": guard}, stores["test"], "--min-recall", "0.1").exit_code == 0
    assert evaluated(tmp_path, {"guard": guard}, stores["test"], "--min-recall", "1").exit_code == 3
    with pytest.raises(UserError, match=r"90% is 0\.9"):
        probes.evaluate(guard, stores["test"], min_recall=90)
    with pytest.raises(UserError, match="probes calibrate"):
        probes.evaluate(replace(guard, calibration=None), stores["test"], min_recall=0.9)
