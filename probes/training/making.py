"""Making the probes of a plan: in banks that share passes over the data, or in closed form."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from dask.utils import parse_bytes
from torch import Tensor

import actcache
from actcache import Store, Workers
from actcache.storage import UNLABELLED
from actcache.support import digest, pick_device
from probes.core import Features, OutputFolder, Probe, with_reference
from probes.labels import Seen, joined, joined_labels
from probes.results.metrics import ranking_loss
from probes.training.baselines import check_room, fit_baselines
from probes.training.job import Job, Member, Trained
from probes.training.parallel import check_data_parallel, train_jobs
from probes.training.planning import FitPlan, Wanted
from probes.training.settings import FitResources


def check_resources(resources: FitResources, workers: Workers) -> None:
    """Refuse a device or a way of training that is not to be had, before anything is written."""
    if not workers.scheduler:  # another machine may have devices that this one lacks
        pick_device(resources.device)
    if resources.data_parallel:
        check_data_parallel(workers, resources.device)


def make_probes(
    plan: FitPlan, wanted: Sequence[Wanted], folder: OutputFolder, resources: FitResources, workers: Workers
) -> Iterator[list[Probe]]:
    """The probes of each bank as it finishes. They may come from any plans with the same `facts` as this one.

    Checkpoints are claimed in `folder`, so the same call resumes. Saving the probes is up to the caller.
    """
    closed = _by_features(plan, [each for each in wanted if each.variant.aggregator.closed_form])
    banks = _by_features(plan, [each for each in wanted if not each.variant.aggregator.closed_form])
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
                probes += [maker.probe(each, trained, details) for each in banks[job.features][member]]
            yield probes
    for features, members in closed.items():
        baselines = fit_baselines(plan, features, list(members), resources.device)
        yield [
            maker.probe(each, baseline.trained, baseline.details)
            for member, baseline in baselines.items()
            for each in members[member]
        ]


def _by_features(plan: FitPlan, wanted: Sequence[Wanted]) -> dict[Features, dict[Member, list[Wanted]]]:
    """The members of each bank. Probes that differ only in how they score are one member."""
    banks: dict[Features, dict[Member, list[Wanted]]] = {}
    for each in wanted:
        members = banks.setdefault(each.features, {})
        members.setdefault(plan.member(each), []).append(each)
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
        self.seen_prompts = _fingerprints(plan.train + plan.val, "prompt_fingerprint")
        seen = Seen.of(plan.train + plan.val)
        self.seen_earlier_prompts = torch.tensor(sorted(seen.earlier_prompts), dtype=torch.long)
        self.seen_groups = torch.tensor(sorted(seen.groups), dtype=torch.long)
        with_references = [store for store in plan.train + plan.val if store.reference is not None]
        self.reference_store = with_references[0] if with_references else plan.train[0]

    def probe(self, wanted: Wanted, trained: Trained, details: dict[str, Any]) -> Probe:
        first = self.plan.train[0]
        labels = self.val_labels(wanted.target)
        scores = np.asarray(trained.val_scores, np.float32)[labels != UNLABELLED]
        labels = labels[labels != UNLABELLED]
        probe = Probe(
            name=wanted.name,
            variant=wanted.variant.label,
            seed=wanted.seed,
            aggregator=wanted.variant.aggregator,
            features=wanted.own_features,
            target=wanted.target,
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
            training=self._record(wanted, trained, scores, labels) | details,
        )
        return with_reference(probe, self.reference_store.reference, self.reference_store.layers)

    def _record(self, wanted: Wanted, trained: Trained, scores: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        record = {
            "key": self.plan.key(wanted),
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
