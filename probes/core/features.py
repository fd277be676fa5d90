"""Which activations a probe reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from actcache import UserError
from actcache.encodings import Statistics
from actcache.model import ModelIdentity, same_model
from actcache.settings import ROLES, SITES, Names, layers_text, pick

if TYPE_CHECKING:
    from actcache import Store


@dataclass(frozen=True)
class Features:
    site: str  # or several joined by +
    layers: tuple[int, ...]
    roles: tuple[str, ...] = ROLES  # the other roles' tokens are skipped, as if they were not there

    @property
    def sites(self) -> list[str]:
        return self.site.split("+")

    @property
    def planes(self) -> list[tuple[str, int]]:
        """The site and layer of each slice of the features. Shapes call their number L."""
        return [(site, layer) for site in self.sites for layer in self.layers]

    def keeps(self, role_indices: np.ndarray) -> np.ndarray:
        return np.array([role in self.roles for role in ROLES])[role_indices]

    def statistics(self, store: Store) -> Statistics:
        indices = [store.layers.index(layer) for layer in self.layers]
        pairs = [torch.stack(store.statistics(site))[:, indices] for site in self.sites]
        return Statistics(*torch.cat(pairs, 1))

    def affine(self, store: Store) -> tuple[Tensor, Tensor]:
        """The offset and gain [L, H] that decode this store."""
        return store.encoding.affine(self.statistics(store))

    def check(self, store: Store, model: ModelIdentity) -> None:
        """Refuse a store that lacks these activations of that model. An adapter makes no difference."""
        check_model(store.manifest.contents.model, model, f"The store {store.name}")
        if not set(self.sites) <= set(store.sites):
            raise UserError(
                f"The store {store.name} has the sites {','.join(store.sites)}, and {self.site} is needed. "
                "Extract it with that site."
            )
        if not set(self.layers) <= set(store.layers):
            raise UserError(
                f"The store {store.name} has the layers {layers_text(store.layers)}, "
                f"and {layers_text(self.layers)} are needed. Extract it with those layers."
            )

    def lengths(self, store: Store) -> np.ndarray:
        """How many tokens of each exchange are read."""
        if self.roles == ROLES:
            return store.array("length")
        lengths = np.array([self.keeps(exchange.role_indices).sum() for exchange in store])
        self.refuse_empty(lengths, store.ids, store.name)
        return lengths

    def refuse_empty(self, lengths: np.ndarray, ids: Sequence[str], name: str) -> None:
        if len(empty := np.flatnonzero(lengths == 0)):
            raise UserError(
                f"{len(empty)} exchanges of {name}, such as '{ids[empty[0]]}', have no token with the role "
                f"{' or '.join(self.roles)}. Fit with more --roles, or leave those rows out."
            )


def pick_sites(names: Names) -> tuple[str, ...]:
    """Sites, or sites joined by +, each in its usual spelling."""
    names = names.split(",") if isinstance(names, str) else names or [""]
    return tuple(dict.fromkeys("+".join(pick("site", name.split("+"), SITES)) for name in map(str.strip, names)))


def check_model(found: ModelIdentity, needed: ModelIdentity, what: str) -> None:
    if not same_model(found, needed):
        both_whole = found.content and needed.content
        digests = [str(model.content if both_whole else model.weights)[:8] for model in (found, needed)]
        raise UserError(
            f"{what} comes from another model: {found.name} ({digests[0]}), "
            f"where {needed.name} ({digests[1]}) is needed. Use the same model and revision."
        )
