"""What the monitor checks of a loaded model before it guards it."""

from collections.abc import Sequence
from typing import Any

from actcache import UserError
from actcache.model import caps_attention, check_hooks, weight_signature
from probes.core.probe import Probe
from probes.core.projection import Projection

OVERRIDE = "; for a quantised or merged copy of it, pass check_weights=False"


def check_mode(model: Any) -> None:
    causal_lm = model.get_base_model() if hasattr(model, "get_base_model") else model
    adapter_config = getattr(model, "active_peft_config", None)
    if causal_lm.training or getattr(adapter_config, "is_prompt_learning", False):
        raise UserError("The monitor needs a model in eval mode, with no prompt-tuning adapter. Call model.eval().")


def check_fit(causal_lm: Any, projection: Projection) -> None:
    """Refuse a model that lacks the probes' activations, or computes them wrongly."""
    config = causal_lm.config.get_text_config()
    if config.hidden_size != projection.weight_CSLH.shape[3] or config.num_hidden_layers <= projection.layers[-1]:
        raise _another_model(projection.probes[0], remedy="")
    if caps_attention(config) and config._attn_implementation == "sdpa":
        raise UserError("sdpa skips this model's soft-capping. Load it with attn_implementation='eager'.")
    check_hooks(causal_lm)


def check_same_model(causal_lm: Any, probes: Sequence[Probe]) -> None:
    for probe in probes:
        if weight_signature(causal_lm) != probe.signature:
            raise _another_model(probe, OVERRIDE)


def _another_model(probe: Probe, remedy: str) -> UserError:
    return UserError(
        f"{probe.name} was trained on {probe.model.name}, and this is another model. Load that one{remedy}."
    )
