"""Stores of format 1, as the first release wrote them: they open, are read-only, and upgrade."""

import json
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch
import zarr
from click.testing import CliRunner

import actcache
from actcache import UserError
from actcache.cli import main
from actcache.storage import Folder
from tests import tiny
from tests.store_tools import FIXTURES, WORKERS, contents, interrupt, speed_up, writes

SETTINGS = {"sites": "attn", "layers": "0-1", "part_tokens": 96, "device": "cpu", "workers": WORKERS}
NAMES = ["positives.zarr", "negatives.zarr", "hybrid.zarr", "relabelled.zarr", "unfinished.zarr"]
ORIGINAL = actcache.open(FIXTURES / "format-1/positives.zarr")
ROWS = [json.loads(line) for line in (FIXTURES / "format-1/positives.jsonl").read_text().splitlines()]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A copy of the fixtures, as the working directory. They record their model as `model`."""
    speed_up(monkeypatch)
    for name in NAMES:
        shutil.copytree(FIXTURES / "format-1" / name, tmp_path / name)
    (tmp_path / "model").symlink_to(FIXTURES / "format-1/model")
    monkeypatch.chdir(tmp_path)


def extract(rows=ROWS, out="positives.zarr", **settings):
    return actcache.extract(rows, "model", out, **SETTINGS | settings)


def upgrade(name="positives.zarr"):
    return actcache.upgrade(name, device="cpu", workers=WORKERS)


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


@pytest.mark.parametrize(
    "change",
    [
        lambda: extract(out="unfinished.zarr"),
        lambda: extract([row | {"label": 0} for row in ROWS]),
        lambda: extract(tiny.rows(3, seed=9), append=True),
        lambda: (Path("positives.zarr/attn/codes/c.0.1.0").unlink(), extract()),
        lambda: actcache.relabel("positives.zarr", [{"id": ROWS[1]["id"], "label": 0}]),
        lambda: actcache.relabel("hybrid.zarr", [{"id": ROWS[1]["id"], "label": 0}]),
    ],
    ids=["resume", "new labels", "append", "mend", "relabel", "relabel a hybrid"],
)
def test_nothing_writes_to_it(change):
    with writes() as keys, pytest.raises(UserError, match=r"read-only\. Run actcache upgrade"):
        change()
    assert keys == []


@pytest.mark.parametrize("name", NAMES[:4])
def test_an_upgrade_keeps_every_row_and_gives_every_array_of_format_2(name):
    old = actcache.open(FIXTURES / "format-1" / name)
    assert "actcache upgrade" in CliRunner().invoke(main, ["info", name]).stdout
    store = upgrade(name)
    assert (actcache.info(name)["format_version"], actcache.verify(name), store.frame_depends_on_rows) == (2, [], False)
    assert [(row.annotation, row.token_ids, row.roles) for row in store] == [
        (row.annotation, row.token_ids, row.roles) for row in old
    ]
    assert_same_values(store, old)
    new = extract(out="new.zarr")
    assert store.frame_digest == new.frame_digest
    assert set(zarr.open_group(name, mode="r")["rows/0"]) == set(zarr.open_group("new.zarr", mode="r")["rows/0"])
    assert (store[0].conversation, store.manifest.sources[0].conversations) == (None, None)
    assert not store.array("own_reply").any()


@pytest.mark.parametrize("name", ["positives.zarr", "unfinished.zarr"])
def test_an_upgrade_gives_what_a_new_extraction_gives(name):
    Path(name, "attn/codes/c.0.1.0").unlink()
    Path(name, "notes.txt").write_text("mine")
    result = CliRunner().invoke(main, ["upgrade", name, "--device", "cpu"])
    assert result.exit_code == 0, result.output
    assert torch.equal(tiny.values(actcache.open(name)), tiny.values(extract(out="new.zarr")))
    assert contents(Path(name)).keys() == contents(Path("new.zarr")).keys() | {"notes.txt"}
    with writes() as keys:
        upgrade(name)
        extract(out=name)
    assert keys == []


def test_an_upgraded_one_is_relabelled_with_spans_and_mended():
    upgrade()
    user = {"role": "user", "content": " my né ZEBRA is here ", "spans": [{"start": 4, "end": 12}]}
    corrected = [ROWS[0] | {"messages": [user, ROWS[0]["messages"][1]]}, ROWS[1] | {"label": 0}]
    store = actcache.relabel("positives.zarr", corrected)
    assert store.labels.tolist() == [1, 0, 1, 1, 1, 1, 1, 1]
    flagged = [token for token, label in zip(store[0].token_ids, store[0].token_labels(), strict=True) if label == 1]
    assert store.tokenizer.decode(flagged) == "né ZEBRA"

    whole = contents(Path("positives.zarr"))
    Path("positives.zarr/attn/codes/c.0.0.0").unlink()
    extract()
    assert contents(Path("positives.zarr")) == whole
    Path("positives.zarr/rows/0/label/c.0").unlink()
    assert extract().ids == ORIGINAL.ids


@pytest.mark.parametrize("content", [" my né HORSE is here ", " my né ZEBRA is", "né ZEBRA is here "])
def test_relabelling_notices_changed_text(content):
    row = ROWS[0] | {"messages": [{"role": "user", "content": content}, ROWS[0]["messages"][1]]}
    upgrade()
    with pytest.raises(UserError, match="the text of"):
        actcache.relabel("positives.zarr", [row])


def test_an_upgraded_one_takes_the_new_rows_of_its_file_unless_their_rendering_would_differ():
    upgrade()
    more = tiny.rows(3, seed=9)
    store = extract(more + ROWS, append=True)
    assert store.ids == [row["id"] for row in ROWS + more]
    assert_same_values(store.select(range(8, 11)), extract(more, "new.zarr"))
    call = {"role": "assistant", "content": "Wait.", "tool_calls": [{"name": "weather", "arguments": {"city": "Oslo"}}]}
    with pytest.raises(UserError, match=r"rendering \(was 1, now \d\)"):
        extract([{"messages": [{"role": "user", "content": "Rain?"}, call]}], append=True)


@pytest.mark.parametrize("key", ["zarr.json", "parts/rows-0.json", "parts/part-1.json", "parts/labels-1.json"])
def test_the_old_store_stays_whole_while_the_model_runs(key):
    before = contents(Path("relabelled.zarr"))
    interrupt(lambda: upgrade("relabelled.zarr"), at=key)
    assert before.items() <= contents(Path("relabelled.zarr")).items()
    shutil.copytree(FIXTURES / "format-1/relabelled.zarr", "unbroken.zarr")
    upgrade("relabelled.zarr")
    upgrade("unbroken.zarr")
    assert contents(Path("relabelled.zarr")) == contents(Path("unbroken.zarr"))


@pytest.mark.parametrize("moved", [0, 20])
def test_an_upgrade_that_stops_while_it_moves_the_new_files_in_needs_no_model_to_finish(moved, monkeypatch):
    move = Folder.move
    numbers = count()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Folder, "move", lambda *given: move(*given) if next(numbers) < moved else 1 / 0)
        upgrade()
    for call in (lambda: actcache.open("positives.zarr"), extract):
        with pytest.raises(UserError, match="actcache upgrade"):
            call()
    expected = tiny.values(extract(out="new.zarr"))
    Path("model").unlink()
    assert torch.equal(tiny.values(upgrade()), expected) and actcache.verify("positives.zarr") == []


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
