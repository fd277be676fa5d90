"""A study file: models, datasets and experiments. docs/studies.md explains each key.

Reading one imports neither torch nor transformers. The checks that need them, or the data, are in checks.py.
"""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from actcache import UserError
from actcache.data import DataOptions
from actcache.extraction import ExtractSettings
from actcache.settings import ModelSpec, check_choice, check_positive
from pipeline.schema import PathOrHubName, TomlTable, check_name, read_toml, table_for
from pipeline.study.experiment import Experiment

# The settings of `actcache extract` that come from a model, an experiment or the run, and so not from [extract].
SET_ELSEWHERE = ("revision", "adapter", "trust_remote_code", "sites", "device", "append", "drop_unfinished", "verify")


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


class Study(TomlTable):
    models: dict[str, Model]
    datasets: dict[str, Dataset]
    extract: Annotated[ExtractSettings, table_for(ExtractSettings, without=SET_ELSEWHERE)] = ExtractSettings()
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

    @property
    def used_datasets(self) -> list[str]:
        return [name for name in self.datasets if any(name in each.datasets for each in self.experiments.values())]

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
