"""How much memory a bank may keep chunks in, and how large its blocks are."""

from typing import NamedTuple

import torch

from actcache.storage import CARD_SHARE, HOST_SHARE, Copies, free_host_memory

HOST_FLOOR = 0.2  # of the memory that was free at the start; below it, no more is taken
CARD_WORKING_BYTES = 6 << 30  # for a block's logits and gradients, and the reader's ring
COPIES_OF_WEIGHTS = 16  # moments, gradients, best weights, checkpoints and folds

# A window holds the chunks of the block that is being multiplied. It depends on the hardware alone.
CARD_WINDOW_SHARE = 0.1
HOST_WINDOW_BYTES = 1 << 27

BLOCK_TOKENS = {"cpu": 1 << 14, "cuda": 1 << 18, "mps": 1 << 14}
BLOCK_VALUES = 1 << 26  # padding and turn attention can multiply it by 20, which must still fit CARD_WORKING_BYTES
VALUES_OF_A_PROBE = 32  # for each token, roughly, that an aggregator keeps for its backward pass


class Budget(NamedTuple):
    """Bytes of chunks to keep in each place, nearest to the device first. `Budget()` keeps none."""

    device: int = 0
    host: int = 0
    disk: int = 0  # only for chunks that are remote, or that were projected
    leave_free: int = 0  # of the host's memory

    def copies(self) -> Copies:
        return Copies(memory=self.host, disk=self.disk, leave_free=self.leave_free)


def choose_budget(
    device: torch.device, memory: int | None, disk_cache: int, weight_bytes: int = 0, workers_here: int = 1
) -> Budget:
    """`memory` is the user's limit for the device. None takes what is free there, and then on the host."""
    if memory is not None:
        return Budget(device=memory, disk=disk_cache)
    free = free_host_memory()
    for_weights = COPIES_OF_WEIGHTS * weight_bytes
    host = int(HOST_SHARE * free / workers_here)
    on_card = 0
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free_on_card, _ = torch.cuda.mem_get_info(device)
        on_card = int(CARD_SHARE * free_on_card) - CARD_WORKING_BYTES - for_weights
    else:
        host -= for_weights
    return Budget(device=max(0, on_card), host=max(0, host), disk=disk_cache, leave_free=int(HOST_FLOOR * free))


def window_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(CARD_WINDOW_SHARE * torch.cuda.get_device_properties(device).total_memory)
    return HOST_WINDOW_BYTES


def block_tokens(device: torch.device, columns: int, probes: int) -> int:
    """As many as keep a large bank's logits within bounds."""
    values_of_a_token = max(1, columns + VALUES_OF_A_PROBE * probes)
    return max(256, min(BLOCK_TOKENS[device.type], BLOCK_VALUES // values_of_a_token))
