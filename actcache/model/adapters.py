"""Putting a PEFT adapter into a model, with none of its weights left out."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from actcache.errors import UserError
from actcache.model.explaining import loading
from actcache.model.files import ADAPTER_WEIGHTS, adapter_folder
from actcache.support.extras import import_extra

PEFT_PREFIX = "base_model.model."
# The ways in which multimodal classes, of today's transformers and of earlier ones, name their text model.
_TEXT_SIDE = re.compile(r"(?:model\.)?language_model\.(?:model\.)?")


def adapter_config(name: str) -> Any:
    peft = import_extra("peft", "peft")
    with loading(f"the adapter {name}"):
        config = peft.PeftConfig.from_pretrained(adapter_folder(name))
    # These act in PEFT's own forward, which the hooks' pass leaves out.
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise UserError(f"The adapter {name} adds or waits for tokens. Use a weight adapter such as plain LoRA.")
    config.inference_mode = True
    return config


def attach_adapter(model: Any, name: str) -> None:
    peft = import_extra("peft", "peft")
    config = adapter_config(name)
    with loading(f"the adapter {name}"):
        weights = load_file(adapter_folder(name) / ADAPTER_WEIGHTS)
        decoder = decoder_name(model)
        if "language_model" in decoder or any("language_model." in key for key in weights):
            weights = _for_text_side(weights, config, decoder)
        report = peft.set_peft_model_state_dict(peft.PeftModel(model, config), weights)
    wrong = [key for key in report.missing_keys if ".default" in key] + report.unexpected_keys
    if wrong:
        raise UserError(
            f"The adapter {name} does not fit this model: {len(wrong)} weights are missing or unexpected, "
            f"such as {wrong[0]}. Use the model that it was trained on."
        )


def decoder_name(model: Any) -> str:
    """The path of the text decoder among the model's modules, such as `model.language_model`."""
    decoder = model.get_decoder()
    return next(name for name, module in model.named_modules() if module is decoder)


def _for_text_side(weights: dict[str, Tensor], config: Any, decoder: str) -> dict[str, Tensor]:
    """The adapter's text weights under this model's names. Its config is changed to match.

    One checkpoint loads as a multimodal class or as a text class, which name the same layers differently. Weights for
    images and sound are left out, since text never passes through them.
    """
    multimodal = any("language_model." in key for key in weights)
    text_side = _TEXT_SIDE if multimodal else re.compile(r"model\.")

    def renamed(name: str) -> str | None:
        prefix = text_side.match(name)
        rest = name[prefix.end() :] if prefix else name
        if rest.startswith("lm_head"):
            return rest
        return f"{decoder}.{rest}" if prefix else None

    text_weights = {}
    for key, weight in weights.items():
        name = renamed(key.removeprefix(PEFT_PREFIX))
        if name:
            text_weights[PEFT_PREFIX + name] = weight

    if isinstance(config.target_modules, str):  # a pattern, which was written for the other class's names
        adapted = [key.removeprefix(PEFT_PREFIX) for key in text_weights if ".lora_" in key]
        config.target_modules = {name.partition(".lora_")[0] for name in adapted} or config.target_modules
    elif config.target_modules:
        config.target_modules = {renamed(name) or name for name in config.target_modules}
        # PEFT shortens a long list to the endings that told the targets from the other modules.
        config.target_modules = {_TEXT_SIDE.split(name)[-1] for name in config.target_modules}
    for field in ("rank_pattern", "alpha_pattern"):
        values = getattr(config, field, None) or {}
        setattr(config, field, {renamed(name) or name: value for name, value in values.items()})
    config.exclude_modules = rf"(?!{re.escape(decoder)}\.|lm_head).*"
    return text_weights


@contextmanager
def without_adapter(model: Any) -> Iterator[None]:
    """Run the base model alone, in every thread. A model with no adapter is left as it is."""
    adapted = [module for module in model.modules() if getattr(module, "_disable_adapters", None) is False]
    for module in adapted:
        module.enable_adapters(False)
    try:
        yield
    finally:
        for module in adapted:
            module.enable_adapters(True)
