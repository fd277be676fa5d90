"""The records of a file, a folder, a Hugging Face dataset or an iterable. A new format is one entry in FORMATS."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from actcache.data.apis import LOG_FILES
from actcache.data.json_files import read_eval_log, read_json, read_json_lines
from actcache.data.options import DataOptions
from actcache.data.tables import class_names, read_delimited, read_parquet, read_workbook, with_class_names
from actcache.data.values import Record, json_value, listed, located, without_nulls
from actcache.errors import UserError
from actcache.support.extras import import_extra

_HUB_NAME = re.compile(r"\w[\w-]*/\w[\w.-]*")

FORMATS: dict[str, Callable[[Path, DataOptions], Iterator[Record]]] = {
    "jsonl": read_json_lines,
    "ndjson": read_json_lines,
    "json": read_json,
    "csv": partial(read_delimited, usual_delimiter=","),
    "tsv": partial(read_delimited, usual_delimiter="\t"),
    "xlsx": read_workbook,
    "parquet": read_parquet,
    "eval": read_eval_log,
}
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


def format_of(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix.removeprefix(".")


def read_file(path: Path, options: DataOptions) -> Iterator[Record]:
    name = (options.file_format or format_of(path.name)).lower()
    if name not in FORMATS:
        raise UserError(
            f"{path}: the format {name!r} is not one of {', '.join(FORMATS)}. "
            "Export the data as one of them or, if it is one already, name it with --file-format."
        )
    return FORMATS[name](path, options)


def read_dataset(name: str, options: DataOptions) -> Iterator[Record]:
    what = "this folder is not" if Path(name).is_dir() else "no such file, and not"
    with located(f"{name}: {what} readable as a Hugging Face dataset"):
        datasets = import_extra("datasets", "datasets")
    try:
        yield from _load(datasets, name, options)
    except UserError:
        raise
    except Exception as error:  # `datasets` passes on the errors of every library beneath it
        raise UserError(
            f"{name}: {what} a Hugging Face dataset that can be loaded. Check the name, --config and --split. "
            f"The cause: {error.__cause__ or error}"
        ) from error


def dataset_records(dataset: Any, name: str) -> Iterator[Record]:
    names = class_names(dataset.features.to_dict()) if dataset.features else {}
    for number, cells in enumerate(dataset, 1):
        yield Record(f"{name}, row {number}", with_class_names(without_nulls(cells), names))


def _load(datasets: ModuleType, name: str, options: DataOptions) -> Iterator[Record]:
    if any(Path(name, marker).is_file() for marker in ("state.json", "dataset_dict.json")):
        saved = datasets.load_from_disk(name)
        splits = saved if isinstance(saved, Mapping) else {str(saved.split or "train"): saved}
        yield from dataset_records(splits[_chosen_split(name, splits, options)], name)
        return
    builder = datasets.load_dataset_builder(name, options.config)
    split = _chosen_split(name, builder.config.data_files, options)
    files = builder.config.data_files[split]
    if not all(format_of(file) in FORMATS for file in files):
        yield from dataset_records(datasets.load_dataset(name, options.config, split=split), name)
        return
    # `datasets` only finds the files: its own readers would turn the id 007 into 7, and the prompt NA into nothing.
    names = class_names(builder.info.features.to_dict()) if builder.info.features else {}
    for file in files:
        for place, cells in read_file(Path(datasets.DownloadManager().download(file)), options):
            yield Record(place, with_class_names(cells, names))


def _chosen_split(name: str, splits: Mapping[Any, Any], options: DataOptions) -> str:
    names = [str(split) for split in splits]
    chosen = options.split or (names[0] if len(names) == 1 else "")
    if chosen not in names:
        raise UserError(f"{name} has the splits {listed(names)}. Choose one with --split.")
    return chosen
