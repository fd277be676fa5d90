"""JSON Lines and JSON."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from actcache.data.files import read_lines
from actcache.data.layout import is_known_column
from actcache.data.messages import ROLE_KEYS
from actcache.data.options import DataOptions
from actcache.data.record import Record, listed, located
from actcache.data.values import JSON_DECODER, json_errors
from actcache.errors import UserError

_NOT_SPACE = re.compile(r"\S")
_USUAL_WRAPPERS = ("data", "rows", "records", "examples", "items", "samples")


def read_json_lines(path: Path, options: DataOptions) -> Iterator[Record]:
    remedy = "Each line must hold one whole row; if the file is one JSON document, pass --file-format json."
    for number, line in enumerate(read_lines(path, options.text_encoding), 1):
        line = line.lstrip("\ufeff").strip()  # joined files have byte-order marks in the middle
        if line:
            place = f"{path}, line {number}"
            with located(place), json_errors(remedy):
                cells = JSON_DECODER.decode(line)
            yield Record(place, cells)


def read_json(path: Path, options: DataOptions) -> Iterator[Record]:
    """One document that holds the rows, or rows one after another, as `datasets` and `jq` write them."""
    text = "".join(read_lines(path, options.text_encoding, one_row_at_most=False))
    documents = []
    start = _NOT_SPACE.search(text)
    while start:
        with located(str(path)), json_errors("Correct the file at that place."):
            document, end = JSON_DECODER.raw_decode(text, start.start())
        documents.append(document)
        start = _NOT_SPACE.search(text, end)
    with located(str(path)):
        rows = _rows_in(documents[0], options) if len(documents) == 1 else documents
    for number, cells in enumerate(rows, 1):
        yield Record(f"{path}, row {number}", cells)


def _rows_in(document: Any, options: DataOptions) -> list[Any]:
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or options.rows:
        return [document]
    table = _pandas_table(document, options)
    if table is not None:
        return table
    wrappers = [key for key in _USUAL_WRAPPERS if isinstance(document.get(key), list)]
    if not wrappers and not _is_row(document, options):
        wrappers = [key for key, value in document.items() if _holds_rows(value, options)]
    if len(wrappers) > 1:
        raise UserError(f"the rows could be under any of {listed(wrappers)}. Choose with --rows.")
    return document[wrappers[0]] if wrappers else [document]


def _is_row(value: Any, options: DataOptions) -> bool:
    """Whether it has a conversation of its own, under a name that is known."""
    if not isinstance(value, dict) or any(key in value for key in ROLE_KEYS):
        return False
    return any(
        is_known_column(key, options) and key != "id" and not _holds_rows(item, options) for key, item in value.items()
    )


def _holds_rows(value: Any, options: DataOptions) -> bool:
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    first = value[0]
    is_message = any(key in first for key in (*ROLE_KEYS, "parts"))
    return not is_message and any(is_known_column(key, options) and key != "id" for key in first)


def _pandas_table(document: dict[str, Any], options: DataOptions) -> list[dict[str, Any]] | None:
    """The rows of what `DataFrame.to_json` writes by columns, which is its default, by index, or split."""
    values = list(document.values())
    is_split = document.keys() - {"index"} == {"columns", "data"}
    is_grid = bool(values) and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values)
    if not (is_split or is_grid):
        return None

    import pandas as pd

    try:
        # As objects, so that the id 007 and the prompt NA stay as they were typed.
        table = pd.DataFrame(**document, dtype=object) if is_split else pd.DataFrame(document, dtype=object)
    except (ValueError, TypeError) as error:
        raise UserError(f"this is not a whole table of pandas' ({error}). Export it again.") from error
    if not any(is_known_column(str(name), options) for name in table.columns) and is_grid:
        table = table.T
    return table.to_dict("records")
