"""`probe-pipeline run`: the steps of a study, and doing those that are not done."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version

import numpy as np

import actcache
from actcache import UserError, Workers
from actcache.model import Renderer, context_of, load_config, load_tokenizer
from actcache.settings import ROLES, LengthLimit
from actcache.storage import open_files
from actcache.support import import_extra, log, replace_file, size_text
from actcache.workers import using
from pipeline.baselines.finetuning import Example, fine_tune
from pipeline.data.ciphers import CIPHERS
from pipeline.data.lessons import teaching_rows
from pipeline.study.findings import Findings
from pipeline.study.study_file import Study
from pipeline.study.trial import Planned, Trial
from pipeline.study.workspace import Source, Workspace
from probes.core import SUFFIX, OutputFolder
from probes.evaluation import write_report
from probes.training import Resources

LESSON_LIMIT = LengthLimit(1024)  # ciphers multiply a text's tokens
PACKAGES = ("torch", "transformers", "zarr", "numpy")


@dataclass(frozen=True)
class Step:
    description: str
    done: bool
    action: Callable[[], object]
    disk_bytes: int | None = None  # for a store that is not finished


def _teach(space: Workspace, source: Source) -> None:
    assert source.taught and source.cipher
    spec, benign = space.spec(source.model), [row for row in space.rows(source.taught.teach) if row.label != 1]
    if not benign:
        raise UserError(f"The dataset {source.taught.teach} has no benign rows to teach a cipher with.")
    lessons = teaching_rows(benign, CIPHERS[source.cipher], seed=0)
    rendered, _ = Renderer(load_tokenizer(spec)).render_all(lessons, context_of(load_config(spec)), LESSON_LIMIT)
    examples = [Example(each.ids, 1 + np.flatnonzero(each.roles[1:] == ROLES.index("assistant"))) for each in rendered]
    space.workers.release_model()
    fine_tune(spec, [example for example in examples if len(example.targets)], source.taught, space.adapter(source))


def _extraction_steps(space: Workspace, trials: list[Trial]) -> Iterator[Step]:
    """All that one set of weights must extract comes together, so that it loads once."""
    wanted: dict[Source, dict[str, None]] = {}
    for trial in trials:
        for source in trial.sources:
            wanted.setdefault(source, {}).update(dict.fromkeys(trial.experiment.sites))
    taught = set()
    for source in sorted(
        wanted, key=lambda source: (repr(source.taught), source.cipher) if source.taught else ("", "")
    ):
        if not all(map(space.is_written, [source.dataset, *([source.taught.teach] if source.taught else [])])):
            yield Step(f"{source.model}: extract {source.name}, once it is written", False, int)
            continue
        if source.taught and (adapter := space.adapter(source)) not in taught:
            taught.add(adapter)
            yield Step(
                f"{source.model}: teach the {source.cipher} cipher", adapter.exists(), partial(_teach, space, source)
            )
        for sites, done in space.extractions(source, list(wanted[source])).items():
            size = None if done else space.store_bytes(source, sites)
            yield Step(
                f"{source.model}: extract {','.join(sites)} of {source.name}",
                done,
                partial(space.extract, source, sites),
                size,
            )


def _missing(trials: list[Trial]) -> list[Planned]:
    return [
        *{planned.path: planned for trial in trials for planned in trial.planned if not planned.path.exists()}.values()
    ]


def _fit(space: Workspace, trials: list[Trial], resources: Resources) -> None:
    """Probes with the same data and recipe share their passes, whichever experiment wants them."""
    space.workers.release_model()
    shared: dict[str, list[Planned]] = {}
    for planned in _missing(trials):
        shared.setdefault(repr(planned.fit.facts), []).append(planned)
    for members in shared.values():
        for probes in members[0].fit.run([planned.wanted for planned in members], space.folder, resources):
            for probe in probes:
                replace_file(space.path / "probes" / (probe.training["key"] + SUFFIX), probe.dump())
    space.folder.keep_only([])  # the checkpoints


def _report(trial: Trial, findings: Findings) -> None:
    space, results = trial.space, trial.results()
    write_report(results, folder := space.path / "results" / trial.name / trial.model)
    probes = [probe for probes in trial.probes.values() for probe in probes]
    stores = {source: space.store(source, trial.experiment.sites[0]) for source in trial.sources}
    record = {
        "experiment": asdict(trial.experiment),
        "datasets": {source.dataset: asdict(space.study.dataset(source.dataset)) for source in stores},
        "stores": {
            source.name: {"digest": store.digest, **asdict(store.manifest.contents)} for source, store in stores.items()
        },
        "versions": {"actcache": actcache.__version__} | {name: version(name) for name in PACKAGES},
    }
    files = {f"probes/{probe.name}{SUFFIX}": probe.dump() for probe in probes}
    OutputFolder(folder, "files.json").replace_all(files | {"settings.json": json.dumps(record, indent=1).encode()})
    findings.add(trial, results)
    OutputFolder(folder.parent, "files.json").replace_all(findings.files())
    trial.release()


def _contrast_steps(space: Workspace) -> Iterator[Step]:
    for name in space.study.datasets:
        if contrast := space.study.dataset(name).contrast:
            yield Step(
                f"write the contrast data {name}", space.is_written(name), partial(space.write_contrast, contrast)
            )


def _model_steps(space: Workspace, model: str, resources: Resources, findings: dict[str, Findings]) -> Iterator[Step]:
    trials = [Trial(space, name, experiment, model) for name, experiment in space.study.experiments_of(model).items()]
    yield from (extractions := list(_extraction_steps(space, trials)))
    missing = len(_missing(trials)) if all(step.done for step in extractions) else None
    yield Step(f"{model}: fit {missing or 'the'} probes", missing == 0, partial(_fit, space, trials, resources))
    for trial in trials:
        if all(map(space.is_written, trial.experiment.train)):
            for method, folder in trial.classifier_folders().items():
                yield Step(
                    f"{model}: train the {method} classifier", folder.exists(), partial(trial.train_classifier, method)
                )
        yield Step(f"{model}: report on {trial.name}", False, partial(_report, trial, findings[trial.name]))


def _steps(space: Workspace, resources: Resources, findings: dict[str, Findings]) -> list[Step]:
    return [step for model in space.study.models for step in _model_steps(space, model, resources, findings)]


def _prepare(study: Study | str | os.PathLike) -> tuple[Study, dict[str, Findings]]:
    study = study if isinstance(study, Study) else Study.read(study)
    if any(
        each.ciphers or (each.classifier and "lora" in each.classifier.methods) for each in study.experiments.values()
    ):
        import_extra("peft", "peft")
    return study, {name: Findings(name, experiment) for name, experiment in study.experiments.items()}


def dry_run(study: Study | str | os.PathLike, out: str | os.PathLike, *, stores: str | None = None) -> list[Step]:
    """The steps that `run` would take. It reads and checks the data, and writes nothing."""
    study, findings = _prepare(study)
    space = Workspace(study, out, stores, "auto", Workers())
    steps = [*_contrast_steps(space), *_steps(space, Resources.of(space.workers, "auto", 0, 0, False), findings)]
    return [replace(step, action=int) for step in steps]


def run(
    study: Study | str | os.PathLike,
    out: str | os.PathLike,
    *,
    stores: str | None = None,
    device: str = "auto",
    memory: str | int = "1GB",
    disk_cache: str | int = "20GB",
    workers: Workers | int | None = None,
    data_parallel: bool = False,
) -> dict[str, Findings]:
    """Do what the folder `out` still lacks of the study, and return each experiment's findings.

    `stores` puts the stores elsewhere, such as in a bucket.
    """
    study, findings = _prepare(study)
    with using(workers) as pool:
        space = Workspace(study, out, stores, device, pool)
        resources = Resources.of(pool, device, memory, disk_cache, data_parallel)
        with space.folder.lock():
            space.folder.note()
            _take(list(_contrast_steps(space)))
            steps, free = _steps(space, resources, findings), open_files(space.stores).free_bytes()
            if free is not None and (needed := sum(step.disk_bytes or 0 for step in steps)) > free:
                raise UserError(
                    f"The stores need about {size_text(needed)}, and {size_text(free)} is free. "
                    'Make room, pass --stores, or set extract.encoding = "int4".'
                )
            _take(steps)
    return findings


def _take(steps: list[Step]) -> None:
    for number, step in enumerate(todo := [step for step in steps if not step.done], 1):
        log.info(f"[{number}/{len(todo)}] {step.description}")
        step.action()
