"""The order of a study's steps, and taking those that are not done."""

from collections.abc import Iterator
from dataclasses import replace

from actcache import DamagedStoreError, UserError
from actcache.storage import open_files
from actcache.support import log, size_text
from pipeline.study.checks import check_study
from pipeline.study.findings import Findings
from pipeline.study.reporting import ExperimentReport
from pipeline.study.steps import Step, contrast_steps, is_ready, model_steps, sites_by_reading
from pipeline.study.stores import Slot, StudyStores
from pipeline.study.trial import Trial
from pipeline.study.workspace import Workspace


class Schedule:
    def __init__(self, space: Workspace) -> None:
        self._space = space
        self._stores = StudyStores(space)
        self._reports = {name: ExperimentReport(name) for name in space.study.experiments}
        check_study(space, self._stores)

    def preview(self, *, is_finished: bool) -> list[Step]:
        steps = [*contrast_steps(self._space), *self._model_steps()]
        return [replace(step, done=step.done or is_finished, action=None) for step in steps]

    def complete(self) -> dict[str, Findings]:
        writing = [step for step in contrast_steps(self._space) if not step.done]
        if writing:
            _take(writing)
            check_study(self._space, self._stores)
        try:
            self._take_model_steps(verify=False)
        except DamagedStoreError:
            # Rot that changes neither a file's size nor its time shows only when the file is read.
            log.warning("A store is damaged. Reading every store, to mend what needs it.")
            self._take_model_steps(verify=True)
        return {name: report.findings() for name, report in self._reports.items()}

    def _take_model_steps(self, *, verify: bool) -> None:
        self._reports = {name: ExperimentReport(name) for name in self._reports}
        finished = [slot for slot in self._known_slots() if self._stores.is_finished(slot)]
        self._stores.remember_released()
        for slot in finished:
            self._stores.extract(slot, verify=verify)  # this relabels or mends it, if it needs either
        steps = [step for step in self._model_steps() if not step.done]
        self._check_room(steps)
        _take(steps)

    def _check_room(self, steps: list[Step]) -> None:
        needed = sum(step.disk_bytes or 0 for step in steps)
        free = open_files(self._space.stores_location).free_bytes()
        if free is not None and needed > free:
            raise UserError(
                f"The stores need about {size_text(needed)}, and {size_text(free)} is free. "
                'Make room, pass --stores, or set a rank or encoding = "int4" under [extract].'
            )

    def _trials(self, model: str) -> list[Trial]:
        names = self._space.study.experiments_of(model)
        return [Trial(self._space, self._stores, name=name, model=model) for name in names]

    def _known_slots(self) -> Iterator[Slot]:
        for model in self._space.study.models:
            for reading, sites in sites_by_reading(self._trials(model)).items():
                if is_ready(self._space, reading):
                    yield from self._stores.slots(reading, sites)

    def _model_steps(self) -> Iterator[Step]:
        for model in self._space.study.models:
            trials = self._trials(model)
            if trials:
                yield from model_steps(self._space, self._stores, trials, self._reports)


def _take(steps: list[Step]) -> None:
    """Empties the list as it goes, which frees each trial's probes and scores once it has reported."""
    total = len(steps)
    for number in range(1, total + 1):
        step = steps.pop(0)
        log.info(f"[{number}/{total}] {step.description}")
        assert step.action
        step.action()
