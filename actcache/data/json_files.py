"""JSON Lines, Inspect's archives of JSON files, and JSON documents, whose rows have to be found."""

import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from actcache.data.apis import common_row, with_usual_paths
from actcache.data.apis.api import ROLE_KEYS, is_message
from actcache.data.columns import is_named, is_telling, usual_part
from actcache.data.files import open_bytes, read_lines
from actcache.data.options import DataOptions
from actcache.data.values import (
    JSON_DECODER,
    Record,
    check_expansion,
    json_errors,
    json_value,
    listed,
    located,
    shown,
    unique_keys,
)
from actcache.errors import UserError

if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, zipfile

_NOT_SPACE = re.compile(r"\S")
_CHUNKED_SAMPLE = re.compile(r"_epoch_\d+/")
_USUAL_WRAPPERS = ("data", "rows", "records", "examples", "items", "samples")
_MESSAGE_KEYS = (*ROLE_KEYS, "parts")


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
        rows = rows_in(documents[0], options) if len(documents) == 1 else documents
    for number, cells in enumerate(rows, 1):
        yield Record(f"{path}, row {number}", cells)


def read_eval_log(path: Path, options: DataOptions) -> Iterator[Record]:
    try:
        with open_bytes(path) as file, zipfile.ZipFile(file) as archive:
            # A sample that was run again is written again under its name, and the last one counts.
            samples = {member.filename: member for member in archive.infolist() if _is_sample(member.filename)}
            check_expansion(str(path), path.stat().st_size, sum(member.file_size for member in samples.values()))
            for name in sorted(samples, key=_inspects_order):
                place = f"{path}, {name}"
                if _CHUNKED_SAMPLE.search(name):
                    raise UserError(f"{place}: the sample is saved in chunks. Give the log from before it was chunked.")
                with located(place), json_errors("Export the log again."):
                    sample = JSON_DECODER.decode(archive.read(samples[name]).decode())
                yield Record(place, sample)
    except (zipfile.BadZipFile, ZstdError, zlib.error) as error:
        raise UserError(f"{path} cannot be read as an Inspect log ({error}). Fetch or export it again.") from error


def _inspects_order(name: str) -> list[str]:
    """By epoch, then by id, with numbers as numbers, as in the same log saved as JSON."""
    sample_id, _, epoch = name.removeprefix("samples/").removesuffix(".json").rpartition("_epoch_")
    return [piece.zfill(20) if piece.isdecimal() else piece for piece in (epoch, sample_id)]


def _is_sample(name: str) -> bool:
    return name.startswith("samples/") and name.endswith(".json")


def rows_in(document: Any, options: DataOptions) -> list[Any]:
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or options.rows:
        return [document]
    if _is_split(document):
        return _table_rows(document["data"], index=document.get("index"), columns=document["columns"])
    if _is_by_index(document, options):
        return _table_rows(list(document.values()), index=list(document))
    if _is_by_column(document, options):
        return _table_rows(document)
    wrappers = _wrappers(document, options)
    if not wrappers:
        return [document]
    if len(wrappers) > 1:
        raise UserError(f"the rows could be under any of {listed(wrappers)}. Choose with --rows.")
    _refuse_shared_parts(document, wrappers[0], options)
    return document[wrappers[0]]


def _wrappers(document: dict[str, Any], options: DataOptions) -> list[str]:
    """The keys that rows could be under. A document with a conversation of its own is a row, and has none."""
    usual = [key for key in _USUAL_WRAPPERS if isinstance(document.get(key), list)]
    if usual:
        return usual
    wrappers = [key for key, value in document.items() if _is_list_of_rows(value, options)]
    own = [key for key in document if is_telling(key, options) and key not in wrappers]
    if wrappers and own and all(usual_part(key) in ("prompt", "text") and not is_named(key, options) for key in own):
        raise UserError(
            f"this could be one row, with its prompt in {shown(own[0])}, or the rows under {shown(wrappers[0])}. "
            "Choose with --prompt-column or --rows."
        )
    return [] if own else wrappers


def _is_list_of_rows(value: Any, options: DataOptions) -> bool:
    if not isinstance(value, list) or not value:
        return False
    first = value[0]
    if isinstance(first, list):  # a row may be a bare list of messages
        return bool(first) and _is_message(first[0])
    return _is_row(first, options)


def _is_row(value: Any, options: DataOptions) -> bool:
    if not isinstance(value, dict):
        return False
    telling = [key for key in value | with_usual_paths(common_row(value)) if is_telling(key, options)]
    if _is_message(value):  # which may have a `text` too
        return any(usual_part(key) != "text" for key in telling)
    return bool(telling)


def _is_message(value: Any) -> bool:
    return is_message(value) or (isinstance(value, dict) and any(key in value for key in _MESSAGE_KEYS))


def _refuse_shared_parts(document: dict[str, Any], wrapper: str, options: DataOptions) -> None:
    for key, value in document.items():
        part = usual_part(key)
        is_for_the_model = part in ("system", "tools") and key != "instructions"  # those are often for people
        if is_for_the_model and value and options.column_of(str(part)) is None:
            raise UserError(
                f"{shown(key)} lies beside the rows, and would not reach the model. "
                f"Pass --rows {wrapper} to give it to every row, or --{part}-column '' to leave it out."
            )


def _is_split(document: dict[str, Any]) -> bool:
    """As in {"columns": ["prompt"], "data": [["Hi"]]}."""
    keys = document.keys() - {"index", "index_names", "column_names"}
    return keys == {"columns", "data"} and _is_list_of_plain_cells(document["columns"])


def _is_by_index(document: dict[str, Any], options: DataOptions) -> bool:
    """As in {"0": {"prompt": "Hi"}}."""
    if not document or any(is_named(key, options) for key in document):
        return False
    if all(key.isdecimal() for key in document):
        return all(isinstance(value, dict) for value in document.values())
    return all(_is_row(value, options) for value in document.values())


def _is_by_column(document: dict[str, Any], options: DataOptions) -> bool:
    """As in {"prompt": {"0": "Hi"}}, which is pandas' default, or {"prompt": ["Hi"], "label": [0]}."""
    columns = list(document.values())
    if len(columns) > 1 and all(map(_is_list_of_plain_cells, columns)):
        return any(is_telling(key, options) for key in document)
    if not columns or not all(isinstance(column, dict) for column in columns):
        return False
    index = columns[0].keys()
    if index and all(key.isdecimal() for column in columns for key in column):
        return True
    are_fields = _is_message(columns[0]) or any(is_telling(key, options) for key in index)
    return not are_fields and all(column.keys() == index for column in columns)


def _is_list_of_plain_cells(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(item, dict | list) for item in value)


def _table_rows(cells: Any, index: Any = None, columns: Any = None) -> list[dict[str, Any]]:
    import pandas as pd

    try:
        # As objects, so that the id 007 and the prompt NA stay as they were typed.
        table = pd.DataFrame(cells, index=index, columns=columns, dtype=object)
    except (ValueError, TypeError) as error:
        raise UserError(f"this is not a whole table of pandas' ({error}). Export it again.") from error
    unique_keys([(str(name), None) for name in table.columns])
    has_id = any(usual_part(str(name)) == "id" for name in table.columns)
    is_numbered = all(str(name).isdecimal() for name in table.index)
    if not has_id and not is_numbered:
        table["id"] = [str(name) for name in table.index]
    return [json_value(row) for row in table.to_dict("records")]
