"""The steps from a file to a guard: split, extract, fit, choose, calibrate and test."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import actcache
import probes
from actcache import DataOptions, UserError, Workers
from actcache.data import conversation_digest, has_reply
from actcache.support import digest, log, settings_from
from actcache.workers import using
from pipeline.guarding.inputs import Files, Inputs
from pipeline.guarding.settings import GuardSettings
from pipeline.guarding.sizing import choose_rank
from pipeline.guarding.splits import split
from pipeline.guarding.stores import Extractor, GuardStores, extract_all
from pipeline.guarding.thresholds import strictest
from probes import Probe, Results
from probes.core import OutputFolder, probe_to_deploy
from probes.labels import without_telling_replies
from probes.report import report_page

RECORD = "guard.json"
GUARD_FILE = "guard.safetensors"
REPORT_FILE = "report.html"
CANDIDATES = ("turn-attention", "leaky-attention", "sc-topk")
SEEDS = 3


@dataclass(frozen=True)
class BuiltGuard:
    probe: Probe  # calibrated
    results: Results  # on the held-out rows and any test files
    path: Path
    report: Path


def guard(
    data: Any,
    model: str | os.PathLike,
    out: str | os.PathLike,
    *,
    benign: Files = (),
    test: Files = (),
    data_options: DataOptions | None = None,
    workers: Workers | int | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> BuiltGuard:
    """Make a guard for `model` from labelled `data`, and write it and its report to the folder `out`.

    The rows of `benign` files join those that set the threshold, and `test` files are reported beside the held-out
    rows. `settings` are the fields of `GuardSettings`. Called again, it resumes.
    """
    chosen = settings_from(GuardSettings, settings)
    folder = OutputFolder(out, RECORD)
    folder.check([GUARD_FILE, REPORT_FILE])
    inputs = Inputs.read(data, benign, test, data_options or DataOptions())
    if chosen.prompts_only:
        inputs = inputs.prompts()
    inputs = replace(inputs, rows=without_telling_replies(inputs.rows))
    splits = split(inputs.rows, inputs.benign, chosen.fpr, chosen.confidence, chosen.seed)
    log.info(str(splits))

    with folder.lock(), using(workers) as pool:
        basis = _basis(inputs, model, chosen)
        if (folder.path / GUARD_FILE).exists() and folder.record.get("basis") != basis and not overwrite:
            raise UserError(
                f"{folder.path} holds a guard made from other data or settings. Pass --overwrite to replace it, "
                "which reuses what it can, or choose another --out."
            )
        extraction = chosen.for_extract() | {"rank": _rank(inputs, model, chosen, folder)}
        stores = extract_all(inputs, splits, Extractor(os.fspath(model), folder.path / "stores", extraction, pool))
        pool.release_model()

        device = "auto" if chosen.device == "spread" else chosen.device
        best = _fit_and_choose(stores, folder.path / "runs", device, pool)
        rivals = [
            probes.calibrate(best, views, device=device, workers=pool, **chosen.for_calibrate())[0]
            for views in stores.calibrations.values()
        ]
        probe = replace(strictest(rivals), name="guard")
        notes = [str(splits)]
        if len(rivals) > 1:
            notes.append(f"The threshold is the highest of those for {' and for '.join(stores.calibrations)}.")
        results = probes.evaluate(probe, stores.tests, device=device, workers=pool, notes=notes)
        folder.write({REPORT_FILE: report_page(results), GUARD_FILE: probe.dump()})
        folder.note(basis=basis)
    return BuiltGuard(probe, results, path=folder.path / GUARD_FILE, report=folder.path / REPORT_FILE)


def _basis(inputs: Inputs, model: str | os.PathLike, chosen: GuardSettings) -> str:
    """A digest of what determines the guard. Test files and the device do not."""
    rows = [(conversation_digest(row), row.label, row.columns.get("group")) for row in (*inputs.rows, *inputs.benign)]
    return digest(rows, os.fspath(model), repr(replace(chosen, device="auto")))


def _rank(inputs: Inputs, model: str | os.PathLike, chosen: GuardSettings, folder: OutputFolder) -> int | None:
    """The first run's choice is kept, since its own stores take up the room that it was based on."""
    if chosen.rank is not None:
        return chosen.rank
    ranks = folder.record.get("ranks", {})
    key = digest(os.fspath(model), str(chosen.sites), str(chosen.layers))
    if key not in ranks:
        plan = actcache.plan(
            inputs.all_rows,
            model,
            folder.path,
            sites=chosen.sites,
            layers=chosen.layers,
            device=chosen.device,
            revision=chosen.revision,
            trust_remote_code=chosen.trust_remote_code,
        )
        without_reply = 0 if chosen.prompts_only else sum(not has_reply(row) for row in inputs.all_rows)
        ranks[key] = choose_rank(plan, tokens=plan.tokens + without_reply * chosen.reply)
        folder.note(ranks=ranks)
    log.info(f"Keeping {ranks[key] or 'all'} directions of each layer.")
    return ranks[key]


def _fit_and_choose(stores: GuardStores, folder: Path, device: str, workers: Workers) -> Probe:
    data = stores.train[0]
    run = probes.fit(
        stores.train,
        folder / digest(*(store.digest for store in (*stores.train, *stores.validation)))[:16],
        val=stores.validation,
        aggregators=[*CANDIDATES, "token"] if data.has_token_labels else CANDIDATES,
        sites="+".join(data.sites),
        seeds=SEEDS,
        device=device,
        workers=workers,
    )
    best = probe_to_deploy(run)
    assert best, "every candidate streams"
    log.info(f"Chose {best.name} on the validation rows.")
    return best
