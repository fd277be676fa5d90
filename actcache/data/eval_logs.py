"""Inspect's .eval files: a zip archive, compressed with zstd, that has a JSON file for each sample."""

import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

from actcache.data.files import open_bytes
from actcache.data.limits import check_expansion
from actcache.data.options import DataOptions
from actcache.data.record import Record, located
from actcache.data.values import JSON_DECODER, json_errors
from actcache.errors import UserError

if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, zipfile

_CHUNKED_SAMPLE = re.compile(r"_epoch_\d+/")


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
