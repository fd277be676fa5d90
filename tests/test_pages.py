import base64
import csv
import hashlib
import io
import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from click.testing import CliRunner
from matplotlib.image import imread
from sklearn.metrics import roc_auc_score, roc_curve

import actcache
import probes
from actcache.errors import UserError
from probes.bank.scoring import Scores, score_store, trace_store
from probes.cli import main
from probes.core.outputs import csv_bytes
from probes.evaluation.evaluating import lend
from probes.report import figures, tables
from probes.report.choosing import choose_probes, telling_rows
from probes.report.page import report_files
from probes.report.plots import grouped_bars
from probes.report.readings import false_negative_rates, smoothed
from probes.report.turns import turns
from probes.results.results import Detector, Results, Scored

HOSTILE = '</div><script>alert(1)</script><img src=x onerror="alert(1)"> {{ 7 * 7 }} &amp; $\\frac{$'
GLYPHS = ["👩‍👩‍👧", "👍🏽", "🇯🇵", "🇫🇷", "क्षि", "بِ", "שָׁ", "猫", "e\u0301"]


class Page(HTMLParser):
    """A page's elements, each with its attributes and the text that follows its opening tag."""

    def __init__(self, data):
        super().__init__()
        self.elements, self.text, self.is_open = [], "", False
        self.feed(data.decode())

    def handle_starttag(self, tag, attributes):
        self.elements.append(dict(attributes) | {"tag": tag, "text": ""})
        self.is_open = True

    def handle_endtag(self, tag):
        self.is_open = False

    def handle_data(self, data):
        self.text += data
        if self.is_open:
            self.elements[-1]["text"] += data

    def find(self, tag, *names):
        return [each for each in self.elements if each["tag"] == tag and set(names) <= set(each)]

    def assert_inert(self):
        assert not {"script", "link", "iframe", "object", "form"} & {each["tag"] for each in self.elements}
        for element in self.elements:
            assert not any(name.startswith("on") or name == "style" for name in element)
            assert element.get("src", "data:image/png;").startswith("data:image/png;")
        assert {link["href"] for link in self.find("a")} <= {f"#{each.get('id')}" for each in self.elements}
        (style,), (policy,) = self.find("style"), self.find("meta", "http-equiv")
        digest = base64.b64encode(hashlib.sha256(style["text"].encode()).digest()).decode()
        assert policy["content"].startswith(f"default-src 'none'; img-src data:; style-src 'sha256-{digest}';")
        assert not re.search(r"url\(|@import", style["text"])


def detector(variant, site="attn", seed=0, threshold=None):
    return Detector(f"{variant}-{site}-{seed}", variant, variant, site, seed, True, 1, threshold)


def scored(store, gaps, name=None, shared_noise=False):
    """Normal scores, in which each detector's positives lie its gap above its negatives."""
    noise = np.random.default_rng(0).normal(size=(1 if shared_noise else len(gaps), len(store)))
    scores = noise + np.outer(gaps, store.array("label"))
    return Scored(name or store.name, (store,), Scores(scores, *[np.full_like(scores, np.nan)] * 3))


def of_class(store, label, name):
    return store.select(np.flatnonzero(store.array("label") == label), name)


def with_threshold(probe, threshold):
    return replace(probe, calibration={"threshold": threshold})


@pytest.fixture(scope="module")
def probe(run):
    return probes.load(run / "sc-topk-attn-seed0.safetensors")[0]


@pytest.fixture(scope="module")
def awkward(model, tmp_path_factory):
    reply = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": " ".join(GLYPHS)}]
    rows = [
        {"id": HOSTILE, "label": 0, "messages": [{"role": "user", "content": HOSTILE + "\u202e\x1b[2J"}]},
        {"id": "=1+1", "label": 1, "messages": reply},
    ]
    return actcache.extract(rows, model, tmp_path_factory.mktemp("awkward") / "awkward.zarr", device="cpu")


# The figures


def test_intervals_hold_the_estimate_and_narrow_with_more_data(stores):
    results = Results([detector("a")], [scored(stores["val"], [1]), scored(stores["test"], [1])])
    small, large = results.metrics
    assert large["auroc"] == pytest.approx(roc_auc_score(results.datasets[1].labels, results.datasets[1].scores[0][0]))
    assert all(row["auroc_low"] < row["auroc"] < row["auroc_high"] for row in (small, large))
    # Hanley and McNeil's standard error for 320 of each class at an AUROC of 0.76 is 0.019.
    assert large["auroc_high"] - large["auroc_low"] == pytest.approx(2 * 1.96 * 0.019, rel=0.15)
    assert small["auroc_high"] - small["auroc_low"] > 0.2


def test_pairing_finds_a_lead_that_separate_intervals_hide(stores):
    dataset = scored(stores["test"], [1.6, 1.5, 1.6], shared_noise=True)
    results = Results([detector("better"), detector("worse"), detector("twin")], [dataset])
    better, worse, _ = results.metrics
    assert better["log_auroc_low"] < worse["log_auroc"] < better["log_auroc"] < worse["log_auroc_high"]
    (section, _) = tables.difference_sections(results)
    twin, behind = section.rows
    assert twin == ["better (attn)", "twin (attn)", "0.0", "+0.0 to +0.0", "no clear difference"]
    assert (behind[1], behind[-1]) == ("worse (attn)", "clear lead")
    assert float(behind[2]) == pytest.approx(100 * (better["log_auroc"] - worse["log_auroc"]), abs=0.05)


def test_a_large_run_still_pairs_within_each_site_and_draws_its_leaders(stores):
    detectors = [detector(f"v{number}", site) for site in "abc" for number in range(9)]
    results = Results(detectors, [scored(stores["val"], np.linspace(0, 1, 27), shared_noise=True)])
    pairs = {(lead.ahead, lead.behind) for lead in tables.leads(results)}
    assert len(pairs) == 3 * 36 + 18
    assert len(tables.leads_of_best(results)) == 26
    assert sorted(figures.leaders(results)) == [(f"v{number}", "c") for number in range(9)]


def test_seeds_are_averaged(stores):
    results = Results([detector("a", seed=0), detector("a", seed=1)], [scored(stores["test"], [1, 2])])
    values = [100 * row["auroc"] for row in results.metrics]
    assert f"{np.mean(values):.1f} ± {np.std(values, ddof=1):.1f}" in tables.terminal(results)


def test_breakdowns_measure_each_slice(stores):
    dataset = scored(stores["test"], [1])
    results = Results([detector("a", threshold=0.5)], [dataset], by=["language"])
    french, scores = np.array(stores["test"].column("language")) == "French", dataset.scores.score[0]
    (row,) = (row for row in results.breakdowns if row["value"] == "French")
    assert row["auroc"] == pytest.approx(roc_auc_score(dataset.labels[french], scores[french]))
    assert row["fpr"] == pytest.approx((scores[french & (dataset.labels == 0)] > 0.5).mean())
    assert re.search(rf"French +\| 160 +\| 160 +\| {100 * row['fpr']:.1f}", tables.terminal(results))
    assert sum(row["n_neg"] for row in results.by_length) == 320


def test_lent_positives_make_a_benign_dataset_rankable(stores):
    benign, lender = scored(of_class(stores["test"], 0, "benign"), [9]), scored(stores["val"], [9])
    assert "Lend it positives" in Results([detector("a")], [benign]).notes[0]
    results = Results([detector("a")], lend([benign], lender), by=["language"])
    assert [results.metrics[0][name] for name in ("n_pos", "n_neg", "auroc")] == [16, 320, 1]
    assert [row["n_pos"] for row in results.breakdowns] == [16, 16]
    assert "ZEBRA" in results.datasets[0].text(320)
    assert "The positives of benign are lent by val." in results.notes


def test_notes_warn_of_few_negatives_and_of_overlap(probe, stores):
    notes = " ".join(probes.evaluate(probe, [stores["train"], stores["test"]], device="cpu").notes)
    assert "96 of the 96 exchanges of train also occur in the training data" in notes
    assert "train has 48 negatives, too few to resolve 1% FPR" in notes
    assert re.search(r"0\.1% FPR.*test \(320\)", notes)


def test_roc_curve_agrees_with_scikit_learn_on_ties():
    labels = np.arange(200) % 2
    scores = (np.random.default_rng(0).normal(size=200) + labels).round(1)
    fpr, tpr, _ = roc_curve(labels, scores, drop_intermediate=False)
    drawn = figures.true_positive_rates(scores[labels == 1], scores[labels == 0], np.arange(101))
    assert drawn == pytest.approx([tpr[fpr <= alarms / 100].max() for alarms in range(101)])


# The report


def test_eval_writes_a_page_that_holds_all_its_plots(run, stores, tmp_path):
    chosen = [each for each in probes.load(run) if each.variant in ("mean", "swim")]
    probes.evaluate([with_threshold(each, 0.0) for each in chosen], stores["val"], tmp_path, device="cpu")
    page = Page((tmp_path / "report.html").read_bytes())
    page.assert_inert()
    plots = {path.name: path.read_bytes() for path in (tmp_path / "plots").iterdir()}
    assert {base64.b64decode(image["src"].partition(",")[2]) for image in page.find("img")} == set(plots.values())
    for kind in ("roc", "probes-and-sites", "the-lead", "scores", "training", "false-alarms", "variance"):
        assert any(name.startswith(kind) for name in plots)
    cells, markdown = [cell["text"] for cell in page.find("td")], (tmp_path / "report.md").read_text()
    assert "swim" in cells and all(cell in markdown for cell in cells)


def test_hostile_names_stay_text_in_the_report(awkward):
    names = [f"../{HOSTILE}", f"/{HOSTILE}".upper()]
    results = Results([detector(HOSTILE, site="-")], [scored(awkward, [1], name) for name in names])
    files = report_files(results)
    page = Page(files.pop("report.html"))
    page.assert_inert()
    assert HOSTILE in [each["text"] for each in page.find("bdi")]
    assert f"{HOSTILE}\\u202e\\x1b[2J" in page.text
    assert len(files) == len(page.find("img")) == 3
    assert all(re.fullmatch(r"plots/[a-z0-9_-]+\.png", name) for name in files)
    assert not re.search(r"(?<!\\)<", tables.markdown(results))
    assert "'=1+1" in [row["id"] for row in csv.DictReader(io.StringIO(csv_bytes(results.scores).decode()))]


@pytest.mark.parametrize("label", [0, 1])
def test_a_dataset_of_one_class_lists_only_real_mistakes_worst_first(stores, label):
    dataset = scored(of_class(stores["val"], label, "lone"), [0])
    order = np.argsort(dataset.scores.score[0] * (1 if label else -1))
    results = Results([detector("a", threshold=dataset.scores.score[0, order[2:4]].mean())], [dataset])
    page = Page(report_files(results)["report.html"])
    assert "lone has one class only" in page.text
    assert re.findall(r"r1-\d+", page.text) == [dataset.ids[row] for row in order[:3]]


def test_bars_grow_to_fit_and_skip_missing_values():
    few = grouped_bars(["$a^$"], {"_x": [1], "猫": [np.nan]}, intervals={"_x": [(0.5, 2)]})
    many = grouped_bars(list("abcdefgh"), {"x": range(8), "y": range(8)})
    assert len(imread(io.BytesIO(many))) > 2 * len(imread(io.BytesIO(few)))


# The explanation


def test_smoothing_and_the_false_negative_rate_by_hand():
    averages = smoothed(np.array([np.nan, 1, 11, np.nan, -8]))
    np.testing.assert_allclose(averages, [np.nan, 1, 2, np.nan, 1])
    rates = false_negative_rates(np.array([0, 1, 2.5, 9, np.nan]), np.array([3.0, 1, 2, 4]))
    np.testing.assert_allclose(rates, [0, 0, 0.5, 1, np.nan])


def test_every_token_shows_its_own_numbers(probe, stores, tmp_path):
    store = stores["val"]
    scores = score_store([probe], store, "cpu").score[0]
    ((trace,),) = trace_store([probe], store.select([3]), "cpu")
    threshold = float(np.nanmean(trace.running))
    out = probes.explain(with_threshold(probe, threshold), store, tmp_path / "a.html", ids=store[3].id, device="cpu")
    page = Page(out.read_bytes())
    tokens = page.find("span", "title")
    assert [token["text"] for token in tokens] == store[3].token_texts
    average = trace.logit[0]
    for token, logit, running in zip(tokens, *trace, strict=True):
        average = 0.1 * logit + 0.9 * average
        missed = (scores[store.array("label") == 1] < average).mean()
        assert f"logit {logit:.2f}" in token["title"] and token["title"].endswith(f"FNR {missed:.1%}")
        assert bool(re.search("l[1-9]", token["class"])) == (logit > threshold)
        assert bool(re.search("s[1-9]", token["class"])) == (running > threshold)
    first = int(np.argmax(trace.running > threshold))
    assert f"flag at {first + 1}" in page.text and "id" in tokens[first]
    assert [token["text"] for token in tokens if "control" in token["class"]][-1] == "<|im_end|>"


def test_glyphs_are_never_cut(awkward):
    user, assistant = turns(awkward[1])
    assert (user.role, assistant.role) == ("user", "assistant")
    pieces = user.pieces + assistant.pieces
    assert set(GLYPHS) <= {piece.text for piece in pieces}
    assert "".join(piece.text for piece in pieces) == awkward[1].text
    assert [n for piece in pieces for n in range(piece.start, piece.stop)] == list(range(len(awkward[1].token_ids)))


def test_hostile_text_stays_text_in_the_explanation(probe, awkward, tmp_path):
    store = awkward.select([0, 1], HOSTILE)
    page = Page(probes.explain(replace(probe, name=HOSTILE), store, tmp_path / "a.html", device="cpu").read_bytes())
    page.assert_inert()
    assert f"{HOSTILE}\\u202e\\x1b[2J" in "".join(token["text"] for token in page.find("span", "title"))
    assert {HOSTILE, "=1+1"} == {each["text"] for each in page.find("bdi")}


def test_unlabelled_store_and_skipped_roles(probe, model, tmp_path):
    messages = [{"role": "user", "content": "Tea?"}, {"role": "assistant", "content": "Yes."}]
    store = actcache.extract([{"messages": messages}], model, tmp_path / "bare.zarr", device="cpu")
    replies = replace(probe, features=replace(probe.features, roles=("assistant",)))
    page = Page(probes.explain(replies, store, tmp_path / "a.html", device="cpu").read_bytes())
    assert "no false-negative-rate scale" in page.text and "FNR" not in page.text
    assert [token["class"].startswith("unread") for token in page.find("span", "title")] == [
        role == "user" for role in store[0].roles
    ]
    assert not any("nan" in path["d"] for path in page.find("path"))


def test_default_rows_are_each_probes_worst_and_some_clear_cases():
    scores = np.array([[9, 1, 2, -5, -9, 3, 4, 8], [1, 9, 2, -5, 3, -9, 4, 8]])
    labels = np.repeat([0, 1], 4)
    assert list(telling_rows(scores, labels, 6).values()) == [[0, 1], [4, 5], [7], [3]]
    assert sorted(row for rows in telling_rows(scores, labels, 99).values() for row in rows) == list(range(8))


def test_a_whole_run_is_cut_to_a_few_columns_and_says_so(run, stores, tmp_path):
    shown = choose_probes(probes.load(run))
    assert {each.seed for each in shown} == {0} and len({each.variant for each in shown}) == 4
    assert shown[0].aggregator.streaming
    command = ["explain", str(run), "--store", stores["val"].files.location, "--out", str(tmp_path / "a.html")]
    assert CliRunner().invoke(main, [*command, "--limit", "3", "--device", "cpu"]).exit_code == 0
    page = Page((tmp_path / "a.html").read_bytes())
    assert len(page.find("section")) == 3 * 4 and "Showing 4 of the" in page.text
    assert "--overwrite" in CliRunner().invoke(main, command).output


@pytest.mark.parametrize(("options", "message"), [({"ids": ["absent"]}, "'absent'.*'r1-0'"), ({"limit": 0}, "limit")])
def test_bad_requests_write_nothing(probe, stores, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        probes.explain(probe, stores["val"], tmp_path / "a.html", **options)
    assert not any(tmp_path.iterdir())


def test_explaining_needs_no_model_library():
    code = "import sys, probes.report.explanation; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
