"""What an extraction would cost, worked out without the model's weights."""

import os
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from actcache.data.options import DataOptions
from actcache.data.reading import read_rows
from actcache.encodings import ENCODINGS
from actcache.model.loading import load_config, load_tokenizer, model_bytes
from actcache.model.rendering import Renderer, context_of
from actcache.settings import SITES, Layers, LengthLimit, ModelSpec, Names, pick, pick_layers
from actcache.storage.locations import open_files


@dataclass(frozen=True)
class Plan:
    rows: int
    tokens: int
    longest: int
    truncated: int
    sites: tuple[str, ...]
    layers: tuple[int, ...]
    hidden: int
    disk_bytes: dict[str, int]  # by encoding: the whole store, at typical compression
    memory_bytes: dict[str, int]  # by encoding: one site's codes, as `probes fit` would keep them
    model_bytes: int
    free_disk: int | None
    free_ram: int
    free_gpu: int | None


def plan(
    data: Any,
    model: str | os.PathLike,
    out: str | os.PathLike = ".",
    *,
    sites: Names = SITES,
    layers: Layers = "all",
    revision: str | None = None,
    max_tokens: int | None = None,
    too_long: str | None = None,
    trust_remote_code: bool = False,
    data_options: DataOptions | None = None,
) -> Plan:
    """Check every row, count its tokens, and size the store in each encoding against the room at `out`."""
    spec = ModelSpec(os.fspath(model), revision, trust_remote_code=trust_remote_code)
    sites, rows, config = pick("site", sites, SITES), read_rows(data, data_options), load_config(spec)
    layers = pick_layers(layers, range(config.num_hidden_layers))
    limit = LengthLimit(max_tokens, too_long)
    exchanges, truncated = Renderer(load_tokenizer(spec)).render_all(rows, context_of(config), limit)
    lengths = [tokens.length for tokens in exchanges]
    values = sum(lengths) * len(layers) * config.hidden_size
    return Plan(
        rows=len(rows),
        tokens=sum(lengths),
        longest=max(lengths),
        truncated=truncated,
        sites=sites,
        layers=layers,
        hidden=config.hidden_size,
        disk_bytes={name: int(2 * values * len(sites) / code.typical_ratio) for name, code in ENCODINGS.items()},
        memory_bytes={name: values * code.bits // 8 for name, code in ENCODINGS.items()},
        model_bytes=model_bytes(spec, config),
        free_disk=open_files(out).free_bytes(),
        free_ram=psutil.virtual_memory().available,
        free_gpu=torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else None,
    )
