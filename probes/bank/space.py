"""The coordinates in which a bank trains: raw activations, or the directions of a narrow frame.

Shapes: C columns, E exchanges, L planes, H hidden, F features of a plane (the rank, or H).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from actcache import Store, UserError
from actcache.encodings import Frame
from probes.bank.conversion import Conversion, Scaling
from probes.bank.weights import Weights
from probes.core.features import Features


@dataclass(frozen=True, eq=False)
class Space:
    features: Features
    hidden: int
    frame: Frame | None = None  # None at full width
    scaling: Scaling | None = None  # standardises the coordinates

    @staticmethod
    def of(stores: Sequence[Store], features: Features, rank: int | None = None) -> "Space":
        """The widest space that all the stores hold exactly, or its first `rank` directions."""
        # Among full stores, a frame that the model alone decides is the one that narrow stores will share.
        narrowest = min(stores, key=lambda store: (store.rank or store.hidden + 1, store.frame_depends_on_rows))
        if rank is None and narrowest.rank is None:
            return Space(features, narrowest.hidden)
        frame = frame_of(narrowest, features)
        if rank is not None and rank != frame.rank:
            if not 0 < rank <= frame.size:
                raise UserError(
                    f"The store {narrowest.name} keeps {frame.size} directions of each layer, "
                    f"so --rank must be from 1 to {frame.size}, not {rank}."
                )
            frame = frame.narrowed(rank)
        space = Space(features, narrowest.hidden, frame)
        space._check_held(stores, narrowest.name)
        return space

    @property
    def rank(self) -> int | None:
        return None if self.frame is None else self.frame.rank

    @property
    def width(self) -> int:
        return self.rank or self.hidden

    def scaled(self, scaling: Scaling | None) -> "Space":
        return replace(self, scaling=scaling)

    def planes_of(self, layer: int | None) -> list[int]:
        """The planes that a probe on one layer reads, or all of them."""
        return [index for index, (_, own) in enumerate(self.features.planes) if layer in (None, own)]

    def conversion(self, stored: Frame, device: torch.device) -> Conversion:
        """From coordinates in a store's frame to this space."""
        conversion = Conversion.between(stored, self.frame, device)
        return conversion if self.scaling is None else conversion.standardised(self.scaling)

    def to_raw(self, weights: Weights, layer: int | None = None) -> Weights:
        """The weights on raw activations that give the logits which these give in this space."""
        planes = self.planes_of(layer)
        weight_CLF, bias_C, head = weights.map(torch.Tensor.cpu)
        if self.scaling is not None:
            weight_CLF = weight_CLF / self.scaling.deviation[planes]
            bias_C = bias_C - (weight_CLF.double() * self.scaling.mean[planes]).sum((1, 2)).float()
        if self.frame is not None:
            weight_CLF, bias_C = self.frame.take(planes).to_raw(weight_CLF, bias_C)
        return Weights(weight_CLF, bias_C, head)

    def pooled_means(self, store: Store, device: str = "cpu") -> np.ndarray:
        """The mean of each row's features, as float32 [E, L, F]."""
        features = self.features
        values = [store.pooled_values(site, "mean", features.roles, features.layers, device) for site in features.sites]
        stored = Frame.join([store.code_frame(site, features.layers) for site in features.sites])
        means_LEF = self.conversion(stored, torch.device("cpu")).features(torch.cat(values, 1).transpose(0, 1))
        return means_LEF.transpose(0, 1).contiguous().numpy()

    def _check_held(self, stores: Sequence[Store], origin: str) -> None:
        """A narrow store that holds a random mixture of this space's directions holds them all."""
        generator = torch.Generator().manual_seed(0)
        mixture_CLF = torch.randn(1, len(self.features.planes), self.width, generator=generator)
        mixture_CLH = self.to_raw(Weights(mixture_CLF, torch.zeros(1), torch.zeros(0))).weight
        for store in stores:
            if store.rank is not None and not frame_of(store, self.features).holds(mixture_CLH):
                raise UserError(
                    f"The narrow stores {origin} and {store.name} keep different directions, so no probe is exact on "
                    "both. Extract them with the same model and version of actcache, or one of them at full width."
                )


def frame_of(store: Store, features: Features) -> Frame:
    """The store's frame for the planes of `features`."""
    return Frame.join([store.frame(site, features.layers) for site in features.sites])
