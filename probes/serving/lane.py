"""What alike probes remember of many streams. Shapes: P probes, S slots, R streams, N or T tokens, C columns, V values.

A stream lives in a numbered slot. Its scores and its aggregator's state stay on the device, and its place in the
exchange stays on the host, so that no step waits for the device.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from probes.aggregators import Places, Streaming
from probes.core.probe import Probe


class Step(NamedTuple):
    """The tokens of one step, on the host. Each stream's tokens come together, in order."""

    slots_R: np.ndarray
    streams_N: np.ndarray  # which of the R streams each token belongs to
    roles_N: np.ndarray
    in_prompt_N: np.ndarray


class Lane:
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
        sources_S = send(sources, self.device)
        self.state = tuple(tensor[:, sources_S] for tensor in self.state)
        self.peak_PS = self.peak_PS[:, sources_S]
        self.last_PS = self.last_PS[:, sources_S]

    def clear(self, slots: np.ndarray) -> None:
        self.place_3S[:, slots] = self.place_3S[:, :1]
        slots_R = send(slots, self.device)
        for tensor in (*self.state, self.peak_PS, self.last_PS):
            tensor[:, slots_R] = tensor[:, :1].clone()

    def advance(self, step: Step, projected_NC: Tensor) -> Tensor:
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
            block_RT = send(block, self.device)
            running_PN[:, block_RT] = self._scan(
                step.slots_R[streams], step.roles_N[block], values_PVN[:, :, block_RT], taint_PN[:, block_RT].sum(-1)
            )
        return running_PN

    def _scan(self, slots: np.ndarray, roles_RT: np.ndarray, values_PVRT: Tensor, taint_PR: Tensor) -> Tensor:
        before = Places(*torch.from_numpy(self.place_3S[:, slots, None]))
        places = before.followed_by(torch.from_numpy(roles_RT))
        self.place_3S[:, slots] = np.stack([part.numpy()[:, -1] for part in places])
        counts_RT = send(self._counts(before, places), self.device)

        slots_R = send(slots, self.device)
        if self.device.type != "cpu":
            places = Places(*(send(part, self.device) for part in places))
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


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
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
