"""A Hugging Face dataset, on the Hub or in a folder."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from actcache.data.arrow import class_names, with_class_names
from actcache.data.formats import FORMATS, format_of, read_file
from actcache.data.options import DataOptions
from actcache.data.record import Record, listed, located
from actcache.data.values import without_nulls
from actcache.errors import UserError
from actcache.support.extras import import_extra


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
