"""A study's folder. It is a cache: everything in it is named by a digest of what determines it."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import actcache.model
from actcache import UserError, Workers
from actcache.data import Row, Ruler, conversation_digest
from actcache.settings import ModelSpec
from actcache.storage import open_files
from actcache.support import digest
from pipeline.study.config import SET_ELSEWHERE, Study
from pipeline.study.data import Condition, Datasets, Reading
from probes.core import OutputFolder, local_path
from probes.training import FitResources

RECORD = "study.json"
LOCK = ".lock"


class Workspace:
    """What every part of a running study needs: its file, its folder, its data, its stores and its hardware."""

    def __init__(
        self, study: Study, out: str | os.PathLike, *, stores: str | None, resources: FitResources, workers: Workers
    ) -> None:
        self.study = study
        self.path = local_path(out)
        self.folder = OutputFolder(self.path, RECORD)
        if not self.folder.record_path.exists() and any(path.name != LOCK for path in self.path.glob("*")):
            raise UserError(f"{self.path} holds other files and is not a study's folder. Choose a new or empty --out.")
        self.stores_location = open_files(stores or self.path / "stores").location
        self.resources = resources
        self.workers = workers
        self.datasets = Datasets(study, self.path / "data", self._ruler)
        self.model_key = cache(self._model_key)
        self._verify = False
        self._views: dict[tuple[Reading, str], actcache.Store] = {}

    def spec(self, model: str) -> ModelSpec:
        return self.study.spec(model, self.resources.device)

    def language_model(self, model: str) -> "actcache.model.LanguageModel":
        return actcache.model.LanguageModel(self.spec(model), self.study.extract.template_options)

    def _ruler(self, model: str) -> Ruler:
        extract = self.study.extract
        return Ruler.of(self.language_model(model), extract.reply, extract.max_tokens)

    def _model_key(self, model: str) -> str:
        """Changes with the model, and with the way that conversations become its tokens."""
        return digest(actcache.model.model_key(self.spec(model)), actcache.model.RENDERING)

    def tuning_key(self, model: str) -> str:
        """What a fine-tuning takes from the model and from `[extract]`."""
        extract = self.study.extract
        return digest(self.model_key(model), extract.dtype, asdict(extract.limit), extract.template_options)

    def adapter_folder(self, model: str, condition: Condition) -> Path:
        """Where the adapter that was taught this condition's cipher is kept."""
        teaching = condition.teaching
        assert teaching
        lessons = [[conversation_digest(row), row.label] for row in self.datasets.rows(teaching.teach)]
        key = digest(self.tuning_key(model), lessons, teaching.model_dump(exclude={"teach", "names"}))
        return self.path / "adapters" / f"{condition.cipher}-{key}"

    def extract(self, reading: Reading, sites: Sequence[str]) -> "actcache.Store":
        """A view of the reading's rows, which the cache first extracts, relabels or mends if it has to."""
        rows = self.datasets.rows_as_read(reading)
        return self._cache(reading).extract(rows, reading.name, sites=sites, verify=self._verify)

    def store(self, reading: Reading, site: str) -> "actcache.Store":
        """What `extract` gives for one site, such as `attn` or `attn+mlp`. It is opened once."""
        if (reading, site) not in self._views:
            self._views[reading, site] = self.extract(reading, site.split("+"))
        return self._views[reading, site]

    def has_store(self, reading: Reading, site: str) -> bool:
        """Whether `store` has nothing to extract, relabel or mend."""
        if (reading, site) not in self._views and not self._verify:
            rows = self.datasets.rows_as_read(reading)
            view = self._cache(reading).find(rows, reading.name, sites=site.split("+"))
            if view is not None:
                self._views[reading, site] = view
        return (reading, site) in self._views

    def distrust_stores(self) -> None:
        """From now on, read all of each store when it is opened, and mend any damage."""
        self._verify = True
        self._views.clear()

    def missing_rows(self, reading: Reading, sites: Sequence[str]) -> list[Row]:
        return self._cache(reading).missing(self.datasets.rows_as_read(reading), sites=sites)

    def plan(self, model: str, rows: Sequence[Row], sites: Sequence[str]) -> "actcache.Plan":
        return actcache.plan(rows, self.spec(model).name, sites=sites, **self._extract_settings(model))

    def _cache(self, reading: Reading) -> "actcache.Cache":
        settings = self._extract_settings(reading.model)
        if reading.condition.teaching:
            settings["adapter"] = self.adapter_folder(reading.model, reading.condition)
        return actcache.Cache(self.stores_location, self.spec(reading.model).name, self.workers, **settings)

    def _extract_settings(self, model: str) -> dict[str, Any]:
        shared = {name: value for name, value in asdict(self.study.extract).items() if name not in SET_ELSEWHERE}
        return shared | self.study.models[model].model_dump(exclude={"name"}) | {"device": self.resources.device}
