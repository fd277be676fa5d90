"""The files of one store, in a folder or behind a URL. Every write of a store goes through `Files.write`."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import filelock

from actcache.errors import UserError
from actcache.support.atomic import replace_file

LOCK = "parts/lock"
READ_BYTES = 1 << 24  # neighbouring ranges are read together up to this size, whose memory malloc still reuses


class Entry(NamedTuple):
    size: int
    modified: float


class ByteRange(NamedTuple):
    start: int
    stop: int


def _neighbours(ranges: Sequence[ByteRange]) -> list[list[ByteRange]]:
    """The ranges in runs that one read can fetch."""
    runs: list[list[ByteRange]] = []
    for each in ranges:
        if runs and runs[-1][-1].stop == each.start and each.stop - runs[-1][0].start <= READ_BYTES:
            runs[-1].append(each)
        else:
            runs.append([each])
    return runs


class Files(ABC):
    location: str

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2].removesuffix(".zarr")

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """The file's bytes, or None if it is not there."""

    def read_ranges(self, key: str, ranges: Sequence[ByteRange]) -> list[memoryview] | None:
        """Parts of a file, or None if it is not there. A range that passes the file's end comes back short."""
        runs = _neighbours(ranges)
        answers = self._read_spans(key, [ByteRange(run[0].start, run[-1].stop) for run in runs])
        if answers is None:
            return None
        pieces = []
        for run, answer in zip(runs, answers, strict=True):
            first = run[0].start
            pieces += [memoryview(answer)[start - first : stop - first] for start, stop in run]
        return pieces

    @abstractmethod
    def _read_spans(self, key: str, spans: Sequence[ByteRange]) -> list[bytes] | None:
        """The same, with one read for each span."""

    @abstractmethod
    def write(self, key: str, data: bytes) -> None:
        """Replace the file in one step."""

    @abstractmethod
    def sync(self, keys: Iterable[str]) -> None:
        """Return once these files would survive a power cut."""

    @abstractmethod
    def delete(self, key: str) -> None: ...

    def move(self, key: str, new_key: str) -> None:
        """Rename a file, in place of any that has the new name."""
        self.write(new_key, self.read(key) or b"")
        self.delete(key)

    @abstractmethod
    def entries(self) -> Iterator[tuple[str, Entry]]:
        """Every file, with its key."""

    @abstractmethod
    def lock(self) -> AbstractContextManager[None]:
        """Become the one writer, or refuse."""

    def free_bytes(self) -> int | None:
        return None

    def busy(self) -> UserError:
        return UserError(f"Another process is writing to {self.location}. Wait for it, or choose another --out.")


class Folder(Files):
    def __init__(self, path: str | os.PathLike) -> None:
        self.root = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100, a link keeps its own name
        self.location = str(self.root)

    def read(self, key: str) -> bytes | None:
        try:
            return (self.root / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _read_spans(self, key: str, spans: Sequence[ByteRange]) -> list[bytes] | None:
        try:
            with (self.root / key).open("rb", buffering=0) as file:
                return [os.pread(file.fileno(), stop - start, start) for start, stop in spans]
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, key: str, data: bytes) -> None:
        replace_file(self.root / key, data)

    def sync(self, keys: Iterable[str]) -> None:
        # The data is already synced; the names live in the folders.
        for folder in {parent for key in keys for parent in Path(key).parents}:
            descriptor = os.open(self.root / folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def delete(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)
        with suppress(OSError):  # the first folder that still holds something ends this
            for folder in Path(key).parents[:-1]:
                (self.root / folder).rmdir()

    def move(self, key: str, new_key: str) -> None:
        (self.root / new_key).parent.mkdir(parents=True, exist_ok=True)
        (self.root / key).replace(self.root / new_key)
        self.delete(key)  # for the sake of its folders

    def entries(self) -> Iterator[tuple[str, Entry]]:
        if self.root.is_file():
            raise UserError(f"{self.root} is a file, where a folder is needed. Choose another path.")
        for folder, _, names in os.walk(self.root, followlinks=True):
            for name in names:
                path = f"{folder}/{name}"  # pathlib would take longer than the disk
                with suppress(FileNotFoundError):
                    status = os.stat(path)  # noqa: PTH116
                    yield path.removeprefix(f"{self.root}/"), Entry(status.st_size, status.st_mtime)

    @contextmanager
    def lock(self) -> Iterator[None]:
        created = not self.root.exists()
        # The kernel holds this lock, so it ends with its process.
        lock = filelock.FileLock(self.root / LOCK, blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise self.busy() from None
        try:
            yield
        finally:
            unused = created and all(key == LOCK for key, _ in self.entries())
            if unused:
                # While the lock is held, so that no other writer can have taken this file.
                (self.root / LOCK).unlink(missing_ok=True)
            lock.release()
            if unused:
                # Only now, since NFS keeps an open file in its folder. A writer that has begun since keeps its files.
                with suppress(OSError):
                    (self.root / LOCK).parent.rmdir()
                    self.root.rmdir()

    def free_bytes(self) -> int:
        nearest = next(path for path in (self.root, *self.root.parents) if path.exists())
        return shutil.disk_usage(nearest).free
