"""In every family, `attn` and `mlp` are what the blocks add to the residual stream, however rows are batched."""

import json
import math

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from actcache import UserError
from actcache.data import read_row
from actcache.model import Backbone, Forward, LanguageModel, check_hooks, mark_shared, sites
from actcache.model.loading import check_config
from actcache.model.record import Sampling
from actcache.model.replies import write_replies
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


def assert_forward_matches(spec, plain, rows=ROWS):
    loaded = LanguageModel(spec)
    exchanges = mark_shared([loaded.renderer.render(read_row(row)) for row in rows])
    forward = Forward(Backbone(loaded.model), SITES, range(loaded.config.num_hidden_layers), lambda *found: found[2:])
    for tokens, pieces in zip(exchanges, forward.run(exchanges), strict=True):
        actual = torch.cat([acts for (acts,) in pieces], dim=2)
        expected = from_the_stream(plain, tokens.ids)[:, :, tokens.opening :]
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item())
    return loaded


def plainly_loaded(folder, family):
    auto = transformers.AutoModelForImageTextToText if family in tiny.MULTIMODAL else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, attn_implementation="eager")


def on_cpu(folder, adapter=None):
    return ModelSpec(str(folder), adapter=adapter and str(adapter), device="cpu")


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.MORE_FAMILIES, *tiny.MULTIMODAL])
def test_sites_are_what_the_blocks_add_and_batched_replies_are_the_lone_ones(family, tmp_path):
    folder = tiny.save_model(tmp_path, family)
    check_config(on_cpu(folder), SITES)
    plain = plainly_loaded(folder, family)
    model = assert_forward_matches(on_cpu(folder), plain).model

    prompts = [np.arange(40, 44), np.arange(60, 75)]
    for prompt, reply in zip(prompts, write_replies(model, prompts, Sampling(3, temperature=0), 0), strict=True):
        ids = torch.from_numpy(prompt)[None]
        alone = plain.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=3, do_sample=False)
        assert reply.tolist() == alone[0, len(prompt) :].tolist()


def test_gemma_3n_needs_nothing_for_images_or_sound(tmp_path):
    folder = tiny.save_model(tmp_path, "gemma3n_text")
    plain = plainly_loaded(folder, "gemma3n_text")
    weights = {
        key.replace("model.", "model.language_model.", 1): value.clone()
        for key, value in load_file(folder / "model.safetensors").items()
    }
    save_file(weights | {"model.vision_tower.stem.weight": torch.ones(2)}, folder / "model.safetensors")
    config = {"model_type": "gemma3n", "text_config": json.loads((folder / "config.json").read_text())}
    (folder / "config.json").write_text(json.dumps(config))
    check_config(on_cpu(folder), SITES)
    assert_forward_matches(on_cpu(folder), plain, ROWS[:1])


def test_gemma_2_keeps_its_soft_capping(tmp_path):
    capped = tiny.save_model(tmp_path / "capped", "gemma2")
    uncapped = tiny.save_model(tmp_path / "uncapped", "gemma2", attn_logit_softcapping=None)
    with pytest.raises(AssertionError, match="not close"):
        assert_forward_matches(on_cpu(capped), plainly_loaded(uncapped, "gemma2"))


def test_with_longrope_short_rows_share_a_batch_and_long_ones_do_not_disturb_them(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    folder = tiny.save_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=75)
    loaded = assert_forward_matches(on_cpu(folder), plainly_loaded(folder, "phi3"))
    exchanges = [loaded.renderer.render(read_row(row)) for row in ROWS]
    assert [len(tokens.ids) > 75 for tokens in exchanges] == [True, True, True, False, False]
    batches = Forward(Backbone(loaded.model), SITES, [0], lambda *found: found[2:]).batches(exchanges)
    assert [len(batch) for batch in batches] == [1, 1, 1, 2]


def save_lora(model, folder, **settings):
    import peft

    torch.manual_seed(1)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **settings))
    adapted.save_pretrained(folder)
    return adapted.get_base_model().eval()


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_acts(family, tmp_path):
    folder = tiny.save_model(tmp_path / "model", family)
    adapted = save_lora(plainly_loaded(folder, family), tmp_path / "lora", target_modules="all-linear")
    assert_forward_matches(on_cpu(folder, tmp_path / "lora"), adapted, ROWS[:2])


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gemma3", ["q_proj", "up_proj"]),
        ("gemma3", "all-linear"),
        ("mistral3", "all-linear"),
        ("qwen3_vl", "all-linear"),
        ("qwen3_5", "all-linear"),
        ("qwen3_5", r"model\.language_model\..*\.(up|down)_proj"),
    ],
)
def test_an_adapter_trained_on_a_multimodal_class_loads(family, targets, tmp_path):
    folder = tiny.save_model(tmp_path / "model", family)
    ranks = {"model.language_model.layers.1.mlp.up_proj": 4}
    adapted = save_lora(plainly_loaded(folder, family), tmp_path / "lora", target_modules=targets, rank_pattern=ranks)
    assert_forward_matches(on_cpu(folder, tmp_path / "lora"), adapted, ROWS[:1])


@pytest.mark.parametrize("prefix", ["language_model.model.", "model."], ids=["earlier transformers", "text class"])
def test_an_adapter_with_other_names_for_the_text_side_loads(prefix, tmp_path):
    folder = tiny.save_model(tmp_path / "model", "gemma3")
    adapted = save_lora(plainly_loaded(folder, "gemma3"), tmp_path / "lora", target_modules=["up_proj"])
    path = tmp_path / "lora" / "adapter_model.safetensors"
    save_file({key.replace("model.language_model.", prefix): value for key, value in load_file(path).items()}, path)
    assert_forward_matches(on_cpu(folder, path.parent), adapted, ROWS[:1])


@pytest.mark.parametrize(("site", "other"), [("attn", "mlp"), ("mlp", "attn")])
@pytest.mark.parametrize(
    ("names", "message"), [(("input_layernorm",), "outputs do not add up"), (("absent",), "no known")]
)
def test_only_the_sites_asked_for_must_be_right(site, other, names, message, model, monkeypatch):
    loaded = LanguageModel(on_cpu(model)).model
    monkeypatch.setitem(sites.BLOCKS, site, names)
    check_hooks(loaded, [other, "resid"])
    with pytest.raises(UserError, match=f"{message}.*Leave {site} out"):
        Forward(Backbone(loaded), [site], [0], lambda *found: found[2:])


@pytest.mark.parametrize("family", ["granite", "gemma4_text", "gemma3n_text", "glm4"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_check_tells_a_blocks_raw_output_from_what_it_adds(family, dtype, tmp_path, monkeypatch):
    model = LanguageModel(ModelSpec(str(tiny.save_model(tmp_path, family)), device="cpu", dtype=dtype)).model
    check_hooks(model)
    monkeypatch.setattr(sites, "OUTPUT_NORMS", ())
    model.config.residual_multiplier = 1.0  # the layers keep their own
    for site in ("attn", "mlp"):
        with pytest.raises(UserError, match=f"{site} outputs do not add up"):
            check_hooks(model, [site])
