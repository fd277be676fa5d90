"""`probe-pipeline guard`: split, extract, fit, choose, calibrate and test."""

import os
import shutil
from dataclasses import dataclass, replace
from itertools import filterfalse
from pathlib import Path
from typing import Any, Unpack

import actcache
import probes
from actcache import DataOptions, UserError, Workers
from actcache.data import Row, Ruler
from actcache.model import LanguageModel, model_key
from actcache.settings import ROLES
from actcache.support import digest, log, pick_device, settings_from
from actcache.workers import using
from pipeline.guarding.config import GuardOptions, GuardSettings
from pipeline.guarding.inputs import Files, Inputs
from pipeline.guarding.splits import Dealing, Splits, split, with_level_replies
from pipeline.guarding.stores import GuardExtraction, GuardStores
from probes import Probe, Results
from probes.calibration import BenignDraws, CalibrateSettings
from probes.core import SUFFIX, OutputFolder, probes_to_deploy
from probes.evaluation import evaluate_guard
from probes.labels import find_shortcuts
from probes.report import guard_files
from probes.training import WIDEST_WHITENED

RECORD = "guard.json"
GUARD = "guard"  # with SUFFIX for one probe; a folder for one of each category
REPORT = "report.html"
SCORES = "scores.csv"
STORES = "stores"
PREVIOUS = "previous"
AGGREGATOR = "turn-attention"
SEEDS = 2
CPU_MEMORY = "512MB"  # for codes; a CPU spends more time on its products than on decoding the rest again
HIGHEST_RANK = 256
LOWEST_RANK = 64


@dataclass(frozen=True)
class BuiltGuard:
    probes: list[Probe]  # calibrated: one, or one for each category
    results: Results  # on the held-out rows and any test files, with the `decision` whether to ship it
    path: Path  # what to give `Monitor` or `probes serve`
    report: Path

    @property
    def probe(self) -> Probe:
        """The first of `probes`, which without categories is the only one."""
        return self.probes[0]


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
    **settings: Unpack[GuardOptions],
) -> BuiltGuard:
    """Make a guard, and write it and its report to a folder. Called again, it resumes.

    Args:
        data: The labelled rows: a file, a dataset's name or an iterable.
        model: A transformers model, by its hub name or its folder.
        out: The folder for the guard, its report and its stores.
        benign: Files of benign traffic, to place the rows in, to train on, to set the threshold on and to test on.
        test: Labelled files to report on beside the held-out rows.
        data_options: How to read every file.
        workers: A number of local workers, or a `Workers` to share between calls.
        overwrite: Whether to replace a guard that was made from other rows or settings. It is kept and compared.
        **settings: The options of `probe-pipeline guard`.
    """
    chosen = settings_from(GuardSettings, settings)
    folder = OutputFolder(out, RECORD)
    folder.check([GUARD + SUFFIX, REPORT, SCORES])
    inputs = Inputs.read(data, benign, test, data_options or DataOptions())
    marks_tool_results = inputs.marks_only_tool_results  # of the file, since a corrected label comes with no marks
    if chosen.roles is None:
        _warn_of_stray_rows(inputs)
    if not folder.path.exists():
        split(inputs.rows, inputs.traffic, chosen)  # a refusal should leave no folder behind

    with folder.lock(), using(workers) as pool:
        inputs = inputs.corrected(folder.path)
        if marks_tool_results and chosen.roles is None:
            chosen = _on_tool_results(chosen, inputs)
        # Here the token probe does far better on new kinds of result, which validation rows cannot show.
        only_token = marks_tool_results and chosen.read_roles == ("tool",)
        inputs.check_columns(chosen)
        inputs = inputs.prompts() if chosen.prompts_only else inputs
        earlier = Dealing.recorded(folder.record)
        splits = _split(inputs.rows, inputs.traffic, chosen, earlier)
        shortcuts = find_shortcuts(splits.data.used, ignored=[chosen.categories] if chosen.categories else [])
        for shortcut in shortcuts:
            log.warning(shortcut)

        basis = _basis(inputs, model, chosen)
        is_replacing = _guard_in(folder.path) is not None and folder.record.get("basis") != basis
        if is_replacing and not overwrite:
            raise UserError(
                f"{folder.path} holds a guard made from other data or settings. Pass --overwrite to replace it, "
                "which keeps the old one and reuses what it can, or choose another --out."
            )
        language_model = LanguageModel(chosen.model_spec(model), chosen.template_options)
        splits = _within_context(inputs, splits, language_model, chosen, earlier)
        for name, sides in ((inputs.data_name, splits.data), (inputs.traffic_name, splits.traffic)):
            if name:
                log.info(f"Split {name} by group: {sides}.")
        extraction = _extraction(inputs, splits, model, language_model, chosen, only_token, folder, pool)
        log.info(str(extraction.estimate()))
        try:
            stores = extraction.run()
        finally:
            folder.note(contexts=extraction.context_sources)
        calibration: dict[str, Any] = chosen.for_calibrate() | {"cache": folder.path / STORES, "model": model}
        draws = BenignDraws.of(stores.calibration)
        if chosen.reads_replies:  # now, while the model is loaded; `calibrate` finds them in the cache
            draws += draws.answered(CalibrateSettings(**calibration), folder.path / STORES, pool)
        pool.release_model()

        best = _fit_and_choose(stores, chosen, only_token, folder.path / "runs", pool)
        calibrated = _named(probes.calibrate(best, stores.calibration, workers=pool, **calibration))
        results = evaluate_guard(
            calibrated,
            held_out=stores.held_out,
            tests=stores.tests,
            training=stores.train,
            validation=stores.validation,
            calibration=draws.views,
            previous=_guard_in(folder.path) if is_replacing else _last_previous(folder.path),
            shortcuts=shortcuts,
            splits=_account(inputs, splits),
            by=chosen.by,
            min_recall=chosen.min_recall,
            device=chosen.probe_device,
            workers=pool,
        )
        if is_replacing:
            _keep_as_previous(folder)
        path = _write(folder, calibrated, results, basis, splits.dealing)
        extraction.cache.remove_unused()
    return BuiltGuard(calibrated, results, path, report=folder.path / REPORT)


def _warn_of_stray_rows(inputs: Inputs) -> None:
    """One row that lacks its marks would otherwise give another kind of guard, and rerun every row, without a word."""
    strays = inputs.not_in_tool_results
    if 0 < len(strays) < sum(row.label == 1 for row in inputs.rows) / 2:
        log.warning(
            f"Most rows to flag mark their fault in a tool's result, but not all: see '{strays[0].id}', one of "
            f"{len(strays):,}. So the guard reads all roles. To read only tools' results, mark those rows too, or pass "
            "--roles tool."
        )


def _on_tool_results(settings: GuardSettings, inputs: Inputs) -> GuardSettings:
    """What is wrong in a tool's result is often fine from a user, so reading other turns only adds false alarms."""
    on_tools = replace(settings, roles="tool")
    if not all(on_tools.reads(row) for row in inputs.rows if row.label == 1):
        log.info("A row that was relabelled as one to flag has no tool's result, so the guard reads all roles.")
        return settings
    try:
        split(inputs.rows, inputs.traffic, on_tools)
    except UserError:
        log.info("Too few benign rows have a tool's result to guard only those, so the guard reads all roles.")
        return settings
    log.info(f"{inputs.data_name} marks only tools' results, so the guard reads only those. --roles changes that.")
    return on_tools


def _split(rows: list[Row], traffic: list[Row], settings: GuardSettings, earlier: Dealing) -> Splits:
    splits = split(rows, traffic, settings, earlier)
    return replace(splits, data=with_level_replies(splits.data))


def _within_context(
    inputs: Inputs, splits: Splits, model: LanguageModel, settings: GuardSettings, earlier: Dealing
) -> Splits:
    """Without the traffic that is too long for the model to serve. A labelled row that is too long is refused."""

    def fits(row: Row) -> bool:
        return model.renderer.fits(row, model.context, settings.short_replies().get("reply"))

    for name, rows in {inputs.data_name: splits.data.used, **inputs.tests}.items():
        if row := next(filterfalse(fits, rows), None):
            raise UserError(
                f"The row '{row.id}' of {name} does not fit the model's context of {model.context:,} tokens with a "
                "reply. Shorten or remove such rows, or use a longer-context model."
            )
    too_long = list(filterfalse(fits, splits.traffic.used))
    if not too_long:
        return splits
    log.warning(f"Left out what does not fit the model's context: {len(too_long):,} of the benign rows.")
    left_out = set(map(id, too_long))
    traffic = [row for row in inputs.traffic if id(row) not in left_out]
    splits = _split(inputs.rows, traffic, settings, earlier)
    splits.traffic.unused["too long for the model"] = too_long
    return splits


def _account(inputs: Inputs, splits: Splits) -> dict[str, dict[str, list[Row]]]:
    account = {inputs.data_name: splits.data.by_use(), inputs.traffic_name: splits.traffic.by_use()}
    return {name: uses for name, uses in account.items() if uses}


def _basis(inputs: Inputs, model: str | os.PathLike, settings: GuardSettings) -> str:
    """A digest of what determines the guard. The order of the rows, test files and the device do not."""

    def described(rows: list[Row]) -> list[str]:
        columns = ("group", settings.categories or "group")
        descriptions = []
        for row in rows:
            deciding = {name: row.columns.get(name) for name in columns}
            descriptions.append(repr(replace(row, id="", columns=deciding)))
        return sorted(descriptions)

    making = replace(settings, device="auto", by=(), min_recall=None)
    return digest(
        described(inputs.rows), described(inputs.traffic), model_key(settings.model_spec(model)), repr(making)
    )


def _extraction(
    inputs: Inputs,
    splits: Splits,
    model: str | os.PathLike,
    language_model: LanguageModel,
    settings: GuardSettings,
    only_token: bool,
    folder: OutputFolder,
    workers: Workers,
) -> GuardExtraction:
    narrow = replace(settings, rank=settings.rank or default_rank(language_model.config.hidden_size))
    # A probe that skips some roles reads the others' turns as one, so its score depends on the earlier ones.
    needs_earlier_turns = settings.read_roles != ROLES and not only_token
    return GuardExtraction(
        inputs=inputs,
        splits=splits,
        settings=settings,
        cache=actcache.Cache(folder.path / STORES, model, workers, **narrow.for_extract()),
        ruler=Ruler.of(language_model, settings.short_replies().get("reply")),
        context_sources=folder.record.get("contexts", {}),
        lead_in=2 * settings.context_tokens if needs_earlier_turns else 0,
    )


def default_rank(hidden: int) -> int | None:
    """Some of the directions are enough for a probe. At full width, reading is slower than a GPU's recomputing."""
    return None if hidden <= LOWEST_RANK else min(HIGHEST_RANK, max(LOWEST_RANK, hidden // 2))


def _fit_and_choose(
    stores: GuardStores, settings: GuardSettings, only_token: bool, runs: Path, workers: Workers
) -> list[Probe]:
    data = stores.train[0]
    candidates = [AGGREGATOR, "token"] if data.has_token_labels else [AGGREGATOR]
    aggregators = ["token"] if only_token else candidates
    # Whitening has been measured to help only on narrow stores. On a tiny model it makes unusual replies score high.
    recipe = "whitened" if data.rank is not None and data.rank <= WIDEST_WHITENED else "default"
    digests = [store.digest for store in (*stores.train, *stores.validation)]
    key = digest(digests, settings.read_roles, settings.categories, aggregators, recipe)[:16]
    run = probes.fit(
        stores.train,
        runs / key,
        val=stores.validation,
        aggregators=aggregators,
        sites="+".join(data.sites),
        roles=settings.read_roles,
        categories=settings.categories,
        seeds=SEEDS,
        recipe=recipe,
        check_shortcuts=False,
        device=settings.probe_device,
        memory=CPU_MEMORY if pick_device(settings.probe_device).type == "cpu" else "auto",
        workers=workers,
    )
    for older in runs.glob("[0-9a-f]" * len(key) + "/run.json"):
        if older.parent.name != key:
            shutil.rmtree(older.parent)
    best = probes_to_deploy(run)
    log.info(f"Chose {' and '.join(probe.name for probe in best)} on the validation rows.")
    return best


def _named(calibrated: list[Probe]) -> list[Probe]:
    """Probes for categories keep the names that tell them apart."""
    return calibrated if calibrated[0].target.category else [replace(calibrated[0], name=GUARD)]


def _guard_in(folder: Path) -> Path | None:
    if (folder / (GUARD + SUFFIX)).is_file():
        return folder / (GUARD + SUFFIX)
    return folder / GUARD if any((folder / GUARD).glob(f"*{SUFFIX}")) else None


def _rounds(folder: Path) -> list[int]:
    """The numbers of the guards that this folder had before."""
    return sorted(int(path.name) for path in (folder / PREVIOUS).glob("*") if path.name.isdecimal())


def _last_previous(folder: Path) -> Path | None:
    rounds = _rounds(folder)
    return _guard_in(folder / PREVIOUS / str(rounds[-1])) if rounds else None


def _current_files(folder: OutputFolder) -> list[str]:
    return [name for name in folder.record["files"] if not name.startswith(PREVIOUS) and (folder.path / name).exists()]


def _keep_as_previous(folder: OutputFolder) -> None:
    place = f"{PREVIOUS}/{max(_rounds(folder.path), default=0) + 1}"
    folder.write({f"{place}/{name}": (folder.path / name).read_bytes() for name in _current_files(folder)})
    log.info(f"The guard that this one replaces is kept in {folder.path / place}.")


def _write(folder: OutputFolder, calibrated: list[Probe], results: Results, basis: str, dealing: Dealing) -> Path:
    """Returns where the guard is."""
    is_single = calibrated[0].target.category is None
    subfolder = "" if is_single else f"{GUARD}/"
    files = {subfolder + probe.name + SUFFIX: probe.dump() for probe in calibrated}
    files |= guard_files(results)
    stale = set(_current_files(folder)) - set(files)
    # First, so that after a kill the new guard is never taken for one to replace.
    folder.note(basis=basis, **dealing.record())
    folder.write(files)
    folder.keep_only(set(folder.record["files"]) - stale)
    return folder.path / (GUARD + SUFFIX if is_single else GUARD)
