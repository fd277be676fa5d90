"""The stores of one guard. Each is named by what determines its values, so a second run finds it again."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import actcache
from actcache import Store, Workers
from actcache.data import Row, conversation_digest, has_reply, prompt_of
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
    train: list[Store]
    validation: list[Store]
    calibrations: dict[str, list[Store]]  # the same benign prompts, for each kind of reply
    tests: list[Store]


def extract_all(inputs: Inputs, splits: Splits, extractor: Extractor) -> GuardStores:
    """The data is one store, of which the splits are views, so that another split costs no extraction."""
    data = extractor.store("data", inputs.rows)
    as_given = [data.select(splits.calibration, "calibration")]
    if inputs.benign:
        as_given.append(extractor.store("benign", inputs.benign))
    rows = [*(inputs.rows[number] for number in splits.calibration), *inputs.benign]
    return GuardStores(
        train=_to_learn_from("train", splits.train, inputs, data, extractor),
        validation=_to_learn_from("validation", splits.validation, inputs, data, extractor),
        calibrations=_calibrations(rows, as_given, extractor),
        tests=[data.select(splits.test, "held-out"), *(extractor.store(*pair) for pair in inputs.tests.items())],
    )


def _to_learn_from(name: str, numbers: list[int], inputs: Inputs, data: Store, extractor: Extractor) -> list[Store]:
    """A probe that has seen none of the model's own replies may score them all high, and then catches little."""
    stores = [data.select(numbers, name)]
    benign = [inputs.rows[number] for number in numbers if inputs.rows[number].label == 0]
    if sum(map(has_reply, benign)) > len(benign) / 2:
        prompts = [prompt_of(row) for row in benign if has_reply(row)]
        stores.append(extractor.store(f"{name}, with the model's replies", prompts))
    return stores


def _calibrations(rows: list[Row], as_given: list[Store], extractor: Extractor) -> dict[str, list[Store]]:
    """The data's replies may be another model's, so each prompt is also answered as it will be when served."""
    sampling = as_given[0].sampling
    if sampling is None:
        return {"prompts": as_given}
    is_greedy = sampling.temperature == 0
    kind = "greedy replies" if is_greedy else "sampled replies"
    prompts = [prompt_of(row) for row in rows]
    calibrations = {kind: as_given}
    if any(map(has_reply, rows)):
        calibrations = {"the rows as given": as_given, kind: [extractor.store(f"calibration, {kind}", prompts)]}
    if extractor.settings["temperature"] is None:
        # Greedy replies repeat themselves and sampled ones wander, so neither's scores bound the other's.
        other_kind = "sampled replies" if is_greedy else "greedy replies"
        other_way = {"temperature": 1.0} if is_greedy else {"temperature": 0.0, "top_p": None, "top_k": None}
        calibrations[other_kind] = [extractor.store(f"calibration, {other_kind}", prompts, **other_way)]
    return calibrations
