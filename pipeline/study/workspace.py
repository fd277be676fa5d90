"""A study's folder as a cache: everything in it is named by a digest of what determines it."""

import io
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import actcache
from actcache import Store, UserError, Workers
from actcache.data import Row, digest_of, read_rows
from actcache.model import adapter_folder, config_folder, file_digest, identify
from actcache.settings import SITES, LengthLimit, ModelSpec
from actcache.storage import Manifest, open_files
from actcache.support import digest, replace_file
from pipeline.data.ciphers import CIPHERS, encipher
from pipeline.data.contrast import Policy, write_contrast
from pipeline.data.keywords import read_terms, stress_rows
from pipeline.data.writers import EndpointWriter, LocalWriter
from pipeline.study.study_file import Ciphers, Contrast, Study
from probes.core import OutputFolder, local_path

RECORD = "study.json"


@dataclass(frozen=True)
class Source:
    """A dataset as one model sees it."""

    model: str
    dataset: str
    cipher: str | None = None
    taught: Ciphers | None = None  # how the model was taught the cipher, if it was

    @property
    def name(self) -> str:
        return "+".join(filter(None, [self.dataset, self.cipher, "adapter" if self.taught else None]))


class Workspace:
    def __init__(self, study: Study, out: str | os.PathLike, stores: str | None, device: str, workers: Workers) -> None:
        self.study, self.path, self.device, self.workers = study, local_path(out), device, workers
        self.folder = OutputFolder(self.path, RECORD)
        if not self.folder.record_path.exists() and any(path.name != ".lock" for path in self.path.glob("*")):
            raise UserError(f"{self.path} holds other files and is not a study's folder. Choose a new or empty --out.")
        self.stores = open_files(stores or self.path / "stores").location
        self.limit = LengthLimit(study.extract.max_tokens, study.extract.too_long)
        self.rows, self.rows_key, self.model_key = cache(self._rows), cache(self._rows_key), cache(self._model_key)

    def spec(self, model: str) -> ModelSpec:
        chosen = self.study.model(model)
        return ModelSpec(
            chosen.name,
            chosen.revision,
            chosen.adapter,
            self.device,
            self.study.extract.dtype,
            chosen.trust_remote_code,
        )

    def _model_key(self, model: str) -> str:
        """A hub model is known by its commit, so that a dry run fetches no weights."""
        spec = self.spec(model)
        adapter = spec.adapter and [
            file_digest(path) for path in sorted(adapter_folder(spec.adapter).glob("adapter_*"))
        ]
        if Path(spec.name).expanduser().is_dir():
            identity = identify(spec)
            return digest(identity.weights, identity.template, adapter)
        return digest(config_folder(spec).name, adapter)

    def contrast_file(self, settings: Contrast) -> Path:
        key = digest(asdict(Policy.read(settings.policy)), settings.writer, settings.endpoint, settings.limit)
        return self.path / "data" / f"contrast-{key}.jsonl"

    def write_contrast(self, settings: Contrast) -> None:
        """The file gets its name once it is complete."""
        draft = (path := self.contrast_file(settings)).with_suffix(".draft")
        path.parent.mkdir(parents=True, exist_ok=True)
        name, url = settings.writer, settings.endpoint
        writer = EndpointWriter(url, name, settings.api_key_env) if url else LocalWriter(name, self.device)
        write_contrast(Policy.read(settings.policy), writer, draft, limit=settings.limit).rename(path)

    def is_written(self, dataset: str) -> bool:
        return not (contrast := self.study.dataset(dataset).contrast) or self.contrast_file(contrast).exists()

    def rows_seen(self, source: Source) -> list[Row]:
        rows = self.rows(source.dataset)
        return encipher(rows, CIPHERS[source.cipher]) if source.cipher else rows

    def _rows(self, dataset: str) -> list[Row]:
        settings = self.study.dataset(dataset)
        if settings.keywords:
            rows = stress_rows(read_terms(settings.keywords))
        else:
            rows = read_rows(
                self.contrast_file(settings.contrast) if settings.contrast else str(settings.data), settings.read
            )
        return [rows[row] for row in np.sort(np.random.default_rng(0).permutation(len(rows))[: settings.sample])]

    def _rows_key(self, dataset: str) -> str:
        return digest_of(self.rows(dataset))

    def adapter(self, source: Source) -> Path:
        """Where the adapter that reads this source's cipher is kept."""
        assert source.taught
        settings = asdict(replace(source.taught, teach=self.rows_key(source.taught.teach), names=(str(source.cipher),)))
        return (
            self.path
            / "adapters"
            / f"{source.cipher}-{digest(self.model_key(source.model), settings, asdict(self.limit))}"
        )

    def _location(self, source: Source, sites: Sequence[str]) -> str:
        adapter = self.adapter(source).name if source.taught else None
        key = digest(
            self.model_key(source.model),
            self.rows_key(source.dataset),
            source.cipher,
            adapter,
            asdict(self.study.extract),
        )
        return f"{self.stores}/{source.name}-{'-'.join(sites)}-{key[:16]}.zarr"

    def _begun(self, source: Source, site: str) -> tuple[tuple[str, ...], Manifest] | None:
        """The sites and manifest of a store that has `site`, whatever else it was extracted with."""
        for mask in sorted(range(1, 8), key=int.bit_count):
            sites = tuple(name for number, name in enumerate(SITES) if mask >> number & 1)
            if set(site.split("+")) <= set(sites) and (
                manifest := Manifest.read(open_files(self._location(source, sites)))
            ):
                return sites, manifest
        return None

    def extractions(self, source: Source, wanted: Sequence[str]) -> dict[tuple[str, ...], bool]:
        """The sites of each store that serves `wanted`, and whether it is finished. What none has makes one more."""
        begun = {site: self._begun(source, site) for site in wanted}
        missing = {name for site, found in begun.items() if not found for name in site.split("+")}
        stores = {found[0]: found[1].finished for found in begun.values() if found}
        return stores | ({tuple(site for site in SITES if site in missing): False} if missing else {})

    def _extraction_options(self, source: Source, sites: Sequence[str]) -> dict[str, Any]:
        spec, settings = self.spec(source.model), self.study.extract
        options: dict[str, Any] = {
            "data": self.rows_seen(source),
            "model": spec.name,
            "revision": spec.revision,
        }
        options |= {"sites": sites, "layers": settings.layers, "trust_remote_code": spec.trust_remote_code}
        return options | {"max_tokens": settings.max_tokens, "too_long": settings.too_long}

    def store_bytes(self, source: Source, sites: Sequence[str]) -> int:
        return actcache.plan(**self._extraction_options(source, sites)).disk_bytes[self.study.extract.encoding]

    def extract(self, source: Source, sites: Sequence[str]) -> None:
        actcache.extract(
            **self._extraction_options(source, sites),
            out=self._location(source, sites),
            adapter=self.adapter(source) if source.taught else self.spec(source.model).adapter,
            encoding=self.study.extract.encoding,
            dtype=self.study.extract.dtype,
            device=self.device,
            workers=self.workers,
        )

    def store(self, source: Source, site: str) -> Store:
        found = self._begun(source, site)
        assert found
        store = actcache.open(self._location(source, found[0]))
        store.name = source.name
        return store

    def arrays(self, keys: Sequence[str], compute: Callable[[list[int]], Sequence[np.ndarray]]) -> list[np.ndarray]:
        """An array for each key. `compute` gets the indices of those that are not kept yet, all at once."""
        paths = [self.path / "scores" / f"{key}.npy" for key in keys]
        if missing := [number for number, path in enumerate(paths) if not path.exists()]:
            for number, array in zip(missing, compute(missing), strict=True):
                np.save(buffer := io.BytesIO(), array)
                replace_file(paths[number], buffer.getvalue())
        return [np.load(path) for path in paths]
