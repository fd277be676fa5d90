"""Excel workbooks, read as they look: a formula is its saved value, and a merged cell is in each of its rows."""

import datetime
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

from actcache.data.files import open_bytes
from actcache.data.limits import check_expansion
from actcache.data.options import DataOptions
from actcache.data.record import Record, listed
from actcache.data.tables import MOST_TITLE_ROWS, table_records, title_rows
from actcache.data.values import is_blank
from actcache.errors import UserError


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
