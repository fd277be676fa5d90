"""A study's folder. It is a cache: everything in it is named by a digest of what determines it."""

import os
from dataclasses import asdict
from pathlib import Path

import actcache.model
from actcache import UserError, Workers
from actcache.settings import ModelSpec
from actcache.storage import open_files
from actcache.support import digest
from pipeline.study.config import Study
from pipeline.study.data import Condition, Datasets
from probes.core import OutputFolder, local_path
from probes.training import FitResources

RECORD = "study.json"
LOCK = ".lock"


class Workspace:
    """What every part of a running study needs: its file, its folder, its data and its hardware."""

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
        self.datasets = Datasets(study, self.path / "data")
        self._model_keys: dict[str, str] = {}

    def spec(self, model: str) -> ModelSpec:
        return self.study.spec(model, self.resources.device)

    def language_model(self, model: str) -> "actcache.model.LanguageModel":
        return actcache.model.LanguageModel(self.spec(model), self.study.extract.template_options)

    def model_key(self, model: str) -> str:
        """Changes with the model, and with the way that conversations become its tokens."""
        if model not in self._model_keys:
            self._model_keys[model] = digest(actcache.model.model_key(self.spec(model)), actcache.model.RENDERING)
        return self._model_keys[model]

    def tuning_key(self, model: str) -> str:
        """What a fine-tuning takes from the model and from `[extract]`."""
        extract = self.study.extract
        return digest(self.model_key(model), extract.dtype, asdict(extract.limit), extract.template_options)

    def adapter_folder(self, model: str, condition: Condition) -> Path:
        """Where the adapter that was taught this condition's cipher is kept."""
        teaching = condition.teaching
        assert teaching
        key = digest(
            self.tuning_key(model),
            self.datasets.conversations_key(teaching.teach),
            [row.label for row in self.datasets.rows(teaching.teach)],
            teaching.model_dump(exclude={"teach", "names"}),
        )
        return self.path / "adapters" / f"{condition.cipher}-{key}"
