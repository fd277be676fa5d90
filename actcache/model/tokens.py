"""An exchange as token ids, and the prefixes that exchanges share."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Tokens(NamedTuple):
    """A rendered exchange."""

    ids: np.ndarray  # all that the model reads
    roles: np.ndarray  # indices into ROLES, one for each id
    opening: int  # leading tokens that are the template's own, and are not stored
    shared: int = 0  # leading tokens to compute once for all the rows that begin with them

    @property
    def length(self) -> int:
        return len(self.ids) - self.opening

    @property
    def prefix(self) -> bytes:
        return self.ids[: self.shared].tobytes()

    @property
    def fingerprint(self) -> int:
        return int.from_bytes(hashlib.blake2b(self.ids[self.opening :].tobytes(), digest_size=7).digest())


def _turn_prefixes(tokens: Tokens) -> list[tuple[int, int]]:
    """The length and a hash of each long prefix that ends where the role changes."""
    prefixes, start, running = [], 0, 0
    for end in (np.flatnonzero(np.diff(tokens.roles)) + 1).tolist():
        running, start = hash((running, tokens.ids[start:end].tobytes())), end
        if end - tokens.opening >= 32:
            prefixes.append((end, running))
    return prefixes


def mark_shared(exchanges: Sequence[Tokens]) -> list[Tokens]:
    """Share the leading turns, such as a system prompt, whose reuse saves most; or else the opening.

    A shared prefix needs an attention mask, which is slower than the causal kernel, so long rows skip short ones.
    """
    candidates = [_turn_prefixes(tokens) for tokens in exchanges]
    counts = Counter(prefix for prefixes in candidates for prefix in prefixes)
    marked = []
    for tokens, prefixes in zip(exchanges, candidates, strict=True):
        savings = [((counts[prefix] - 1) * prefix[0], prefix[0]) for prefix in prefixes if counts[prefix] > 1]
        shared = max(savings, default=(0, tokens.opening))[1]
        marked.append(tokens._replace(shared=shared if shared * 24 >= len(tokens.ids) else 0))
    return marked
