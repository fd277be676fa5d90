"""`probes score`: a dataset through the model and the probes, with no store between."""

import os
from typing import Any

import numpy as np
import torch

from actcache.data import DataOptions, read_rows
from actcache.model import (
    Backbone,
    Forward,
    Kept,
    Renderer,
    context_of,
    load_config,
    load_model,
    load_tokenizer,
    mark_shared,
)
from actcache.settings import LengthLimit
from actcache.support import progress, replace_file
from probes.aggregators import Padding
from probes.core.live_model import model_of
from probes.core.outputs import csv_bytes, new_file
from probes.core.probe import Probes, load
from probes.core.projection import Projection


def score(
    probes: Probes,
    data: Any,
    out: str | os.PathLike | None = None,
    *,
    model: str | os.PathLike | None = None,
    adapter: str | os.PathLike | None = None,
    device: str = "auto",
    max_tokens: int | None = None,
    too_long: str | None = None,
    trust_remote_code: bool = False,
    data_options: DataOptions | None = None,
    overwrite: bool = False,
) -> list[dict[str, Any]]:
    """A row `probe, id, label, score, flagged` for each probe and exchange. With `out`, they are written as CSV."""
    loaded, rows = load(probes), read_rows(data, data_options)
    path = None if out is None else new_file(out, overwrite)
    spec, limit = model_of(loaded, model, adapter, device, trust_remote_code), LengthLimit(max_tokens, too_long)
    exchanges = mark_shared(Renderer(load_tokenizer(spec)).render_all(rows, context_of(load_config(spec)), limit)[0])
    for features in {probe.features for probe in loaded}:
        lengths = np.array([features.keeps(tokens.roles[tokens.opening :]).sum() for tokens in exchanges])
        features.refuse_empty(lengths, [row.id for row in rows], "the data")
    backbone = Backbone(load_model(spec))
    projection = Projection(loaded, backbone.model.device)
    forward = Forward(backbone, projection.sites, projection.layers, lambda _site, _layer, acts: (acts,))
    order = sorted(range(len(rows)), key=lambda row: (exchanges[row].prefix, -exchanges[row].length))
    scores, prefix, leading = np.empty((len(loaded), len(rows))), None, []

    def project(piece: Kept) -> torch.Tensor:
        return projection(piece[0].permute(2, 0, 1, 3).flatten(1))

    with torch.inference_mode(), progress("Scoring", sum(tokens.length for tokens in exchanges)) as bar:
        for row, (*shared, own) in zip(order, forward.run([exchanges[row] for row in order]), strict=True):
            tokens = exchanges[row]
            if tokens.prefix != prefix:
                prefix, leading = tokens.prefix, [project(piece) for piece in shared]
            projected_TC = torch.cat([*leading, project(own)])
            for number, (probe, values) in enumerate(zip(loaded, projection.values(projected_TC[None]), strict=True)):
                values = values[..., torch.from_numpy(probe.features.keeps(tokens.roles[tokens.opening :]))]
                scores[number, row] = probe.aggregator.score(
                    values, Padding.of(torch.tensor(values.shape[3:]), values.shape[3])
                ).item()
            bar.update(tokens.length)
    table = [
        {"probe": probe.name, "id": row.id, "label": row.label, "score": value}
        | {"flagged": None if probe.threshold is None else value > probe.threshold}
        for probe, values in zip(loaded, scores.tolist(), strict=True)
        for row, value in zip(rows, values, strict=True)
    ]
    if path:
        replace_file(path, csv_bytes(table))
    return table
