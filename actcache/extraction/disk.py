"""The room that an extraction needs, and the files that it leaves behind."""

import math
import re
from collections.abc import Sequence
from statistics import fmean

from actcache.encodings import ENCODINGS
from actcache.errors import UserError
from actcache.storage.chunks import codes_keys
from actcache.storage.files import Files
from actcache.storage.manifest import Manifest
from actcache.storage.writer import Part
from actcache.support.atomic import PARTIAL
from actcache.support.terminal import size_text

MARGIN = 1.05  # for data that compresses less than is typical

_CHUNK = re.compile(r"(?:attn|mlp|resid)/(?:codes|scales)/c\.(?P<chunk>\d+)\.(?P<layer>\d+)(?:\.0)?")
_PART = re.compile(r"parts/part-(?P<part>\d+)\.json")
_SOURCE_MARKER = re.compile(r"parts/(?:rows|labels)-(?P<source>\d+)\.json")
_SOURCE_ARRAY = re.compile(r"rows/(?P<source>\d+)/(?:\w+/)?(?:zarr\.json|c(?:\.\d+)+)")
_STAGED = re.compile(r"parts/staged-(?P<source>\d+)(?:\.json|/\w+/(?:zarr\.json|c\.\d+))")
_REPLIES = re.compile(r"parts/replies-[0-9a-f]+\.json")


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


def remove_strays(files: Files, manifest: Manifest) -> None:
    """Delete the files that this code wrote and the manifest has no use for, such as those of a dropped append."""
    for key, _ in list(files.entries()):
        if _is_stray(key, manifest):
            files.delete(key)


def _is_stray(key: str, manifest: Manifest) -> bool:
    sources = manifest.sources
    if key.endswith(PARTIAL):
        return True
    if _REPLIES.fullmatch(key):
        return manifest.finished
    chunk = _CHUNK.fullmatch(key)
    if chunk:
        is_of_format_1 = manifest.is_sharded and int(chunk["layer"]) > 0
        return is_of_format_1 or int(chunk["chunk"]) >= manifest.total("chunks")
    part = _PART.fullmatch(key)
    if part:
        return int(part["part"]) >= manifest.total("parts")
    staged = _STAGED.fullmatch(key)
    if staged:
        return int(staged["source"]) >= len(sources) or not sources[int(staged["source"])].staged
    of_source = _SOURCE_MARKER.fullmatch(key) or _SOURCE_ARRAY.fullmatch(key)
    return of_source is not None and int(of_source["source"]) >= len(sources)
