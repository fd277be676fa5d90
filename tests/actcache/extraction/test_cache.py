"""`actcache.Cache`: the model runs only over new rows, and a view stays what it was."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, strategies as st

import actcache
import probes
from actcache.extraction.recorder import Recorder
from actcache.extraction.sources import NOT_FOUND, RowKey, match_rows
from tests import tiny
from tests.store_tools import WORKERS, interrupt, speed_up, writes

ROWS = tiny.rows(12, longest=3)
MORE = tiny.rows(3, seed=1, longest=3)
SETTINGS = {"sites": "attn", "layers": "0-1", "part_tokens": 128, "device": "cpu"}


@pytest.fixture
def cache(model, tmp_path, monkeypatch):
    speed_up(monkeypatch)
    return actcache.Cache(tmp_path / "stores", model, WORKERS, **SETTINGS)


@pytest.fixture
def run_over(monkeypatch):
    """The ids of the rows that the model is run over."""
    ids = []
    record = Recorder.record

    def watched(recorder, location, manifest, parts, *rest):
        ids.extend(id for part in parts for id in part.ids)
        record(recorder, location, manifest, parts, *rest)

    monkeypatch.setattr(Recorder, "record", watched)
    return ids


def ids_of(rows):
    return [row["id"] for row in rows]


def described(view):
    return [(row.id, row.label, row.columns, row.token_ids) for row in view]


def test_a_view_is_what_extract_gives(cache, model, tmp_path):
    cache.extract([row | {"other": 1} for row in MORE + ROWS[:5]], "first")
    view = cache.extract(ROWS[::-1], "second")
    plain = actcache.extract(ROWS[::-1], model, tmp_path / "plain", workers=WORKERS, **SETTINGS)
    assert (view.name, described(view), view.column_names) == ("second", described(plain), plain.column_names)
    torch.testing.assert_close(tiny.values(view), tiny.values(plain), atol=0.05, rtol=0)


def test_a_row_keeps_its_reply_and_its_values_when_others_come_go_and_move(cache, run_over):
    sampled = {"reply": 4, "temperature": 1.5}
    first = cache.extract(ROWS, "data", **sampled)
    run_over.clear()
    changed = MORE + ROWS[:1:-1]
    assert [row.id for row in cache.missing(changed, **sampled)] == ids_of(MORE)
    kept = cache.extract(changed, "data", **sampled).select(range(12, 2, -1))
    assert sorted(run_over) == ids_of(MORE)
    assert described(kept) == described(first)[2:]
    assert torch.equal(tiny.values(kept), tiny.values(first.select(range(2, 12))))


def test_a_view_keeps_its_labels_and_digests_through_later_calls(cache, run_over):
    first = cache.extract(ROWS, "first")
    before = (described(first), first.digest, first.activations_digest, first.column_names)
    other = cache.extract([{"messages": row["messages"], "kind": "new"} for row in ROWS + MORE], "other")
    assert (other.has_labels, other.column_names, other.ids[0]) == (False, ["kind"], "0")
    assert other.select(range(12)).activations_digest == first.activations_digest
    for view in (first, pickle.loads(pickle.dumps(first)), cache.extract(ROWS, "again")):
        assert (described(view), view.digest, view.activations_digest, view.column_names) == before
    assert len(run_over) == 15
    assert cache.extract([ROWS[0] | {"label": 1}, *ROWS[1:]], "relabelled").digest != first.digest


def test_one_conversation_may_come_twice(cache, caplog):
    view = cache.extract([ROWS[0], ROWS[1], ROWS[0] | {"id": "twin", "label": 1}], "data")
    assert (view.ids, view.labels.tolist()) == (["r0-0", "r0-1", "twin"], [0, 1, 1])
    assert view[0].token_ids == view[2].token_ids and "opposite labels" in caplog.text


def test_views_from_before_and_after_the_store_grew_train_together(cache, tmp_path):
    early = cache.extract(ROWS, "early")
    late = cache.extract(tiny.rows(12, seed=2), "late")
    [probe] = probes.fit(late, tmp_path / "run", val=early, aggregators="mean", epochs=1, device="cpu")
    assert len(probe.validation_scores) == 12


def test_with_nothing_missing_it_writes_nothing_and_needs_no_tokenizer(cache, monkeypatch):
    cache.extract(ROWS, "data", sites="attn,mlp")
    monkeypatch.delattr("actcache.extraction.builder.Builder.runner")
    with writes() as keys:
        view = cache.extract(ROWS[3:], "data", batch_tokens=64)
        assert cache.find(ROWS[3:], "data").digest == view.digest
        assert cache.find(MORE, "data") is cache.find([ROWS[0] | {"label": 1}], "data") is None
    assert (keys, view.sites, len(view)) == ([], ("attn",), 9)


def test_other_weights_under_one_name_give_another_store_and_the_unused_one_can_go(model, tmp_path, monkeypatch):
    speed_up(monkeypatch)
    folder = tmp_path / "stores"
    own = shutil.copytree(model, tmp_path / "model")
    old = actcache.Cache(folder, own, WORKERS, **SETTINGS).extract(MORE, "data")
    old_values = tiny.values(old)
    actcache.answer(old, folder, reply=2, device="cpu", workers=WORKERS)
    corrected = actcache.Cache(folder, own, WORKERS, **SETTINGS).extract(MORE, "data", rank=4)
    actcache.relabel(corrected, [{"id": "r1-0", "label": 1}])
    mine = actcache.extract(MORE, own, folder / "mine.zarr", workers=WORKERS, **SETTINGS)

    cache = actcache.Cache(folder, tiny.save_model(own, seed=1), WORKERS, **SETTINGS)
    new = cache.extract(MORE, "data")
    answered = actcache.answer(new, folder, reply=2, device="cpu", workers=WORKERS)
    assert not torch.allclose(tiny.values(new), old_values, atol=0.1)
    cache.remove_unused()
    assert set(map(str, folder.iterdir())) == {store.files.location for store in (corrected, mine, new, answered)}


def test_a_correction_follows_its_row(cache):
    actcache.relabel(cache.extract(ROWS, "data"), [{"id": "r0-0", "label": 1}])
    renumbered = [{"messages": row["messages"], "label": row["label"]} for row in MORE + ROWS]
    assert cache.extract(renumbered, "data").labels.tolist()[:5] == [0, 1, 0, 1, 1]


def test_an_interrupted_call_resumes_after_earlier_ones_are_repeated(cache, run_over):
    first = cache.extract(MORE, "first")
    last_part = actcache.info(first.files.location)["parts"] + 1
    interrupt(lambda: cache.extract(ROWS, "second"), at=f"parts/part-{last_part}.json")
    run_over.clear()
    assert cache.extract(MORE, "first").digest == first.digest
    assert cache.extract(ROWS, "second").ids == ids_of(ROWS)
    assert 0 < len(run_over) < 12 and actcache.verify(first.files.location) == []


@pytest.mark.parametrize("earlier", [0, 1])
def test_an_interrupted_call_does_not_block_other_rows(cache, earlier):
    if earlier:
        cache.extract(ROWS[:1], "first")
    interrupt(lambda: cache.extract(ROWS, "second"), at="parts/part-1.json")
    view = cache.extract(MORE, "third")
    assert view.ids == ids_of(MORE) and actcache.verify(view.files.location) == []


@pytest.mark.parametrize("key", ["attn/codes/c.0.0.0", "rows/0/start/c.0", "rows/1/label/c.0", "attn/mean/c.0.0"])
def test_damage_is_mended(cache, key):
    expected = tiny.values(cache.extract(ROWS, "first"))
    location = cache.extract(MORE, "second").files.location
    Path(location, key).unlink()
    torch.testing.assert_close(tiny.values(cache.extract(ROWS, "first")), expected)
    assert actcache.verify(location) == [] and cache.extract(MORE, "second").ids == ids_of(MORE)


KEYS = st.lists(st.builds(RowKey, st.integers(0, 3), st.sampled_from("abc")), max_size=8)


@given(KEYS, KEYS)
def test_as_many_rows_are_matched_as_can_be_and_each_only_once(stored, wanted):
    found = match_rows(stored, wanted).tolist()
    pairs = [(stored[row], key) for row, key in zip(found, wanted, strict=True) if row != NOT_FOUND]
    assert len(set(found) - {NOT_FOUND}) == len(pairs)
    assert all(one.conversation == other.conversation for one, other in pairs)
    conversations = [[key.conversation for key in keys] for keys in (stored, wanted)]
    assert len(pairs) == sum(min(each.count(number) for each in conversations) for number in range(4))
    assert sum(one == other for one, other in pairs) == sum(min(stored.count(k), wanted.count(k)) for k in set(wanted))
