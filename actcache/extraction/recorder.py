"""The model's side of an extraction. It runs in this process or on a worker."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from actcache.encodings import ENCODINGS, Statistics
from actcache.errors import UserError
from actcache.model.forward import Backbone, Forward
from actcache.model.identity import identify
from actcache.model.loading import load_model, weight_signature
from actcache.model.tokens import Tokens
from actcache.settings import ModelSpec
from actcache.storage.locations import open_files
from actcache.storage.manifest import Contents, Manifest
from actcache.storage.store import read_statistics
from actcache.storage.writer import Encoded, Part, PartWriter
from actcache.workers import on_release

# Tokens' worth of weight that a layer's typical variance gets in each feature's, so that none comes out near zero.
PRIOR_TOKENS = 4


class Calibration(NamedTuple):
    statistics: dict[str, Statistics]
    signature: str


_loaded: dict[tuple, Backbone] = {}
_forwards: dict[tuple, Forward] = {}


def release_model() -> None:
    if _loaded:
        _loaded.clear()
        _forwards.clear()
        gc.collect()
        torch.cuda.empty_cache()


on_release(release_model)


@contextmanager
def _explaining_memory() -> Iterator[None]:
    """For what a smaller batch cannot help: the chunks being filled, and the statistics."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError("Out of GPU memory. Lower --batch-tokens or use --device spread, and run it again.") from error


@dataclass(frozen=True)
class Recorder:
    spec: ModelSpec
    contents: Contents
    batch_tokens: int | None = None

    def backbone(self) -> Backbone:
        """This process's one model, loaded on first use."""
        identity = self.contents.model
        spec = replace(self.spec, revision=identity.revision, dtype=self.contents.dtype)
        if (key := (spec, identity.weights, identity.adapter)) not in _loaded:
            release_model()
            if changes := self.contents.changes(replace(self.contents, model=identify(spec))):
                raise UserError(f"A worker sees other model files: {'; '.join(changes)}. Give all the same copy.")
            _loaded[key] = Backbone(load_model(spec))
        return _loaded[key]

    @_explaining_memory()
    def calibrate(self, sample: Sequence[Tokens]) -> Calibration:
        """Each feature's mean and deviation over the sample."""
        backbone, sites = self.backbone(), self.contents.sites
        forward = Forward(backbone, sites, self.contents.layers, lambda _site, _layer, acts: (acts,), self.batch_tokens)
        sums: Tensor = torch.zeros(())
        count, origin_SLH = 0, None
        for tokens, pieces in zip(sample, forward.run(sample), strict=True):
            # Position 0 holds values thousands of times the usual size.
            acts_SLTH = torch.cat([acts for (acts,) in pieces], 2)[
                :, :, int(tokens.opening == 0 < tokens.length - 1) :
            ].float()
            origin_SLH = acts_SLTH.mean(2) if origin_SLH is None else origin_SLH  # keeps float32 sums accurate
            acts_SLTH = acts_SLTH - origin_SLH[:, :, None]
            sums, count = sums + torch.stack([acts_SLTH.sum(2), acts_SLTH.square_().sum(2)]), count + acts_SLTH.shape[2]
        if origin_SLH is None or not sums.isfinite().all():
            raise UserError("The model gives non-finite activations. Check its weights, or try --dtype float32.")
        shift_SLH, square_SLH = sums.cpu() / count
        mean_SLH, variance_SLH = origin_SLH.cpu() + shift_SLH, (square_SLH - shift_SLH**2).clamp(min=0)
        typical_SL1 = variance_SLH.median(-1, keepdim=True).values
        variance_SLH = (count * variance_SLH + PRIOR_TOKENS * typical_SL1) / (count + PRIOR_TOKENS)
        deviation_SLH = torch.where(typical_SL1 > 1e-20, variance_SLH.sqrt(), 1.0)
        statistics = dict(zip(sites, map(Statistics, mean_SLH, deviation_SLH), strict=True))
        return Calibration(statistics, weight_signature(backbone.model))

    def forward(self, location: str, manifest: Manifest) -> Forward:
        """Kept between calls, for the sake of its shared prefixes."""
        backbone, contents = self.backbone(), self.contents
        if (key := (self, manifest.statistics)) not in _forwards:
            encoding, device = ENCODINGS[contents.encoding], backbone.model.device
            affines: dict[tuple[str, int], tuple[Tensor, ...]] = {}
            for site in contents.sites:
                mean_LH, deviation_LH = read_statistics(open_files(location), manifest, site)
                affine_L2H = torch.stack([-mean_LH / deviation_LH, 1 / deviation_LH], 1).to(device)
                affines |= {
                    (site, layer): tuple(affine) for layer, affine in zip(contents.layers, affine_L2H, strict=True)
                }

            def encode(site: str, layer: int, acts: Tensor) -> tuple[Tensor, Tensor]:
                return encoding.encode(acts, *affines[site, layer])

            _forwards.clear()
            _forwards[key] = Forward(backbone, contents.sites, contents.layers, encode, self.batch_tokens)
        return _forwards[key]

    @_explaining_memory()
    def record(
        self, location: str, manifest: Manifest, parts: Iterable[Part], advance: Callable[[int], object] = int
    ) -> None:
        """Extract these parts and write them to the store."""
        forward = self.forward(location, manifest)
        with (
            torch.inference_mode(),
            PartWriter(open_files(location), self.contents.sites, manifest.chunk_tokens) as writer,
        ):
            for part in parts:
                pieces = (Encoded(*piece) for pieces in forward.run(part.exchanges) for piece in pieces)
                writer.write(part, pieces, advance)
