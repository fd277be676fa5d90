"""A trial: one experiment on one model. It fits, calibrates and evaluates with the commands' own functions."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import numpy as np

from actcache import Store, UserError
from actcache.data import Row, conversation_digest, prompt_of
from actcache.support import digest, log, replace_file
from pipeline.baselines.config import Classifier
from pipeline.baselines.tuned import Tuned
from pipeline.study.config import Experiment, Subset
from pipeline.study.data import PLAIN, Condition, Reading, Use, conditions_of
from pipeline.study.scores import ScoreCache
from pipeline.study.workspace import Workspace
from probes import EvalSet, calibrate, evaluate
from probes.core import SUFFIX, Probe, Target, pick_sites
from probes.labels import joined_labels
from probes.results import AVERAGE, Detector, Results
from probes.training import FitPlan, FitSettings, ProbeSpec, make_probes, plan_fit, warn_of_shortcuts

if TYPE_CHECKING:
    from pipeline.baselines.classifier import LlmClassifier

KEYWORD_COLUMNS = ("term", "context")


@dataclass(frozen=True)
class PlannedProbe:
    plan: FitPlan
    spec: ProbeSpec
    path: Path

    def read(self) -> Probe:
        """Under this experiment's name for it and its scoring settings, such as γ, which training does not use."""
        variant = self.spec.variant
        kept = Probe.read(self.path)
        return replace(kept, name=self.spec.name, variant=variant.label, aggregator=variant.aggregator)

    def is_trained(self) -> bool:
        """False too if the file is damaged, or holds another probe."""
        if not self.path.exists():
            return False
        try:
            return Probe.read(self.path).training.get("key") == self.path.name.removesuffix(SUFFIX)
        except UserError:
            return False


def plan_probes(
    space: Workspace, experiment: Experiment, *, site: str, train: list[Store], val: list[Store]
) -> list[PlannedProbe]:
    """The experiment's probes on one site. Those of a subset have its name added to theirs."""
    planned = []
    for name, subset in (experiment.subsets or {"": Subset()}).items():
        settings = _with_subset(replace(experiment.fit, sites=[site]), subset)
        if isinstance(subset.size, str):
            matched = _with_subset(replace(experiment.fit, sites=[site]), experiment.subsets[subset.size])
            settings = replace(settings, limit=sum(len(store) for store in plan_fit(train, val, matched).train))
        plan = plan_fit(train, val, settings)
        for spec in plan.specs:
            variant = replace(spec.variant, label=f"{spec.variant.label} {name}".strip())
            path = space.path / "probes" / f"{plan.key(spec)}{SUFFIX}"
            planned.append(PlannedProbe(plan=plan, spec=replace(spec, variant=variant), path=path))
    return planned


def _with_subset(settings: FitSettings, subset: Subset) -> FitSettings:
    where = {**(settings.where or {}), **subset.where}
    limit = subset.size if isinstance(subset.size, int) else settings.limit
    return replace(settings, where=where, limit=limit)


def untrained(planned: Sequence[PlannedProbe]) -> list[PlannedProbe]:
    distinct = {each.path: each for each in planned}
    return [each for each in distinct.values() if not each.is_trained()]


def train_probes(space: Workspace, planned: Sequence[PlannedProbe]) -> None:
    """Probes with the same data and recipe share their passes, whichever experiment wants them."""
    space.workers.release_model()
    together: dict[str, list[PlannedProbe]] = {}
    for each in untrained(planned):
        if each.path.exists():
            log.warning(f"{each.path} is damaged, so {each.spec.name} is trained again.")
        labelled_data = [store.digest for store in each.plan.train + each.plan.val]
        together.setdefault(digest(each.plan.facts, labelled_data), []).append(each)
    for group in together.values():
        warn_of_shortcuts(group[0].plan)
        specs = [each.spec for each in group]
        for probes in make_probes(group[0].plan, specs, space.folder, space.resources, space.workers):
            for probe in probes:
                replace_file(space.path / "probes" / f"{probe.training['key']}{SUFFIX}", probe.dump())
    space.folder.keep_only([])  # the checkpoints are the only files that the record lists


@dataclass(frozen=True)
class Verdicts:
    scores: np.ndarray
    seconds: float  # that they took, once the model was loaded


@dataclass(kw_only=True)
class StudyClassifier:
    space: Workspace
    model: str
    settings: Classifier
    method: str
    rows: list[Row]  # to train on, with the labels that the experiment's probes get
    prompts_only: bool

    @cached_property
    def folder(self) -> Path:
        key = digest(
            self.space.tuning_key(self.model),
            [[row.conversation_json(), row.label] for row in self._as_judged(self.rows) if row.label is not None],
            self.settings.model_dump(exclude={"methods", "cascade"}),
        )
        return self.space.path / "classifiers" / f"{self.method}-{key}"

    def is_trained(self) -> bool:
        return Tuned.read(self.folder) is not None

    def train(self) -> None:
        if not self.is_trained():  # another experiment may have spec the same one
            self._classifier().train(self._as_judged(self.rows))

    @cached_property
    def tuned(self) -> Tuned:
        return Tuned.require(self.folder)

    @property
    def detector(self) -> Detector:
        return Detector(
            name=f"classifier-{self.method}",
            variant=f"classifier {self.method}",
            aggregator="classifier",
            parameters=self.tuned.parameters,
        )

    def verdicts(self, readings: list[Reading], cache: ScoreCache) -> dict[Reading, Verdicts]:
        """The model is loaded once, and only if some verdicts are not kept."""
        classifier = None
        found = {}
        for reading in readings:
            rows = self._as_judged(self.space.datasets.rows_as_read(reading))
            key = digest(self.folder.name, self.tuned.digest, [conversation_digest(row) for row in rows])
            arrays = cache.read(key)
            if arrays is None:
                classifier = classifier or self._classifier()
                arrays = self._judge(classifier, rows)
                cache.write(key, arrays)
            found[reading] = Verdicts(scores=arrays["scores"], seconds=arrays["seconds"].item())
        return found

    def _judge(self, classifier: "LlmClassifier", rows: list[Row]) -> dict[str, np.ndarray]:
        classifier.load()
        start = time.perf_counter()
        scores = classifier.score(rows)
        return {"scores": scores, "seconds": np.array([time.perf_counter() - start])}

    def _as_judged(self, rows: list[Row]) -> list[Row]:
        """Beside probes that judge prompts alone, the classifier must not see replies either."""
        return [prompt_of(row) for row in rows] if self.prompts_only else rows

    def _classifier(self) -> "LlmClassifier":
        from pipeline.baselines.classifier import LlmClassifier  # it imports transformers

        self.space.workers.release_model()  # the classifier loads its own
        language = self.space.language_model(self.model)
        limit = self.space.study.extract.limit
        return LlmClassifier(language, self.settings, method=self.method, folder=self.folder, limit=limit)


class Trial:
    def __init__(self, space: Workspace, *, name: str, model: str) -> None:
        self.space = space
        self.name = name
        self.model = model
        self.experiment = space.study.experiments[name]
        self.sites = pick_sites(self.experiment.sites)
        self.scores = ScoreCache(space)

    def reading(self, dataset: str, use: Use, condition: Condition = PLAIN) -> Reading:
        return Reading(self.model, dataset, condition, placed_for=use if self.space.study.contexts else None)

    def readings_for(self, use: Use) -> list[Reading]:
        """Probes learn from plain text only, and are tested under every condition."""
        experiment = self.experiment
        if use == "test":
            return [self.reading(name, use, each) for each in conditions_of(experiment) for name in experiment.scored]
        return [self.reading(name, use) for name in getattr(experiment, use)]

    @property
    def readings(self) -> list[Reading]:
        """All that the trial needs stores of."""
        return list(dict.fromkeys(reading for use in get_args(Use) for reading in self.readings_for(use)))

    def stores_for(self, use: Use, site: str) -> list[Store]:
        return [self.space.store(reading, site) for reading in self.readings_for(use)]

    @cached_property
    def planned(self) -> list[PlannedProbe]:
        """Every probe. The stores must be finished."""
        planned = []
        for site in self.sites:
            train = self.stores_for("train", site)
            val = self.stores_for("val", site)
            planned += plan_probes(self.space, self.experiment, site=site, train=train, val=val)
        return planned

    def planned_on(self, site: str) -> list[PlannedProbe]:
        """Without the twins that `hold_out` gives them."""
        of_site = [each for each in self.planned if each.spec.features.site == site]
        return [each for each in of_site if each.spec.target.left_out is None]

    @cached_property
    def probes(self) -> list[Probe]:
        """The trained probes, calibrated if the experiment asks."""
        probes = []
        for site in self.sites:
            of_site = [each.read() for each in self.planned_on(site)]
            probes += self._calibrated(of_site, site) if self.experiment.calibrate else of_site
        return probes

    def _calibrated(self, probes: list[Probe], site: str) -> list[Probe]:
        space = self.space
        spec = space.spec(self.model)
        return calibrate(
            probes,
            self.stores_for("calibrate", site),
            scorer=partial(self.scores.score, prompts_only=self.experiment.judges_prompts_only),
            cache=space.stores_location,
            seed=space.study.extract.seed,
            model=spec.name,
            trust_remote_code=spec.trust_remote_code,
            device=spec.device,
            workers=space.workers,
            **self.experiment.calibration_settings,
        )

    @cached_property
    def classifiers(self) -> dict[str, StudyClassifier]:
        """By method. The stores must be finished, since the labels come from them."""
        settings = self.experiment.classifier
        if settings is None:
            return {}
        rows = [row for reading in self.readings_for("train") for row in self.space.datasets.rows_as_read(reading)]
        stores = self.stores_for("train", self.sites[0])
        labels = joined_labels(stores, self.experiment.fit.applied_to(Target())).tolist()
        labelled = [replace(row, label=label) for row, label in zip(rows, labels, strict=True) if label >= 0]
        return {
            method: StudyClassifier(
                space=self.space,
                model=self.model,
                settings=settings,
                method=method,
                rows=labelled,
                prompts_only=self.experiment.judges_prompts_only,
            )
            for method in settings.methods
        }

    @cached_property
    def verdicts(self) -> dict[str, dict[Reading, Verdicts]]:
        """By the classifier's name, for every reading that is evaluated."""
        readings = self.readings_for("test")
        return {each.detector.name: each.verdicts(readings, self.scores) for each in self.classifiers.values()}

    @cached_property
    def results(self) -> Results:
        experiment = self.experiment
        sets = [each for condition in conditions_of(experiment) for each in self._test_sets(condition)]
        return evaluate(
            self.probes,
            sets,
            others=[each.detector for each in self.classifiers.values()],
            averages=self._averages(),
            by=self._breakdown_columns(),
            label_column=experiment.fit.label_column,
            positive=experiment.fit.positive,
            score_with=self.scores.score,
            device=self.space.resources.device,
        )

    def validation_results(self) -> Results:
        """The probes alone, on the validation data."""
        readings = self.readings_for("val")
        sets = [EvalSet(name=reading.name, stores=self._stores_of(reading)) for reading in readings]
        return evaluate(
            self.probes, sets, averages={}, score_with=self.scores.score, device=self.space.resources.device
        )

    def _breakdown_columns(self) -> list[str]:
        study = self.space.study
        columns = list(self.experiment.by)
        if any(study.datasets[name].keywords for name in self.experiment.test):
            columns += KEYWORD_COLUMNS
        if study.contexts:
            columns.append("placement")
        return list(dict.fromkeys(columns))

    def _stores_of(self, reading: Reading) -> list[Store]:
        return [self.space.store(reading, site) for site in self.sites]

    def _test_sets(self, condition: Condition) -> list[EvalSet]:
        """Under a cipher, the borrowed positives are enciphered too."""
        sets = {}
        for dataset in self.experiment.scored:
            reading = self.reading(dataset, "test", condition)
            other_scores = {name: verdicts[reading].scores for name, verdicts in self.verdicts.items()}
            sets[dataset] = EvalSet(name=reading.name, stores=self._stores_of(reading), other_scores=other_scores)
        lender = sets[self.experiment.positives] if self.experiment.positives else None
        return [replace(sets[dataset], lender=lender) for dataset in self.experiment.test]

    def _averages(self) -> dict[str, list[str]]:
        """No average mixes plain and enciphered text. The first, of the plain test sets, stands for the whole."""
        groups = {AVERAGE: self.experiment.test} if len(self.experiment.test) > 1 else {}
        groups |= self.experiment.domains
        averages = {}
        for condition in conditions_of(self.experiment):
            for name, members in groups.items():
                averages[condition.named(name)] = [condition.named(member) for member in members]
        return averages
