"""What an extraction would cost, worked out without the model's weights."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from actcache.data.options import DataOptions
from actcache.encodings import ENCODINGS
from actcache.extraction.extracting import Extraction, read_file
from actcache.extraction.machine import Machine
from actcache.extraction.settings import ExtractSettings
from actcache.extraction.speed import Choice, Workload, estimate, measure_machine
from actcache.model.loading import model_bytes
from actcache.settings import SITES, pick
from actcache.storage.files import Files
from actcache.storage.locations import open_files
from actcache.storage.memory import free_host_memory
from actcache.support.devices import pick_device
from actcache.support.options import settings_from
from actcache.workers import Workers


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The sizes are for the rank that was asked for. The machine is timed when `machine` or `choices` is first read."""

    rows: int
    tokens: int
    reply_tokens: int  # that generated replies may add to `tokens`; the sizes count them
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
    workload: Workload = field(repr=False)
    _config: Any = field(repr=False, compare=False)
    _settings: ExtractSettings = field(repr=False, compare=False)
    _files: Files = field(repr=False, compare=False)

    @cached_property
    def machine(self) -> Machine:
        return measure_machine(self._config, self._settings, self._files)

    @property
    def choices(self) -> list[Choice]:
        """An estimate for each encoding at full width, at some lower ranks, and at the rank that was asked for."""
        ranks = sorted({*self.workload.ranks(), self._settings.rank}, key=lambda rank: -(rank or self.hidden + 1))
        return [
            estimate(self.workload, self.machine, name, rank)
            for rank in ranks
            for name, encoding in ENCODINGS.items()
            if (rank or self.hidden) * encoding.bits % 8 == 0
        ]


def plan(
    data: Any,
    model: str | os.PathLike,
    out: str | os.PathLike = ".",
    *,
    data_options: DataOptions | None = None,
    **settings: Any,
) -> Plan:
    """Check every row and the model's config, count the tokens, and size the store against the room at `out`.

    `settings` are those of `extract`, and whatever it would refuse before it loads the weights is refused here.
    """
    chosen = settings_from(ExtractSettings, settings)
    files = open_files(out)
    file = read_file(data, data_options or DataOptions())
    extraction = Extraction(files, model, chosen, Workers())
    extraction.check_without_weights(file)

    runner = extraction.builder.runner
    config = runner.model.config
    exchanges = runner.render(file)
    lengths = [tokens.length for tokens in exchanges]
    sites = pick("site", chosen.sites, SITES)
    layers = extraction.layers()
    workload = Workload.of(config, runner.most_tokens(file), len(sites), layers)
    return Plan(
        rows=len(file.rows),
        tokens=sum(lengths),
        reply_tokens=workload.tokens - sum(lengths),
        longest=max(lengths),
        truncated=sum(tokens.truncated for tokens in exchanges),
        sites=sites,
        layers=layers,
        hidden=config.hidden_size,
        disk_bytes={name: workload.disk_bytes(name, chosen.rank) for name in ENCODINGS},
        memory_bytes={name: workload.memory_bytes(name, chosen.rank) for name in ENCODINGS},
        model_bytes=model_bytes(extraction.spec, config),
        free_disk=files.free_bytes(),
        free_ram=free_host_memory(),
        free_gpu=_free_gpu_bytes(chosen.device),
        workload=workload,
        _config=config,
        _settings=chosen,
        _files=files,
    )


def _free_gpu_bytes(device: str) -> int | None:
    """On the cards that the model would use, if they are on this machine."""
    if device == "cpu" or not torch.cuda.is_available():
        return None
    cards = range(torch.cuda.device_count()) if device == "spread" else [pick_device(device).index]
    return sum(torch.cuda.mem_get_info(card)[0] for card in cards)
