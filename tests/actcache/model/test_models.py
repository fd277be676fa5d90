"""A model is run with no waste, and one that cannot give right activations is refused."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

import actcache
from actcache import UserError
from actcache.data import read_row
from actcache.encodings import ENCODINGS
from actcache.model import Backbone, LanguageModel, hooked, weight_signature
from actcache.model.loading import check_config
from actcache.model.sites import collect
from actcache.settings import SITES, ModelSpec
from tests import tiny
from tests.actcache.model.plain import (
    ROWS,
    edited,
    from_the_stream,
    on_cpu,
    plainly_loaded,
)


@pytest.fixture
def extract(tmp_path):
    def extract(model, rows=ROWS, name="store", **options):
        options = {"encoding": "bf16", "device": "cpu"} | options
        return actcache.extract(rows, model, tmp_path / f"{name}.zarr", **options)

    return extract


def expected_values(folder, rows, family="llama"):
    """What `tiny.values` should give, from one plain pass for each row."""
    plain, renderer = plainly_loaded(folder, family), LanguageModel(on_cpu(folder)).renderer
    exchanges = [renderer.render(read_row(row)) for row in rows]
    values = [from_the_stream(plain, tokens.ids)[:, :, tokens.opening :] for tokens in exchanges]
    return torch.cat(values, dim=2).transpose(1, 2)


def assert_same_in_bf16(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2**-7, atol=1e-4)


def test_stored_activations_are_the_models_own_whatever_the_batch(model, extract):
    expected = expected_values(model, ROWS)
    assert_same_in_bf16(tiny.values(extract(model)), expected)
    assert_same_in_bf16(tiny.values(extract(model, name="alone", batch_tokens=1)), expected)


def test_a_base_model_stores_all_of_a_text(extract, tmp_path):
    folder, rows = tiny.save_model(tmp_path / "model", "gpt2", template=None), [{"text": "tea and maps"}, {"text": "a"}]
    store = extract(folder, rows)
    assert [row.text for row in store] == ["tea and maps", "a"]
    assert_same_in_bf16(tiny.values(store), expected_values(folder, rows, "gpt2"))


def test_a_store_can_hold_a_site_that_is_zero_in_some_layers(extract, tmp_path):
    folder = tiny.save_model(tmp_path / "model", "nemotron_h")
    stored = tiny.values(extract(folder, ROWS[:1], encoding="int8"))
    assert not stored[SITES.index("mlp"), :, 0].any()
    assert relative_error(stored, expected_values(folder, ROWS[:1], "nemotron_h")) < 0.03


def test_hooks_see_only_their_own_threads_passes(model):
    loaded = LanguageModel(on_cpu(model)).model
    inputs = [torch.arange(start, start + 6)[None] for start in range(0, 80, 10)]
    expected = [collect(loaded, ids)["mlp"] for ids in inputs]
    together = threading.Barrier(len(inputs))

    def run(ids):
        together.wait()
        return [collect(loaded, ids)["mlp"] for _ in range(5)]

    seen = []
    with hooked(loaded, SITES, [0], lambda *found: seen.append(found)), ThreadPoolExecutor(len(inputs)) as threads:
        results = list(threads.map(run, inputs))
    assert not seen
    for repeats, alone in zip(results, expected, strict=True):
        torch.testing.assert_close(repeats, [alone] * 5)
    assert not any(module._forward_hooks for module in loaded.modules())


def configured(model, tmp_path, **changes):
    folder = shutil.copytree(model, tmp_path / "configured")
    (folder / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | changes))
    return folder


def pickled(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(model / "model.safetensors"), folder / "pytorch_model.bin")
    return folder


def cut_short(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "cut")
    (folder / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-100])
    return folder


def with_adapter_inside(model, tmp_path):
    return tiny.save_adapter(shutil.copytree(model, tmp_path / "both"), model)


def quantised(**settings):
    return lambda model, path: configured(model, path, quantization_config=settings)


UP = "model.layers.1.mlp.up_proj.weight"
UNUSABLE_BY_CONFIG = {
    "not causal": lambda _, path: tiny.save_model(path / "m", "gemma3_text", use_bidirectional_attention=True),
    "no known mlp block": lambda _, path: tiny.save_model(path / "m", "bert", is_decoder=True),
    "both a model and an adapter": with_adapter_inside,
    "no folder": lambda _, path: path / "absent",
    "not installed.*bitsandbytes": quantised(quant_method="bitsandbytes", load_in_4bit=True),
    "gptq, needs a library": quantised(quant_method="gptq", bits=4),
    "awq, needs a library": quantised(quant_method="awq", bits=4),
    "not installed.*compressed.tensors": quantised(quant_method="compressed-tensors"),
    "eetq, whose kernels.*--trust-remote-code": quantised(quant_method="eetq"),
    "with zebra, which transformers cannot load": quantised(quant_method="zebra"),
}
UNUSABLE = UNUSABLE_BY_CONFIG | {
    "do not add up": lambda _, path: tiny.save_model(path / "m", "bloom"),
    "tokens that the model lacks": lambda _, path: tiny.save_model(path / "m", vocab_size=200, pad_token_id=0),
    "lacks 1 weights": lambda model, path: edited(model, path, lambda weights: weights.pop(UP)),
    "non-finite": lambda model, path: edited(model, path, lambda weights: weights[UP].fill_(torch.nan)),
    "Pickled weights are not read": pickled,
    "Cannot load": cut_short,
}


@pytest.mark.parametrize("message", UNUSABLE)
def test_an_unusable_model_is_refused_and_leaves_nothing(message, model, extract, tmp_path):
    with pytest.raises(UserError, match=message):
        extract(UNUSABLE[message](model, tmp_path))
    assert not (tmp_path / "store.zarr").exists()


@pytest.mark.parametrize("message", UNUSABLE_BY_CONFIG)
def test_the_config_alone_shows_some_models_to_be_unusable(message, model, tmp_path):
    folder = UNUSABLE[message](model, tmp_path)
    (folder / "model.safetensors").unlink(missing_ok=True)
    with pytest.raises(UserError, match=message):
        check_config(on_cpu(folder), SITES)


def test_a_model_that_is_not_causal_is_known_by_its_behaviour_too(tmp_path):
    with pytest.raises(UserError, match="not causal"):
        Backbone(LanguageModel(on_cpu(tiny.save_model(tmp_path, "bert"))).model)


@pytest.fixture
def fetched(monkeypatch):
    """The hub kernels that transformers asks for. It is given none."""
    names = []

    def refuse(name, *_, **__):
        names.append(name)
        raise FileNotFoundError(name)

    monkeypatch.setattr("transformers.integrations.hub_kernels.is_kernels_available", lambda: True)
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", refuse)
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda model, **_: refuse(type(model).__name__))
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    return names


@pytest.mark.cuda
@pytest.mark.parametrize(
    "named", [{}, {"attn_implementation": "kernels-community/flash-attn2"}, {"experts_implementation": "sonicmoe"}]
)
def test_no_kernel_is_fetched_from_the_hub(named, extract, fetched, tmp_path):
    folder = configured(tiny.save_model(tmp_path / "model", "qwen3_moe"), tmp_path, **named)
    assert len(extract(folder, ROWS[3:], device="cuda", reply=2)) == 2
    assert not fetched


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_an_fp8_checkpoint_loads_with_no_kernel_from_the_hub(device, model, fetched, tmp_path):
    def quantise(weights):
        for name in [name for name in weights if name.endswith("proj.weight")]:
            scale = weights[name].abs().max() / 448
            weights[f"{name}_scale_inv"] = scale.expand(len(weights[name]) // 8, weights[name].shape[1] // 8).clone()
            weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}
    folder = configured(edited(model, tmp_path, quantise), tmp_path, quantization_config=settings)
    check_config(on_cpu(folder), SITES)
    specs = (ModelSpec(str(folder), device=device, dtype="float32"), on_cpu(model))
    loaded, exact = (Backbone(LanguageModel(spec).model, SITES).model for spec in specs)
    assert not fetched
    ids = torch.arange(10)[None]
    assert 0 < relative_error(collect(loaded, ids)["resid"], collect(exact, ids)["resid"]) < 0.15


def test_a_checkpoints_use_cache_false_is_overridden(tmp_path):
    loaded = LanguageModel(on_cpu(tiny.save_model(tmp_path, use_cache=False))).model
    assert loaded.generation_config.use_cache
    assert Backbone(loaded).resumes


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    folder = tiny.save_model(tmp_path, template=None)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML}))
    assert LanguageModel(on_cpu(folder)).tokenizer.chat_template == tiny.CHATML


def test_the_signature_ignores_the_dtype_and_the_adapter(model, tmp_path):
    adapted = ModelSpec(str(model), adapter=str(tiny.save_adapter(tmp_path, model)), device="cpu", dtype="bfloat16")
    assert weight_signature(LanguageModel(adapted).model) == weight_signature(LanguageModel(on_cpu(model)).model)


@pytest.mark.parametrize("other", [{"num_hidden_layers": 4}, {"hidden_size": 32}])
def test_another_models_adapter_is_refused(other, model, tmp_path):
    adapter = tiny.save_adapter(tmp_path / "adapter", tiny.save_model(tmp_path / "other", **other))
    with pytest.raises(UserError, match="adapter"):
        Backbone(LanguageModel(on_cpu(model, adapter)).model)


def test_an_adapter_that_lacks_a_weight_is_refused(model, extract, tmp_path):
    path = tiny.save_adapter(tmp_path / "adapter", model) / "adapter_model.safetensors"
    save_file(dict(list(load_file(path).items())[1:]), path)
    with pytest.raises(UserError, match="1 weights are missing"):
        extract(model, adapter=path.parent)


def test_an_adapter_that_waits_for_tokens_is_refused(model, tmp_path):
    config = tiny.save_adapter(tmp_path / "adapter", model) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"alora_invocation_tokens": [5]}))
    with pytest.raises(UserError, match="waits for tokens"):
        check_config(on_cpu(model, config.parent), SITES)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_row_with_non_finite_values_is_named(encoding, model, extract, tmp_path):
    [token] = tiny.tokenizer().encode("~")
    folder = edited(model, tmp_path, lambda weights: weights["model.embed_tokens.weight"][token].fill_(torch.inf))
    rows = [*ROWS, {"id": "odd", "label": 0, "messages": [{"role": "user", "content": "a" * 200 + "~"}]}]
    with pytest.raises(UserError, match="non-finite activations for the row 'odd'"):
        extract(folder, rows, encoding=encoding)
    assert not actcache.info(tmp_path / "store.zarr")["finished"]


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.cuda
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_cuda_gives_the_cpus_store(encoding, dtype, model, extract):
    rows = ROWS + tiny.rows(200, seed=2)
    exact, cpu = (tiny.values(extract(model, rows, name, encoding=name)) for name in ("bf16", encoding))
    store = extract(model, rows, "cuda", encoding=encoding, device="cuda", dtype=dtype)
    assert (store.sites, actcache.verify(store.files.location)) == (SITES, [])
    rounding = 0.002 if dtype == "float32" else 0.05
    assert relative_error(tiny.values(store), exact) < 1.05 * relative_error(cpu, exact) + rounding


@pytest.mark.cuda
@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.MORE_FAMILIES])
def test_cuda_matches_a_plain_pass(family, extract, tmp_path):
    folder = tiny.save_model(tmp_path / "model", family)
    store = extract(folder, device="cuda", dtype="float32")
    assert relative_error(tiny.values(store), expected_values(folder, ROWS, family)) < 0.004
