"""CSV and TSV. Every cell stays the text that was typed."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from actcache.data.files import read_lines
from actcache.data.labels import PAIRS
from actcache.data.limits import MAX_ROW_CHARACTERS
from actcache.data.options import DataOptions
from actcache.data.record import Record, shown
from actcache.data.tables import MOST_TITLE_ROWS, table_records, title_rows
from actcache.errors import UserError

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r"sep=.\s*")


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
