"""Parquet, and the habits of Arrow tables that it shares with Hugging Face datasets."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from actcache.data.files import open_bytes
from actcache.data.limits import check_expansion
from actcache.data.options import DataOptions
from actcache.data.record import Record, located
from actcache.data.values import unique_keys, without_nulls
from actcache.errors import UserError

_BATCH_ROWS = 32  # few, as one stored value can expand into every row of a batch


def read_parquet(path: Path, options: DataOptions) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    stored_bytes = path.stat().st_size
    try:
        with open_bytes(path) as raw, pq.ParquetFile(raw) as file:
            schema = file.schema_arrow
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_expansion(str(path), stored_bytes, sum(group.total_byte_size for group in groups))
            with located(str(path)):
                unique_keys([(name, None) for name in schema.names])
            about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            names = class_names(about.get("info", {}).get("features", {}))
            number = expanded_bytes = 0
            for batch in file.iter_batches(_BATCH_ROWS):
                expanded_bytes += batch.nbytes
                check_expansion(str(path), stored_bytes, expanded_bytes)
                for cells in batch.to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    yield Record(f"{path}, row {number}", with_class_names(without_nulls(cells), names))
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise UserError(f"{path} cannot be read as Parquet ({error}). Fetch or export it again.") from error


def class_names(features: Mapping[str, Any]) -> dict[str, list[str]]:
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def with_class_names(cells: Any, names: Mapping[str, list[str]]) -> Any:
    """A ClassLabel's numbers follow the order of its names, so 0 may well mean "unsafe". -1 means no label."""
    for column, classes in names.items():
        number = cells.get(column)
        if type(number) is int:
            cells[column] = classes[number] if 0 <= number < len(classes) else None
    return cells
