"""Writing what a store lacks, in an order that is safe to interrupt anywhere."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from importlib.metadata import version
from itertools import product
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

import actcache
from actcache.data.row import Row
from actcache.encodings import ENCODINGS, Statistics
from actcache.errors import UserError
from actcache.model.tokens import Tokens
from actcache.settings import LengthLimit, ModelSpec, check_choice
from actcache.storage import units
from actcache.storage.arrays import codes_key, dump_array, dump_layout, dump_text
from actcache.storage.files import Files
from actcache.storage.inspection import units_to_write
from actcache.storage.manifest import Contents, Manifest, Source
from actcache.storage.table import Table, chunk_tokens_for
from actcache.storage.writer import Part
from actcache.support.atomic import PARTIAL
from actcache.support.seals import digest
from actcache.support.terminal import log, progress, size_text
from actcache.workers import Workers

if TYPE_CHECKING:
    from actcache.extraction.recorder import Calibration, Recorder
    from actcache.model.rendering import Renderer

# The sample for the statistics: a share of the data within these bounds, and the start of each of its rows.
SAMPLE_SHARE, SAMPLE_TOKENS, SAMPLE_ROW_TOKENS = 1 / 48, (1024, 16384), 192


class Builder:
    """transformers is imported only on the paths that need it, since a finished store should answer at once."""

    def __init__(
        self, files: Files, spec: ModelSpec, encoding: str, batch_tokens: int | None, part_tokens: int | None
    ) -> None:
        check_choice("encoding", encoding, ENCODINGS)
        self.files, self.spec, self.encoding = files, spec, ENCODINGS[encoding]
        self.batch_tokens, self.part_tokens = batch_tokens, part_tokens
        self._rendered: tuple[list[Tokens], int] | None = None
        self._tables: dict[int, Table] = {}
        self._calibration: Calibration | None = None

    @cached_property
    def config(self) -> Any:
        from actcache.model.loading import load_config

        return load_config(self.spec)

    @cached_property
    def renderer(self) -> "Renderer":
        from actcache.model.loading import load_tokenizer
        from actcache.model.rendering import Renderer

        return Renderer(load_tokenizer(self.spec))

    def recorder(self, contents: Contents) -> "Recorder":
        from actcache.extraction.recorder import Recorder

        return Recorder(self.spec, contents, self.batch_tokens)

    def fast_dtype(self, workers: Workers) -> str:
        from actcache.model.loading import pick_dtype

        return workers.call(partial(pick_dtype, config=self.config), self.spec)

    def render(self, rows: Sequence[Row], limit: LengthLimit) -> tuple[list[Tokens], int]:
        from actcache.model.rendering import context_of

        if self._rendered is None:
            self._rendered = self.renderer.render_all(rows, context_of(self.config), limit)
            if max(tokens.ids.max() for tokens in self._rendered[0]) >= self.config.vocab_size:
                raise UserError(f"The tokenizer of {self.spec.name} has tokens that the model lacks. Use its own.")
        return self._rendered

    def create(
        self, contents: Contents, rows: Sequence[Row], name: str, rows_digest: str, workers: Workers
    ) -> Manifest:
        """The manifest of a new store. Nothing is written until the model has loaded and passed its checks."""
        hidden = self.config.hidden_size
        if hidden * self.encoding.bits % 8:
            raise UserError(f"{contents.encoding} cannot pack a hidden size of {hidden}. Use --encoding int8.")
        chunk_tokens = min(chunk_tokens_for(len(contents.layers) * hidden), self.part_tokens or 1 << 30)
        versions = {name: version(name) for name in ("torch", "transformers", "zarr")} | {
            "actcache": actcache.__version__
        }
        empty = Manifest(contents, hidden, self.encoding.bits, chunk_tokens, "", "", (), versions)
        manifest = self._with_source(empty, rows, name, rows_digest)
        self._check_disk(manifest, manifest.total("tokens"))
        manifest = self._calibrate(manifest, workers)
        manifest.write(self.files)
        return manifest

    def append(self, manifest: Manifest, rows: Sequence[Row], name: str, rows_digest: str) -> Manifest:
        manifest = self._with_source(manifest, rows, name, rows_digest)
        self._check_disk(manifest, manifest.sources[-1].tokens)
        *old, new = (self._table(manifest, source)["fingerprint"] for source in range(len(manifest.sources)))
        if repeats := np.isin(new, np.concatenate(old)).sum():
            log.warning(f"{repeats} of the {len(rows)} rows of {name} are in the store already, and will be twice.")
        manifest.write(self.files)
        return manifest

    def _with_source(self, manifest: Manifest, rows: Sequence[Row], name: str, rows_digest: str) -> Manifest:
        contents, step = manifest.contents, manifest.chunk_tokens
        exchanges, truncated = self.render(rows, LengthLimit(contents.max_tokens, contents.too_long))
        first_part, first_chunk = manifest.total("parts"), manifest.total("chunks")
        table = Table.build(rows, exchanges, step, self.part_tokens, contents.seed, first_part, first_chunk)
        self._tables[len(manifest.sources)] = table
        source = Source(
            name=name,
            digest=rows_digest,
            table=table.digest,
            rows=len(rows),
            tokens=int(table["length"].sum()),
            positives=int((table["label"] == 1).sum()),
            negatives=int((table["label"] == 0).sum()),
            truncated=truncated,
            part_tokens=self.part_tokens,
            parts=int(table["part"].max()) + 1 - first_part,
            chunks=int(-(-(table["start"] + table["length"]).max() // step)) - first_chunk,
        )
        return replace(manifest, sources=(*manifest.sources, source))

    def _table(self, manifest: Manifest, source: int) -> Table:
        if source not in self._tables:
            self._tables[source] = Table.read(source, units.rows_unit(manifest, source).reader(self.files))
        return self._tables[source]

    def _check_disk(self, manifest: Manifest, tokens: float) -> None:
        contents, free = manifest.contents, self.files.free_bytes()
        values = tokens * len(contents.sites) * len(contents.layers) * manifest.hidden
        # The margin covers data that compresses less than is typical.
        if free is not None and (needed := 1.05 * 2 * values / self.encoding.typical_ratio) > free:
            raise UserError(
                f"This needs about {size_text(needed)} of disk, and {self.files.location} has {size_text(free)} free. "
                "Make room, or use fewer --sites or --layers, or --encoding int4."
            )

    def _tokens_to_add(self, manifest: Manifest, missing: set[str]) -> float:
        """A file that replaces one of the same name takes no more room."""
        present, contents, tokens = dict(self.files.entries()), manifest.contents, 0.0
        for part in self._parts(manifest, missing):
            chunks = range(part.first_chunk, part.first_chunk - (-part.tokens // manifest.chunk_tokens))
            places = product(contents.sites, chunks, range(len(contents.layers)))
            tokens += part.tokens * fmean(codes_key(*place) not in present for place in places)
        return tokens

    def _calibrate(self, manifest: Manifest, workers: Workers) -> Manifest:
        sample = draw_sample(self._table(manifest, 0), manifest.contents.seed)
        self._calibration = statistics, signature = workers.call(self.recorder(manifest.contents).calibrate, sample)
        arrays = [tensor.numpy().tobytes() for pair in statistics.values() for tensor in pair]
        return replace(manifest, signature=signature, statistics=digest(hashlib.sha256(b"".join(arrays)).hexdigest()))

    def complete(
        self, manifest: Manifest, missing: set[str], rows: Sequence[Row], rows_digest: str, workers: Workers
    ) -> None:
        """Write the missing units, then declare the store finished."""
        files, before = self.files, manifest
        remove_strays(files, manifest)
        self._write_tables(manifest, missing, rows, rows_digest)
        if "statistics" in missing and self._calibration is None:
            manifest = self._calibrate(manifest, workers)
        if manifest != before:
            log.warning("The lost statistics came out differently on this machine, so every part is extracted again.")
            missing = missing | {unit.name for unit in units.part_units(manifest)}
        self._check_disk(manifest, self._tokens_to_add(manifest, missing))
        manifest.write(files)
        if "layout" in missing:
            units.layout_unit(manifest).write(files, dump_layout(manifest))
        if "statistics" in missing and self._calibration:
            units.statistics_unit(manifest).write(files, self._dump_statistics(self._calibration.statistics))
        self._record(manifest, missing, workers)
        if workers.is_cluster:  # two runs of one task on unlike hardware can leave a mixed part
            self._record(manifest, units_to_write(files, manifest), workers)
        replace(manifest, sources=tuple(replace(source, finished=True) for source in manifest.sources)).write(files)

    def _write_tables(self, manifest: Manifest, missing: set[str], rows: Sequence[Row], rows_digest: str) -> None:
        """Only a file's own rows can restore its table, so ours is written before another's is asked for."""
        lost = {source.digest: number for number, source in enumerate(manifest.sources) if f"rows-{number}" in missing}
        if (own := lost.pop(rows_digest, None)) is not None:
            units.rows_unit(manifest, own).write(self.files, self._restored_table(manifest, own, rows).dump(own))
        if lost:
            names = ", ".join(manifest.sources[number].name for number in lost.values())
            raise UserError(f"{self.files.location} lacks the rows of {names}. Run extract with that data.")

    def _restored_table(self, manifest: Manifest, number: int, rows: Sequence[Row]) -> Table:
        source = manifest.sources[number]
        if number not in self._tables:
            self.part_tokens = source.part_tokens
            earlier = replace(manifest, sources=manifest.sources[:number])
            if self._with_source(earlier, rows, source.name, source.digest).sources[-1].table != source.table:
                raise UserError(
                    f"The rows of {source.name} now tokenise differently. "
                    f"Use transformers {manifest.versions['transformers']}, or choose another --out."
                )
        return self._tables[number]

    def _dump_statistics(self, statistics: dict[str, Statistics]) -> dict[str, bytes]:
        files = dump_text("tokenizer", self.renderer.encoder.to_str())
        for site, pair in statistics.items():
            for name, tensor in pair._asdict().items():
                files |= dump_array(f"{site}/{name}", tensor.numpy(), "layer", "hidden")
        return files

    def _parts(self, manifest: Manifest, names: set[str]) -> Iterator[Part]:
        part_units = units.part_units(manifest)
        for source in range(len(manifest.sources)):
            table = self._table(manifest, source)
            for number, rows in table.members().items():
                if part_units[number].name in names:
                    first_chunk = int(table["start"][rows[0]]) // manifest.chunk_tokens
                    ids = [table.records[row]["id"] for row in rows]
                    yield Part(part_units[number], first_chunk, ids, [table.tokens(row) for row in rows])

    def _record(self, manifest: Manifest, missing: set[str], workers: Workers) -> None:
        if not (parts := list(self._parts(manifest, missing))):
            return
        tokens = sum(part.tokens for part in parts)
        log.info(f"Extracting {len(parts)} of {manifest.total('parts')} parts: {tokens:,} tokens.")
        record = partial(self.recorder(manifest.contents).record, self.files.location, manifest)
        with progress("Extracting", tokens) as bar:
            if workers.is_cluster:
                for [part], _ in workers.map(record, ([part] for part in parts)):
                    bar.update(part.tokens)
            else:
                record(parts, bar.update)


def draw_sample(table: Table, seed: int) -> list[Tokens]:
    wanted = np.clip(table["length"].sum() * SAMPLE_SHARE, *SAMPLE_TOKENS)
    sample = []
    for row in np.random.default_rng([seed, 1]).permutation(len(table["length"])):
        tokens = table.tokens(row)
        stop = max(tokens.opening, tokens.shared) + SAMPLE_ROW_TOKENS
        # A shared system prompt would outweigh the rest, so it counts as opening here.
        sample.append(Tokens(tokens.ids[:stop], tokens.roles[:stop], max(tokens.opening, tokens.shared), tokens.shared))
        if (wanted := wanted - sample[-1].length) <= 0:
            break
    return sorted(sample, key=lambda tokens: (tokens.prefix, -tokens.length))


def remove_strays(files: Files, manifest: Manifest) -> None:
    """Delete our own half-written files, and those of a dropped append."""
    patterns = {
        r"(?:attn|mlp|resid)/(?:codes|scales)/c\.(\d+)[.\d]+": manifest.total("chunks"),
        r"parts/part-(\d+)\.json": manifest.total("parts"),
        r"parts/rows-(\d+)\.json": len(manifest.sources),
        r"rows/(\d+)/(?:\w+/)?(?:zarr\.json|c\.\d+)": len(manifest.sources),
    }
    for key, _ in list(files.entries()):
        beyond = any(
            (match := re.fullmatch(pattern, key)) and int(match[1]) >= end for pattern, end in patterns.items()
        )
        if beyond or key.endswith(PARTIAL):
            files.delete(key)
