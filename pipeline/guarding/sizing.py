"""Choosing how narrow a guard's stores are."""

from actcache import Plan

RANKS = (256, 128, 64)
MEMORY_SHARE = 0.5  # of what is free; the model and the probes need the rest


def choose_rank(plan: Plan, tokens: int) -> int | None:
    """Full width on a CPU if the codes fit its memory; otherwise the highest rank that fits the disk.

    A GPU recomputes a token faster than a disk reads it at full width, so there the store is always narrow.
    """
    planes = len(plan.sites) * len(plan.layers)

    def fits(width: int, room: float | None) -> bool:
        return room is None or tokens * planes * width <= room  # a byte for each value

    ranks = [rank for rank in RANKS if rank < plan.hidden]
    fits_whole = fits(plan.hidden, MEMORY_SHARE * plan.free_ram) and fits(plan.hidden, plan.free_disk)
    if not ranks or (fits_whole and plan.free_gpu is None):
        return None
    return next((rank for rank in ranks if fits(rank, plan.free_disk)), ranks[-1])
