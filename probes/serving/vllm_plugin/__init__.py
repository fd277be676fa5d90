"""A guard inside vLLM.

The `Worker` hooks the model, and sends each token's probe logits along with vLLM's own output of a step. The
`Scheduler` scores them, and holds each generated token back until it has passed. The logic is in modules that do not
import vLLM: `hooks`, `requests` and `scoring`.
"""

import importlib
from typing import Any

from probes.serving.vllm_plugin.config import check_version


def __getattr__(name: str) -> Any:
    """vLLM looks up `Worker` and `Scheduler` here. Under another release of it, their modules might not even load."""
    if name not in ("Worker", "Scheduler"):
        raise AttributeError(name)
    check_version()
    return getattr(importlib.import_module(f"{__name__}.{name.lower()}"), name)
