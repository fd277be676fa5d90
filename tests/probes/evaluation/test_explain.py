import re
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import actcache
import probes
from actcache import UserError
from probes.bank.scoring import score_store, trace_store
from probes.cli import main
from probes.core import Target
from probes.evaluation.explain import choose_probes, telling_rows
from probes.report.excerpts import turns
from probes.report.traces import false_negative_rates, smoothed
from tests.pages import GLYPHS, HOSTILE, Page, awkward_store, with_threshold


@pytest.fixture(scope="module")
def probe(run):
    return probes.load(run / "sc-topk-attn-seed0.safetensors")[0]


@pytest.fixture(scope="module")
def awkward(model, tmp_path_factory):
    return awkward_store(model, tmp_path_factory.mktemp("awkward"))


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
    out = probes.explain(
        with_threshold(probe, threshold), store, tmp_path / "a.html", ids=store[3].id, fnr=True, device="cpu"
    )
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
    page = Page(probes.explain(replies, store, tmp_path / "a.html", fnr=True, device="cpu").read_bytes())
    assert "no false-negative-rate scale" in page.text and "FNR" not in page.text
    assert [token["class"].startswith("unread") for token in page.find("span", "title")] == [
        role == "user" for role in store[0].roles
    ]
    assert not any("nan" in path["d"] for path in page.find("path"))


def test_default_rows_are_each_probes_worst_and_some_clear_cases():
    scores = np.array([[9, 1, 2, -5, -9, 3, 4, 8], [1, 9, 2, -5, 3, -9, 4, 8]])
    labels = np.repeat([[0, 1], [0, 1]], 4, axis=1)
    assert list(telling_rows(scores, labels, 6).values()) == [[0, 1], [4, 5], [7], [3]]
    assert sorted(row for rows in telling_rows(scores, labels, 99).values() for row in rows) == list(range(8))


def test_a_low_score_for_another_category_is_no_mistake():
    scores = np.array([[5, -1, -9, -8], [-9, -8, 5, -2]])
    labels = np.array([[1, 1, 0, 0], [0, 0, 1, 1]])
    assert sorted(telling_rows(scores, labels, 3)["Positives that score lowest"]) == [1, 3]


def test_a_whole_run_is_cut_to_a_few_columns_and_says_so(run, stores, tmp_path):
    shown = choose_probes(probes.load(run))
    assert len({each.variant for each in shown}) == 4
    streaming = [each for each in probes.load(run) if each.aggregator.streaming]
    assert shown[0].name == min(streaming, key=lambda each: min(each.training["curves"]["val"])).name
    command = ["explain", str(run), "--store", stores["val"].files.location, "--out", str(tmp_path / "a.html")]
    assert CliRunner().invoke(main, [*command, "--limit", "3", "--device", "cpu"]).exit_code == 0
    page = Page((tmp_path / "a.html").read_bytes())
    assert len(page.find("section")) == 3 * 4 and "Showing 4 of the" in page.text
    assert "FNR" not in page.text
    tags = [element["tag"] for element in page.elements]
    assert page.elements.index(page.find("span", "title")[0]) < tags.index("svg")
    assert "--overwrite" in CliRunner().invoke(main, command).output


@pytest.mark.parametrize(("options", "message"), [({"ids": ["absent"]}, "'absent'.*'r1-0'"), ({"limit": 0}, "limit")])
def test_bad_requests_write_nothing(probe, stores, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        probes.explain(probe, stores["val"], tmp_path / "a.html", **options)
    assert not any(tmp_path.iterdir())


def test_labelled_spans_are_marked_in_the_text_and_the_trace(probe, model, tmp_path):
    spans = [{"start": 2, "end": 7, "category": "animal"}, {"start": 12, "end": 15, "category": "drink"}]
    rows = [{"messages": [{"role": "user", "content": "a ZEBRA and tea", "spans": spans}]}]
    store = actcache.extract(rows, model, tmp_path / "spans.zarr", sites="attn", device="cpu")
    for category, expected in {None: ["ZEBRA", "tea"], "drink": ["tea"]}.items():
        out = tmp_path / f"{category}.html"
        page = Page(probes.explain(replace(probe, target=Target(category=category)), store, out).read_bytes())
        marked = [token["text"] for token in page.find("span", "title") if "labelled" in token["class"]]
        assert "".join(marked) == "".join(expected)
        assert [int(band["width"]) for band in page.find("rect") if band["class"] == "span"] == list(map(len, expected))


def test_a_page_of_many_tokens_keeps_all_the_text_and_the_detail_round_each_peak(run, stores, tmp_path, monkeypatch):
    def spans(name):
        page = probes.explain(run / "swim-attn-seed0.safetensors", stores["val"], tmp_path / name, device="cpu")
        return Page(page.read_bytes()).find("span", "title")

    fine = spans("fine.html")
    monkeypatch.setattr("probes.evaluation.explain.MOST_PIECES", 100)
    monkeypatch.setattr("probes.report.traces.NEAR", 2)
    coarse = spans("coarse.html")
    assert len(coarse) < 0.6 * len(fine)
    assert "".join(span["text"] for span in coarse) == "".join(span["text"] for span in fine)
    assert [span for span in coarse if "id" in span] == [span for span in fine if "id" in span]
