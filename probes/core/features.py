"""Which activations a probe reads."""

from dataclasses import dataclass

import numpy as np

from actcache import UserError
from actcache.model import ModelIdentity, same_model
from actcache.settings import ROLES, SITES, Names, pick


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
        """Whether each token is read, given its index into ROLES."""
        return np.array([role in self.roles for role in ROLES])[role_indices]


def pick_sites(names: Names) -> tuple[str, ...]:
    """Sites, or sites joined by +, each in its usual spelling."""
    listed = names.split(",") if isinstance(names, str) else names
    picked = []
    for name in listed or [""]:
        parts = pick("site", name.strip().split("+"), SITES)
        picked.append("+".join(parts))
    return tuple(dict.fromkeys(picked))


def check_model(found: ModelIdentity, needed: ModelIdentity, what: str) -> None:
    """Refuse another base model. An adapter makes no difference. `what` names the source of `found`."""
    if not same_model(found, needed):
        both_whole = found.content and needed.content
        digests = [str(model.content if both_whole else model.weights)[:8] for model in (found, needed)]
        raise UserError(
            f"{what} comes from another model: {found.name} ({digests[0]}), "
            f"where {needed.name} ({digests[1]}) is needed. Use the same model and revision."
        )
