"""`probes eval`: score stores, and write the report."""

import os
from collections.abc import Sequence

import numpy as np

import actcache
from actcache import Store, UserError, Workers
from actcache.settings import Names, check_choice
from actcache.storage import Stores, open_all
from actcache.workers import using
from probes.bank.scoring import check_store, score_store
from probes.core.outputs import OutputFolder, csv_bytes
from probes.core.probe import Probe, Probes, load
from probes.labels.splits import check_labelled, overlap_warning
from probes.report.page import report_files
from probes.report.tables import markdown
from probes.results.results import AVERAGE, Detector, Results, Scored

RECORD = "report.json"
TABLES = ("metrics", "scores", "summary", "differences", "breakdowns", "by_length")


def evaluate(
    probes: Probes,
    stores: Stores,
    out: str | os.PathLike | None = None,
    *,
    positives: str | os.PathLike | Store | None = None,
    by: Names = (),
    device: str = "auto",
    workers: Workers | int | None = None,
) -> Results:
    """Every probe's metrics on every store. With `out`, the report is written to that folder.

    `positives` lends its positives to each store that has none. `by` names columns to break the figures down by.
    """
    loaded, opened = load(probes), open_all(stores)
    lender = None if positives is None else actcache.open(positives)
    by = by.split(",") if isinstance(by, str) else by
    check_inputs(loaded, opened, lender, by)
    if out is not None:
        OutputFolder(out, RECORD).check([*(f"{table}.csv" for table in TABLES), "report.md", "report.html"])
    with using(workers) as pool:
        datasets = [Scored(store.name, (store,), score_store(loaded, store, device, pool)) for store in opened]
        if lender:
            lent = next((dataset for dataset in datasets if dataset.stores[0].digest == lender.digest), None)
            datasets = lend(datasets, lent or Scored(lender.name, (lender,), score_store(loaded, lender, device, pool)))
    warnings = overlap_warnings(loaded, [*opened, *([lender] if lender else [])])
    results = Results([Detector.of(probe) for probe in loaded], datasets, by, warnings)
    if out is not None:
        write_report(results, out)
    return results


def check_inputs(probes: Sequence[Probe], stores: Sequence[Store], lender: Store | None, by: Sequence[str]) -> None:
    names = [AVERAGE, *(store.name for store in stores)]
    if len(set(names)) < len(names):
        raise UserError(f"The name {max(names, key=names.count)} would stand for two datasets. Rename one store.")
    for store in (everything := [*stores, *([lender] if lender else [])]):
        check_store(probes, store)
    check_labelled(everything)
    if lender and not lender.array("label").any():
        raise UserError(f"{lender.name} has no positives to lend. Give another store as --positives.")
    for column in by:
        check_choice("column", column, sorted({name for store in stores for name in store.column_names}))


def lend(datasets: Sequence[Scored], lender: Scored) -> list[Scored]:
    return [dataset if dataset.labels.any() else dataset.borrow(lender) for dataset in datasets]


def overlap_warnings(probes: Sequence[Probe], stores: Sequence[Store]) -> list[str]:
    sides = {
        side: np.unique(np.concatenate([getattr(probe, name).numpy() for probe in probes]))
        for side, name in (("training", "trained_on"), ("validation", "validated_on"))
    }
    found = (overlap_warning(store, fingerprints, side) for store in stores for side, fingerprints in sides.items())
    return list(dict.fromkeys(filter(None, found)))


def write_report(results: Results, out: str | os.PathLike) -> None:
    files = {f"{name}.csv": csv_bytes(table) for name in TABLES if (table := getattr(results, name))}
    OutputFolder(out, RECORD).replace_all(files | {"report.md": markdown(results).encode()} | report_files(results))
