"""The probes of a study. Each is kept under the key of its training, so that experiments share it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from actcache import Store, UserError
from actcache.support import digest, log, replace_file
from pipeline.study.experiment import Experiment, Subset
from pipeline.study.workspace import Workspace
from probes.core import SUFFIX, Probe
from probes.training import FitPlan, FitSettings, Wanted, make_probes, plan_fit


@dataclass(frozen=True)
class PlannedProbe:
    plan: FitPlan
    wanted: Wanted
    path: Path

    def read(self) -> Probe:
        """Under this experiment's name for it and its scoring settings, such as γ, which training does not use."""
        variant = self.wanted.variant
        kept = Probe.read(self.path)
        return replace(kept, name=self.wanted.name, variant=variant.label, aggregator=variant.aggregator)

    def is_trained(self) -> bool:
        """False too if the file is damaged, or holds another probe."""
        if not self.path.exists():
            return False
        try:
            return Probe.read(self.path).training.get("key") == self.path.name.removesuffix(SUFFIX)
        except UserError:
            return False


def plan_probes(
    space: Workspace, experiment: Experiment, *, site: str, train: list[Store], val: list[Store]
) -> list[PlannedProbe]:
    """The experiment's probes on one site. Those of a subset have its name added to theirs."""
    planned = []
    for name, subset in (experiment.subsets or {"": Subset()}).items():
        settings = _with_subset(replace(experiment.fit, sites=[site]), subset)
        if isinstance(subset.size, str):
            matched = _with_subset(replace(experiment.fit, sites=[site]), experiment.subsets[subset.size])
            settings = replace(settings, limit=sum(len(store) for store in plan_fit(train, val, matched).train))
        plan = plan_fit(train, val, settings)
        for wanted in plan.wanted:
            variant = replace(wanted.variant, label=f"{wanted.variant.label} {name}".strip())
            path = space.path / "probes" / f"{plan.key(wanted)}{SUFFIX}"
            planned.append(PlannedProbe(plan=plan, wanted=replace(wanted, variant=variant), path=path))
    return planned


def _with_subset(settings: FitSettings, subset: Subset) -> FitSettings:
    where = {**(settings.where or {}), **subset.where}
    limit = subset.size if isinstance(subset.size, int) else settings.limit
    return replace(settings, where=where, limit=limit)


def untrained(planned: Sequence[PlannedProbe]) -> list[PlannedProbe]:
    distinct = {each.path: each for each in planned}
    return [each for each in distinct.values() if not each.is_trained()]


def train_probes(space: Workspace, planned: Sequence[PlannedProbe]) -> None:
    """Probes with the same data and recipe share their passes, whichever experiment wants them."""
    space.workers.release_model()
    together: dict[str, list[PlannedProbe]] = {}
    for each in untrained(planned):
        if each.path.exists():
            log.warning(f"{each.path} is damaged, so {each.wanted.name} is trained again.")
        labelled_data = [store.digest for store in each.plan.train + each.plan.val]
        together.setdefault(digest(each.plan.facts, labelled_data), []).append(each)
    for group in together.values():
        wanted = [each.wanted for each in group]
        for probes in make_probes(group[0].plan, wanted, space.folder, space.resources, space.workers):
            for probe in probes:
                replace_file(space.path / "probes" / f"{probe.training['key']}{SUFFIX}", probe.dump())
    space.folder.keep_only([])  # the checkpoints are the only files that the record lists
