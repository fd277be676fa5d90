"""The files of a site: its chunks of codes and scales, its frame and its reference.

A chunk's codes are one zarr shard: a compressed piece for each layer, then an index of the pieces. Format 1 has a file
for each layer instead. Shapes: T tokens, L layers, B stored width.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from actcache.encodings import Frame, signs_of
from actcache.model.reference import Reference
from actcache.storage.arrays import GROUP, Read, chunk_key, decompress, dump_array, load_array, metadata, with_checksum
from actcache.storage.files import Files
from actcache.storage.manifest import Manifest
from actcache.storage.markers import Marker, read_checked, read_pieces
from actcache.support.seals import digest

Buffer = np.ndarray | torch.Tensor


def codes_key(site: str, chunk: int, layer_index: int = 0) -> str:
    return chunk_key(f"{site}/codes", chunk, layer_index, 0)


def scales_key(site: str, chunk: int) -> str:
    return chunk_key(f"{site}/scales", chunk, 0)


def chunk_tokens_for(features: int) -> int:
    """The tokens in a chunk: a power of two that gives a site's chunk at most 128 Mi values, within bounds."""
    fitting = 2 ** int(np.log2(2**27 / features))
    return int(np.clip(fitting, 256, 4096))


def shard_pieces(layers: list[bytes]) -> list[bytes]:
    """The pieces of the file that holds a chunk's compressed layers."""
    sizes = np.array([len(layer) for layer in layers])
    starts = np.cumsum(sizes) - sizes
    index = np.stack([starts, sizes], axis=1).astype("<u8").tobytes()
    return [*layers, with_checksum(index)]


def dump_layout(manifest: Manifest) -> dict[str, bytes]:
    """The groups, and the metadata of the arrays that the parts fill."""
    layers = len(manifest.contents.layers)
    step = manifest.chunk_tokens
    tokens = manifest.total("chunks") * step
    codes = metadata(
        shape=(tokens, layers, manifest.width),
        chunks=(step, 1, manifest.width),
        shards=(step, layers, manifest.width),
        dtype="uint16" if manifest.bits == 16 else "int8",
        dimensions=("token", "layer", "code"),
    )
    scales = metadata(shape=(tokens, layers), chunks=(step, layers), dtype="float32", dimensions=("token", "layer"))
    files = {"parts/zarr.json": GROUP, "rows/zarr.json": GROUP}
    for site in manifest.contents.sites:
        files[f"{site}/zarr.json"] = GROUP
        files[f"{site}/codes/zarr.json"] = codes
        files[f"{site}/scales/zarr.json"] = scales
        files |= dump_array(f"{site}/layer", np.array(manifest.contents.layers), "layer")
    return files


@dataclass(frozen=True)
class PackedChunk:
    """Some layers of one site and chunk, read and checked but still compressed. Any thread may decode it."""

    layers: Sequence[bytes | memoryview]
    scales: bytes  # of all the store's layers
    scales_shape: tuple[int, int]
    indices: list[int]  # the places of `layers` among the store's

    @staticmethod
    def fetch(
        files: Files, manifest: Manifest, marker: Marker, site: str, chunk: int, indices: Sequence[int]
    ) -> "PackedChunk":
        count = len(manifest.contents.layers)
        layers: Sequence[bytes | memoryview]
        if manifest.is_sharded:
            # The index is read too, so that a shard which was cut short is noticed whatever the layers.
            layers = read_pieces(files, codes_key(site, chunk), marker, [*indices, count])[:-1]
        else:
            layers = [read_checked(files, codes_key(site, chunk, index), marker) for index in indices]
        scales = read_checked(files, scales_key(site, chunk), marker)
        return PackedChunk(layers, scales, scales_shape=(manifest.chunk_tokens, count), indices=list(indices))

    @property
    def nbytes(self) -> int:
        return len(self.scales) + sum(len(layer) for layer in self.layers)

    def decode(self, codes_LTB: Buffer, scales_TL: Buffer) -> None:
        """Fill the caller's arrays or CPU tensors. Each layer of the codes must be contiguous."""
        for layer, codes_TB in zip(self.layers, _as_bytes(codes_LTB), strict=True):
            decompress(layer, codes_TB)
        all_scales_TL = decompress(self.scales, np.empty(self.scales_shape, np.float32))
        np.asarray(scales_TL)[:] = all_scales_TL[:, self.indices]


def _as_bytes(buffer: Buffer) -> np.ndarray:
    """NumPy has no bfloat16."""
    return buffer if isinstance(buffer, np.ndarray) else buffer.view(torch.uint8).numpy()


def frames_digest(frames: Mapping[str, Frame]) -> str:
    hasher = hashlib.sha256()
    for frame in frames.values():
        hasher.update(frame.mean.numpy().tobytes())
        hasher.update(frame.deviation.numpy().tobytes())
    return digest(hasher.hexdigest())


def dump_frames(frames: Mapping[str, Frame]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for site, frame in frames.items():
        files |= dump_array(f"{site}/mean", frame.mean.numpy(), "layer", "hidden")
        files |= dump_array(f"{site}/deviation", frame.deviation.numpy(), "layer", "hidden")
        if frame.rank is not None:  # for readers without actcache, which itself works them out
            files |= dump_array(f"{site}/signs", frame.signs.numpy(), "layer", "hidden")
            files |= dump_array(f"{site}/directions", frame.directions.numpy(), "hidden", "direction")
    return files


def load_frame(manifest: Manifest, site: str, read: Read) -> Frame:
    return Frame(
        mean=torch.from_numpy(load_array(f"{site}/mean", read)),
        deviation=torch.from_numpy(load_array(f"{site}/deviation", read)),
        signs=signs_of(site, manifest.contents.layers, manifest.hidden),
        rank=manifest.contents.rank,
    )


def dump_reference(reference: Reference) -> dict[str, bytes]:
    files = {"reference/zarr.json": GROUP}
    files |= dump_array("reference/token_ids", reference.ids, "token")
    for site, acts_TLH in reference.activations.items():
        files |= dump_array(f"reference/{site}", acts_TLH.numpy(), "token", "layer", "hidden")
    return files


def load_reference(manifest: Manifest, read: Read) -> Reference:
    activations = {site: torch.from_numpy(load_array(f"reference/{site}", read)) for site in manifest.contents.sites}
    return Reference(ids=load_array("reference/token_ids", read), activations=activations)
