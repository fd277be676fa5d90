"""Finding a probe's model, and recognising it by what it does on a short fixed input.

Unlike a digest of the weights, that works on a model in any dtype or quantised format, and inside any engine.
Shapes: T tokens, L layers, H hidden, C columns.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from actcache import UserError
from actcache.model import identify
from actcache.settings import ModelSpec
from probes.core.features import check_model
from probes.core.probe import Probe

if TYPE_CHECKING:
    from actcache.model import Reference

# On SmolLM2-135M, bfloat16 is off by 3% and FP8 by up to 9%; 4-bit weights and the untuned base by over 20%.
TOLERANCE = 0.15


def model_of(
    probes: Sequence[Probe],
    model: str | os.PathLike | None,
    adapter: str | os.PathLike | None,
    device: str,
    trust: bool,
) -> ModelSpec:
    """The probes' own model and adapter, unless the user says where they are. An empty `adapter` means none."""
    recorded = probes[0].model
    name = recorded.name if model is None else os.fspath(model)
    if adapter is None:
        adapter = probes[0].adapter_name or ""
    spec = ModelSpec(
        name=name,
        revision=recorded.revision if name == recorded.name else None,  # a commit means nothing in another repository
        adapter=os.fspath(adapter) or None,
        device=device,
        trust_remote_code=trust,
    )
    found = identify(spec)
    for probe in probes:
        check_model(probe.model, found, f"The probe {probe.name}")
    return spec


def logits_on(probe: Probe, reference: Reference, layers: Sequence[int]) -> Tensor:
    """The probe's logits [T, C] on a reference whose activations are of these layers."""
    planes = [reference.activations[site][:, layers.index(layer)] for site, layer in probe.features.planes]
    features_TLH = torch.stack(planes, 1).float()
    return features_TLH.flatten(1) @ probe.weight.flatten(1).T + probe.bias


def with_reference(probe: Probe, reference: Reference | None, layers: Sequence[int]) -> Probe:
    """A copy that knows its own logits on a store's fixed input. Call it with `store.reference` and `store.layers`."""
    if reference is None:
        return probe
    return replace(
        probe,
        reference_ids=torch.tensor(reference.ids, dtype=torch.long),
        reference_logits=logits_on(probe, reference, layers),
    )


def mismatch(expected_TC: Tensor, found_TC: Tensor) -> float:
    """The error, as a share of how much the logits vary from token to token. Unrelated weights give 1 or more."""
    # The first token's activations are so large that it would decide alone.
    expected_TC = expected_TC[1:]
    found_TC = found_TC[1:].to(expected_TC)
    error = (found_TC - expected_TC).norm()
    spread = (expected_TC - expected_TC.mean(0)).norm()
    return float(error / spread.clamp(min=1e-6))


def check_behaviour(probe: Probe, logits_TC: Tensor, remedy: str = "") -> None:
    """Refuse a model whose logits on `probe.reference_ids` are not those that the probe records."""
    if probe.reference_logits is None:
        return
    error = mismatch(probe.reference_logits, logits_TC)
    if not error <= TOLERANCE:  # NaN fails too
        raise UserError(
            f"{probe.name} was trained on {probe.model.name}, and this is another model: on a fixed input its logits "
            f"are off by {error:.0%}, where rounding explains up to {TOLERANCE:.0%}. Load that model{remedy}."
        )
