"""`probes fit`: from stores and settings to a folder of probes."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from dask.utils import parse_bytes

import actcache
from actcache import Store, UserError, Workers
from actcache.settings import ROLES, Layers, Names, check_positive, pick, pick_layers
from actcache.storage import Stores, open_all
from actcache.support import digest, log, progress
from actcache.workers import using
from probes.aggregators import AGGREGATORS, DEFAULT_AGGREGATORS
from probes.core.features import Features, pick_sites
from probes.core.outputs import OutputFolder
from probes.core.probe import RUN_RECORD, SUFFIX, Probe, load
from probes.labels import splits
from probes.training.recipes import Recipe, Variant, sweep
from probes.training.trainer import Job, Member, Trained, train


@dataclass(frozen=True)
class Wanted:
    """One probe to make."""

    variant: Variant
    features: Features
    seed: int

    @property
    def name(self) -> str:
        return f"{self.variant.label.replace('=', '').replace(' ', '-')}-{self.features.site}-seed{self.seed}"


@dataclass(frozen=True)
class Fit:
    """The data and recipe that some probes share."""

    train: list[Store]
    val: list[Store]
    recipe: Recipe

    @staticmethod
    def prepare(
        stores: Stores,
        val: Stores | None = None,
        recipe: str = "default",
        where: Mapping[str, Any] | None = None,
        limit: int | None = None,
        **schedule: int | None,
    ) -> "Fit":
        check_positive(limit=limit)
        train, held = open_all(stores), open_all(val) if val else []
        seed = Recipe.named(recipe, 1, **schedule).shuffle_seed
        if where:
            train, held = ([store.where(where) for store in side] for side in (train, held))
        if limit:
            train = splits.subsample(train, limit, seed)
        splits.check_both_classes(train, "training")
        if not held:
            train, held = splits.hold_out(train, seed)
        splits.check_both_classes(held, "validation")
        for store in held:
            if warning := splits.overlap_warning(store, splits.joined(train, "fingerprint"), "training"):
                log.warning(warning)
        return Fit(train, held, Recipe.named(recipe, sum(map(len, train)), **schedule))

    def wanted(
        self,
        aggregators: Names | None = None,
        sites: Names | None = None,
        layers: Layers = "all",
        roles: Names = ROLES,
        seeds: int = 1,
        settings: Mapping[str, Any] | None = None,
    ) -> list[Wanted]:
        check_positive(seeds=seeds)
        first = self.train[0]
        variants = sweep(pick("aggregator", aggregators or DEFAULT_AGGREGATORS, AGGREGATORS), settings or {})
        all_features = [
            Features(site, pick_layers(layers, first.layers), pick("role", roles, ROLES))
            for site in pick_sites(sites or first.sites)
        ]
        for features in all_features:
            for store in self.train + self.val:
                features.check(store, first.manifest.contents.model)
                features.lengths(store)
        return [
            Wanted(variant, features, seed)
            for features in all_features
            for variant in variants
            for seed in range(seeds)
        ]

    def member(self, wanted: Wanted) -> Member:
        variant, count = wanted.variant.as_trained, len(wanted.features.planes) * self.train[0].hidden
        return Member(
            variant.aggregator, self.recipe.rates(variant.aggregator, count, dict(variant.rates)), wanted.seed
        )

    @cached_property
    def facts(self) -> dict[str, Any]:
        sides = {"training data": self.train, "validation data": self.val}
        return {name: [store.digest for store in side] for name, side in sides.items()} | asdict(self.recipe)

    def key(self, wanted: Wanted) -> str:
        """Equal for two probes whose training is the same."""
        return digest(self.facts, repr(wanted.features), repr(self.member(wanted)))

    def probe(self, wanted: Wanted, trained: Trained) -> Probe:
        manifest = self.train[0].manifest
        sides = (torch.from_numpy(np.unique(splits.joined(side, "fingerprint"))) for side in (self.train, self.val))
        training = {
            "key": self.key(wanted),
            "recipe": asdict(self.recipe),
            "rates": asdict(self.member(wanted).rates),
            "train": [{"store": store.name, "rows": len(store)} for store in self.train],
            "val": [{"store": store.name, "rows": len(store)} for store in self.val],
            "best_epoch": trained.best_epoch,
            "curves": trained.curves,
            "bank_size": trained.bank_size,
            "bank_seconds": trained.bank_seconds,
            "versions": {"actcache": actcache.__version__, "torch": version("torch")},
        }
        return Probe(
            wanted.name, wanted.variant.label, wanted.seed, wanted.variant.aggregator, wanted.features,
            manifest.contents.model, manifest.signature, *trained.weights, next(sides), next(sides), training,
        )  # fmt: skip

    def run(self, wanted: Sequence[Wanted], folder: OutputFolder, resources: "Resources") -> Iterator[list[Probe]]:
        """The probes of each bank as it finishes. Checkpoints go in `folder`."""
        banks: dict[Features, dict[Member, None]] = {}
        for each in wanted:
            banks.setdefault(each.features, {})[self.member(each)] = None
        jobs = []
        for features, members in banks.items():
            for share in resources.shares(list(members), len(banks)):
                name = f".checkpoint-{digest(self.facts, repr(features), repr(share))}"
                folder.claim([name])
                budgets = resources.device, resources.memory, resources.disk_cache
                jobs.append(Job(self.train, self.val, features, share, self.recipe, *budgets, folder.path / name))
        for job, results in resources.train(jobs):
            trained = dict(zip(job.members, results, strict=True))
            yield [
                self.probe(each, trained[self.member(each)])
                for each in wanted
                if each.features == job.features and self.member(each) in trained
            ]


@dataclass(frozen=True)
class Resources:
    """Where banks train. None of it changes a result beyond rounding."""

    workers: Workers
    device: str
    memory: int
    disk_cache: int
    data_parallel: bool

    @staticmethod
    def of(workers: Workers, device: str, memory: str | int, disk_cache: str | int, data_parallel: bool) -> "Resources":
        if data_parallel and not workers.is_cluster:
            raise UserError("--data-parallel needs --workers or --scheduler.")
        return Resources(workers, device, _size("--memory", memory), _size("--disk-cache", disk_cache), data_parallel)

    def shares(self, members: list[Member], banks: int) -> list[list[Member]]:
        """A bank is split only for workers that would be idle, since each share reads the data again."""
        count = len(self.workers.addresses) // banks if self.workers.is_cluster and not self.data_parallel else 1
        count = max(1, min(count, len(members)))
        return [members[first::count] for first in range(count)]

    def train(self, jobs: list[Job]) -> Iterator[tuple[Job, list[Trained]]]:
        if not self.workers.is_cluster:
            return self.workers.map(train, jobs)
        from probes.training.parallel import train_together

        together = ((job, train_together(job, self.workers)) for job in jobs)
        return iter(
            progress("Fitting", len(jobs), "bank", together if self.data_parallel else self.workers.map(train, jobs))
        )


def _size(option: str, size: str | int) -> int:
    if not re.fullmatch(r"0|\d+(\.\d+)? ?[kmgt]i?b?", str(size), re.IGNORECASE) and not (
        isinstance(size, int) and size > 0
    ):
        raise UserError(f"Cannot read {option} {size}. Write a size with its unit, such as 500MB or 40GB, or 0.")
    return parse_bytes(size)


def fit(
    stores: Stores,
    out: str | os.PathLike,
    *,
    val: Stores | None = None,
    aggregators: Names | None = None,
    sites: Names | None = None,
    layers: Layers = "all",
    roles: Names = ROLES,
    where: Mapping[str, Any] | None = None,
    limit: int | None = None,
    seeds: int = 1,
    recipe: str = "default",
    epochs: int | None = None,
    batch_size: int | None = None,
    patience: int | None = None,
    shuffle_seed: int | None = None,
    device: str = "auto",
    memory: str | int = "1GB",
    disk_cache: str | int = "20GB",
    workers: Workers | int | None = None,
    data_parallel: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> list[Probe]:
    """Train every aggregator on every site, write the probes to the folder `out`, and return them.

    `settings` are those of the aggregators and of AdamW, such as `k=8` or `lr=1e-4`; a list of values makes a sweep.
    Called again, it resumes from the last epoch, or does nothing. docs/commands.md explains each option.
    """
    schedule = {"epochs": epochs, "batch_size": batch_size, "patience": patience, "shuffle_seed": shuffle_seed}
    plan = Fit.prepare(stores, val, recipe, where, limit, **schedule)
    wanted = plan.wanted(aggregators, sites, layers, roles, seeds, settings)
    files = {each.name + SUFFIX: each for each in wanted}
    facts = plan.facts | {
        "probes or their settings": digest({name: [plan.key(each), repr(each.variant)] for name, each in files.items()})
    }
    folder = OutputFolder(out, RUN_RECORD)
    folder.check([*files, *(path.name for path in folder.path.glob(f"*{SUFFIX}") if not folder.record["files"])])
    with using(workers) as pool:
        resources = Resources.of(pool, device, memory, disk_cache, data_parallel)
        with folder.lock():
            _start_run(folder, facts, overwrite)
            missing = [each for name, each in files.items() if not (folder.path / name).exists()]
            tokens = int(splits.joined(plan.train, "length").sum())
            log.info(
                f"Fitting {len(missing)} probes on {tokens:,} tokens." if missing else f"{out} is already finished."
            )
            for probes in plan.run(missing, folder, resources):
                folder.write({probe.name + SUFFIX: probe.dump() for probe in probes})
            folder.keep_only(files)
            folder.note(finished=True)
    return load([folder.path / name for name in files])


def _start_run(folder: OutputFolder, facts: dict[str, Any], overwrite: bool) -> None:
    before = folder.record.get("settings", facts)
    changed = [name for name, value in facts.items() if before.get(name) != value]
    if changed and not overwrite and any((folder.path / name).exists() for name in folder.record["files"]):
        raise UserError(
            f"{folder.path} holds a run that differs in: {', '.join(changed)}. "
            "Choose another --out, or pass --overwrite."
        )
    if changed or overwrite:
        folder.note(finished=False)
        folder.keep_only([])
    folder.note(settings=facts, finished=folder.record.get("finished", False))
