"""`probes fit`: from stores and settings to a folder of probes, made in banks that share passes or in closed form."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from functools import cache, partial
from typing import Any, Unpack

import numpy as np
import torch
from dask.utils import parse_bytes
from torch import Tensor

import actcache
from actcache import Store, Workers
from actcache.settings import check_choice
from actcache.storage import UNLABELLED, Stores, open_all
from actcache.support import digest, log, pick_device
from actcache.workers import using
from probes.core import Features, OutputFolder, Probe, csv_bytes, with_reference
from probes.labels import Seen, find_shortcuts, joined, joined_labels
from probes.labels.overlap import conversations_in_contexts
from probes.results.metrics import ranking_loss
from probes.training.baselines import check_room, fit_baselines
from probes.training.config import FitOptions, FitResources, FitSettings
from probes.training.distributed import check_data_parallel, train_jobs
from probes.training.job import Job, Member, Trained
from probes.training.plan import SETTING_TYPES, FitPlan, ProbeSpec, plan_fit
from probes.training.run_folder import RunFolder
from probes.training.transfer import TRANSFER_FILE, transfer_rows

_FIT_NAMES = [field.name for field in fields(FitSettings)]
_RESOURCE_NAMES = [field.name for field in fields(FitResources)]


def fit(
    stores: Stores,
    out: str | os.PathLike,
    *,
    val: Stores | None = None,
    workers: Workers | int | None = None,
    overwrite: bool = False,
    check_shortcuts: bool = True,
    **options: Unpack[FitOptions],
) -> list[Probe]:
    """Train every aggregator on every site, write the probes to the folder `out`, and return them.

    Called again, it resumes from the last epoch, retrains a damaged probe, or does nothing.

    Args:
        stores: One store or several, as paths, URLs or open stores.
        out: The folder for the probes.
        val: The stores for early stopping and for choosing a probe. Without any, a fifth of the rows is held out.
        workers: How many local workers to start, or running `Workers`.
        overwrite: Replace a different run in `out`.
        check_shortcuts: Warn of anything in the data that gives the label away. Turn it off if you have called
            `probes.labels.find_shortcuts` on the rows yourself.
        **options: The options of `probes fit`, with underscores for hyphens. Any setting of an aggregator or of
            AdamW is a keyword too, such as `k=8` or `lr=1e-4`, and a list of values for it makes a sweep.
    """
    settings, resources = _read_options(options)
    stores = open_all(stores)
    val = open_all(val) if val else []
    plan = plan_fit(stores, val, settings)
    if check_shortcuts:
        warn_of_shortcuts(plan)
    request = digest([store.activations_digest for store in stores + val], repr(settings))
    run = RunFolder(out, plan, request, other_files=[] if settings.hold_out is None else [TRANSFER_FILE])

    with using(workers) as pool:
        check_resources(resources, pool)
        with run.folder.lock():
            run.start(overwrite)
            missing = run.missing()
            if missing:
                log.info(f"Fitting {len(missing)} probes on {joined(plan.train, 'length').sum():,} tokens.")
            elif run.is_finished:
                log.info(f"{out} is already finished.")
            for made in make_probes(plan, missing, run.folder, resources, pool):
                run.save(made)
            run.put_in_place()
            probes = run.read()
            has_transfer = run.is_finished and (run.folder.path / TRANSFER_FILE).exists()
            if settings.hold_out is not None and not has_transfer:
                rows = transfer_rows(probes, plan, settings.hold_out, resources.device, pool)
                run.folder.write({TRANSFER_FILE: csv_bytes(rows)})
            run.finish()
    return [probe for probe in probes if probe.target.left_out is None]


def warn_of_shortcuts(plan: FitPlan) -> None:
    """With categories, the rows of them all are compared with the rows of none."""
    stores = plan.train + plan.val
    targets = {spec.target for spec in plan.specs}
    labels = np.max([joined_labels(stores, target) for target in targets], axis=0)
    label_columns = [column for target in targets for column in (target.column, target.category_column) if column]
    for shortcut in find_shortcuts(stores, labels, ignored=label_columns):
        log.warning(shortcut)


def _read_options(options: Mapping[str, Any]) -> tuple[FitSettings, FitResources]:
    """Sort the keyword arguments by where they belong. None stands for the default."""
    for name in options:
        check_choice("setting", name, [*_FIT_NAMES, *_RESOURCE_NAMES, *SETTING_TYPES])
    given = {name: value for name, value in options.items() if value is not None}
    own = {name: value for name, value in given.items() if name in _FIT_NAMES}
    swept = {name: value for name, value in given.items() if name in SETTING_TYPES}
    own["settings"] = {**own.get("settings", {}), **swept}
    resources = {name: value for name, value in given.items() if name in _RESOURCE_NAMES}
    return FitSettings(**own), FitResources(**resources)


def check_resources(resources: FitResources, workers: Workers) -> None:
    """Refuse a device or a way of training that is not to be had, before anything is written."""
    if not workers.scheduler:  # another machine may have devices that this one lacks
        pick_device(resources.device)
    if resources.data_parallel:
        check_data_parallel(workers, resources.device)


def make_probes(
    plan: FitPlan, specs: Sequence[ProbeSpec], folder: OutputFolder, resources: FitResources, workers: Workers
) -> Iterator[list[Probe]]:
    """The probes of each bank as it finishes. They may come from any plans with the same `facts` as this one.

    Checkpoints are claimed in `folder`, so the same call resumes. Saving the probes is up to the caller.
    """
    closed = _by_features(plan, [spec for spec in specs if spec.variant.aggregator.closed_form])
    banks = _by_features(plan, [spec for spec in specs if not spec.variant.aggregator.closed_form])
    for features in closed:
        check_room(plan, features)

    jobs = []
    for features, members in banks.items():
        for share in _shares(list(members), len(banks), resources, workers):
            checkpoint = ".checkpoint-" + digest([plan.key(members[member][0]) for member in share])
            folder.claim([checkpoint])
            job = Job(
                train=plan.train,
                val=plan.val,
                features=features,
                members=share,
                recipe=plan.recipe,
                rank=plan.rank,
                device=resources.device,
                memory=None if resources.memory == "auto" else parse_bytes(resources.memory),
                disk_cache=parse_bytes(resources.disk_cache),
                checkpoint=folder.path / checkpoint,
            )
            jobs.append(job)

    maker = _ProbeMaker(plan)
    if jobs:
        for job, results in train_jobs(jobs, workers, resources.data_parallel):
            probes = []
            for member, trained in zip(job.members, results, strict=True):
                details = {"rates": asdict(member.rates)}
                probes += [maker.probe(spec, trained, details) for spec in banks[job.features][member]]
            yield probes
    for features, members in closed.items():
        baselines = fit_baselines(plan, features, list(members), resources.device)
        yield [
            maker.probe(spec, baseline.trained, baseline.details)
            for member, baseline in baselines.items()
            for spec in members[member]
        ]


def _by_features(plan: FitPlan, specs: Sequence[ProbeSpec]) -> dict[Features, dict[Member, list[ProbeSpec]]]:
    """The members of each bank. Probes that differ only in how they score are one member."""
    banks: dict[Features, dict[Member, list[ProbeSpec]]] = {}
    for spec in specs:
        members = banks.setdefault(spec.features, {})
        members.setdefault(plan.member(spec), []).append(spec)
    return banks


def _shares(members: list[Member], banks: int, resources: FitResources, workers: Workers) -> list[list[Member]]:
    """A bank is split only for workers that would be idle, since each share reads the data again."""
    if not workers.is_cluster or resources.data_parallel:
        return [members]
    workers_for_each_bank = len(workers.addresses) // banks
    count = max(1, min(workers_for_each_bank, len(members)))
    return [members[first::count] for first in range(count)]


class _ProbeMaker:
    """Joins trained weights with all that a probe file records about its plan."""

    def __init__(self, plan: FitPlan) -> None:
        self.plan = plan
        self.val_labels = cache(partial(joined_labels, plan.val))
        self.trained_on = _fingerprints(plan.train, "fingerprint")
        self.validated_on = _fingerprints(plan.val, "fingerprint")
        prompts = joined(plan.train + plan.val, "prompt_fingerprint").tolist()
        self.seen_prompts = torch.tensor(sorted({*prompts, *conversations_in_contexts(plan.train + plan.val)}))
        seen = Seen.of(plan.train + plan.val)
        self.seen_earlier_prompts = torch.tensor(sorted(seen.earlier_prompts), dtype=torch.long)
        self.seen_groups = torch.tensor(sorted(seen.groups), dtype=torch.long)
        with_references = [store for store in plan.train + plan.val if store.reference is not None]
        self.reference_store = with_references[0] if with_references else plan.train[0]

    def probe(self, spec: ProbeSpec, trained: Trained, details: dict[str, Any]) -> Probe:
        first = self.plan.train[0]
        labels = self.val_labels(spec.target)
        scores = np.asarray(trained.val_scores, np.float32)[labels != UNLABELLED]
        labels = labels[labels != UNLABELLED]
        probe = Probe(
            name=spec.name,
            variant=spec.variant.label,
            seed=spec.seed,
            aggregator=spec.variant.aggregator,
            features=spec.own_features,
            target=spec.target,
            rank=self.plan.rank,
            model=first.model,
            signature=first.manifest.signature,
            template_options=first.template_options,
            weight=trained.weights.weight,
            bias=trained.weights.bias,
            head=trained.weights.head,
            trained_on=self.trained_on,
            validated_on=self.validated_on,
            seen_prompts=self.seen_prompts,
            seen_earlier_prompts=self.seen_earlier_prompts,
            seen_groups=self.seen_groups,
            validation_scores=torch.from_numpy(scores),
            validation_labels=torch.from_numpy(labels),
            training=self._record(spec, trained, scores, labels) | details,
        )
        return with_reference(probe, self.reference_store.reference, self.reference_store.layers)

    def _record(self, spec: ProbeSpec, trained: Trained, scores: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        record = {
            "key": self.plan.key(spec),
            "recipe": asdict(self.plan.recipe),
            "train": [{"store": store.name, "rows": len(store)} for store in self.plan.train],
            "val": [{"store": store.name, "rows": len(store)} for store in self.plan.val],
            "best_epoch": trained.best_epoch,
            "curves": trained.curves,
            "bank_size": trained.bank_size,
            "bank_seconds": trained.bank_seconds,
            "versions": {"actcache": actcache.__version__, "torch": str(torch.__version__)},
        }
        # A token probe's curve is of tokens. This loss is of rows, so that every aggregator can be compared.
        if labels.any() and not labels.all():
            record["val_loss"] = ranking_loss(scores[labels == 1], scores[labels == 0])
        return record


def _fingerprints(stores: Sequence[Store], name: str) -> Tensor:
    return torch.from_numpy(np.unique(joined(stores, name)))
