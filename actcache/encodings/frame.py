"""The coordinates in which activations are stored and probes are trained.

Shapes: L layers, H hidden, R rank, C columns of weights, K coordinates of a layer (R if the frame is narrow, else H).
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from actcache.errors import UserError

# The share of a weight's norm that may lie outside a frame's subspace. Two measurements of one frame, in bfloat16 and
# in float32, leave at most 0.003 outside on SmolLM2-135M. The weights of a wider frame leave far more.
TOLERANCE = 0.02
# Tokens' worth of weight that a layer's typical variance gets in each feature's, so that none comes out near zero.
PRIOR_TOKENS = 4


@lru_cache(maxsize=4)
def _directions(hidden: int, rank: int) -> Tensor:
    """Orthonormal columns [H, R] of the DCT-IV, in an order that a hash fixes.

    A closed form is the same on any machine, which a random generator and a QR decomposition are not.
    """
    order = sorted(range(hidden), key=lambda column: hashlib.sha256(f"direction {column}".encode()).digest())
    steps_HR = np.outer(2 * np.arange(hidden) + 1, 2 * np.array(order[:rank]) + 1) % (8 * hidden)
    directions_HR = math.sqrt(2 / hidden) * np.cos(steps_HR * (math.pi / (4 * hidden)))
    with torch.inference_mode(False):  # it is cached, and may later meet tensors that need gradients
        return torch.from_numpy(directions_HR.astype(np.float32))


def signs_of(site: str, layers: Sequence[int], hidden: int) -> Tensor:
    """A sign for each feature [L, H], from a hash. They give each site and layer a subspace of its own."""
    hashes = [list(hashlib.shake_256(f"signs {site} {layer}".encode()).digest(hidden)) for layer in layers]
    return 1 - 2 * (torch.tensor(hashes) % 2).float()


def deviation_of(variance_LH: Tensor, tokens: int | Tensor) -> Tensor:
    """What to divide each feature by, given its variance over so many tokens. In a constant layer that is 1."""
    typical_L1 = variance_LH.median(-1, keepdim=True).values
    shrunk_LH = (tokens * variance_LH + PRIOR_TOKENS * typical_L1) / (tokens + PRIOR_TOKENS)
    return torch.where(typical_L1 > 1e-20, shrunk_LH.sqrt(), 1.0)


@dataclass(frozen=True, eq=False)
class Frame:
    """A full frame's coordinates are the standardised features, `(activations - mean) / deviation`.

    A narrow frame multiplies those by `basis`, which keeps `rank` directions of each layer.
    """

    mean: Tensor  # [L, H]
    deviation: Tensor  # [L, H]
    signs: Tensor  # [L, H]
    rank: int | None = None

    @property
    def hidden(self) -> int:
        return self.mean.shape[1]

    @property
    def size(self) -> int:
        """The number of coordinates of one layer."""
        return self.rank or self.hidden

    @cached_property
    def directions(self) -> Tensor:
        """A narrow frame's basis before each layer's signs are applied: [H, R]. A lower rank has the first columns."""
        return _directions(self.hidden, self.size).to(self.mean.device)

    @property
    def basis(self) -> Tensor | None:
        """Orthonormal columns [L, H, R], or None for a full frame."""
        if self.rank is None:
            return None
        return self.signs[:, :, None] * self.directions

    def _narrow(self, features_LH: Tensor) -> Tensor:
        if self.rank is None:
            return features_LH
        return (features_LH * self.signs) @ self.directions

    def _widen(self, coordinates_LK: Tensor) -> Tensor:
        if self.rank is None:
            return coordinates_LK
        return (coordinates_LK @ self.directions.T) * self.signs

    def project(self, acts_LH: Tensor) -> Tensor:
        """The coordinates [..., L, K] of raw activations [..., L, H]."""
        return self._narrow((acts_LH - self.mean) / self.deviation)

    def restore(self, coordinates_LK: Tensor) -> Tensor:
        """Raw activations with these coordinates. In the directions that a narrow frame drops, they are the mean."""
        return self._widen(coordinates_LK) * self.deviation + self.mean

    def to_raw(self, weight_CLK: Tensor, bias_C: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias that give, on raw activations, what these give on coordinates."""
        weight_CLH = self._widen(weight_CLK) / self.deviation
        return weight_CLH, bias_C - (weight_CLH * self.mean).sum(2).sum(1)

    def share_outside(self, weight_CLH: Tensor) -> float:
        """The largest share of a column's norm that lies in the directions that this frame drops."""
        standard_CLH = weight_CLH * self.deviation
        outside_CLH = standard_CLH - self._widen(self._narrow(standard_CLH))
        shares_C = outside_CLH.flatten(1).norm(dim=1) / standard_CLH.flatten(1).norm(dim=1).clamp(min=1e-30)
        return shares_C.max().item()

    def holds(self, weight_CLH: Tensor) -> bool:
        """Whether the coordinates are enough to apply these weights on raw activations."""
        return self.rank is None or self.share_outside(weight_CLH) <= TOLERANCE

    def narrowed(self, rank: int | None) -> "Frame":
        """The frame of a store of that rank, whose coordinates are the first `rank` of any wider narrow frame's."""
        if rank is None:
            return self
        if not 0 < rank <= self.size:
            raise UserError(f"Cannot keep {rank} of a layer's {self.size} directions. Use a lower --rank, above 0.")
        return replace(self, rank=rank)

    def take(self, indices: Sequence[int]) -> "Frame":
        """The frame of some of the layers, by their positions in this one."""
        rows = list(indices)
        return Frame(self.mean[rows], self.deviation[rows], self.signs[rows], self.rank)

    @staticmethod
    def join(frames: Sequence["Frame"]) -> "Frame":
        """The layers of several frames of one rank, one after another."""
        return Frame(
            mean=torch.cat([frame.mean for frame in frames]),
            deviation=torch.cat([frame.deviation for frame in frames]),
            signs=torch.cat([frame.signs for frame in frames]),
            rank=frames[0].rank,
        )

    def to(self, device: torch.device | str) -> "Frame":
        return Frame(self.mean.to(device), self.deviation.to(device), self.signs.to(device), self.rank)

    def equals(self, other: "Frame") -> bool:
        pairs = [(self.mean, other.mean), (self.deviation, other.deviation), (self.signs, other.signs)]
        return self.rank == other.rank and all(torch.equal(own, others) for own, others in pairs)

    def raw(self) -> "Frame":
        """The frame whose coordinates are the raw activations themselves."""
        return Frame(torch.zeros_like(self.mean), torch.ones_like(self.mean), self.signs)
