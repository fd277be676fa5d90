"""The store's description of itself: all that determines its values. It is the root group's attribute."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from actcache.errors import DamagedStoreError, UserError
from actcache.model.record import ModelIdentity, Sampling, same_adapter, same_model
from actcache.settings import layers_text
from actcache.storage.files import LOCK, Files
from actcache.support.atomic import PARTIAL
from actcache.support.seals import digest, parse, seal, unseal

FORMAT_VERSION = 2
ROOT = "zarr.json"
SPARE = "parts/manifest.json"
_GROUP = {"zarr_format": 3, "node_type": "group"}


@dataclass(frozen=True, kw_only=True)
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
    rank: int | None = None
    template_options: dict[str, Any] | None = None
    reply: Sampling | None = None

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Contents":
        typed: dict[str, Any] = {
            "model": ModelIdentity(**fields["model"]),
            "sites": tuple(fields["sites"]),
            "layers": tuple(fields["layers"]),
            "reply": Sampling(**fields["reply"]) if fields.get("reply") else None,
        }
        return Contents(**fields | typed)

    @property
    def digest(self) -> str:
        model = self.model
        values: list[Any] = [model.weights, model.template, model.adapter, self.sites, self.layers]
        values += [self.encoding, self.dtype, self.seed, self.max_tokens, self.too_long]
        if model.content is not None:  # the markers of format 1 hold the digest of the values above alone
            values += [model.content, model.adapter_content, self.rank, self.template_options]
            values.append(asdict(self.reply) if self.reply else None)
        return digest(values)

    def changes(self, new: "Contents") -> list[str]:
        """Each setting that differs, in words."""
        changes = []
        if not same_model(self.model, new.model):
            changes.append(_change("model revision", _model_text(self.model), _model_text(new.model)))
        if self.model.template != new.model.template:
            changes.append(_change("template or tokenizer", self.model.template[:8], new.model.template[:8]))
        if not same_adapter(self.model, new.model):
            changes.append(_change("adapter", _adapter_text(self.model), _adapter_text(new.model)))
        new_texts = new._texts()
        for name, text in self._texts().items():
            if text != new_texts[name]:
                changes.append(_change(name, text, new_texts[name]))
        return changes

    def _texts(self) -> dict[str, str]:
        reply = asdict(self.reply) if self.reply else {}
        values = {
            "sites": ",".join(self.sites),
            "layers": layers_text(self.layers),
            "encoding": self.encoding,
            "rank": self.rank,
            "dtype": self.dtype,
            "seed": self.seed,
            "max-tokens": self.max_tokens,
            "too-long": self.too_long,
            "template-option": options_text(self.template_options) or None,
            "reply": reply.get("max_tokens"),
            "temperature": reply.get("temperature"),
            "top-p": reply.get("top_p"),
            "top-k": reply.get("top_k"),
        }
        return {name: "none" if value is None else str(value) for name, value in values.items()}


def options_text(options: dict[str, Any] | None) -> str:
    return ", ".join(f"{name}={json.dumps(value)}" for name, value in sorted((options or {}).items()))


def _change(name: str, old: str, new: str) -> str:
    return f"{name} (was {old}, now {new})"


def _model_text(model: ModelIdentity) -> str:
    return f"{model.name} ({(model.content or model.weights)[:8]})"


def _adapter_text(model: ModelIdentity) -> str:
    if model.adapter is None:
        return "none"
    return f"{model.adapter_name} ({(model.adapter_content or model.adapter)[:8]})"


@dataclass(frozen=True, kw_only=True)
class Source:
    """One data file of the store. Its parts and chunks follow those of the file before it."""

    name: str
    digest: str  # of the file as it was first given, labels and all
    rows: int
    part_tokens: int | None  # as the user chose it
    options: dict[str, str] = field(default_factory=dict)  # the columns that the user named for its text and ids
    finished: bool = False

    # Of its tokens, which are known only once any replies are written.
    table: str = ""  # digest of the token ids and their places
    tokens: int = 0
    truncated: int = 0
    parts: int = 0
    chunks: int = 0
    rendering: int = 1  # the version of the code that turned its rows into tokens
    text_forms: int | None = None  # rows that were rewritten to suit the chat template
    conversations: str | None = None  # digest of what the model reads, in any order; format 1 did not keep this
    unlabelled_table: str | None = None  # set where release 0.2 relabelled a table of format 1

    # Of its labels and columns.
    positives: int = 0
    negatives: int = 0
    labels: str | None = None  # their digest; None while they are as format 1 wrote them
    label_column: str | None = None
    staged: bool = False  # they are in a temporary place, while those in the usual one are replaced
    last_given: str | None = None  # digest of the file that `extract` last took them from, if not the first

    @property
    def has_table_of_format_1(self) -> bool:
        return self.labels is None or self.unlabelled_table is not None


@dataclass(frozen=True, kw_only=True)
class Manifest:
    contents: Contents
    hidden: int
    bits: int
    chunk_tokens: int
    versions: dict[str, str]
    statistics: str = ""  # digest of the frames
    sources: tuple[Source, ...] = ()
    signature: str = ""  # of the weights as loaded
    layout: int = 1  # the format of the frames and chunks
    sampling: Sampling | None = None  # `contents.reply`, with the model's defaults filled in

    @property
    def finished(self) -> bool:
        return all(source.finished for source in self.sources)

    @property
    def format_version(self) -> int:
        """Release 0.2 left stores with tables of format 1 and chunks of format 2. They count as format 1."""
        return 1 if any(source.has_table_of_format_1 for source in self.sources) else FORMAT_VERSION

    @property
    def is_sharded(self) -> bool:
        return self.layout > 1

    @property
    def frame_depends_on_rows(self) -> bool:
        """Format 1 measured its frame on its own rows. Integer codes are rounded in that frame, and so betray it."""
        return self.layout == 1 and self.bits < 16

    @property
    def width(self) -> int:
        """Stored elements for one token and layer. An element of `int4` holds two codes."""
        coordinates = self.contents.rank or self.hidden
        return coordinates * min(self.bits, 8) // 8

    def total(self, name: str) -> int:
        return sum(getattr(source, name) for source in self.sources)

    def with_source(self, number: int, **changes: Any) -> "Manifest":
        sources = list(self.sources)
        sources[number] = replace(sources[number], **changes)
        return replace(self, sources=tuple(sources))

    def with_finished(self, finished: bool) -> "Manifest":
        return replace(self, sources=tuple(replace(source, finished=finished) for source in self.sources))

    def first_sources(self, count: int) -> "Manifest":
        return replace(self, sources=self.sources[:count])

    def without_unfinished(self) -> "Manifest":
        """The store as it was before an append that has not finished."""
        return self.first_sources(sum(source.finished for source in self.sources))

    def write(self, files: Files) -> None:
        attributes = {"actcache": seal({"format_version": FORMAT_VERSION, **asdict(self)})}
        data = json.dumps(_GROUP | {"attributes": attributes}, indent=1).encode()
        for key in (SPARE, ROOT):
            files.write(key, data)
            files.sync([key])

    @staticmethod
    def read(files: Files, key: str = ROOT) -> "Manifest | None":
        """The manifest, or None if the file is missing or damaged."""
        group = parse(files.read(key))
        try:
            fields = unseal(group["attributes"]["actcache"])
        except (KeyError, TypeError):
            return None
        if fields is None:
            return None
        version = fields.pop("format_version")
        if version > FORMAT_VERSION:
            raise UserError(
                f"{files.location} has store format {version}, and this actcache reads up to {FORMAT_VERSION}. "
                "Upgrade actcache."
            )
        if not group.items() >= _GROUP.items():  # outside the seal, but plain zarr needs it
            return None
        fields["contents"] = Contents.from_json(fields["contents"])
        fields["sources"] = tuple(Source(**source) for source in fields["sources"])
        fields["sampling"] = Sampling(**fields["sampling"]) if fields.get("sampling") else None
        return Manifest(**fields)

    @staticmethod
    def find(files: Files) -> "Manifest | None":
        """The manifest or its spare, or None for an empty place. Anything else there is not ours to touch."""
        manifest = Manifest.read(files) or Manifest.read(files, SPARE)
        if manifest is None and any(key != LOCK and not key.endswith(PARTIAL) for key, _ in files.entries()):
            raise UserError(
                f"{files.location} holds other files and is not an actcache store. Choose a new or empty --out."
            )
        return manifest

    @staticmethod
    def require(files: Files) -> "Manifest":
        manifest = Manifest.read(files)
        if manifest is not None:
            return manifest
        if Manifest.read(files, SPARE):
            raise damaged(files, ROOT, "is missing or altered")
        raise UserError(
            f"{files.location} is not an actcache store. Check the path, or make one with actcache extract."
        )

    @staticmethod
    def require_either(files: Files) -> "Manifest":
        """The manifest or its spare, for a call that checks or mends the store."""
        return Manifest.read(files) or Manifest.read(files, SPARE) or Manifest.require(files)

    def require_finished(self, files: Files) -> None:
        if self.finished:
            return
        if self._waits_for_upgrade:
            remedy = "Run actcache upgrade on it"
        else:
            remedy = f"Run the same actcache extract command on {self.sources[-1].name} again"
        raise UserError(f"The store {files.location} is unfinished. {remedy} to finish it.")

    def require_writable(self, files: Files) -> None:
        if self._waits_for_upgrade:
            raise UserError(
                f"{files.location} is a store of format 1, which is read-only. Run actcache upgrade on it, and then "
                "this command again."
            )

    @property
    def is_being_upgraded(self) -> bool:
        """Only an upgrade writes a first source that lacks its conversations."""
        first = self.sources[0]
        return self.format_version > 1 and first.conversations is None and not first.finished

    @property
    def _waits_for_upgrade(self) -> bool:
        return self.format_version == 1 or self.is_being_upgraded


def damaged(files: Files, key: str, fault: str) -> DamagedStoreError:
    return DamagedStoreError(
        f"The store {files.location} is damaged: {key} {fault}. "
        "Run actcache verify on it, then the same actcache extract command, which mends the damaged parts."
    )
