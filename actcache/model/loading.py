"""Loading a tokenizer, a config, or a model with its adapter, so that nothing is silently left out."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file

from actcache.errors import UserError
from actcache.model.configs import caps_attention
from actcache.model.files import adapter_folder, config_folder, weights_folder
from actcache.model.sites import decoder_layers
from actcache.settings import ModelSpec
from actcache.support.devices import cpu_supports, pick_device
from actcache.support.extras import import_extra


@contextmanager
def _loading(name: str) -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(f"{name} does not fit in this GPU's memory. Use --device spread over several.") from error
    except (ValueError, RuntimeError, OSError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(f"{name} runs its own code. If you trust it, pass --trust-remote-code.") from error
        raise UserError(f"Cannot load {name}: {' '.join(str(error).split())[:400]}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_config(spec: ModelSpec) -> Any:
    """The language model's own config."""
    with _loading(spec.name):
        config = transformers.AutoConfig.from_pretrained(config_folder(spec), trust_remote_code=spec.trust_remote_code)
    if config.is_encoder_decoder:
        raise UserError(f"{spec.name} is an encoder-decoder. actcache needs a decoder-only language model.")
    return config.get_text_config()


def load_tokenizer(spec: ModelSpec) -> Any:
    with _loading(spec.name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            config_folder(spec), trust_remote_code=spec.trust_remote_code
        )
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.encode("a", add_special_tokens=False):
        raise UserError(f"{spec.name} has no usable tokenizer.json. Save its tokenizer beside the weights.")
    return tokenizer


def load_generation_config(spec: ModelSpec) -> Any:
    folder = config_folder(spec)
    with _loading(spec.name):
        if (folder / "generation_config.json").exists():
            return transformers.GenerationConfig.from_pretrained(folder)
        return transformers.GenerationConfig.from_model_config(load_config(spec))


def pick_dtype(spec: ModelSpec, config: Any) -> str:
    """bfloat16 on a GPU. On a CPU, only for a half-precision checkpoint and with instructions that make it fast."""
    if spec.dtype != "auto":
        return spec.dtype
    device = pick_device(spec.device)
    if device.type == "cpu":
        fast = config.dtype == torch.bfloat16 and cpu_supports("avx512_bf16", "amx_bf16")
    else:
        fast = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if fast else "float32"


def model_bytes(spec: ModelSpec, config: Any) -> int:
    with _loading(spec.name), torch.device("meta"):
        shell = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=spec.trust_remote_code)
    return shell.num_parameters() * getattr(torch, pick_dtype(spec, config)).itemsize


def load_model(spec: ModelSpec) -> Any:
    """The causal LM in eval mode, with its adapter in place."""
    config = load_config(spec)
    with _loading(spec.name):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            weights_folder(spec),
            dtype=getattr(torch, pick_dtype(spec, config)),
            device_map="auto" if spec.device == "spread" else {"": pick_device(spec.device)},
            attn_implementation="eager" if caps_attention(config) else None,
            use_safetensors=True,
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
        )
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("lm_head")):
        raise UserError(f"{spec.name} lacks {len(missing)} weights, such as {missing[0]}. Use a complete checkpoint.")
    if spec.adapter:
        _attach_adapter(model, spec.adapter)
    return model.eval()


def _attach_adapter(model: Any, name: str) -> None:
    peft, folder = import_extra("peft", "peft"), adapter_folder(name)
    with _loading(f"the adapter {name}"):
        config = peft.PeftConfig.from_pretrained(folder)
        # These act in PEFT's own forward, which the hooks' pass leaves out.
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise UserError(f"The adapter {name} adds or waits for tokens. Use a weight adapter such as plain LoRA.")
        config.inference_mode = True
        wrapped = peft.PeftModel(model, config)
        report = peft.set_peft_model_state_dict(wrapped, load_file(folder / "adapter_model.safetensors"))
    if wrong := [key for key in report.missing_keys if ".default" in key] + report.unexpected_keys:
        raise UserError(
            f"The adapter {name} does not fit this model: {len(wrong)} weights are missing or unexpected, "
            f"such as {wrong[0]}. Use the model that it was trained on."
        )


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


def weight_signature(model: Any) -> str:
    """A hash of the signs of some base weights: the same in any dtype, and with or without an adapter."""
    hasher = hashlib.blake2b(digest_size=12)
    for layer in decoder_layers(model):
        weight = next(value for name, value in layer.named_parameters() if value.ndim == 2 and "lora_" not in name)
        if not weight.is_meta:  # offloaded
            hasher.update(weight.detach()[:8].signbit().cpu().numpy().tobytes())
    return hasher.hexdigest()
