"""Fixed, varied and harmless inputs. What a model does on them says nothing about anyone's data.

A model is recognised by its activations on one sentence. Stores take their frames from the longer `fixed_text.jsonl`,
so changing a word of it gives new stores another frame than old ones.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from actcache.data.row import Message, Row
from actcache.model.sites import collect
from actcache.model.tokens import Tokens

if TYPE_CHECKING:
    from actcache.model.rendering import Renderer

TEXT = (
    "On Tuesday, 14 ferries left the harbour before noon. Mara counted them from the bakery window, "
    'wrote {"boats": 14} in her notebook, and asked: why is the sea so calm today?'
)
LENGTH = 32  # tokens of that sentence
LONGEST = 128  # tokens of each exchange of the fixed text, after its opening


@dataclass(frozen=True, eq=False)
class Reference:
    """The ids are run as they are, with no template. Position 0 has far larger activations than the rest."""

    ids: np.ndarray  # int32 [tokens]
    activations: dict[str, Tensor]  # for each site, float32 [tokens, layers, hidden] on the CPU


def reference_ids(tokenizer: Any, context: int | None = None) -> np.ndarray:
    length = min(LENGTH, context or LENGTH)
    return np.array(tokenizer.encode(TEXT)[:length], np.int32)


def reference_of(model: Any, ids: Sequence[int] | np.ndarray, sites: Sequence[str], layers: Sequence[int]) -> Reference:
    """What the model, with its adapter if it has one, does on these ids."""
    ids = np.array(ids, np.int32)
    activations = collect(model, torch.from_numpy(ids).long()[None], sites, layers)
    return Reference(ids=ids, activations={site: acts_RTLH[0] for site, acts_RTLH in activations.items()})


def fixed_rows() -> list[Row]:
    lines = files("actcache.model").joinpath("fixed_text.jsonl").read_bytes().splitlines()
    rows = []
    for number, line in enumerate(lines):
        messages = tuple(Message(role, content) for role, content in json.loads(line).items())
        rows.append(Row(id=f"fixed text {number}", messages=messages))
    return rows


def fixed_exchanges(renderer: "Renderer", context: int | None) -> list[Tokens]:
    """The fixed text as short exchanges, about 2,000 tokens in all, longest first.

    They depend on the tokenizer and its template alone, not on the renderer's options. Position 0 is always part of
    the opening, because its activations are thousands of times the usual size.
    """
    plain = renderer.with_options({})
    exchanges = []
    for row in fixed_rows():
        tokens = plain.render(row)
        stop = min(len(tokens.ids), tokens.opening + LONGEST, context or len(tokens.ids))
        opening = tokens.opening if 0 < tokens.opening < stop else 1
        exchanges.append(Tokens(ids=tokens.ids[:stop], roles=tokens.roles[:stop], opening=opening))
    return sorted(exchanges, key=lambda tokens: -len(tokens.ids))
