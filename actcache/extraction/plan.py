"""What an extraction would cost, worked out without the model's weights."""

import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Unpack

import numpy as np
import torch

from actcache.data.options import DataOptions
from actcache.data.reading import Data
from actcache.data.row import Row, has_reply
from actcache.encodings import ENCODINGS
from actcache.extraction.builder import Builder
from actcache.extraction.config import ExtractOptions, ExtractSettings
from actcache.extraction.estimate import (
    EPOCHS,
    Choice,
    Cost,
    Machine,
    RowSize,
    Workload,
    duration_text,
    estimate_job,
    forward_rate,
    measure_machine,
    reply_seconds,
    row_sizes,
)
from actcache.extraction.extract import read_file
from actcache.model.loading import model_bytes
from actcache.model.tokens import Tokens
from actcache.settings import SITES, layers_text, pick
from actcache.storage.files import Files
from actcache.storage.locations import open_files
from actcache.storage.memory import free_host_memory
from actcache.support.devices import pick_device
from actcache.support.options import settings_from
from actcache.support.terminal import TERMINAL_COLUMNS, size_text, table
from actcache.workers import Workers

SAMPLED_ROWS = 200


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The sizes are for the rank that was asked for. The machine is timed when `machine` or `choices` is first read."""

    rows: int
    tokens: int  # that are stored
    reply_tokens: int  # that generated replies may add to `tokens`; the sizes count them
    run_tokens: int  # that the model reads before any reply: contexts too, and what rows share only once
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
            estimate_job(self.workload, self.machine, name, rank)
            for rank in ranks
            for name, encoding in ENCODINGS.items()
            if (rank or self.hidden) * encoding.bits % 8 == 0
        ]

    def describe(self) -> str:
        """What `actcache plan` prints."""
        return "\n\n".join([_facts(self), _choices(self), _basis(self)])


def plan(
    data: Data,
    model: str | os.PathLike,
    out: str | os.PathLike = ".",
    *,
    contexts: Data | None = None,
    context_tokens: int | None = None,
    data_options: DataOptions | None = None,
    **settings: Unpack[ExtractOptions],
) -> Plan:
    """Check every row and the model's config, count the tokens, and size the store against the room at `out`.

    `settings` are those of `extract`, and whatever it would refuse before it loads the weights is refused here.
    """
    chosen = settings_from(ExtractSettings, settings)
    files = open_files(out)
    builder = Builder(files, model, chosen, Workers())
    new = builder.render(read_file(data, data_options or DataOptions(), contexts, context_tokens, builder))

    config = builder.runner.model.config
    lengths = [row.tokens.length for row in new.rows]
    sites = pick("site", chosen.sites, SITES)
    layers = builder.layers
    sizes = row_sizes(new, chosen.reply)
    workload = builder.workload(sizes)
    return Plan(
        rows=len(new.rows),
        tokens=sum(lengths),
        reply_tokens=workload.tokens - sum(lengths),
        run_tokens=sum(size.whole - size.shared for size in sizes),
        longest=max(lengths),
        truncated=sum(row.tokens.truncated for row in new.rows),
        sites=sites,
        layers=layers,
        hidden=config.hidden_size,
        disk_bytes={name: workload.disk_bytes(name, chosen.rank) for name in ENCODINGS},
        memory_bytes={name: workload.memory_bytes(name, chosen.rank) for name in ENCODINGS},
        model_bytes=model_bytes(builder.spec, config),
        free_disk=files.free_bytes(),
        free_ram=free_host_memory(),
        free_gpu=_free_gpu_bytes(chosen.device),
        workload=workload,
        _config=config,
        _settings=chosen,
        _files=files,
    )


def cost_of(rows: Sequence[Row], builder: Builder, machine: Machine) -> Cost:
    """From a sample of the rows. Each is set beside the one that sorts before it, to see what the two share."""
    settings = builder.settings
    ordered = sorted(rows, key=Row.conversation_json)
    numbers = np.linspace(0, len(rows) - 1, min(len(rows), SAMPLED_ROWS), dtype=int).tolist()

    @cache
    def render(number: int) -> Tokens:
        needs_reply = settings.reply is not None and not has_reply(ordered[number])
        return builder.runner.model.renderer.render(ordered[number], generation_prompt=needs_reply, live=False)

    sizes = []
    for number in numbers:
        reply = 0 if has_reply(ordered[number]) else settings.reply or 0
        sizes.append(RowSize.of(render(number), render(number - 1) if number else None, reply))
    work = builder.workload(sizes, scale=len(rows) / len(sizes))
    choice = estimate_job(work, machine, settings.encoding, settings.rank)
    return Cost(len(rows), work.tokens, choice.disk_bytes, choice.extract_seconds, reply_seconds(work, machine))


def _free_gpu_bytes(device: str) -> int | None:
    """On the cards that the model would use, if they are on this machine."""
    if device == "cpu" or not torch.cuda.is_available():
        return None
    cards = range(torch.cuda.device_count()) if device == "spread" else [pick_device(device).index]
    return sum(torch.cuda.mem_get_info(card)[0] for card in cards)


def _facts(found: Plan) -> str:
    memory = found.free_gpu or found.free_ram
    free = [f"{size_text(found.free_ram)} of RAM"]
    if found.free_gpu:
        free.append(f"{size_text(found.free_gpu)} of GPU memory")
    if found.free_disk is not None:
        free.append(f"{size_text(found.free_disk)} of disk")
    cut = f" {found.truncated:,} are truncated." if found.truncated else ""
    too_large = "" if found.model_bytes <= memory else ", which does not fit"
    lines = [
        f"{found.rows:,} rows, {found.tokens:,} stored tokens, {found.longest:,} in the longest.{cut}",
        f"The model reads {found.run_tokens:,} tokens, with any contexts, and what rows share only once.",
        f"Sites {','.join(found.sites)}; layers {layers_text(found.layers)}; hidden size {found.hidden}.",
        f"Free: {', '.join(free)}.",
        f"The model takes {size_text(found.model_bytes)}{too_large}.",
    ]
    if found.reply_tokens:
        time = duration_text(reply_seconds(found.workload, found.machine))
        replies = f"Replies add up to {found.reply_tokens:,} tokens, which the table counts, and {time} to write them."
        lines.insert(2, replies)
    return "\n".join(textwrap.fill(line, TERMINAL_COLUMNS) for line in lines)


def _choices(found: Plan) -> str:
    rows = []
    for choice in found.choices:
        fits = "unknown" if found.free_disk is None else "yes" if choice.disk_bytes <= found.free_disk else "no"
        sizes = [size_text(choice.disk_bytes), fits, size_text(choice.memory_bytes)]
        times = [duration_text(choice.job_seconds), duration_text(choice.no_cache_seconds)]
        speed_up = f"{choice.speed_up:.1f}x" if choice.speed_up >= 1 else "slower"
        rows.append([choice.encoding, choice.rank or "full", *sizes, *times, speed_up])
    return table(["encoding", "rank", "store", "fits disk", "site in RAM", "whole job", "no cache", "gain"], rows)


def _basis(found: Plan) -> str:
    machine = found.machine
    disk = f"writes {size_text(machine.disk.write)} and reads {size_text(machine.disk.read)} a second"
    how = "in a brief test" if machine.disk.is_timed else "by assumption, since it could not be timed"
    text = (
        f"Sizes and times are estimates, and a time may be out by half or double. The whole job is one extraction and "
        f"{EPOCHS} epochs of 25 linear probes on each site; with no cache, the model runs in every epoch. Writing "
        f"replies is extra. The disk {disk} {how}. The model would give about "
        f"{forward_rate(found.workload, machine):,.0f} tokens a second, by its config and a timed matrix product on "
        f"the {machine.device} device. Sizes assume typical compression. What fits in free memory is read only once."
    )
    return textwrap.fill(text, TERMINAL_COLUMNS)
