"""Units: groups of files that count only once their marker is written.

A marker holds a receipt for each file: the size and checksum of each of its pieces, one after another. A shard has
several pieces, which can be read and checked alone. Any other file is one piece.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import google_crc32c

from actcache.errors import DamagedStoreError
from actcache.storage.arrays import Read
from actcache.storage.files import ByteRange, Entry, Files
from actcache.storage.manifest import Manifest, damaged
from actcache.support.seals import digest, parse, seal, unseal

Receipt = list[int]
Marker = dict[str, Receipt]

# The CRC of any bytes followed by their own CRC.
_CRC_RESIDUE = 0x48674BC7


def receipt(piece: bytes | memoryview) -> Receipt:
    checksum = google_crc32c.value(piece)
    if checksum == _CRC_RESIDUE:
        # A chunk ends in its own CRC, which says which chunk it is where the residue cannot.
        checksum = int.from_bytes(piece[-4:], "little")
    return [len(piece), checksum]


def read_checked(files: Files, key: str, marker: Marker) -> bytes:
    """A file of one piece."""
    data = files.read(key)
    if data is None:
        raise damaged(files, key, "is missing")
    if receipt(data) != marker.get(key):
        raise damaged(files, key, "does not match its checksum")
    return data


def read_pieces(files: Files, key: str, marker: Marker, numbers: Sequence[int]) -> list[memoryview]:
    """Some pieces of a file."""
    sizes = marker[key][::2]
    bounds = [0, *accumulate(sizes)]
    bounds[-1] += 1  # if the file has grown, its last piece comes back too long
    pieces = files.read_ranges(key, [ByteRange(bounds[number], bounds[number + 1]) for number in numbers])
    if pieces is None:
        raise damaged(files, key, "is missing")
    for number, piece in zip(numbers, pieces, strict=True):
        if receipt(piece) != marker[key][2 * number : 2 * number + 2]:
            raise damaged(files, key, "does not match its checksum")
    return pieces


@dataclass(frozen=True)
class Unit:
    name: str
    token: str  # ties the marker to the settings and data, so that a stale or foreign one does not count

    @property
    def key(self) -> str:
        return f"parts/{self.name}.json"

    def commit(self, files: Files, marker: Marker) -> None:
        """Write the marker, once the files that it lists would survive a power cut."""
        files.sync(marker)
        content = seal({"token": self.token, "files": marker})
        files.write(self.key, json.dumps(content, sort_keys=True).encode())
        files.sync([self.key])

    def write(self, files: Files, contents: dict[str, bytes]) -> None:
        for key, data in contents.items():
            files.write(key, data)
        self.commit(files, {key: receipt(data) for key, data in contents.items()})

    def marker(self, files: Files) -> Marker:
        content = unseal(parse(files.read(self.key)))
        if content is None or content.get("token") != self.token:
            raise damaged(files, self.key, "is missing or altered")
        return content["files"]

    def reader(self, files: Files) -> Read:
        return partial(read_checked, files, marker=self.marker(files))

    def is_intact(self, files: Files, entries: dict[str, Entry] | None = None) -> bool:
        """Check every file. Given a listing, trust those of the right size that are older than the marker."""
        if entries is not None and self.key not in entries:
            return False
        try:
            marker = self.marker(files)
            for key, expected in marker.items():
                sizes = expected[::2]
                if entries is None or not self._looks_untouched(key, sum(sizes), entries):
                    read_pieces(files, key, marker, range(len(sizes)))
        except DamagedStoreError:
            return False
        return True

    def _looks_untouched(self, key: str, size: int, entries: dict[str, Entry]) -> bool:
        return key in entries and entries[key].size == size and entries[key].modified <= entries[self.key].modified


def layout_unit(manifest: Manifest) -> Unit:
    return Unit("layout", digest("layout", manifest.contents.digest, manifest.total("chunks")))


def statistics_unit(manifest: Manifest) -> Unit:
    """What depends on the model alone: the frames, the reference and the tokenizer."""
    return Unit("statistics", digest("statistics", manifest.contents.digest, manifest.statistics))


def rows_unit(manifest: Manifest, number: int) -> Unit:
    source = manifest.sources[number]
    return Unit(f"rows-{number}", digest("rows", number, source.digest, source.table))


def labels_unit(manifest: Manifest, number: int) -> Unit:
    """The unit that holds a source's labels and columns now."""
    source = manifest.sources[number]
    if source.labels is None:
        return rows_unit(manifest, number)
    name = f"staged-{number}" if source.staged else f"labels-{number}"
    return Unit(name, digest("labels", number, source.labels))


def table_units(manifest: Manifest, number: int) -> list[Unit]:
    """The units that only a source's own rows can give. Format 1 has one for both tables."""
    return list(dict.fromkeys([rows_unit(manifest, number), labels_unit(manifest, number)]))


def part_units(manifest: Manifest) -> list[Unit]:
    units: list[Unit] = []
    for source in manifest.sources:
        basis = digest(manifest.contents.digest, manifest.statistics, source.table)
        for part in range(len(units), len(units) + source.parts):
            units.append(Unit(f"part-{part}", f"{basis}-{part}"))
    return units


def index_units(manifest: Manifest) -> list[Unit]:
    """Every unit but the parts."""
    units = [layout_unit(manifest), statistics_unit(manifest)]
    for number in range(len(manifest.sources)):
        units += table_units(manifest, number)
    return units
