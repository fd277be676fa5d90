"""A guard inside vLLM.

The `Worker` hooks the model, and sends each token's probe logits along with vLLM's own output of a step. The
`Scheduler` scores them, and holds each generated token back until it has passed. The `Middleware` tells the client.
Their logic is in modules that do not import vLLM: `hooks`, `requests`, `scoring` and `guard`.
"""

import importlib
from typing import Any

from probes.serving.vllm_plugin.config import check_version

_MODULES = {"Worker": "worker", "Scheduler": "scheduler", "Middleware": "api"}


def __getattr__(name: str) -> Any:
    """vLLM looks its classes up here. Under another release of it, their modules might not even load."""
    if name not in _MODULES:
        raise AttributeError(name)
    check_version()
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
