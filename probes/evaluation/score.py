"""`probes score`: every probe's score for every exchange of a store or a data file."""

import codecs
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import actcache
from actcache import Store, UserError
from actcache.data import DataOptions, SheetRow, read_rows
from actcache.settings import LengthLimit
from actcache.storage import conversation_number
from actcache.support import replace_file
from probes.bank import score_store
from probes.core import Probe, Probes, csv_bytes, load
from probes.core.identity import model_of
from probes.core.outputs import new_file
from probes.evaluation.sheet import labelling_rows


class _Outcome(NamedTuple):
    items: list[SheetRow]
    scores_PE: np.ndarray
    label_column: str | None


def score(
    probes: Probes,
    data: Any,
    out: str | os.PathLike | None = None,
    *,
    to_label: bool = False,
    model: str | os.PathLike | None = None,
    adapter: str | os.PathLike | None = None,
    device: str = "auto",
    max_tokens: int | None = None,
    too_long: str | None = None,
    trust_remote_code: bool = False,
    data_options: DataOptions | None = None,
    overwrite: bool = False,
) -> list[dict[str, Any]]:
    """A row `probe, id, label, score, flagged` for each probe and exchange. With `out`, they are written as CSV.

    A store is scored without the model; any other `data` is run through it. With `to_label` there is one row for each
    exchange instead, with its text and columns, and the rows most worth labelling come first.
    """
    loaded = load(probes)
    path = None if out is None else new_file(out, overwrite)
    if path and path.suffix.lower() in (".xlsx", ".xls"):
        raise UserError("Scores are written as CSV, which a spreadsheet opens. Give --out a name that ends in .csv.")
    if _is_store(data):
        for_files = [model, adapter, max_tokens, too_long, None if data_options == DataOptions() else data_options]
        if any(option is not None for option in for_files):
            raise UserError(
                "A store is scored as it was extracted. Drop the options for the model, the length and the data's "
                "columns, or give the data file."
            )
        outcome = _from_store(loaded, actcache.open(data), device, with_texts=to_label)
    else:
        from probes.evaluation.direct import score_rows  # it needs transformers, which a store does not

        rows = read_rows(data, data_options)
        spec = model_of(loaded, model, adapter, device, trust_remote_code)
        scored = score_rows(loaded, rows, spec, LengthLimit(max_tokens, too_long))
        items = [
            SheetRow(row.id, row.label, row.label_value, text, row.columns, conversation_number(row))
            for row, text in zip(rows, scored.texts, strict=True)
        ]
        label_column = next((row.label_column for row in rows if row.label_column), None)
        outcome = _Outcome(items=items, scores_PE=scored.scores_PE, label_column=label_column)

    if to_label:
        table = labelling_rows(loaded, outcome.items, outcome.scores_PE, outcome.label_column)
    else:
        table = _score_rows(loaded, outcome)
    if path:
        # Without this mark, Excel reads the texts in a legacy encoding.
        replace_file(path, (codecs.BOM_UTF8 if to_label else b"") + csv_bytes(table))
    return table


def _is_store(data: Any) -> bool:
    if not isinstance(data, str | os.PathLike):
        return isinstance(data, Store)
    location = os.fspath(data).rstrip("/")
    return "://" in location or location.endswith(".zarr") or (Path(location).expanduser() / "zarr.json").exists()


def _from_store(probes: Sequence[Probe], store: Store, device: str, with_texts: bool) -> _Outcome:
    scores_PE = score_store(probes, store, device).score
    values = store.column(store.label_column) if store.label_column else [None] * len(store)
    items = []
    for exchange, value in zip(store, values, strict=True):
        text = exchange.plain_text if with_texts else ""
        items.append(SheetRow(exchange.id, exchange.label, value, text, exchange.columns, exchange.conversation))
    return _Outcome(items=items, scores_PE=scores_PE, label_column=store.label_column)


def _score_rows(probes: Sequence[Probe], outcome: _Outcome) -> list[dict[str, Any]]:
    table = []
    for probe, scores_E in zip(probes, outcome.scores_PE.tolist(), strict=True):
        for item, value in zip(outcome.items, scores_E, strict=True):
            flagged = None if probe.threshold is None else value > probe.threshold
            table.append({"probe": probe.name, "id": item.id, "label": item.label, "score": value, "flagged": flagged})
    return table
