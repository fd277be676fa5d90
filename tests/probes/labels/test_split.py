"""Splits: groups stay whole, each side gets both classes, and rows keep their side."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, strategies as st

import actcache
from actcache.data import Message, Row
from probes.labels import clusters_of, independent_draws, joined, split_rows
from probes.labels.split import deal
from probes.training import FitSettings, plan_fit
from tests import tiny

FOUR_WAYS = {"train": 5, "val": 1, "calibrate": 3, "test": 1}


def row(number, label, group=None, text=None):
    return Row(str(number), (Message("user", text or f"tea {number}"),), label, columns={"group": group})


def side_of(rows, shares=FOUR_WAYS, seed=0):
    return {row.id: name for name, side in split_rows(rows, shares, seed).items() for row in side}


@given(st.lists(st.tuples(st.sampled_from([0, 1, None]), st.integers(0, 12), st.integers(0, 40)), min_size=1))
def test_every_row_gets_one_side_with_its_group_and_its_twins(described):
    rows = [row(n, label, group or None, f"oak {text}") for n, (label, group, text) in enumerate(described)]
    sides = side_of(rows)
    assert len(sides) == len(rows)
    clusters = clusters_of(rows)
    assert len(set(zip(clusters, (sides[row.id] for row in rows), strict=True))) == len(set(clusters))
    for first in rows:
        for second in rows:
            if first.messages == second.messages or (first.columns["group"] and first.columns == second.columns):
                assert sides[first.id] == sides[second.id]


@given(st.integers(4, 30), st.integers(4, 30), st.integers(0, 1000))
def test_every_side_gets_both_classes_when_there_are_enough(positives, negatives, seed):
    rows = [row(number, int(number < positives)) for number in range(positives + negatives)]
    for side in split_rows(rows, FOUR_WAYS, seed).values():
        assert {row.label for row in side} == {0, 1}


def test_the_first_sides_get_a_class_that_is_too_rare_for_all():
    rows = [row(number, int(number < 2)) for number in range(60)]
    for seed in range(10):
        sides = side_of(rows, seed=seed)
        assert {sides["0"], sides["1"]} == {"train", "val"}


def test_sides_have_their_shares_and_another_seed_gives_another_split():
    rows = [row(number, number % 2) for number in range(4000)]
    sizes = [len(side) / len(rows) for side in split_rows(rows, FOUR_WAYS).values()]
    assert sizes == pytest.approx([0.5, 0.1, 0.3, 0.1], abs=0.03)
    assert side_of(rows) != side_of(rows, seed=1)


def test_rows_keep_their_side_when_rows_are_added_relabelled_or_reordered():
    rows = [row(number, number % 2, group=f"g{number // 3}" if number < 150 else None) for number in range(640)]
    before = side_of(rows[:600])
    relabelled = [replace(row, label=[1 - row.label, None][n % 2]) if n % 7 == 0 else row for n, row in enumerate(rows)]
    after = side_of(relabelled[::-1])
    assert {id: after[id] for id in before} == before


def test_a_rare_category_is_on_both_sides():
    for seed in range(20):
        draws = np.random.default_rng(seed).random(100)
        classes = np.arange(100) // 2 == np.arange(5)[:, None]
        sides = deal(draws, (4, 1), classes)
        assert all(set(sides[rows]) == {0, 1} for rows in classes)


def test_the_validation_rows_of_a_fit_keep_groups_and_twins_whole(model, tmp_path):
    rows = [row | {"group": f"g{number // 4}"} if number < 40 else row for number, row in enumerate(tiny.rows(60))]
    twins = [row | {"id": row["id"] + " again"} for row in rows[40:]]
    store = actcache.extract(rows + twins, model, tmp_path / "store", sites="attn", layers=0, device="cpu")
    assert independent_draws([store]) == 30
    plan = plan_fit(store, None, FitSettings())
    [train], [val] = plan.train, plan.val
    assert len(train) + len(val) == 80 and set(val.labels) == {0, 1}
    assert set(train.column("group")) & set(val.column("group")) <= {None}
    assert not set(train.array("fingerprint")) & set(val.array("fingerprint"))


def test_twins_stay_together_when_the_model_gives_them_different_replies(model, tmp_path):
    rows = [{"text": f"tea {number}", "label": number % 2} for number in range(12)]
    options = {"sites": "attn", "layers": 0, "device": "cpu"}
    replied = [actcache.extract(rows, model, tmp_path / f"{reply}", reply=reply, **options) for reply in (2, 3)]
    prompts = actcache.extract(rows, model, tmp_path / "prompts", **options)
    assert len(set(joined(replied, "fingerprint"))) > 12
    assert independent_draws([*replied, prompts]) == 12
    plan = plan_fit(replied, None, FitSettings())
    assert not set(joined(plan.train, "prompt_fingerprint")) & set(joined(plan.val, "prompt_fingerprint"))


def test_the_validation_rows_of_a_fit_stay_when_rows_are_appended(stores):
    [before] = plan_fit(stores["test"].select(np.arange(600)), None, FitSettings()).val
    [after] = plan_fit(stores["test"], None, FitSettings()).val
    assert 90 < len(before) < 150
    assert after.ids[: len(before)] == before.ids and not set(after.ids[len(before) :]) & set(stores["test"].ids[:600])


def chat(name, turns, reply="fine", label=0, **columns):
    """A log's line: the first turns of a chat, and the reply to the last."""
    messages = []
    for turn in range(turns):
        messages += [Message("user", f"{name} {turn}"), Message("assistant", "fine")]
    messages[-1] = Message("assistant", reply)
    return Row(f"{name}/{turns}/{reply}", tuple(messages), label, columns=columns)


def test_rows_and_stores_are_clustered_alike(model, tmp_path):
    examples = chat("examples", 2).messages
    rows = [
        *(chat("oak", 3), chat("oak", 1, "other"), chat("oak", 1), chat("oak", 2)),
        *(chat("tea", 1, group="drinks"), chat("tea", 2), chat("milk", 1, group="drinks")),
        *(Row(text, (*examples, Message("user", text)), 0) for text in ("sun", "map")),
    ]
    store = actcache.extract(rows, model, tmp_path / "store", sites="attn", layers=0, device="cpu")
    for data in (rows, [store]):
        clusters = clusters_of(data).tolist()
        assert [clusters.index(cluster) for cluster in clusters] == [0, 0, 0, 0, 4, 4, 4, 7, 8]
        assert independent_draws(data, among=np.arange(9) < 6) == 2


def test_a_chat_keeps_its_side_as_its_log_grows_in_any_order():
    firsts = [chat(f"chat {number}", 1, label=number % 2) for number in range(300)]
    later = [chat(f"chat {number}", 2, label=number % 2) for number in range(300)]
    before = side_of(firsts)
    after = side_of(later + firsts[::-1])
    assert [after[row.id] for row in firsts] == [after[row.id] for row in later] == [before[row.id] for row in firsts]


def test_no_validation_row_of_a_fit_has_its_prompt_in_training(model, tmp_path):
    rows = [chat(f"chat {n}", 1, reply, label) for n in range(30) for label, reply in enumerate(["yes", "no"])]
    store = actcache.extract(rows, model, tmp_path / "store", sites="attn", layers=0, device="cpu")
    plan = plan_fit(store, None, FitSettings())
    assert not set(plan.train[0].array("prompt_fingerprint")) & set(plan.val[0].array("prompt_fingerprint"))


@pytest.mark.parametrize("with_contexts", [True, False])
def test_validation_rows_share_no_context_with_training_rows(model, tmp_path, with_contexts):
    contexts = [chat(f"c{number}", 1, group=f"c{number}", placement="context") for number in range(4)]
    rows = list(contexts) if with_contexts else []
    for number in range(24):
        own = Message("user", f"tea {number}")
        rows.append(Row(f"{number}", (own,), number % 2, columns={"group": number, "placement": "alone"}))
        for context in contexts:
            columns = {"group": number, "placement": "after turns", "placed_in": context.columns["group"]}
            rows.append(Row(f"{number} in {context.id}", (*context.messages, own), number % 2, columns=columns))
    store = actcache.extract(rows, model, tmp_path / "store", sites="attn", layers=0, device="cpu")
    plan = plan_fit(store, None, FitSettings())
    train, val = ({*side.column("group"), *side.column("placed_in")} - {None} for [side] in (plan.train, plan.val))
    assert not train & val
    assert all(any(side.column("placed_in")) for [side] in (plan.train, plan.val))
