"""The stores of one guard. Each is named by what determines its values, so a second run finds it again."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import actcache
from actcache import Store, Workers
from actcache.data import Row, conversation_digest
from actcache.support import digest, log
from pipeline.guarding.inputs import Inputs
from pipeline.guarding.splits import Splits

_NOT_IN_THE_VALUES = ("device", "trust_remote_code")


@dataclass(frozen=True)
class Extractor:
    model: str
    folder: Path
    settings: dict[str, Any]
    workers: Workers

    def store(self, name: str, rows: Sequence[Row], **changes: Any) -> Store:
        settings = self.settings | changes
        described = {key: str(value) for key, value in settings.items() if key not in _NOT_IN_THE_VALUES}
        key = digest(self.model, described, [(row.id, conversation_digest(row)) for row in rows])
        log.info(f"Running the model over {len(rows):,} rows ({name}).")
        store = actcache.extract(rows, self.model, self.folder / f"{key[:16]}.zarr", workers=self.workers, **settings)
        return store.select(range(len(store)), name)


@dataclass(frozen=True)
class GuardStores:
    train: Store
    validation: Store
    calibrations: list[list[Store]]  # the same benign prompts under each way of decoding
    tests: list[Store]


def extract_all(inputs: Inputs, splits: Splits, extractor: Extractor) -> GuardStores:
    """The data is one store, of which the splits are views, so that another split costs no extraction."""
    data = extractor.store("data", inputs.rows)
    calibration = [data.select(splits.calibration, "calibration")]
    if inputs.benign:
        calibration.append(extractor.store("benign", inputs.benign))
    calibrations = [calibration]

    written = [store.sampling for store in calibration if store.sampling]
    if written and extractor.settings["temperature"] is None:
        # Greedy replies repeat themselves and sampled ones wander, so neither's scores bound the other's.
        was_greedy = written[0].temperature == 0
        other_way = {"temperature": 1.0} if was_greedy else {"temperature": 0.0, "top_p": None, "top_k": None}
        rows = [*(inputs.rows[number] for number in splits.calibration), *inputs.benign]
        name = "calibration, sampled" if was_greedy else "calibration, greedy"
        calibrations.append([extractor.store(name, rows, **other_way)])

    return GuardStores(
        train=data.select(splits.train, "train"),
        validation=data.select(splits.validation, "validation"),
        calibrations=calibrations,
        tests=[data.select(splits.test, "held-out"), *(extractor.store(*pair) for pair in inputs.tests.items())],
    )
