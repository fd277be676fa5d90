"""A safetensors file with a JSON description, both under checksums."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from actcache import UserError
from actcache.support import parse, seal, unseal

FORMAT_VERSION = 2


class Contents(NamedTuple):
    tensors: dict[str, Tensor]
    described: dict[str, Any]


def checksum(tensors: dict[str, Tensor]) -> str:
    hasher = hashlib.blake2b(digest_size=12)
    for name, tensor in sorted(tensors.items()):
        dtype = str(tensor.dtype).removeprefix("torch.")
        hasher.update(f"{name} {tuple(tensor.shape)} {dtype}".encode())
        hasher.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().tobytes() if tensor.numel() else b"")
    return hasher.hexdigest()


def dump_tensors(tensors: dict[str, Tensor], described: dict[str, Any]) -> bytes:
    # safetensors refuses tensors that share memory.
    tensors = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in tensors.items()}
    content = seal({"format_version": FORMAT_VERSION, "checksum": checksum(tensors), **described})
    return safetensors.torch.save(tensors, {"actcache": json.dumps(content)})


def read_tensors(path: Path) -> Contents:
    damaged = UserError(
        f"{path} is not a probe file, or is damaged. "
        "Copy it again from its source, or delete it and then repeat the command that wrote it."
    )
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            described = unseal(parse(metadata.get("actcache")))
            if described is None:
                raise damaged
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except safetensors.SafetensorError:
        raise damaged from None
    version = described.pop("format_version")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has probe format {version}, and this actcache reads up to {FORMAT_VERSION}. Upgrade it."
        )
    if described.pop("checksum") != checksum(tensors):
        raise damaged
    return Contents(tensors, described)
