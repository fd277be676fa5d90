"""Where each token stands: in a padded batch, in its exchange, and in its turn. Shapes: E exchanges, T tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from actcache.settings import ROLES

ASSISTANT = ROLES.index("assistant")


class Places(NamedTuple):
    """For each token, [E or 1, T]. A turn is a run of tokens with one role."""

    positions_ET: Tensor  # how many tokens of its exchange come before it
    in_turn_ET: Tensor  # how many tokens of its turn come before it
    roles_ET: Tensor  # indices into ROLES

    @staticmethod
    def before_start(exchanges: int, device: torch.device | str = "cpu") -> "Places":
        """The place just before the first token of each exchange, [E, 1]."""
        nowhere_E1 = torch.full((exchanges, 1), -1, device=device)
        return Places(nowhere_E1, nowhere_E1, nowhere_E1)

    def followed_by(self, roles_ET: Tensor) -> "Places":
        """The places of the tokens that come after the last of these, given their roles."""
        roles_ET = roles_ET.long()
        steps_T = torch.arange(roles_ET.shape[1], device=roles_ET.device)
        previous_roles_ET = torch.cat([self.roles_ET[:, -1:], roles_ET[:, :-1]], 1)
        open_turn_start_E1 = -1 - self.in_turn_ET[:, -1:]
        turn_starts_ET = torch.where(roles_ET != previous_roles_ET, steps_T, open_turn_start_E1).cummax(1).values
        return Places(
            positions_ET=self.positions_ET[:, -1:] + 1 + steps_T,
            in_turn_ET=steps_T - turn_starts_ET,
            roles_ET=roles_ET,
        )


class Padding(NamedTuple):
    """Exchanges padded on the right."""

    lengths_E: Tensor
    positions_T: Tensor
    keys_E: Tensor | None = None  # in training: a number for each exchange and step, which seeds `noise`
    roles_ET: Tensor | None = None  # needed only by aggregators with `needs_roles`

    @staticmethod
    def of(lengths_E: Tensor, longest: int, keys_E: Tensor | None = None, roles_ET: Tensor | None = None) -> "Padding":
        return Padding(lengths_E, torch.arange(longest, device=lengths_E.device), keys_E, roles_ET)

    def places(self, with_roles: bool) -> Places:
        """Without roles, all of an exchange is one turn, and the exchanges share one row of places."""
        if not with_roles:
            positions_1T = self.positions_T[None]
            return Places(positions_1T, positions_1T, torch.zeros_like(positions_1T))
        assert self.roles_ET is not None, "this aggregator needs each token's role"
        return Places.before_start(len(self.lengths_E), self.lengths_E.device).followed_by(self.roles_ET)

    def mask(self, first: int = 1) -> Tensor:
        """[E, T]: each exchange's tokens from its `first` on, or only its last if it is shorter than that."""
        lengths_E1 = self.lengths_E[:, None]
        return (self.positions_T < lengths_E1) & (self.positions_T >= lengths_E1.clamp(max=first) - 1)

    def last(self) -> Tensor:
        """[E, T]: each exchange's last token."""
        return self.positions_T == self.lengths_E[:, None] - 1

    def noise(self) -> Tensor:
        """[E, T], uniform below 1, or all 1 without keys. A hash, so it is the same in any batch and on any device."""
        if self.keys_E is None:
            return torch.ones_like(self.mask(), dtype=torch.float32)
        bits_ET = self.keys_E[:, None] * 1_000_003 + self.positions_T
        for _ in range(3):
            bits_ET = (bits_ET ^ (bits_ET >> 16)) & 0xFFFFFFFF
            bits_ET = (bits_ET * 0x45D9F3B) & 0xFFFFFFFF
        return bits_ET / 2**32
