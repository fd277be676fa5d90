"""What CSV, TSV and workbooks share: finding the header, and naming each row's cells after it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from actcache.data.labels import USUAL_LABELS
from actcache.data.names import is_named, is_telling, usual_part
from actcache.data.options import DataOptions
from actcache.data.record import Record, listed, located, shown
from actcache.data.values import is_blank, unique_keys
from actcache.errors import UserError
from actcache.support.terminal import log

MOST_TITLE_ROWS = 10


def title_rows(source: str, first_rows: Sequence[Sequence[Any]], options: DataOptions) -> int:
    """How many of these rows lie above the header. Of those that could be it, the header has the most known names."""
    rows = [[str(cell) for cell in cells if not is_blank(cell)] for cells in first_rows]
    possible = [number for number, names in enumerate(rows) if _could_be_header(names, rows[:number], options)]
    titles = max(possible, key=lambda number: _known_names(rows[number], options), default=0)
    if titles:
        log.info("%s: left out the title above the header: %s", source, listed(chain(*rows[:titles])))
    return titles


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
