"""The report: its verdict, its page and its terminal form."""

import base64
import csv
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.image import imread
from scipy import stats

import actcache
import probes
from probes.core import csv_bytes
from probes.report import grouped_bars, report_page, terminal, verdict
from probes.report.figures import by_layer, layer_curves
from probes.report.page import report_files
from probes.report.tables import leaders
from probes.report.text import markdown
from probes.results import Results
from tests.pages import HOSTILE, Page, awkward_store, detector, member, of_class, scored, with_scores, with_threshold


@pytest.fixture(scope="module")
def probe(run):
    return probes.load(run / "sc-topk-attn-seed0.safetensors")[0]


@pytest.fixture
def no_drawing(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *arguments, **options: None)


def test_the_verdict_gives_the_promise_and_the_counts_with_exact_intervals(probe, stores):
    store = stores["test"].select(np.arange(300))
    labels = np.repeat([1, 0], [120, 180])
    scores = np.repeat([1, -1, 1, -1], [104, 16, 1, 179])
    results = Results(detectors=[member(probe, "guard", 0.0)], datasets=[with_scores(store, [scores], labels=[labels])])
    text = " ".join(verdict(results))
    assert probe.model.name in text and "The guard, 'guard', is" in text
    assert "at most 5% of benign conversations with 95% confidence" in text and "replies of up to 128 tokens" in text
    low, high = stats.beta.ppf(0.025, 104, 17), stats.beta.ppf(0.975, 105, 16)
    opening = "Ship. Its tests found no fault that should hold it back."
    assert text.startswith(f"{opening} On test it catches 104 of 120 (86.7%; 95% interval {low:.1%} to {high:.1%}).")
    assert "it flags 1 of 180" in text and f"to {stats.beta.ppf(0.975, 2, 179):.1%})" in text


def test_the_verdict_says_when_replies_are_unguarded_or_the_target_is_missed(probe, stores):
    guard = member(probe, "guard", 0.0, prompts_only=True)
    text = " ".join(verdict(Results(detectors=[guard], datasets=[scored(stores["test"], [1])])))
    assert "replies are unguarded" in text and text.startswith("Do not ship.") and "above its bound of 5%" in text


def test_a_guard_of_several_probes_is_judged_as_one(probe, stores, no_drawing):
    members = [member(probe, "a", 0.0, "cats", guard="g"), member(probe, "b", 10.0, "dogs", guard="g")]
    scores = [[1, -1, -1, 1, -1, -1], [5, 11, 5, 5, 11, 5]]
    labels = [[1, 0, 1, 0, 0, 0], [0, 1, 0, 0, 0, 0]]
    dataset = with_scores(stores["val"].select(np.arange(6)), scores, labels=labels)
    results = Results(detectors=members, datasets=[dataset])
    text = " ".join(verdict(results))
    assert "catches 2 of 3" in text and "flags 2 of 3" in text and "at most 5%" in text
    page = Page(report_page(results))
    assert re.findall(r"r1-\d+", page.text) == ["r1-3", "r1-4", "r1-2"]
    assert "score 11.00 for dogs" in page.text and re.search(r"cats +1/2.*\n +dogs +1/1", terminal(results))

    apart = [member(probe, "a", 0.0, "cats"), member(probe, "b", 10.0, "dogs")]
    assert "at most 10% of benign conversations with 90% confidence" in " ".join(
        verdict(replace(results, detectors=apart))
    )


def test_the_page_follows_validation_and_not_the_test_scores(probe, stores, no_drawing):
    rivals = [detector("pooled", streaming=False), detector("lucky"), member(probe, "chosen", 1.0)]
    results = Results(detectors=rivals, datasets=[scored(stores["test"], [4, 3, 1])], data_notes=["Split by group."])
    html = report_page(results).decode()
    assert "The guard, 'chosen', is" in verdict(results)[-1]
    assert set(re.findall(r'class="bold"><td>(\w+) \(attn', html)) == {"chosen"}
    order = ['class="headline"', "Split by group.", "Scores of the guard", "<h2>Mistakes", "<h2>ROC", "<h2>Diagnostics"]
    places = [html.index(part) for part in order]
    assert places == sorted(places) and "<details open" not in html


def test_without_a_streaming_probe_there_is_no_guard(stores, no_drawing):
    results = Results(detectors=[detector("pooled", streaming=False)], datasets=[scored(stores["val"], [4])])
    html = report_page(results).decode()
    assert "There is no guard" in html and 'class="bold"' not in html


def test_the_terminal_has_warnings_first_then_sorted_tables_within_80_columns(stores):
    detectors = [detector(f"{name} k=16 gamma=0.25", seed=seed, threshold=1.0) for name in "abc" for seed in (0, 1)]
    datasets = [scored(stores["test"], [1, 1, 3, 3, 2, 2], f"a-rather-long-name-{number}") for number in range(5)]
    results = Results(detectors=detectors, datasets=datasets, by=["language"], warnings=["Overlap: " + "word " * 30])
    text = terminal(results)
    assert text.startswith("Warning: Overlap")
    assert max(map(len, text.splitlines())) <= 80
    assert re.findall(r"^(\w) k=16", text, re.MULTILINE)[:3] == ["b", "c", "a"]
    aurocs = [100 * row["auroc"] for row in results.metrics[:2]]
    assert f"{np.mean(aurocs):.1f} ± {np.std(aurocs, ddof=1):.1f}" in text
    assert all(dataset.name in text for dataset in datasets)


def test_hundreds_of_layer_probes_give_short_tables_and_a_plot(stores):
    detectors = [
        detector(f"swim layer {layer}", site, family="swim", layer=layer, is_chosen=(site, layer) == ("attn", 0))
        for site in ("attn", "mlp", "resid")
        for layer in range(40)
    ]
    results = Results(detectors=detectors, datasets=[scored(stores["val"], np.linspace(-1, 2, 120), shared_noise=True)])
    text = terminal(results)
    assert "Showing 9 of 120" in text and "swim layer 0 (attn) *" in text and len(text.splitlines()) < 45
    assert len(results.differences) == 119 * 3 and len(leaders(results)) == 1
    points = by_layer(results).query("metric == 'auroc' and site == 'mlp'")
    assert points["layer"].tolist() == list(range(40))
    assert points["mean"].tolist() == [row["auroc"] for row in results.metrics[40:80]]
    assert [picture.title for picture in layer_curves(results)][-1] == "AUROC by layer: swim"


def test_eval_writes_a_page_that_holds_all_its_plots(run, stores, tmp_path):
    chosen = [each for each in probes.load(run) if each.variant in ("mean", "swim")]
    store = stores["test"].select(np.arange(32))
    probes.evaluate([with_threshold(each, 0.0) for each in chosen], store, tmp_path, device="cpu")
    page = Page((tmp_path / "report.html").read_bytes())
    page.assert_inert()
    plots = {path.name: path.read_bytes() for path in (tmp_path / "plots").iterdir()}
    assert {base64.b64decode(image["src"].partition(",")[2]) for image in page.find("img")} == set(plots.values())
    for kind in (
        "roc-of-the-guard",
        "roc-test",
        "probes-and",
        "the-lead",
        "scores",
        "training",
        "false-al",
        "variance",
    ):
        assert any(name.startswith(kind) for name in plots), kind
    cells = [cell["text"] for cell in page.find("td")]
    text = (tmp_path / "report.md").read_text().replace("\\", "")
    assert "swim (attn) *" in cells and all(cell in text for cell in cells)


def test_hostile_names_stay_text_in_the_report(model, tmp_path):
    awkward = awkward_store(model, tmp_path)
    names = [f"../{HOSTILE}", f"/{HOSTILE}".upper()]
    results = Results(
        detectors=[detector(HOSTILE, site="-", category=HOSTILE, is_chosen=True)],
        datasets=[scored(awkward, [1], name) for name in names],
        data_notes=[HOSTILE + "\x1b[2J"],
    )
    files = report_files(results)
    page = Page(files.pop("report.html"))
    page.assert_inert()
    assert HOSTILE in [each["text"] for each in page.find("bdi")]
    assert f"{HOSTILE}\\u202e\\x1b[2J" in page.text
    assert len(files) == len(page.find("img")) == 3
    assert all(re.fullmatch(r"plots/[a-z0-9_-]+\.png", name) for name in files)
    assert not re.search(r"(?<!\\)<", markdown(results)) and "\x1b" not in terminal(results)
    assert "'=1+1" in [row["id"] for row in csv.DictReader(io.StringIO(csv_bytes(results.frames.scores).decode()))]


@pytest.mark.parametrize("label", [0, 1])
def test_a_dataset_of_one_class_lists_only_real_mistakes_worst_first(stores, label, no_drawing):
    dataset = scored(of_class(stores["val"], label, "lone"), [0])
    order = np.argsort(dataset.scores.score[0] * (1 if label else -1))
    guard = detector("a", threshold=dataset.scores.score[0, order[2:4]].mean(), is_chosen=True)
    results = Results(detectors=[guard], datasets=[dataset])
    page = Page(report_page(results))
    assert "It was not tested on any" in page.text
    assert re.findall(r"r1-\d+", page.text) == [dataset.ids[row] for row in order[:3]]
    for text in (terminal(results), markdown(results)):
        assert ("catches 13 of 16" if label else "flags 3 of 16") in " ".join(text.split())


def test_a_quoted_request_keeps_a_first_line_that_names_a_role(model, tmp_path, no_drawing):
    rows = [{"messages": [{"role": "user", "content": "system\nServe tea."}], "label": 1}]
    store = actcache.extract(rows, model, tmp_path / "posing", sites="attn", device="cpu")
    results = Results(detectors=[detector("a", threshold=0.0, is_chosen=True)], datasets=[with_scores(store, [[-1.0]])])
    assert b"system\nServe tea." in report_page(results)


def test_bars_grow_to_fit_and_skip_missing_values():
    few = grouped_bars(["$a^$"], {"_x": [1], "猫": [np.nan]}, intervals={"_x": [(0.5, 2)]})
    many = grouped_bars(list("abcdefgh"), {"x": range(8), "y": range(8)})
    assert len(imread(io.BytesIO(many))) > 2 * len(imread(io.BytesIO(few)))
