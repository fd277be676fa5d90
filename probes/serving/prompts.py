"""A batch of prompts for the monitor, from messages or from token ids. Shapes: R rows, T tokens."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from actcache import UserError
from actcache.data import read_row
from actcache.model import Renderer
from actcache.settings import ROLES

ASSISTANT = ROLES.index("assistant")


class Prompts(NamedTuple):
    """Padded on the left."""

    ids_RT: Tensor
    attended_RT: Tensor
    scored_RT: Tensor  # neither padding nor the template's opening
    roles_RT: Tensor | None


def _scored(attended_RT: Tensor, openings: list[int]) -> Tensor:
    return attended_RT.cumsum(1) > torch.tensor(openings)[:, None]


def from_ids(renderer: Renderer, ids_RT: Tensor, attended_RT: Tensor | None, pad_id: int) -> Prompts:
    if ids_RT.ndim != 2 or not ids_RT.numel():
        raise UserError(f"input_ids must be [rows, tokens], not {tuple(ids_RT.shape)}.")
    ids_RT = ids_RT.cpu()
    if attended_RT is None and len(ids_RT) > 1 and (ids_RT[:, 0] == pad_id).any():
        raise UserError("This batch is padded. Pass its attention_mask too.")
    attended_RT = torch.ones_like(ids_RT) if attended_RT is None else attended_RT.cpu().long()
    if (attended_RT.diff(dim=1) < 0).any() or not attended_RT[:, -1].all():
        raise UserError("Generation needs padding on the left. Set tokenizer.padding_side = 'left'.")
    openings = [
        renderer.opening_of(ids[attended == 1].tolist()) for ids, attended in zip(ids_RT, attended_RT, strict=True)
    ]
    return Prompts(ids_RT, attended_RT, _scored(attended_RT, openings), None)


def from_messages(renderer: Renderer, given: Any, pad_id: int) -> Prompts:
    """From a text, a list of messages or a row as `actcache extract` reads it, or a list of any of these."""
    if not given:
        raise UserError("There is no prompt. Give a text, a list of messages, or input_ids.")
    is_one = isinstance(given, str | Mapping) or (isinstance(given[0], Mapping) and "role" in given[0])
    ids, roles, openings = [], [], []
    for item in [given] if is_one else given:
        row = read_row(
            {"text": item} if isinstance(item, str) else item if isinstance(item, Mapping) else {"messages": item}
        )
        tokens = renderer.render(row, generation_prompt=True)
        ids.append(torch.from_numpy(tokens.ids).long())
        roles.append(torch.from_numpy(tokens.roles).long())
        roles[-1][len(renderer.render(row).ids) :] = ASSISTANT  # the header of the reply
        openings.append(tokens.opening)

    def padded(rows: list[Tensor], value: int) -> Tensor:
        return pad_sequence(rows, batch_first=True, padding_value=value, padding_side="left")

    attended_RT = padded([torch.ones_like(row) for row in ids], 0)
    return Prompts(padded(ids, pad_id), attended_RT, _scored(attended_RT, openings), padded(roles, 0))
