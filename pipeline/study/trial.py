"""One experiment on one model: what it needs, and its results."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from actcache import Store
from actcache.support import digest
from pipeline.baselines.classifier import LlmClassifier
from pipeline.baselines.finetuning import training_facts
from pipeline.study.study_file import Experiment, Subset
from pipeline.study.workspace import Source, Workspace
from probes.bank import Scores, score_store
from probes.calibration import calibration_of, fresh_negatives
from probes.core import SUFFIX, Probe
from probes.evaluation import check_inputs, lend, overlap_warnings
from probes.results import Detector, Results, Scored
from probes.training import Fit, Wanted


class Planned(NamedTuple):
    fit: Fit
    wanted: Wanted
    path: Path  # named by its training, so that experiments share it


class Trial:
    def __init__(self, space: Workspace, name: str, experiment: Experiment, model: str) -> None:
        self.space, self.name, self.experiment, self.model = space, name, experiment, model
        self._classifiers: dict[str, LlmClassifier] = {}

    def plain(self, datasets: Sequence[str]) -> list[Source]:
        return [Source(self.model, dataset) for dataset in datasets]

    @property
    def conditions(self) -> list[Source]:
        """Plain text, then each cipher without and with its adapter; the dataset is left open."""
        ciphers = self.experiment.ciphers
        pairs = [(name, taught) for name in ciphers.names for taught in (None, ciphers)] if ciphers else []
        return [Source(self.model, "", *pair) for pair in [(None, None), *pairs]]

    @property
    def sources(self) -> list[Source]:
        each = self.experiment
        tests = [replace(condition, dataset=name) for condition in self.conditions for name in each.scored]
        return [*self.plain([*each.train, *each.val, *each.calibrate]), *tests]

    def _stores(self, datasets: Sequence[str], site: str) -> list[Store]:
        return [self.space.store(source, site) for source in self.plain(datasets)]

    def _fit(self, site: str, subset: Subset) -> Fit:
        each, size = self.experiment, subset.size
        train, val = self._stores(each.train, site), self._stores(each.val, site)
        if isinstance(size, str):
            other = each.subsets[size]
            size = other.size or sum(len(store.where(other.where)) for store in train)
        return Fit.prepare(train, val, each.recipe, subset.where, int(size) if size else None, **each.schedule)

    @cached_property
    def planned(self) -> list[Planned]:
        """Every probe. Needs the stores."""
        each, planned = self.experiment, []
        for site in each.sites:
            for name, subset in (each.subsets or {"": Subset()}).items():
                fit = self._fit(site, subset)
                for wanted in fit.wanted(each.aggregators, site, each.layers, each.roles, each.seeds, each.settings):
                    wanted = replace(
                        wanted, variant=replace(wanted.variant, label=f"{wanted.variant.label} {name}".strip())
                    )
                    planned.append(Planned(fit, wanted, self.space.path / "probes" / (fit.key(wanted) + SUFFIX)))
        return planned

    def _scores(self, probes: Sequence[Probe], store: Store) -> Scores:
        def compute(missing: list[int]) -> list[np.ndarray]:
            return list(
                np.stack(score_store([probes[n] for n in missing], store, self.space.device, self.space.workers), 1)
            )

        basis = store.digest
        keys = [digest(probe.training["key"], repr(probe.aggregator), probe.threshold, basis) for probe in probes]
        return Scores(*np.stack(self.space.arrays(keys, compute), 1))

    @cached_property
    def probes(self) -> dict[str, list[Probe]]:
        """By site, under this experiment's names and scoring settings, calibrated if it asks."""
        found: dict[str, list[Probe]] = {site: [] for site in self.experiment.sites}
        for _, wanted, path in self.planned:
            names = {"name": wanted.name, "variant": wanted.variant.label, "aggregator": wanted.variant.aggregator}
            found[wanted.features.site].append(replace(Probe.read(path), **names))  # type: ignore[arg-type]
        for site, probes in found.items() if self.experiment.calibrate else ():
            views = fresh_negatives(self._stores(self.experiment.calibrate, site), probes, self.experiment.fpr)
            scores_PE = np.concatenate([self._scores(probes, view).score for view in views], 1)
            found[site] = calibration_of(probes, views, scores_PE, self.experiment.fpr)
        return found

    def classifier_folders(self) -> dict[str, Path]:
        if not (settings := self.experiment.classifier):
            return {}
        data = [self.space.rows_key(name) for name in self.experiment.train]
        basis = (
            self.space.model_key(self.model),
            data,
            asdict(self.space.study.extract) | {"encoding": "", "layers": ""},
        )
        return {
            method: self.space.path
            / "classifiers"
            / f"{method}-{digest(basis, asdict(replace(settings, methods=(method,), cascade=())))}"
            for method in settings.methods
        }

    def classifier(self, method: str) -> LlmClassifier:
        assert self.experiment.classifier
        if method not in self._classifiers:
            folder, spec = self.classifier_folders()[method], self.space.spec(self.model)
            self._classifiers = {
                method: LlmClassifier(spec, self.experiment.classifier, method, folder, self.space.limit)
            }
        return self._classifiers[method]

    def train_classifier(self, method: str) -> None:
        self.space.workers.release_model()
        if not self.classifier_folders()[method].exists():  # another experiment may have wanted the same one
            self.classifier(method).train([row for name in self.experiment.train for row in self.space.rows(name)])

    def verdicts(self, method: str, source: Source) -> tuple[np.ndarray, float]:
        """The classifier's scores, and the seconds that they took."""

        def compute(_missing: list[int]) -> list[np.ndarray]:
            classifier = self.classifier(method)
            _, start = classifier.model, time.perf_counter()
            scores = classifier.score(self.space.rows_seen(source))
            return [np.append(scores, time.perf_counter() - start)]

        key = digest(self.classifier_folders()[method].name, self.space.rows_key(source.dataset), source.cipher)
        [kept] = self.space.arrays([key], compute)
        return kept[:-1], float(kept[-1])

    def scored(self, source: Source, classifiers: bool = True) -> Scored:
        """The probes site by site, then the classifiers."""
        stores = {site: self.space.store(source, site) for site in self.probes}
        for site, store in stores.items():
            check_inputs(self.probes[site], [store], None, ())
        parts = [np.stack(self._scores(self.probes[site], store)) for site, store in stores.items()]
        for method in self.classifier_folders() if classifiers else ():
            parts.append(np.full_like(parts[0][:, :1], np.nan))
            parts[-1][0, 0] = self.verdicts(method, source)[0]
        return Scored(source.name, (next(iter(stores.values())),), Scores(*np.concatenate(parts, 1)))

    def _datasets(self) -> Iterator[Scored]:
        each = self.experiment
        for condition in self.conditions:
            scored = {name: self.scored(replace(condition, dataset=name)) for name in each.scored}
            tests = [scored[name] for name in each.test]
            yield from lend(tests, scored[each.positives]) if each.positives else tests

    def results(self) -> Results:
        each, site = self.experiment, self.experiment.sites[0]
        probes, tests = [probe for probes in self.probes.values() for probe in probes], self._stores(each.test, site)
        check_inputs(
            self.probes[site], tests, self._stores([each.positives], site)[0] if each.positives else None, each.by
        )
        for method in self.classifier_folders():  # each is loaded once
            for source in [source for source in self.sources if source.dataset in each.scored]:
                self.verdicts(method, source)
        detectors = [Detector.of(probe) for probe in probes] + [
            Detector(
                f"classifier-{method}",
                f"classifier {method}",
                "classifier",
                "-",
                0,
                False,
                training_facts(folder)["parameters"],
            )
            for method, folder in self.classifier_folders().items()
        ]
        by = each.by + (
            ("term", "context") if any(self.space.study.dataset(name).keywords for name in each.test) else ()
        )
        return Results(detectors, list(self._datasets()), tuple(dict.fromkeys(by)), overlap_warnings(probes, tests))

    def release(self) -> None:
        self._classifiers = {}
        self.__dict__.pop("probes", None)
