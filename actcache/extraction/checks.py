"""What `extract` refuses, and why."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from actcache.encodings import ENCODINGS
from actcache.errors import UserError
from actcache.extraction.settings import ExtractSettings
from actcache.model.record import RENDERING
from actcache.model.tokens import Tokens
from actcache.storage.contents import Contents
from actcache.storage.data_file import DataFile
from actcache.storage.files import Files
from actcache.storage.manifest import Manifest
from actcache.storage.store import Store
from actcache.storage.table import RowTable
from actcache.support.terminal import log

if TYPE_CHECKING:
    from actcache.model.rendering import Renderer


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
