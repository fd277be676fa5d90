"""The stores of a study: where each is, and making, relabelling or mending it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import actcache
from actcache import DamagedStoreError, Store
from actcache.data import Row
from actcache.settings import SITES
from actcache.storage import Manifest, open_files
from actcache.support import digest
from pipeline.baselines.tuned import Tuned
from pipeline.study.config import SET_ELSEWHERE
from pipeline.study.data import Reading
from pipeline.study.workspace import Workspace

Sites = tuple[str, ...]

SITE_GROUPS = [sites for count in range(1, len(SITES) + 1) for sites in combinations(SITES, count)]
SPEED_SETTINGS = ("batch_tokens", "part_tokens")  # these change no value beyond rounding


@dataclass(frozen=True)
class Slot:
    """The place of one store, which may not be there yet."""

    reading: Reading
    sites: Sites
    location: str

    def written_bytes(self) -> int:
        return sum(entry.size for _, entry in open_files(self.location).entries())


class StudyStores:
    """A store is named by its model, conversations and settings. Labels are no part of the name, and can change."""

    def __init__(self, space: Workspace) -> None:
        self._space = space
        self._keys: dict[Reading, str] = {}

    def slots(self, reading: Reading, wanted: Sequence[str]) -> list[Slot]:
        """The stores that serve these sites, such as `attn` or `attn+mlp`. What no store has yet makes one more."""
        slots = []
        missing: set[str] = set()
        for site in wanted:
            slot = self._begun(reading, site)
            if slot is None:
                missing.update(site.split("+"))
            elif slot not in slots:
                slots.append(slot)
        if missing:
            slots.append(self._slot(reading, tuple(site for site in SITES if site in missing)))
        return slots

    def open(self, reading: Reading, site: str) -> Store:
        [slot] = self.slots(reading, [site])
        store = actcache.open(slot.location)
        store.name = reading.name
        return store

    def is_finished(self, slot: Slot) -> bool:
        manifest = Manifest.read(open_files(slot.location))
        return manifest is not None and manifest.finished

    def is_current(self, slot: Slot) -> bool:
        """Whether the store is finished, opens, and has the labels and columns that its dataset has now."""
        try:
            rows = self._space.datasets.rows_as_read(slot.reading)
            return self.is_finished(slot) and actcache.open(slot.location).has_labels_of(rows)
        except DamagedStoreError:
            return False

    def plan(self, model: str, rows: Sequence[Row], sites: Sites = SITES) -> actcache.Plan:
        return actcache.plan(rows, self._space.spec(model).name, **self._settings(model, sites))

    def extract(self, slot: Slot, *, verify: bool = False) -> None:
        """Begin, resume, relabel or mend the store. `verify` reads all of it to look for damage."""
        space = self._space
        spec = space.spec(slot.reading.model)
        actcache.extract(
            space.datasets.rows_as_read(slot.reading),
            spec.name,
            slot.location,
            **self._settings(slot.reading.model, slot.sites),
            adapter=self._cipher_adapter(slot.reading) or spec.adapter,
            verify=verify,
            workers=space.workers,
        )

    def _settings(self, model: str, sites: Sites) -> dict[str, Any]:
        spec = self._space.spec(model)
        settings = {
            name: value for name, value in asdict(self._space.study.extract).items() if name not in SET_ELSEWHERE
        }
        settings.update(
            sites=sites, device=spec.device, revision=spec.revision, trust_remote_code=spec.trust_remote_code
        )
        return settings

    def _cipher_adapter(self, reading: Reading) -> Path | None:
        return self._space.adapter_folder(reading.model, reading.condition) if reading.condition.teaching else None

    def _begun(self, reading: Reading, site: str) -> Slot | None:
        """A store that has `site`, whatever other sites it was extracted with."""
        for sites in SITE_GROUPS:
            if set(site.split("+")) <= set(sites):
                slot = self._slot(reading, sites)
                if _has_files(slot.location):
                    return slot
        return None

    def _slot(self, reading: Reading, sites: Sites) -> Slot:
        name = f"{reading.name}-{'-'.join(sites)}-{self._key(reading)[:16]}.zarr"
        return Slot(reading=reading, sites=sites, location=f"{self._space.stores_location}/{name}")

    def _key(self, reading: Reading) -> str:
        """Of a reading with a cipher adapter, this can be known only once the adapter is trained."""
        if reading not in self._keys:
            space = self._space
            adapter = self._cipher_adapter(reading)
            settings = asdict(space.study.extract)
            for name in (*SET_ELSEWHERE, *SPEED_SETTINGS):
                del settings[name]
            self._keys[reading] = digest(
                space.model_key(reading.model),
                space.datasets.conversations_key(reading.dataset),
                reading.condition.cipher,
                Tuned.require(adapter).digest if adapter else None,
                settings,
            )
        return self._keys[reading]


def _has_files(location: str) -> bool:
    """A store whose manifest is damaged is still a store, and `extract` can mend it."""
    return any(open_files(location).entries())
