"""The rows of a study's datasets, each read once."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from actcache.data import Row, conversation_digest, read_rows
from actcache.support import digest
from pipeline.data.ciphers import CIPHERS, encipher
from pipeline.data.keywords import read_terms, stress_rows
from pipeline.data.policy import Policy
from pipeline.study.readings import Reading
from pipeline.study.study_file import Contrast, Study


class Datasets:
    """Contrast data is written into `folder`."""

    def __init__(self, study: Study, folder: Path) -> None:
        self._settings = study.datasets
        self._folder = folder
        self._rows: dict[str, list[Row]] = {}
        self._keys: dict[str, str] = {}

    def rows(self, name: str) -> list[Row]:
        if name not in self._rows:
            self._rows[name] = _sample(self._read(name), self._settings[name].sample)
        return self._rows[name]

    def rows_as_read(self, reading: Reading) -> list[Row]:
        rows = self.rows(reading.dataset)
        cipher = reading.condition.cipher
        return encipher(rows, CIPHERS[cipher]) if cipher else rows

    def conversations_key(self, name: str) -> str:
        """A digest of the ids and the conversations. Labels and columns do not change it."""
        if name not in self._keys:
            self._keys[name] = digest([[row.id, conversation_digest(row)] for row in self.rows(name)])
        return self._keys[name]

    def _read(self, name: str) -> list[Row]:
        settings = self._settings[name]
        if settings.keywords:
            return stress_rows(read_terms(settings.keywords))
        if settings.contrast:
            return read_rows(self.contrast_file(settings.contrast), settings.read)
        assert settings.data
        return read_rows(settings.data, settings.read)

    def are_written(self, names: Sequence[str]) -> bool:
        """False while any of them is contrast data that has still to be written."""
        contrasts = [self._settings[name].contrast for name in names]
        return all(self.contrast_file(contrast).exists() for contrast in contrasts if contrast)

    def contrast_file(self, settings: Contrast) -> Path:
        policy = Policy.read(settings.policy)
        key = digest(policy.model_dump(), settings.writer, settings.endpoint, settings.limit)
        return self._folder / f"contrast-{key}.jsonl"


def _sample(rows: list[Row], size: int | None) -> list[Row]:
    """The same rows in every run, in their own order."""
    drawn = np.random.default_rng(0).permutation(len(rows))[:size]
    return [rows[index] for index in sorted(drawn)]
