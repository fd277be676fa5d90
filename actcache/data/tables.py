"""Tables: CSV and TSV, whose cells stay as typed; workbooks, which are read as they look; and Parquet."""

import csv
import datetime
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

from actcache.data.columns import is_named, is_telling, usual_part
from actcache.data.files import open_bytes, read_lines
from actcache.data.labels import PAIRS, USUAL_LABELS
from actcache.data.options import DataOptions
from actcache.data.values import (
    MAX_ROW_CHARACTERS,
    Record,
    check_expansion,
    is_blank,
    listed,
    located,
    shown,
    unique_keys,
    without_nulls,
)
from actcache.errors import UserError
from actcache.support.terminal import log

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r"sep=.\s*")

MOST_TITLE_ROWS = 10

_BATCH_ROWS = 32  # few, as one stored value can expand into every row of a batch


def read_delimited(path: Path, options: DataOptions, usual_delimiter: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    return table_records(_split_rows(path, options, usual_delimiter))


def _split_rows(path: Path, options: DataOptions, usual_delimiter: str) -> Iterator[Record]:
    numbered = enumerate(read_lines(path, options.text_encoding), 1)
    first_lines: dict[int, str] = {}
    for number, line in numbered:
        if first_lines or (line.strip() and not _EXCEL_HINT.fullmatch(line)):
            first_lines[number] = line
        if len(first_lines) > MOST_TITLE_ROWS:
            break
    if not first_lines:
        return
    candidates = [_cells_alone(line, options, usual_delimiter) for line in first_lines.values()]
    titles = title_rows(str(path), candidates, options)
    line_number = min(first_lines) + titles
    header = first_lines[line_number]
    delimiter = _delimiter_of(header, options, usual_delimiter)
    reader = csv.reader(
        chain(islice(first_lines.values(), titles, None), (line for _, line in numbered)),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if options.literal_quotes else csv.QUOTE_MINIMAL,
        skipinitialspace=_is_spaced(header, delimiter),
        strict=True,
    )
    header_number = line_number
    try:
        for cells in reader:
            if _hides_rows(cells, delimiter):
                raise csv.Error("it runs over lines that look like whole rows")
            yield Record(f"{path}, line {line_number}", cells)
            line_number = header_number + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line_number}: a quoted cell is not closed properly ({error}). Close it and double the "
            "quotation marks inside it, or pass --literal-quotes if the file does not quote its cells. "
            "If the cell is right as it is, save the data as .jsonl or .xlsx."
        ) from error


def _delimiter_of(header: str, options: DataOptions, usual_delimiter: str) -> str:
    delimiter = options.delimiter or max(usual_delimiter + _DELIMITERS, key=header.count)
    delimiter = delimiter.replace(r"\t", "\t")
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise UserError(f"--delimiter takes one character, such as ';' or '\\t', not {shown(delimiter)}.")
    return delimiter


def _cells_alone(line: str, options: DataOptions, usual_delimiter: str) -> list[str]:
    """The line's cells if it were the header."""
    return next(csv.reader([line], delimiter=_delimiter_of(line, options, usual_delimiter)), [])


def _is_spaced(header: str, delimiter: str) -> bool:
    """Whether the file is typed as `id, prompt, label`. In any other, a cell's opening space is part of its text."""
    return not header.startswith(" ") and header.count(delimiter + " ") == header.count(delimiter) > 0


def _hides_rows(cells: list[str], delimiter: str) -> bool:
    """Whether a stray quotation mark, and another on a later line, seem to have joined several rows into this one."""
    lines = [line.split(delimiter) for line in delimiter.join(cells).split("\n") if line.strip()]
    if len(lines) < 2 or len(cells) < 2 or not len(lines[0]) == len(lines[-1]) == len(cells):
        return False
    if delimiter == "\t" and all(len(line) == len(cells) for line in lines):
        return True
    # Prose has commas by chance, so the first and the last line must also have labels in one column.
    for first, last in zip(lines[0], lines[-1], strict=True):
        if any(first.lower() in pair and last.lower() in pair for pair in PAIRS):
            return True
    return False


def read_workbook(path: Path, options: DataOptions) -> Iterator[Record]:
    sheets = {name: rows for name, rows in _read_sheets(path, options).items() if rows}
    if options.sheet and options.sheet not in sheets:
        raise UserError(f"{path} has no sheet '{options.sheet}' with rows. Correct --sheet.")
    if len(sheets) > 1:
        raise UserError(f"{path} has the sheets {listed(sheets)}. Choose one with --sheet.")
    for rows in sheets.values():
        titles = title_rows(str(path), [row.cells for row in rows[: MOST_TITLE_ROWS + 1]], options)
        yield from table_records(_evened(rows[titles:]))


def _read_sheets(path: Path, options: DataOptions) -> dict[str, list[Record]]:
    """The rows that are not blank, of the chosen sheet or else of every visible one."""
    import openpyxl

    with open_bytes(path) as file:
        try:
            expanded_bytes = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            check_expansion(str(path), path.stat().st_size, expanded_bytes)
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with_formulas = openpyxl.load_workbook(file, read_only=True)
            return {
                sheet.title: _filled_rows(path, sheet, with_formulas[sheet.title])
                for sheet in workbook.worksheets
                if sheet.title == options.sheet or (not options.sheet and sheet.sheet_state == "visible")
            }
        except (zipfile.BadZipFile, zlib.error, LookupError, ValueError, TypeError, SyntaxError, OSError) as error:
            raise UserError(f"{path} cannot be read as a workbook ({error}). Save it as .xlsx again.") from error


def _filled_rows(path: Path, sheet: Any, sheet_with_formulas: Any) -> list[Record]:
    sheet.reset_dimensions()  # some writers record a wrong size, which would cut rows off
    sheet_with_formulas.reset_dimensions()
    rows = {}
    for number, (saved, typed) in enumerate(zip(sheet.rows, sheet_with_formulas.values, strict=True), 1):
        cells = [_cell(cell, formula) for cell, formula in zip(saved, typed, strict=True)]
        if not all(map(is_blank, cells)):
            rows[number] = cells
    for merged in _merged_ranges(sheet):
        _fill_down(rows, merged)
    return [Record(f"{path}, row {number}", cells) for number, cells in rows.items()]


def _cell(cell: Any, formula: Any) -> Any:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None and cell.data_type == "n" and isinstance(formula, str):
        value = formula  # never worked out: pandas saves any text that starts with = in this way
    if value is None or cell.data_type == "e":  # an error such as #N/A
        return ""
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date()
    return value


def _merged_ranges(sheet: Any) -> Iterator[Any]:
    """openpyxl lists them only for a sheet that it loads whole, with an object for every cell of every range."""
    from openpyxl.worksheet.cell_range import CellRange

    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag.endswith("}mergeCell"):
                yield CellRange(element.get("ref"))
            element.clear()


def _fill_down(rows: dict[int, list[Any]], merged: Any) -> None:
    """Only the top cell of a merged range holds its value."""
    column = merged.min_col - 1
    top = rows.get(merged.min_row, [])
    if column >= len(top):
        return
    last_row = min(merged.max_row, next(reversed(rows)))
    for number in range(merged.min_row + 1, last_row + 1):
        if number in rows:
            rows[number] += [""] * (column + 1 - len(rows[number]))
            rows[number][column] = top[column]


def _evened(rows: list[Record]) -> Iterator[Record]:
    """A sheet leaves out the blank cells at the end of a row."""
    width = max(len(row.cells) for row in rows)
    for row in rows:
        yield Record(row.place, row.cells + [""] * (width - len(row.cells)))


def title_rows(source: str, first_rows: Sequence[Sequence[Any]], options: DataOptions) -> int:
    """How many of these rows lie above the header. Of those that could be it, the header has the most known names."""
    rows = [[str(cell) for cell in cells if not is_blank(cell)] for cells in first_rows]
    # A header is no narrower than its rows for leaving the index of pandas' nameless.
    above = [["", *names] if _is_indexed(cells) else names for cells, names in zip(first_rows, rows, strict=True)]
    possible = [number for number, names in enumerate(rows) if _could_be_header(names, above[:number], options)]
    titles = max(possible, key=lambda number: _known_names(rows[number], options), default=0)
    if titles:
        log.info("%s: left out the title above the header: %s", source, listed(chain(*rows[:titles])))
    return titles


def _is_indexed(cells: Sequence[Any]) -> bool:
    return len(cells) > 2 and is_blank(cells[0]) and not any(map(is_blank, cells[1:]))


def _could_be_header(names: list[str], above: list[list[str]], options: DataOptions) -> bool:
    """A row of data may have a cell such as `question`, so the rows above must be plainly less of a header."""
    if not any(is_telling(name, options) or usual_part(name) == "id" for name in names):
        return False
    as_wide = [cells for cells in above if len(cells) >= len(names)]
    if not as_wide:
        return True
    if len(names) == 1 and len(as_wide) > 1:
        return False
    has_only_known_names = _known_names(names, options) == len(names)
    return has_only_known_names and not any(is_telling(cell, options) for cell in chain(*as_wide))


def _known_names(cells: list[str], options: DataOptions) -> int:
    """Names such as `safe` do not count, since they are labels as well."""
    names = [cell for cell in cells if cell.strip().lower() not in USUAL_LABELS]
    return sum(is_named(name, options) or usual_part(name) is not None for name in names)


def table_records(rows: Iterable[Record]) -> Iterator[Record]:
    """From rows whose cells are lists, the header first, to rows whose cells have names. Blank rows are left out."""
    header: list[str] = []
    for row in rows:
        if all(map(is_blank, row.cells)):
            continue
        with located(row.place):
            if header:
                yield Record(row.place, _named_cells(header, row.cells))
            else:
                header = [str(name).strip() for name in row.cells]
                unique_keys([(name, None) for name in header if name])


def _named_cells(header: list[str], cells: list[Any]) -> dict[str, Any]:
    if len(cells) != len(header):
        raise UserError(
            f"{len(cells)} cells, but the header has {len(header)} ({listed(header)}). Quote cells that hold the "
            "delimiter or a line break, remove any title above the header, or pass --delimiter."
        )
    if [str(cell).strip("\ufeff ") for cell in cells] == header:
        raise UserError("this repeats the header, as when files are joined. Remove the line.")
    # The first column may be nameless: pandas and R write their index there.
    for number, (name, cell) in enumerate(zip(header[1:], cells[1:], strict=True), 2):
        if not name and not is_blank(cell):
            raise UserError(
                f"column {number} holds {shown(cell)} but has no name in the header ({listed(header)}). "
                "Name it, or remove any title above the header."
            )
    return {name: cell for name, cell in zip(header, cells, strict=True) if name}


def read_parquet(path: Path, options: DataOptions) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    stored_bytes = path.stat().st_size
    try:
        with open_bytes(path) as raw, pq.ParquetFile(raw) as file:
            schema = file.schema_arrow
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_expansion(str(path), stored_bytes, sum(group.total_byte_size for group in groups))
            with located(str(path)):
                unique_keys([(name, None) for name in schema.names])
            about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            names = class_names(about.get("info", {}).get("features", {}))
            number = expanded_bytes = 0
            for batch in file.iter_batches(_BATCH_ROWS):
                expanded_bytes += batch.nbytes
                check_expansion(str(path), stored_bytes, expanded_bytes)
                for cells in batch.to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    yield Record(f"{path}, row {number}", with_class_names(without_nulls(cells), names))
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise UserError(f"{path} cannot be read as Parquet ({error}). Fetch or export it again.") from error


def class_names(features: Mapping[str, Any]) -> dict[str, list[str]]:
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def with_class_names(cells: Any, names: Mapping[str, list[str]]) -> Any:
    """A ClassLabel's numbers follow the order of its names, so 0 may well mean "unsafe". -1 means no label."""
    for column, classes in names.items():
        number = cells.get(column)
        if type(number) is int:
            cells[column] = classes[number] if 0 <= number < len(classes) else None
    return cells
