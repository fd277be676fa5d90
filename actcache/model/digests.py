"""Digests of files. A large file is read whole only once, and its digest is remembered in the user's cache."""

import hashlib
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from actcache.support.atomic import replace_file
from actcache.support.seals import digest
from actcache.support.terminal import log, size_text

SAMPLES = 2048
SAMPLE_BYTES = 1 << 15
# File times move in steps of up to 2 seconds, so a file this fresh could change again and keep its times.
SETTLING_SECONDS = 3


@dataclass(frozen=True)
class FileDigests:
    whole: str  # SHA-256 of every byte
    sampled: str  # the same up to 64 MiB, and of evenly spaced samples beyond: all that format 1 records


def digests_of(path: Path) -> FileDigests:
    status = path.stat()
    if status.st_size <= SAMPLES * SAMPLE_BYTES:
        whole = _read_whole(path)
        return FileDigests(whole=whole, sampled=whole)
    sampled = _read_samples(path, status.st_size)
    return FileDigests(whole=_recall_or_read(path, sampled), sampled=sampled)


def _read_whole(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_samples(path: Path, size: int) -> str:
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        for offset in np.linspace(0, size - SAMPLE_BYTES, SAMPLES, dtype=np.int64):
            file.seek(offset)
            hasher.update(file.read(SAMPLE_BYTES))
    return digest(size, hasher.hexdigest())


def _note_for(path: Path, sampled: str) -> Path:
    """Where the digest of the file as it is now is kept.

    Any write moves the file's change time (ctime), which a program cannot set back as it can the modification time.
    """
    status = path.stat()
    key = digest(str(path.resolve()), status.st_ino, status.st_mtime_ns, status.st_ctime_ns, sampled)
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(cache).expanduser() / "actcache" / "digests" / key


def _recall_or_read(path: Path, sampled: str) -> str:
    note = _note_for(path, sampled)
    with suppress(OSError):
        remembered = note.read_text(errors="replace")
        if re.fullmatch("[0-9a-f]{64}", remembered):
            return remembered
    status = path.stat()
    settled = time.time() - status.st_ctime >= SETTLING_SECONDS
    if status.st_size > 1e9:
        log.info(f"Reading {path.name} ({size_text(status.st_size)}) once, to identify the model.")
    whole = _read_whole(path)
    if settled and _note_for(path, sampled) == note:
        with suppress(OSError):  # a home that cannot be written only costs time
            replace_file(note, whole.encode())
    return whole


def file_digest(path: Path, sampled: bool = False) -> str:
    """Of every byte, or with `sampled` as format 1 has it."""
    digests = digests_of(path)
    return digests.sampled if sampled else digests.whole
