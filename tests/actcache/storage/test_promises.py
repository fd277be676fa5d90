"""The numbered promises of docs/store.md."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
import zarr

import actcache
import probes
from actcache import DamagedStoreError, UserError
from actcache.extraction import recorder
from actcache.model import packing
from actcache.storage import inspection, manifest
from actcache.storage.files import Folder
from actcache.support.atomic import PARTIAL
from probes.bank.scoring import score_store
from tests import tiny
from tests.store_tools import FIXTURES, WORKERS, contents, interrupt, parts_among, restore, speed_up, writes

ROWS, MORE = tiny.rows(4, longest=4), tiny.rows(2, seed=1, longest=4)
SMALL = {"sites": "attn", "layers": "0-1", "part_tokens": 48, "device": "cpu"}


@pytest.fixture(scope="module")
def originals(model, tmp_path_factory):
    """Unbroken stores of ROWS, and of ROWS with MORE appended."""
    folder = tmp_path_factory.mktemp("originals")
    actcache.extract(ROWS, model, folder / "first", workers=WORKERS, **SMALL)
    actcache.extract(
        MORE, model, shutil.copytree(folder / "first", folder / "both"), append=True, workers=WORKERS, **SMALL
    )
    return folder / "first", folder / "both"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "store.zarr"


@pytest.fixture
def finished(originals, out):
    return shutil.copytree(originals[0], out)


@pytest.fixture
def extract(model, out):
    def extract(rows=ROWS, model=model, **options):
        return actcache.extract(rows, model, out, workers=WORKERS, **SMALL | options)

    return extract


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    speed_up(monkeypatch)


def fail_each_write(call, reset, out, expected):
    """A full disk fails every write from the Nth on. An I/O error and Ctrl-C strike once.

    Each marker and manifest meets all three; the other files meet them in turn.
    """
    reset()
    with writes() as unbroken:
        call()
    errors = [OSError(errno.ENOSPC, "full"), OSError(errno.EIO, "I/O"), KeyboardInterrupt()]
    for nth, key in enumerate(unbroken):
        for error in errors if key.startswith(("parts/", "zarr.json")) else [errors[nth % 3]]:
            reset()
            before, lasting = contents(out), error is errors[0]
            failing = range(nth, 10**6 if lasting else nth + 1)
            with writes(lambda number, _, failing=failing: number in failing, error), pytest.raises(type(error)):
                call()
            left = contents(out)
            if left.get("zarr.json", b"") != before.get("zarr.json"):
                with pytest.raises(UserError):
                    actcache.open(out)
            with writes() as resumed:
                call()
            assert not parts_among(left) & parts_among(resumed)
            assert contents(out) == expected


def test_1_resumes_after_any_write_fails(extract, out, originals):
    fail_each_write(extract, lambda: shutil.rmtree(out, ignore_errors=True), out, contents(originals[0]))


def test_1_an_append_resumes_after_any_write_fails(extract, finished, originals):
    first = contents(originals[0])
    append = partial(extract, MORE, append=True)
    fail_each_write(append, lambda: restore(finished, first), finished, contents(originals[1]))


@pytest.fixture(scope="module")
def stalled(model):
    """Runs an extraction in a process that stops just before it renames a given file, and is killed afterwards.

    One server forks them all, since imports are slow, and forking pytest with its threads is not safe.
    """
    script = """
import json, os, pathlib, sys, time
import actcache.extraction.extract, actcache.extraction.builder, zarr
import transformers.models.llama.modeling_llama
for line in sys.stdin:
    key, rows, model, out, options = json.loads(line)
    if not os.fork():
        def replace(partial, path):
            if path == pathlib.Path(out, key):
                print(os.getpid(), flush=True)
                time.sleep(600)
            os.replace(partial, path)
        pathlib.Path.replace = replace
        actcache.extract(rows, model, out, **options)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen([sys.executable, "-c", script], cwd=FIXTURES.parents[1], env=environment, **pipes) as server:

        @contextmanager
        def stalled(out, key):
            print(json.dumps([key, ROWS, str(model), str(out), SMALL]), file=server.stdin, flush=True)
            pid = int(server.stdout.readline())
            assert pid > 1, "the extraction ended, and this is its exit code"
            try:
                yield
            finally:
                os.kill(pid, signal.SIGKILL)
                assert int(server.stdout.readline()) == -signal.SIGKILL

        yield stalled


@pytest.mark.parametrize("key", ["parts/manifest.json", "zarr.json", "attn/codes/c.1.0.0", "parts/part-1.json"])
def test_1_resumes_after_sigkill(key, stalled, extract, out, originals):
    with stalled(out, key):
        assert any(out.rglob(f"*{PARTIAL}"))
    extract()
    assert contents(out) == contents(originals[0])


def test_1_data_is_synced_before_its_marker(extract, out, monkeypatch):
    events, replace = [], Path.replace

    def renaming(partial, path):
        assert ("sync", partial.stat().st_ino) in events
        replace(partial, path)
        events.append(("name", path.relative_to(out).as_posix()))

    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(("sync", os.fstat(descriptor).st_ino)))
    monkeypatch.setattr(Path, "replace", renaming)
    extract()
    named = {key: index for index, (kind, key) in enumerate(events) if kind == "name"}
    markers = [key for key in named if key.startswith("parts/") and b'"files"' in (out / key).read_bytes()]
    assert len(markers) == 4 + actcache.info(out)["parts"]
    needs = {marker: json.loads((out / marker).read_text())["files"] for marker in markers} | {"zarr.json": markers}
    for marker, keys in needs.items():
        for key in keys:
            folders = {("sync", (out / folder).stat().st_ino) for folder in Path(key).parents}
            assert folders <= set(events[named[key] : named[marker]])


def test_2_every_reader_refuses_an_unfinished_store(extract, out, run, tmp_path):
    interrupt(extract, at="parts/part-1.json")
    facts = actcache.info(out)
    assert not facts["finished"] and 0 < facts["parts_written"] < facts["parts"]
    for read in (
        actcache.open,
        actcache.verify,
        lambda store: probes.fit(store, tmp_path / "run"),
        lambda store: probes.evaluate(run, store, tmp_path / "report"),
    ):
        with pytest.raises(UserError, match="unfinished"):
            read(out)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flipped": lambda path, _: flip(path),
    "truncated": lambda path, _: path.write_bytes(path.read_bytes()[:-2]),
    "emptied": lambda path, _: path.write_bytes(b""),
    "missing": lambda path, _: path.unlink(),
    "swapped": lambda path, other: path.write_bytes(other.read_bytes()),
}
# Each kind of file: its unit, a like file to take its place, and the readers that need it.
VALUE_READERS = {"rows", "dask", "probe", "features"}
ALL_READERS = {*VALUE_READERS, "text", "reference"}
FILES = {
    "attn/codes/c.0.0.0": ("part-0", "attn/codes/c.1.0.0", VALUE_READERS),
    "attn/scales/c.0.0": ("part-0", "attn/scales/c.1.0", VALUE_READERS),
    "parts/part-1.json": ("part-1", "parts/part-0.json", VALUE_READERS),
    "attn/mean/c.0.0": ("statistics", "attn/deviation/c.0.0", VALUE_READERS),
    "tokenizer/c.0": ("statistics", "rows/0/records/c.0", {"text"}),
    "rows/0/start/c.0": ("rows-0", "rows/0/length/c.0", ALL_READERS),
    "rows/0/label/zarr.json": ("labels-0", "rows/0/start/zarr.json", ALL_READERS),
    "rows/0/records/c.0": ("labels-0", "tokenizer/c.0", ALL_READERS),
    "reference/attn/c.0.0.0": ("statistics", "attn/mean/c.0.0", {"reference"}),
    "rows/0/token_ids/c.0": ("rows-0", "rows/0/roles/c.0", {"text"}),
    "parts/rows-0.json": ("rows-0", "parts/layout.json", ALL_READERS),
    "attn/codes/zarr.json": ("layout", "attn/scales/zarr.json", set()),
    "zarr.json": ("zarr.json", "attn/zarr.json", ALL_READERS),
    "parts/manifest.json": ("parts/manifest.json", "parts/layout.json", set()),
}


@pytest.fixture(scope="module")
def readers(originals, tmp_path_factory):
    """Each way to read a store, and what it gives for an intact one."""
    first = originals[0]
    fitted = probes.fit(first, tmp_path_factory.mktemp("run"), val=first, aggregators="mean", epochs=1, device="cpu")
    readers = {
        "rows": lambda store: [row.activations("attn").tolist() for row in store],
        "dask": lambda store: store.to_dask("attn")[0].compute(scheduler="sync").tolist(),
        "probe": lambda store: score_store(fitted, store, "cpu").score.tolist(),
        "features": lambda store: store.features("attn").tolist(),
        "reference": lambda store: store.reference.activations["attn"].tolist(),
        "text": lambda store: [(row.id, row.label, row.text, row.roles) for row in store],
    }
    return {name: (read, read(actcache.open(first))) for name, read in readers.items()}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("key", FILES)
def test_3_damage_is_an_error_and_is_mended(key, damage, extract, finished, originals, readers):
    unit, other, needed_by = FILES[key]
    DAMAGE[damage](finished / key, finished / other)
    for name, (read, intact) in readers.items():
        try:
            assert read(actcache.open(finished)) == intact and name not in needed_by
        except DamagedStoreError as error:
            assert key in str(error)
    assert actcache.verify(finished) == [unit]
    with writes() as keys:
        extract()
    assert parts_among(keys) == parts_among([f"parts/{unit}.json"])
    assert contents(finished) == contents(originals[0])


def test_3_no_flipped_bit_in_the_manifest_passes(finished):
    intact, files = (finished / "zarr.json").read_bytes(), Folder(finished)
    for position in range(len(intact)):
        (finished / "zarr.json").write_bytes(intact[:position] + bytes([intact[position] ^ 1]) + intact[position + 1 :])
        assert manifest.Manifest.read(files) is None


def test_3_a_large_store_is_mended_without_reading_it_all(extract, finished, originals, monkeypatch):
    monkeypatch.setattr(inspection, "CHECK_ALL_BYTES", 0)
    chunk = finished / "attn/codes/c.0.0.0"
    for damage in DAMAGE.values():
        damage(chunk, finished / "attn/codes/c.1.0.0")
        if chunk.exists():
            os.utime(chunk, (2**32, 2**32))  # a coarse clock could give it the marker's time
        with writes() as keys:
            extract()
        assert parts_among(keys) == {"part-0"}
    flip(chunk)
    os.utime(chunk, (0, 0))  # as rot would leave it
    with writes() as keys:
        extract()
    assert (keys, actcache.verify(finished)) == ([], ["part-0"])
    extract()
    assert contents(finished) == contents(originals[0])
    flip(chunk)
    os.utime(chunk, (0, 0))
    extract(verify=True)
    assert contents(finished) == contents(originals[0])


def test_3_no_flipped_or_added_byte_in_a_shard_passes(finished):
    store = actcache.open(finished)
    shard = finished / "attn/codes/c.0.0.0"
    intact = shard.read_bytes()
    flipped = [intact[:place] + bytes([intact[place] ^ 1]) + intact[place + 1 :] for place in range(len(intact))]
    for data in (*flipped, intact + b"0"):
        shard.write_bytes(data)
        with pytest.raises(DamagedStoreError):
            store.fetch_chunk("attn", 0)


def test_3_lost_rows_of_two_files_are_mended_one_file_at_a_time(extract, out, originals):
    shutil.rmtree(shutil.copytree(originals[1], out) / "rows")
    with pytest.raises(UserError, match="lacks the rows"):
        extract(ROWS)
    extract(MORE)
    assert contents(out) == contents(originals[1])


def test_3_statistics_that_come_out_differently_are_never_mixed_with_old_codes(
    extract, finished, originals, monkeypatch
):
    before = tiny.values(actcache.open(finished))
    (finished / "attn/mean/c.0.0").unlink()
    monkeypatch.setattr("actcache.encodings.frame.PRIOR_TOKENS", 1000)
    WORKERS.release_model()
    torch.testing.assert_close(tiny.values(extract()), before, atol=0.05, rtol=0)
    assert actcache.verify(finished) == []
    assert actcache.open(finished).frame_digest != actcache.open(originals[0]).frame_digest
    WORKERS.release_model()


CHANGES = {
    "other data": lambda *_: {"rows": [*ROWS[:3], MORE[0]]},
    "model revision": lambda _, path: {"model": tiny.save_model(path, seed=1)},
    "template": lambda _, path: {"model": tiny.save_model(path, template=tiny.CHATML.replace("kind", "calm"))},
    "adapter": lambda model, path: {"adapter": tiny.save_adapter(path, model)},
    "sites": lambda *_: {"sites": "attn,mlp"},
    "layers": lambda *_: {"layers": "all"},
    "encoding": lambda *_: {"encoding": "int4"},
    "rank": lambda *_: {"rank": 4},
    "template-option": lambda *_: {"template_options": {"enable_thinking": False}},
    "reply": lambda *_: {"reply": 3},
    "dtype": lambda *_: {"dtype": "bfloat16"},
    "max-tokens": lambda *_: {"max_tokens": 5},
    "seed": lambda *_: {"seed": 1},
}


@pytest.mark.parametrize("name", CHANGES)
def test_4_a_change_is_refused_by_name(name, extract, model, out, tmp_path):
    change = CHANGES[name](model, tmp_path / "other")
    for advance in (lambda: interrupt(extract, at="parts/part-1.json"), extract):
        advance()
        with writes() as keys, pytest.raises(UserError, match=f"(settings:|from) {name}"):
            extract(**change)
        assert keys == []


def test_4_a_finished_store_is_left_alone(extract, model, finished, tmp_path, monkeypatch):
    monkeypatch.delattr("actcache.extraction.builder.Builder.runner")
    with writes() as keys:
        store = extract(model=shutil.copytree(model, tmp_path / "moved"), batch_tokens=7)
    assert (len(store), keys) == (4, [])


def test_4_append_extracts_only_the_new_rows(extract, model, finished, tmp_path, caplog):
    old, old_parts = tiny.values(actcache.open(finished)), parts_among(contents(finished))
    with writes() as keys:
        store = extract(MORE, append=True)
    assert parts_among(keys) == parts_among(contents(finished)) - old_parts
    assert store.ids == [row["id"] for row in ROWS + MORE] == extract(MORE, append=True).ids
    assert torch.equal(tiny.values(store.select(range(4))), old)
    together = actcache.extract(ROWS + MORE, model, tmp_path / "together", workers=WORKERS, **SMALL)
    torch.testing.assert_close(tiny.values(store), tiny.values(together), atol=0.05, rtol=0)
    extract([MORE[0] | {"id": "twin"}, *tiny.rows(1, seed=2)], append=True)
    assert "1 rows of rows are in the store under other ids" in caplog.text


@pytest.mark.parametrize("has_ids", [True, False])
def test_4_append_adds_only_the_new_rows_of_a_file_that_has_grown(extract, out, has_ids):
    rows = [row if has_ids else {"messages": row["messages"], "label": row["label"]} for row in tiny.rows(30, 0, 2)]
    first = extract(rows[10:], part_tokens=256)
    actcache.relabel(out, [{"id": first.ids[0], "label": 1}])
    rows[11] = rows[11] | {"label": 0}
    interrupt(lambda: extract(rows, append=True), at=f"parts/part-{actcache.info(out)['parts']}.json")
    store = extract(rows, append=True)
    given = actcache.read_rows(rows)
    assert store.ids == [row.id for row in given[10:] + given[:10]]
    assert store.labels.tolist() == [1, 0, *(row.label for row in given[12:] + given[:10])]
    assert torch.equal(tiny.values(store.select(range(20))), tiny.values(first))
    with writes() as keys:
        assert extract(rows[::-1] if has_ids else rows, append=True).digest == store.digest
    assert keys == []

    whole = contents(out)
    shutil.rmtree(out / "rows/1")
    extract(rows, append=True)
    assert contents(out) == whole


def test_4_an_unfinished_append_can_be_dropped(extract, finished, originals):
    interrupt(lambda: extract(MORE, append=True), at=f"parts/part-{actcache.info(finished)['parts']}.json")
    with pytest.raises(UserError, match="--drop-unfinished"):
        extract(tiny.rows(2, seed=2), append=True)
    extract(drop_unfinished=True)
    assert contents(finished) == contents(originals[0])
    extract(MORE, append=True)
    assert len(extract(drop_unfinished=True)) == 6


def test_5_a_second_writer_is_refused_and_a_dead_one_does_not_block(stalled, extract, out):
    with stalled(out, "parts/statistics.json"), writes() as keys, pytest.raises(UserError, match="Another process"):
        extract()
    assert (keys, len(extract())) == ([], 4)


def test_5_the_lock_is_released_before_its_folder_is_deleted(out, monkeypatch):
    """NFS keeps a file that is still open in its folder, which then cannot be deleted."""
    events = []
    release = filelock.FileLock.release
    rmdir = Path.rmdir
    monkeypatch.setattr(filelock.FileLock, "release", lambda *args, **kw: (release(*args, **kw), events.append("free")))
    monkeypatch.setattr(Path, "rmdir", lambda path: (rmdir(path), events.append("delete")))
    with Folder(out).lock():
        events.clear()
    assert events[:3] == ["free", "delete", "delete"] and not out.exists()


@pytest.mark.parametrize("make", [lambda path: (path / "notes.txt").write_text("mine"), zarr.create_group])
def test_5_foreign_files_are_untouched(make, extract, out):
    out.mkdir()
    make(out)
    before = contents(out), list(out.rglob("*"))
    with pytest.raises(UserError, match="not an actcache store"):
        extract()
    assert (contents(out), list(out.rglob("*"))) == before


def test_5_a_users_files_in_a_store_outlast_mending(extract, finished):
    notes = [finished / key for key in ("notes.txt", "attn/codes/c.9.0.0.bak", "rows/notes.txt")]
    for path in notes:
        path.write_text("mine")
    (finished / "parts/part-0.json").unlink()
    extract()
    assert [path.read_text() for path in notes] == ["mine"] * 3


def test_6_too_little_disk_is_reported_first(extract, out, monkeypatch):
    monkeypatch.setattr(Folder, "free_bytes", lambda _: 1000)
    monkeypatch.delattr(recorder.Recorder, "_load")
    with pytest.raises(UserError, match=r"needs about .* has 1\.00kB free"):
        extract()
    assert not out.exists()


def test_6_a_nearly_full_disk_needs_room_only_for_what_is_added(extract, finished, originals, monkeypatch):
    monkeypatch.setattr(Folder, "free_bytes", lambda _: 100)
    for path in finished.glob("attn/codes/c.*"):
        flip(path)
    extract()
    with pytest.raises(UserError, match="of disk"):
        extract(MORE, append=True)
    assert contents(finished) == contents(originals[0])
    shutil.rmtree(finished / "attn/codes")
    with pytest.raises(UserError, match="of disk"):
        extract()


def test_6_out_of_memory_retries_in_smaller_batches(extract, model, tmp_path, monkeypatch, caplog):
    rows, options = tiny.rows(12), {"part_tokens": 512, "encoding": "bf16"}
    expected = tiny.values(actcache.extract(rows, model, tmp_path / "roomy", workers=WORKERS, **SMALL | options))
    run_layers, room = packing.run_layers, 20

    def cramped(model, ids_RT, *rest, **inputs):
        if ids_RT.numel() > room:
            raise torch.OutOfMemoryError
        run_layers(model, ids_RT, *rest, **inputs)

    monkeypatch.setattr(packing, "run_layers", cramped)
    with pytest.raises(UserError, match="Out of GPU memory on a single exchange"):
        extract(rows, **options)
    room = 100
    torch.testing.assert_close(tiny.values(extract(rows, **options)), expected, rtol=2**-7, atol=1e-4)
    assert "going on with batches of" in caplog.text


@pytest.mark.filterwarnings("ignore:Object at")
def test_7_a_store_is_only_json_and_numbers(finished):
    found = [node for _, node in zarr.open_group(finished, mode="r").members(None) if isinstance(node, zarr.Array)]
    assert {array.dtype.kind for array in found} == {"i", "u", "f"}
    for key, data in contents(finished).items():
        assert Path(key).parent.as_posix() in {array.path for array in found} or isinstance(json.loads(data), dict)


def test_7_remote_code_runs_only_when_asked(extract, model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, sign = shutil.copytree(model, tmp_path / "own_model"), tmp_path / "ran"
    (folder / "own.py").write_text(f"""
import transformers
open({str(sign)!r}, "w").close()
class Config(transformers.LlamaConfig):
    model_type = "own"
class Model(transformers.LlamaForCausalLM):
    config_class = Config
""")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | own))
    for call in (lambda: extract(model=folder), lambda: actcache.plan(ROWS, folder)):
        with pytest.raises(UserError, match="--trust-remote-code"):
            call()
    assert not sign.exists()
    assert len(extract(model=folder, trust_remote_code=True)) == 4 and sign.exists()
    assert actcache.plan(ROWS, folder, trust_remote_code=True).rows == 4


def test_7_a_newer_format_is_refused(extract, finished, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FORMAT_VERSION", manifest.FORMAT_VERSION + 1)
        manifest.Manifest.require(Folder(finished)).write(Folder(finished))
    for call in (actcache.open, actcache.info, actcache.verify, lambda _: extract()):
        with pytest.raises(UserError, match="Upgrade actcache"):
            call(finished)


def test_7_format_1_stays_readable():
    folder = FIXTURES / "format-1"
    store, expected = actcache.open(folder / "store.zarr"), json.loads((folder / "expected.json").read_text())
    assert actcache.verify(folder / "store.zarr") == []
    assert [[row.id, row.label, row.text, row.roles[-1]] for row in store] == expected["rows"]
    np.testing.assert_allclose([row.activations("attn")[-1, 0] for row in store], expected["last_token"], atol=1e-5)
    scores = score_store(probes.load(folder / "probe.safetensors"), store, "cpu").score
    np.testing.assert_allclose(scores[0], expected["scores"], atol=0.01)
