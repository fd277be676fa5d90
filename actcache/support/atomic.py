"""Writing a file so that a crash leaves the old one or the new one."""

import os
import uuid
from pathlib import Path

PARTIAL = ".actcache-partial"


def replace_file(path: Path, data: bytes) -> None:
    """Write `path` whole or not at all, with the data on disk before it gets its name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
