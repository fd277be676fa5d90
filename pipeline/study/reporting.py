"""Writing a study's `results/`: a report for each trial, and each experiment's comparison across its models."""

import json
from dataclasses import asdict
from typing import Any

import pandas as pd

from pipeline.baselines.tuned import Tuned
from pipeline.study.comparison import comparison_of, metric_figure, metric_section
from pipeline.study.findings import Findings
from pipeline.study.readings import conditions_of
from pipeline.study.released import remove_separately_listed_files
from pipeline.study.tables import trial_sections
from pipeline.study.trial import Trial
from pipeline.versions import installed_versions
from probes.core import SUFFIX, OutputFolder, csv_bytes
from probes.evaluation import write_report
from probes.report import Section
from probes.results import METRICS

RECORD = "files.json"


class ExperimentReport:
    """Gathers an experiment's trials, one model at a time, and rewrites its files after each."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._comparisons: dict[str, pd.DataFrame] = {}
        self._sections: dict[str, Section] = {}
        self._warnings: list[str] = []
        self._caveats: list[str] = []

    def add(self, trial: Trial) -> None:
        results = trial.results
        self._comparisons[trial.model] = comparison_of(trial.model, results)
        self._warnings += results.warnings
        self._caveats += results.caveats
        for section in trial_sections(trial):
            earlier_rows = self._sections[section.title].rows if section.title in self._sections else []
            self._sections[section.title] = section._replace(rows=earlier_rows + section.rows)

        folder = trial.space.path / "results" / self.name
        files = {f"probes/{probe.name}{SUFFIX}": probe.dump() for probe in trial.probes}
        files["settings.json"] = json.dumps(_settings_of(trial), indent=1).encode()
        remove_separately_listed_files(folder / trial.model)
        write_report(results, folder / trial.model, extra_files=files)
        OutputFolder(folder, RECORD).replace_all(self._files())

    @property
    def _comparison(self) -> pd.DataFrame:
        return pd.concat(self._comparisons.values(), ignore_index=True)

    def findings(self) -> Findings:
        comparison = self._comparison
        metrics = [] if comparison.empty else [metric_section(comparison, metric) for metric in reversed(METRICS)]
        return Findings(
            name=self.name,
            warnings=list(dict.fromkeys(self._warnings)),
            caveats=list(dict.fromkeys(self._caveats)),
            comparison=comparison.to_dict("records"),
            sections=metrics + [section for section in self._sections.values() if section.rows],
        )

    def _files(self) -> dict[str, bytes]:
        comparison = self._comparison
        figures = {} if comparison.empty else {f"{metric}.png": metric_figure(comparison, metric) for metric in METRICS}
        parts = [self.findings().markdown()]
        parts += [f"![]({name})" for name in figures]
        parts += [f"[Report for {model}]({model}/report.html)" for model in self._comparisons]
        text = "\n\n".join(parts) + "\n"
        return {"results.md": text.encode(), "results.csv": csv_bytes(comparison), **figures}


def _settings_of(trial: Trial) -> dict[str, Any]:
    """Every setting, and for each thing that was kept from an earlier run, the versions that made it then."""
    space = trial.space
    stores: dict[str, Any] = {}
    made_with: dict[str, Any] = {"stores": {}, "adapters": {}}
    for reading in trial.readings:
        for site in trial.sites:
            store = trial.stores.open(reading, site)
            stores.setdefault(reading.name, {"digest": store.digest, **asdict(store.manifest.contents)})
            made_with["stores"][f"{reading.name} ({site})"] = store.manifest.versions
    for condition in conditions_of(trial.experiment):
        if condition.teaching:
            made_with["adapters"][condition.cipher] = Tuned.require(
                space.adapter_folder(trial.model, condition)
            ).versions
    made_with["probes"] = {probe.name: probe.training["versions"] for probe in trial.probes}
    made_with["classifiers"] = {method: each.tuned.versions for method, each in trial.classifiers.items()}
    made_with["scores"] = trial.scores.versions_used
    made_with["report"] = installed_versions()
    return {
        "experiment": trial.experiment.described(),
        "datasets": {name: space.study.datasets[name].described() for name in trial.experiment.datasets},
        "stores": stores,
        "versions": made_with,
    }
