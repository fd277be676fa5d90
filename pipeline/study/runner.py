"""`probe-pipeline run`: doing what a study's folder still lacks."""

import os
from typing import TYPE_CHECKING, Any

from actcache import Workers
from actcache.support import log, settings_from
from actcache.workers import using
from pipeline.study.config import Study
from pipeline.study.findings import Findings, inputs_digest, save_findings, saved_findings
from pipeline.study.workspace import Workspace
from probes.training import FitResources

if TYPE_CHECKING:
    from pipeline.study.steps import Step


def dry_run(study: Study | str | os.PathLike, out: str | os.PathLike, *, stores: str | None = None) -> list["Step"]:
    """The steps that `run` would take. It reads and checks the data, and writes nothing."""
    from pipeline.study import checks, steps

    space = Workspace(_read(study), out, stores=stores, resources=FitResources(), workers=Workers())
    is_finished = saved_findings(space, inputs_digest(space)) is not None
    checks.check_study(space)
    return steps.preview(space, is_finished=is_finished)


def run(
    study: Study | str | os.PathLike,
    out: str | os.PathLike,
    *,
    stores: str | None = None,
    workers: Workers | int | None = None,
    **resources: Any,
) -> dict[str, Findings]:
    """Do what the folder `out` still lacks of the study, and return each experiment's findings.

    Args:
        study: A study's TOML file.
        out: The folder of its results, and of all that a later run reuses.
        stores: Another folder for the stores, or a URL.
        workers: A number of local workers, or a `Workers` to share between calls.
        **resources: `device`, `memory` and `disk_cache`, as for `probes.fit`.
    """
    with using(workers) as pool:
        chosen = settings_from(FitResources, resources)
        space = Workspace(_read(study), out, stores=stores, resources=chosen, workers=pool)
        inputs = inputs_digest(space)
        findings = saved_findings(space, inputs)
        if findings is not None:
            log.info(f"{out} is already finished.")
            return findings

        from pipeline.study import checks, steps  # only now, since they import torch

        checks.check_study(space)
        with space.folder.lock():
            space.folder.note()
            findings = steps.complete(space)
            save_findings(space, inputs, findings)
    return findings


def _read(study: Study | str | os.PathLike) -> Study:
    return study if isinstance(study, Study) else Study.read(study)
