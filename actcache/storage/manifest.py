"""The store's description of itself: all that determines its values. It is the root group's attribute."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from actcache.errors import DamagedStoreError, UserError
from actcache.model.record import ModelIdentity
from actcache.settings import layers_text
from actcache.storage.files import Files
from actcache.support.seals import digest, parse, seal, unseal

FORMAT_VERSION = 1
ROOT, SPARE = "zarr.json", "parts/manifest.json"
_GROUP = {"zarr_format": 3, "node_type": "group"}


@dataclass(frozen=True)
class Contents:
    """What the user asked for. A store resumes only if all of it is unchanged."""

    model: ModelIdentity
    sites: tuple[str, ...]
    layers: tuple[int, ...]
    encoding: str
    dtype: str
    max_tokens: int | None
    too_long: str | None
    seed: int

    def described(self) -> dict[str, tuple[Any, str]]:
        """Each setting's value, and that value in words."""
        model = self.model
        plain = {"encoding": self.encoding, "dtype": self.dtype, "seed": self.seed}
        plain |= {"max-tokens": self.max_tokens, "too-long": self.too_long}
        return {
            "model revision": (model.weights, f"{model.name} ({model.weights[:8]})"),
            "template or tokenizer": (model.template, model.template[:8]),
            "adapter": (model.adapter, f"{model.adapter_name} ({model.adapter[:8]})" if model.adapter else "none"),
            "sites": (self.sites, ",".join(self.sites)),
            "layers": (self.layers, layers_text(self.layers)),
            **{name: (value, str(value)) for name, value in plain.items()},
        }

    @property
    def digest(self) -> str:
        return digest([value for value, _ in self.described().values()])

    def changes(self, new: "Contents") -> list[str]:
        old = self.described()
        return [
            f"{name} (was {old[name][1]}, now {text})"
            for name, (value, text) in new.described().items()
            if value != old[name][0]
        ]


@dataclass(frozen=True)
class Source:
    """One data file of the store. Its parts and chunks follow those of the file before it."""

    name: str
    digest: str  # of its rows
    table: str  # digest of its token ids and their places
    rows: int
    tokens: int
    positives: int
    negatives: int
    truncated: int
    part_tokens: int | None  # as the user chose it
    parts: int
    chunks: int
    finished: bool = False


@dataclass(frozen=True)
class Manifest:
    contents: Contents
    hidden: int
    bits: int
    chunk_tokens: int
    signature: str  # of the weights as loaded, for the live monitor
    statistics: str  # digest
    sources: tuple[Source, ...]
    versions: dict[str, str]

    @property
    def finished(self) -> bool:
        return all(source.finished for source in self.sources)

    def total(self, field: str) -> int:
        return sum(getattr(source, field) for source in self.sources)

    def write(self, files: Files) -> None:
        attributes = {"actcache": seal({"format_version": FORMAT_VERSION, **asdict(self)})}
        data = json.dumps(_GROUP | {"attributes": attributes}, indent=1).encode()
        for key in (SPARE, ROOT):
            files.write(key, data)
            files.sync([key])

    @staticmethod
    def read(files: Files, key: str = ROOT) -> "Manifest | None":
        """The manifest, or None if the file is missing or damaged."""
        try:
            group = parse(files.read(key))
            content = unseal(group["attributes"]["actcache"])
        except (KeyError, TypeError):
            return None
        if content is None:
            return None
        if (version := content.pop("format_version")) > FORMAT_VERSION:
            raise UserError(
                f"{files.location} has store format {version}, and this actcache reads up to {FORMAT_VERSION}. "
                "Upgrade actcache."
            )
        if not group.items() >= _GROUP.items():  # outside the seal, but plain zarr needs it
            return None
        contents = content["contents"]
        contents |= {"model": ModelIdentity(**contents["model"])}
        contents |= {name: tuple(contents[name]) for name in ("sites", "layers")}
        sources = tuple(Source(**source) for source in content["sources"])
        content.update(contents=Contents(**contents), sources=sources)
        return Manifest(**content)

    @staticmethod
    def require(files: Files) -> "Manifest":
        if manifest := Manifest.read(files):
            return manifest
        if Manifest.read(files, SPARE):
            raise damaged(files, ROOT, "is missing or altered")
        raise UserError(
            f"{files.location} is not an actcache store. Check the path, or make one with actcache extract."
        )


def damaged(files: Files, key: str, fault: str) -> DamagedStoreError:
    return DamagedStoreError(
        f"The store {files.location} is damaged: {key} {fault}. "
        "Run actcache verify on it, then the same actcache extract command, which mends the damaged parts."
    )
