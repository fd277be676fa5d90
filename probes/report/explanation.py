"""`probes explain`: a page that colours every token by its score."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import actcache
from actcache import Exchange, Store
from actcache.settings import check_positive
from actcache.support import log, replace_file
from probes.bank.scoring import score_store, trace_store
from probes.core.outputs import new_file
from probes.core.probe import Probe, Probes, load
from probes.report import charts
from probes.report.choosing import MOST_PROBES, choose_probes, rows_with_ids, telling_rows
from probes.report.readings import GAMMA, SHADES, Reading, Scale
from probes.report.templates import render
from probes.report.turns import Turn, turns


class Case(NamedTuple):
    number: int
    exchange: Exchange
    turns: list[Turn]
    readings: list[Reading]  # one for each probe


def explain(
    probes: Probes,
    store: str | os.PathLike | Store,
    out: str | os.PathLike,
    *,
    ids: str | Sequence[str] = (),
    limit: int = 20,
    device: str = "auto",
    overwrite: bool = False,
) -> Path:
    """Write the page for the exchanges with these `ids`, or else for `limit` of the worst and the clearest."""
    check_positive(limit=limit)
    path, given, opened = new_file(out, overwrite), load(probes), actcache.open(store)
    asked = rows_with_ids(opened, [ids] if isinstance(ids, str) else ids)
    shown, notes = choose_probes(given), []
    if len(shown) < len(given):
        notes.append(
            f"Showing {len(shown)} of the {len(given)} probes: seed {shown[0].seed}, streaming ones first, and the "
            f"best in validation. To choose, name up to {MOST_PROBES} probe files."
        )
        log.info(notes[0])
    labels = opened.array("label")
    needed = np.union1d(asked, np.flatnonzero(labels == 1)) if asked else np.arange(len(opened))
    scores = np.full((len(shown), len(opened)), np.nan)
    scores[:, needed] = score_store(shown, opened.select(needed), device).score
    groups = {"Chosen exchanges": asked} if asked else telling_rows(scores, labels, limit)
    cases = _cases(shown, opened, [row for rows in groups.values() for row in rows], scores, device)
    page = render(
        "explanation",
        store=opened,
        probes=shown,
        positives=int((labels == 1).sum()),
        groups={heading: [cases[row] for row in rows] for heading, rows in groups.items()},
        notes=notes,
        charts=charts,
        gamma=GAMMA,
        shades=SHADES,
    )
    replace_file(path, page)
    return path


def _cases(probes: list[Probe], store: Store, rows: list[int], scores_PE: np.ndarray, device: str) -> dict[int, Case]:
    is_positive, traced = store.array("label") == 1, trace_store(probes, store.select(rows), device)
    scales = [
        Scale(probe, scores_E[is_positive], traces, scores_E[rows])
        for probe, scores_E, traces in zip(probes, scores_PE, traced, strict=True)
    ]
    return {
        row: Case(number + 1, store[row], turns(store[row]), [Reading(scale, number) for scale in scales])
        for number, row in enumerate(rows)
    }
