"""The file formats, by the ending of a file's name. A new format is one entry here."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from actcache.data.arrow import read_parquet
from actcache.data.csv_files import read_delimited
from actcache.data.eval_logs import read_eval_log
from actcache.data.json_files import read_json, read_json_lines
from actcache.data.options import DataOptions
from actcache.data.record import Record
from actcache.data.workbooks import read_workbook
from actcache.errors import UserError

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
