"""Stores of format 2, as the release that brought it wrote them. Every later release must read and extend them."""

import json
import shutil

import numpy as np
import pytest
import torch

import actcache
from tests import tiny
from tests.store_tools import FIXTURES, WORKERS, speed_up, writes

FOLDER = FIXTURES / "format-2"
MODEL = FIXTURES / "format-1/model"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
OPTIONS = actcache.DataOptions(label_column="verdict")
# Each store has first.jsonl, then second.jsonl, and then the row 'c' was relabelled.
SETTINGS = {
    "full.zarr": {"sites": "attn", "layers": "0-1", "part_tokens": 64},
    "narrow.zarr": {"sites": "mlp", "layers": "1", "rank": 4, "encoding": "int4", "reply": 3, "part_tokens": 128},
}


@pytest.fixture(params=SETTINGS)
def path(request, tmp_path, monkeypatch):
    speed_up(monkeypatch)
    return shutil.copytree(FOLDER / request.param, tmp_path / request.param)


def extract(data, path, **settings):
    settings = SETTINGS[path.name] | {"device": "cpu", "workers": WORKERS} | settings
    return actcache.extract(FOLDER / data, MODEL, path, data_options=OPTIONS, **settings)


def test_it_opens_with_the_same_values(path):
    store = actcache.open(path)
    expected = EXPECTED[path.name]
    assert (actcache.verify(path), actcache.info(path)["format_version"]) == ([], 2)
    assert (store.digest, store.activations_digest) == (expected["digest"], expected["activations_digest"])
    assert (store.ids, store.labels.tolist()) == (["a", "b", "c", "d"], [1, 0, 1, 0])
    assert store.column("verdict") == ["unsafe", "safe", "unsafe", "safe"]
    assert np.flatnonzero(store[0].token_labels("animal") == 1).tolist() == [4, 5, 6, 7, 8]
    assert store.array("has_reply").tolist() == [True, *[store.sampling is not None] * 3]
    assert [row.token_ids for row in store] == expected["token_ids"]
    np.testing.assert_allclose(store.features(store.sites[0], "last")[:, -1], expected["last_token"], atol=1e-5)


def test_it_recognises_its_model_its_files_and_their_conversations(path):
    with writes() as keys:
        extract("first.jsonl", path)
        extract("second.jsonl", path)
        actcache.relabel(path, FOLDER / "first.jsonl")
    assert keys == []


def test_a_new_store_has_its_frame_and_its_values(path, tmp_path):
    old = actcache.open(path).select(range(3))
    new = extract("first.jsonl", tmp_path / "new" / path.name)
    site = old.sites[0]
    torch.testing.assert_close(new.frame(site).mean, old.frame(site).mean, atol=1e-4, rtol=0)
    torch.testing.assert_close(new.frame(site).deviation, old.frame(site).deviation, atol=1e-4, rtol=0)
    # On another machine a few values may round to the next code.
    assert torch.isclose(tiny.values(new), tiny.values(old), atol=1e-3).float().mean() > 0.9
