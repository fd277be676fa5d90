"""A row's origin must not give its label away."""

from dataclasses import replace

import numpy as np
import pytest

import actcache
from actcache import UserError
from actcache.data import Message, Row, has_reply
from probes.labels import without_telling_replies
from probes.labels.leaks import tells_label
from probes.training import FitSettings, plan_fit

SMALL = {"sites": "attn", "layers": 0, "device": "cpu"}


def with_replies(benign_share, positive_share, each=200):
    rows = []
    for label, share in enumerate([benign_share, positive_share]):
        for number in range(each):
            reply = [Message("assistant", "noted")] if number < share * each else []
            rows.append(Row(f"{label}-{number}", (Message("user", f"tea {label} {number}"), *reply), label))
    return rows


@pytest.mark.parametrize(
    ("counts", "tells"),
    [
        ([(2, 0), (0, 2)], True),
        ([(500, 500), (0, 30)], True),
        ([(900, 100), (700, 300)], True),
        ([(52, 48), (45, 55), (9, 11)], False),
        ([(200, 3), (200, 0)], False),
        ([(100_000, 100_000), (100_000, 103_000)], False),
    ],
)
def test_when_a_rows_store_tells_its_label(counts, tells):
    kinds = np.repeat(np.arange(len(counts)), np.sum(counts, axis=1))
    labels = np.concatenate([np.repeat([0, 1], pair) for pair in counts])
    assert tells_label(kinds, labels) == tells


def test_stores_of_two_ranks_must_not_tell_the_label(model, tmp_path):
    rows = with_replies(0, 0, each=10)
    wide = actcache.extract(rows[:10], model, tmp_path / "wide", rank=8, **SMALL)
    narrow = actcache.extract(rows[10:], model, tmp_path / "narrow", rank=4, **SMALL)
    with pytest.raises(UserError, match="round their values differently"):
        plan_fit([wide, narrow], None, FitSettings())


@pytest.mark.parametrize("shares", [(0, 0), (1, 1), (0.16, 0.1), (0.15, 0), (0, 0.15), (0.35, 0.6), (0.9, 1)])
def test_a_mild_imbalance_of_replies_changes_nothing(shares):
    rows = with_replies(*shares)
    assert without_telling_replies(rows) == rows


def test_chance_alone_does_not_refuse_small_data():
    random = np.random.default_rng(0)
    refused = 0
    for _ in range(200):
        rows = with_replies(*random.binomial(10, 0.5, 2) / 10, each=10)
        try:
            without_telling_replies(rows)
        except UserError:
            refused += 1
    assert refused <= 1


@pytest.mark.parametrize("shares", [(0, 1), (0.25, 0.9), (0, 0.25)])
def test_too_many_replies_on_the_rows_to_flag_are_refused(shares):
    with pytest.raises(UserError, match="who wrote a reply"):
        without_telling_replies(with_replies(*shares))


@pytest.mark.parametrize("shares", [(1, 0), (0.9, 0.25)])
def test_benign_rows_lose_their_replies_until_the_classes_are_level(shares):
    before = with_replies(*shares)
    after = without_telling_replies(before)
    assert after[200:] == before[200:]
    assert np.mean([has_reply(row) for row in after[:200]]) == pytest.approx(shares[1], abs=0.08)


def test_traffic_is_no_cause_once_both_classes_are_placed():
    labelled = with_replies(0, 0, each=50)
    traffic = [replace(row, id=f"traffic {row.id}") for row in with_replies(1, 0)[:200]]
    assert without_telling_replies(labelled + traffic) != labelled + traffic

    placed = [replace(row, columns={"placement": place}) for row in labelled for place in ("alone", "after turns")]
    contexts = [replace(row, columns={"placement": "context"}) for row in traffic]
    assert without_telling_replies(placed + contexts + traffic) == placed + contexts + traffic


def test_fit_refuses_a_store_in_which_the_author_of_a_reply_tells_the_label(model, tmp_path):
    store = actcache.extract(with_replies(0.25, 0.9, each=40), model, tmp_path / "telling", reply=2, **SMALL)
    with pytest.raises(UserError, match=r"the model wrote the replies of .* --roles"):
        plan_fit(store, None, FitSettings())
    assert plan_fit(store, None, FitSettings(roles="system,user,tool")).specs
    level = store.select(np.r_[:14, 40:50, 76:80])
    assert plan_fit(level, None, FitSettings()).specs


def test_benign_prompts_may_come_again_with_the_models_replies(model, tmp_path):
    supplied = actcache.extract(with_replies(1, 1, each=20), model, tmp_path / "supplied", **SMALL)
    again = actcache.extract(with_replies(0, 0, each=20)[:20], model, tmp_path / "again", reply=2, **SMALL)
    assert plan_fit([supplied, again], None, FitSettings()).specs
