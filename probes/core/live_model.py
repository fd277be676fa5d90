"""Finding the model that some probes belong to."""

import os
from collections.abc import Sequence

from actcache.model import (
    identify,
)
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
    """The probes' own model and adapter, unless the user says where they are."""
    recorded = probes[0].model
    adapter = recorded.adapter_name if adapter is None else os.fspath(adapter) or None
    name, revision = (recorded.name, recorded.revision) if model is None else (os.fspath(model), recorded.revision)
    spec = ModelSpec(name, revision, adapter, device, trust_remote_code=trust)
    found = identify(spec)
    for probe in probes:
        check_model(probe.model, found, f"The probe {probe.name}")
    return spec
