"""What a model's config says about how it must be run. Each function takes a multimodal config too."""

from typing import Any


def context_of(config: Any) -> int | None:
    """The most tokens that the model can read, if it has such a limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def caps_attention(config: Any) -> bool:
    """Gemma-2 soft-caps its attention logits, which sdpa skips without a word."""
    return bool(getattr(config.get_text_config(), "attn_logit_softcapping", None))


def looks_ahead(config: Any) -> bool:
    """Whether the config says that a token of text sees later ones, as in an embedding model."""
    config = config.get_text_config()
    bidirectional = getattr(config, "use_bidirectional_attention", False) in (True, "all")
    return bidirectional or getattr(config, "is_causal", True) is False


def rope_switch(config: Any) -> int | None:
    """The length past which the rotary embedding changes for every token of a batch, as Phi-3's longrope does.

    Up to that length a token's activations depend on nothing that comes after it or beside it.
    """
    config = config.get_text_config()
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    for rope in by_layer_type or [parameters]:
        if rope.get("rope_type") == "longrope":
            return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
        if rope.get("rope_type") == "dynamic":
            return context_of(config)
    return None


def only_attends(config: Any) -> bool:
    """Whether the config names no layer that mixes tokens otherwise than by attention, whole or in a sliding window."""
    config = config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ()
    return set(kinds) <= {"full_attention", "sliding_attention"} and not getattr(config, "attention_chunk_size", None)
