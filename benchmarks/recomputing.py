"""What a user would do with no cache: run the model again. Each way is given its fair best."""

from collections.abc import Sequence
from typing import Any

from actcache import Store
from actcache.model.forward import CPU_BATCH, GPU_BATCH, Backbone, Forward, padded_ids
from actcache.model.prefixes import running_order
from actcache.model.sites import run_layers
from actcache.model.tokens import Tokens
from actcache.support import cut_batches


def plain_hooks(backbone: Backbone, exchanges: Sequence[Tokens]) -> None:
    """Sorted by length and batched as extraction is, with no mask, no LM head and nothing copied."""
    model = backbone.model
    rows = sorted((tokens.ids for tokens in exchanges), key=len, reverse=True)
    size = CPU_BATCH if model.device.type == "cpu" else GPU_BATCH
    for batch in cut_batches([len(ids) for ids in rows], *size):
        run_layers(model, padded_ids(rows[batch]), ["attn"], _layers(model), receive=lambda *_: None)


def shared_opening(backbone: Backbone, exchanges: Sequence[Tokens]) -> None:
    """As `plain_hooks`, but with no hooks, and what rows have in common at their start is computed once."""
    bare_forward(backbone, [[exchanges[row] for row in running_order([tokens.ids for tokens in exchanges])]])


def bare_forward(backbone: Backbone, parts: Sequence[Sequence[Tokens]]) -> None:
    """Extraction's own batches of these parts, with no hooks."""
    forward = Forward(backbone, sites=(), layers=_layers(backbone.model), reduce=lambda *_: ())
    for exchanges in parts:
        for _ in forward.run(exchanges):
            pass


def parts_of(store: Store) -> list[list[Tokens]]:
    """The exchanges of each part, as extraction ran them."""
    table = store[0].table
    return [[table.tokens(row) for row in rows] for rows in table.members().values()]


def _layers(model: Any) -> range:
    return range(model.config.get_text_config().num_hidden_layers)
