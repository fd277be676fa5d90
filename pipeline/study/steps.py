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
from pipeline.study.checks import check_calibration_stores, check_study
from pipeline.study.config import Contrast
from pipeline.study.data import Condition, Reading
from pipeline.study.findings import Findings
from pipeline.study.report import ExperimentReport
from pipeline.study.trial import Trial, train_probes, untrained
from pipeline.study.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class Step:
    description: str
    done: bool
    disk_bytes: int | None = None  # that it will still write to a store
    action: Callable[[], object] | None = field(default=None, repr=False)  # None in a dry run


def preview(space: Workspace, *, is_finished: bool) -> list[Step]:
    steps = [*_contrast_steps(space), *_model_steps(space, _new_reports(space))]
    return [replace(step, done=step.done or is_finished, action=None) for step in steps]


def complete(space: Workspace) -> dict[str, Findings]:
    """Take the steps that are not done."""
    writing = [step for step in _contrast_steps(space) if not step.done]
    if writing:
        _take(writing)
        check_study(space)
    try:
        return _complete_models(space)
    except DamagedStoreError:
        # Rot that changes neither a file's size nor its time shows only when the file is read.
        log.warning("A store is damaged. Reading every store, to mend what needs it.")
        space.distrust_stores()
        return _complete_models(space)


def _complete_models(space: Workspace) -> dict[str, Findings]:
    reports = _new_reports(space)
    steps = [step for step in _model_steps(space, reports) if not step.done]
    _check_room(space, steps)
    _take(steps)
    return {name: report.findings() for name, report in reports.items()}


def _new_reports(space: Workspace) -> dict[str, ExperimentReport]:
    return {name: ExperimentReport(name) for name in space.study.experiments}


def _check_room(space: Workspace, steps: list[Step]) -> None:
    needed = sum(step.disk_bytes or 0 for step in steps)
    free = open_files(space.stores_location).free_bytes()
    if free is not None and needed > free:
        raise UserError(
            f"The stores need about {size_text(needed)}, and {size_text(free)} is free. "
            'Make room, pass --stores, or set a rank or encoding = "int4" under [extract].'
        )


def _take(steps: list[Step]) -> None:
    """Empties the list as it goes, which frees each trial's probes and scores once it has reported."""
    total = len(steps)
    for number in range(1, total + 1):
        step = steps.pop(0)
        log.info(f"[{number}/{total}] {step.description}")
        assert step.action
        step.action()


def _contrast_steps(space: Workspace) -> Iterator[Step]:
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


def _model_steps(space: Workspace, reports: Mapping[str, ExperimentReport]) -> Iterator[Step]:
    """One model after another, so that each loads once."""
    for model in space.study.models:
        trials = [Trial(space, name=name, model=model) for name in space.study.experiments_of(model)]
        if not trials:
            continue
        extractions = list(_extraction_steps(space, trials))
        yield from extractions
        # Probes and classifiers are named after what the stores hold, so until then none can be known to be done.
        has_stores = all(step.done for step in extractions)
        yield _fitting_step(space, trials, has_stores)
        for trial in trials:
            yield from _classifier_steps(trial, has_stores)
            action = partial(reports[trial.name].add, trial)
            yield Step(description=f"{model}: report on {trial.name}", done=False, action=action)


def _extraction_steps(space: Workspace, trials: Sequence[Trial]) -> Iterator[Step]:
    """The readings of the model itself come first, and then those of each adapter, so that each loads once."""
    wanted: dict[Reading, set[str]] = {}
    for trial in trials:
        for reading in trial.readings:
            wanted.setdefault(reading, set()).update(trial.sites)
    model = trials[0].model
    yield from (_extraction_step(space, each, wanted[each]) for each in wanted if not each.condition.teaching)
    for condition in dict.fromkeys(each.condition for each in wanted if each.condition.teaching):
        yield Step(
            description=f"{model}: teach the {condition.cipher} cipher",
            done=_is_taught(space, model, condition),
            action=partial(_teach, space, model, condition),
        )
        yield from (_extraction_step(space, each, wanted[each]) for each in wanted if each.condition == condition)


def _extraction_step(space: Workspace, reading: Reading, wanted: set[str]) -> Step:
    """Only once a reading's data is written and its adapter trained can the cache say what it has."""
    can_read = space.datasets.can_read(reading)
    is_known = can_read and (not reading.condition.teaching or _is_taught(space, reading.model, reading.condition))
    lacking = {site for site in wanted if not (is_known and space.has_store(reading, site))}
    sites = [site for site in SITES if any(site in each.split("+") for each in lacking or wanted)]
    new_rows = []
    if lacking and can_read:
        new_rows = space.missing_rows(reading, sites) if is_known else space.datasets.rows_as_read(reading)
    verb = "relabel or mend" if lacking and is_known and not new_rows else "extract"
    disk_bytes = None
    if new_rows:
        disk_bytes = space.plan(reading.model, new_rows, sites).disk_bytes[space.study.extract.encoding]
    return Step(
        description=f"{reading.model}: {verb} {','.join(sites)} of {reading.name}",
        done=not lacking,
        disk_bytes=disk_bytes,
        action=partial(space.extract, reading, sites),
    )


def _is_taught(space: Workspace, model: str, condition: Condition) -> bool:
    assert condition.teaching
    has_lessons = space.datasets.are_written([condition.teaching.teach])
    return has_lessons and Tuned.read(space.adapter_folder(model, condition)) is not None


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
        for trial in trials:
            check_calibration_stores(trial)
        train_probes(space, [each for trial in trials for each in trial.planned])

    missing = len(untrained([each for trial in trials for each in trial.planned])) if has_stores else None
    return Step(description=f"{trials[0].model}: fit {missing or 'the'} probes", done=missing == 0, action=fit)


def _classifier_steps(trial: Trial, has_stores: bool) -> Iterator[Step]:
    def train(method: str) -> None:
        trial.classifiers[method].train()

    settings = trial.experiment.classifier
    for method in dict.fromkeys(settings.methods if settings else ()):
        yield Step(
            description=f"{trial.model}: train the {method} classifier",
            done=has_stores and trial.classifiers[method].is_trained(),
            action=partial(train, method),
        )
