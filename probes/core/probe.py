"""A trained probe, its file, and loading several. Shapes: C columns, L layers, H hidden, T tokens.

The file is in safetensors' format, with a JSON description, and both are under checksums.
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from actcache import UserError
from actcache.model import ModelIdentity
from actcache.support import digest, parse, seal, unseal
from probes.aggregators import AGGREGATORS, Aggregator
from probes.core.features import Features
from probes.core.target import Target
from probes.core.threshold import Calibration

SUFFIX = ".safetensors"
RUN_RECORD = "run.json"
CALIBRATION_RECORD = "calibration.json"
_PLAIN_FIELDS = ("variant", "seed", "signature", "training", "calibration", "rank", "template_options")

FORMAT_VERSION = 2


def _no_fingerprints() -> Tensor:
    return torch.zeros(0, dtype=torch.long)


@dataclass(frozen=True, eq=False, kw_only=True)
class Probe:
    """Weights on a model's raw activations, and the aggregator that turns their logits into a score.

    A fingerprint is a hash of an exchange's tokens, or of its prompt's, by which it is recognised in other data.
    """

    name: str  # its file's name without the suffix, after its `run` if it has one
    variant: str  # the aggregator and the swept settings: the same for all seeds and sites
    seed: int
    aggregator: Aggregator  # with its settings
    features: Features  # the site, layers and roles
    model: ModelIdentity  # which model it belongs to
    signature: str  # of the model's weights as loaded; checked only where there is no reference
    weight: Tensor  # [columns, layers, hidden], for raw activations: any standardising is folded in
    bias: Tensor  # [columns]
    head: Tensor  # the aggregator's other weights
    trained_on: Tensor  # fingerprints of exchanges
    validated_on: Tensor  # the same, of the validation rows
    training: dict[str, Any] = field(default_factory=dict)  # settings, best epoch, curves and versions
    calibration: Calibration | None = None  # the threshold, its bound, its sources and what it covers

    target: Target = field(default_factory=Target)  # what it flags
    rank: int | None = None  # how many directions of each layer it was trained on; None for all
    template_options: dict[str, Any] = field(default_factory=dict)  # of its training store
    seen_prompts: Tensor = field(default_factory=_no_fingerprints)  # of the training and validation rows and contexts
    seen_earlier_prompts: Tensor = field(default_factory=_no_fingerprints)  # of their turns before the last
    seen_groups: Tensor = field(default_factory=_no_fingerprints)  # hashes of their groups and their contexts'
    validation_scores: Tensor | None = None  # of the labelled validation rows, at the best epoch
    validation_labels: Tensor | None = None
    reference_ids: Tensor | None = None  # [T], a fixed input
    reference_logits: Tensor | None = None  # [T, C], what the right model gives on it
    calibrated_on: Tensor = field(default_factory=_no_fingerprints)  # of the benign exchanges behind the threshold
    calibrated_prompts: Tensor = field(default_factory=_no_fingerprints)  # of their prompts, in the same order
    benign_scores: Tensor | None = None  # their scores, in the same order
    calibrated_groups: Tensor = field(default_factory=_no_fingerprints)  # hashes of their groups and their contexts'

    # These two are not saved.
    path: Path | None = None  # the file that it was read from
    run: str = ""  # its folder, when it was loaded beside a probe of the same name

    @property
    def threshold(self) -> float | None:
        """An exchange is flagged when its score is above this."""
        return self.calibration["threshold"] if self.calibration else None

    @property
    def prompts_only(self) -> bool:
        """Whether the threshold was set on prompts, so that the probe judges nothing else."""
        return bool(self.calibration and self.calibration.get("prompts_only"))

    @property
    def reads_replies(self) -> bool:
        return not self.prompts_only and "assistant" in self.features.roles

    @property
    def adapter_name(self) -> str | None:
        """The adapter to serve it with: the one that its threshold was set under, or else that it was trained under."""
        return (self.calibration or {}).get("adapter", self.model.adapter_name)

    @property
    def label(self) -> str:
        """How a flag names it."""
        return self.name if self.target.category is None else f"{self.name} ({self.target.category})"

    @cached_property
    def digest(self) -> str:
        """The same for two probes that give the same tokens the same score. Names and calibration play no part."""
        weights = checksum({"weight": self.weight, "bias": self.bias, "head": self.head})
        return digest(weights, self.aggregator.name, asdict(self.aggregator), asdict(self.features))

    def dump(self) -> bytes:
        """The contents of its file."""
        described = {name: getattr(self, name) for name in _PLAIN_FIELDS}
        described["aggregator"] = self.aggregator.name
        described["settings"] = asdict(self.aggregator)
        described["features"] = asdict(self.features)
        described["model"] = asdict(self.model)
        described["target"] = asdict(self.target)
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return dump_tensors(tensors, described)

    @staticmethod
    def read(path: Path) -> "Probe":
        """What format 1 lacks takes its default."""
        tensors, described = read_tensors(path)
        if "aggregator" not in described:
            raise UserError(f"{path} is not a probe file. Give a file that probes fit or calibrate wrote.")
        name = described.pop("aggregator")
        if name not in AGGREGATORS:
            raise UserError(f"{path} uses the aggregator '{name}', which this actcache lacks. Upgrade actcache.")
        return Probe(
            name=path.name.removesuffix(SUFFIX),
            path=path.absolute(),
            aggregator=AGGREGATORS[name](**described.pop("settings")),
            features=Features(**_with_tuples(described.pop("features"))),
            target=Target(**_with_tuples(described.pop("target", {}))),
            model=ModelIdentity(**described.pop("model")),
            **described,
            **tensors,  # type: ignore[arg-type]
        )


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON turned them into lists."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


ProbeSource = str | os.PathLike | Probe
Probes = ProbeSource | Iterable["Probes"]


def load(sources: Probes) -> list[Probe]:
    """The probes of a run, a probe file, or a list of either.

    If names repeat between folders, every name gets its folder in front, as in `before/swim-attn-seed0`.
    """
    probes = _load_all(sources)
    if not probes:
        raise UserError("No probe was given. Name a run or a probe file.")
    if _repeated_name(probes):
        probes = _named_by_run(probes)
    repeated = _repeated_name(probes)
    if repeated:
        raise UserError(f"Two probes are named {repeated}. Give each probe once, or rename one of them.")
    return probes


def _load_all(sources: Probes) -> list[Probe]:
    if isinstance(sources, Probe):
        return [sources]
    if not isinstance(sources, str | os.PathLike):
        return [probe for source in sources for probe in _load_all(source)]
    path = Path(sources).expanduser()
    return [Probe.read(path)] if path.is_file() else _load_folder(path)


def _load_folder(path: Path) -> list[Probe]:
    if _is_unfinished(path / RUN_RECORD):
        raise UserError(f"The run {path} is unfinished. Run the same probes fit command again to finish it.")
    if _is_unfinished(path / CALIBRATION_RECORD):
        raise UserError(f"The guard {path} is unfinished. Run the same probes calibrate command with --overwrite.")
    files = sorted(path.glob(f"[!.]*{SUFFIX}"))
    if not files:
        raise UserError(f"There is no probe at {path}. Give a {SUFFIX} file, or the --out folder of probes fit.")
    kinds = list(AGGREGATORS)
    return sorted(map(Probe.read, files), key=lambda probe: (probe.features.site, kinds.index(probe.aggregator.name)))


def _is_unfinished(record_path: Path) -> bool:
    record = parse(record_path.read_bytes()) if record_path.is_file() else None
    return isinstance(record, dict) and record.get("finished") is False


def _repeated_name(probes: list[Probe]) -> str | None:
    name, count = Counter(probe.name for probe in probes).most_common(1)[0]
    return name if count > 1 else None


def _named_by_run(probes: list[Probe]) -> list[Probe]:
    """A run's name is as much of the end of its folder's path as tells it from the others."""
    folders = {probe.path.parent.resolve() for probe in probes if probe.path}
    if len(folders) < 2:
        return probes
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    named = []
    for probe in probes:
        if probe.path:
            run = "/".join(probe.path.parent.resolve().parts[-depth:])
            own_name = probe.name.removeprefix(f"{probe.run}/")
            probe = replace(probe, name=f"{run}/{own_name}", run=run)
        named.append(probe)
    return named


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


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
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
    return tensors, described
