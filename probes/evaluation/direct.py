"""Scoring rows through the model, with no store between. Shapes: P probes, E exchanges, T tokens, C columns."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actcache.data import Row, conversation_text
from actcache.model import (
    Backbone,
    Forward,
    Kept,
    Renderer,
    Tokens,
    context_of,
    load_config,
    load_model,
    load_tokenizer,
    running_order,
)
from actcache.settings import LengthLimit, ModelSpec
from actcache.support import progress
from probes.aggregators import Padding
from probes.core import Probe, template_options_of
from probes.core.projection import Projection
from probes.evaluation.datasets import tokens_read


class DirectScores(NamedTuple):
    scores_PE: np.ndarray
    texts: list[str]  # of the tokens that a store would keep


def score_rows(probes: Sequence[Probe], rows: Sequence[Row], spec: ModelSpec, limit: LengthLimit) -> DirectScores:
    """Each probe sees the rows as rendered with its own template options. All is checked before the model loads."""
    with_same_options: dict[str, list[int]] = {}
    for number, probe in enumerate(probes):
        with_same_options.setdefault(json.dumps(template_options_of(probe), sort_keys=True), []).append(number)

    tokenizer = load_tokenizer(spec)
    context = context_of(load_config(spec))
    renderings = []
    for numbers in with_same_options.values():
        renderer = Renderer(tokenizer, template_options_of(probes[numbers[0]]))
        exchanges, _ = renderer.render_all(rows, context, limit, check_labels=False)
        renderings.append(exchanges)

    backbone = Backbone(load_model(spec))
    scores_PE = np.empty((len(probes), len(rows)))
    for numbers, exchanges in zip(with_same_options.values(), renderings, strict=True):
        scores_PE[numbers] = _score_exchanges([probes[number] for number in numbers], exchanges, backbone)
    texts = []
    for tokens in renderings[0]:
        stored = slice(tokens.opening, None)
        texts.append(
            conversation_text(tokenizer.backend_tokenizer, tokens.ids[stored].tolist(), tokens.roles[stored].tolist())
        )
    return DirectScores(scores_PE=scores_PE, texts=texts)


def _score(probe: Probe, values_1V1T: Tensor, tokens: Tokens) -> float:
    is_read_T = tokens_read(probe, tokens.roles[tokens.opening :])
    if not is_read_T.any():
        return -math.inf
    roles_T = torch.from_numpy(tokens.roles[tokens.opening :][is_read_T])
    padding = Padding.of(torch.tensor([len(roles_T)]), longest=len(roles_T), roles_ET=roles_T[None])
    return probe.aggregator.score(values_1V1T[..., torch.from_numpy(is_read_T)], padding).item()


@torch.inference_mode()
def _score_exchanges(probes: Sequence[Probe], exchanges: Sequence[Tokens], backbone: Backbone) -> np.ndarray:
    projection = Projection(probes, backbone.model.device)
    forward = Forward(backbone, projection.sites, projection.layers, lambda _site, _layer, acts: (acts,))

    def project(piece: Kept) -> Tensor:
        (acts_SLTH,) = piece
        return projection(acts_SLTH.permute(2, 0, 1, 3).flatten(1))

    # Rows that share a prefix come together, so that it is computed and projected once.
    order = running_order([tokens.ids for tokens in exchanges])
    scores_PE = np.empty((len(probes), len(exchanges)))
    projected: list[tuple[Kept, Tensor]] = []  # the pieces of the last row
    with progress("Scoring", sum(tokens.length for tokens in exchanges)) as bar:
        for row, pieces in zip(order, forward.run([exchanges[row] for row in order]), strict=True):
            tokens = exchanges[row]
            known = {id(piece): piece_TC for piece, piece_TC in projected}
            projected = [(piece, known[id(piece)] if id(piece) in known else project(piece)) for piece in pieces]
            projected_TC = torch.cat([piece_TC for _, piece_TC in projected])
            for number, values_1V1T in enumerate(projection.values(projected_TC[None])):
                scores_PE[number, row] = _score(probes[number], values_1V1T, tokens)
            bar.update(tokens.length)
    return scores_PE
