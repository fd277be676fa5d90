"""Stores of format 1, as the first release wrote them: they open, resume, mend, relabel and upgrade."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import actcache
from actcache import UserError
from actcache.cli import main
from actcache.extraction.runner import Runner
from tests import tiny
from tests.store_tools import FIXTURES, WORKERS, chunks_among, contents, interrupt, parts_among, speed_up, writes

SETTINGS = {"sites": "attn", "layers": "0-1", "part_tokens": 96, "device": "cpu", "workers": WORKERS}
ORIGINAL = actcache.open(FIXTURES / "format-1/positives.zarr")
ROWS = [json.loads(line) for line in (FIXTURES / "format-1/positives.jsonl").read_text().splitlines()]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A copy of the fixtures, as the working directory. They record their model as `model`."""
    speed_up(monkeypatch)
    for name in ("positives.zarr", "negatives.zarr", "unfinished.zarr"):
        shutil.copytree(FIXTURES / "format-1" / name, tmp_path / name)
    (tmp_path / "model").symlink_to(FIXTURES / "format-1/model")
    monkeypatch.chdir(tmp_path)


def extract(rows=ROWS, out="positives.zarr", **settings):
    return actcache.extract(rows, "model", out, **SETTINGS | settings)


def assert_same_values(store, other=ORIGINAL):
    """Within a step of the codes, since this machine may round otherwise than the one that made the fixtures."""
    torch.testing.assert_close(tiny.values(store), tiny.values(other), atol=0.05, rtol=0)


def test_it_opens_with_its_digest_and_the_arrays_that_it_lacks_are_worked_out():
    assert ORIGINAL.digest == "44ed43c3efbe50787c6c8be6"
    assert (ORIGINAL.frame_depends_on_rows, ORIGINAL.rank, ORIGINAL.reference) == (True, None, None)
    new = extract(out="new.zarr")
    for name in ("has_reply", "truncated", "reply_cut", "prompt_fingerprint", "label"):
        assert ORIGINAL.array(name).tolist() == new.array(name).tolist()
    assert_same_values(new)


def test_a_finished_one_is_left_alone():
    with writes() as keys:
        extract()
    assert keys == []


def test_an_unfinished_one_resumes_in_its_own_format():
    with writes() as keys:
        store = extract(out="unfinished.zarr")
    assert parts_among(keys) == {"part-1", "part-2"}
    assert contents(Path("unfinished.zarr")).keys() == contents(Path("positives.zarr")).keys()
    manifests = [json.loads(Path(name, "zarr.json").read_text()) for name in ("unfinished.zarr", "positives.zarr")]
    for manifest in manifests:
        del manifest["attributes"]["actcache"]["seal"]
    assert manifests[0] == manifests[1]
    assert_same_values(store)


@pytest.mark.parametrize("key", ["attn/codes/c.0.1.0", "attn/mean/c.0.0", "rows/0/label/c.0", "attn/codes/zarr.json"])
def test_it_is_mended(key):
    Path("positives.zarr", key).unlink()
    assert actcache.verify("positives.zarr")
    store = extract()
    assert (actcache.verify("positives.zarr"), actcache.info("positives.zarr")["format_version"]) == ([], 1)
    torch.testing.assert_close(store.frame("attn").deviation, ORIGINAL.frame("attn").deviation)
    assert_same_values(store)


def test_it_is_relabelled_with_spans_and_can_still_be_mended():
    user = {"role": "user", "content": " my né ZEBRA is here ", "spans": [{"start": 4, "end": 12}]}
    corrected = [ROWS[0] | {"messages": [user, ROWS[0]["messages"][1]]}, ROWS[1] | {"label": 0}]
    with writes() as keys:
        store = actcache.relabel("positives.zarr", corrected)
    assert not chunks_among(keys) and actcache.verify("positives.zarr") == []
    assert store.labels.tolist() == [1, 0, 1, 1, 1, 1, 1, 1]
    flagged = [token for token, label in zip(store[0].token_ids, store[0].token_labels(), strict=True) if label == 1]
    assert store.tokenizer.decode(flagged) == "né ZEBRA"
    assert torch.equal(tiny.values(store), tiny.values(ORIGINAL))
    assert store.activations_digest == ORIGINAL.activations_digest

    Path("positives.zarr/rows/0/start/c.0").unlink()
    assert extract().labels.tolist() == store.labels.tolist()
    assert actcache.verify("positives.zarr") == []


@pytest.mark.parametrize("content", [" my né HORSE is here ", " my né ZEBRA is", "né ZEBRA is here "])
def test_relabelling_notices_changed_text(content):
    row = ROWS[0] | {"messages": [{"role": "user", "content": content}, ROWS[0]["messages"][1]]}
    with pytest.raises(UserError, match="the text of"):
        actcache.relabel("positives.zarr", [row])


@pytest.mark.parametrize("out", ["positives.zarr", "unfinished.zarr"])
def test_extract_takes_changed_labels(out):
    store = extract([row | {"label": 0} for row in ROWS], out)
    assert store.labels.tolist() == [0] * 8
    assert_same_values(store)


def test_appending_keeps_its_frame_and_its_values():
    more = tiny.rows(3, seed=9)
    store = actcache.extract(more, None, "positives.zarr", append=True, workers=WORKERS)
    assert (len(store), store.frame_digest, actcache.verify("positives.zarr")) == (11, ORIGINAL.frame_digest, [])
    assert torch.equal(tiny.values(store.select(range(8))), tiny.values(ORIGINAL))
    assert_same_values(store.select(range(8, 11)), extract(more, "new.zarr"))


def test_a_rendering_that_would_differ_is_refused_by_name(monkeypatch):
    call = {"role": "assistant", "tool_calls": [{"name": "weather", "arguments": {"city": "Oslo"}}]}
    with pytest.raises(UserError, match=r"rendering \(was 1, now 3\)"):
        extract([{"messages": [{"role": "user", "content": "Rain?"}, call]}], append=True)
    render = Runner.render
    monkeypatch.setattr(Runner, "render", lambda *given: [each._replace(ids=each.ids + 1) for each in render(*given)])
    with writes() as keys, pytest.raises(UserError, match=r"rendering \(was 1, now 3\)"):
        extract(out="unfinished.zarr")
    assert keys == []


def test_upgrading_gives_what_a_new_extraction_gives_and_keeps_corrections():
    actcache.relabel("positives.zarr", [{"id": ROWS[1]["id"], "label": 0}])
    assert "actcache upgrade" in CliRunner().invoke(main, ["info", "negatives.zarr"]).stdout
    result = CliRunner().invoke(main, ["upgrade", "positives.zarr", "negatives.zarr", "--device", "cpu"])
    assert result.exit_code == 0, result.output

    store = actcache.open("positives.zarr")
    new = extract(out="new.zarr")
    assert not store.frame_depends_on_rows and actcache.verify("positives.zarr") == []
    assert store.frame_digest == new.frame_digest == actcache.open("negatives.zarr").frame_digest
    assert torch.equal(tiny.values(store), tiny.values(new))
    assert chunks_among(contents(Path("positives.zarr"))) == chunks_among(contents(Path("new.zarr")))
    assert store.labels.tolist() == [1, 0, 1, 1, 1, 1, 1, 1]
    with writes() as keys:
        actcache.upgrade("positives.zarr")
        extract()
    assert keys == []


@pytest.mark.parametrize("key", ["zarr.json", "parts/statistics.json", "parts/part-1.json"])
def test_an_interrupted_upgrade_resumes(key):
    def upgrade():
        return actcache.upgrade("positives.zarr", device="cpu", workers=WORKERS)

    interrupt(upgrade, at=key)
    if key == "zarr.json":
        assert torch.equal(tiny.values(actcache.open("positives.zarr")), tiny.values(ORIGINAL))
    else:
        with pytest.raises(UserError, match="actcache upgrade"):
            actcache.open("positives.zarr")
    assert torch.equal(tiny.values(upgrade()), tiny.values(extract(out="new.zarr")))


def test_an_upgrade_without_the_right_model_changes_nothing(tmp_path):
    Path("model").unlink()
    Path("model").mkdir()
    with writes() as keys:
        with pytest.raises(UserError, match="--model"):
            actcache.upgrade("positives.zarr")
        with pytest.raises(UserError, match="model revision"):
            actcache.upgrade("positives.zarr", model=tiny.save_model(tmp_path / "other", seed=1))
    assert keys == []


@pytest.mark.parametrize("name", ["hybrid.zarr", "relabelled.zarr"])
def test_one_that_the_second_release_upgraded_or_added_to_opens(name):
    expected = json.loads((FIXTURES / "format-1/changed.json").read_text())[name]
    store = actcache.open(FIXTURES / "format-1" / name)
    assert (store.digest, store.ids, store.labels.tolist()) == (expected["digest"], expected["ids"], expected["labels"])
    torch.testing.assert_close(
        store.features("attn", "last")[:, -1].tolist(), expected["last_token"], atol=1e-4, rtol=0
    )
