"""Loading a tokenizer, a config, or a model with its adapter, so that nothing is silently left out."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers.quantizers import AutoHfQuantizer

from actcache.errors import UserError
from actcache.model.adapters import adapter_config, attach_adapter, decoder_name
from actcache.model.configs import caps_attention, looks_ahead
from actcache.model.explaining import loading
from actcache.model.files import config_folder, read_json, tokenizer_folder, weights_folder
from actcache.model.sites import decoder_layers, tap_of, unsupported
from actcache.settings import ModelSpec
from actcache.support.devices import cpu_supports, pick_device

# Multimodal families that are loaded as their text class, because their other parts need further libraries.
TEXT_SIDE_ONLY = ("gemma3n",)


def _whole_config(spec: ModelSpec) -> Any:
    with loading(spec.name):
        config = transformers.AutoConfig.from_pretrained(config_folder(spec), trust_remote_code=spec.trust_remote_code)
    if config.is_encoder_decoder:
        raise UserError(f"{spec.name} is an encoder-decoder. actcache needs a decoder-only language model.")
    text = config.get_text_config()
    text.dtype = text.dtype or config.dtype
    return config


def load_config(spec: ModelSpec) -> Any:
    """The config of the text model, which is all of a model that reads only text."""
    return _whole_config(spec).get_text_config()


def load_generation_config(spec: ModelSpec) -> Any:
    folder = config_folder(spec)
    with loading(spec.name):
        if (folder / "generation_config.json").exists():
            return transformers.GenerationConfig.from_pretrained(folder)
        return transformers.GenerationConfig.from_model_config(_whole_config(spec))


def load_tokenizer(spec: ModelSpec) -> Any:
    folder = tokenizer_folder(spec)
    with loading(spec.name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.encode("a", add_special_tokens=False):
        raise UserError(f"{spec.name} has no usable tokenizer.json. Save its tokenizer beside the weights.")
    of_processor = folder / "chat_template.json"  # where some multimodal models keep their only template
    if not tokenizer.chat_template and of_processor.exists():
        tokenizer.chat_template = read_json(of_processor).get("chat_template")
    return tokenizer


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
    config = _whole_config(spec)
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
    _check_quantisation(spec, _whole_config(spec))
    model = empty_model(spec)
    config = model.config.get_text_config()
    for layer in decoder_layers(model):
        for site in sites:
            tap_of(layer, site, config)
    if looks_ahead(config):
        raise unsupported(type(model).__name__, "it is not causal")
    if spec.adapter:
        adapter_config(spec.adapter)


def _check_quantisation(spec: ModelSpec, config: Any) -> None:
    """transformers would load a checkpoint of an unknown kind as if it were not quantised."""
    described = getattr(config, "quantization_config", None)
    described = described or getattr(config.get_text_config(), "quantization_config", None)
    if not described:
        return
    method = described.get("quant_method", "bitsandbytes")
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
    _check_quantisation(spec, config)
    with loading(spec.name):
        model, report = _auto_class(config).from_pretrained(
            weights_folder(spec),
            config=config,
            dtype=getattr(torch, pick_dtype(spec, config.get_text_config())),
            device_map=_device_map(spec),
            attn_implementation="eager" if caps_attention(config) else None,
            use_safetensors=True,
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
