"""The steps of a study: what each does, whether it is done, and their order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from actcache import DamagedStoreError, UserError
from actcache.settings import SITES
from actcache.storage import open_files
from actcache.support import log, size_text
from pipeline.baselines.tuned import Tuned
from pipeline.data.ciphers import CIPHERS
from pipeline.data.contrast import Policy, Writer, write_contrast
from pipeline.data.writers import EndpointWriter, LocalWriter
from pipeline.study.checks import check_study
from pipeline.study.config import Contrast
from pipeline.study.data import Condition, Reading
from pipeline.study.findings import Findings
from pipeline.study.report import ExperimentReport
from pipeline.study.stores import Sites, Slot, StudyStores
from pipeline.study.trial import Trial, train_probes, untrained
from pipeline.study.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class Step:
    description: str
    done: bool
    disk_bytes: int | None = None  # that it will still write to a store
    action: Callable[[], None] | None = field(default=None, repr=False)  # None in a dry run


def contrast_steps(space: Workspace) -> Iterator[Step]:
    for name in space.study.used_datasets:
        contrast = space.study.datasets[name].contrast
        if contrast:
            is_written = space.datasets.are_written([name])
            action = partial(_write_contrast, space, contrast)
            yield Step(description=f"write the contrast data {name}", done=is_written, action=action)


def _write_contrast(space: Workspace, settings: Contrast) -> None:
    """The file gets its name once it is complete."""
    path = space.datasets.contrast_file(settings)
    if path.exists():  # another dataset has the same settings
        return
    writer: Writer
    if settings.endpoint:
        writer = EndpointWriter(settings.endpoint, settings.writer, settings.api_key_env)
    else:
        writer = LocalWriter(settings.writer, space.resources.device)
    draft = write_contrast(Policy.read(settings.policy), writer, path.with_suffix(".draft"), limit=settings.limit)
    draft.rename(path)


def model_steps(
    space: Workspace, stores: StudyStores, trials: Sequence[Trial], reports: Mapping[str, ExperimentReport]
) -> Iterator[Step]:
    """All that the trials of one model need."""
    extractions = list(_extraction_steps(space, stores, trials))
    yield from extractions
    # Probes and classifiers are named after what the stores hold, so until then none can be known to be done.
    has_stores = all(step.done for step in extractions)
    yield _fitting_step(space, trials, has_stores)
    for trial in trials:
        settings = trial.experiment.classifier
        for method in dict.fromkeys(settings.methods if settings else ()):
            is_trained = has_stores and trial.classifiers[method].is_trained()
            action = partial(_train_classifier, trial, method)
            yield Step(description=f"{trial.model}: train the {method} classifier", done=is_trained, action=action)
        action = partial(reports[trial.name].add, trial)
        yield Step(description=f"{trial.model}: report on {trial.name}", done=False, action=action)


def sites_by_reading(trials: Sequence[Trial]) -> dict[Reading, list[str]]:
    """The readings of the model itself come first, then those of each adapter, so that each loads once."""
    sites: dict[Reading, list[str]] = {}
    for trial in trials:
        for reading in trial.readings:
            sites.setdefault(reading, []).extend(trial.sites)

    def adapter_of(reading: Reading) -> str:
        return repr(reading.condition) if reading.condition.teaching else ""

    return {reading: sites[reading] for reading in sorted(sites, key=adapter_of)}


def is_ready(space: Workspace, reading: Reading) -> bool:
    """Whether the reading's data is written and its adapter trained. Only then do its stores have names."""
    if not space.datasets.are_written([reading.dataset]):
        return False
    return reading.condition.teaching is None or _is_taught(space, reading.model, reading.condition)


def _is_taught(space: Workspace, model: str, condition: Condition) -> bool:
    assert condition.teaching
    has_lessons = space.datasets.are_written([condition.teaching.teach])
    return has_lessons and Tuned.read(space.adapter_folder(model, condition)) is not None


def _extraction_steps(space: Workspace, stores: StudyStores, trials: Sequence[Trial]) -> Iterator[Step]:
    taught = set()
    for reading, wanted in sites_by_reading(trials).items():
        model = reading.model
        condition = reading.condition
        if condition.teaching and condition not in taught:
            taught.add(condition)
            yield Step(
                description=f"{model}: teach the {condition.cipher} cipher",
                done=_is_taught(space, model, condition),
                action=partial(_teach, space, model, condition),
            )
        if not is_ready(space, reading):
            sites = tuple(site for site in SITES if any(site in each.split("+") for each in wanted))
            yield Step(
                description=f"{model}: extract {','.join(sites)} of {reading.name}",
                done=False,
                disk_bytes=_disk_bytes(space, stores, reading, sites),
                action=partial(_extract, stores, reading, wanted),
            )
            continue
        for slot in stores.slots(reading, wanted):
            is_finished = stores.is_finished(slot)
            is_current = stores.is_current(slot)
            verb = "relabel or mend" if is_finished and not is_current else "extract"
            disk_bytes = None
            if not is_finished:
                disk_bytes = _disk_bytes(space, stores, reading, slot.sites, slot.written_bytes())
            yield Step(
                description=f"{model}: {verb} {','.join(slot.sites)} of {reading.name}",
                done=is_current,
                disk_bytes=disk_bytes,
                action=partial(stores.extract, slot),
            )


def _disk_bytes(space: Workspace, stores: StudyStores, reading: Reading, sites: Sites, written: int = 0) -> int | None:
    if not space.datasets.are_written([reading.dataset]):
        return None
    plan = stores.plan(reading.model, space.datasets.rows_as_read(reading), sites)
    return max(0, plan.disk_bytes[space.study.extract.encoding] - written)


def _extract(stores: StudyStores, reading: Reading, wanted: Sequence[str]) -> None:
    for slot in stores.slots(reading, wanted):
        stores.extract(slot)


def _teach(space: Workspace, model: str, condition: Condition) -> None:
    from pipeline.baselines.cipher_adapter import teach  # it imports transformers

    assert condition.cipher and condition.teaching
    if _is_taught(space, model, condition):  # another experiment wanted the same adapter
        return
    space.workers.release_model()
    rows = space.datasets.rows(condition.teaching.teach)
    folder = space.adapter_folder(model, condition)
    teach(space.language_model(model), CIPHERS[condition.cipher], rows, condition.teaching, folder)


def _fitting_step(space: Workspace, trials: Sequence[Trial], has_stores: bool) -> Step:
    def fit() -> None:
        train_probes(space, [each for trial in trials for each in trial.planned])

    missing = len(untrained([each for trial in trials for each in trial.planned])) if has_stores else None
    return Step(description=f"{trials[0].model}: fit {missing or 'the'} probes", done=missing == 0, action=fit)


def _train_classifier(trial: Trial, method: str) -> None:
    trial.classifiers[method].train()


class StudyRunner:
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
