"""Stores of format 1 in a study's folder. They took long to make, so they go on serving wherever that is sound."""

from collections.abc import Sequence
from pathlib import Path

import actcache.model
from actcache.data import digest_of
from actcache.settings import ModelSpec
from actcache.storage import Files, Manifest, has_marks, open_files
from actcache.support import digest
from pipeline.study.readings import Reading
from pipeline.study.workspace import Workspace
from probes.core import OutputFolder

SETTINGS_OF_FORMAT_1 = ("encoding", "layers", "dtype", "max_tokens", "too_long")


class ReleasedStores:
    """Such a store's name depends on its labels, so once it is found, the study's record keeps that name."""

    def __init__(self, space: Workspace) -> None:
        self._space = space
        self._found: dict[str, str | None] = dict(space.folder.record.get("format_1_stores", {}))
        self._keys: dict[Reading, str] = {}

    def stand_in(self, name: str, reading: Reading, sites: Sequence[str]) -> str | None:
        """The name of a store that holds what a new one called `name` would."""
        if name not in self._found:
            self._found[name] = self._search(reading, sites)
        found = self._found[name]
        if found is None or self._could_leak(reading):
            return None
        return found

    def remember(self) -> None:
        self._space.folder.note(format_1_stores={name: found for name, found in self._found.items() if found})

    def _search(self, reading: Reading, sites: Sequence[str]) -> str | None:
        extract = self._space.study.extract
        if reading.condition.teaching or extract.rank or extract.reply or extract.template_options or extract.seed:
            return None
        name = f"{reading.name}-{'-'.join(sites)}-{self._key(reading)[:16]}.zarr"
        files = open_files(f"{self._space.stores_location}/{name}")
        manifest = Manifest.read(files)
        if manifest is None or not manifest.finished:
            return None
        if _is_older_than_model(files, self._space.spec(reading.model)) or self._needs_a_new_store(reading):
            return None
        return name

    def _key(self, reading: Reading) -> str:
        space = self._space
        if reading not in self._keys:
            settings = {name: getattr(space.study.extract, name) for name in SETTINGS_OF_FORMAT_1}
            rows = digest_of(space.datasets.rows(reading.dataset))
            model = _model_key(space.spec(reading.model))
            self._keys[reading] = digest(model, rows, reading.condition.cipher, None, settings)
        return self._keys[reading]

    def _needs_a_new_store(self, reading: Reading) -> bool:
        """Some rows are rendered differently now, and format 1 cannot say which tokens a labelled span has."""
        renderer = self._space.language_model(reading.model).renderer
        for row in self._space.datasets.rows_as_read(reading):
            if has_marks(row) or renderer.differs_from_version_1(row):
                return True
        return False

    def _could_leak(self, reading: Reading) -> bool:
        """A probe that trains on several stores of format 1 in an integer encoding can tell them apart."""
        experiments = self._space.study.experiments_of(reading.model).values()
        is_one_of_several = any(reading.name in each.train and len(each.train) > 1 for each in experiments)
        return is_one_of_several and self._space.study.extract.encoding != "bf16"


def remove_separately_listed_files(report: Path) -> None:
    """Beside stores of format 1, a report's probes and settings have a list of their own, and look like a user's."""
    folder = OutputFolder(report, "files.json")
    if folder.record_path.exists():
        folder.keep_only([])
        folder.record_path.unlink()


def _model_key(spec: ModelSpec) -> str:
    adapter = None
    if spec.adapter:
        paths = sorted(actcache.model.adapter_folder(spec.adapter).glob("adapter_*"))
        adapter = [actcache.model.file_digest(path, sampled=True) for path in paths]
    if Path(spec.name).expanduser().is_dir():
        identity = actcache.model.identify(spec)
        return digest(identity.weights, identity.template, adapter)
    return digest(actcache.model.config_folder(spec).name, adapter)


def _is_older_than_model(store: Files, spec: ModelSpec) -> bool:
    """Format 1 knows a local model by samples of its weights, which can miss an edit."""
    begun = min(entry.modified for _, entry in store.entries())
    return any(path.stat().st_mtime > begun for path in Path(spec.name).expanduser().glob("*.safetensors"))
