"""Giving each of many rows its next token, when they differ in length and some begin with the same long prefix.

A row's keys and values are its own span, and perhaps a shared one before that. Spans of like length lie side by side
on a shelf. Each span is read once a step, by all its rows together, and a row's two results are then merged.
Shapes: R rows, B spans, Q readers of a span, S slots (a reader of a span), T keys, H key heads, G query heads to each,
D head width.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from actcache.model.attention import (
    KEY_STEP,
    KeysAndValues,
    as_mask,
    at_positions,
    attending,
    own_logits,
    rounded_up,
    scale_of,
    upload,
)
from actcache.support.batching import cut_batches

# The keys that can be read in the time that one more shelf costs.
CPU_SHELF_OVERHEAD = 2048
GPU_SHELF_OVERHEAD = 32768


@dataclass(eq=False)
class KeySpan:
    """The keys and values of the tokens from `start` to `stop`. They lie in one lane of `layers`, from `column` on."""

    start: int
    stop: int
    layers: KeysAndValues = field(default_factory=dict)
    lane: int = 0
    column: int = 0

    @property
    def length(self) -> int:
        return self.stop - self.start


class _Move(NamedTuple):
    """Spans that were neighbours and stay so, which one copy takes to their new shelf."""

    source: KeysAndValues
    columns: slice
    old_lanes: slice
    new_lanes: slice


def _moves(spans: list[KeySpan]) -> Iterator[_Move]:
    def route(lane: int) -> tuple[int, int, int]:
        span = spans[lane]
        return id(span.layers), span.column + span.length, span.lane - lane

    for (_, end, shift), members in groupby(range(len(spans)), route):
        lanes = list(members)
        longest = spans[lanes[0]]
        if longest.length:
            first, stop = lanes[0], lanes[-1] + 1
            yield _Move(
                longest.layers, slice(longest.column, end), slice(first + shift, stop + shift), slice(first, stop)
            )


class _Shelf:
    """Spans, longest first, that end in one column, with `room` more columns for the tokens to come."""

    def __init__(self, readers: dict[KeySpan, list[int]], room: int, device: torch.device) -> None:
        spans = list(readers)
        self.width = rounded_up(max(span.length for span in spans) + room, KEY_STEP) - room
        self.room = room
        most = max(map(len, readers.values()))
        self.readers = np.array([np.pad(rows, (0, most - len(rows)), "edge") for rows in readers.values()])
        self.readers_BQ = upload(self.readers, device)
        positions = np.array([span.stop for span in spans])[:, None] + np.arange(-self.width, room)
        is_padding = positions < np.array([span.start for span in spans])[:, None]
        self.positions_BT = upload(np.where(is_padding, np.iinfo(np.int64).max, positions), device)

        self.layers: KeysAndValues = {}
        self.moves = list(_moves(spans))
        for lane, span in enumerate(spans):
            span.layers, span.lane, span.column = self.layers, lane, self.width - span.length

    def mask(self, positions_R: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
        """[B, 1, Q, 1, T]"""
        distances_BQT = positions_R[self.readers_BQ][:, :, None] - self.positions_BT[:, None]
        is_seen_BQT = distances_BQT >= 0
        if window is not None:
            is_seen_BQT &= distances_BQT < window
        return as_mask(is_seen_BQT, dtype)[:, None, :, None]

    def filled(self, module: nn.Module, which: int, like_RHD: Tensor) -> Tensor:
        """The spans' keys (0) or values (1) in that module, as [B, H, T, D]."""
        _, heads, head_width = like_RHD.shape
        new_BHTD = like_RHD.new_zeros(len(self.readers), heads, self.width + self.room, head_width)
        for source, columns, old_lanes, new_lanes in self.moves:
            old_BHTD = source[module][which][old_lanes, :, columns]
            new_BHTD[new_lanes, :, self.width - old_BHTD.shape[2] : self.width] = old_BHTD
        return new_BHTD


def _shelves(readers: dict[KeySpan, list[int]], room: int, device: torch.device) -> list[_Shelf]:
    """A shelf pads its spans to one length and to one number of readers, so it takes those that are alike in both."""

    def crowd(span: KeySpan) -> int:
        return len(readers[span]).bit_length()

    overhead = CPU_SHELF_OVERHEAD if device.type == "cpu" else GPU_SHELF_OVERHEAD
    shelves = []
    for _, alike in groupby(sorted(readers, key=lambda span: (crowd(span), -span.length)), crowd):
        spans = list(alike)
        widths = [span.length + room for span in spans]
        cuts = cut_batches(widths, budget=len(spans) * max(widths), overhead=overhead)
        shelves += [_Shelf({span: readers[span] for span in spans[cut]}, room, device) for cut in cuts]
    return shelves


class DecodingBatch:
    """Some rows, for up to `steps` tokens each. Rows leave or join by making a new batch of their spans."""

    def __init__(self, model: Any, own: Sequence[KeySpan], shared: Sequence[KeySpan | None], steps: int) -> None:
        self.model = model
        self.own = own
        device = model.device
        readers: dict[KeySpan, list[int]] = {}
        for row, span in enumerate(shared):
            if span is not None:
                readers.setdefault(span, []).append(row)
        self.shelves = _shelves({span: [row] for row, span in enumerate(own)}, steps, device)
        self.shelves += _shelves(readers, 0, device)

        # Each row's slot among the readers of its own span, and of its shared span or else of its own again.
        rows_S = np.concatenate([shelf.readers.flatten() for shelf in self.shelves])
        slots_R2 = np.empty((len(own), 2), int)
        slots_R2[rows_S[: len(own)]] = np.arange(len(own))[:, None]
        slots_R2[rows_S[len(own) :], 1] = np.arange(len(own), len(rows_S))
        self.slots_R2 = upload(slots_R2, device)
        has_span_R2 = upload([[True, span is not None] for span in shared], device).bool()
        self.unused_R2111 = as_mask(has_span_R2, torch.float32)[:, :, None, None, None]
        self._shares = bool(readers)

        self._step = 0
        self._positions_R = torch.empty(0)
        self._masks: dict[int | None, list[Tensor]] = {}

    def step(self, ids: Sequence[int], positions: Sequence[int]) -> Tensor:
        """The logits [rows, vocabulary] after one more token of each row. A row that has ended repeats its last."""
        ids_R, self._positions_R = upload([ids, positions], self.model.device)
        self._masks = {}
        with attending(self.model, self._attend):
            output = self.model(input_ids=ids_R[:, None], **at_positions(self._positions_R[:, None]), use_cache=False)
        self._step += 1
        for span, position in zip(self.own, positions, strict=True):
            span.stop = position + 1
        return output.logits[:, 0]

    def _move_in(self, module: nn.Module, keys_RHD: Tensor, values_RHD: Tensor) -> None:
        """The spans move a layer at a time, and the memory that they leave is freed as they go."""
        for shelf in self.shelves:
            shelf.layers[module] = (shelf.filled(module, 0, keys_RHD), shelf.filled(module, 1, values_RHD))
        for shelf in self.shelves:
            for move in shelf.moves:
                move.source.pop(module, None)

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, window: int | None, options: dict[str, Any]
    ) -> Tensor:
        device = query.device
        keys_RHD, values_RHD = key[:, :, 0], value[:, :, 0]
        queries_RHGD = query[:, :, 0].unflatten(1, (key.shape[1], -1))
        scale = scale_of(query, options)
        cap = options.get("softcap")
        levels_RHG = own_logits(queries_RHGD, keys_RHD[:, :, None], 0 if cap else scale)
        if self._step == 0:
            self._move_in(module, keys_RHD, values_RHD)
        if window not in self._masks:
            self._masks[window] = [shelf.mask(self._positions_R, window, query.dtype) for shelf in self.shelves]

        sinks = options.get("s_aux")
        merges = self._shares or sinks is not None
        outputs, totals = [], []
        for shelf, mask in zip(self.shelves, self._masks[window], strict=True):
            keys_BHTD, values_BHTD = shelf.layers[module]
            readers_BQ = shelf.readers_BQ.to(device)
            if shelf.room:
                keys_BHTD[:, :, shelf.width + self._step] = keys_RHD[readers_BQ[:, 0]]
                values_BHTD[:, :, shelf.width + self._step] = values_RHD[readers_BQ[:, 0]]
            offsets_BHQGT = mask.to(device) - levels_RHG[readers_BQ].transpose(1, 2).contiguous()[..., None]
            queries_BHQGD = queries_RHGD[readers_BQ].transpose(1, 2)
            logits = _logits(queries_BHQGD, keys_BHTD, offsets_BHQGT, scale, cap)
            weights = logits.softmax(-1)
            outputs.append(_by_slot(weights @ values_BHTD.flatten(0, 1), queries_BHQGD))
            if merges:  # the log of the softmax's total, which torch's fused kernels do not give
                total = logits.amax(-1, keepdim=True).float() - weights.amax(-1, keepdim=True).float().log()
                totals.append(_by_slot(total, queries_BHQGD))

        slots_R2 = self.slots_R2.to(device)
        if not merges:
            return torch.cat(outputs)[slots_R2[:, :1]].flatten(2, 3)
        totals_R2HG1 = torch.cat(totals)[slots_R2] + self.unused_R2111.to(device)
        if sinks is not None:  # gpt-oss's take a share of the weight, and add nothing
            sinks_RHG = sinks.float().view_as(levels_RHG[0]) - levels_RHG
            totals_R2HG1 = torch.cat([totals_R2HG1, sinks_RHG[:, None, :, :, None]], dim=1)
        outputs_RHGD = (torch.cat(outputs)[slots_R2] * totals_R2HG1.softmax(1)[:, :2]).sum(1)
        return outputs_RHGD.to(query.dtype).flatten(1, 2)[:, None]


def _logits(queries_BHQGD: Tensor, keys_BHTD: Tensor, offsets_BHQGT: Tensor, scale: float, cap: float | None) -> Tensor:
    """[B x H, Q x G, T], in the memory of the offsets."""
    queries = queries_BHQGD.flatten(2, 3).flatten(0, 1)
    keys = keys_BHTD.flatten(0, 1).mT
    offsets = offsets_BHQGT.flatten(2, 3).flatten(0, 1)
    if cap:
        return offsets.add_((queries @ keys * (scale / cap)).tanh() * cap)
    return offsets.baddbmm_(queries, keys, alpha=scale)


def _by_slot(results: Tensor, queries_BHQGD: Tensor) -> Tensor:
    """From [B x H, Q x G, any] to [S, H, G, any]."""
    return results.view(*queries_BHQGD.shape[:-1], -1).transpose(1, 2).flatten(0, 1)
