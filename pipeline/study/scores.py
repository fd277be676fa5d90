"""Scores that a study keeps, so that a change elsewhere does not read the stores again."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from actcache import Store
from actcache.support import digest, library_versions, replace_file
from pipeline.study.workspace import Workspace
from probes.bank import Scores, score_store
from probes.core import Probe

Arrays = dict[str, np.ndarray]


class ScoreCache:
    """Named arrays under a key. A file that is damaged, or was written for another key, counts as missing."""

    def __init__(self, space: Workspace) -> None:
        self._space = space
        self._versions = library_versions()
        self.versions_used: list[dict[str, str]] = []  # those that made the scores which were read or written

    def read(self, key: str) -> Arrays | None:
        try:
            with safetensors.safe_open(self._path(key), framework="numpy") as file:
                metadata = file.metadata() or {}
                arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
        except (FileNotFoundError, safetensors.SafetensorError):
            return None
        if metadata.get("checksum") != _checksum(key, arrays, metadata.get("versions")):
            return None
        self._note(json.loads(metadata["versions"]))
        return arrays

    def write(self, key: str, arrays: Arrays) -> None:
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        versions = json.dumps(self._versions)
        metadata = {"versions": versions, "checksum": _checksum(key, arrays, versions)}
        replace_file(self._path(key), safetensors.numpy.save(arrays, metadata))
        self._note(self._versions)

    def score(self, probes: Sequence[Probe], store: Store, prompts_only: bool = False) -> Scores:
        """What `score_store` gives, with one pass over the store for all the probes whose scores are not kept."""
        basis = [store.activations_digest, self._versions["actcache"]]
        keys = [digest(probe.digest, probe.threshold, prompts_only or probe.prompts_only, basis) for probe in probes]
        kept = [self.read(key) for key in keys]
        found = {key: arrays for key, arrays in zip(keys, kept, strict=True) if arrays is not None}
        missing = {key: probe for key, probe in zip(keys, probes, strict=True) if key not in found}
        if missing:
            space = self._space
            scores = score_store(
                list(missing.values()), store, space.resources.device, space.workers, prompts_only=prompts_only
            )
            for number, key in enumerate(missing):
                found[key] = {measure: values[number] for measure, values in scores._asdict().items()}
                self.write(key, found[key])
        return Scores(**{measure: np.stack([found[key][measure] for key in keys]) for measure in Scores._fields})

    def _path(self, key: str) -> Path:
        return self._space.path / "scores" / f"{key}.safetensors"

    def _note(self, versions: dict[str, str]) -> None:
        if versions not in self.versions_used:
            self.versions_used.append(versions)


def _checksum(key: str, arrays: Arrays, versions: str | None) -> str:
    contents = {name: [array.dtype.str, hashlib.sha256(array.tobytes()).hexdigest()] for name, array in arrays.items()}
    return digest(key, contents, versions)
