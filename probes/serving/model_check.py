"""What the monitor checks of a loaded model before it guards it."""

from collections.abc import Sequence
from typing import Any

import torch

from actcache import UserError
from actcache.model import (
    Reference,
    Renderer,
    caps_attention,
    chat_template_of,
    check_hooks,
    reference_of,
    weight_signature,
    without_adapter,
)
from actcache.support import log
from probes.core.guard import template_options_of
from probes.core.identity import check_behaviour, logits_on
from probes.core.probe import Probe
from probes.core.projection import Projection

OVERRIDE = "; for a quantised or merged copy of it, pass check_weights=False"
PLAIN_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def causal_lm_of(model: Any) -> Any:
    """The transformers model inside a PEFT wrapper. It still has the adapter's layers."""
    if not hasattr(model, "generate"):
        raise UserError("The monitor needs a loaded model. Load it with AutoModelForCausalLM.from_pretrained.")
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def check_mode(model: Any) -> None:
    adapter_config = getattr(model, "active_peft_config", None)
    if causal_lm_of(model).training or getattr(adapter_config, "is_prompt_learning", False):
        raise UserError("The monitor needs a model in eval mode, with no prompt-tuning adapter. Call model.eval().")


def check_fit(causal_lm: Any, projection: Projection) -> None:
    """Refuse a model that lacks the probes' activations, or computes them wrongly."""
    config = causal_lm.config.get_text_config()
    if config.hidden_size != projection.weight_CSLH.shape[3] or config.num_hidden_layers <= projection.layers[-1]:
        raise _another_model(projection.probes[0], remedy="")
    if caps_attention(config) and config._attn_implementation == "sdpa":
        raise UserError("sdpa skips this model's soft-capping. Load it with attn_implementation='eager'.")
    check_hooks(causal_lm, projection.sites)


def check_same_model(causal_lm: Any, projection: Projection) -> None:
    """Refuse a base model other than the probes' own."""
    references: dict[tuple[int, ...], Reference] = {}
    for probe in projection.probes:
        if probe.reference_ids is None:
            _check_signature(causal_lm, probe)
            continue
        ids = tuple(probe.reference_ids.tolist())
        if max(ids) >= causal_lm.config.get_text_config().vocab_size:
            raise _another_model(probe, remedy="")
        if ids not in references:
            with without_adapter(causal_lm):
                references[ids] = reference_of(causal_lm, ids, projection.sites, projection.layers)
        check_behaviour(probe, logits_on(probe, references[ids], projection.layers), OVERRIDE)


def _check_signature(causal_lm: Any, probe: Probe) -> None:
    is_quantised = any(weight.dtype not in PLAIN_DTYPES for weight in causal_lm.parameters())
    if is_quantised or getattr(causal_lm.config, "quantization_config", None):
        raise UserError(
            f"{probe.name} is too old to recognise a quantised model. Calibrate it on a newly extracted store, "
            f"or pass check_weights=False if you are sure that this is {probe.model.name}."
        )
    if weight_signature(causal_lm) != probe.signature:
        raise _another_model(probe, OVERRIDE)


def check_template(probes: Sequence[Probe], renderer: Renderer) -> None:
    """Refuse a chat template, or options, that give the model other tokens than the probes were made with."""
    served = renderer.tokenizer.chat_template or ""
    for probe in probes:
        options = template_options_of(probe)
        if not renderer.renders_like(served, options):
            raise UserError(
                f"{probe.name} was made with the template options {options}, and {renderer.template_options} render "
                "conversations differently. Serve its own, or calibrate it on a store with these."
            )
        trained_with = chat_template_of(probe.model)
        if trained_with is not None and not renderer.renders_like(trained_with, options):
            raise UserError(
                f"{probe.name} was trained with another chat template, which renders conversations differently. "
                f"Serve the template that {probe.model.name} had then, or extract and fit again with this one."
            )


def compare_adapters(causal_lm: Any, probes: Sequence[Probe]) -> None:
    """A probe may guard its base model under any adapter, but its threshold was set under one."""
    has_adapter = bool(getattr(causal_lm, "peft_config", None))
    for probe in probes:
        if not probe.calibration:
            continue
        adapter = probe.adapter_name
        if has_adapter != bool(adapter):
            log.warning(
                f"{probe.name} was calibrated with {f'the adapter {adapter}' if adapter else 'no adapter'}, and this "
                f"model has {'one' if has_adapter else 'none'}. For its bound to hold, calibrate on the served model."
            )


def _another_model(probe: Probe, remedy: str) -> UserError:
    return UserError(
        f"{probe.name} was trained on {probe.model.name}, and this is another model. Load that one{remedy}."
    )
