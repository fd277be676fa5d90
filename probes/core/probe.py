"""A trained probe and its file. Shapes: C columns, L layers, H hidden."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from actcache import UserError
from actcache.model import ModelIdentity
from actcache.support import parse, seal, unseal
from probes.aggregators import AGGREGATORS, Aggregator
from probes.core.features import Features

FORMAT_VERSION = 1
SUFFIX = ".safetensors"
RUN_RECORD = "run.json"
_TENSORS = ("weight", "bias", "head", "trained_on", "validated_on")


@dataclass(frozen=True, eq=False)
class Probe:
    name: str  # its file's name, without the suffix
    variant: str  # the aggregator and the swept settings: the same for all seeds and sites
    seed: int
    aggregator: Aggregator
    features: Features
    model: ModelIdentity
    signature: str  # of the model's weights as loaded
    weight: Tensor  # [C, L, H], on raw activations
    bias: Tensor  # [C]
    head: Tensor
    trained_on: Tensor  # fingerprints of exchanges, to report overlap
    validated_on: Tensor
    training: dict[str, Any] = field(default_factory=dict)  # settings, best epoch, curves and versions
    calibration: dict[str, Any] | None = None  # the threshold and where it came from

    @property
    def threshold(self) -> float | None:
        """An exchange is flagged when its score is above this."""
        return self.calibration["threshold"] if self.calibration else None

    def dump(self) -> bytes:
        described = {name: getattr(self, name) for name in ("variant", "seed", "signature", "training", "calibration")}
        described |= {"features": asdict(self.features), "model": asdict(self.model)}
        described |= {"aggregator": self.aggregator.name, "settings": asdict(self.aggregator)}
        return dump_tensors({name: getattr(self, name) for name in _TENSORS}, described)

    @staticmethod
    def read(path: Path) -> "Probe":
        tensors, described = read_tensors(path)
        if (kind := AGGREGATORS.get(name := described.pop("aggregator"))) is None:
            raise UserError(f"{path} uses the aggregator '{name}', which this actcache lacks. Upgrade actcache.")
        features = described.pop("features")
        return Probe(
            name=path.name.removesuffix(SUFFIX),
            aggregator=kind(**described.pop("settings")),
            features=Features(features["site"], tuple(features["layers"]), tuple(features["roles"])),
            model=ModelIdentity(**described.pop("model")),
            **described,
            **tensors,  # type: ignore[arg-type]
        )


def _checksum(tensors: dict[str, Tensor]) -> str:
    hasher = hashlib.blake2b(digest_size=12)
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name} {tuple(tensor.shape)} {tensor.numpy().dtype}".encode() + tensor.numpy().tobytes())
    return hasher.hexdigest()


def dump_tensors(tensors: dict[str, Tensor], described: dict[str, Any]) -> bytes:
    tensors = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in tensors.items()}
    content = seal({"format_version": FORMAT_VERSION, "checksum": _checksum(tensors), **described})
    return safetensors.torch.save(tensors, {"actcache": json.dumps(content)})


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    unreadable = UserError(f"{path} is not a probe file, or is damaged. Copy it again, or run probes fit again.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            if (described := unseal(parse((file.metadata() or {}).get("actcache")))) is None:
                raise unreadable
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118, not a dict
    except safetensors.SafetensorError:
        raise unreadable from None
    if (version := described.pop("format_version")) > FORMAT_VERSION:
        raise UserError(
            f"{path} has probe format {version}, and this actcache reads up to {FORMAT_VERSION}. Upgrade it."
        )
    if described.pop("checksum") != _checksum(tensors):
        raise unreadable
    return tensors, described


ProbeSource = str | os.PathLike | Probe
Probes = ProbeSource | Iterable[ProbeSource]


def load(sources: Probes) -> list[Probe]:
    """The probes of a run, a probe file, or a list of either."""
    probes: list[Probe] = []
    for source in [sources] if isinstance(sources, ProbeSource) else sources:
        probes += [source] if isinstance(source, Probe) else _load_path(Path(source).expanduser())
    names = [probe.name for probe in probes]
    if not names:
        raise UserError("No probe was given. Name a run or a probe file.")
    if len(set(names)) < len(names):
        raise UserError(f"Two probes are named {max(names, key=names.count)}. Rename one of the files.")
    return probes


def _load_path(path: Path) -> list[Probe]:
    if path.is_file():
        return [Probe.read(path)]
    record = parse((path / RUN_RECORD).read_bytes()) if (path / RUN_RECORD).is_file() else None
    if record and not record["finished"]:
        raise UserError(f"The run {path} is unfinished. Run the same probes fit command again to finish it.")
    if not (files := sorted(path.glob(f"[!.]*{SUFFIX}"))):
        raise UserError(f"There is no probe at {path}. Give a {SUFFIX} file, or the --out folder of probes fit.")
    kinds = list(AGGREGATORS)
    return sorted(map(Probe.read, files), key=lambda probe: (probe.features.site, kinds.index(probe.aggregator.name)))
