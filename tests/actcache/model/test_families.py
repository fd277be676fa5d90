"""In every family, `attn` and `mlp` are what the blocks add to the residual stream, however rows are batched."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from actcache import UserError
from actcache.data import read_row
from actcache.model import Backbone, Forward, LanguageModel, check_hooks, replies, sites
from actcache.model.loading import check_config
from actcache.model.record import Sampling
from actcache.settings import SITES, ModelSpec
from tests import tiny
from tests.actcache.model.plain import (
    RELATED,
    ROWS,
    assert_runs_as_alone,
    generated,
    keeping_all,
    on_cpu,
    plainly_loaded,
    written,
)

PROMPTS = [RELATED[row].ids for row in (4, 5, 7, 8)]
HYBRIDS = ("qwen3_next", "qwen3_5", "granitemoehybrid", "lfm2", "nemotron_h")


def assert_forward_matches(spec, plain, rows=ROWS):
    loaded = LanguageModel(spec)
    exchanges = [loaded.renderer.render(read_row(row)) for row in rows]
    assert_runs_as_alone(keeping_all(Backbone(loaded.model)), exchanges, plain)
    return loaded


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.MORE_FAMILIES, *tiny.MULTIMODAL])
def test_sites_are_what_the_blocks_add_and_batched_replies_are_the_lone_ones(family, tmp_path, monkeypatch, caplog):
    folder = tiny.save_model(tmp_path, family)
    check_config(on_cpu(folder), SITES)
    plain = plainly_loaded(folder, family)
    loaded = LanguageModel(on_cpu(folder))
    backbone = Backbone(loaded.model)
    assert backbone.packs == (family not in HYBRIDS)
    assert_runs_as_alone(keeping_all(backbone, batch_tokens=200), RELATED, plain)

    monkeypatch.setattr(replies, "ROUND", 3)
    with caplog.at_level("INFO", "actcache"):
        assert written(loaded, PROMPTS, Sampling(5, temperature=0), backbone=backbone) == generated(plain, PROMPTS, 5)
    assert ("padded batches" in caplog.text) == (family in HYBRIDS)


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


def test_with_longrope_long_rows_do_not_disturb_short_ones(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    folder = tiny.save_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=75)
    loaded = assert_forward_matches(on_cpu(folder), plainly_loaded(folder, "phi3"))
    exchanges = [loaded.renderer.render(read_row(row)) for row in ROWS]
    assert [len(tokens.ids) > 75 for tokens in exchanges] == [True, True, True, False, False]
    prompts = [tokens.ids for tokens in exchanges]
    assert written(loaded, prompts, Sampling(4, temperature=0)) == generated(plainly_loaded(folder, "phi3"), prompts, 4)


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
