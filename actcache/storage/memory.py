"""How much of the host's memory this process may still take."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

# The shares of the free memory that training fills with chunks by default.
HOST_SHARE = 0.6  # for all of a machine's workers together
CARD_SHARE = 0.9

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


class _Accounting(NamedTuple):
    """Where one version of Linux's control groups keeps its memory figures."""

    folder: str
    limit: str
    usage: str
    file_cache: tuple[str, ...]  # the lines of memory.stat that the kernel frees on demand


_VERSION_1 = _Accounting(
    "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_VERSION_2 = _Accounting("", "memory.max", "memory.current", ("active_file", "inactive_file"))


def free_host_memory() -> int:
    """Bytes that the machine has free, or that a container's or a Slurm job's limit leaves, whichever is less."""
    return max(0, min([psutil.virtual_memory().available, *_room_under_limits()]))


def _room_under_limits() -> Iterator[int]:
    """A limit may be set on this process's control group or on any above it."""
    if not OWN_CGROUPS.exists():
        return
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        accounting = _VERSION_1 if controllers else _VERSION_2
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            room = _room_in(CGROUP_ROOT / accounting.folder / level, accounting)
            if room is not None:
                yield room


def _room_in(folder: Path, accounting: _Accounting) -> int | None:
    try:
        limit = int((folder / accounting.limit).read_text())
        usage = int((folder / accounting.usage).read_text())
        figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # the group is hidden from a container, or its limit reads "max"
        return None
    return limit - usage + sum(int(figures.get(name, 0)) for name in accounting.file_cache)
