"""Scoring and tracing the exchanges of the page, and writing it. Shapes: P probes, E exchanges."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import actcache
from actcache import Exchange, Store
from actcache.support import log, replace_file, settings_from
from probes.bank.scoring import score_store, trace_store
from probes.core import Probe, Probes, Target, load
from probes.core.outputs import new_file
from probes.labels import row_labels, target_to_judge, token_labels
from probes.report.explaining import charts
from probes.report.explaining.choosing import MOST_PROBES, choose_probes, rows_with_ids, telling_rows
from probes.report.explaining.readings import GAMMA, SHADES, Reading, Scale
from probes.report.explaining.settings import ExplainSettings
from probes.report.templates import render
from probes.report.turns import Turn, turns


class Case(NamedTuple):
    """One exchange on the page."""

    number: int
    exchange: Exchange
    label: int
    turns: list[Turn]
    readings: list[Reading]  # one for each probe


class Shown(NamedTuple):
    """A probe on the page, with what it makes of the whole store."""

    probe: Probe
    target: Target
    labels_E: np.ndarray
    scores_E: np.ndarray  # NaN for rows that the page does not need


def explain(
    probes: Probes,
    store: str | os.PathLike | Store,
    out: str | os.PathLike,
    *,
    overwrite: bool = False,
    **settings: Any,
) -> Path:
    """Write the page for the exchanges with these `ids`, or else for `limit` of the worst and the clearest.

    `settings` are the fields of `ExplainSettings`.
    """
    chosen = settings_from(ExplainSettings, settings)
    path = new_file(out, overwrite)
    opened = actcache.open(store)
    asked = rows_with_ids(opened, [chosen.ids] if isinstance(chosen.ids, str) else chosen.ids)
    given = load(probes)
    columns = _scored(choose_probes(given), opened, asked, chosen)
    notes = []
    if len(columns) < len(given):
        notes.append(
            f"Showing {len(columns)} of the {len(given)} probes: streaming ones first, and the best in validation. "
            f"To choose, name up to {MOST_PROBES} probe files."
        )
        log.info(notes[0])

    labels_PE = np.stack([column.labels_E for column in columns])
    scores_PE = np.stack([column.scores_E for column in columns])
    groups = {"Chosen exchanges": asked} if asked else telling_rows(scores_PE, labels_PE, chosen.limit)
    cases = _cases(columns, opened, [row for rows in groups.values() for row in rows], chosen)
    readings = [reading for case in cases.values() for reading in case.readings]
    has_fnr = any(reading.scale.has_rates for reading in readings)
    if chosen.fnr and not has_fnr:
        notes.append("This store has no positives, so there is no false-negative-rate scale.")
    page = render(
        "explanation",
        store=opened,
        probes=[column.probe for column in columns],
        groups={heading: [cases[row] for row in rows] for heading, rows in groups.items()},
        has_fnr=has_fnr,
        has_spans=any(reading.is_labelled.any() for reading in readings),
        notes=notes,
        charts=charts,
        gamma=GAMMA,
        shades=SHADES,
    )
    replace_file(path, page)
    return path


def _scored(probes: Sequence[Probe], store: Store, asked: list[int], settings: ExplainSettings) -> list[Shown]:
    """All rows are scored to choose among them. Named rows need only themselves, and the positives for an FNR."""
    targets = [target_to_judge(probe.target, settings, [store]) for probe in probes]
    labels_PE = np.stack([row_labels(store, target) for target in targets])
    is_needed_E = np.full(len(store), not asked)
    is_needed_E[asked] = True
    if settings.fnr:
        is_needed_E |= (labels_PE == 1).any(axis=0)
    scores_PE = np.full((len(probes), len(store)), np.nan)
    scores_PE[:, is_needed_E] = score_store(probes, store.select(np.flatnonzero(is_needed_E)), settings.device).score
    return [Shown(*fields) for fields in zip(probes, targets, labels_PE, scores_PE, strict=True)]


def _cases(columns: Sequence[Shown], store: Store, rows: list[int], settings: ExplainSettings) -> dict[int, Case]:
    traced = trace_store([column.probe for column in columns], store.select(rows), settings.device)
    scales = []
    for column, traces in zip(columns, traced, strict=True):
        positives = column.scores_E[column.labels_E == 1] if settings.fnr else np.empty(0)
        scales.append(Scale(probe=column.probe, positives=positives, traces=traces, scores=column.scores_E[rows]))

    cases = {}
    for number, row in enumerate(rows):
        exchange = store[row]
        readings = [
            Reading(scale, number, int(column.labels_E[row]), token_labels(exchange, column.target))
            for column, scale in zip(columns, scales, strict=True)
        ]
        label = max(reading.label for reading in readings)
        cases[row] = Case(number=number + 1, exchange=exchange, label=label, turns=turns(exchange), readings=readings)
    return cases
