"""Telling a file from a dataset's name, a folder or rows in memory."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from actcache.data.apis import LOG_FILES
from actcache.data.formats import FORMATS, format_of, read_file
from actcache.data.hugging_face import dataset_records, read_dataset
from actcache.data.options import DataOptions
from actcache.data.record import Record, located
from actcache.data.values import json_value
from actcache.errors import UserError

_HUB_NAME = re.compile(r"\w[\w-]*/\w[\w.-]*")
_FILE_ENDINGS = {*FORMATS, "txt", "xls", "zip", "zst", "arrow"}


def source_name(data: object) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "data"


def read_records(data: str | os.PathLike | Iterable[Any], options: DataOptions) -> Iterator[Record]:
    name = source_name(data)
    if not isinstance(data, str | os.PathLike):
        if hasattr(data, "features") and hasattr(data, "with_format"):  # by its traits, to spare the import
            return dataset_records(data, name)
        return _records_in_memory(data, name)
    path = Path(data).expanduser()
    if name and path.is_dir():
        return _read_folder(path, options)
    if name and path.exists():
        if options.config or options.split:
            raise UserError(f"{name} is one file, and --config and --split are for Hugging Face datasets. Drop them.")
        return read_file(path, options)
    if isinstance(data, str) and _is_hub_name(name):
        return read_dataset(name, options)
    raise UserError(f"{name}: no such file. Give a file, a dataset's folder, or a Hugging Face name as owner/name.")


def _read_folder(folder: Path, options: DataOptions) -> Iterator[Record]:
    """Logs are all read, whereas a dataset's files are sorted into splits by words such as `eval` in their names."""
    logs = {file for pattern in LOG_FILES for file in folder.rglob(pattern) if file.is_file()}
    if not logs or options.config or options.split:
        yield from read_dataset(str(folder), options)
        return
    for file in sorted(logs):
        yield from read_file(file, options)


def _records_in_memory(rows: Iterable[Any], name: str) -> Iterator[Record]:
    """As a file would give them: the rows of a DataFrame have NumPy's arrays for lists, and NaN for null."""
    for number, cells in enumerate(rows, 1):
        place = f"{name}, row {number}"
        with located(place):
            record = Record(place, json_value(cells) if isinstance(cells, Mapping) else cells)
        yield record


def _is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and format_of(name) not in _FILE_ENDINGS and not Path(name).parent.is_dir()
