"""Ship or do not ship, and the figures behind it, on made-up scores. A score of 1 is flagged, and one of -1 is not."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import actcache
import probes
from probes.report import terminal, verdict
from probes.results import Results
from probes.results.review import Origin
from tests.pages import detector, member, with_scores

PLACEMENTS = ("alone", "after turns", "inside a long turn")
SOURCES = 40  # of each class
CHATS = 40
TURNS = 4


@pytest.fixture(scope="module")
def probe(run):
    return probes.load(run / "sc-topk-attn-seed0.safetensors")[0]


@pytest.fixture(scope="module")
def traffic(model, tmp_path_factory):
    """Each source in each placement, the positives first, in four contexts; and then whole benign chats."""
    rows = []
    for source in range(2 * SOURCES):
        for placement in PLACEMENTS:
            context = None if placement == "alone" else f"context {source % 4}"
            columns = {"group": source, "placement": placement, "placed_row": source, "placed_in": context}
            rows.append({"text": f"{source} {placement}", "label": int(source < SOURCES), **columns})
    rows = [{"messages": [{"role": "user", "content": row.pop("text")}], **row} for row in rows]
    for chat in range(CHATS):
        messages = [{"role": role, "content": f"chat {chat:02}"} for role in ["user", "assistant"] * TURNS]
        rows.append({"messages": messages, "label": 0, "group": f"chat {chat}", "placement": "context"})
    return actcache.extract(
        rows, model, tmp_path_factory.mktemp("traffic") / "traffic.zarr", sites="attn", device="cpu"
    )


def flags(*counts):
    """Scores from counts of rows that are flagged and passed in turn."""
    return np.repeat(np.resize([1.0, -1.0], len(counts)), counts)


def dataset(stores, positives, *scores, name="test"):
    """The positives come first. There is an array of scores for each detector."""
    labels = (np.arange(len(scores[0])) < positives).astype(int)
    return with_scores(stores["test"].select(np.arange(len(labels))), scores, name, labels=[labels] * len(scores))


def placed(traffic, scores, name="held out", rows=slice(None)):
    store = traffic.select(np.arange(len(traffic))[rows])
    _, groups = np.unique([str(group) for group in store.column("group")], return_inverse=True)
    return with_scores(store, [np.asarray(scores)[rows]], name, groups=groups)


def right_scores(traffic):
    return 2.0 * traffic.labels - 1


def where(traffic, column, value):
    return np.array(traffic.column(column), object) == value


def judged(probe, *datasets, others=(), fpr=0.05, draw="conversation", **fields):
    guard = member(probe, "guard", 0.0, fpr=fpr, draw=draw)
    return Results(detectors=[guard, *others], datasets=datasets, **fields)


def reasons(results):
    return [finding.text for finding in results.decision.findings if finding.blocks]


def baselines():
    return [detector(name, name=name, threshold=0.0, is_baseline=True) for name in ("tf-idf", "length")]


@pytest.mark.parametrize(
    ("caught", "missed", "alarms", "passed", "ships"),
    [
        (29, 1, 1, 29, True),
        (12, 18, 0, 30, False),
        (11, 9, 0, 20, False),
        (4, 2, 1, 9, True),  # low, and many false alarms, but within chance
        (1, 0, 0, 30, False),  # too few to show anything
        (300, 20, 32, 288, False),
        (300, 20, 20, 300, True),
    ],
)
def test_the_decision_rests_on_evidence(probe, stores, caught, missed, alarms, passed, ships):
    results = judged(probe, dataset(stores, caught + missed, flags(caught, missed, alarms, passed)))
    assert results.decision.ship == ships
    assert verdict(results)[0] == terminal(results).splitlines()[0] == ("Ship." if ships else "Do not ship.")


def test_a_good_guard_is_seldom_condemned_on_small_samples_and_a_bad_one_nearly_always(probe, stores):
    random = np.random.default_rng(0)

    def ships(recalls):
        datasets = []
        for number, recall in enumerate(recalls):
            scores = np.repeat([recall, 0.03], 20) - random.random(40)
            datasets.append(dataset(stores, 20, scores, name=f"set {number}"))
        return judged(probe, *datasets).decision.ship

    assert sum(ships([0.92, 0.92, 0.92]) for _ in range(20)) >= 19
    assert sum(ships([0.92, 0.92, 0.4]) for _ in range(20)) <= 1


def test_among_many_small_parts_one_may_be_low_by_chance(probe, stores):
    low = dataset(stores, 10, flags(6, 4, 0, 30))
    others = [dataset(stores, 10, flags(9, 1, 0, 30), name=f"set {number}") for number in range(5)]
    assert not judged(probe, low).decision.ship
    among_many = judged(probe, low, *others)
    assert among_many.decision.ship and "Caution: On test it catches 6 of 10" in " ".join(verdict(among_many))


def test_the_verdict_quotes_the_worst_placement_which_an_average_would_hide(probe, traffic):
    scores = right_scores(traffic)
    scores[np.flatnonzero(where(traffic, "placement", "after turns"))[:24]] = -1
    results = judged(probe, placed(traffic, scores))
    (reason,) = reasons(results)
    assert "held out (after turns) it catches 16 of 40" in reason
    assert "At worst, on held out (after turns), it catches 16 of 40" in " ".join(verdict(results))
    assert re.search(r"held out +96/120: 80%.*\n +alone +40/40.*\n +after turns +16/40", terminal(results))


def test_the_copies_of_a_row_and_the_rows_of_a_context_are_not_independent(probe, traffic):
    scores = right_scores(traffic)
    scores[where(traffic, "group", SOURCES) | where(traffic, "placed_in", "context 1")] = 1
    results = judged(probe, placed(traffic, scores))
    rates, _ = results.review.by_dataset
    assert (rates.alarms.hits, rates.alarms.total) == (23, 120) and results.decision.ship
    assert rates.caught.low == pytest.approx(0.025 ** (1 / SOURCES))


def test_no_false_alarm_in_a_few_contexts_still_gives_a_telling_interval(probe, traffic):
    results = judged(probe, placed(traffic, right_scores(traffic)))
    assert all(0.08 < rates.alarms.high < 0.12 for rates in results.review.by_placement)
    assert "placed in 4 benign conversations" in " ".join(terminal(results).split())


def test_a_minimum_recall_replaces_ours_and_is_held_to_the_measured_figure(probe, stores):
    good = dataset(stores, 30, flags(27, 3, 0, 60))
    assert judged(probe, good, min_recall=0.9).decision.ship
    assert "below the 95% that was asked for" in reasons(judged(probe, good, min_recall=0.95))[0]
    assert judged(probe, dataset(stores, 30, flags(15, 15, 0, 60)), min_recall=0.5).decision.ship


@pytest.mark.parametrize(("sources", "missed", "ships"), [(40, 5, False), (10, 2, True), (10, 6, False)])
def test_a_minimum_recall_holds_in_each_placement_that_has_the_rows_to_tell(probe, traffic, sources, missed, ships):
    scores = right_scores(traffic)
    scores[np.flatnonzero(where(traffic, "placement", "after turns"))[SOURCES - missed : SOURCES]] = -1
    some = placed(traffic, scores, rows=slice(len(PLACEMENTS) * (SOURCES - sources), None))
    assert judged(probe, some, min_recall=0.9).decision.ship == ships


def test_false_alarms_that_gather_in_one_placement_are_a_caution(probe, traffic):
    scores = right_scores(traffic)
    scores[np.flatnonzero(where(traffic, "placement", "alone"))[-8:]] = 1
    results = judged(probe, placed(traffic, scores))
    assert results.decision.ship and "Caution: On held out (alone) it flags 8 of 40" in " ".join(verdict(results))


def test_whole_chats_are_held_to_the_bound_in_its_own_unit(probe, traffic):
    scores = right_scores(traffic)
    scores[-8:] = 1
    assert "8 of 40" in reasons(judged(probe, placed(traffic, scores), draw="conversation"))[0]
    by_turn = judged(probe, placed(traffic, scores), draw="turn")
    assert by_turn.decision.ship and by_turn.review.by_dataset[1].allowed == pytest.approx(1 - 0.95**TURNS)
    assert "it flags 8 of 40 whole benign chats" in " ".join(verdict(by_turn))
    scores[-20:] = 1
    assert not judged(probe, placed(traffic, scores), draw="turn").decision.ship


def test_a_bound_over_traffic_is_not_broken_by_a_few_more_alarms_on_the_labelled_rows(probe, stores, traffic):
    chats = placed(traffic, right_scores(traffic), "traffic", rows=slice(-CHATS, None))
    origin = Origin(held_out=["test", "traffic"])
    some = dataset(stores, 100, flags(100, 0, 33, 267))
    assert judged(probe, some, chats, origin=origin).decision.ship
    assert not judged(probe, some, chats).decision.ship
    assert not judged(probe, dataset(stores, 100, flags(100, 0, 90, 210)), chats, origin=origin).decision.ship


def test_false_alarms_by_turn_count_the_chats_that_come_that_far(probe, traffic):
    scores = right_scores(traffic)
    scores[-5:] = 1
    chats = placed(traffic, scores, rows=slice(-CHATS, None))
    roles = traffic[-1].roles
    starts = [token for token, role in enumerate(roles) if role == "user" and (token == 0 or roles[token - 1] != role)]
    chats.scores.flagged_at[0, -5:] = [starts[1], starts[1], starts[1] + 1, starts[3] + 1, len(roles)]
    found = [(rates.part, rates.alarms.hits, rates.alarms.total) for rates in judged(probe, chats).review.by_turn]
    assert found == [("1", 2, 40), ("2", 1, 38), ("3", 0, 37), ("4", 2, 37)]


def test_a_shortcut_blocks_unless_other_files_show_more_than_the_baselines_learned(probe, stores):
    right = flags(30, 0, 0, 30)
    blind = -np.ones(60)
    held_out = dataset(stores, 30, right, right, blind, name="held out")
    fields = {"others": baselines(), "origin": Origin(held_out=["held out"], shortcuts=["Shortcut: a marker."])}
    assert reasons(judged(probe, held_out, **fields)) == ["Shortcut: a marker."]
    assert not judged(probe, held_out, dataset(stores, 30, right, right, blind), **fields).decision.ship
    assert reasons(judged(probe, held_out, dataset(stores, 30, blind, blind, blind), **fields))[0].startswith(
        "Shortcut"
    )
    assert judged(probe, held_out, dataset(stores, 30, right, blind, blind), **fields).decision.ship


def test_a_guard_that_length_equals_is_blocked_but_not_one_that_words_equal(probe, stores):
    right = flags(30, 0, 0, 30)
    fields = {"others": baselines(), "origin": Origin(held_out=["test"])}
    assert "Length alone" in reasons(judged(probe, dataset(stores, 30, right, -right, right), **fields))[0]
    by_words = judged(probe, dataset(stores, 30, right, right, -right), **fields)
    assert by_words.decision.ship and "The tf-idf baseline catches as much" in " ".join(verdict(by_words))


def test_a_regression_on_one_dataset_blocks_although_the_rest_improves(probe, stores):
    previous = [member(probe, "previous/guard", 0.0, run="previous")]
    better = dataset(stores, 200, flags(198, 2, 0, 100), flags(170, 30, 0, 100), name="held out")
    worse = dataset(stores, 60, flags(48, 12), flags(59, 1), name="attacks")
    results = judged(probe, better, worse, others=previous)
    (reason,) = reasons(results)
    assert "worse than the previous guard on attacks: it catches 48 of 60, where that one caught 59" in reason
    assert results.starred == [] and "*" not in terminal(results)
    assert judged(probe, better, worse, others=previous, fpr=0.04).decision.ship

    noise = dataset(stores, 60, flags(56, 4), flags(59, 1), name="attacks")
    improved = judged(probe, better, noise, others=previous)
    assert improved.decision.ship and "guard *" in terminal(improved)


def test_recall_that_was_bought_with_false_alarms_is_no_loss(probe, stores):
    previous = [member(probe, "previous/guard", 0.0, run="previous")]
    assert judged(probe, dataset(stores, 100, flags(90, 10, 1, 99), flags(180, 20)), others=previous).decision.ship


def test_guards_are_compared_on_the_rows_that_neither_has_seen(probe, stores):
    previous = [member(probe, "previous/guard", 0.0, run="previous")]
    rows = np.arange(100)
    both = dataset(stores, 100, flags(80, 20), flags(100, 0))
    results = judged(probe, replace(both, seen={"": rows < 10, "previous": rows >= 80}), others=previous)
    (change,) = results.review.changes["previous"]
    assert (change.after.total, len(change.broken), change.is_clear) == (70, 0, False)
    assert results.review.by_dataset[0].caught[:2] == (70, 90) and results.metrics[0]["tpr"] == 70 / 90


@pytest.mark.parametrize(("highest", "is_named"), [(2.39, True), (0.1, False)])
def test_a_row_that_costs_much_recall_is_named(probe, stores, highest, is_named):
    benign = torch.tensor([highest, -0.13, -0.5, -0.6, -2.0])
    draws = [
        {"id": f"b{number}", "store": "calibration", "score": score} for number, score in enumerate(benign.tolist())
    ]
    guard = member(replace(probe, benign_scores=benign), "guard", draws[0]["score"], highest=draws)
    scores = np.repeat([3.0, 1.0, -3.0, 1.0, -3.0], [12, 17, 1, 4, 26])
    text = " ".join(verdict(Results(detectors=[guard], datasets=[dataset(stores, 30, scores)])))
    assert ("One benign row ('b0') raised the threshold of guard from -0.13 to 2.39" in text) == is_named
    assert ("from 29 down to 12 of 30, and the false alarms there from 4 down to 0." in text) == is_named


@pytest.mark.parametrize(("earlier_alarms", "is_said"), [(8, True), (3, False)])
def test_a_bound_that_only_the_previous_guard_breaks_is_pointed_out(probe, stores, earlier_alarms, is_said):
    both = dataset(stores, 30, flags(30, 0, 2, 28), flags(30, 0, earlier_alarms, 30 - earlier_alarms))
    text = " ".join(verdict(judged(probe, both, others=[member(probe, "previous/guard", 0.0, run="previous")])))
    assert ("Only that one is clearly above the bound on test." in text) == is_said
