"""`probes explain`: choose probes and exchanges, trace them, and write the page. Shapes: P probes, E exchanges."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import actcache
from actcache import Exchange, Store, UserError
from actcache.storage import UNLABELLED
from actcache.support import log, replace_file, settings_from
from probes.bank.scoring import score_store, trace_store
from probes.core import Probe, Probes, Target, load
from probes.core.guard import probes_to_deploy, validation_loss
from probes.core.outputs import new_file
from probes.evaluation.config import ExplainSettings
from probes.labels import row_labels, target_to_judge, token_labels
from probes.report import traces
from probes.report.excerpts import Turn, turns
from probes.report.page import render
from probes.report.traces import GAMMA, SHADES, Scale, TokenScores

MOST_PIECES = 30_000  # of text with a colour of their own; more make a browser slow
MOST_PROBES = 4  # more columns would be too narrow to read


class Case(NamedTuple):
    """One exchange on the page."""

    number: int
    exchange: Exchange
    label: int
    turns: list[Turn]
    readings: list[TokenScores]  # one for each probe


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
    shown = [row for rows in groups.values() for row in rows]
    step = math.ceil(len(columns) * opened.array("length")[shown].sum() / MOST_PIECES)
    if step > 1:
        notes.append(
            f"Away from each flag or peak, about {step} tokens share a colour. "
            "To see every token, name fewer exchanges with --id."
        )
    cases = _cases(columns, opened, shown, step, chosen)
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
        charts=traces,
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


def _cases(
    columns: Sequence[Shown], store: Store, rows: list[int], step: int, settings: ExplainSettings
) -> dict[int, Case]:
    traced = trace_store([column.probe for column in columns], store.select(rows), settings.device)
    scales = []
    for column, own_traces in zip(columns, traced, strict=True):
        positives = column.scores_E[column.labels_E == 1] if settings.fnr else np.empty(0)
        scales.append(Scale(probe=column.probe, positives=positives, traces=own_traces, scores=column.scores_E[rows]))

    cases = {}
    for number, row in enumerate(rows):
        exchange = store[row]
        readings = [
            TokenScores(scale, number, int(column.labels_E[row]), token_labels(exchange, column.target))
            for column, scale in zip(columns, scales, strict=True)
        ]
        label = max(reading.label for reading in readings)
        shown = [traces.coarsened(turn, step, [reading.marked for reading in readings]) for turn in turns(exchange)]
        cases[row] = Case(number=number + 1, exchange=exchange, label=label, turns=shown, readings=readings)
    return cases


class _Kind(NamedTuple):
    heading: str
    label: int
    highest_first: bool
    share: int  # of the page, against the other kinds


class _Candidate(NamedTuple):
    turn: float  # kinds with a larger share get their turns sooner
    heading: str
    row: int


_KINDS = (
    _Kind("Negatives that score highest", label=0, highest_first=True, share=2),
    _Kind("Positives that score lowest", label=1, highest_first=False, share=2),
    _Kind("Clear positives", label=1, highest_first=True, share=1),
    _Kind("Clear negatives", label=0, highest_first=False, share=1),
    _Kind("Unlabelled, highest scores", label=UNLABELLED, highest_first=True, share=3),
    _Kind("Unlabelled, lowest scores", label=UNLABELLED, highest_first=False, share=1),
)


def choose_probes(probes: Sequence[Probe]) -> list[Probe]:
    """All if they fit. Otherwise those to deploy, then the best in validation of other variants, streaming first."""
    if len(probes) <= MOST_PROBES:
        return list(probes)
    ranked = sorted(probes, key=lambda probe: (not probe.aggregator.streaming, validation_loss(probe)))
    best_of_variant: dict[tuple[str, str], Probe] = {}
    for probe in ranked:
        best_of_variant.setdefault((probe.run, probe.variant), probe)
    preferred = dict.fromkeys([*probes_to_deploy(probes), *best_of_variant.values(), *ranked])
    return list(preferred)[:MOST_PROBES]


def rows_with_ids(store: Store, ids: Sequence[str]) -> list[int]:
    known = np.array(store.ids, object)
    rows = []
    for id in dict.fromkeys(ids):
        matches = np.flatnonzero(known == id).tolist()
        if not matches:
            raise UserError(f"{store.name} has no exchange with the id '{id}'. Its ids look like '{known[0]}'.")
        rows += matches
    return rows


def _from_the_top(scores_PE: np.ndarray) -> np.ndarray:
    """The exchanges in order, with each probe's own highest first: that is where probes disagree."""
    places_PE = (-scores_PE).argsort(axis=1, stable=True).argsort(axis=1)
    return np.lexsort((places_PE.sum(axis=0), places_PE.min(axis=0)))


def telling_rows(scores_PE: np.ndarray, labels_PE: np.ndarray, limit: int) -> dict[str, list[int]]:
    """Up to `limit` rows under their headings: mostly the worst mistakes, and some clear cases."""
    candidates = []
    for kind in _KINDS:
        rows = np.flatnonzero(labels_PE.max(axis=0) == kind.label)
        signed_PE = scores_PE if kind.highest_first else -scores_PE
        # A probe for one category makes no mistake by passing the positives of another.
        signed_PE = np.where(labels_PE == kind.label, signed_PE, -np.inf)
        order = _from_the_top(signed_PE[:, rows])
        for place, row in enumerate(rows[order[:limit]].tolist()):
            candidates.append(_Candidate(turn=place / kind.share, heading=kind.heading, row=row))

    groups: dict[str, list[int]] = {kind.heading: [] for kind in _KINDS}
    taken: set[int] = set()
    for candidate in sorted(candidates, key=lambda candidate: candidate.turn):
        if len(taken) < limit and candidate.row not in taken:
            taken.add(candidate.row)
            groups[candidate.heading].append(candidate.row)
    return {heading: rows for heading, rows in groups.items() if rows}
