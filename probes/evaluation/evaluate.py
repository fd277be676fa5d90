"""`probes eval`: name the probes, score the stores, and write the report. A study calls the same function."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from actcache import Store, UserError, Workers
from actcache.settings import check_choice, layers_text
from actcache.support import settings_from
from actcache.workers import using
from probes.bank.scoring import score_store
from probes.core import OutputFolder, Probe, Probes, Target, csv_bytes, load
from probes.core.guard import is_deployable, probes_to_deploy, validation_loss
from probes.evaluation.config import EvalSettings
from probes.evaluation.datasets import EvalSet, Examiner, ScoreWith, SetSource, with_seen
from probes.labels import overlap_warnings
from probes.labels.views import check_column
from probes.report.page import report_files
from probes.report.text import markdown
from probes.results import AVERAGE, Detector, Results, Scored

RECORD = "report.json"
TABLES = ("metrics", "scores", "summary", "differences", "breakdowns", "by_length")


def evaluate(
    probes: Probes,
    stores: SetSource | Sequence[SetSource],
    out: str | os.PathLike | None = None,
    *,
    positives: SetSource | None = None,
    averages: Mapping[str, Sequence[str]] | None = None,
    others: Sequence[Detector] = (),
    score_with: ScoreWith | None = None,
    notes: Sequence[str] = (),
    workers: Workers | int | None = None,
    **settings: Any,
) -> Results:
    """Every probe's metrics on every store. With `out`, the report is written to that folder.

    Args:
        probes: A run, a probe file, a `Probe`, or a list of these.
        stores: One store or several. An `EvalSet` can stand for a store.
        positives: Lends its positives to each store that has none.
        averages: Named groups of datasets to average. The first stands for all the data. By default there is one.
        others: Detectors that are not probes. Each `EvalSet` brings their scores.
        score_with: Scores some probes on a store in place of `score_store`, such as from a cache.
        notes: Sentences for the report on where the data came from.
        settings: The fields of `EvalSettings`.
    """
    chosen = settings_from(EvalSettings, settings)
    loaded = load(probes)
    sets = _eval_sets(stores, positives)
    _check_names(sets, averages, chosen.columns)
    if out is not None:
        OutputFolder(out, RECORD).check([*(f"{table}.csv" for table in TABLES), "report.md", "report.html"])

    detectors = [*_side_by_side(detectors_of(loaded)), *others]
    if chosen.min_recall is not None and not any(each.is_chosen and each.threshold is not None for each in detectors):
        raise UserError("--min-recall needs a streaming probe with a threshold. Set one with probes calibrate.")
    with using(workers) as pool:
        examiner = Examiner(
            detectors=detectors,
            settings=chosen,
            score_with=score_with or partial(score_store, device=chosen.device, workers=pool),
        )
        datasets = examiner.examine(sets)
    results = results_of(detectors, datasets, chosen, notes, averages=averages)
    if out is not None:
        write_report(results, out)
    return results


def results_of(
    detectors: Sequence[Detector], datasets: Sequence[Scored], settings: EvalSettings, notes: Sequence[str], **more: Any
) -> Results:
    """Results that warn of any rows that the probes have met. `more` are further fields of `Results`."""
    results = Results(
        detectors=detectors,
        datasets=[with_seen(dataset, detectors) for dataset in datasets],
        by=settings.columns,
        min_recall=settings.min_recall,
        data_notes=[*notes, *_label_notes(settings)],
        device=settings.device,
        **more,
    )
    warnings = results.review.overlap_warnings if results.review else []
    if results.ranks_probes:
        probes = [detector.probe for detector in detectors if detector.probe]
        warnings = overlap_warnings(probes, [store for dataset in datasets for store in dataset.stores]) + warnings
    results.warnings = warnings
    return results


def _eval_sets(stores: SetSource | Sequence[SetSource], positives: SetSource | None) -> list[EvalSet]:
    sources = [stores] if isinstance(stores, str | os.PathLike | Store | EvalSet) else stores
    sets = [EvalSet.of(source) for source in sources]
    if not sets:
        raise UserError("No store was given. Name one that actcache extract wrote.")
    if positives is None:
        return sets
    lender = EvalSet.of(positives)
    return [replace(each, lender=each.lender or lender) for each in sets]


def _check_names(sets: Sequence[EvalSet], averages: Mapping[str, Sequence[str]] | None, by: Sequence[str]) -> None:
    datasets = [each.name for each in sets]
    names = [*datasets, *([AVERAGE] if averages is None else averages)]
    if len(set(names)) < len(names):
        raise UserError(f"The name {max(names, key=names.count)} would stand for two datasets. Rename one store.")
    for members in (averages or {}).values():
        for member in members:
            check_choice("dataset to average", member, datasets)
    for column in by:
        check_column([each.rows for each in sets], column)


def _label_notes(settings: EvalSettings) -> list[str]:
    target = settings.applied_to(Target())
    column = [f"The labels are read from the column {target.column}."] if target.column else []
    values = [f"Rows labelled {' or '.join(target.positive)} are the positives."] if target.positive else []
    return column + values


def write_report(results: Results, out: str | os.PathLike, extra_files: Mapping[str, bytes] | None = None) -> None:
    """Replace the report in the folder `out`. Its old and new files are never there together."""
    files = dict(extra_files or {})
    for name in TABLES:
        frame = getattr(results.frames, name)
        if not frame.empty:
            files[f"{name}.csv"] = csv_bytes(frame)
    files["report.md"] = markdown(results).encode()
    files.update(report_files(results))
    OutputFolder(out, RECORD).replace_all(files)


def _family(probe: Probe) -> str:
    if probe.target.left_out is None:
        return probe.variant
    column, value = probe.target.left_out
    return f"{probe.variant} without {column}={value}"


def _kind(probe: Probe) -> tuple:
    """Equal for probes that differ at most in their seed and layers."""
    return probe.run, _family(probe), probe.features.site, probe.target.category


def _in_layer_sweeps(probes: Sequence[Probe]) -> set[Probe]:
    """The probes that are beside others of their kind on other layers."""
    layer_sets: dict[tuple, set[tuple[int, ...]]] = {}
    for probe in probes:
        layer_sets.setdefault(_kind(probe), set()).add(probe.features.layers)
    return {probe for probe in probes if len(layer_sets[_kind(probe)]) > 1}


def _is_renamed(probe: Probe) -> bool:
    return f"seed{probe.seed}" not in probe.name


def _variant_names(probes: Sequence[Probe], swept: set[Probe]) -> list[str]:
    """Seeds of one variant share a name. A probe that the user renamed, or that has a twin, goes by its own."""
    renamed = {probe for probe in probes if len(probes) > 1 and _is_renamed(probe)}
    copies = Counter((_kind(probe), probe.features.layers, probe.seed) for probe in probes if probe not in renamed)
    with_twins = {(kind, layers) for (kind, layers, _seed), count in copies.items() if count > 1}
    names = []
    for probe in probes:
        layers = probe.features.layers
        if probe in renamed:
            names.append(probe.name)
        elif (_kind(probe), layers) in with_twins:
            names.append(probe.name.replace(f"-seed{probe.seed}", ""))
        else:
            name = f"{probe.run}/{_family(probe)}" if probe.run else _family(probe)
            if probe in swept:
                name += f" layer {layers[0]}" if len(layers) == 1 else f" layers {layers_text(layers)}"
            names.append(name)
    return names


def _best_guard(probes: Sequence[Probe]) -> list[Probe]:
    """The best deployable probes in validation, one for each category: of the calibrated ones, if there are any."""
    deployable = [probe for probe in probes if is_deployable(probe)]
    calibrated = [probe for probe in deployable if probe.calibration]
    guards: dict[str | None, list[Probe]] = {}
    for probe in calibrated:
        guards.setdefault((probe.calibration or {}).get("guard"), []).append(probe)
    if guards and None not in guards:  # probes whose thresholds were set together stay together
        return min(guards.values(), key=lambda members: (-len(members), sum(map(validation_loss, members))))
    return probes_to_deploy(calibrated or deployable)


def _chosen(probes: Sequence[Probe]) -> set[Probe]:
    """The probes to deploy, of each run."""
    chosen = set()
    for run in {probe.run for probe in probes}:
        chosen.update(_best_guard([probe for probe in probes if probe.run == run]))
    return chosen


def detectors_of(probes: Sequence[Probe]) -> list[Detector]:
    swept = _in_layer_sweeps(probes)
    chosen = _chosen(probes)
    detectors = []
    for probe, variant in zip(probes, _variant_names(probes, swept), strict=True):
        layers = probe.features.layers
        detector = Detector(
            name=probe.name,
            variant=variant,
            aggregator=probe.aggregator.name,
            site=probe.features.site,
            seed=probe.seed,
            streaming=probe.aggregator.streaming,
            parameters=probe.weight.numel() + probe.bias.numel() + probe.head.numel(),
            threshold=probe.threshold,
            category=probe.target.category or "",
            run=probe.run,
            family=_family(probe),
            layer=layers[0] if probe in swept and len(layers) == 1 else None,
            is_chosen=probe in chosen,
            probe=probe,
        )
        detectors.append(detector)
    return detectors


def _side_by_side(detectors: list[Detector]) -> list[Detector]:
    """Two calibrated guards, or more that the user has named, are compared as the guards of several runs are."""
    guards: dict[str, list[Detector]] = {}
    for detector in detectors:
        probe = detector.probe
        if not (probe and probe.calibration and is_deployable(probe)) or probe.run:
            return detectors
        guards.setdefault(probe.calibration.get("guard") or probe.name, []).append(detector)
    categories = {frozenset(member.category for member in members) for members in guards.values()}
    are_named = all(_is_renamed(detector.probe) for detector in detectors if detector.probe)
    if len(categories) > 1 or len(guards) == 1 or (len(guards) > 2 and not are_named):
        return detectors
    return [replace(member, run=members[0].name, is_chosen=True) for members in guards.values() for member in members]
