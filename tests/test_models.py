"""Stored activations are the model's own, and a model that cannot give them is refused."""

import gc
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import actcache
from actcache import UserError
from actcache.encodings import ENCODINGS
from actcache.extraction import recorder
from actcache.model.loading import load_model, weight_signature
from actcache.settings import SITES, ModelSpec
from tests import tiny

PROMPT = {"role": "system", "content": "Answer in few words, and name no animals at all."}
ROWS = tiny.rows(5) + [row | {"messages": [PROMPT, *row["messages"]]} for row in tiny.rows(3, seed=1)]
HYBRID = tiny.FAMILIES["qwen3_moe"] | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "shared_expert_intermediate_size": 8,
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 4),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}


@pytest.fixture
def extract(tmp_path):
    def extract(model, rows=ROWS, name="store", **options):
        options = {"encoding": "bf16", "device": "cpu", "part_tokens": 512, "workers": workers} | options
        return actcache.extract(rows, model, tmp_path / f"{name}.zarr", **options)

    workers = actcache.Workers()  # left open, so that the model loads once
    gc.freeze()  # each change of model collects garbage, which is slow with all of transformers to search
    return extract


def plain_hooks(folder, store, rows=ROWS, adapter=None):
    """What `tiny.values` should give, from one whole forward pass for each row."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    tokenizer, family = transformers.AutoTokenizer.from_pretrained(folder), model.config.model_type
    layers, seen, expected = model.transformer.h if family == "gpt2" else model.model.layers, [], []
    for layer in layers:
        if family.startswith("gemma"):
            blocks = layer.post_attention_layernorm, layer.post_feedforward_layernorm
        else:
            blocks = next(block for name, block in layer.named_children() if name.endswith("attn")), layer.mlp
        for block in (*blocks, layer):
            block.register_forward_hook(lambda _, __, out: seen.append(out[0] if isinstance(out, tuple) else out))
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    for row, exchange in zip(rows, store, strict=True):
        if tokenizer.chat_template:
            ids = tokenizer.apply_chat_template(row["messages"], return_dict=False)
        else:
            ids = tokenizer.encode(row["text"])
        length = len(exchange.token_ids)
        assert ids[-length:] == exchange.token_ids
        seen.clear()
        with torch.no_grad():
            model(input_ids=torch.tensor([ids]))
        expected.append(torch.cat(seen).unflatten(0, (-1, 3)).permute(1, 2, 0, 3)[:, -length:])
    return torch.cat(expected, 1)


def assert_same_in_bf16(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2**-7, atol=1e-4)


@pytest.fixture
def passes(monkeypatch):
    """The name and input shape of each embedding and decoder layer that runs, and of the final norm and head."""
    seen = []

    def load(spec):
        loaded = load_model(spec)
        parts = {"embedding": loaded.model.embed_tokens, "norm": loaded.model.norm, "head": loaded.lm_head}
        for name, module in (parts | dict(enumerate(loaded.model.layers))).items():
            module.register_forward_pre_hook(lambda _, inputs, name=name: seen.append((name, inputs[0].shape)))
        return loaded

    calibrate = recorder.Recorder.calibrate
    monkeypatch.setattr(recorder, "load_model", load)
    monkeypatch.setattr(recorder.Recorder, "calibrate", lambda *arguments: (calibrate(*arguments), seen.clear())[0])
    recorder.release_model()
    yield seen
    recorder.release_model()


@pytest.mark.parametrize("adapted", [False, True], ids=["base", "lora"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_stored_activations_match_plain_hooks(family, adapted, extract, tmp_path):
    folder = tiny.save_model(tmp_path / "model", family)
    adapter = tiny.save_adapter(tmp_path / "adapter", folder) if adapted else None
    store = extract(folder, adapter=adapter)
    attn, mlp, resid = stored = tiny.values(store)
    assert_same_in_bf16(stored, plain_hooks(folder, store, adapter=adapter))
    terms = torch.stack([resid[:, :-1], attn[:, 1:], mlp[:, 1:], -resid[:, 1:]])
    assert (terms.sum(0).abs() <= 2**-8 * terms.abs().sum(0) + 1e-6).all()
    if adapted:
        assert not torch.allclose(stored, plain_hooks(folder, store), atol=0.05)
        assert store.manifest.signature == weight_signature(load_model(ModelSpec(str(folder), dtype="bfloat16")))


@pytest.mark.parametrize("layers", [[0], [0, 1, 2]])
def test_a_hybrid_matches_plain_hooks(layers, extract, tmp_path):
    folder = tiny.save_model(tmp_path / "model", "qwen3_next", **HYBRID)
    store = extract(folder, layers=layers)
    assert_same_in_bf16(tiny.values(store), plain_hooks(folder, store)[:, :, layers])


def test_a_base_model_stores_all_of_a_text(extract, tmp_path):
    folder, rows = tiny.save_model(tmp_path / "model", "gpt2", template=None), [{"text": "tea and maps"}, {"text": "a"}]
    store = extract(folder, rows)
    assert [row.text for row in store] == ["tea and maps", "a"]
    assert_same_in_bf16(tiny.values(store), plain_hooks(folder, store, rows))


def test_gemma_2_keeps_its_soft_capping(extract, tmp_path):
    capped = tiny.save_model(tmp_path / "capped", "gemma2")
    uncapped = tiny.save_model(tmp_path / "uncapped", "gemma2", attn_logit_softcapping=None)
    store = extract(capped)
    assert not torch.allclose(tiny.values(store), plain_hooks(uncapped, store), atol=0.05)


def test_no_value_depends_on_its_batch(model, extract):
    together = extract(model)
    assert_same_in_bf16(tiny.values(extract(model, name="alone", batch_tokens=1, seed=1)), tiny.values(together))
    assert_same_in_bf16(tiny.values(extract(model, ROWS[-1:], "lone")), tiny.values(together.select([-1])))


@pytest.mark.parametrize("rows", [ROWS[:5], ROWS[5:]], ids=["opening", "system prompt"])
def test_a_shared_prefix_is_computed_once(model, extract, passes, rows):
    store = extract(model, rows, batch_tokens=1)  # so that there is no padding
    whole = [tiny.tokenizer().apply_chat_template(row["messages"], return_dict=False) for row in rows]
    prefix = store[0].table["shared"][0]
    assert prefix >= len("Be kind." if rows[0] is ROWS[0] else PROMPT["content"]) + len("system")
    computed = sum(shape.numel() for name, shape in passes if name == "embedding")
    assert computed == sum(map(len, whole)) - prefix * (len(rows) - 1)


def test_one_pass_serves_all_sites_and_stops_after_the_last_wanted_layer(model, extract, passes):
    store = extract(model, ROWS[:1], layers=1)
    assert [name for name, _ in passes] == ["embedding", 0, 1] * 2  # the opening, then the row
    assert_same_in_bf16(tiny.values(store), plain_hooks(model, store, ROWS[:1])[:, :, [1]])


def edited(model, tmp_path, edit):
    folder = shutil.copytree(model, tmp_path / "edited")
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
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


UP = "model.layers.1.mlp.up_proj.weight"
UNUSABLE = {
    "do not add up": lambda _, path: tiny.save_model(path / "m", "bloom"),
    "not causal": lambda _, path: tiny.save_model(path / "m", "gemma3_text", use_bidirectional_attention=True),
    "no known mlp block": lambda _, path: tiny.save_model(path / "m", "bert", is_decoder=True),
    "tokens that the model lacks": lambda _, path: tiny.save_model(path / "m", vocab_size=200, pad_token_id=0),
    "lacks 1 weights": lambda model, path: edited(model, path, lambda weights: weights.pop(UP)),
    "non-finite": lambda model, path: edited(model, path, lambda weights: weights[UP].fill_(torch.nan)),
    "Pickled weights are not read": pickled,
    "Cannot load": cut_short,
    "both a model and an adapter": with_adapter_inside,
    "no folder": lambda _, path: path / "absent",
}


@pytest.mark.parametrize("message", UNUSABLE)
def test_an_unusable_model_is_refused_and_leaves_nothing(message, model, extract, tmp_path):
    with pytest.raises(UserError, match=message):
        extract(UNUSABLE[message](model, tmp_path))
    assert not (tmp_path / "store.zarr").exists()


@pytest.mark.parametrize("other", [{"num_hidden_layers": 4}, {"hidden_size": 32}])
def test_another_models_adapter_is_refused(other, model, extract, tmp_path):
    adapter = tiny.save_adapter(tmp_path / "adapter", tiny.save_model(tmp_path / "other", **other))
    with pytest.raises(UserError, match="adapter"):
        extract(model, adapter=adapter)


def test_an_adapter_that_lacks_a_weight_is_refused(model, extract, tmp_path):
    path = tiny.save_adapter(tmp_path / "adapter", model) / "adapter_model.safetensors"
    save_file(dict(list(load_file(path).items())[1:]), path)
    with pytest.raises(UserError, match="1 weights are missing"):
        extract(model, adapter=path.parent)


def test_an_adapter_that_waits_for_tokens_is_refused(model, extract, tmp_path):
    config = tiny.save_adapter(tmp_path / "adapter", model) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"alora_invocation_tokens": [5]}))
    with pytest.raises(UserError, match="waits for tokens"):
        extract(model, adapter=config.parent)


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
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_cuda_matches_plain_hooks(family, extract, tmp_path):
    folder = tiny.save_model(tmp_path / "model", family)
    store = extract(folder, device="cuda", dtype="float32")
    assert relative_error(tiny.values(store), plain_hooks(folder, store)) < 0.004
