"""The folder of a run: what it already holds, and replacing it without a moment in which both runs are lost."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from actcache import UserError
from actcache.support import digest, log
from probes.core import SUFFIX, OutputFolder, Probe
from probes.core.probe import RUN_RECORD
from probes.training.plan import FitPlan, ProbeSpec

TRANSFER_FOLDER = "transfer"


def file_name(spec: ProbeSpec) -> str:
    """Probes that only measure transfer lie apart, where loading the run does not find them."""
    folder = "" if spec.target.left_out is None else f"{TRANSFER_FOLDER}/"
    return folder + spec.name + SUFFIX


class RunFolder:
    """While an earlier run is being replaced, new probes wait under hidden names until all of them are there."""

    def __init__(self, path: str | os.PathLike, plan: FitPlan, request: str, other_files: Sequence[str]) -> None:
        """`request` is a digest of the stores' activations and of the settings as they were given."""
        self.folder = OutputFolder(path, RUN_RECORD)
        self.plan = plan
        self.files = [*map(file_name, plan.specs), *other_files]
        self.request = request
        self.replacing = False
        self.facts: dict[str, Any] = plan.facts | {
            "labels": digest(sorted({plan.labels_digest(spec) for spec in plan.specs})),
            "probes or their settings": digest([self._waiting_name(spec) for spec in plan.specs]),
        }
        # Probes that are already there would be loaded as part of the run.
        strays = [] if self.folder.record["files"] else [file.name for file in self.folder.path.glob(f"*{SUFFIX}")]
        self.folder.check([*self.files, *strays])

    def _waiting_name(self, spec: ProbeSpec) -> str:
        return ".new-" + digest(file_name(spec), self.plan.key(spec), repr(spec.variant))

    def start(self, overwrite: bool) -> None:
        """Refuse to replace another run unless asked to. Call this, and all below, with the folder locked."""
        record = self.folder.record
        before = record.get("settings", self.facts)
        changed = [name for name, value in self.facts.items() if before.get(name) != value]
        holds_work = any((self.folder.path / name).exists() for name in record["files"])
        if changed and holds_work and not overwrite:
            raise UserError(self._refusal(changed, same_request=record.get("request") == self.request))
        self.replacing = holds_work and overwrite and bool(changed or record.get("finished"))
        if not self.replacing and (changed or not record.get("finished")):
            self.folder.note(settings=self.facts, request=self.request, finished=False)

    @property
    def is_finished(self) -> bool:
        return bool(self.folder.record.get("finished")) and not self.replacing

    def _refusal(self, changed: list[str], same_request: bool) -> str:
        if same_request and "labels" in changed:
            return (
                f"The labels have changed since the run in {self.folder.path} was fitted. Choose another --out, "
                "so that probes eval can compare the two runs, or pass --overwrite to replace it."
            )
        return (
            f"{self.folder.path} holds a run that differs in: {', '.join(changed)}. "
            "Choose another --out, or pass --overwrite."
        )

    def missing(self) -> list[ProbeSpec]:
        """The probes that have no sound file yet. A run that lacks any is unfinished."""
        missing = []
        for spec in self.plan.specs:
            is_waiting = self._holds(self._waiting_name(spec), spec)
            if not is_waiting and (self.replacing or not self._holds(file_name(spec), spec)):
                missing.append(spec)
        if missing and not self.replacing:
            self.folder.note(finished=False)
        return missing

    def _holds(self, name: str, spec: ProbeSpec) -> bool:
        path = self.folder.path / name
        if not path.exists():
            return False
        try:
            probe = Probe.read(path)
        except UserError:
            log.warning(f"{path} is damaged, and will be trained again.")
            if path.suffix != SUFFIX:  # a waiting file would be put in place
                path.unlink()
            return False
        return probe.training.get("key") == self.plan.key(spec) and probe.aggregator == spec.variant.aggregator

    def save(self, probes: Iterable[Probe]) -> None:
        by_name = {spec.name: spec for spec in self.plan.specs}
        place = self._waiting_name if self.replacing else file_name
        self.folder.write({place(by_name[probe.name]): probe.dump() for probe in probes})

    def put_in_place(self) -> None:
        """Give the waiting probes their names. If this is cut short, the same command completes it."""
        waiting = [spec for spec in self.plan.specs if (self.folder.path / self._waiting_name(spec)).exists()]
        if not waiting:
            return
        self.folder.note(settings=self.facts, request=self.request, finished=False)
        self.folder.claim(map(file_name, waiting))
        for spec in waiting:
            path = self.folder.path / file_name(spec)
            path.parent.mkdir(exist_ok=True)
            (self.folder.path / self._waiting_name(spec)).replace(path)

    def finish(self) -> None:
        """Delete checkpoints and whatever is left of an earlier run."""
        self.folder.keep_only(self.files)
        self.folder.note(finished=True)

    def read(self) -> list[Probe]:
        return [Probe.read(self.folder.path / file_name(spec)) for spec in self.plan.specs]
