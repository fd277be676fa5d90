"""Our own work, and the ceilings above it, in pieces that can be timed."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from actcache.model.forward import Backbone, Forward
from actcache.model.tokens import Tokens
from actcache.storage.store import Store
from benchmarks.timing import Work, files_in, in_threads
from probes.bank.fastest import fastest_product
from probes.bank.feed import Feed
from probes.bank.schedule import Dataset
from probes.core.features import Features
from probes.training.fitting import Fit
from probes.training.recipes import Recipe
from probes.training.trainer import Job, Trainer

LINEAR = "mean,softmax,attention,swim,sc-topk"
LINEAR_COLUMNS = 30  # with five seeds


def parts_of(store: Store) -> list[list[Tokens]]:
    """The exchanges of each part, as extraction ran them."""
    table = store[0].table
    return [[table.tokens(row) for row in rows] for rows in table.members().values()]


def bare_forward(backbone: Backbone, parts: Sequence[Sequence[Tokens]], layers: Sequence[int]) -> None:
    """Extraction's own batches and shared prefixes, with no hooks."""
    forward = Forward(backbone, (), layers, lambda *_: ())
    for exchanges in parts:
        for _ in forward.run(exchanges):
            pass


def training_epoch(store: Store, aggregators: str, seeds: int, memory: int = 0, device: str = "cpu") -> Work:
    """An epoch as `probes fit` runs it, optimiser included, 128 exchanges a step. It is run once here, to warm up."""
    plan = Fit([store], [store], Recipe.named("default", len(store), batch_size=128))
    wanted = plan.wanted(aggregators, "attn", seeds=seeds)
    trainer = Trainer(
        Job([store], [store], wanted[0].features, list(map(plan.member, wanted)), plan.recipe, device, memory)
    )
    bank, epochs = trainer.bank_of(trainer.order), itertools.count()

    def epoch() -> None:
        trainer.train_epoch(bank, trainer.order, next(epochs))

    epoch()
    return epoch


def chunk_read(store: Store, device: str = "cpu") -> Work:
    """Read, check and decompress every chunk of a site onto the device, and do nothing with it."""
    dataset = Dataset([store], Features("attn", store.layers))
    feed = Feed([dataset], torch.device(device))

    def read() -> None:
        for block in feed.begin(dataset, len(dataset))[0].blocks:
            list(feed.tiles(block, dataset.positions(block)))

    return read


def bare_products(store: Store, device: str = "cpu") -> Work:
    """Unpacking and both products for 25 linear probes, on codes that are already in the device's memory."""
    dataset = Dataset([store], Features("attn", store.layers))
    feed = Feed([dataset], torch.device(device), memory=1 << 50)
    blocks = feed.begin(dataset, len(dataset))[0].blocks
    tiles = [tile for block in blocks for _, tile in feed.tiles(block, dataset.positions(block))]
    weights = torch.randn(LINEAR_COLUMNS, len(store.layers), store.hidden, device=device)
    product, total = (
        fastest_product(store.encoding, torch.device(device))(weights, store.encoding),
        torch.zeros_like(weights),
    )

    def multiply() -> None:
        for tile in tiles:
            product.backward(tile, product.forward(tile), total)

    multiply()
    return multiply


def disk_read(store: Store) -> None:
    in_threads(lambda path: len(path.read_bytes()), files_in(Path(store.files.location, "attn")))


def disk_write(store: Store, folder: Path) -> None:
    """Files of the store's sizes, synced as the store's are."""
    sizes = [path.stat().st_size for path in files_in(store.files.location)]
    noise = memoryview(os.urandom(max(sizes)))
    folder.mkdir()

    def write(number: int) -> None:
        with (folder / str(number)).open("wb") as file:
            file.write(noise[: sizes[number]])
            file.flush()
            os.fsync(file.fileno())

    in_threads(write, list(range(len(sizes))))
