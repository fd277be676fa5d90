"""What CSV, TSV and workbooks share: finding the header, and naming each row's cells after it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from actcache.data.layout import is_known_column
from actcache.data.options import DataOptions
from actcache.data.record import Record, listed, located, shown
from actcache.data.values import is_blank, unique_keys
from actcache.errors import UserError

MOST_TITLE_ROWS = 10


def title_rows(first_rows: Sequence[Sequence[Any]], options: DataOptions) -> int:
    """How many of these rows lie above the header, which is the first to name a known column.

    A title fills fewer cells than the header does. Anything else is left to be taken for the header itself.
    """
    widths = [sum(not is_blank(cell) for cell in cells) for cells in first_rows]
    for number, cells in enumerate(first_rows):
        if any(is_known_column(str(cell), options) for cell in cells):
            is_below_titles = all(width < max(2, widths[number]) for width in widths[:number])
            return number if is_below_titles else 0
    return 0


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
