"""A batch of prompts for the monitor, from messages or from token ids. Shapes: R rows, T tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import get_json_schema

from actcache import UserError
from actcache.data import read_row
from actcache.model import Renderer, Tokens


class Prompts(NamedTuple):
    rows: list[Tokens]
    ids_RT: Tensor  # padded on the left
    attended_RT: Tensor


class ChatOptions(NamedTuple):
    """What a call of `generate` asks of the chat template."""

    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False


def from_ids(renderer: Renderer, ids_RT: Tensor, attended_RT: Tensor | None, pad_id: int) -> Prompts:
    if ids_RT.ndim != 2 or not ids_RT.numel():
        raise UserError(f"input_ids must be [rows, tokens], not {tuple(ids_RT.shape)}.")
    ids_RT = ids_RT.cpu()
    if attended_RT is None and len(ids_RT) > 1 and (ids_RT[:, 0] == pad_id).any():
        raise UserError("This batch is padded. Pass its attention_mask too.")
    attended_RT = torch.ones_like(ids_RT) if attended_RT is None else attended_RT.cpu().long()
    if attended_RT.shape != ids_RT.shape:
        raise UserError(f"attention_mask must be {tuple(ids_RT.shape)} like input_ids, not {tuple(attended_RT.shape)}.")
    if (attended_RT.diff(dim=1) < 0).any() or not attended_RT[:, -1].all():
        raise UserError("Generation needs padding on the left. Set tokenizer.padding_side = 'left'.")
    rows = [ids[attended == 1].numpy() for ids, attended in zip(ids_RT, attended_RT, strict=True)]
    return Prompts(rows=[renderer.read_ids(ids) for ids in rows], ids_RT=ids_RT, attended_RT=attended_RT)


def from_messages(renderer: Renderer, given: Any, chat: ChatOptions, pad_id: int) -> Prompts:
    """From a text, a list of messages or a row as `actcache extract` reads it, or a list of any of these."""
    if not isinstance(given, str | Mapping | Sequence) or not given:
        raise UserError("There is no prompt. Give a text, a list of messages, or input_ids as a tensor.")
    is_one = isinstance(given, str | Mapping) or (isinstance(given[0], Mapping) and "role" in given[0])
    rows = [_render(renderer, item, chat) for item in ([given] if is_one else given)]
    ids = [torch.tensor(tokens.ids, dtype=torch.long) for tokens in rows]
    return Prompts(
        rows=rows,
        ids_RT=pad_sequence(ids, batch_first=True, padding_value=pad_id, padding_side="left"),
        attended_RT=pad_sequence([torch.ones_like(row) for row in ids], batch_first=True, padding_side="left"),
    )


def _render(renderer: Renderer, item: Any, chat: ChatOptions) -> Tokens:
    if isinstance(item, str):
        # As a row's "text", one that looks like a transcript would be split into turns.
        item = [{"role": "user", "content": item}]
    if not isinstance(item, Mapping):
        item = {"messages": item}
    row = read_row(item)
    options = (chat.chat_template_kwargs or {}) | row.template_options
    if chat.tools:
        options["tools"] = [get_json_schema(tool) if callable(tool) else tool for tool in chat.tools]
    return renderer.render(
        replace(row, template_options=options),
        generation_prompt=not chat.continue_final_message,
        continue_final_message=chat.continue_final_message,
    )
