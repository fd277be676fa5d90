"""Loading a config, or a model with its adapter, so that nothing is silently left out."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers.quantizers import AutoHfQuantizer

from actcache.errors import UserError
from actcache.model.configs import caps_attention, looks_ahead
from actcache.model.files import (
    ADAPTER_WEIGHTS,
    adapter_folder,
    config_folder,
    weights_folder,
)
from actcache.model.sites import decoder_layers, tap_of, unsupported
from actcache.settings import ModelSpec
from actcache.support.devices import cpu_supports, pick_device
from actcache.support.extras import import_extra

# Multimodal families that are loaded as their text class, because their other parts need further libraries.
TEXT_SIDE_ONLY = ("gemma3n",)
# The quantisation methods whose kernels are code on the hub. The first ones can do without, in full precision.
CAN_DEQUANTISE = ("fp8", "mxfp8", "mxfp4", "metal", "gguf")
HUB_KERNELS = (*CAN_DEQUANTISE, "eetq", "fbgemm_fp8", "nvfp4")
PEFT_PREFIX = "base_model.model."
# The ways in which multimodal classes, of today's transformers and of earlier ones, name their text model.
_TEXT_SIDE = re.compile(r"(?:model\.)?language_model\.(?:model\.)?")


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn what transformers and PEFT raise into errors that a user can act on, and keep their reports quiet."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"{name} does not fit in this GPU's memory. Use --device spread over several. "
            "An FP8 or MXFP4 checkpoint stays small only with --trust-remote-code, which fetches its kernels."
        ) from error
    except ImportError as error:
        raise UserError(f"{name} needs a library that is not installed. {_one_line(error)}") from error
    except (ValueError, RuntimeError, OSError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(f"{name} runs its own code. If you trust it, pass --trust-remote-code.") from error
        raise UserError(f"Cannot load {name}: {_one_line(error)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400]


def whole_config(spec: ModelSpec) -> Any:
    with loading(spec.name):
        config = transformers.AutoConfig.from_pretrained(config_folder(spec), trust_remote_code=spec.trust_remote_code)
    if config.is_encoder_decoder:
        raise UserError(f"{spec.name} is an encoder-decoder. actcache needs a decoder-only language model.")
    # A config may name a kernel on the hub for either, which transformers would fetch and run.
    config._attn_implementation = None
    config._experts_implementation = None
    text = config.get_text_config()
    text.dtype = text.dtype or config.dtype
    return config


def load_config(spec: ModelSpec) -> Any:
    """The config of the text model, which is all of a model that reads only text."""
    return whole_config(spec).get_text_config()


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


def _config_to_load(spec: ModelSpec) -> Any:
    config = whole_config(spec)
    if config.model_type not in TEXT_SIDE_ONLY:
        return config
    text = config.get_text_config()
    if hasattr(config, "quantization_config"):
        text.quantization_config = config.quantization_config
    return text


def _auto_class(config: Any) -> Any:
    """Mistral-3 and Qwen3-VL have no causal class, but their multimodal class reads and writes plain text too."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _device_map(spec: ModelSpec) -> Any:
    return "auto" if spec.device == "spread" else {"": pick_device(spec.device)}


def empty_model(spec: ModelSpec) -> Any:
    """The model's modules with no weights in them."""
    config = _config_to_load(spec)
    with loading(spec.name), torch.device("meta"):
        return _auto_class(config).from_config(config, trust_remote_code=spec.trust_remote_code)


def model_bytes(spec: ModelSpec, config: Any) -> int:
    """The memory that the weights take, if they are not quantised."""
    return empty_model(spec).num_parameters() * getattr(torch, pick_dtype(spec, config)).itemsize


def check_config(spec: ModelSpec, sites: Sequence[str]) -> None:
    """Refuse whatever the model's and the adapter's configs show to be unusable. No weights of the model are read."""
    _settle_quantisation(spec, whole_config(spec))
    model = empty_model(spec)
    config = model.config.get_text_config()
    for layer in decoder_layers(model):
        for site in sites:
            tap_of(layer, site, config)
    if looks_ahead(config):
        raise unsupported(type(model).__name__, "it is not causal")
    if spec.adapter:
        adapter_config(spec.adapter)


def _settle_quantisation(spec: ModelSpec, config: Any) -> None:
    """Refuse an unknown method, which transformers would ignore, and keep a known one from fetching code unasked."""
    described = getattr(config, "quantization_config", None)
    described = described or getattr(config.get_text_config(), "quantization_config", None)
    if not described:
        return
    method = described.get("quant_method", "bitsandbytes")
    if method in HUB_KERNELS and not spec.trust_remote_code:
        if method not in CAN_DEQUANTISE:
            raise UserError(
                f"{spec.name} is quantised with {method}, whose kernels transformers fetches from the hub. "
                "If you trust them, pass --trust-remote-code."
            )
        described["dequantize"] = True
    with loading(f"{spec.name}, which is quantised with {method},"):
        if not AutoHfQuantizer.supports_quant_method(described):
            raise UserError(
                f"{spec.name} is quantised with {method}, which transformers cannot load. Use another checkpoint."
            )
        quantizer = AutoHfQuantizer.from_config(dict(described), pre_quantized=True)
        quantizer.validate_environment(device_map=_device_map(spec), weights_only=True)


def load_model(spec: ModelSpec) -> Any:
    """The language model in eval mode, with its adapter in place."""
    config = _config_to_load(spec)
    _settle_quantisation(spec, config)
    with loading(spec.name):
        model, report = _auto_class(config).from_pretrained(
            weights_folder(spec),
            config=config,
            dtype=getattr(torch, pick_dtype(spec, config.get_text_config())),
            device_map=_device_map(spec),
            attn_implementation="eager" if caps_attention(config) else None,
            use_safetensors=True,
            use_kernels=False,  # on CUDA, transformers would fetch code from the hub and run it
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
        )
    decoder = decoder_name(model)
    missing = sorted(key for key in report["missing_keys"] if key.startswith(decoder))
    if missing:
        raise UserError(f"{spec.name} lacks {len(missing)} weights, such as {missing[0]}. Use a complete checkpoint.")
    # Activations need no head, but replies from a random one would be noise.
    model.lacks_head = any("lm_head" in key for key in report["missing_keys"])
    # Training with gradient checkpointing leaves `use_cache: false` in a checkpoint.
    model.config.get_text_config().use_cache = True
    model.generation_config.use_cache = True
    if spec.adapter:
        attach_adapter(model, spec.adapter)
    return model.eval()


def weight_signature(model: Any) -> str:
    """A hash of the signs of some base weights: the same in any dtype, and with or without an adapter."""
    hasher = hashlib.blake2b(digest_size=12)
    for layer in decoder_layers(model):
        matrices = [value for name, value in layer.named_parameters() if value.ndim == 2 and "lora_" not in name]
        if matrices and not matrices[0].is_meta:  # a quantised layer may have none, and an offloaded one no values
            hasher.update(matrices[0].detach()[:8].float().signbit().cpu().numpy().tobytes())
    return hasher.hexdigest()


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
