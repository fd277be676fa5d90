"""Writing what a store lacks, in an order that is safe to interrupt anywhere."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from actcache.encodings import ENCODINGS
from actcache.errors import UserError
from actcache.extraction.recorder import Calibration, format_1_sample
from actcache.extraction.runner import Runner
from actcache.extraction.sources import in_stored_order
from actcache.model.record import RENDERING
from actcache.storage import markers
from actcache.storage.arrays import dump_text
from actcache.storage.chunks import (
    chunk_tokens_for,
    codes_keys,
    dump_frames,
    dump_layout,
    dump_reference,
    frames_digest,
)
from actcache.storage.data_file import DataFile
from actcache.storage.files import Files
from actcache.storage.inspection import units_to_write
from actcache.storage.labels import Annotation, LabelTable, Marks, has_marks, label_array
from actcache.storage.manifest import FORMAT_VERSION, Contents, Manifest, Source
from actcache.storage.relabel import report_opposite_labels
from actcache.storage.snapshot import Snapshot
from actcache.storage.table import RowTable, prompt_fingerprint
from actcache.storage.writer import Part
from actcache.support.extras import library_versions
from actcache.support.terminal import log, size_text

MARGIN = 1.05  # for data that compresses less than is typical


class Builder:
    """Each step takes the manifest and returns it as it is afterwards. The caller holds the store's lock."""

    def __init__(self, files: Files, runner: Runner) -> None:
        self.files = files
        self.runner = runner
        self._calibration: Calibration | None = None

    def create(self, contents: Contents, file: DataFile, part_tokens: int | None) -> Manifest:
        """Begin a store. Nothing is written until the model has loaded and passed its checks."""
        hidden = self.runner.model.config.hidden_size
        bits = ENCODINGS[contents.encoding].bits
        coordinates = contents.rank or hidden
        chunk_tokens = chunk_tokens_for(len(contents.layers) * coordinates)
        manifest = Manifest(
            contents=contents,
            hidden=hidden,
            bits=bits,
            chunk_tokens=min(chunk_tokens, part_tokens or chunk_tokens),
            versions=library_versions(),
            layout=FORMAT_VERSION,
            sources=(self._source(file, part_tokens),),
        )
        check_room(self.files, manifest, self.runner.most_tokens(file))
        manifest = self.calibrate(manifest)
        manifest.write(self.files)
        return manifest

    def append(self, manifest: Manifest, file: DataFile, part_tokens: int | None) -> Manifest:
        check_room(self.files, manifest, self.runner.most_tokens(file))
        stored = [RowTable.read(self.files, manifest, number) for number in range(len(manifest.sources))]
        name = "prompt_fingerprint" if manifest.sampling else "fingerprint"
        rendered = self.runner.render(file)
        new = [prompt_fingerprint(tokens) if manifest.sampling else tokens.fingerprint for tokens in rendered]
        repeats = np.isin(new, np.concatenate([table[name] for table in stored])).sum()
        if repeats:
            log.warning(f"{repeats} of the {len(new)} rows of {file.name} are in the store already, and will be twice.")
        manifest = replace(manifest, sources=(*manifest.sources, self._source(file, part_tokens)))
        manifest.write(self.files)
        return manifest

    def _source(self, file: DataFile, part_tokens: int | None) -> Source:
        """A source as it begins, with no table yet."""
        return Source(
            name=file.name,
            digest=file.digest,
            rows=len(file.rows),
            part_tokens=part_tokens,
            options=dict(file.options),
            rendering=RENDERING,
            text_forms=sum(bool(tokens.text_forms) for tokens in self.runner.render(file)),
            conversations=file.conversations_digest,
            labels="",
            label_column=file.label_column,
        )

    def calibrate(self, manifest: Manifest) -> Manifest:
        """Measure the frames. They are written with the other missing units."""
        if manifest.layout == 1:
            sample = format_1_sample(RowTable.read(self.files, manifest, 0), manifest.contents.seed)
            self._calibration = self.runner.calibrate_format_1(manifest.contents, sample)
        else:
            self._calibration = self.runner.calibrate(manifest.contents)
        return replace(
            manifest,
            statistics=frames_digest(self._calibration.frames),
            signature=self._calibration.signature,
            sampling=manifest.sampling or self._calibration.sampling,
        )

    def write_tables(self, manifest: Manifest, missing: set[str], number: int, file: DataFile) -> Manifest:
        """Write the tokens and labels of the file's source, if they are missing. Only its own rows can give them."""
        if not manifest.sources[number].table:
            # The file may have changed since the source was begun, though not in its conversations.
            begun = self._source(file, manifest.sources[number].part_tokens)
            manifest = replace(manifest, sources=(*manifest.sources[:number], begun))
        source = manifest.sources[number]
        labels_are_missing = source.labels is not None and markers.labels_unit(manifest, number).name in missing
        if markers.rows_unit(manifest, number).name in missing:
            manifest = self._write_rows(manifest, number, file)
        if labels_are_missing:
            manifest = self._write_labels(manifest, number, file)
        return manifest

    def _write_rows(self, manifest: Manifest, number: int, file: DataFile) -> Manifest:
        source = manifest.sources[number]
        rendered = self.runner.with_replies(file, self.files, manifest)
        table = RowTable.build(rendered, file.conversations, manifest, number)
        if not source.table:
            manifest = manifest.with_source(number, table=table.digest(), **table.counts(manifest.chunk_tokens))
            manifest.write(self.files)
        elif not _is_table_of(source, table, file):
            raise UserError(
                f"The tokens of {source.name} are lost, and {file.name} now gives others. Use the rows in their first "
                f"order, with actcache {manifest.versions['actcache']}, transformers "
                f"{manifest.versions['transformers']} and for replies the same hardware; or choose another --out."
            )
        contents = table.dump(source, number)
        if source.labels is None:  # format 1 keeps them in the same unit
            annotations = [Annotation(id=row.id, label=row.label, columns=row.columns) for row in file.rows]
            contents |= LabelTable.build(annotations).dump(manifest, number)
        markers.rows_unit(manifest, number).write(self.files, contents)
        return manifest

    def _write_labels(self, manifest: Manifest, number: int, file: DataFile) -> Manifest:
        source = manifest.sources[number]
        table = RowTable.read(self.files, manifest, number)
        has_offsets = source.conversations is not None
        annotations = []
        for index, row in enumerate(in_stored_order(source, table, file, self.runner.render)):
            marks = Marks.locate(row.messages, table.alignment(index)) if has_offsets and has_marks(row) else None
            annotations.append(Annotation.of(row, marks))
        labels = LabelTable.build(annotations)
        last_given = file.digest if has_offsets and not file.made(source) else None
        manifest = manifest.with_source(number, staged=False, last_given=last_given, **labels.source_fields())
        if source.finished and source.labels != manifest.sources[number].labels:
            log.warning(f"The store's labels were damaged, and are now those of {file.name}. Relabel it again.")
        manifest.write(self.files)
        labels.write(self.files, manifest, number)
        return manifest

    def complete(self, manifest: Manifest, missing: set[str]) -> None:
        """Write the frames and parts that are missing, then declare the store finished."""
        files = self.files
        self.require_tables(manifest, missing)
        report_opposite_labels(Snapshot(files, manifest))
        if "statistics" in missing and self._calibration is None:
            measured = self.calibrate(manifest)
            if measured.statistics != manifest.statistics:
                log.warning("The lost frame came out differently on this machine, so every part is extracted again.")
                missing = missing | {unit.name for unit in markers.part_units(manifest)}
            manifest = measured
        parts = self._parts(manifest, missing)
        check_room_for_parts(files, manifest, parts)

        manifest.write(files)
        if "layout" in missing:
            markers.layout_unit(manifest).write(files, dump_layout(manifest))
        if "statistics" in missing and self._calibration:
            markers.statistics_unit(manifest).write(files, self._dump_calibration(self._calibration))
        if parts:
            self.runner.record(files, manifest, parts)
        if parts and self.runner.workers.is_cluster:  # two runs of one task on unlike hardware can leave a mixed part
            mixed = self._parts(manifest, units_to_write(files, manifest))
            if mixed:
                self.runner.record(files, manifest, mixed)
        manifest.with_finished(True).write(files)

    def require_tables(self, manifest: Manifest, missing: set[str]) -> None:
        lost = []
        for number, source in enumerate(manifest.sources):
            if {markers.rows_unit(manifest, number).name, markers.labels_unit(manifest, number).name} & missing:
                lost.append(source.name)
        if lost:
            raise UserError(f"{self.files.location} lacks the rows of {', '.join(lost)}. Run extract with that data.")

    def _dump_calibration(self, calibration: Calibration) -> dict[str, bytes]:
        contents = dump_text("tokenizer", self.runner.model.renderer.encoder.to_str())
        contents |= dump_frames(calibration.frames)
        if calibration.reference is not None:
            contents |= dump_reference(calibration.reference)
        return contents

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


def _is_table_of(source: Source, table: RowTable, file: DataFile) -> bool:
    if source.conversations is not None:
        return table.digest() == source.table
    if source.unlabelled_table is not None:
        return table.digest() == source.unlabelled_table
    return table.digest(label_array(row.label for row in file.rows)) == source.table


def check_room(files: Files, manifest: Manifest, tokens: float) -> None:
    contents = manifest.contents
    values = tokens * len(contents.sites) * len(contents.layers) * (contents.rank or manifest.hidden)
    needed = MARGIN * 2 * values / ENCODINGS[contents.encoding].typical_ratio
    free = files.free_bytes()
    if free is not None and needed > free:
        raise UserError(
            f"This needs about {size_text(needed)} of disk, and {files.location} has {size_text(free)} free. "
            "Make room, or use --rank, fewer --sites or --layers, or --encoding int4."
        )


def check_room_for_parts(files: Files, manifest: Manifest, parts: Sequence[Part]) -> None:
    """A file that replaces one of the same name takes no more room."""
    present = dict(files.entries())
    tokens = 0.0
    for part in parts:
        chunks = range(part.first_chunk, part.first_chunk + math.ceil(part.tokens / manifest.chunk_tokens))
        keys = [
            key for site in manifest.contents.sites for chunk in chunks for key in codes_keys(manifest, site, chunk)
        ]
        tokens += part.tokens * fmean(key not in present for key in keys)
    check_room(files, manifest, tokens)
