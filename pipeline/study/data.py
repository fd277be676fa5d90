"""The rows of a study's datasets, and the forms in which a model reads them: plain, or in a cipher."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from actcache.data import Row, conversation_digest, read_rows
from actcache.support import digest
from pipeline.baselines.config import Ciphers
from pipeline.data.ciphers import CIPHERS, encipher
from pipeline.data.contrast import Policy
from pipeline.data.keywords import read_terms, stress_rows
from pipeline.study.config import Contrast, Experiment, Study


@dataclass(frozen=True)
class Condition:
    """Plain text, or a cipher that the model may have been taught."""

    cipher: str | None = None
    teaching: Ciphers | None = None

    def named(self, name: str) -> str:
        """The name of a dataset or an average under this condition, such as `test+swap+adapter`."""
        if self.cipher is None:
            return name
        return f"{name}+{self.cipher}+adapter" if self.teaching else f"{name}+{self.cipher}"


PLAIN = Condition()


@dataclass(frozen=True)
class Reading:
    model: str
    dataset: str
    condition: Condition = PLAIN

    @property
    def name(self) -> str:
        return self.condition.named(self.dataset)


def conditions_of(experiment: Experiment) -> list[Condition]:
    """Plain text, then each cipher without and with its adapter."""
    conditions = [PLAIN]
    if experiment.ciphers:
        for cipher in dict.fromkeys(experiment.ciphers.names):
            conditions.append(Condition(cipher=cipher))
            conditions.append(Condition(cipher=cipher, teaching=experiment.ciphers))
    return conditions


def readings_of(experiment: Experiment, model: str) -> list[Reading]:
    """All that the experiment needs stores of. Probes learn from plain text only."""
    readings = [Reading(model, dataset) for dataset in (*experiment.train, *experiment.val, *experiment.calibrate)]
    for condition in conditions_of(experiment):
        readings += [Reading(model, dataset, condition) for dataset in experiment.scored]
    return list(dict.fromkeys(readings))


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
