"""Watching and breaking the writes to a store."""

import gc
import os
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path

import pytest

import actcache
from actcache.extraction import runner
from actcache.model import checkpoint
from actcache.storage import arrays, chunks
from actcache.storage.files import LOCK, Folder

FIXTURES = Path(__file__).parent / "fixtures"
WORKERS = actcache.Workers()  # left open, so that the model loads once
_METADATA = cache(arrays.metadata)


def speed_up(monkeypatch):
    """For tests that extract many times."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(checkpoint, "load_tokenizer", cache(checkpoint.load_tokenizer))
    monkeypatch.setattr(checkpoint, "load_config", cache(checkpoint.load_config))
    monkeypatch.setattr(runner, "check_config", cache(runner.check_config))
    monkeypatch.setattr(arrays, "metadata", _METADATA)
    monkeypatch.setattr(chunks, "metadata", _METADATA)
    gc.freeze()  # each change of model collects garbage


def contents(folder):
    files = Folder(folder)
    return {key: files.read(key) for key, _ in files.entries() if key != LOCK}


def restore(folder, wanted):
    """Give the folder these contents again, which is quicker than copying it afresh."""
    present = contents(folder)
    for key in present.keys() - wanted.keys():
        Folder(folder).delete(key)
    for key, data in wanted.items():
        if present.get(key) != data:
            (folder / key).write_bytes(data)


def chunks_among(keys):
    return {key for key in keys if "/codes/c." in key or "/scales/c." in key}


def parts_among(keys):
    return {Path(key).stem for key in keys if key.startswith("parts/part-")}


@contextmanager
def writes(fail=lambda number, key: False, error=OSError):
    """Collects the keys that are written, and makes the chosen writes raise."""
    write = Folder.write
    keys = []
    numbers = count()

    def watched(files, key, data):
        if fail(next(numbers), key):
            raise error
        write(files, key, data)
        keys.append(key)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Folder, "write", watched)
        yield keys


def interrupt(call, at):
    """Make the call fail when it writes that key."""
    with writes(lambda _, key: key == at), pytest.raises(OSError):
        call()
