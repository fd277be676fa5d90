"""Writing what a store lacks, in an order that is safe to interrupt anywhere."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any

from actcache.encodings import ENCODINGS
from actcache.errors import UserError
from actcache.extraction.config import ExtractSettings
from actcache.extraction.estimate import RowSize, Workload
from actcache.extraction.sources import NewSource
from actcache.model.files import findable, layer_count
from actcache.model.identity import identify
from actcache.settings import SITES, ModelSpec, check_choice, pick, pick_layers
from actcache.storage import markers
from actcache.storage.arrays import dump_text
from actcache.storage.chunks import (
    chunk_tokens_for,
    codes_key,
    dump_frames,
    dump_layout,
    dump_reference,
    frames_digest,
)
from actcache.storage.data_file import DataFile
from actcache.storage.files import Files
from actcache.storage.inspection import FINDINGS, lost_tables, read_everything, remove_strays, units_to_write
from actcache.storage.labels import LabelTable, settle_labels
from actcache.storage.manifest import FORMAT_VERSION, ROOT, SPARE, Contents, Manifest
from actcache.storage.table import RowTable
from actcache.storage.writer import Part
from actcache.support.extras import library_versions
from actcache.support.terminal import log, size_text
from actcache.workers import Workers

if TYPE_CHECKING:
    from actcache.extraction.recorder import ModelStatistics
    from actcache.extraction.runner import Runner

MARGIN = 1.05  # of disk, for data that compresses less than is typical


def recorded_settings(manifest: Manifest, model: str | os.PathLike | None) -> dict[str, Any]:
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


class Builder:
    """Writes one store. Each step takes the manifest and returns it as it is afterwards. The caller holds the lock."""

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
        self._statistics: ModelStatistics | None = None

    @staticmethod
    def like(
        original: Manifest, files: Files, model: str | os.PathLike | None, workers: Workers, **changes: Any
    ) -> "Builder":
        """With another store's model, which `model` and an `adapter` may name if it has moved, and its settings."""
        contents = original.contents
        changes["adapter"] = changes["adapter"] or contents.model.adapter_name
        settings = ExtractSettings(**recorded_settings(original, model) | changes)
        builder = Builder(files, model or contents.model.name, settings, workers)
        remedy = "If the store's model has moved, say where with --model or --adapter."
        try:
            differences = contents.changes(replace(contents, model=identify(builder.spec)))
        except UserError as error:
            raise UserError(f"{error} {remedy}") from error
        if differences:
            raise UserError(f"This is not the store's model: {'; '.join(differences)}. {remedy}")
        return builder

    @cached_property
    def runner(self) -> "Runner":
        """It imports transformers, which a finished store should not wait for."""
        from actcache.extraction.runner import Runner

        return Runner(self.spec, self.settings, self.workers)

    @cached_property
    def layers(self) -> tuple[int, ...]:
        count = layer_count(self.spec) or self.runner.model.config.num_hidden_layers
        return pick_layers(self.settings.layers, range(count))

    def render(self, file: DataFile) -> NewSource:
        """The file's rows as tokens. This refuses all that can be refused before the weights are fetched."""
        self.runner.check_model()
        return self.runner.render(file)

    def workload(self, rows: Sequence[RowSize], scale: float = 1) -> Workload:
        sites = pick("site", self.settings.sites, SITES)
        return Workload.of(self.runner.model.config, rows, len(sites), self.layers, scale)

    def _contents(self, dtype: str) -> Contents:
        """What the settings ask for. This fetches the weights of a hub model, to identify them."""
        settings = self.settings
        return Contents(
            model=identify(self.spec),
            sites=pick("site", settings.sites, SITES),
            layers=self.layers,
            encoding=settings.encoding,
            dtype=dtype if settings.dtype == "auto" else settings.dtype,
            max_tokens=settings.limit.max_tokens,
            too_long=settings.limit.too_long,
            seed=settings.seed,
            rank=settings.rank,
            template_options=settings.template_options or None,
            reply=settings.sampling,
        )

    def find_manifest(self) -> Manifest | None:
        """That of the store which is there already, if it was made with these settings."""
        manifest = Manifest.find(self.files)
        changes = manifest.contents.changes(self._contents(manifest.contents.dtype)) if manifest else []
        if changes:
            raise UserError(
                f"{self.files.location} was made with other settings: {'; '.join(changes)}. "
                "Use the same ones to resume it, or choose another --out."
            )
        return manifest

    def begin(self, manifest: Manifest | None, new: NewSource) -> Manifest:
        """Add a source that has no table yet. A new store is not written until its model has passed its checks."""
        begun = manifest or self._empty_manifest(new.source.part_tokens)
        self._check_room(begun, new.most_tokens(self.settings.reply))
        if manifest is None:
            begun = self._measure(begun)
        begun = replace(begun, sources=(*begun.sources, new.source))
        begun.write(self.files)
        return begun

    def _empty_manifest(self, part_tokens: int | None) -> Manifest:
        contents = self._contents(self.runner.fast_dtype())
        hidden = self.runner.model.config.hidden_size
        chunk_tokens = chunk_tokens_for(len(contents.layers) * (contents.rank or hidden))
        return Manifest(
            contents=contents,
            hidden=hidden,
            bits=ENCODINGS[contents.encoding].bits,
            chunk_tokens=min(chunk_tokens, part_tokens or chunk_tokens),
            versions=library_versions(),
            layout=FORMAT_VERSION,
        )

    def _measure(self, manifest: Manifest) -> Manifest:
        """Measure the frames. They are written with the other missing units."""
        self._statistics = self.runner.measure(manifest.contents)
        return replace(
            manifest,
            statistics=frames_digest(self._statistics.frames),
            signature=self._statistics.signature,
            sampling=manifest.sampling or self._statistics.sampling,
        )

    def find_missing(self, manifest: Manifest) -> set[str]:
        """The names of the units that are absent or damaged."""
        if self.settings.verify:
            read_everything(self.files, manifest, self.workers)
        return units_to_write(self.files, manifest)

    def is_whole(self, manifest: Manifest, missing: set[str]) -> bool:
        copies_agree = all(Manifest.read(self.files, key) == manifest for key in (ROOT, SPARE))
        return manifest.finished and copies_agree and not missing

    def complete(self, manifest: Manifest, missing: set[str], rows: Mapping[int, Callable[[], NewSource]]) -> Manifest:
        """Write what is `missing`, and finish the store. `rows` can render some of its sources, by their numbers."""
        files = self.files
        if not self.is_whole(manifest, missing):
            remove_strays(files, manifest)
            for number in rows.keys() & lost_tables(manifest, missing):
                manifest = self._write_tables(manifest, missing, number, rows[number]())
                missing = units_to_write(files, manifest)
            lost = [manifest.sources[each].name for each in lost_tables(manifest, missing)]
            if lost:
                raise UserError(f"{files.location} lacks the rows of {', '.join(lost)}. Run extract with that data.")
            manifest = self._write_activations(manifest, missing).with_finished(True)
            manifest.write(files)
        manifest = settle_labels(files, manifest)
        remove_strays(files, manifest)
        files.delete(FINDINGS)
        return manifest

    def _write_tables(self, manifest: Manifest, missing: set[str], number: int, new: NewSource) -> Manifest:
        if not manifest.sources[number].table:
            # The file may have changed since the source was begun, though not in its conversations.
            begun = replace(new.source, part_tokens=manifest.sources[number].part_tokens)
            manifest = replace(manifest, sources=(*manifest.sources[:number], begun))
        labels_are_missing = markers.labels_unit(manifest, number).name in missing
        if markers.rows_unit(manifest, number).name in missing:
            manifest = self._write_rows(manifest, number, new)
        if labels_are_missing:
            manifest = self._write_labels(manifest, number, new)
        return manifest

    def _write_rows(self, manifest: Manifest, number: int, new: NewSource) -> Manifest:
        source = manifest.sources[number]
        table = RowTable.build(self.runner.with_replies(new, self.files, manifest), manifest, number)
        if not source.table:
            manifest = manifest.with_source(number, table=table.digest(), **table.counts(manifest.chunk_tokens))
            manifest.write(self.files)
        elif table.digest() != source.table:
            raise UserError(
                f"The tokens of {source.name} are lost, and {new.source.name} now gives others. Use the rows in their "
                f"first order, with actcache {manifest.versions['actcache']}, transformers "
                f"{manifest.versions['transformers']} and for replies the same hardware; or choose another --out."
            )
        markers.rows_unit(manifest, number).write(self.files, table.dump())
        return manifest

    def _write_labels(self, manifest: Manifest, number: int, new: NewSource) -> Manifest:
        source = manifest.sources[number]
        labels = LabelTable.build(new.annotate(RowTable.read(self.files, manifest, number)))
        last_given = new.source.last_given if new.source.digest == source.digest else new.source.digest
        manifest = manifest.with_source(number, staged=False, last_given=last_given, **labels.source_fields())
        if source.finished and source.labels != manifest.sources[number].labels:
            log.warning(f"The store's labels were damaged, and are now those of {new.source.name}. Relabel it again.")
        manifest.write(self.files)
        labels.write(self.files, manifest, number)
        return manifest

    def _write_activations(self, manifest: Manifest, missing: set[str]) -> Manifest:
        """The frames and the parts that are missing."""
        files = self.files
        if "statistics" in missing and self._statistics is None:
            measured = self._measure(manifest)
            if measured.statistics != manifest.statistics:
                log.warning("The lost frame came out differently on this machine, so every part is extracted again.")
                missing = missing | {unit.name for unit in markers.part_units(manifest)}
            manifest = measured
        parts = self._parts(manifest, missing)
        self._check_room(manifest, _tokens_in_new_files(files, manifest, parts))

        manifest.write(files)
        if "layout" in missing:
            markers.layout_unit(manifest).write(files, dump_layout(manifest))
        if "statistics" in missing and self._statistics:
            contents = dump_text("tokenizer", self.runner.model.renderer.encoder.to_str())
            contents |= dump_frames(self._statistics.frames) | dump_reference(self._statistics.reference)
            markers.statistics_unit(manifest).write(files, contents)
        if parts:
            self.runner.record(files, manifest, parts)
        if parts and self.workers.is_cluster:  # two runs of one task on unlike hardware can leave a mixed part
            mixed = self._parts(manifest, units_to_write(files, manifest))
            if mixed:
                self.runner.record(files, manifest, mixed)
        return manifest

    def _parts(self, manifest: Manifest, names: set[str]) -> list[Part]:
        part_units = markers.part_units(manifest)
        parts = []
        for number in range(len(manifest.sources)):
            table = RowTable.read(self.files, manifest, number)
            labels = LabelTable.read(self.files, manifest, number)
            for part_number, rows in table.members().items():
                if part_units[part_number].name in names:
                    part = Part(
                        unit=part_units[part_number],
                        first_chunk=int(table["start"][rows[0]]) // manifest.chunk_tokens,
                        ids=[labels.annotations[row].id for row in rows],
                        exchanges=[table.tokens(row) for row in rows],
                    )
                    parts.append(part)
        return parts

    def _check_room(self, manifest: Manifest, tokens: float) -> None:
        contents = manifest.contents
        values = tokens * len(contents.sites) * len(contents.layers) * (contents.rank or manifest.hidden)
        needed = MARGIN * 2 * values / ENCODINGS[contents.encoding].typical_ratio
        free = self.files.free_bytes()
        if free is not None and needed > free:
            raise UserError(
                f"This needs about {size_text(needed)} of disk, and {self.files.location} has {size_text(free)} free. "
                "Make room, or use --rank, or fewer --sites or --layers."
            )


def _tokens_in_new_files(files: Files, manifest: Manifest, parts: Sequence[Part]) -> float:
    """A file that replaces one of the same name takes no more room."""
    present = dict(files.entries())
    tokens = 0.0
    for part in parts:
        chunks = range(part.first_chunk, part.first_chunk + math.ceil(part.tokens / manifest.chunk_tokens))
        keys = [codes_key(site, chunk) for site in manifest.contents.sites for chunk in chunks]
        tokens += part.tokens * fmean(key not in present for key in keys)
    return tokens
