"""A study file: models, datasets and experiments. docs/studies.md explains each key.

Reading one imports neither torch nor transformers. The checks that need them, or the data, are in checks.py.
"""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field

from actcache import UserError
from actcache.data import CONTEXT_TOKENS, DataOptions
from actcache.extraction import ExtractSettings
from actcache.settings import SITES, ModelSpec, Names, check_choice, check_positive
from pipeline.baselines.config import Ciphers, Classifier
from pipeline.schema import PathOrHubName, TomlTable, as_tuple, check_name, field_names, read_toml, table_for
from probes.calibration import CalibrateSettings
from probes.training import FitSettings

# An experiment has the settings of `probes fit` and `probes calibrate` among its own keys.
FIT_KEYS = field_names(FitSettings)
SET_BY_THE_STUDY = ("cache", "seed", "model", "trust_remote_code", "device")
CALIBRATION_KEYS = [key for key in field_names(CalibrateSettings) if key not in [*FIT_KEYS, *SET_BY_THE_STUDY]]
# The settings of `actcache extract` that come from a model, an experiment or the run, and so not from [extract].
SET_ELSEWHERE = ("revision", "adapter", "trust_remote_code", "sites", "device", "append", "drop_unfinished", "verify")

TestSets = Annotated[tuple[str, ...], BeforeValidator(as_tuple)]


class Subset(TomlTable):
    """Some of the training rows."""

    where: dict[str, Any] = Field(default_factory=dict)
    size: int | str | None = None  # a number of rows, or the name of the subset to match

    def check(self) -> None:
        if isinstance(self.size, int):
            check_positive(size=self.size)


class Experiment(TomlTable):
    train: tuple[str, ...]
    test: tuple[str, ...]
    val: tuple[str, ...] = ()
    positives: str | None = None
    calibrate: tuple[str, ...] = ()
    models: tuple[str, ...] = ()  # all if not given
    subsets: dict[str, Subset] = Field(default_factory=dict)
    by: tuple[str, ...] = ()
    domains: dict[str, TestSets] = Field(default_factory=dict)  # to average
    classifier: Classifier | None = None
    ciphers: Ciphers | None = None
    fit: Annotated[FitSettings, table_for(FitSettings)]
    calibration: Annotated[CalibrateSettings, table_for(CalibrateSettings)]

    @classmethod
    def keys(cls) -> list[str]:
        own = [name for name in cls.model_fields if name not in ("fit", "calibration")]
        return [*own, *FIT_KEYS, *CALIBRATION_KEYS]

    @classmethod
    def arranged(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        table: dict[str, Any] = {"fit": {}, "calibration": {}}
        for key, value in given.items():
            check_choice("key", key, cls.keys())
            if key in FIT_KEYS:
                table["fit"][key] = value
            elif key in CALIBRATION_KEYS:
                table["calibration"][key] = value
            else:
                table[key] = value
        return table

    def check(self) -> None:
        if not (self.train and self.test):
            raise UserError("train and test must each name at least one dataset.")
        for key in ("train", "val", "test", "calibrate"):
            names = getattr(self, key)
            if len(set(names)) < len(names):
                raise UserError(f"{key} names {max(names, key=names.count)} twice. Name it once.")
        for members in self.domains.values():
            for name in members:
                check_choice("test set", name, self.test)
        self._check_subsets()
        if self.classifier and self.classifier.cascade and not self.val:
            raise UserError("A cascade chooses its band on validation data. Give val.")
        if self.classifier and self.classifier.cascade and self.fit.categories:
            raise UserError("The classifier answers one question, so its cascade cannot go with categories.")

    def _check_subsets(self) -> None:
        matchable = [name for name, subset in self.subsets.items() if not isinstance(subset.size, str)]
        for name, subset in self.subsets.items():
            check_name("subset", name)
            if isinstance(subset.size, str):
                check_choice("subset to match", subset.size, matchable)

    @property
    def sites(self) -> Names:
        return self.fit.sites or SITES

    @property
    def scored(self) -> list[str]:
        """The test sets, and the lender of positives."""
        if self.positives is None or self.positives in self.test:
            return list(self.test)
        return [*self.test, self.positives]

    @property
    def datasets(self) -> list[str]:
        """Every dataset that the experiment names."""
        teaching = [self.ciphers.teach] if self.ciphers else []
        return list(dict.fromkeys([*self.train, *self.val, *self.calibrate, *self.scored, *teaching]))

    @property
    def flags_own_label(self) -> bool:
        return not (self.fit.label_column or self.fit.positive)

    @property
    def judges_prompts_only(self) -> bool:
        """`prompts_only` belongs to a threshold, so it holds only where one is set."""
        return bool(self.calibrate) and self.calibration.prompts_only

    @property
    def calibration_settings(self) -> dict[str, Any]:
        return {key: getattr(self.calibration, key) for key in CALIBRATION_KEYS}

    def described(self) -> dict[str, Any]:
        """Every setting, under its key in the file."""
        return self.model_dump(exclude={"fit", "calibration"}) | asdict(self.fit) | self.calibration_settings


class Model(TomlTable):
    name: PathOrHubName
    revision: str | None = None
    adapter: PathOrHubName | None = None
    trust_remote_code: bool = False

    @classmethod
    def arranged(cls, given: Any) -> Any:
        return super().arranged({"name": given} if isinstance(given, str) else given)


class Contrast(TomlTable):
    policy: PathOrHubName  # a TOML file of rules, personas and situations
    writer: PathOrHubName  # a transformers model, or a model's name at the endpoint
    endpoint: str | None = None
    api_key_env: str | None = None
    limit: int | None = None

    def check(self) -> None:
        check_positive(limit=self.limit)


class Dataset(TomlTable):
    """One of `data`, `keywords` and `contrast`."""

    data: PathOrHubName | None = None  # a file or a Hugging Face dataset
    read: Annotated[DataOptions, table_for(DataOptions)] = DataOptions()
    keywords: PathOrHubName | None = None  # a file of terms for the keyword stress set
    contrast: Contrast | None = None
    sample: int | None = None  # keep only this many rows, drawn at random

    @classmethod
    def arranged(cls, given: Any) -> Any:
        return super().arranged({"data": given} if isinstance(given, str) else given)

    def check(self) -> None:
        origins = [origin for origin in (self.data, self.keywords, self.contrast) if origin]
        if len(origins) != 1:
            raise UserError("Give exactly one of data, keywords and contrast.")
        check_positive(sample=self.sample)

    def described(self) -> dict[str, Any]:
        return self.model_dump(exclude={"read"}) | {"read": asdict(self.read)}


class Placing(TomlTable):
    """The `[contexts]` table, which has every row placed in benign conversations too."""

    dataset: str | None = None  # if not given, each dataset's own benign rows
    tokens: int = CONTEXT_TOKENS

    def check(self) -> None:
        check_positive(tokens=self.tokens)


class Study(TomlTable):
    models: dict[str, Model]
    datasets: dict[str, Dataset]
    extract: Annotated[ExtractSettings, table_for(ExtractSettings, without=SET_ELSEWHERE)] = ExtractSettings()
    contexts: Placing | None = None
    defaults: dict[str, Any] = Field(default_factory=dict)  # keys that every experiment starts from
    experiments: dict[str, Experiment]

    @classmethod
    def read(cls, path: str | os.PathLike) -> Self:
        """Relative paths in the file start from its own folder."""
        table = read_toml(Path(path))
        return cls.from_toml(_with_defaults(table), Path(path))

    def check(self) -> None:
        names_by_kind = {"model": [*self.models], "dataset": [*self.datasets], "experiment": [*self.experiments]}
        for what, names in names_by_kind.items():
            if not names:
                raise UserError(f"There is no {what}. Add one under [{what}s].")
            for name in names:
                check_name(what, name)
        for name, experiment in self.experiments.items():
            for model in experiment.models:
                check_choice(f"model in experiments.{name}:", model, self.models)
            for dataset in experiment.datasets:
                check_choice(f"dataset in experiments.{name}:", dataset, self.datasets)
        for dataset in self.context_datasets:
            check_choice("dataset in contexts:", dataset, self.datasets)

    @property
    def experiment_datasets(self) -> list[str]:
        return [name for name in self.datasets if any(name in each.datasets for each in self.experiments.values())]

    @property
    def context_datasets(self) -> list[str]:
        return [self.contexts.dataset] if self.contexts and self.contexts.dataset else []

    @property
    def used_datasets(self) -> list[str]:
        return list(dict.fromkeys([*self.experiment_datasets, *self.context_datasets]))

    def spec(self, model: str, device: str = "auto") -> ModelSpec:
        return ModelSpec(**self.models[model].model_dump(), device=device, dtype=self.extract.dtype)

    def experiments_of(self, model: str) -> dict[str, Experiment]:
        return {name: each for name, each in self.experiments.items() if model in self.models_of(each)}

    def models_of(self, experiment: Experiment) -> list[str]:
        return [model for model in self.models if model in experiment.models or not experiment.models]


def _with_defaults(table: dict[str, Any]) -> dict[str, Any]:
    """The file with `[defaults]` filled into each experiment. Anything of the wrong type is left for pydantic."""
    defaults = table.get("defaults", {})
    experiments = table.get("experiments")
    if not (isinstance(defaults, dict) and isinstance(experiments, dict)):
        return table
    for key in defaults:
        check_choice("key in defaults:", key, Experiment.keys())
    filled = {name: defaults | own if isinstance(own, dict) else own for name, own in experiments.items()}
    return table | {"experiments": filled}
