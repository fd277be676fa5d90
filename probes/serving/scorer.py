"""Probes on plain tensors, for any engine. Shapes: R streams, S slots, T or N tokens, C columns, V values, P probes.

A stream lives in a numbered slot. Its scores and its aggregator's state stay on the device, and its place in the
exchange stays on the host, so that no step waits for the device.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from actcache import UserError
from actcache.settings import ROLES
from actcache.support import log
from probes.aggregators import ASSISTANT, Places, Streaming
from probes.core.guard import Guard
from probes.core.probe import Probe, Probes
from probes.core.projection import NOT_FINITE, Projection
from probes.core.threshold import coverage_text

UNKNOWN = np.iinfo(np.int64).max  # the length of a prompt that was not given


class StreamStatus(NamedTuple):
    """Where some streams stand. A stream that has had a value that is not finite is NaN from then on."""

    peaks: Tensor  # [R, P]: the least that the final score can be
    scores: Tensor  # [R, P]: the offline score if the stream ends here
    thresholds: Tensor  # [P]

    @property
    def flagged(self) -> Tensor:
        """[R]: the stream is flagged whatever follows, or is broken."""
        return ~(self.peaks <= self.thresholds).all(1)

    @property
    def held(self) -> Tensor:
        """[R]: the stream is flagged if it ends here, so nothing more of it may be released yet."""
        return ~(self.scores <= self.thresholds).all(1)

    @property
    def broken(self) -> Tensor:
        return self.scores.isnan().any(1)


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
        self._thresholds_P = self.thresholds.to(device)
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

        `prompt_tokens` is `actcache.model.prompt_length` of its roles: only the reply follows that many tokens.
        """
        if stream not in self._slots:
            if not self._free:
                self._grow()
            self._slots[stream] = self._free.pop()
        slot = self._slots[stream]
        self._joined.append(slot)
        self._seen_S[slot] = 0
        self._prompt_S[slot] = UNKNOWN if prompt_tokens is None else prompt_tokens
        self._ended_S[slot] = False

    def leave(self, stream: Hashable) -> None:
        """Forget a stream, if it is there."""
        if stream in self._slots:
            self._free.append(self._slots.pop(stream))

    @torch.inference_mode()
    def step(
        self,
        streams: Sequence[Hashable],
        lengths: Sequence[int] | np.ndarray,
        projected: Tensor,
        roles: Sequence[int] | np.ndarray | None = None,
    ) -> StreamStatus:
        """Take in the next `lengths` tokens of these streams, without waiting for the device.

        `projected` [N, C] is what `project` gives for all those tokens, one stream after another.
        `roles` [N] are indices into `actcache.settings.ROLES`, on the host.
        """
        lengths_R = np.asarray(lengths, np.int64)
        roles_N = self._roles(roles, tokens=len(projected))
        expected = (int(lengths_R.sum()), len(self.projection.bias_C))
        if len(lengths_R) != len(streams) or projected.shape != expected or len(roles_N) != len(projected):
            raise UserError(f"This step needs a length for each stream, a role for each token, and {expected} values.")
        slots_R = self._slots_of(streams)
        self._advance(slots_R, lengths_R, projected, roles_N)
        return self._status(slots_R)

    @torch.inference_mode()
    def status(self, streams: Sequence[Hashable] | None = None) -> StreamStatus:
        """Where these streams stand, or the fixed rows."""
        return self._status(self._slots_of(streams))

    @torch.inference_mode()
    def end(self, streams: Sequence[Hashable] | None = None) -> StreamStatus:
        """Say that these streams, or all the fixed rows, are complete, so that their last token counts."""
        slots_R = self._slots_of(streams)
        self._ended_S[slots_R] = True
        return self._status(slots_R)

    def project(self, activations: Mapping[str, Tensor]) -> Tensor:
        """[..., layers, hidden] for each of `sites`, to [..., C]."""
        wanted = tuple(self.projection.weight_CSLH.shape[2:])
        for site in self.sites:
            shape = tuple(activations[site].shape) if site in activations else ()
            if shape[-2:] != wanted:
                raise UserError(f"The scorer needs '{site}' as [..., {wanted[0]}, {wanted[1]}], not {shape}.")
        return self.projection(torch.stack([activations[site] for site in self.sites], -3).flatten(-3))

    @torch.inference_mode()
    def reset(self, rows: int, prompt_tokens: Sequence[int] | None = None) -> None:
        """Forget all streams, and start the fixed rows 0 to `rows` - 1. `prompt_tokens` has an entry for each."""
        self._groups, order = _groups_of(self.probes, self.device)
        self._place_of_probe = torch.tensor(order).argsort().to(self.device)
        # Slots are reused, so memory follows the most streams that were ever there at once.
        self._slots: dict[Hashable, int] = {}
        self._free: list[int] = []
        self._joined: list[int] = []  # slots to clear, all at once, before they are next used
        self._seen_S = np.zeros(1, np.int64)
        self._prompt_S = np.zeros(1, np.int64)
        self._ended_S = np.zeros(1, bool)
        self._rows = range(rows)
        for row in self._rows:
            self.join(row, None if prompt_tokens is None else prompt_tokens[row])

    @property
    def scores(self) -> Tensor:
        """[rows, probes], on the CPU: the score that each row would get offline if it ended here."""
        return self.status().scores.cpu()

    @property
    def flagged(self) -> Tensor:
        """[rows], on the CPU: whether each row is flagged, whatever follows."""
        return self.status().flagged.cpu()

    @property
    def held(self) -> Tensor:
        """[rows], on the CPU: whether each row would be flagged if it ended here."""
        return self.status().held.cpu()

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
        slots_R = self._slots_of(self._rows)
        running = self._advance(slots_R, mask_RT.sum(1).numpy(), projected_NC, roles_N)
        if self.status().broken.any():
            raise UserError(NOT_FINITE)
        running_RTP = torch.full((*mask_RT.shape, len(self.probes)), torch.nan)
        running_RTP[mask_RT] = self._by_probe(running).cpu()
        return running_RTP

    def _roles(self, roles: Sequence[int] | np.ndarray | None, tokens: int) -> np.ndarray:
        if roles is None:
            if self.needs_roles:
                raise UserError("One of these probes needs each token's role. Pass roles too.")
            return np.zeros(tokens, np.int64)
        roles_N = np.asarray(roles)
        if len(roles_N) and (roles_N.dtype.kind not in "iu" or roles_N.min() < 0 or roles_N.max() >= len(ROLES)):
            raise UserError(f"Give each role as its index in {ROLES}.")
        return roles_N.astype(np.int64)

    def _grow(self) -> None:
        count = len(self._seen_S)
        self._free = list(range(count, 2 * count))
        self._seen_S = np.pad(self._seen_S, (0, count))
        self._prompt_S = np.pad(self._prompt_S, (0, count))
        self._ended_S = np.pad(self._ended_S, (0, count))
        for group in self._groups:
            group.grow(2 * count)

    def _slots_of(self, streams: Sequence[Hashable] | None) -> np.ndarray:
        streams = self._rows if streams is None else streams
        if self._joined:
            for group in self._groups:
                group.clear(np.unique(self._joined))
            self._joined = []
        try:
            return np.fromiter(map(self._slots.__getitem__, streams), np.int64, len(streams))
        except KeyError as error:
            raise UserError(f"There is no stream {error}. Call join for it first.") from None

    def _advance(
        self, slots_R: np.ndarray, lengths_R: np.ndarray, projected_NC: Tensor, roles_N: np.ndarray
    ) -> list[Tensor]:
        """Return each group's running scores [P, N], for `_by_probe`."""
        if (np.bincount(slots_R) > 1).any():
            raise UserError("A stream is named twice in one step. Give all of its tokens together.")
        if (self._ended_S[slots_R] & (lengths_R > 0)).any():
            raise UserError("A stream that has ended cannot take more tokens. Call reset or join to start afresh.")
        streams_N = np.repeat(np.arange(len(slots_R)), lengths_R)
        starts_R = np.cumsum(lengths_R) - lengths_R
        positions_N = np.arange(len(streams_N)) + (self._seen_S[slots_R] - starts_R)[streams_N]
        prompt_N = self._prompt_S[slots_R][streams_N]
        needs_prompts = any(group.prompts_only for group in self._groups)
        if needs_prompts and ((prompt_N == UNKNOWN) & (roles_N == ASSISTANT)).any():
            raise UserError("A prompts-only probe must know where the reply starts. Give the stream's prompt_tokens.")

        self._seen_S[slots_R] += lengths_R
        step = _StepTokens(slots_R=slots_R, streams_N=streams_N, roles_N=roles_N, in_prompt_N=positions_N < prompt_N)
        projected_NC = projected_NC.to(self.device, torch.float32)
        return [group.advance(step, projected_NC) for group in self._groups]

    def _status(self, slots_R: np.ndarray) -> StreamStatus:
        ended_R = self._ended_S[slots_R]
        past_prompt_R = self._seen_S[slots_R] >= self._prompt_S[slots_R]
        on_device_R = _send(slots_R, self.device)
        peaks = []
        scores = []
        for group in self._groups:
            peak_PR = group.peak_PS.index_select(1, on_device_R)
            score_PR = peak_PR.maximum(group.last_PS.index_select(1, on_device_R))
            complete_R = ended_R if group.reads_replies else ended_R | past_prompt_R
            if complete_R.any():
                peak_PR = score_PR.where(_send(complete_R, self.device), peak_PR)
            peaks.append(peak_PR)
            scores.append(score_PR)
        return StreamStatus(peaks=self._by_probe(peaks), scores=self._by_probe(scores), thresholds=self._thresholds_P)

    def _by_probe(self, groups_PX: list[Tensor]) -> Tensor:
        """Each group's [probes, X] as one [X, probes], in the guard's order."""
        if len(groups_PX) == 1:
            return groups_PX[0].T
        return torch.cat(groups_PX)[self._place_of_probe].T


def _groups_of(probes: Sequence[Probe], device: torch.device) -> tuple[list["_ProbeGroup"], list[int]]:
    """The groups, and the numbers of the probes in the order in which the groups hold them."""
    widths = [len(probe.bias) for probe in probes]
    columns = torch.arange(sum(widths)).split(widths)
    alike: dict[Hashable, list[int]] = {}
    for number, probe in enumerate(probes):
        alike.setdefault((probe.aggregator, probe.features.roles, probe.prompts_only), []).append(number)
    groups = []
    for numbers in alike.values():
        columns_PC = torch.stack([columns[number] for number in numbers])
        groups.append(_ProbeGroup([probes[number] for number in numbers], columns_PC, device))
    return groups, [number for numbers in alike.values() for number in numbers]


class _StepTokens(NamedTuple):
    """The tokens of one step, on the host. Each stream's tokens come together, in order."""

    slots_R: np.ndarray
    streams_N: np.ndarray  # which of the R streams each token belongs to
    roles_N: np.ndarray
    in_prompt_N: np.ndarray


class _ProbeGroup:
    """Probes with the same aggregator that read the same tokens, so that one scan serves them all."""

    def __init__(self, probes: Sequence[Probe], columns_PC: Tensor, device: torch.device) -> None:
        self.aggregator = cast(Streaming, probes[0].aggregator)
        self.features = probes[0].features
        self.prompts_only = probes[0].prompts_only
        self.reads_replies = probes[0].reads_replies
        self.device = device
        self.columns_PC = columns_PC.to(device)
        self.bias_PC1 = torch.stack([probe.bias for probe in probes])[..., None].to(device)
        self.heads = torch.stack([probe.head for probe in probes]).to(device)
        # Slot 0 is never used, and so always holds what a new stream starts from.
        self.state = self.aggregator.start(torch.zeros(len(probes), 1, 1, 0, device=device))
        self.peak_PS = torch.full((len(probes), 1), -torch.inf, device=device)  # of the tokens known to count
        self.last_PS = self.peak_PS.clone()  # the running score at the newest token
        self.place_3S = np.concatenate([part.numpy().T for part in Places.before_start(1)])  # of the newest token

    def grow(self, slots: int) -> None:
        sources = np.zeros(slots, np.int64)
        sources[: self.peak_PS.shape[1]] = np.arange(self.peak_PS.shape[1])
        self.place_3S = self.place_3S[:, sources]
        sources_S = _send(sources, self.device)
        self.state = tuple(tensor[:, sources_S] for tensor in self.state)
        self.peak_PS = self.peak_PS[:, sources_S]
        self.last_PS = self.last_PS[:, sources_S]

    def clear(self, slots: np.ndarray) -> None:
        self.place_3S[:, slots] = self.place_3S[:, :1]
        slots_R = _send(slots, self.device)
        for tensor in (*self.state, self.peak_PS, self.last_PS):
            tensor[:, slots_R] = tensor[:, :1].clone()

    def advance(self, step: _StepTokens, projected_NC: Tensor) -> Tensor:
        """Read a step's tokens, and return the running scores [P, N], which are NaN for tokens that are skipped."""
        running_PN = projected_NC.new_full((len(self.heads), len(projected_NC)), torch.nan)
        read_N = self.features.keeps(step.roles_N)
        if self.prompts_only:
            read_N = read_N & step.in_prompt_N
        tokens = np.flatnonzero(read_N)
        if not len(tokens):
            return running_PN
        logits_PCN = projected_NC.T[self.columns_PC] + self.bias_PC1
        values_PVN = self.aggregator.values(logits_PCN, self.heads)
        # 0 for a finite token, and NaN for any other, even if a ReLU or a maximum would hide it.
        taint_PN = (logits_PCN * 0).sum(1)

        lengths_R = np.bincount(step.streams_N[tokens], minlength=len(step.slots_R))
        next_R = np.cumsum(lengths_R) - lengths_R
        for streams, size in _blocks(lengths_R):
            block = tokens[next_R[streams, None] + np.arange(size)]
            next_R[streams] += size
            block_RT = _send(block, self.device)
            running_PN[:, block_RT] = self._scan(
                step.slots_R[streams], step.roles_N[block], values_PVN[:, :, block_RT], taint_PN[:, block_RT].sum(-1)
            )
        return running_PN

    def _scan(self, slots: np.ndarray, roles_RT: np.ndarray, values_PVRT: Tensor, taint_PR: Tensor) -> Tensor:
        before = Places(*torch.from_numpy(self.place_3S[:, slots, None]))
        places = before.followed_by(torch.from_numpy(roles_RT))
        self.place_3S[:, slots] = np.stack([part.numpy()[:, -1] for part in places])
        counts_RT = _send(self._counts(before, places), self.device)

        slots_R = _send(slots, self.device)
        if self.device.type != "cpu":
            places = Places(*(_send(part, self.device) for part in places))
        state = tuple(tensor.index_select(1, slots_R) for tensor in self.state)
        running_PRT, state = self.aggregator.scan(values_PVRT, places, state)
        for tensor, new in zip(self.state, state, strict=True):
            tensor.index_copy_(1, slots_R, new)

        candidates_PRT = torch.cat([self.last_PS.index_select(1, slots_R)[..., None], running_PRT], -1)
        best_PR = candidates_PRT.masked_fill(~counts_RT, -torch.inf).amax(-1)
        peak_PR = self.peak_PS.index_select(1, slots_R).maximum(best_PR) + taint_PR
        self.peak_PS.index_copy_(1, slots_R, peak_PR)
        self.last_PS.index_copy_(1, slots_R, running_PRT[..., -1])
        return running_PRT

    def _counts(self, before: Places, places: Places) -> Tensor:
        """Which tokens are known to count: the one before these, now that its successor is here, and then these."""
        joined = Places(*(torch.cat(parts, 1) for parts in zip(before, places, strict=True)))
        next_roles_RT = torch.cat([places.roles_ET, places.roles_ET[:, -1:]], 1)
        return self.aggregator.counts(joined, next_roles_RT)


def _send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy a few numbers to the device. Only CUDA lets their source be freed before the copy has run."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


def _blocks(lengths_R: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """Cut ragged streams into a few rectangles, in order: which streams, and how many tokens of each.

    Padding them instead would multiply one long prompt by all the streams that are decoding.
    """
    sizes = np.flatnonzero(np.bincount(lengths_R[lengths_R > 0])).tolist()
    bits = sizes[-1].bit_length()
    if len(sizes) <= bits:
        for size in sizes:
            yield np.flatnonzero(lengths_R == size), size
        return
    for bit in range(bits):
        streams = np.flatnonzero(lengths_R & (1 << bit))
        if len(streams):
            yield streams, 1 << bit
