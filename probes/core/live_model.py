"""Finding the model that some probes belong to."""

import os
from collections.abc import Sequence

from actcache.model import identify
from actcache.settings import ModelSpec
from probes.core.features import check_model
from probes.core.probe import Probe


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
