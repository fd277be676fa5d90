"""Probes on plain tensors, for any serving engine. Shapes: R rows, T tokens, S sites, L layers, H hidden, C columns."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from actcache import UserError
from actcache.settings import ROLES
from probes.aggregators import State, Streaming
from probes.core.probe import Probes, load
from probes.core.projection import Projection


@dataclass
class _Stream:
    """One probe's memory of some rows."""

    aggregator: Streaming
    state: State
    seen_R1: Tensor
    peak_R: Tensor  # the largest running score since the warm-up
    score_R: Tensor

    @staticmethod
    def start(aggregator: Streaming, rows: int) -> "_Stream":
        state = aggregator.start(torch.zeros(1, 1, rows, 0))
        return _Stream(aggregator, state, torch.zeros(rows, 1, dtype=torch.long), *torch.full((2, rows), -torch.inf))

    def advance(self, values_1VRT: Tensor) -> Tensor:
        """Take in the next tokens of every row, and return the running score [R, T] at each."""
        tokens = values_1VRT.shape[3]
        positions_RT = self.seen_R1 + torch.arange(tokens)
        running_1RT, state = self.aggregator.scan(values_1VRT, positions_RT, self.state)
        self.state = state if tokens == 1 else tuple(tensor.clone() for tensor in state)  # not views of a long prompt
        warm_RT = running_1RT[0].masked_fill(positions_RT < self.aggregator.warm_up - 1, -torch.inf)
        self.peak_R = self.peak_R.maximum(warm_RT.amax(1))
        self.score_R, self.seen_R1 = self.peak_R.maximum(running_1RT[0, :, -1]), self.seen_R1 + tokens
        return running_1RT[0]

    def advance_some(self, values_1VRT: Tensor, rows: Tensor) -> Tensor:
        """As `advance`, leaving the other rows as they are."""
        fields = self.seen_R1, self.peak_R, self.score_R
        some = _Stream(
            self.aggregator, tuple(tensor[:, rows] for tensor in self.state), *(field[rows] for field in fields)
        )
        running_RT = some.advance(values_1VRT)
        self.state = tuple(old.index_copy(1, rows, new) for old, new in zip(self.state, some.state, strict=True))
        pairs = zip(fields, (some.seen_R1, some.peak_R, some.score_R), strict=True)
        self.seen_R1, self.peak_R, self.score_R = (old.index_copy(0, rows, new) for old, new in pairs)
        return running_RT


class Scorer:
    """Scores `rows` streams token by token, in constant memory.

    `update` wants each of `sites`, at `layers`. Give it every token after the chat template's opening, in order.
    """

    def __init__(self, probes: Probes, rows: int = 1, device: torch.device | str = "cpu") -> None:
        self.probes, self._aggregators = load(probes), []
        for probe in self.probes:
            if not isinstance(probe.aggregator, Streaming):
                raise UserError(f"{probe.name} needs the whole exchange. Use a streaming probe, such as sc-topk.")
            if probe.threshold is None:
                raise UserError(f"{probe.name} has no threshold. Run probes calibrate on it first.")
            self._aggregators.append(probe.aggregator)
        self.projection = Projection(self.probes, device)
        self.sites, self.layers = self.projection.sites, self.projection.layers
        self.thresholds = torch.tensor([probe.threshold for probe in self.probes])
        self.needs_roles = any(probe.features.roles != ROLES for probe in self.probes)
        self.reset(rows)

    def reset(self, rows: int) -> None:
        """Start `rows` new streams."""
        self._streams = [_Stream.start(aggregator, rows) for aggregator in self._aggregators]

    @property
    def scores(self) -> Tensor:
        """[rows, probes]: the score that each stream would get offline if it ended here."""
        return torch.stack([stream.score_R for stream in self._streams], 1)

    @property
    def flagged(self) -> Tensor:
        """[rows]: whether any probe's score is above its threshold."""
        return ~(self.scores <= self.thresholds).all(1)

    def update(
        self, activations: Mapping[str, Tensor], mask: Tensor | None = None, roles: Tensor | None = None
    ) -> Tensor:
        """Take in [rows, tokens, layers, hidden] for each site, and return the running scores [rows, tokens, probes].

        `mask` [rows, tokens] is false for tokens to skip, which score NaN. `roles`, indices into
        `actcache.settings.ROLES` of the same shape, is needed only by probes that read some roles.
        """
        rows, hidden = len(self._streams[0].score_R), self.projection.weight_CSLH.shape[3]
        for site in self.sites:
            shape = tuple(activations[site].shape) if site in activations else ()
            if shape[:1] + shape[2:] != (rows, len(self.layers), hidden):
                raise UserError(
                    f"The scorer needs '{site}' as [{rows}, tokens, {len(self.layers)}, {hidden}], not {shape}."
                )
        return self.advance(
            self.projection(torch.stack([activations[site] for site in self.sites], 2).flatten(2)), mask, roles
        )

    @torch.inference_mode()
    def advance(self, projected_RTC: Tensor, mask: Tensor | None = None, roles: Tensor | None = None) -> Tensor:
        """As `update`, from what `projection` gives."""
        if self.needs_roles and roles is None:
            raise UserError("A probe reads only some roles, so it needs each token's role: give messages, not ids.")
        if mask is not None:
            mask = mask.to("cpu", torch.bool)
            projected_RTC = projected_RTC.cpu().where(mask[..., None], 0)  # padding may hold anything
        running = []
        for probe, stream, values_1VRT in zip(
            self.probes, self._streams, self.projection.values(projected_RTC), strict=True
        ):
            keep_RT = mask
            if roles is not None and probe.features.roles != ROLES:
                keep_RT = torch.from_numpy(probe.features.keeps(roles.cpu().numpy())) & (True if mask is None else mask)
            running.append(_advance_kept(stream, values_1VRT, keep_RT))
        return torch.stack(running, 2)


def _advance_kept(stream: _Stream, values_1VRT: Tensor, keep_RT: Tensor | None) -> Tensor:
    if keep_RT is None or keep_RT.all():
        return stream.advance(values_1VRT)
    running_RT = torch.full(keep_RT.shape, torch.nan)
    for keep_T in keep_RT[keep_RT.any(1)].unique(dim=0):  # rows that skip the same tokens go together
        rows, tokens = (keep_RT == keep_T).all(1).nonzero()[:, 0], keep_T.nonzero()[:, 0]
        running_RT[rows[:, None], tokens] = stream.advance_some(values_1VRT[:, :, rows][..., tokens], rows)
    return running_RT
