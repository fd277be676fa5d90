"""Copies of decoded chunks in the host's memory and on its disk, so that a later pass need not read the store.

Every pass reads all chunks alike, so the first ones to come are kept and none is ever evicted.
"""

import os
import shutil
import tempfile
import threading
from collections.abc import Hashable, Sequence
from typing import IO

import numpy as np

from actcache.storage.memory import free_host_memory

Arrays = Sequence[np.ndarray]  # the bytes of one chunk, each array flat


class Copies:
    """Keeps up to `memory` bytes in memory, and then up to `disk` bytes in a temporary file. Threads may share it.

    It stops taking memory once less than `leave_free` bytes are free, whichever program took the rest.
    """

    def __init__(self, memory: int = 0, disk: int = 0, leave_free: int = 0) -> None:
        self._memory_room = memory
        self._disk_room = min(disk, shutil.disk_usage(tempfile.gettempdir()).free // 2) if disk else 0
        self._leave_free = leave_free
        self._in_memory: dict[Hashable, Arrays] = {}
        self._file_offsets: dict[Hashable, int] = {}
        self._file: IO[bytes] | None = None
        self._file_size = 0
        self._lock = threading.Lock()

    def put(self, key: Hashable, arrays: Arrays, may_use_disk: bool) -> None:
        """Keep a copy if there is room."""
        size = sum(array.nbytes for array in arrays)
        if self._take_memory(size):
            self._in_memory[key] = [array.copy() for array in arrays]
        elif may_use_disk:
            self._write(key, arrays, size)

    def in_memory(self, key: Hashable) -> Arrays | None:
        return self._in_memory.get(key)

    def read_from_disk(self, key: Hashable, arrays: Arrays) -> bool:
        """Fill the arrays from the copy on disk, and say whether there was one."""
        if self._file is None or key not in self._file_offsets:
            return False
        os.preadv(self._file.fileno(), [array.data for array in arrays], self._file_offsets[key])
        return True

    def close(self) -> None:
        self._in_memory.clear()
        self._file_offsets.clear()
        if self._file:
            self._file.close()

    def _take_memory(self, size: int) -> bool:
        with self._lock:
            if size > self._memory_room:
                return False
            self._memory_room -= size
        return not self._leave_free or free_host_memory() - size >= self._leave_free

    def _write(self, key: Hashable, arrays: Arrays, size: int) -> None:
        with self._lock:
            offset = self._file_size
            if offset + size > self._disk_room:
                return
            self._file_size += size
            # The file has no name, so not even a killed process leaves it behind.
            self._file = self._file or tempfile.TemporaryFile(prefix="actcache-")  # noqa: SIM115, see close
        try:
            written = os.pwritev(self._file.fileno(), [array.data for array in arrays], offset)
        except OSError:  # a full disk costs only the copy
            return
        if written == size:
            self._file_offsets[key] = offset
