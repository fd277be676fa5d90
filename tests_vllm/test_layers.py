"""The hooks on the decoder layers that vLLM runs on an NVIDIA GPU, for every family that docs/models.md lists.

Each layer's own `forward` runs, on plain stand-ins for its blocks and norms. Attention writes along one direction and
the MLP along another, so the residual stream that the next layer reads shows what each of them added.
"""

import ast
import importlib.util
import inspect
import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers.models.auto import modeling_auto

from probes.core.projection import Projection
from probes.serving.vllm_plugin.hooks import ProjectingHooks
from tests import made_up, tiny

VLLM = Path(importlib.util.find_spec("vllm").origin).parent
ATTENTION, MLP, EMBEDDING = torch.eye(3)[:, None]
MULTIPLIER = 0.3
# Their text side is another family's class.
WRAPPERS = {"gemma3": "gemma3_text", "gemma4": "gemma4_text", "mistral3": "mistral", "qwen3_vl": "qwen3"}
FAMILIES = sorted({WRAPPERS.get(name, name) for name in tiny.FAMILIES | tiny.MORE_FAMILIES | tiny.MULTIMODAL})
ON_TRANSFORMERS = ("llama", "phi3", "gpt_neox", "olmo2")  # test_scores.py runs that backend
# What a layer's constructor would have taken from the config.
SETTINGS = {
    **dict.fromkeys(["layer_scale", "bidirectional", "enable_moe_block", "use_attn_reduce_scatter_for_moe"], False),
    **dict.fromkeys(["use_fused_allreduce_norm", "mlp_output_is_partial"], False),
    "ada_rms_norm_t_cond": None,
    "residual_multiplier": MULTIPLIER,
    "layer_scalar": 1,
    "altup_active_idx": 0,
    "altup": SimpleNamespace(
        predict=lambda streams: streams,
        correct=lambda streams, active: torch.stack([active, *streams[1:]]),
        scale_corrected_output=lambda active: active,
    ),
    "laurel": torch.zeros_like,
    **dict.fromkeys(["per_layer_input_gate", "per_layer_projection", "act_fn"], torch.zeros_like),
}


class Block(nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output = output
        self.qkv_proj = self.in_proj_qkvz = None

    def forward(self, *_arguments, **_options):
        return self.output


class Mlp(Block):
    """Nemotron-H's MLPs are known by the name of their class."""


class LinearAttention(Block):
    def __init__(self, output):
        super().__init__(output)
        self.out_proj = Block((output, None))

    def forward_cuda(self, *_arguments, **_options):
        return self.out_proj()[0]

    forward = forward_cuda


class Convolution(Block):
    def forward(self, _hidden_states, output):
        output.copy_(self.output)


class Norm(nn.Module):
    """Triples its input. If the block before it gave one rank's part, it first adds up the ranks' equal parts."""

    def __init__(self, streams, ranks=1):
        super().__init__()
        self.streams = streams
        self.ranks = ranks

    def forward(self, hidden_states, residual=None):
        stream = hidden_states if residual is None else self.ranks * hidden_states + residual
        self.streams.append(stream)
        return 3 * stream if residual is None else (3 * stream, stream)

    def forward_fused(self, hidden_states, residual, *_arguments, **_options):
        normed = self(hidden_states, residual)
        return (None, normed, hidden_states) if residual is None else (None, *normed)


def classes_in(module):
    """From the source, since NVIDIA's classes do not load without their kernels."""
    path = VLLM.parent / module.replace(".", "/")
    homes = [path / "nvidia/model.py", path / "common/model.py", path.with_suffix(".py")]
    tree = ast.parse(next(home for home in homes if home.exists()).read_text())
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}


def method(class_node, name):
    return next(node for node in class_node.body if getattr(node, "name", None) == name)


def layers_of(family):
    """The classes of its decoder layers, or none if vLLM runs those of transformers."""
    from vllm.model_executor.models.registry import _VLLM_MODELS

    module, _ = _VLLM_MODELS[modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]]
    if module == "transformers":
        return []
    classes = classes_in(module if "." in module else f"vllm.model_executor.models.{module}")
    return [node for name, node in classes.items() if re.search("DecoderLayer$|^(GPT2|Transformer)Block$", name)]


def stand_in(layer_class, layer_type, streams, ranks=1):
    forward = method(layer_class, "forward")
    scope = {"torch": torch, "Qwen3NextMLP": type(None)}
    exec(ast.unparse(forward), scope)
    layer = type(layer_class.name, (nn.Module,), {"forward": scope["forward"]})()
    attention, mlp = ATTENTION / ranks, MLP / ranks
    parts = SETTINGS | {
        **{name: Block(attention) for name in ("self_attn", "attn", "mamba")},
        **{name: Block(mlp) for name in ("mlp", "feed_forward", "block_sparse_moe", "shared_mlp")},
        "linear_attn": LinearAttention(attention),
        "short_conv": Convolution(attention),
        "mixer": Mlp(mlp) if re.search("MLP|MoE", layer_class.name) else Block(attention),
        "layer_type": layer_type,
    }
    reads = [node for node in ast.walk(forward) if isinstance(node, ast.Attribute)]
    names = {node.attr for node in reads if getattr(node.value, "id", None) == "self"}
    if "linear_attn" in names:
        names.remove("self_attn" if layer_type == "linear_attention" else "linear_attn")
    for name in names:
        setattr(
            layer, name, Norm(streams, ranks) if name not in parts and re.search("norm|ln_", name) else parts.get(name)
        )
    if ranks > 1:
        layer.use_fused_allreduce_norm = layer.mlp_output_is_partial = True
    return layer


def run(layer, hidden_states, residual):
    given = {"hidden_states": hidden_states, "residual": residual, "positions": torch.zeros(1)}
    if hasattr(layer, "altup"):
        given["per_layer_input"] = torch.zeros(1, 3)
    output = layer(**{name: given[name] for name in inspect.signature(layer.forward).parameters if name in given})
    return output if isinstance(output, tuple) else (output, None)


def assert_hooks_see_what_is_added(layer_class, layer_type, ranks=1):
    streams = []
    layer = stand_in(layer_class, layer_type, [], ranks)
    config = SimpleNamespace(hidden_size=3, num_hidden_layers=1)
    vars(config).update({name: vars(layer).get(name) for name in ("residual_multiplier", "altup_active_idx")})
    seen = {}
    for site in ("attn", "mlp", "resid"):
        directions = [made_up.probe(seed=axis, site=site, weight=torch.eye(3)[axis, None, None]) for axis in range(3)]
        seen[site] = ProjectingHooks(nn.ModuleList([layer]), config, Projection(directions), max_tokens=1, ranks=ranks)
    has_streams = hasattr(layer, "altup")
    passed_on = run(layer, torch.stack([EMBEDDING, -EMBEDDING]) if has_streams else EMBEDDING, None)
    run(stand_in(layer_class, layer_type, streams, ranks), *passed_on)

    stream = streams[0]
    expected = {"attn": stream * ATTENTION, "mlp": stream * MLP, "resid": stream}
    if has_streams:  # Gemma-3n then averages that sum with its LAuReL branch
        expected["attn"] = expected["attn"] * math.sqrt(2)
    assert expected["attn"].any() or expected["mlp"].any()
    for site, hooks in seen.items():
        assert hooks.is_partial == (ranks > 1)
        if hasattr(layer, "mixer") and not expected[site].any():  # no hook, so it adds nothing to other layers' sums
            assert hooks.sums_NC.isnan().all()
        else:
            torch.testing.assert_close(ranks * hooks.sums_NC[:1], expected[site], msg=f"{layer_class.name}, {site}")


@pytest.mark.parametrize("family", FAMILIES)
def test_hooks_see_what_each_layer_adds_to_the_stream(family):
    layer_classes = layers_of(family)
    assert bool(layer_classes) == (family not in ON_TRANSFORMERS)
    for layer_class in layer_classes:
        for layer_type in ("full_attention", "linear_attention"):
            assert_hooks_see_what_is_added(layer_class, layer_type)


@pytest.mark.parametrize("layer_type", ["full_attention", "linear_attention"])
def test_the_ranks_parts_of_qwen3_5_add_up_to_the_whole(layer_type):
    [layer_class] = layers_of("qwen3_5")
    assert_hooks_see_what_is_added(layer_class, layer_type, ranks=4)


def test_the_stand_ins_call_and_return_as_vllms_blocks_do():
    convolution = classes_in("vllm.model_executor.layers.mamba.short_conv")["ShortConv"]
    assert [each.arg for each in method(convolution, "forward").args.args] == ["self", "hidden_states", "output"]
    source = ast.unparse(layers_of("qwen3_5")[0])
    assert "self.use_fused_allreduce_norm =" in source and "self.mlp_output_is_partial =" in source
    attention = classes_in("vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn")["QwenGatedDeltaNetAttention"]
    for name in ("forward_cuda", "_output_projection"):
        results = re.findall(r"(.*)\n\s+return output$", ast.unparse(method(attention, name)), re.MULTILINE)
        assert results and all("output, _ = self.out_proj(" in line for line in results)
