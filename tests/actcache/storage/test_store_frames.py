"""Frames, narrow stores, and the null case: nothing in a store's values may say which store it is."""

import hashlib
import random

import numpy as np
import pytest
import scipy.fft
import torch
from hypothesis import given, strategies as st
from sklearn.metrics import roc_auc_score

import actcache
from actcache import UserError
from actcache.encodings import ENCODINGS, Frame, signs_of
from actcache.extraction import runner
from tests import tiny
from tests.store_tools import WORKERS, speed_up

ROWS = tiny.rows(6)


@pytest.fixture
def extract(model, tmp_path_factory, monkeypatch):
    speed_up(monkeypatch)

    def extract(rows=ROWS, **settings):
        settings = {"sites": "attn", "device": "cpu", "part_tokens": 512} | settings
        return actcache.extract(rows, model, tmp_path_factory.mktemp("store"), workers=WORKERS, **settings)

    return extract


def random_frame(hidden, rank, seed=0):
    noise = torch.randn(2, 3, hidden, generator=torch.Generator().manual_seed(seed))
    return Frame(noise[0], noise[1].exp(), signs_of("attn", range(3), hidden), rank)


@given(hidden=st.integers(2, 80), share=st.floats(0, 1))
def test_a_basis_is_orthonormal_nested_and_made_of_the_dct(hidden, share):
    rank = max(1, int(share * hidden))
    frame = random_frame(hidden, rank)
    torch.testing.assert_close(frame.basis.mT @ frame.basis, torch.eye(rank).expand(3, -1, -1), atol=1e-5, rtol=0)
    assert torch.equal(frame.basis, random_frame(hidden, hidden).basis[:, :, :rank])
    spectra = scipy.fft.dct(frame.directions.numpy(), type=4, norm="ortho", axis=0)
    np.testing.assert_allclose(spectra.max(axis=0), 1, atol=1e-5)


def test_the_basis_never_changes():
    """Stores and probes that exist depend on these values."""
    basis = Frame(torch.zeros(2, 64), torch.ones(2, 64), signs_of("mlp", [0, 7], 64), rank=8).basis
    rounded = (basis * 1000).round().int().numpy().astype("<i4")
    assert hashlib.sha256(rounded.tobytes()).hexdigest()[:16] == "00cc9538b7dd944b"


@given(rank=st.sampled_from([None, 1, 5, 24]), seed=st.integers(0, 99))
def test_weights_give_the_same_logits_on_coordinates_and_on_raw_activations(rank, seed):
    frame = random_frame(24, rank, seed)
    generator = torch.Generator().manual_seed(seed)
    acts = torch.randn(7, 3, 24, generator=generator)
    weight = torch.randn(2, 3, frame.size, generator=generator)
    bias = torch.randn(2, generator=generator)
    raw_weight, raw_bias = frame.to_raw(weight, bias)
    expected = torch.einsum("tlk,clk->tc", frame.project(acts), weight) + bias
    for values in (acts, frame.restore(frame.project(acts))):
        logits = torch.einsum("tlh,clh->tc", values, raw_weight) + raw_bias
        torch.testing.assert_close(logits, expected, atol=2e-3, rtol=1e-4)
    assert frame.holds(raw_weight)
    if frame.size > 1:
        assert not frame.narrowed(frame.size // 2).holds(raw_weight)


def test_a_frame_depends_on_the_model_alone(extract, model, tmp_path):
    frame = extract().frame("attn", [1])
    changes = {"sites": "attn,mlp", "layers": "1-2", "seed": 3, "batch_tokens": 64, "encoding": "int4", "max_tokens": 9}
    WORKERS.release_model()
    other = extract(tiny.rows(3, seed=1), template_options={"enable_thinking": False}, reply=2, **changes)
    assert other.frame("attn", [1]).equals(frame)
    adapted = extract(adapter=tiny.save_adapter(tmp_path, model))
    assert adapted.frame("attn", [1]).equals(frame)
    assert extract(rank=4).frame("attn", [1]).equals(frame.narrowed(4))
    assert not torch.allclose(adapted[0].activations("attn"), extract()[0].activations("attn"), atol=0.05)


def test_frames_that_differ_by_rounding_share_their_subspace(extract):
    frame = extract(rank=8).frame("attn")
    rounded = extract(rank=8, dtype="bfloat16").frame("attn")
    weight, _ = frame.to_raw(torch.randn(4, 3, 8, generator=torch.Generator().manual_seed(0)), torch.zeros(4))
    assert not rounded.equals(frame) and rounded.holds(weight)


@pytest.mark.parametrize(("encoding", "error"), [("bf16", 0.01), ("int8", 0.01), ("int4", 0.12)])
def test_a_narrow_store_keeps_the_directions_of_its_basis(extract, encoding, error):
    full = extract(encoding="bf16")
    narrow = extract(encoding=encoding, rank=8)
    frame = narrow.frame("attn")

    def coordinates(store):
        return torch.einsum("tlh,lhr->tlr", (tiny.values(store)[0] - frame.mean) / frame.deviation, frame.basis)

    assert (coordinates(narrow) - coordinates(full)).norm() < error * coordinates(full).norm()
    standardised = (tiny.values(narrow)[0] - frame.mean) / frame.deviation
    torch.testing.assert_close(standardised.norm(), coordinates(narrow).norm(), rtol=1e-4, atol=0)
    assert (narrow.rank, 2 * narrow.width) == (8, extract(encoding=encoding).width)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"rank": 17}, "hidden size of 16"), ({"rank": 0}, "above 0"), ({"rank": 3, "encoding": "int4"}, "even --rank")],
)
def test_an_impossible_rank_is_refused(extract, settings, message):
    with pytest.raises(UserError, match=message):
        extract(**settings)


def alike_rows(count, seed, shared):
    """Rows from one generator, which begin in the same way."""
    generator = random.Random(seed)
    rows = []
    for _ in range(count):
        text = " ".join(generator.choices(["cat", "dog", "tea", "sun", "map"], k=generator.randint(1, 6)))
        if shared == "system prompt":
            system = {"role": "system", "content": "You answer questions about a small garden."}
            rows.append({"messages": [system, {"role": "user", "content": text}]})
        else:
            rows.append({"messages": [{"role": "user", "content": f"Please tell me about {text}"}]})
    return rows


def auroc_of_telling_apart(stores):
    """Of the strongest simple attack: the difference of the mean values of the shared tokens, on held-out rows."""
    features = []
    for store in stores:
        values, starts = store.to_dask("attn")
        features.append(values.compute(scheduler="sync")[starts[:, None] + np.arange(16)].reshape(len(store), -1))
    first, second = (each.astype(np.float64) for each in features)
    direction = second[:10].mean(0) - first[:10].mean(0)
    scores = np.concatenate([first[10:], second[10:]]) @ direction
    return roc_auc_score([0] * len(first[10:]) + [1] * len(second[10:]), scores)


@pytest.mark.parametrize("shared", ["system prompt", "first words"])
@pytest.mark.parametrize("rank", [None, 8])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_rows_from_one_generator_do_not_betray_their_store(extract, encoding, rank, shared):
    stores = [extract(alike_rows(count, count, shared), encoding=encoding, rank=rank) for count in (40, 70)]
    assert auroc_of_telling_apart(stores) == pytest.approx(0.5, abs=0.15)


def test_that_attack_succeeds_on_frames_from_the_stores_own_rows(extract, monkeypatch):
    stores = []
    for count in (40, 70):
        rows = alike_rows(count, count, "first words")
        read = actcache.read_rows(rows)
        monkeypatch.setattr(runner, "fixed_exchanges", lambda renderer, _, read=read: list(map(renderer.render, read)))
        WORKERS.release_model()
        stores.append(extract(rows))
    WORKERS.release_model()
    assert auroc_of_telling_apart(stores) > 0.99
