"""A short fixed input and its activations, by which a model is recognised from its behaviour."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actcache.model.sites import collect

TEXT = (
    "On Tuesday, 14 ferries left the harbour before noon. Mara counted them from the bakery window, "
    'wrote {"boats": 14} in her notebook, and asked: why is the sea so calm today?'
)
LENGTH = 32


@dataclass(frozen=True, eq=False)
class Reference:
    """The ids are run as they are, with no template. Position 0 has far larger activations than the rest."""

    ids: np.ndarray  # int32 [tokens]
    activations: dict[str, Tensor]  # for each site, float32 [tokens, layers, hidden] on the CPU


def reference_ids(tokenizer: Any, context: int | None = None) -> np.ndarray:
    length = min(LENGTH, context or LENGTH)
    return np.array(tokenizer.encode(TEXT)[:length], np.int32)


def reference_of(model: Any, ids: Sequence[int] | np.ndarray, sites: Sequence[str], layers: Sequence[int]) -> Reference:
    """What the model, with its adapter if it has one, does on these ids."""
    ids = np.array(ids, np.int32)
    activations = collect(model, torch.from_numpy(ids).long()[None], sites, layers)
    return Reference(ids=ids, activations={site: acts_RTLH[0] for site, acts_RTLH in activations.items()})
