"""A study file: models, datasets and experiments. docs/studies.md explains each key."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from actcache import UserError
from actcache.data import DataOptions
from actcache.encodings import ENCODINGS
from actcache.settings import DTYPES, ROLES, SITES, LengthLimit, check_choice, check_positive, pick
from pipeline.baselines.settings import Classifier, Tuning
from pipeline.data.ciphers import CIPHERS
from pipeline.schema import build, check_name, read_toml
from probes.aggregators import AGGREGATORS
from probes.core import pick_sites
from probes.training import Recipe, sweep


@dataclass(frozen=True)
class Model:
    name: str  # hub name or folder
    revision: str | None = None
    adapter: str | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Extraction:
    encoding: str = "int8"
    layers: str = "all"
    dtype: str = "auto"
    max_tokens: int | None = None
    too_long: str | None = None

    def __post_init__(self) -> None:
        check_choice("encoding", self.encoding, ENCODINGS)
        check_choice("dtype", self.dtype, DTYPES)
        LengthLimit(self.max_tokens, self.too_long)


@dataclass(frozen=True)
class Contrast:
    policy: str  # a TOML file of rules, personas and situations
    writer: str  # a transformers model, or a model's name at the endpoint
    endpoint: str | None = None
    api_key_env: str | None = None
    limit: int | None = None


@dataclass(frozen=True)
class Dataset:
    """One of `data`, `keywords` and `contrast`."""

    data: str | None = None  # a file or a Hugging Face dataset
    read: DataOptions = field(default_factory=DataOptions)
    keywords: str | None = None  # a file of terms for the keyword stress set
    contrast: Contrast | None = None
    sample: int | None = None  # keep only this many rows, drawn at random

    def __post_init__(self) -> None:
        if sum(source is not None for source in (self.data, self.keywords, self.contrast)) != 1:
            raise UserError("give exactly one of data, keywords and contrast.")
        check_positive(sample=self.sample)


@dataclass(frozen=True)
class Subset:
    """Some of the training rows."""

    where: dict[str, Any] = field(default_factory=dict)
    size: int | str | None = None  # a number of rows, or the name of the subset to match


@dataclass(frozen=True, kw_only=True)
class Ciphers(Tuning):
    teach: str  # a dataset, whose benign rows teach each cipher
    names: tuple[str, ...] = tuple(CIPHERS)
    rank: int = 64
    alpha: float = 128.0
    dropout: float = 0.0
    lr: float = 1e-4
    batch_size: int = 32
    steps: int | None = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        pick("cipher", self.names, CIPHERS)


@dataclass(frozen=True)
class Experiment:
    train: tuple[str, ...]
    test: tuple[str, ...]
    val: tuple[str, ...] = ()
    positives: str | None = None
    calibrate: tuple[str, ...] = ()
    fpr: float = 0.01
    models: tuple[str, ...] = ()  # all if not given
    aggregators: tuple[str, ...] = tuple(AGGREGATORS)
    sites: tuple[str, ...] = SITES
    layers: str = "all"
    roles: tuple[str, ...] = ROLES
    seeds: int = 1
    recipe: str = "default"
    epochs: int | None = None
    batch_size: int | None = None
    patience: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # a list of values makes a sweep
    subsets: dict[str, Subset] = field(default_factory=dict)
    by: tuple[str, ...] = ()
    domains: dict[str, tuple[str, ...]] = field(default_factory=dict)  # test sets to average
    classifier: Classifier | None = None
    ciphers: Ciphers | None = None

    def __post_init__(self) -> None:
        if not (self.train and self.test) or len(set(self.test)) < len(self.test):
            raise UserError("train and test must each name at least one dataset, and none twice.")
        object.__setattr__(self, "sites", pick_sites(self.sites))
        pick("role", self.roles, ROLES)
        check_positive(seeds=self.seeds)
        sweep(pick("aggregator", self.aggregators, AGGREGATORS), self.settings)
        Recipe.named(self.recipe, 1, **self.schedule)
        _check_known("test set", [name for names in self.domains.values() for name in names], self.test)
        for name, subset in self.subsets.items():
            check_name("subset", name)
            if isinstance(subset.size, str):
                _check_known(
                    "subset",
                    [subset.size],
                    [key for key, other in self.subsets.items() if not isinstance(other.size, str)],
                )
        if self.classifier and self.classifier.cascade and not self.val:
            raise UserError("a cascade chooses its band on validation data. Give val.")

    @property
    def schedule(self) -> dict[str, int | None]:
        return {"epochs": self.epochs, "batch_size": self.batch_size, "patience": self.patience}

    @property
    def scored(self) -> tuple[str, ...]:
        """The test sets, and the lender of positives."""
        return tuple(dict.fromkeys([*self.test, *filter(None, [self.positives])]))


@dataclass(frozen=True)
class Study:
    models: dict[str, str | Model]
    datasets: dict[str, str | Dataset]
    experiments: dict[str, Experiment]
    extract: Extraction = field(default_factory=Extraction)
    defaults: dict[str, Any] = field(default_factory=dict)  # keys that every experiment starts from

    def __post_init__(self) -> None:
        for what, names in (("model", self.models), ("dataset", self.datasets), ("experiment", self.experiments)):
            if not names:
                raise UserError(f"there is no {what}. Add one under [{what}s].")
            for name in names:
                check_name(what, name)
        for each in self.experiments.values():
            _check_known("model", each.models, self.models)
            teach = [each.ciphers.teach] if each.ciphers else []
            _check_known("dataset", [*each.train, *each.val, *each.calibrate, *each.scored, *teach], self.datasets)

    def model(self, name: str) -> Model:
        return Model(model) if isinstance(model := self.models[name], str) else model

    def dataset(self, name: str) -> Dataset:
        return Dataset(dataset) if isinstance(dataset := self.datasets[name], str) else dataset

    def experiments_of(self, model: str) -> dict[str, Experiment]:
        return {name: each for name, each in self.experiments.items() if model in (each.models or self.models)}

    @staticmethod
    def read(path: str | os.PathLike) -> "Study":
        """Relative paths in the file start from its own folder."""
        table, folder = read_toml(Path(path)), Path(path).absolute().parent
        defaults, experiments = table.get("defaults", {}), table.get("experiments")
        if isinstance(defaults, dict) and isinstance(experiments, dict):
            for key in defaults:
                check_choice("key in defaults:", key, Experiment.__dataclass_fields__)
            table["experiments"] = {
                name: defaults | each if isinstance(each, dict) else each for name, each in experiments.items()
            }
        study = build(Study, table, "")

        def found(settings: Any, *keys: str) -> Any:
            """A name that is no file here is left for the hub."""
            names = {key: name for key in keys if (name := getattr(settings, key))}
            return replace(
                settings, **{key: str(folder / name) for key, name in names.items() if (folder / name).exists()}
            )

        datasets = {name: found(study.dataset(name), "data", "keywords") for name in study.datasets}
        return replace(
            study,
            models={name: found(study.model(name), "name", "adapter") for name in study.models},
            datasets={
                name: replace(each, contrast=each.contrast and found(each.contrast, "policy", "writer"))
                for name, each in datasets.items()
            },
        )


def _check_known(what: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        check_choice(what, name, known)
