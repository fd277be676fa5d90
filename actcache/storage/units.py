"""Groups of files that count only once their marker is written. The marker lists each file's size and checksum."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import google_crc32c

from actcache.errors import DamagedStoreError
from actcache.storage.files import Entry, Files
from actcache.storage.manifest import Manifest, damaged
from actcache.support.seals import digest, parse, seal, unseal

Receipt = list[int]  # size, checksum
Marker = dict[str, Receipt]

# The CRC of any bytes followed by their own CRC.
_CRC_RESIDUE = 0x48674BC7


def receipt(data: bytes) -> Receipt:
    checksum = google_crc32c.value(data)
    # A chunk ends in its own CRC, which says which chunk it is where the residue cannot.
    return [len(data), int.from_bytes(data[-4:], "little") if checksum == _CRC_RESIDUE else checksum]


@dataclass(frozen=True)
class Unit:
    name: str
    token: str  # ties the marker to the settings and data, so that a stale or foreign one does not count

    @property
    def key(self) -> str:
        return f"parts/{self.name}.json"

    def commit(self, files: Files, marker: Marker) -> None:
        files.sync(marker)
        files.write(self.key, json.dumps(seal({"token": self.token, "files": marker}), sort_keys=True).encode())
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

    def reader(self, files: Files) -> Callable[[str], bytes]:
        marker = self.marker(files)
        return lambda key: checked(files, key, files.read(key), marker)

    def is_intact(self, files: Files, entries: dict[str, Entry] | None = None) -> bool:
        """Check every file. Given a listing, trust those of the right size that are older than the marker."""
        if entries is not None and self.key not in entries:
            return False
        try:
            marker = self.marker(files)
            for key, (size, _) in marker.items():
                entry = entries and entries.get(key)
                if not (entries and entry and entry.size == size and entry.modified <= entries[self.key].modified):
                    checked(files, key, files.read(key), marker)
        except DamagedStoreError:
            return False
        return True


def checked(files: Files, key: str, data: bytes | None, marker: Marker) -> bytes:
    if data is None:
        raise damaged(files, key, "is missing")
    if receipt(data) != marker.get(key):
        raise damaged(files, key, "does not match its checksum")
    return data


def layout_unit(manifest: Manifest) -> Unit:
    return Unit("layout", digest("layout", manifest.contents.digest, manifest.total("chunks")))


def statistics_unit(manifest: Manifest) -> Unit:
    return Unit("statistics", digest("statistics", manifest.contents.digest, manifest.statistics))


def rows_unit(manifest: Manifest, source: int) -> Unit:
    return Unit(
        f"rows-{source}", digest("rows", source, manifest.sources[source].digest, manifest.sources[source].table)
    )


def part_units(manifest: Manifest) -> list[Unit]:
    units: list[Unit] = []
    for source in manifest.sources:
        basis = digest(manifest.contents.digest, manifest.statistics, source.table)
        units += [Unit(f"part-{part}", f"{basis}-{part}") for part in range(len(units), len(units) + source.parts)]
    return units


def index_units(manifest: Manifest) -> list[Unit]:
    """Every unit but the parts."""
    rows = [rows_unit(manifest, source) for source in range(len(manifest.sources))]
    return [layout_unit(manifest), statistics_unit(manifest), *rows]
