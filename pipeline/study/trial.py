"""A trial: one experiment on one model. It evaluates and calibrates with the commands' own functions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from actcache import Store
from pipeline.study.classifiers import StudyClassifier, Verdicts
from pipeline.study.readings import Condition, Reading, conditions_of, readings_of
from pipeline.study.scores import ScoreCache
from pipeline.study.stores import StudyStores
from pipeline.study.training import PlannedProbe, plan_probes
from pipeline.study.workspace import Workspace
from probes.calibration import calibrate
from probes.core import Probe, Target, pick_sites
from probes.evaluation import EvalSet, evaluate
from probes.labels import joined_labels
from probes.results import AVERAGE, Results

KEYWORD_COLUMNS = ("term", "context")


class Trial:
    def __init__(self, space: Workspace, stores: StudyStores, *, name: str, model: str) -> None:
        self.space = space
        self.stores = stores
        self.name = name
        self.model = model
        self.experiment = space.study.experiments[name]
        self.sites = pick_sites(self.experiment.sites)
        self.readings = readings_of(self.experiment, model)
        self.scores = ScoreCache(space)

    def plain_stores(self, datasets: Sequence[str], site: str) -> list[Store]:
        return [self.stores.open(Reading(self.model, dataset), site) for dataset in datasets]

    @cached_property
    def planned(self) -> list[PlannedProbe]:
        """Every probe. The stores must be finished."""
        planned = []
        for site in self.sites:
            train = self.plain_stores(self.experiment.train, site)
            val = self.plain_stores(self.experiment.val, site)
            planned += plan_probes(self.space, self.experiment, site=site, train=train, val=val)
        return planned

    @cached_property
    def probes(self) -> list[Probe]:
        """The trained probes, calibrated if the experiment asks. Their twins for `hold_out` are not among them."""
        probes = []
        for site in self.sites:
            planned = [each for each in self.planned if each.wanted.features.site == site]
            of_site = [each.read() for each in planned if each.wanted.target.left_out is None]
            if self.experiment.calibrate:
                benign = self.plain_stores(self.experiment.calibrate, site)
                scorer = partial(self.scores.score, prompts_only=self.experiment.judges_prompts_only)
                of_site = calibrate(of_site, benign, scorer=scorer, **self.experiment.calibration_settings)
            probes += of_site
        return probes

    @cached_property
    def classifiers(self) -> dict[str, StudyClassifier]:
        """By method. The stores must be finished, since the labels come from them."""
        settings = self.experiment.classifier
        if settings is None:
            return {}
        rows = [row for dataset in self.experiment.train for row in self.space.datasets.rows(dataset)]
        stores = self.plain_stores(self.experiment.train, self.sites[0])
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
        readings = [reading for reading in self.readings if reading.dataset in self.experiment.scored]
        return {each.detector.name: each.verdicts(readings, self.scores) for each in self.classifiers.values()}

    @cached_property
    def results(self) -> Results:
        experiment = self.experiment
        sets = [each for condition in conditions_of(experiment) for each in self._test_sets(condition)]
        has_keywords = any(self.space.study.datasets[name].keywords for name in experiment.test)
        return evaluate(
            self.probes,
            sets,
            others=[each.detector for each in self.classifiers.values()],
            averages=self._averages(),
            by=experiment.by + KEYWORD_COLUMNS if has_keywords else experiment.by,
            label_column=experiment.fit.label_column,
            positive=experiment.fit.positive,
            score_with=self.scores.score,
            device=self.space.resources.device,
        )

    def validation_results(self) -> Results:
        """The probes alone, on the validation data."""
        readings = [Reading(self.model, dataset) for dataset in self.experiment.val]
        sets = [EvalSet(name=reading.name, stores=self._stores_of(reading)) for reading in readings]
        return evaluate(
            self.probes, sets, averages={}, score_with=self.scores.score, device=self.space.resources.device
        )

    def _stores_of(self, reading: Reading) -> list[Store]:
        return [self.stores.open(reading, site) for site in self.sites]

    def _test_sets(self, condition: Condition) -> list[EvalSet]:
        """Under a cipher, the borrowed positives are enciphered too."""
        sets = {}
        for dataset in self.experiment.scored:
            reading = Reading(self.model, dataset, condition)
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
