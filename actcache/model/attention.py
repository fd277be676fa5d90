"""Taking over a model's attention through transformers' interface, so that we decide which keys each token sees."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "actcache"
KEY_STEP = 32  # products are fastest over a multiple of so many keys, and each new shape is planned afresh
# Of a module, its queries, keys and values [rows, heads, tokens, width], its sliding window, and the family's options.
# It returns [rows, tokens, heads, width].
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, int | None, dict[str, Any]], Tensor]
# The keys and the values [..., heads, tokens, width] of each attention module.
KeysAndValues = dict[nn.Module, tuple[Tensor, Tensor]]

_attend: ContextVar[Attend] = ContextVar("attend")


def _empty_mask(*, local_size: int | None = None, **_: Any) -> Tensor | None:
    """A model hands each layer the mask of its kind. Ours is empty, and its width tells the layer its window."""
    return None if local_size is None else torch.empty(0, 1, 1, local_size)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    window = None if attention_mask is None else attention_mask.shape[-1]
    return _attend.get()(module, query, key, value, window, options), None


AttentionMaskInterface.register(IMPLEMENTATION, _empty_mask)
AttentionInterface.register(IMPLEMENTATION, _attention)


@contextmanager
def attending(model: Any, attend: Attend) -> Iterator[None]:
    """Have the model call `attend` in place of its own attention. No other thread may use the model meanwhile."""
    config = model.config.get_text_config()
    own = config._attn_implementation
    config._attn_implementation = IMPLEMENTATION
    earlier = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(earlier)
        config._attn_implementation = own


def at_positions(positions_RT: Tensor) -> dict[str, Tensor]:
    """A model's inputs. Without a mask, it would wait for the device to look for packed rows among the positions."""
    return {"position_ids": positions_RT, "attention_mask": torch.ones_like(positions_RT)}


def as_mask(is_seen: Tensor, dtype: torch.dtype) -> Tensor:
    """What is added to attention logits. It is finite, so that a query which sees nothing gives no NaN."""
    mask = torch.zeros_like(is_seen, dtype=dtype)
    return mask.masked_fill_(~is_seen, torch.finfo(dtype).min / 2)


def own_logits(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    """Each query's logit for its own token, to be taken off its logits inside their product, before they are rounded.

    Some families' logits are all in the thousands, and bfloat16 would round their differences away.
    """
    return (queries * keys).sum(-1) * scale


def scale_of(queries: Tensor, options: dict[str, Any]) -> float:
    return options.get("scaling") or queries.shape[-1] ** -0.5


def rounded_up(count: int, step: int) -> int:
    return math.ceil(count / step) * step


def upload(values: Any, device: torch.device, dtype: type = np.int64) -> Tensor:
    """Numbers as a tensor on the device. Pinned memory lets the copy wait for the device while the host goes on."""
    tensor = torch.from_numpy(np.array(values, dtype))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
