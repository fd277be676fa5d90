"""Running rows as one sequence, in which each row has only the tokens that it does not share with the row before.

The linear layers see that sequence, with no padding. Attention takes it a block of a few rows at a time, on top of the
one copy of the keys and values of the last row before that block.
Shapes: N new tokens, T keys, H key heads, G query heads to each, D head width.
"""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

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
from actcache.model.prefixes import common_length
from actcache.model.sites import Receiver, run_layers

# New tokens in a block. A larger one computes more pairs that are masked, and a smaller one makes more calls.
CPU_BLOCK = 96
GPU_BLOCK = 1024
MOST_KEYS_FUSED = 256  # past these, plain products in bfloat16 are three times as fast as a CPU's fused kernel
QUERY_STEP = 16
NO_IDS = np.zeros(0, np.int32)


class PackedRow(NamedTuple):
    ids: np.ndarray
    first: int  # the first token of which anything is wanted
    keys: KeysAndValues | None = None  # if given, it is filled with copies [1, H, T, D], from that token on


class _Segment(NamedTuple):
    """A row's new tokens."""

    row: PackedRow
    start: int

    @staticmethod
    def after(before: np.ndarray, row: PackedRow) -> "_Segment":
        """A row that is all prefix has its last token run again, so that no pass is empty."""
        return _Segment(row, min(common_length(before, row.ids), len(row.ids) - 1))

    @property
    def length(self) -> int:
        return len(self.row.ids) - self.start


class _Block:
    """Consecutive segments. Their keys go on the stack, above the `depth` keys that the first of them shares."""

    def __init__(self, segments: list[_Segment], size: int, device: torch.device) -> None:
        self.size = size
        self.depth = segments[0].start
        self.length = sum(segment.length for segment in segments)
        self.top = self.depth + self.length
        self.is_chain = len(segments) == 1

        # A token sees the keys up to its own that no earlier row has left behind.
        path = np.arange(self.depth)  # the places on the stack of one row's keys
        seen_until = np.zeros(self.top, int)
        positions = [path]
        self.copies: list[tuple[KeysAndValues, Tensor]] = []
        place = self.depth
        for row, start in segments:
            positions.append(np.arange(start, len(row.ids)))
            path = np.concatenate([path[:start], positions[-1] - start + place])
            place += len(row.ids) - start
            seen_until[path] = place
            if row.keys is not None:
                self.copies.append((row.keys, upload(path[row.first :], device)))
        self.seen_until_T = upload(seen_until, device)
        self.positions_T = upload(np.concatenate(positions), device)
        self.unmoved = min(segment.start for segment in segments)
        self.last_path = upload(path[self.unmoved :], device)
        self._masks: dict[int | None, list[Tensor]] = {}

    def masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        """One for every `size` queries, over the keys up to their last."""
        if window not in self._masks:
            starts = range(self.depth, self.top, self.size)
            self._masks[window] = [as_mask(self._is_seen(start, window), dtype) for start in starts]
        return self._masks[window]

    def _is_seen(self, start: int, window: int | None) -> Tensor:
        stop = min(start + self.size, self.top)
        places_T = torch.arange(stop, device=self.positions_T.device)
        places_N1 = places_T[start:, None]
        is_seen_NT = (places_T <= places_N1) & (places_N1 < self.seen_until_T[:stop])
        if window is not None:
            is_seen_NT &= self.positions_T[:stop] > self.positions_T[start:stop, None] - window
        return is_seen_NT

    def suits_causal_kernel(self, window: int | None) -> bool:
        """That kernel needs no mask and is faster, but it needs a blank query for each shared key."""
        return self.is_chain and 2 * self.depth <= self.length and (window is None or self.top <= window)

    def leave(self, module: nn.Module, keys_HTD: Tensor, values_HTD: Tensor) -> None:
        """Hand out the copies that were asked for, and leave only the last row on the stack."""
        for copy, path in self.copies:
            path = path.to(keys_HTD.device)
            copy[module] = (keys_HTD.index_select(1, path)[None], values_HTD.index_select(1, path)[None])
        if not self.is_chain:
            path = self.last_path.to(keys_HTD.device)
            for stack_HTD in (keys_HTD, values_HTD):
                stack_HTD[:, self.unmoved : self.unmoved + len(path)] = stack_HTD.index_select(1, path)


class Packer:
    """Runs packed passes, and keeps the last row's keys and values from one to the next."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.held = NO_IDS  # the tokens on the stack. It may be set to any prefix of them.
        self.stacks: KeysAndValues = {}
        self._block_size = CPU_BLOCK if model.device.type == "cpu" else GPU_BLOCK
        self._is_eager = model.config.get_text_config()._attn_implementation == "eager"

    def take(self, waiting: deque[PackedRow], budget: int) -> list[PackedRow]:
        """The next rows whose new tokens fit the budget, and at least one."""
        rows: list[PackedRow] = []
        while waiting:
            budget -= _Segment.after(rows[-1].ids if rows else self.held, waiting[0]).length
            if rows and budget < 0:
                break
            rows.append(waiting.popleft())
        return rows

    def starts(self, rows: Sequence[PackedRow]) -> list[int]:
        """The first token of each row that `run` would compute now."""
        befores = [self.held, *(row.ids for row in rows[:-1])]
        return [_Segment.after(before, row).start for before, row in zip(befores, rows, strict=True)]

    def run(self, rows: Sequence[PackedRow], sites: Sequence[str], layers: Sequence[int], receive: Receiver) -> None:
        """One pass. `receive` gets the activations of the rows' new tokens, one row after another."""
        segments = list(map(_Segment, rows, self.starts(rows)))
        device = self.model.device
        blocks = [_Block(members, self._block_size, device) for members in self._grouped(segments)]
        ids_1N = upload(np.concatenate([row.ids[start:] for row, start in segments]), device)[None]
        positions_1N = torch.cat([block.positions_T[block.depth :] for block in blocks])[None]

        def attend(module: nn.Module, *arguments: Any) -> Tensor:
            return self._attend(blocks, module, *arguments)

        self.held = NO_IDS  # if the pass fails, the layers disagree on what they hold
        with attending(self.model, attend):
            run_layers(self.model, ids_1N, sites, layers, receive, **at_positions(positions_1N))
        self.held = rows[-1].ids

    def _grouped(self, segments: list[_Segment]) -> Iterator[list[_Segment]]:
        """A block ends when it is full, or before a row that has no use for most of the stack."""
        members: list[_Segment] = []
        length = 0
        for segment in segments:
            if members and max(length + segment.length, members[0].start - segment.start) > self._block_size:
                yield members
                members = []
                length = 0
            members.append(segment)
            length += segment.length
        yield members

    def _stack(self, module: nn.Module, new: tuple[Tensor, Tensor], height: int) -> tuple[Tensor, Tensor]:
        """The module's keys and values, with room for that many tokens."""
        keys_HTD, values_HTD = self.stacks.get(module) or (new[0][:, :0], new[1][:, :0])
        if keys_HTD.shape[1] < height:
            room = (0, 0, 0, height - keys_HTD.shape[1])
            self.stacks[module] = (pad(keys_HTD, room), pad(values_HTD, room))
        return self.stacks[module]

    def _kernel(self, block: _Block, query: Tensor) -> Callable[..., Tensor]:
        if self._is_eager:
            return _eager
        return _products if query.is_cpu and query.dtype == torch.bfloat16 and block.top > MOST_KEYS_FUSED else _fused

    def _attend(
        self,
        blocks: list[_Block],
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        options: dict[str, Any],
    ) -> Tensor:
        keys_HTD, values_HTD = self._stack(
            module, (key[0], value[0]), rounded_up(max(block.top for block in blocks), KEY_STEP)
        )
        lengths = [block.length for block in blocks]
        outputs = []
        for block, queries, keys_HND, values_HND in zip(
            blocks, query[0].split(lengths, 1), key[0].split(lengths, 1), value[0].split(lengths, 1), strict=True
        ):
            keys_HTD[:, block.depth : block.top] = keys_HND
            values_HTD[:, block.depth : block.top] = values_HND
            kernel = self._kernel(block, query)
            if kernel is _fused and block.suits_causal_kernel(window):
                padded = pad(queries, (0, 0, block.depth, 0))
                outputs.append(_fused(module, padded, keys_HTD, values_HTD, None, options)[block.depth :])
            else:
                for some, mask_NT in zip(queries.split(block.size, 1), block.masks(window, query.dtype), strict=True):
                    outputs.append(kernel(module, some, keys_HTD, values_HTD, mask_NT.to(query.device), options))
            block.leave(module, keys_HTD, values_HTD)
        return torch.cat(outputs)[None]


def _fused(
    _module: nn.Module, queries: Tensor, keys_HTD: Tensor, values_HTD: Tensor, mask_NT: Tensor | None, options: dict
) -> Tensor:
    """[tokens, query heads, width]. The query heads of a group read one copy of their keys.

    The mask's width says how many of the stack's keys are read. Without one, attention is causal.
    """
    count = queries.shape[1] if mask_NT is None else mask_NT.shape[1]
    queries_HGND = queries.unflatten(0, (len(keys_HTD), -1))
    groups = (-1, queries_HGND.shape[1], -1, -1)
    outputs_HGND = scaled_dot_product_attention(
        queries_HGND,
        keys_HTD[:, None, :count].expand(groups),
        values_HTD[:, None, :count].expand(groups),
        attn_mask=mask_NT,
        is_causal=mask_NT is None,
        scale=options.get("scaling"),
    )
    return outputs_HGND.flatten(0, 1).transpose(0, 1)


def _products(
    _module: nn.Module, queries: Tensor, keys_HTD: Tensor, values_HTD: Tensor, mask_NT: Tensor, options: dict
) -> Tensor:
    """As `_fused`, with the queries and keys padded to few shapes."""
    length, count = mask_NT.shape
    more_queries = rounded_up(length, QUERY_STEP) - length
    width = rounded_up(count, KEY_STEP)
    scale = scale_of(queries, options)
    queries_HGND = queries.unflatten(0, (len(keys_HTD), -1))
    levels_HGN = own_logits(queries_HGND, keys_HTD[:, None, count - length : count], scale)

    mask_NT = pad(mask_NT, (0, width - count, 0, more_queries), value=torch.finfo(mask_NT.dtype).min / 2)
    logits = (mask_NT - pad(levels_HGN, (0, more_queries)).contiguous()[..., None]).flatten(1, 2)
    logits.baddbmm_(pad(queries_HGND, (0, 0, 0, more_queries)).flatten(1, 2), keys_HTD[:, :width].mT, alpha=scale)
    outputs = logits.softmax(-1) @ values_HTD[:, :width]
    return outputs.view(len(queries), len(mask_NT), -1)[:, :length].transpose(0, 1)


def _eager(
    module: nn.Module, queries: Tensor, keys_HTD: Tensor, values_HTD: Tensor, mask_NT: Tensor, options: dict
) -> Tensor:
    """As `_fused`, by the family's own function, which knows its soft-capping or its sinks."""
    family: Any = inspect.getmodule(type(module))
    count = mask_NT.shape[1]
    inputs = (queries[None], keys_HTD[None, :, :count], values_HTD[None, :, :count], mask_NT[None, None])
    outputs, _ = family.eager_attention_forward(module, *inputs, **options)
    return outputs[0]
