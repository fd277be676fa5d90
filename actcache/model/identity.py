"""Finding a model's files and identifying them by content, without importing transformers."""

import hashlib
import os
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

from actcache.errors import UserError
from actcache.model.record import ModelIdentity
from actcache.settings import ModelSpec
from actcache.support.seals import digest, parse

TOKENIZER_FILES = (
    "tokenizer*",
    "chat_template*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
)
SMALL_FILES = ("*config.json", "*.py", *TOKENIZER_FILES)
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
SAMPLES, SAMPLE_BYTES = 2048, 1 << 15


def locate(name: str, revision: str | None, patterns: Iterable[str]) -> Path:
    """The folder that holds these files of a model, downloading them if it is on the hub."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder.resolve()
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"There is no folder {name}. Give a model's folder or its hub name.")
    try:
        with nullcontext() if sys.stderr.isatty() else disable_progress_bars():
            return Path(
                snapshot_download(name, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*")
            )
    except Exception as error:  # the hub client raises its own, its HTTP library's and the system's
        raise UserError(
            f"'{name}' is not a folder, and the hub did not give it ({str(error).strip().splitlines()[0]}). "
            "Check the name and revision, and run hf auth login for a gated model."
        ) from error


def file_digest(path: Path) -> str:
    """Of all of a file up to 64 MiB; of evenly spaced samples beyond, so that a 64 GB model takes a moment."""
    size, hasher = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        if size <= SAMPLES * SAMPLE_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
        for offset in np.linspace(0, size - SAMPLE_BYTES, SAMPLES, dtype=np.int64):
            file.seek(offset)
            hasher.update(file.read(SAMPLE_BYTES))
    return digest(size, hasher.hexdigest())


def _digest_files(folder: Path, patterns: Iterable[str]) -> str:
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
    return digest([file_digest(path) for path in paths])


def _require(folder: Path, pattern: str, name: str, remedy: str) -> None:
    if not any(folder.glob(pattern)):
        raise UserError(f"{name} has no {pattern}. {remedy}")


def config_folder(spec: ModelSpec) -> Path:
    folder = locate(spec.name, spec.revision, SMALL_FILES)
    _require(folder, "config.json", spec.name, "Give a transformers model; a PEFT adapter goes after --adapter.")
    if (folder / ADAPTER_FILES[0]).exists():  # transformers would apply it, and the store would not record that
        raise UserError(f"{spec.name} holds both a model and an adapter. Move the adapter out, and pass --adapter.")
    return folder


def weights_folder(spec: ModelSpec) -> Path:
    config_folder(spec)
    folder = locate(spec.name, spec.revision, (*SMALL_FILES, *WEIGHT_FILES))
    _require(folder, WEIGHT_FILES[0], spec.name, "Pickled weights are not read: save the model as safetensors.")
    return folder


def adapter_folder(name: str) -> Path:
    folder = locate(name, None, ADAPTER_FILES)
    for pattern in ADAPTER_FILES:
        _require(folder, pattern, name, "Give the folder that PEFT's save_pretrained wrote.")
    return folder


def _config(folder: Path) -> dict[str, Any]:
    config = parse((folder / "config.json").read_bytes())
    if not isinstance(config, dict):
        raise UserError(f"{folder / 'config.json'} is not valid JSON. Download or save the model again.")
    return {key: value for key, value in config.items() if key != "transformers_version"}


def layer_count(spec: ModelSpec) -> int | None:
    """Where the config says so in the usual words, which saves a finished store the import of transformers."""
    return _config(config_folder(spec)).get("num_hidden_layers")


def findable(name: str | os.PathLike) -> str:
    """A name that means the same in any working directory, a worker's too."""
    return str(path.resolve()) if (path := Path(name).expanduser()).is_dir() else os.fspath(name)


def identify(spec: ModelSpec) -> ModelIdentity:
    folder = weights_folder(spec)
    return ModelIdentity(
        name=findable(spec.name),
        revision=None if Path(spec.name).expanduser().is_dir() else folder.name,
        weights=digest(_config(folder), _digest_files(folder, WEIGHT_FILES[:1])),
        template=_digest_files(folder, TOKENIZER_FILES),
        adapter_name=spec.adapter and findable(spec.adapter),
        adapter=spec.adapter and _digest_files(adapter_folder(spec.adapter), ADAPTER_FILES),
    )
