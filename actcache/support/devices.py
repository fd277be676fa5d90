"""Choosing a torch device."""

import torch

from actcache.errors import UserError


def pick_device(name: str = "auto") -> torch.device:
    if name in ("auto", "spread"):
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"The device '{name}' is not available here. Use --device auto, cpu, cuda or mps.") from error


def cpu_supports(*features: str) -> bool:
    """Whether the processor has any of these instruction sets."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in features)
