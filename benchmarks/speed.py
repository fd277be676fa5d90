"""The sections that time whole jobs, and the cache against recomputing and against the disk."""

import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

import pipeline
from actcache import Store
from actcache.storage import Chunk, ChunkReader
from actcache.support import pick_device
from benchmarks import recomputing, synthetic
from benchmarks.epochs import EPOCHS, LARGE_STEPS, ON_DEVICE, ON_HOST, STREAMING, warm_epochs
from benchmarks.timing import evict, files_in, race, read_files, seconds, time_writing
from benchmarks.workbench import Workbench, tokens_of

ROUNDS = 5
GUARD = {"fpr": 0.05, "reply": 128}  # a random model never ends a reply by itself


def job(bench: Workbench) -> None:
    """Extract one narrow site and train on it, against running the model in every epoch."""
    sheet = bench.sheet
    forward = bench.recomputing
    narrow = bench.narrow
    without_cache = EPOCHS * narrow.tokens / forward
    first = bench.time_study(narrow.store)
    sheet.figure(f"The whole job at rank {bench.rank} / recomputing", without_cache / (narrow.seconds + first))
    evict(narrow.store.files.location)
    second = bench.time_study(narrow.store)
    sheet.figure("A second study, from a cold disk / recomputing", without_cache / second)
    sheet.rate("The job's extraction", narrow.tokens, narrow.seconds)
    sheet.rate(f"The job's {EPOCHS} epochs", EPOCHS * narrow.tokens, first)
    sheet.rate(f"The second study's {EPOCHS} epochs", EPOCHS * narrow.tokens, second)


def guard(bench: Workbench) -> None:
    """All of `probe-pipeline guard`, with the loading of the weights. Without DATA it is on the demo's rows."""
    model = bench.model_on_disk()
    rows = bench.rows if bench.has_data else synthetic.demo_rows()
    out = bench.new_path()
    if bench.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    taken = seconds(lambda: pipeline.guard(rows, model, out, device=bench.device, **GUARD))
    bench.sheet.figure(f"Seconds for a guard from {len(rows)} rows", taken)
    bench.sheet.figure("Its GB on disk", sum(path.stat().st_size for path in files_in(out)) / 1e9)
    if bench.device == "cuda":
        bench.sheet.figure("Its peak GB on the card", torch.cuda.max_memory_allocated() / 1e9)


def extraction(bench: Workbench) -> None:
    """The whole call, against the model alone on the same batches and the disk alone on files of the same sizes."""
    sheet = bench.sheet
    parts = []
    tokens = 0
    for part in recomputing.parts_of(bench.narrow.store):
        if tokens < bench.sample_tokens:
            parts.append(part)
            tokens += sum(exchange.length for exchange in part)
    bare = sheet.rate("Bare forward", tokens, seconds(lambda: recomputing.bare_forward(bench.backbone, parts)))
    for name, extracted in bench.stores().items():
        sizes = [path.stat().st_size for path in files_in(extracted.store.files.location)]
        scratch = bench.new_path()
        scratch.mkdir()
        disk = sheet.rate(f"Writing alone, {name}", extracted.tokens, time_writing(sizes, scratch))
        shutil.rmtree(scratch)
        ours = sheet.rate(f"Extraction, {name}", extracted.tokens, extracted.seconds)
        sheet.figure(f"Extraction, {name} / the lower of bare forward and disk", ours / min(bare, disk))
        sheet.figure(f"Bytes of a token, {name}", sum(sizes) / extracted.tokens)


def streaming(bench: Workbench) -> None:
    """An epoch of 25 linear probes that keeps nothing in memory, with the page cache emptied first."""
    sheet = bench.sheet
    for name, (store, _) in bench.stores().items():
        location = store.files.location
        with warm_epochs(store, bench.device, STREAMING, **LARGE_STEPS) as epochs:
            works = {
                "Disk read alone": partial(read_files, files_in(Path(location, "attn"))),
                "Reading, checking and decompressing": partial(_read_chunks, store, bench.device),
                "25 probes from a cold disk": epochs.train,
            }
            times = race(works, rounds=2, before=partial(evict, location))
        disk, _, ours = (sheet.rate(f"{what}, {name}", tokens_of(store), taken) for what, taken in times.items())
        sheet.figure(f"Streaming from a cold disk, {name} / the disk", ours / disk)
        sheet.figure(f"Streaming from a cold disk, {name} / recomputing", ours / bench.recomputing)


def _read_chunks(store: Store, device: str) -> None:
    chunks = [Chunk(store.files.location, number) for number in range(store.manifest.total("chunks"))]
    with ChunkReader([store.snapshot], ["attn"], store.layers, pick_device(device)) as reader:
        for _ in reader.read(chunks):
            pass


def fitting(bench: Workbench) -> None:
    """Epochs whose chunks are already in memory, and what `probes fit` adds to them."""
    sheet = bench.sheet
    for name, (store, _) in bench.stores().items():
        for place, budget in {"in host memory": ON_HOST, "on the device": ON_DEVICE}.items():
            with warm_epochs(store, bench.device, budget, **LARGE_STEPS) as epochs:
                taken = race({place: epochs.train}, ROUNDS)[place]
            rate = sheet.rate(f"25 probes {place}, {name}", tokens_of(store), taken)
            sheet.figure(f"25 probes {place}, {name} / recomputing", rate / bench.recomputing)
    _fit_against_its_epochs(bench)
    _other_banks(bench)


def _fit_against_its_epochs(bench: Workbench) -> None:
    store = bench.narrow.store
    read_files(files_in(store.files.location))  # into the page cache
    with warm_epochs(store, bench.device, budget=None, hold_out=True) as epochs:
        bare = EPOCHS * race({"epoch": epochs.train_and_validate}, ROUNDS)["epoch"]
    bench.sheet.figure(f"Time of probes fit, rank {bench.rank} / its bare epochs", bench.time_study(store) / bare)


def _other_banks(bench: Workbench) -> None:
    store = bench.narrow.store
    one = {"aggregators": "sc-topk", "seeds": 1} | LARGE_STEPS
    banks = {
        "One probe on all layers": one,
        "One probe on each layer": one | {"layers": "each"},
        "One RMAttn": one | {"aggregators": "rmattn"},
    }
    with ExitStack() as resources:
        works = {}
        for name, settings in banks.items():
            works[name] = resources.enter_context(warm_epochs(store, bench.device, ON_DEVICE, **settings)).train
        times = race(works, ROUNDS)
    for name, taken in times.items():
        bench.sheet.rate(f"{name}, rank {bench.rank}", tokens_of(store), taken)
    ratio = times["One probe on each layer"] / times["One probe on all layers"]
    bench.sheet.figure("Time of --layers each / one probe on all layers", ratio)
