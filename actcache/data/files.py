"""Opening a file, gzipped or not, as bytes or as text."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from actcache.data.values import MAX_ROW_CHARACTERS, ROW_TOO_LARGE, SURROGATE, check_expansion
from actcache.errors import UserError

_ENCODING_REMEDY = (
    "Save the file as UTF-8, or name its encoding: --text-encoding cp1252 for Excel's plain CSV, "
    "--text-encoding utf-16 for its Unicode text and for PowerShell's output."
)


def open_bytes(path: Path) -> IO[bytes]:
    if path.suffix.lower() != ".gz":
        return path.open("rb")
    # A first pass finds a bomb or a cut-off download at gzip's speed, before any row is held in memory.
    stored_bytes = path.stat().st_size
    try:
        with gzip.open(path) as file:
            while file.read(1 << 20):
                check_expansion(str(path), stored_bytes, file.tell())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file ({error}). Fetch or compress it again.") from error
    return cast(IO[bytes], gzip.open(path))


def read_lines(path: Path, encoding: str | None, *, one_row_at_most: bool = True) -> Iterator[str]:
    """The lines, each ending in LF whatever the file has, so that a file saved on Windows gives the same tokens."""
    limit = MAX_ROW_CHARACTERS + 1 if one_row_at_most else -1
    try:
        # Undecodable bytes are let through as surrogates, so that the error can name their line.
        with open_bytes(path) as raw, io.TextIOWrapper(raw, encoding or "utf-8-sig", "surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(limit), ""), 1):
                if len(line) == limit:
                    raise UserError(f"{path}, line {number}: {ROW_TOO_LARGE}")
                if (not line.isascii() and SURROGATE.search(line)) or (number == 1 and "\0" in line):
                    raise UserError(f"{path}, line {number}: not {encoding or 'UTF-8'} text. {_ENCODING_REMEDY}")
                yield line.removeprefix("\ufeff") if number == 1 else line
    except (LookupError, UnicodeError) as error:
        raise UserError(f"{path} cannot be read as {encoding} ({error}). {_ENCODING_REMEDY}") from error
