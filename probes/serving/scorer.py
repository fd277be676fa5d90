"""Probes on plain tensors, for any serving engine. Shapes: R rows, T or N tokens, C columns, P probes."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from actcache import UserError
from actcache.settings import ROLES
from actcache.support import log
from probes.core.guard import Guard
from probes.core.probe import Probes
from probes.core.projection import NOT_FINITE, Projection
from probes.core.threshold import coverage_text
from probes.serving.streams import Standing, Streams


class Scorer:
    """Scores streams of tokens as they arrive, in constant memory, and as they would be scored offline.

    Give a stream every token after the chat template's opening, in order and in pieces of any size. For a fixed
    batch of `rows`, use `update`, `flagged` and `end`. For requests that come and go, use `join`, `step` and `leave`.
    `shadow` and `share_bound` are as for `probes.core.Guard`.
    """

    def __init__(
        self,
        probes: Probes,
        rows: int = 1,
        device: torch.device | str = "cpu",
        *,
        shadow: bool = False,
        share_bound: bool = True,
    ) -> None:
        self.guard = Guard(probes, shadow=shadow, share_bound=share_bound)
        self.probes = self.guard.probes
        self.thresholds = self.guard.thresholds
        self.reply_limit = self.guard.reply_limit
        self.template_options = self.guard.template_options
        self.needs_roles = any(probe.aggregator.needs_roles or probe.features.roles != ROLES for probe in self.probes)
        self.device = torch.device(device)
        self.projection = Projection(self.probes, device)
        self.sites = self.projection.sites
        self.layers = self.projection.layers
        if all(probe.prompts_only for probe in self.probes):
            log.warning("This guard was calibrated on prompts and judges nothing else: replies are unguarded.")
        for probe in self.probes:
            if probe.calibration and "fpr" in probe.calibration and "prompts_only" not in probe.calibration:
                log.warning(f"{probe.name}: {coverage_text(probe.calibration)}")
        self.reset(rows)

    @torch.inference_mode()
    def join(self, stream: Hashable, prompt_tokens: int | None = None) -> None:
        """Start a stream, or start it afresh.

        `prompt_tokens` is `probes.core.prompt_length` of its roles: only the reply follows that many tokens.
        """
        self._streams.join(stream, prompt_tokens)

    def leave(self, stream: Hashable) -> None:
        """Forget a stream, if it is there."""
        self._streams.leave(stream)

    @torch.inference_mode()
    def step(
        self,
        streams: Sequence[Hashable],
        lengths: Sequence[int] | np.ndarray,
        projected: Tensor,
        roles: Sequence[int] | np.ndarray | None = None,
    ) -> Standing:
        """Take in the next `lengths` tokens of these streams, without waiting for the device.

        `projected` [N, C] is what `project` gives for all those tokens, one stream after another.
        `roles` [N] are indices into `actcache.settings.ROLES`, on the host.
        """
        lengths_R = np.asarray(lengths, np.int64)
        roles_N = self._roles(roles, tokens=len(projected))
        expected = (int(lengths_R.sum()), len(self.projection.bias_C))
        if len(lengths_R) != len(streams) or projected.shape != expected or len(roles_N) != len(projected):
            raise UserError(f"This step needs a length for each stream, a role for each token, and {expected} values.")
        slots_R = self._streams.slots_of(streams)
        self._streams.advance(slots_R, lengths_R, projected, roles_N)
        return self._streams.standing(slots_R)

    @torch.inference_mode()
    def standing(self, streams: Sequence[Hashable] | None = None) -> Standing:
        """Where these streams stand, or the fixed rows."""
        return self._streams.standing(self._streams.slots_of(self._rows if streams is None else streams))

    @torch.inference_mode()
    def end(self, streams: Sequence[Hashable] | None = None) -> Standing:
        """Say that these streams, or all the fixed rows, are complete, so that their last token counts."""
        slots_R = self._streams.slots_of(self._rows if streams is None else streams)
        self._streams.ended_S[slots_R] = True
        return self._streams.standing(slots_R)

    def project(self, activations: Mapping[str, Tensor]) -> Tensor:
        """[..., layers, hidden] for each of `sites`, to [..., C]."""
        wanted = tuple(self.projection.weight_CSLH.shape[2:])
        for site in self.sites:
            shape = tuple(activations[site].shape) if site in activations else ()
            if shape[-2:] != wanted:
                raise UserError(f"The scorer needs '{site}' as [..., {wanted[0]}, {wanted[1]}], not {shape}.")
        return self.projection(torch.stack([activations[site] for site in self.sites], -3).flatten(-3))

    def _roles(self, roles: Sequence[int] | np.ndarray | None, tokens: int) -> np.ndarray:
        if roles is None:
            if self.needs_roles:
                raise UserError("One of these probes needs each token's role. Pass roles too.")
            return np.zeros(tokens, np.int64)
        roles_N = np.asarray(roles)
        if len(roles_N) and (roles_N.dtype.kind not in "iu" or roles_N.min() < 0 or roles_N.max() >= len(ROLES)):
            raise UserError(f"Give each role as its index in {ROLES}.")
        return roles_N.astype(np.int64)

    @torch.inference_mode()
    def reset(self, rows: int, prompt_tokens: Sequence[int] | None = None) -> None:
        """Forget all streams, and start the fixed rows 0 to `rows` - 1. `prompt_tokens` has an entry for each."""
        self._streams = Streams(self.guard, self.device)
        self._rows = range(rows)
        for row in self._rows:
            self.join(row, None if prompt_tokens is None else prompt_tokens[row])

    @property
    def scores(self) -> Tensor:
        """[rows, probes], on the CPU: the score that each row would get offline if it ended here."""
        return self.standing().scores.cpu()

    @property
    def flagged(self) -> Tensor:
        """[rows], on the CPU: whether each row is flagged, whatever follows."""
        return self.standing().flagged.cpu()

    @property
    def held(self) -> Tensor:
        """[rows], on the CPU: whether each row would be flagged if it ended here."""
        return self.standing().held.cpu()

    @torch.inference_mode()
    def update(
        self, activations: Mapping[str, Tensor], mask: Tensor | None = None, roles: Tensor | None = None
    ) -> Tensor:
        """Take in [rows, tokens, layers, hidden] for each site, and return the running scores [rows, tokens, probes].

        `mask` [rows, tokens] is false for tokens to skip, which score NaN. `roles` has the same shape.
        """
        projected_RTC = self.project(activations)
        if projected_RTC.ndim != 3 or len(projected_RTC) != len(self._rows):
            shape = tuple(activations[self.sites[0]].shape)
            raise UserError(f"The scorer needs [{len(self._rows)}, tokens, layers, hidden], not {shape}.")
        for name, given in {"mask": mask, "roles": roles}.items():
            if given is not None and given.shape != projected_RTC.shape[:2]:
                raise UserError(f"The {name} must be {tuple(projected_RTC.shape[:2])}, not {tuple(given.shape)}.")
        mask_RT = torch.ones(projected_RTC.shape[:2], dtype=torch.bool) if mask is None else mask.to("cpu", torch.bool)
        projected_NC = projected_RTC[mask_RT]
        roles_N = self._roles(None if roles is None else roles.cpu()[mask_RT].numpy(), tokens=len(projected_NC))
        slots_R = self._streams.slots_of(self._rows)
        running = self._streams.advance(slots_R, mask_RT.sum(1).numpy(), projected_NC, roles_N)
        if self.standing().broken.any():
            raise UserError(NOT_FINITE)
        running_RTP = torch.full((*mask_RT.shape, len(self.probes)), torch.nan)
        running_RTP[mask_RT] = self._streams.by_probe(running).cpu()
        return running_RTP
