"""Cutting sequences into padded batches, without touching a tensor."""

from collections.abc import Sequence

import numpy as np


def cut_batches(lengths: Sequence[int] | np.ndarray, budget: int, overhead: int) -> list[slice]:
    """Cut lengths, longest first, into the runs that cost least.

    A run costs its padded size plus `overhead`, and holds at most `budget` padded tokens or one sequence.
    """
    count = len(lengths)
    cost, stop = np.zeros(count + 1), np.zeros(count, int)
    for start in reversed(range(count)):
        longest = int(lengths[start])
        sizes = np.arange(1, min(count - start, max(1, budget // longest)) + 1)
        options = sizes * longest + overhead + cost[start + sizes]
        best = options.argmin()
        cost[start], stop[start] = options[best], start + sizes[best]
    batches, start = [], 0
    while start < count:
        batches.append(slice(start, int(stop[start])))
        start = int(stop[start])
    return batches
