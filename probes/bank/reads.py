"""Files read before they are needed, and local copies of remote ones."""

import shutil
import tempfile
import threading
import uuid
from concurrent.futures import Executor, Future
from pathlib import Path

from actcache.storage import Files, Folder


class Reads:
    """Keeps the first `disk_cache` bytes from remote stores. Epochs read all alike, so eviction would gain nothing."""

    def __init__(self, threads: Executor, disk_cache: int) -> None:
        self._threads, self._ahead = threads, dict[tuple[str, str], Future]()
        self._folder = tempfile.TemporaryDirectory(prefix="actcache-")
        self._room = min(disk_cache, shutil.disk_usage(self._folder.name).free // 2)
        self._copies: dict[tuple[str, str], Path] = {}
        self._guard = threading.Lock()

    def start(self, files: Files, key: str) -> None:
        self._ahead[files.location, key] = self._threads.submit(self._fetch, files, key)

    def __call__(self, files: Files, key: str) -> bytes | None:
        started = self._ahead.pop((files.location, key), None)
        return started.result() if started else self._fetch(files, key)

    def _fetch(self, files: Files, key: str) -> bytes | None:
        if path := self._copies.get((files.location, key)):
            return path.read_bytes()
        data = files.read(key)
        with self._guard:
            if data is None or isinstance(files, Folder) or len(data) > self._room:
                return data
            self._room -= len(data)
        path = Path(self._folder.name, uuid.uuid4().hex)
        path.write_bytes(data)
        self._copies[files.location, key] = path
        return data

    def close(self) -> None:
        self._folder.cleanup()
