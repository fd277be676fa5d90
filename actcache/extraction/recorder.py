"""The model's side of an extraction. It runs in this process or on a worker. Shapes: T tokens, H hidden."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actcache.encodings import ENCODINGS, Encoder, Frame, deviation_of, signs_of
from actcache.errors import UserError
from actcache.model.checkpoint import Checkpoint, load_checkpoint
from actcache.model.forward import Backbone, Forward
from actcache.model.identity import identify
from actcache.model.loading import load_model, weight_signature, without_adapter
from actcache.model.record import Sampling, sampling_used
from actcache.model.reference import Reference, reference_of
from actcache.model.replies import Prompt, write_replies
from actcache.model.tokens import Tokens
from actcache.settings import ModelSpec
from actcache.storage import markers
from actcache.storage.chunks import load_frame
from actcache.storage.locations import open_files
from actcache.storage.manifest import Contents, Manifest
from actcache.storage.memory import trim_heap
from actcache.storage.writer import Encoded, Part, PartWriter
from actcache.workers import on_release

# Rounding depends on a batch's shape, so the fixed text is batched alike whatever --batch-tokens is.
FIXED_BATCH_TOKENS = 1024


class _Moments:
    """The sums of one site and layer. Each is summed alone, so that its rounding does not depend on the others."""

    def __init__(self, first_TH: Tensor) -> None:
        self.origin_H = first_TH.float().mean(0)  # sums around it stay accurate in float32
        self.sum_H = torch.zeros_like(self.origin_H)
        self.squares_H = torch.zeros_like(self.origin_H)
        self.count = 0

    def add(self, acts_TH: Tensor) -> None:
        centred_TH = acts_TH.float() - self.origin_H
        self.sum_H += centred_TH.sum(0)
        self.squares_H += centred_TH.square_().sum(0)
        self.count += len(acts_TH)

    def mean(self) -> Tensor:
        return self.origin_H.cpu() + self.sum_H.cpu() / self.count

    def deviation(self) -> Tensor:
        if not self.squares_H.isfinite().all():
            raise UserError("The model gives non-finite activations. Check its weights, or try --dtype float32.")
        shift_H = self.sum_H.cpu() / self.count
        variance_H = (self.squares_H.cpu() / self.count - shift_H**2).clamp(min=0)
        return deviation_of(variance_H, self.count)


def measure_frames(backbone: Backbone, sample: Sequence[Tokens], contents: Contents) -> dict[str, Frame]:
    # Unshared, the frame is bit for bit that of earlier stores.
    sites, layers = contents.sites, contents.layers
    forward = Forward(backbone, sites, layers, lambda _, __, acts: (acts,), FIXED_BATCH_TOKENS, share=False)
    moments: dict[str, list[_Moments]] = {}
    for tokens, pieces in zip(sample, forward.run(sample), strict=True):
        acts_SLTH = torch.cat([piece[0] for piece in pieces], 2)
        if tokens.opening == 0 and tokens.length > 1:
            acts_SLTH = acts_SLTH[:, :, 1:]  # position 0 holds values thousands of times the usual size
        for site, acts_LTH in zip(contents.sites, acts_SLTH, strict=True):
            if site not in moments:
                moments[site] = [_Moments(acts_TH) for acts_TH in acts_LTH]
            for layer_moments, acts_TH in zip(moments[site], acts_LTH, strict=True):
                layer_moments.add(acts_TH)

    frames = {}
    for site, of_layers in moments.items():
        mean_LH = torch.stack([layer.mean() for layer in of_layers])
        frames[site] = Frame(
            mean=mean_LH,
            deviation=torch.stack([layer.deviation() for layer in of_layers]),
            signs=signs_of(site, contents.layers, mean_LH.shape[1]),
            rank=contents.rank,
        )
    return frames


class ModelStatistics(NamedTuple):
    """What a store records of its model, besides the activations."""

    frames: dict[str, Frame]
    reference: Reference
    signature: str = ""
    sampling: Sampling | None = None


class WrittenReply(NamedTuple):
    ids: list[int]
    cut: bool  # it reached its limit without ending


@dataclass
class _Loaded:
    """This process's one model, and what is worth keeping between tasks."""

    backbone: Backbone
    checkpoint: Checkpoint
    frames: dict[tuple, dict[str, Frame]] = field(default_factory=dict)
    forwards: dict[tuple, Forward] = field(default_factory=dict)  # for the sake of their shared prefixes


_loaded: dict[tuple, _Loaded] = {}


def release_model() -> None:
    if _loaded:
        _loaded.clear()
        gc.collect()
        torch.cuda.empty_cache()
        trim_heap()


on_release(release_model)


@contextmanager
def _explaining_memory() -> Iterator[None]:
    """For what a smaller batch cannot help: the chunks being filled, and the frames."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "Out of GPU memory. Run it again with --device spread. "
            "actcache extract needs less with a lower --batch-tokens."
        ) from error


@dataclass(frozen=True)
class Recorder:
    spec: ModelSpec
    contents: Contents
    batch_tokens: int | None = None

    def _load(self) -> _Loaded:
        identity = self.contents.model
        spec = replace(self.spec, dtype=self.contents.dtype)
        if spec.name == identity.name:  # a copy under another name has other commits
            spec = replace(spec, revision=identity.revision)
        key = (spec, identity.content or identity.weights, identity.adapter_content or identity.adapter)
        if key not in _loaded:
            release_model()
            changes = self.contents.changes(replace(self.contents, model=identify(spec)))
            if changes:
                raise UserError(f"A worker sees other model files: {'; '.join(changes)}. Give all the same copy.")
            model = load_model(spec)
            checkpoint = load_checkpoint(spec)
            model.generation_config = checkpoint.generation_config
            _loaded[key] = _Loaded(Backbone(model), checkpoint)
        return _loaded[key]

    @_explaining_memory()
    def measure(self, reference_ids: np.ndarray, fixed_text: Sequence[Tokens]) -> ModelStatistics:
        """Any adapter is switched off, so that stores with and without one share their frame."""
        loaded = self._load()
        model = loaded.backbone.model
        contents = self.contents
        key = (contents.model.template, contents.sites, contents.layers, contents.rank)
        with without_adapter(model):
            if key not in loaded.frames:
                loaded.frames[key] = measure_frames(loaded.backbone, fixed_text, contents)
            reference = reference_of(model, reference_ids, contents.sites, contents.layers)
        return ModelStatistics(
            frames=loaded.frames[key],
            reference=reference,
            signature=weight_signature(model),
            sampling=sampling_used(contents.reply, model.generation_config) if contents.reply else None,
        )

    def reply(self, prompts: Mapping[str, Prompt]) -> Iterator[tuple[str, WrittenReply]]:
        """Each reply with its prompt's key, as they end."""
        loaded = self._load()
        keys = list(prompts)
        seed = self.contents.seed
        for number, ids in write_replies(loaded.backbone, loaded.checkpoint, list(prompts.values()), seed):
            yield keys[number], WrittenReply(ids=ids, cut=not loaded.checkpoint.has_ended(ids))
        trim_heap()

    def forward(self, location: str, manifest: Manifest) -> Forward:
        """The pass that gives codes and scales."""
        loaded = self._load()
        contents = self.contents
        key = (contents.digest, manifest.statistics, self.batch_tokens)
        if key not in loaded.forwards:
            read = markers.statistics_unit(manifest).reader(open_files(location))
            encoders = {}
            for site in contents.sites:
                frame = load_frame(manifest, site, read).to(loaded.backbone.model.device)
                encoders[site] = Encoder(ENCODINGS[contents.encoding], frame)

            def encode(site: str, layer: int, acts: Tensor) -> tuple[Tensor, Tensor]:
                return encoders[site].encode(contents.layers.index(layer), acts)

            loaded.forwards.clear()
            loaded.forwards[key] = Forward(loaded.backbone, contents.sites, contents.layers, encode, self.batch_tokens)
        return loaded.forwards[key]

    @_explaining_memory()
    def record(
        self, location: str, manifest: Manifest, parts: Iterable[Part], advance: Callable[[int], object] | None = None
    ) -> None:
        """Extract these parts and write them to the store."""
        forward = self.forward(location, manifest)
        with torch.inference_mode(), PartWriter(open_files(location), manifest) as writer:
            for part in parts:
                pieces = (Encoded(*piece) for exchange in forward.run(part.exchanges) for piece in exchange)
                writer.write(part, pieces, advance)
        trim_heap()
