"""The files that depend on the model alone: each site's frame, the reference and the tokenizer."""

import hashlib
from collections.abc import Mapping

import torch

from actcache.encodings import Frame, signs_of
from actcache.model.reference import Reference
from actcache.storage.arrays import GROUP, Read, dump_array, load_array
from actcache.storage.manifest import Manifest
from actcache.support.seals import digest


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
