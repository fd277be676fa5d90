"""Any change to a model's files changes its identity, and a large file is read whole only once."""

import hashlib
import json
import os
import shutil
from dataclasses import replace
from fnmatch import fnmatch

import pytest
import transformers

import actcache
from actcache import UserError
from actcache.model import LanguageModel, files, identify, identity, is_adapter_of, model_key, same_adapter, same_model
from actcache.settings import ModelSpec
from tests import tiny


@pytest.fixture(autouse=True)
def whole_reads(monkeypatch, tmp_path):
    """Makes a tiny model's weights count as large and settled. Gives the names of the files that are read whole."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(identity, "SAMPLES", 3)
    monkeypatch.setattr(identity, "SAMPLE_BYTES", 2000)
    monkeypatch.setattr(identity, "SETTLING_SECONDS", 0)
    names, read = [], identity._read_whole
    monkeypatch.setattr(identity, "_read_whole", lambda path: (names.append(path.name), read(path))[1])
    return names


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model, tmp_path / "copy")


def identity_of(folder, adapter=None):
    return identify(ModelSpec(str(folder), adapter=adapter and str(adapter)))


def flip_one_byte(path):
    """Between the samples, in place, and with the modification time put back."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size * 3 // 4)
        byte = file.read(1)
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte[0] ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # what SETTLING_SECONDS waits for
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_an_edit_between_the_samples_is_seen(model, folder):
    before = identity_of(folder)
    assert same_model(before, identity_of(model))
    flip_one_byte(folder / "model.safetensors")
    after = identity_of(folder)
    assert after.weights == before.weights
    assert not same_model(before, after)
    assert model_key(ModelSpec(str(folder))) != model_key(ModelSpec(str(model)))
    assert same_model(replace(before, content=None), after)  # format 1 knows only the samples


def test_a_large_file_is_read_whole_once(folder, whole_reads):
    assert identity_of(folder) == identity_of(folder)
    assert whole_reads.count("model.safetensors") == 1


def test_a_file_that_has_only_just_changed_is_not_remembered(folder, monkeypatch, tmp_path):
    monkeypatch.setattr(identity, "SETTLING_SECONDS", 1000)
    identity_of(folder)
    assert not (tmp_path / "cache").exists()


def test_a_damaged_or_unwritable_cache_changes_nothing(folder, tmp_path, monkeypatch):
    expected = identity_of(folder)
    for note in (tmp_path / "cache/actcache/digests").iterdir():
        note.write_bytes(b"\xff" * 64)
    assert identity_of(folder) == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "config.json"))
    assert identity_of(folder) == expected


def test_the_sampled_digest_is_format_1s(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "SAMPLE_BYTES", 2)
    (tmp_path / "weights").write_bytes(b"0123456789")
    described = json.dumps([10, hashlib.sha256(b"014589").hexdigest()])
    found = identity.digests_of(tmp_path / "weights")
    assert found.sampled == hashlib.blake2b(described.encode(), digest_size=12).hexdigest()
    assert found.whole == hashlib.sha256(b"0123456789").hexdigest()


@pytest.fixture
def sharded(folder):
    """With shards whose names do not begin with `model`."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    loaded.save_pretrained(folder, max_shard_size="30KB")
    (folder / "model.safetensors").unlink(missing_ok=True)
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-0", "piece-0"))
    for shard in list(folder.glob("model-0*")):
        shard.rename(shard.with_name(shard.name.replace("model-", "piece-")))
    return folder


def test_shards_are_found_by_their_index(sharded):
    assert len(LanguageModel(ModelSpec(str(sharded), device="cpu")).model.model.layers) == 3
    before = identity_of(sharded)
    last = max(sharded.glob("piece-*"))
    flip_one_byte(last)
    assert not same_model(before, identity_of(sharded))
    last.unlink()
    with pytest.raises(UserError, match=f"lacks its weights file {last.name}"):
        identity_of(sharded)


def test_code_counts_only_for_a_model_that_runs_its_own(folder):
    before = identity_of(folder)
    (folder / "modelling.py").write_text("scale = 1")
    assert same_model(before, identity_of(folder))
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModel": "modelling.Model"}}
    (folder / "config.json").write_text(json.dumps(config))
    before = identity_of(folder)
    (folder / "modelling.py").write_text("scale = 2")
    assert not same_model(before, identity_of(folder))


def test_an_adapter_is_known_by_every_byte(model, tmp_path):
    adapter = tiny.save_adapter(tmp_path / "adapter", model)
    before = identity_of(model, adapter)
    assert is_adapter_of(before, str(adapter))
    assert not same_adapter(before, identity_of(model))
    flip_one_byte(adapter / "adapter_model.safetensors")
    assert not is_adapter_of(before, str(adapter))
    assert not same_adapter(before, identity_of(model, adapter))
    assert is_adapter_of(replace(before, adapter_content=None), str(adapter))


def test_a_store_goes_on_with_a_copy_of_its_model_that_has_other_commits(model, tmp_path, monkeypatch):
    commits = {"someone/model": "0123abcd", "another/copy": "4567cdef"}
    for commit in commits.values():
        shutil.copytree(model, tmp_path / commit)

    def download(name, revision, **_):
        if revision not in (None, commits[name]):
            raise FileNotFoundError(revision)
        return tmp_path / commits[name]

    monkeypatch.setattr(files, "snapshot_download", download)
    actcache.extract([{"text": "a"}], "someone/model", tmp_path / "store", sites="attn", layers="0", device="cpu")
    assert len(actcache.extract([{"text": "b"}], "another/copy", tmp_path / "store", append=True, device="cpu")) == 2


def test_a_hub_model_has_its_copys_identity_and_a_key_that_needs_no_weights(sharded, tmp_path, monkeypatch):
    snapshot = tmp_path / "0123abcd"
    snapshot.mkdir()

    def download(name, revision, allow_patterns, ignore_patterns):
        for path in sharded.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr(files, "snapshot_download", download)
    model_key(ModelSpec("someone/model"))
    assert not list(snapshot.glob("*.safetensors"))
    on_hub = identify(ModelSpec("someone/model"))
    assert on_hub == replace(identity_of(sharded), name="someone/model", revision="0123abcd")
