"""`probes fit`: from stores and settings to a folder of probes."""

import os
from dataclasses import fields
from typing import Any

from actcache import Workers
from actcache.settings import check_choice
from actcache.storage import Stores, open_all
from actcache.support import digest, log
from actcache.workers import using
from probes.core import Probe, csv_bytes
from probes.labels import joined
from probes.training.making import check_resources, make_probes
from probes.training.planning import plan_fit
from probes.training.run_folder import RunFolder
from probes.training.settings import FitResources, FitSettings
from probes.training.sweeps import SETTING_TYPES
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
    **options: Any,
) -> list[Probe]:
    """Train every aggregator on every site, write the probes to the folder `out`, and return them.

    `options` are the fields of `FitSettings` and `FitResources`, and the settings of the aggregators and of AdamW,
    such as `k=8` or `lr=1e-4`. A list of values for one of the last kind makes a sweep. Called again, it resumes
    from the last epoch, retrains a damaged probe, or does nothing. docs/training.md explains each option.
    """
    settings, resources = _read_options(options)
    stores = open_all(stores)
    val = open_all(val) if val else []
    plan = plan_fit(stores, val, settings)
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


def _read_options(options: dict[str, Any]) -> tuple[FitSettings, FitResources]:
    """Sort the keyword arguments by where they belong. None stands for the default."""
    for name in options:
        check_choice("setting", name, [*_FIT_NAMES, *_RESOURCE_NAMES, *SETTING_TYPES])
    given = {name: value for name, value in options.items() if value is not None}
    own = {name: value for name, value in given.items() if name in _FIT_NAMES}
    swept = {name: value for name, value in given.items() if name in SETTING_TYPES}
    own["settings"] = {**own.get("settings", {}), **swept}
    resources = {name: value for name, value in given.items() if name in _RESOURCE_NAMES}
    return FitSettings(**own), FitResources(**resources)
