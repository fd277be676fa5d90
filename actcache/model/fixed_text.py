"""A fixed, varied and harmless text. What a model does on it says nothing about anyone's data.

Stores take their frames from it, so changing a word of it gives new stores another frame than old ones.
"""

import json
from importlib.resources import files
from typing import TYPE_CHECKING

from actcache.data.row import Message, Row
from actcache.model.tokens import Tokens

if TYPE_CHECKING:
    from actcache.model.rendering import Renderer

LONGEST = 128  # tokens of each exchange, after its opening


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
