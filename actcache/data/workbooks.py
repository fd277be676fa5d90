"""Excel workbooks. A formula is read as the value that was saved with it."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
        titles = title_rows([row.cells for row in rows[: MOST_TITLE_ROWS + 1]], options)
        yield from table_records(_evened(rows[titles:]))


def _read_sheets(path: Path, options: DataOptions) -> dict[str, list[Record]]:
    """The rows that are not blank, of the chosen sheet or else of every visible one."""
    import openpyxl

    with open_bytes(path) as file:
        try:
            expanded_bytes = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
            check_expansion(str(path), path.stat().st_size, expanded_bytes)
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return {
                sheet.title: _filled_rows(path, sheet)
                for sheet in workbook.worksheets
                if sheet.title == options.sheet or (not options.sheet and sheet.sheet_state == "visible")
            }
        except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
            raise UserError(f"{path} cannot be read as a workbook ({error}). Save it as .xlsx again.") from error


def _filled_rows(path: Path, sheet: Any) -> list[Record]:
    sheet.reset_dimensions()  # some writers record a wrong size, which would cut rows off
    rows = []
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = [_cell(value) for value in values]
        if not all(map(is_blank, cells)):
            rows.append(Record(f"{path}, row {number}", cells))
    return rows


def _cell(value: Any) -> Any:
    from openpyxl.utils.escape import unescape

    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n").replace("\r", "\n")
    return "" if value is None else value


def _evened(rows: list[Record]) -> Iterator[Record]:
    """A sheet leaves out the blank cells at the end of a row."""
    width = max(len(row.cells) for row in rows)
    for row in rows:
        yield Record(row.place, row.cells + [""] * (width - len(row.cells)))
