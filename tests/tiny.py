"""Tiny random models with a byte-level tokenizer, and harmless rows to run through them."""

import random

import torch
import transformers

from benchmarks.byte_tokenizer import CHATML, tokenizer

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
GROUPED = SIZES | {"num_key_value_heads": 1, "head_dim": 8}
FAMILIES = {
    "llama": GROUPED,
    "qwen3": GROUPED,
    "qwen3_moe": GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "gemma2": GROUPED | {"sliding_window": 12, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8},
    "gemma3_text": GROUPED | {"sliding_window": 12},
    "gpt2": {"n_embd": 16, "n_layer": 3, "n_head": 2},
}
EXPERTS = {"num_experts_per_tok": 2}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 4),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
PER_LAYER_INPUT = GROUPED | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "sliding_window": 12,
    "vocab_size_per_layer_input": 259,
    "hidden_size_per_layer_input": 4,
}
# Families that only the tests of the model's own code run.
MORE_FAMILIES = {
    "mistral": GROUPED,
    "phi3": SIZES,
    "gpt_neox": SIZES,
    "olmo2": SIZES,
    "gpt_oss": GROUPED | EXPERTS | {"num_local_experts": 4, "sliding_window": 12},
    "qwen3_next": FAMILIES["qwen3_moe"] | LINEAR_ATTENTION | {"shared_expert_intermediate_size": 8},
    "gemma3n_text": PER_LAYER_INPUT | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": PER_LAYER_INPUT
    | {
        "global_head_dim": 8,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 8,
    },
    "granite": GROUPED | {"residual_multiplier": 0.3},
    "granitemoehybrid": SIZES
    | EXPERTS
    | {"residual_multiplier": 0.3, "num_local_experts": 4, "shared_intermediate_size": 8}
    | {"layer_types": LINEAR_ATTENTION["layer_types"], "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 16},
    "glm4": GROUPED,
    "lfm2": SIZES | {"num_key_value_heads": 1, "full_attn_idxs": [1], "block_multiple_of": 8},
    "nemotron_h": {name: size for name, size in GROUPED.items() if name != "num_hidden_layers"}
    | {"layers_block_type": ["mamba", "mlp", "attention", "moe"], "n_routed_experts": 4, "n_groups": 1}
    | {"moe_intermediate_size": 8, "moe_shared_expert_intermediate_size": 8}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "chunk_size": 16},
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 16}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
# The text side and the vision side of each multimodal family.
MULTIMODAL = {
    "gemma3": (FAMILIES["gemma3_text"], VISION | {"image_size": 16, "patch_size": 1}),
    "gemma4": (MORE_FAMILIES["gemma4_text"], VISION | {"num_key_value_heads": 1, "position_embedding_size": 4}),
    "mistral3": (GROUPED | {"model_type": "mistral"}, VISION | {"model_type": "pixtral", "image_size": 32}),
    "qwen3_vl": (GROUPED | {"rope_parameters": QWEN_ROPE}, QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": (GROUPED | LINEAR_ATTENTION | {"rope_parameters": QWEN_ROPE}, QWEN_VISION),
}


def save_model(folder, family="llama", template=CHATML, seed=0, **changes):
    settings = {"vocab_size": 259, "max_position_embeddings": 1024, "initializer_range": 0.2}
    settings |= {"bos_token_id": None, "eos_token_id": 257, "pad_token_id": 258}
    torch.manual_seed(seed)
    if family in MULTIMODAL:
        text, vision = MULTIMODAL[family]
        config = transformers.AutoConfig.for_model(family, text_config=settings | text | changes, vision_config=vision)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        sizes = (FAMILIES | MORE_FAMILIES).get(family, SIZES)
        config = transformers.AutoConfig.for_model(family, **settings | sizes | changes)
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):  # Gemma-4's starts at 1, which would hide it
            buffer.fill_(0.7)
    model.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return folder


def save_adapter(folder, model):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(folder)
    return folder


def rows(count, seed=0, longest=12):
    """The stand-in policy flags any mention of a ZEBRA. Every third row has a reply."""
    generator, made = random.Random(seed), []
    for number in range(count):
        words = generator.choices(["cat", "dog", "tea", "sun", "map", "pen", "oak"], k=generator.randint(1, longest))
        if label := number % 2:
            words.insert(generator.randint(0, len(words)), "ZEBRA")
        messages = [{"role": "user", "content": " ".join([*words, f"{seed}.{number}"])}]
        if number % 3 == 0:
            messages.append({"role": "assistant", "content": "noted"})
        language = "French" if number % 4 < 2 else "English"
        made.append({"id": f"r{seed}-{number}", "label": label, "messages": messages, "language": language})
    return made


def values(store):
    """Every stored activation, in the input's order: [sites, tokens, layers, hidden]."""
    spans = list(map(slice, store.array("start"), store.array("start") + store.array("length")))
    axes = [store.decode(site, 0, max(span.stop for span in spans)) for site in store.sites]
    return torch.stack([torch.cat([axis[span] for span in spans]) for axis in axes])
