"""Streams that join and leave by id, scored a step at a time. Shapes: R streams, P probes, N tokens, C columns."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actcache import UserError
from probes.aggregators import ASSISTANT
from probes.core.guard import Guard
from probes.serving.lane import Lane, Step, send

UNKNOWN = np.iinfo(np.int64).max  # the length of a prompt that was not given


class Standing(NamedTuple):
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


class Streams:
    """The streams of one guard. Slots are reused, so memory follows the most streams that were ever there at once."""

    def __init__(self, guard: Guard, device: torch.device) -> None:
        self.device = device
        self.thresholds = guard.thresholds.to(device)
        self.lanes, order = _lanes(guard, device)
        self.place_of_probe = torch.tensor(order).argsort().to(device)
        self.slots: dict[Hashable, int] = {}
        self.free: list[int] = []
        self.joined: list[int] = []  # slots to clear, all at once, before they are next used
        self.seen_S = np.zeros(1, np.int64)
        self.prompt_S = np.zeros(1, np.int64)
        self.ended_S = np.zeros(1, bool)

    def join(self, stream: Hashable, prompt_tokens: int | None) -> None:
        if stream not in self.slots:
            if not self.free:
                self._grow()
            self.slots[stream] = self.free.pop()
        slot = self.slots[stream]
        self.joined.append(slot)
        self.seen_S[slot] = 0
        self.prompt_S[slot] = UNKNOWN if prompt_tokens is None else prompt_tokens
        self.ended_S[slot] = False

    def _grow(self) -> None:
        count = len(self.seen_S)
        self.free = list(range(count, 2 * count))
        self.seen_S = np.pad(self.seen_S, (0, count))
        self.prompt_S = np.pad(self.prompt_S, (0, count))
        self.ended_S = np.pad(self.ended_S, (0, count))
        for lane in self.lanes:
            lane.grow(2 * count)

    def leave(self, stream: Hashable) -> None:
        if stream in self.slots:
            self.free.append(self.slots.pop(stream))

    def slots_of(self, streams: Sequence[Hashable]) -> np.ndarray:
        if self.joined:
            for lane in self.lanes:
                lane.clear(np.unique(self.joined))
            self.joined = []
        try:
            return np.fromiter(map(self.slots.__getitem__, streams), np.int64, len(streams))
        except KeyError as error:
            raise UserError(f"There is no stream {error}. Call join for it first.") from None

    def advance(
        self, slots_R: np.ndarray, lengths_R: np.ndarray, projected_NC: Tensor, roles_N: np.ndarray
    ) -> list[Tensor]:
        """Return each lane's running scores [P, N], for `by_probe`."""
        step = self._step(slots_R, lengths_R, roles_N)
        self.seen_S[slots_R] += lengths_R
        projected_NC = projected_NC.to(self.device, torch.float32)
        return [lane.advance(step, projected_NC) for lane in self.lanes]

    def _step(self, slots_R: np.ndarray, lengths_R: np.ndarray, roles_N: np.ndarray) -> Step:
        if (np.bincount(slots_R) > 1).any():
            raise UserError("A stream is named twice in one step. Give all of its tokens together.")
        if (self.ended_S[slots_R] & (lengths_R > 0)).any():
            raise UserError("A stream that has ended cannot take more tokens. Call reset or join to start afresh.")
        streams_N = np.repeat(np.arange(len(slots_R)), lengths_R)
        starts_R = np.cumsum(lengths_R) - lengths_R
        positions_N = np.arange(len(streams_N)) + (self.seen_S[slots_R] - starts_R)[streams_N]
        prompt_N = self.prompt_S[slots_R][streams_N]
        if any(lane.prompts_only for lane in self.lanes) and ((prompt_N == UNKNOWN) & (roles_N == ASSISTANT)).any():
            raise UserError("A prompts-only probe must know where the reply starts. Give the stream's prompt_tokens.")
        return Step(slots_R=slots_R, streams_N=streams_N, roles_N=roles_N, in_prompt_N=positions_N < prompt_N)

    def standing(self, slots_R: np.ndarray) -> Standing:
        ended_R = self.ended_S[slots_R]
        past_prompt_R = self.seen_S[slots_R] >= self.prompt_S[slots_R]
        on_device_R = send(slots_R, self.device)
        peaks = []
        scores = []
        for lane in self.lanes:
            peak_PR = lane.peak_PS.index_select(1, on_device_R)
            score_PR = peak_PR.maximum(lane.last_PS.index_select(1, on_device_R))
            complete_R = ended_R if lane.reads_replies else ended_R | past_prompt_R
            if complete_R.any():
                peak_PR = score_PR.where(send(complete_R, self.device), peak_PR)
            peaks.append(peak_PR)
            scores.append(score_PR)
        return Standing(peaks=self.by_probe(peaks), scores=self.by_probe(scores), thresholds=self.thresholds)

    def by_probe(self, lanes_PX: list[Tensor]) -> Tensor:
        """Each lane's [probes, X] as one [X, probes], in the guard's order."""
        if len(lanes_PX) == 1:
            return lanes_PX[0].T
        return torch.cat(lanes_PX)[self.place_of_probe].T


def _lanes(guard: Guard, device: torch.device) -> tuple[list[Lane], list[int]]:
    """The lanes, and the numbers of the probes in the order in which the lanes hold them."""
    widths = [len(probe.bias) for probe in guard.probes]
    columns = torch.arange(sum(widths)).split(widths)
    alike: dict[Hashable, list[int]] = {}
    for number, probe in enumerate(guard.probes):
        alike.setdefault((probe.aggregator, probe.features.roles, probe.prompts_only), []).append(number)
    lanes = []
    for numbers in alike.values():
        columns_PC = torch.stack([columns[number] for number in numbers])
        lanes.append(Lane([guard.probes[number] for number in numbers], columns_PC, device))
    return lanes, [number for numbers in alike.values() for number in numbers]
