"""`actcache extract`: decide what a store lacks, and whether it may be given that."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from actcache.data.options import DataOptions
from actcache.data.reading import Data, read_rows
from actcache.encodings import ENCODINGS
from actcache.errors import UserError
from actcache.extraction.config import ExtractOptions, ExtractSettings
from actcache.extraction.sources import find_source, take_labels
from actcache.model.files import findable, layer_count
from actcache.model.identity import identify
from actcache.model.record import RENDERING, Sampling
from actcache.model.tokens import Tokens
from actcache.settings import SITES, ModelSpec, check_choice, pick, pick_layers
from actcache.storage.data_file import DataFile
from actcache.storage.files import LOCK, Files
from actcache.storage.inspection import FINDINGS, read_everything, remove_strays, units_to_write
from actcache.storage.labels import settle_labels
from actcache.storage.locations import open_files
from actcache.storage.manifest import ROOT, SPARE, Contents, Manifest
from actcache.storage.markers import labels_unit
from actcache.storage.store import Store
from actcache.storage.table import RowTable
from actcache.support.atomic import PARTIAL
from actcache.support.options import settings_from
from actcache.support.terminal import log
from actcache.workers import Workers, using

if TYPE_CHECKING:
    from actcache.extraction.builder import Builder
    from actcache.model.rendering import Renderer


def extract(
    data: Data,
    model: str | os.PathLike | None,
    out: str | os.PathLike,
    *,
    data_options: DataOptions | None = None,
    workers: Workers | int | None = None,
    **settings: Unpack[ExtractOptions],
) -> Store:
    """Run `model` over `data` (a file, a dataset's name or an iterable of rows) and return the store at `out`.

    Called again, it resumes or mends the store, takes any new labels and columns from `data`, or does nothing.
    `settings` are the fields of `ExtractSettings`. With `append`, those left out are the store's, and so is a `model`
    of None.
    """
    files = open_files(out)
    existing = find_manifest(files)  # before the lock leaves a file in someone else's folder
    inherited = {}
    if existing and settings.get("append"):
        inherited = settings_of(existing, model)
        model = model or existing.contents.model.name
    if model is None:
        raise UserError("Name the model with --model. Only --append to an existing store can do without.")
    chosen = settings_from(ExtractSettings, inherited | dict(settings))
    file = read_file(data, data_options or DataOptions())
    with files.lock(), using(workers) as pool:
        return Extraction(files, model, chosen, pool).run(file)


def find_manifest(files: Files) -> Manifest | None:
    """The store's manifest, or None for an empty place. Anything else there is not ours to touch."""
    manifest = Manifest.read(files) or Manifest.read(files, SPARE)
    if manifest is None and any(key != LOCK and not key.endswith(PARTIAL) for key, _ in files.entries()):
        raise UserError(
            f"{files.location} holds other files and is not an actcache store. Choose a new or empty --out."
        )
    return manifest


def settings_of(manifest: Manifest, model: str | os.PathLike | None) -> dict[str, Any]:
    """The settings that a store was made with. Its commit means nothing for a model that has moved."""
    contents = manifest.contents
    names = ("sites", "layers", "encoding", "rank", "dtype", "max_tokens", "too_long", "seed", "template_options")
    settings = {name: getattr(contents, name) for name in names}
    settings["adapter"] = contents.model.adapter_name
    settings["part_tokens"] = manifest.sources[-1].part_tokens
    if model is None or os.fspath(model) == contents.model.name:
        settings["revision"] = contents.model.revision
    if contents.reply is not None:
        settings |= {name: getattr(contents.reply, name) for name in ("temperature", "top_p", "top_k")}
        settings["reply"] = contents.reply.max_tokens
    return settings


def read_file(data: Data, options: DataOptions) -> DataFile:
    columns = {name: value for name, value in asdict(options).items() if name.endswith("_column") and value is not None}
    columns.pop("label_column", None)
    name = Path(data).name if isinstance(data, str | os.PathLike) else "rows"
    return DataFile(name=name, rows=read_rows(data, options), options=columns)


class Extraction:
    """One call of `extract`, which holds the store's lock."""

    def __init__(self, files: Files, model: str | os.PathLike, settings: ExtractSettings, workers: Workers) -> None:
        check_choice("encoding", settings.encoding, ENCODINGS)
        self.files = files
        self.settings = settings
        self.workers = workers
        self.spec = ModelSpec(
            name=findable(model),
            revision=settings.revision,
            adapter=findable(settings.adapter) if settings.adapter else None,
            device=settings.device,
            dtype=settings.dtype,
            trust_remote_code=settings.trust_remote_code,
        )

    @cached_property
    def builder(self) -> "Builder":
        """It imports transformers, which a finished store should not wait for."""
        from actcache.extraction.builder import Builder
        from actcache.extraction.runner import Runner

        runner = Runner(
            self.spec,
            self.workers,
            limit=self.settings.limit,
            template_options=self.settings.template_options,
            reply_tokens=self.settings.reply,
            batch_tokens=self.settings.batch_tokens,
        )
        return Builder(self.files, runner)

    def _render(self, file: DataFile) -> list[Tokens]:
        return self.builder.runner.render(file)

    def run(self, file: DataFile) -> Store:
        manifest = find_manifest(self.files)
        if manifest is None:
            manifest = self._create(file)
        else:
            refuse_changes(self.files, manifest, self.contents(manifest))
        if self.settings.drop_unfinished:
            manifest = self._drop_unfinished(manifest)
        number = find_source(self.files, manifest, file, self._render, self.settings.append)
        if number is None:
            number = len(manifest.sources)
            manifest = self._append(manifest, file)
        was_complete = self._complete(manifest, number, file)

        store = Store(self.files.location)
        if not file.was_last_given(store.manifest.sources[number]):
            log.info(
                f"The conversations of {file.name} are in the store already, so only its labels and columns count."
            )
            take_labels(store, number, file, self._render)
            return Store(self.files.location)
        if was_complete:
            log.info(f"{self.files.location} is already finished.")
            note_corrections(store, number, file)
        return store

    def contents(self, manifest: Manifest | None) -> Contents:
        """What the settings ask for. This fetches the weights of a hub model, to identify them."""
        settings = self.settings
        layers = self.layers()
        dtype = settings.dtype
        if dtype == "auto":
            dtype = manifest.contents.dtype if manifest else self.builder.runner.fast_dtype()
        reply = None
        if settings.reply is not None:
            temperature = None if settings.temperature is None else float(settings.temperature)
            top_p = None if settings.top_p is None else float(settings.top_p)
            reply = Sampling(max_tokens=settings.reply, temperature=temperature, top_p=top_p, top_k=settings.top_k)
        return Contents(
            model=identify(self.spec),
            sites=pick("site", settings.sites, SITES),
            layers=layers,
            encoding=settings.encoding,
            dtype=dtype,
            max_tokens=settings.limit.max_tokens,
            too_long=settings.limit.too_long,
            seed=settings.seed,
            rank=settings.rank,
            template_options=settings.template_options or None,
            reply=reply,
        )

    def layers(self) -> tuple[int, ...]:
        count = layer_count(self.spec) or self.builder.runner.model.config.num_hidden_layers
        return pick_layers(self.settings.layers, range(count))

    def check_without_weights(self, file: DataFile) -> None:
        """Refuse all that can be refused before the weights are fetched."""
        self.layers()
        runner = self.builder.runner
        check_width(self.settings, runner.model.config.hidden_size)
        runner.check_model(pick("site", self.settings.sites, SITES))
        self._render(file)

    def _create(self, file: DataFile) -> Manifest:
        from actcache.extraction.estimate import slow_store_warning

        self.check_without_weights(file)
        runner = self.builder.runner
        if not self.workers.scheduler:  # whose workers have other disks and devices than this machine
            tokens = runner.most_tokens(file)
            warning = slow_store_warning(runner.model.config, self.settings, self.layers(), tokens, self.files)
            if warning:
                log.warning(warning)
        return self.builder.create(self.contents(None), file, self.settings.part_tokens)

    def _append(self, manifest: Manifest, file: DataFile) -> Manifest:
        check_append(self.files, manifest, file, self.settings.append)
        if any(source.rendering != RENDERING for source in manifest.sources):
            check_rendering_to_append(self.files, manifest, file, self.builder.runner.model.renderer)
        return self.builder.append(manifest, file, self.settings.part_tokens)

    def _drop_unfinished(self, manifest: Manifest) -> Manifest:
        if manifest.finished or not manifest.sources[0].finished:
            return manifest
        log.warning(f"Dropping the unfinished append of {manifest.sources[-1].name}.")
        manifest = replace(manifest, sources=manifest.sources[:-1])
        manifest.write(self.files)
        remove_strays(self.files, manifest)
        return manifest

    def _complete(self, manifest: Manifest, number: int, file: DataFile) -> bool:
        """Write whatever is missing or damaged, and say whether the store was whole already."""
        files = self.files
        if self.settings.verify:
            read_everything(files, manifest, self.workers)
        missing = units_to_write(files, manifest)
        if not any(labels_unit(manifest, each).name in missing for each in range(len(manifest.sources))):
            manifest = settle_labels(files, manifest)
        copies_agree = all(Manifest.read(files, key) == manifest for key in (ROOT, SPARE))
        was_complete = manifest.finished and copies_agree and not missing
        if not was_complete:
            source = manifest.sources[number]
            if not source.finished and source.rendering != RENDERING and f"rows-{number}" not in missing:
                check_rendering_to_resume(files, manifest, number, self._render(file))
            remove_strays(files, manifest)
            with_tables = self.builder.write_tables(manifest, missing, number, file)
            if {f"rows-{number}", labels_unit(manifest, number).name} & missing:
                missing = units_to_write(files, with_tables)
            self.builder.complete(with_tables, missing)
            manifest = with_tables.with_finished(True)
        remove_strays(files, manifest)
        files.delete(FINDINGS)
        return was_complete


def check_width(settings: ExtractSettings, hidden: int) -> None:
    if settings.rank is not None and settings.rank > hidden:
        raise UserError(f"--rank {settings.rank} is above the model's hidden size of {hidden}. Lower it, or drop it.")
    if (settings.rank or hidden) * ENCODINGS[settings.encoding].bits % 8 == 0:
        return
    if settings.rank is not None:
        raise UserError(f"{settings.encoding} packs two codes into a byte. Use an even --rank.")
    raise UserError(f"{settings.encoding} cannot pack a hidden size of {hidden}. Use --encoding int8.")


def refuse_changes(files: Files, manifest: Manifest, wanted: Contents) -> None:
    changes = manifest.contents.changes(wanted)
    if changes:
        raise UserError(
            f"{files.location} was made with other settings: {'; '.join(changes)}. "
            "Use the same ones to resume it, or choose another --out."
        )


def check_append(files: Files, manifest: Manifest, file: DataFile, append: bool) -> None:
    last = manifest.sources[-1]
    if not append:
        raise UserError(
            f"{files.location} was made from other data: it has {last.name} with {last.rows} rows, and the "
            f"{len(file.rows)} rows of {file.name} differ. Choose another --out, or pass --append to add them. "
            "For new labels on some of its rows, use actcache relabel."
        )
    if not manifest.finished:
        raise UserError(
            f"{files.location} has not finished {last.name}. Finish that before appending other data, "
            "or give up an unfinished append with --drop-unfinished."
        )


def _other_rendering(files: Files, manifest: Manifest, rows: str) -> UserError:
    oldest = min(source.rendering for source in manifest.sources)
    return UserError(
        f"{files.location} was made with other settings: rendering (was {oldest}, now {RENDERING}), which matters for "
        f"{rows}. Extract to another --out, or go on with actcache {manifest.versions['actcache']}, which began it."
    )


def check_rendering_to_resume(files: Files, manifest: Manifest, number: int, rendered: Sequence[Tokens]) -> None:
    def described(tokens: Tokens) -> tuple[bytes, bytes]:
        return tokens.ids.tobytes(), tokens.roles[tokens.opening :].tobytes()

    table = RowTable.read(files, manifest, number)
    stored = {described(table.tokens(row)) for row in range(len(table))}
    differing = sum(described(tokens) not in stored for tokens in rendered)
    if differing:
        raise _other_rendering(files, manifest, f"{differing:,} of its rows")


def check_rendering_to_append(files: Files, manifest: Manifest, file: DataFile, renderer: "Renderer") -> None:
    for row in file.rows:
        if renderer.differs_from_version_1(row):
            raise _other_rendering(files, manifest, f"the row '{row.id}' of {file.name}")


def note_corrections(store: Store, number: int, file: DataFile) -> None:
    """A file that has not changed must not undo the corrections that were made since."""
    if store.manifest.sources[number].labels is None:
        return
    corrected = sum(annotation.corrected for annotation in store.snapshot.label_tables[number].annotations)
    if corrected:
        log.info(
            f"{corrected:,} rows keep what actcache relabel gave them. "
            f"To go back to the labels of {file.name}, relabel with that file."
        )
