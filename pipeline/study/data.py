"""The rows of a study's datasets, and the forms in which a model reads them: in a cipher, and in contexts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import compress
from pathlib import Path
from typing import Literal

import numpy as np

import probes.labels
from actcache import UserError
from actcache.data import (
    AFTER_TURNS,
    ALONE,
    PLACEMENTS,
    ROWS_PER_CALIBRATION_CONTEXT,
    ROWS_PER_TEST_CONTEXT,
    Contexts,
    Row,
    Ruler,
    contexts_for,
    place,
    read_rows,
)
from actcache.support import digest
from pipeline.baselines.config import Ciphers
from pipeline.data.ciphers import CIPHERS, encipher
from pipeline.data.contrast import Policy
from pipeline.data.keywords import read_terms, stress_rows
from pipeline.study.config import Contrast, Experiment, Study

Use = Literal["train", "val", "calibrate", "test"]

CONTEXT_SHARES = {"train": 4, "test": 2, "calibrate": 2, "val": 1}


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
    """A dataset as one model reads it."""

    model: str
    dataset: str
    condition: Condition = PLAIN
    placed_for: Use | None = None  # each use has its own contexts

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


class Datasets:
    """Reads each dataset once. Contrast data is written into `folder`, and `ruler_of` measures text for a model."""

    def __init__(self, study: Study, folder: Path, ruler_of: Callable[[str], Ruler]) -> None:
        self._study = study
        self._folder = folder
        self._ruler_of = ruler_of
        self.rows = cache(self._rows)
        self.rows_as_read = cache(self._rows_as_read)

    def are_written(self, names: Sequence[str]) -> bool:
        """False while any of them is contrast data that has still to be written."""
        contrasts = [self._study.datasets[name].contrast for name in names]
        return all(self.contrast_file(contrast).exists() for contrast in contrasts if contrast)

    def can_read(self, reading: Reading) -> bool:
        """The contexts of a dataset of their own depend on all the others."""
        return self.are_written(self._study.used_datasets if self._study.context_datasets else [reading.dataset])

    def contrast_file(self, settings: Contrast) -> Path:
        policy = Policy.read(settings.policy)
        key = digest(policy.model_dump(), settings.writer, settings.endpoint, settings.limit)
        return self._folder / f"contrast-{key}.jsonl"

    def _rows(self, name: str) -> list[Row]:
        settings = self._study.datasets[name]
        if settings.keywords:
            rows = stress_rows(read_terms(settings.keywords))
        else:
            source = self.contrast_file(settings.contrast) if settings.contrast else settings.data
            assert source
            rows = read_rows(source, settings.read)
        drawn = np.random.default_rng(0).permutation(len(rows))[: settings.sample]
        return [rows[index] for index in sorted(drawn)]

    def _rows_as_read(self, reading: Reading) -> list[Row]:
        rows = self.rows(reading.dataset)
        if reading.condition.cipher:
            rows = encipher(rows, CIPHERS[reading.condition.cipher])
        return self._placed(rows, reading) if reading.placed_for else rows

    def _placed(self, rows: list[Row], reading: Reading) -> list[Row]:
        assert self._study.contexts
        benign = self._benign_for(reading)
        ruler = self._ruler_of(reading.model)
        tokens = self._study.contexts.tokens
        seed = self._study.extract.seed
        if reading.placed_for == "calibrate":
            count = contexts_for(len(rows), ROWS_PER_CALIBRATION_CONTEXT)
            return Contexts(benign, ruler, count, tokens, seed).place(rows, [ALONE, AFTER_TURNS], lead_in=0)
        if reading.placed_for == "test":
            count = contexts_for(len(rows), ROWS_PER_TEST_CONTEXT)
            return Contexts(benign, ruler, count, tokens, seed).place(rows, PLACEMENTS)
        return place(rows, benign, ruler, tokens, seed)

    def _benign_for(self, reading: Reading) -> list[Row]:
        """The conversations that the reading's contexts are made of."""
        if self._study.context_datasets:
            return self._contexts_by_use[str(reading.placed_for)]
        benign = [row for row in self.rows(reading.dataset) if row.label == 0]
        if not benign:
            raise UserError(
                f"The dataset {reading.dataset} has no row labelled 0 to make its contexts of. "
                "Name a dataset of benign conversations under [contexts]."
            )
        return benign

    @cached_property
    def _contexts_by_use(self) -> dict[str, list[Row]]:
        """A conversation that is related to an experiment's row would carry that row into the other uses."""
        [name] = self._study.context_datasets
        benign = [row for row in self.rows(name) if row.label != 1]
        taken = probes.labels.Seen.of([row for other in self._study.experiment_datasets for row in self.rows(other)])
        unrelated = list(compress(benign, ~taken.among(benign)))
        by_use = probes.labels.split_rows(unrelated, CONTEXT_SHARES, self._study.extract.seed) if unrelated else {}
        if not all(by_use.get(use) for use in CONTEXT_SHARES):
            raise UserError(
                f"The dataset {name} has {len(unrelated)} benign conversations that no experiment uses. That is too "
                "few for training, validation, calibration and test to have their own contexts. Add more."
            )
        return by_use
