"""The references of the model's tests: transformers' own passes, over one row at a time."""

import math
import shutil

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from actcache.model import Backbone, Forward, Tokens
from actcache.model.replies import Prompt, write_replies
from actcache.settings import SITES, ModelSpec
from tests import tiny

PROMPT = {"role": "system", "content": "Answer in few words, and name no animals at all."}
ROWS = [row | {"messages": [PROMPT, *row["messages"]]} for row in tiny.rows(3, longest=4)] + tiny.rows(2, longest=4)
# The module that reads the stream between attention and the MLP, where that is not `post_attention_layernorm`.
READS_MIDDLE = {
    "gpt2": "ln_2",
    "lfm2": "ffn_norm",
    "olmo2": "mlp",
    **dict.fromkeys(["gemma2", "gemma3_text", "gemma4_text", "gemma3n_text"], "pre_feedforward_layernorm"),
}


def additions(layer, family, inputs, outputs):
    """Attention's addition, the MLP's, and the layer's output, from the stream itself wherever it shows them."""
    before, after = inputs[layer], outputs[layer]
    if family == "gpt_neox":  # the two run side by side
        return outputs[layer.attention], after - before - outputs[layer.attention], after
    if family == "nemotron_h":
        zero = torch.zeros_like(after)
        return (zero, after - before, after) if layer.block_type in ("mlp", "moe") else (after - before, zero, after)
    middle = inputs[getattr(layer, READS_MIDDLE.get(family, "post_attention_layernorm"))]
    if family == "gemma3n_text":
        attn = middle * math.sqrt(2) - outputs[layer.laurel] - inputs[layer.input_layernorm]
        return attn, inputs[layer.altup.router_norm] - middle, after[0]
    if family == "gemma4_text":
        return middle - before, inputs[layer.per_layer_input_gate] - middle, after
    return middle - before, after - middle, after


def from_the_stream(model, ids):
    """[sites, layers, tokens, hidden] from one plain pass."""
    inputs, outputs = {}, {}

    def record(module, arguments, output):
        inputs[module] = arguments[0].clone() if arguments and torch.is_tensor(arguments[0]) else None
        output = output[0] if isinstance(output, tuple) else output
        outputs[module] = output.clone() if torch.is_tensor(output) else None

    decoder = model.get_decoder()
    layers = decoder.h if hasattr(decoder, "h") else decoder.layers
    handles = [module.register_forward_hook(record) for module in layers.modules()]
    with torch.no_grad():
        model(input_ids=torch.tensor([ids.tolist()]))
    for handle in handles:
        handle.remove()
    family = model.config.get_text_config().model_type
    return torch.stack([torch.cat(additions(layer, family, inputs, outputs)) for layer in layers], dim=1)


def plainly_loaded(folder, family):
    auto = transformers.AutoModelForImageTextToText if family in tiny.MULTIMODAL else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, attn_implementation="eager")


def on_cpu(folder, adapter=None):
    return ModelSpec(str(folder), adapter=adapter and str(adapter), device="cpu")


def edited(model, tmp_path, edit):
    folder = shutil.copytree(model, tmp_path / "edited")
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def exchange(*stretches, opening=1):
    """Ids made of stretches (name, length). Those of one name begin alike, and other names begin with another token."""
    ids = np.concatenate(
        [np.r_[name, np.random.default_rng(name).integers(0, 250, length - 1)] for name, length in stretches]
    )
    return Tokens(ids.astype(np.int32), roles=np.zeros(len(ids), np.uint8), opening=opening)


# A context of 140 tokens, by itself and before rows; a chat's requests; and rows with nothing in common.
RELATED = [
    exchange((1, 140), (2, 9), opening=130),
    exchange((1, 140), (3, 110), opening=130),
    exchange((1, 140), (3, 5), (4, 20), opening=130),
    exchange((1, 140)),
    exchange((5, 40)),
    exchange((5, 40), (6, 35)),
    exchange((5, 40), (6, 35), (7, 8)),
    exchange((5, 7), (8, 9), opening=0),
    exchange((9, 1), opening=0),
]


def assert_runs_as_alone(forward, exchanges, plain):
    for tokens, pieces in zip(exchanges, forward.run(exchanges), strict=True):
        actual = torch.cat([acts for (acts,) in pieces], dim=2).cpu()
        expected = from_the_stream(plain, tokens.ids)[:, :, tokens.opening :]
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item())


def keeping_all(backbone, **options):
    layers = range(backbone.model.config.get_text_config().num_hidden_layers)
    return Forward(backbone, SITES, layers, lambda *found: found[2:], **options)


def written(loaded, prompts, sampling, seed=0, backbone=None):
    """The replies of a `LanguageModel`, in the prompts' order."""
    asked = [Prompt(ids, sampling) for ids in prompts]
    replies = sorted(write_replies(backbone or Backbone(loaded.model), loaded.checkpoint, asked, seed))
    assert [number for number, _ in replies] == list(range(len(prompts)))
    return [reply for _, reply in replies]


def generated(plain, prompts, count, **options):
    """transformers' greedy reply to each prompt by itself."""
    replies = []
    for prompt in prompts:
        ids = torch.from_numpy(prompt)[None].long()
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        replies.append(
            plain.generate(**inputs, max_new_tokens=count, do_sample=False, **options)[0, len(prompt) :].tolist()
        )
    return replies
