"""Reading a file of new labels and columns for rows that a store already has.

It may hold ids with labels or columns alone, or whole conversations, or be what `probes score` or a guard wrote.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from actcache.data.columns import MAIN_PARTS, USUAL_NAMES, find_layout, usual_part
from actcache.data.labels import labels_of, read_labels
from actcache.data.options import DataOptions
from actcache.data.reading import Data, build_rows, checked_records, has_ready_rows, rows_of_records
from actcache.data.row import Row
from actcache.data.sheets import (
    AS_WRITTEN,
    EXCHANGE_TEXT,
    AsWritten,
    is_scores,
    is_sheet,
    sheets_own_columns,
    unescaped,
)
from actcache.data.sources import read_records, source_name
from actcache.data.values import Record, as_name, cell_names, listed, located, plain_name, shown
from actcache.errors import UserError


@dataclass(frozen=True, kw_only=True)
class KnownColumns:
    """What a store knows about the files that it was made from."""

    names: Collection[str]
    label_column: str | None
    options: Mapping[str, str] = field(default_factory=dict)  # the column options that it was extracted with


@dataclass(frozen=True, kw_only=True)
class Correction:
    place: str
    id: str
    cells: dict[str, Any]  # the label's too, and None for a blank
    label: int | None = None  # if `--label` or `--positive` dictates it
    row: Row | None = None  # if the file has whole conversations
    text: str | None = None  # the exchange's, if a sheet shows it
    as_written: AsWritten | None = None
    placement: str | None = None  # where it stands in a context, if a sheet says so


@dataclass(frozen=True, kw_only=True)
class Corrections:
    rows: list[Correction]
    label_column: str | None
    labels_are_numbers: bool = False  # 1 is the class to flag, whatever the store's own file meant by 1
    are_from_sheet: bool = False  # which repeats the stored values in the cells that nobody edited


def read_corrections(data: Data, options: DataOptions, known: KnownColumns) -> Corrections:
    source = source_name(data)
    raw = list(read_records(data, options))
    records = checked_records(source, iter(raw), options)
    if has_ready_rows(records):
        return _from_ready_rows(rows_of_records(source, records, options))

    names = cell_names(records)
    rows = _rows(source, raw, records, options, known)
    has_numbers = is_scores(names) and "label" in names and options.label is None
    filled = list(dict.fromkeys(name for row in rows for name in row.cells))
    label_column = "label" if has_numbers else _label_column(source, filled, options, known)

    # Checking leaves out a column that is blank in every row, though it may be meant to clear the stored one.
    all_names = cell_names(record for record in raw if isinstance(record.cells, Mapping))
    blank = [name for name in all_names if name in (*known.names, "label") and name not in names]
    if label_column is None and options.label_column is None:
        label_column = next((name for name in blank if name in (known.label_column, "label")), None)
    blanks = dict.fromkeys(name for name in filled + blank if name == label_column or name != known.label_column)
    rows = [replace(row, cells=blanks | row.cells) for row in rows]

    if options.label is not None or (options.positive and not has_numbers):
        labels = read_labels([Record(row.place, row.cells) for row in rows], label_column, options)
        rows = [replace(row, label=label) for row, label in zip(rows, labels, strict=True)]
    return Corrections(
        rows=rows, label_column=label_column, labels_are_numbers=has_numbers, are_from_sheet=is_sheet(names)
    )


def _rows(
    source: str, raw: list[Record], records: list[Record], options: DataOptions, known: KnownColumns
) -> list[Correction]:
    """With the cells that are not blank, under the store's names for them."""
    names = cell_names(records)
    if is_sheet(names):
        rows = _from_sheet(source, records, options, known)
    else:
        inherited = _inherit(options, known, names)
        if inherited != options:
            records = checked_records(source, iter(raw), inherited)
        read = _from_conversations if _has_conversations(names, inherited, known) else _from_cells
        rows = read(source, records, inherited)
    spellings = {plain_name(name): name for name in known.names}
    return [replace(row, cells=_respelt(row.cells, spellings, known)) for row in rows]


def _respelt(cells: dict[str, Any], spellings: dict[str, str], known: KnownColumns) -> dict[str, Any]:
    """`Topic` is the store's column `topic`, unless the store or the row has both."""
    respelt = {}
    for name, value in cells.items():
        stored_name = spellings.get(plain_name(name), name)
        respelt[name if name in known.names or stored_name in cells else stored_name] = value
    return respelt


def _inherit(options: DataOptions, known: KnownColumns, names: list[str]) -> DataOptions:
    """A file like the store's own is read with the same column options, so that a change of its text is noticed."""
    if options.names_the_conversation:
        return options
    present = {plain_name(name) for name in names}
    inherited: dict[str, Any] = {}
    for option, column in known.options.items():
        applies = plain_name(column.partition(".")[0]) in present if column else option != "id_column"
        if applies and getattr(options, option) is None:
            inherited[option] = column
    return replace(options, **inherited)


def _has_conversations(names: list[str], options: DataOptions, known: KnownColumns) -> bool:
    parts = {usual_part(name) for name in names if name not in known.names and plain_name(name) != "context"}
    return options.names_the_conversation or not parts.isdisjoint((*MAIN_PARTS, "input", "chosen"))


def _from_ready_rows(rows: list[Row]) -> Corrections:
    blanks = dict.fromkeys(name for row in rows for name in row.columns)
    if any(row.label is not None for row in rows):
        blanks["label"] = None
    corrections = []
    for number, row in enumerate(rows, 1):
        cells = blanks | row.columns | ({} if row.label is None else {"label": row.label})
        corrections.append(Correction(place=f"data, row {number}", id=row.id, cells=cells, row=row))
    return Corrections(rows=corrections, label_column="label", labels_are_numbers=True)


def _from_conversations(source: str, records: list[Record], options: DataOptions) -> list[Correction]:
    # The label stays among the columns, since what its values mean depends on the store.
    options = replace(options, label_column="", positive=(), label=None)
    layout = find_layout(source, records, options)
    corrections = []
    for number, record in enumerate(records):
        with located(record.place):
            for row in build_rows(record.cells, layout, options, number=number, label=None):
                corrections.append(Correction(place=record.place, id=row.id, cells=row.columns, row=row))
    return corrections


def _from_cells(source: str, records: list[Record], options: DataOptions) -> list[Correction]:
    wanted = [plain_name(options.id_column)] if options.id_column else USUAL_NAMES["id"]
    id_columns = [name for name in cell_names(records) if plain_name(name) in wanted]
    if len(id_columns) != 1:
        raise UserError(
            f"{source}: rows are matched by id, and it is not clear which of the columns "
            f"({listed(cell_names(records))}) holds it. Name it with --id-column."
        )
    corrections = []
    for record in records:
        cells = dict(record.cells)
        with located(record.place):
            row_id = as_name(cells.pop(id_columns[0], None), "the id")
            if not row_id:
                raise UserError("the row has no id. Fill it in, or remove the row.")
        corrections.append(Correction(place=record.place, id=row_id, cells=cells))
    return corrections


def _from_sheet(source: str, records: list[Record], options: DataOptions, known: KnownColumns) -> list[Correction]:
    corrections = []
    for correction in _from_cells(source, records, replace(options, id_column=options.id_column or "id")):
        cells = correction.cells
        with located(correction.place):
            as_written = AsWritten.read(cells[AS_WRITTEN]) if AS_WRITTEN in cells else None
        text = str(cells[EXCHANGE_TEXT]) if EXCHANGE_TEXT in cells else None
        corrections.append(replace(correction, text=text, as_written=as_written, placement=cells.get("placement")))

    stamped = {name for each in corrections if each.as_written for name in each.as_written.stamps}
    left_out = sheets_own_columns(records, stamped or known.names)
    if known.label_column and known.label_column.startswith("score") and "label" in cell_names(records):
        left_out.add(known.label_column)  # the sheet has the labels in `label`
    return [replace(each, cells=_as_typed(each.cells, left_out)) for each in corrections]


def _as_typed(cells: dict[str, Any], left_out: Collection[str]) -> dict[str, Any]:
    kept = {unescaped(name): value for name, value in cells.items() if name not in left_out}
    return {name: unescaped(value) if isinstance(value, str) else value for name, value in kept.items()}


def _label_column(source: str, names: list[str], options: DataOptions, known: KnownColumns) -> str | None:
    if options.label is not None or options.label_column == "":
        return None
    if options.label_column:
        candidates = [name for name in names if plain_name(name) == plain_name(options.label_column)]
        if not candidates:
            raise UserError(
                f"{source}: --label-column names {shown(options.label_column)}, "
                f"but the columns with values are {listed(names)}."
            )
    else:
        own = [name for name in names if plain_name(name) == plain_name(known.label_column or "")]
        # Where the store has no label column, `label` is what a sheet of scores calls the label.
        ordinary = set(known.names) if known.label_column else set(known.names) - {"label"}
        usual = [name for name in names if plain_name(name) in USUAL_NAMES["label"] and name not in ordinary]
        candidates = list(dict.fromkeys(own + usual))
        if not candidates and "label" in names:
            raise UserError(
                f"{source}: the store has a column 'label' besides its labels, which are in "
                f"{shown(known.label_column)}. Pass --label-column label to change the labels, or --label-column '' "
                "to change that column."
            )
    if len(candidates) > 1:
        raise UserError(f"{source}: the label could be in any of {listed(candidates)}. Choose with --label-column.")
    if options.positive and not candidates:
        raise UserError("--positive needs a label column, and none was found. Name it with --label-column.")
    return candidates[0] if candidates else None


def same_cell(stored: Any, given: Any) -> bool:
    """Whether a cell is the stored value, allowing for what a CSV file and a spreadsheet do to it."""
    if stored == given:
        return True
    if stored is None or given is None:
        return False
    if isinstance(stored, str) and isinstance(given, str):
        return stored.replace("\r\n", "\n").strip() == given.replace("\r\n", "\n").strip()
    text, value = (stored, given) if isinstance(stored, str) else (given, stored)
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(text.lower() if isinstance(value, bool) else text) == value
    return False


def label_text(value: Any) -> str:
    """The spellings of one label value have the same text."""
    return plain_name(as_name(value, "the label"))


def interpret_label(value: Any, column: str, meanings: Mapping[str, int]) -> int:
    """A value's label, where `meanings` has the labels that the store gives to the texts of that column."""
    text = label_text(value)
    if text in meanings:
        return meanings[text]
    unusual = {known: label for known, label in meanings.items() if known != str(label)}
    if text in ("0", "1") and not unusual.keys() & {"0", "1"}:
        return int(text)
    # A new word counts only as the usual partner of those that the store has.
    with suppress(UserError):
        *labels, label = labels_of([*unusual, value], column)
        if label is not None and labels == list(unusual.values()):
            return label
    others = f", where the store has {listed(meanings)}" if meanings else ""
    raise UserError(
        f"it is not clear what the label {shown(value)} means{others}. "
        "Correct it, or name the values to flag with --positive."
    )
