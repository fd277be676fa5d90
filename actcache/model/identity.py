"""Identifying a model by the content of its files, without importing transformers.

A large file is read whole only once, and its digest is remembered in the user's cache.
"""

import hashlib
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from actcache.model import files
from actcache.model.record import ModelIdentity
from actcache.settings import ModelSpec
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


def identify(spec: ModelSpec) -> ModelIdentity:
    """The model's identity. For a hub model this downloads the weights."""
    folder = files.weights_folder(spec)
    config = files.read_json(folder / "config.json")
    config.pop("transformers_version", None)  # saving a model again does not change it

    shards = [folder / name for name in files.weight_names(folder)]
    usual_shards = files.matching(folder, [files.USUAL_WEIGHTS]) or shards
    code = _own_code(folder) + files.matching(folder, [files.NAMED_TEMPLATES])
    adapter = _adapter_files(spec.adapter)
    digests = _digests_by_path([*shards, *usual_shards, *code, *adapter])

    def sampled(paths: Sequence[Path]) -> str:
        return digest([digests[path].sampled for path in paths])

    def whole(paths: Sequence[Path]) -> str:
        return digest([digests[path].whole for path in paths])

    return ModelIdentity(
        name=files.findable(spec.name),
        revision=None if files.is_local(spec.name) else folder.name,
        weights=digest(config, sampled(usual_shards)),
        content=digest(config, whole(shards), whole(code), [path.name for path in code]),
        template=_tokenizer_digest(folder),
        adapter_name=files.findable(spec.adapter) if spec.adapter else None,
        adapter=sampled(adapter) if adapter else None,
        adapter_content=whole(adapter) if adapter else None,
        chat_template=files.chat_template_in(folder),
    )


def chat_template_of(identity: ModelIdentity) -> str | dict[str, str] | None:
    """The template that it records, or else that of its folder if that is unchanged. None if there is no telling."""
    if identity.chat_template is not None:
        return identity.chat_template
    folder = Path(identity.name)
    if folder.is_dir() and _tokenizer_digest(folder) == identity.template:
        return files.chat_template_in(folder)
    return None


def _tokenizer_digest(folder: Path) -> str:
    return digest([digests_of(path).sampled for path in files.matching(folder, files.TOKENIZER_FILES)])


def model_key(spec: ModelSpec) -> str:
    """A digest that changes with the model, its tokenizer or its adapter.

    A hub model is known by its commit, so this fetches no weights.
    """
    if files.is_local(spec.name):
        identity = identify(spec)
        return digest(identity.content, identity.template, identity.adapter_content)
    commit = files.config_folder(spec).name
    return digest(commit, [digests_of(path).whole for path in _adapter_files(spec.adapter)])


def is_adapter_of(identity: ModelIdentity, adapter: str) -> bool:
    """Whether this folder or hub name holds the adapter that the identity records."""
    digests = [digests_of(path) for path in _adapter_files(adapter)]
    if identity.adapter_content:
        return identity.adapter_content == digest([file.whole for file in digests])
    return identity.adapter == digest([file.sampled for file in digests])


def _adapter_files(adapter: str | None) -> list[Path]:
    if not adapter:
        return []
    return files.matching(files.adapter_folder(adapter), [files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS])


def _own_code(folder: Path) -> list[Path]:
    """The Python files of a model that brings its own classes. Beside any other model they are never run."""
    configs = files.matching(folder, ["config.json", "tokenizer_config.json"])
    if any("auto_map" in files.read_json(path) for path in configs):
        return files.matching(folder, ["*.py"])
    return []


def _digests_by_path(paths: Sequence[Path]) -> dict[Path, FileDigests]:
    distinct = list(set(paths))
    with ThreadPoolExecutor(max_workers=8) as threads:  # one thread hashes more slowly than a good disk reads
        return dict(zip(distinct, threads.map(digests_of, distinct), strict=True))
