"""Writing results without ever replacing a file that someone else wrote."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from actcache import UserError
from actcache.support import parse, replace_file


def local_path(path: str | os.PathLike) -> Path:
    if "://" in os.fspath(path):
        raise UserError("Only stores can be URLs. Give a local path for the results.")
    return Path(path).expanduser().absolute()


def new_file(path: str | os.PathLike, overwrite: bool) -> Path:
    """Check a single output file before the work starts."""
    path = local_path(path)
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give a file's name as --out.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists. Choose another --out, or pass --overwrite.")
    return path


class OutputFolder:
    """A folder with a record that lists the files written there. A name is listed before its file is written."""

    def __init__(self, path: str | os.PathLike, record_name: str) -> None:
        self.path = local_path(path)
        self.record_path = self.path / record_name
        if self.path.is_file():
            raise UserError(f"{self.path} is a file. Give a folder as --out.")
        self._read_record()

    def _read_record(self) -> None:
        self.record: dict[str, Any] = {"writer": "actcache", "files": []}
        if self.record_path.exists():
            self.record = parse(self.record_path.read_bytes())
            if not isinstance(self.record, dict) or self.record.get("writer") != "actcache":
                raise self._foreign(self.record_path.name)
        # A record that was edited or came from elsewhere must not reach outside its folder.
        self.record["files"] = [name for name in self.record["files"] if ".." not in name.split("/") and name[0] != "/"]

    def _foreign(self, name: str) -> UserError:
        return UserError(f"{self.path / name} exists and was not written by this command. Choose another --out.")

    @contextmanager
    def lock(self) -> Iterator[None]:
        try:
            held = filelock.FileLock(self.path / ".lock", blocking=False).acquire()
        except filelock.Timeout:
            raise UserError(
                f"Another process is writing to {self.path}. Wait for it, or choose another --out."
            ) from None
        with held:
            self._read_record()
            yield

    def note(self, **facts: Any) -> None:
        self.record |= facts
        replace_file(self.record_path, json.dumps(self.record, indent=1).encode())

    def check(self, names: Iterable[str]) -> None:
        for name in set(names) - set(self.record["files"]):
            if (self.path / name).exists():
                raise self._foreign(name)

    def claim(self, names: Iterable[str]) -> None:
        self.check(names := list(names))
        self.note(files=sorted({*self.record["files"], *names}))

    def write(self, files: Mapping[str, bytes]) -> None:
        self.claim(files)
        for name, data in files.items():
            replace_file(self.path / name, data)

    def keep_only(self, names: Iterable[str]) -> None:
        """Delete the other files that the record lists."""
        kept = set(names) & set(self.record["files"])
        for name in set(self.record["files"]) - kept:
            (self.path / name).unlink(missing_ok=True)
        self.note(files=sorted(kept))

    def replace_all(self, files: Mapping[str, bytes]) -> None:
        with self.lock():
            self.write(files)
            self.keep_only(files)


def csv_bytes(rows: Iterable[Mapping[str, Any]]) -> bytes:
    """CSV in which text that a spreadsheet would run as a formula gets a leading apostrophe. NaN is left blank."""

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return f"'{value}" if value.lstrip().startswith(tuple("=+-@")) or value.startswith(tuple("\t\r")) else value
        return None if value != value else value

    text = io.StringIO()
    writer = csv.writer(text)
    for number, row in enumerate(rows):
        if number == 0:
            writer.writerow(map(cell, row))
        writer.writerow(map(cell, row.values()))
    return text.getvalue().encode()
