"""Writing results without ever replacing a file that someone else wrote."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from actcache import UserError
from actcache.data import escaped
from actcache.support import parse, replace_file

if TYPE_CHECKING:
    import pandas as pd

STAGING = ".actcache-staging"  # where a folder's next files wait until all are written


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


def _is_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


class OutputFolder:
    """A folder with a record that lists the files written there. A name is listed before its file is written."""

    def __init__(self, path: str | os.PathLike, record_name: str) -> None:
        self.path = local_path(path)
        self.record_path = self.path / record_name
        if self.path.is_file():
            raise UserError(f"{self.path} is a file. Give a folder as --out.")
        if (self.path / "zarr.json").exists():
            raise UserError(f"{self.path} is a store. Give another folder as --out.")
        self.record = self._read_record()

    def _read_record(self) -> dict[str, Any]:
        if not self.record_path.exists():
            return {"writer": "actcache", "files": []}
        record = parse(self.record_path.read_bytes())
        if not isinstance(record, dict) or record.get("writer") != "actcache":
            raise self._foreign(self.record_path.name)
        # A record that was edited or came from elsewhere must not reach outside its folder.
        record["files"] = [name for name in record["files"] if _is_inside(name)]
        return record

    def _foreign(self, name: str) -> UserError:
        return UserError(f"{self.path / name} exists and was not written by this command. Choose another --out.")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other processes out, and read the record afresh."""
        try:
            held = filelock.FileLock(self.path / ".lock", blocking=False).acquire()
        except filelock.Timeout:
            raise UserError(
                f"Another process is writing to {self.path}. Wait for it, or choose another --out."
            ) from None
        with held:
            self.record = self._read_record()
            yield

    def note(self, **facts: Any) -> None:
        """Add facts to the record, and save it."""
        self.record.update(facts)
        replace_file(self.record_path, json.dumps(self.record, indent=1).encode())

    def check(self, names: Iterable[str]) -> None:
        """Refuse to go on if one of these files is there and is not ours."""
        for name in set(names) - set(self.record["files"]):
            if (self.path / name).exists():
                raise self._foreign(name)

    def claim(self, names: Iterable[str]) -> None:
        """List these files as ours."""
        names = list(names)
        self.check(names)
        self.note(files=sorted({*self.record["files"], *names}))

    def write(self, files: Mapping[str, bytes]) -> None:
        """Add or replace these files, one at a time."""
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
        """Make these the folder's files. Wherever a kill strikes, no old file is left beside a new one.

        The old files stay until all the new ones are on disk. For the moment in which the old are deleted and the
        new are moved in, the record says `"finished": false`.
        """
        staging = self.path / STAGING
        with self.lock():
            self.check(files)
            self.note()
            shutil.rmtree(staging, ignore_errors=True)  # left by a kill
            for name, data in files.items():
                replace_file(staging / name, data)

            self.note(finished=False)
            self.keep_only([])
            self.claim(files)
            for name in files:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).replace(self.path / name)
            self.note(finished=True)
            shutil.rmtree(staging, ignore_errors=True)


def _as_plain_text(value: Any) -> Any:
    return escaped(value) if isinstance(value, str) else value


def csv_bytes(table: "pd.DataFrame | Iterable[Mapping[str, Any]]") -> bytes:
    """CSV in which text that a spreadsheet would run as a formula gets a leading apostrophe. NaN is left blank."""
    import pandas as pd

    frame = table.copy() if isinstance(table, pd.DataFrame) else pd.DataFrame(list(table), dtype=object)
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        frame[column] = pd.Series(map(_as_plain_text, frame[column]), index=frame.index, dtype=object)
    text = frame.rename(columns=_as_plain_text).to_csv(index=False, lineterminator="\r\n")
    return text.encode(errors="backslashreplace")
