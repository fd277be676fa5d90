"""What the model is made to do besides reading rows: write replies, and read the fixed texts."""

import itertools
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from actcache import UserError
from actcache.model import Backbone, LanguageModel, Renderer, decoding, reference_of, replies
from actcache.model.decoding import DecodingBatch
from actcache.model.loading import without_adapter
from actcache.model.record import Sampling, sampling_used
from actcache.model.reference import fixed_exchanges, reference_ids
from actcache.settings import ModelSpec
from tests import templates, tiny
from tests.actcache.model.plain import (
    edited,
    exchange,
    from_the_stream,
    generated,
    on_cpu,
    plainly_loaded,
    written,
)

KEY_BYTES = 3 * 2 * 8 * 4  # layers, keys and values, the one head's width, float32
PROMPTS = [np.arange(start, start + length) for start, length in [(10, 3), (30, 9), (50, 5), (70, 9)]]
# Two contexts with three rows each, a row that is there twice, and two that share nothing.
IN_CONTEXT = [
    exchange((context, size), (row, 3 * row)).ids for context, size in [(1, 40), (2, 70)] for row in (3, 4, 5)
]
IN_CONTEXT += [exchange((6, 35)).ids, exchange((6, 35)).ids, *PROMPTS[:2]]


def with_generation_config(model, tmp_path, **settings):
    folder = shutil.copytree(model, tmp_path / "model")
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings | {"_from_model_config": False}))
    return folder


@pytest.fixture
def loaded(model):
    return LanguageModel(on_cpu(model))


@pytest.fixture
def talkative(model, tmp_path):
    """A model whose replies end early, and at different lengths."""
    return with_generation_config(model, tmp_path, eos_token_id=[257, *range(0, 250, 7)])


@pytest.fixture(params=["joining", "padded"])
def batches(request, monkeypatch):
    if request.param == "padded":
        monkeypatch.setattr(Backbone, "packs", False)


@pytest.fixture
def steps(monkeypatch):
    """The number of rows in each step, after the one of the trial."""
    sizes, step = [], DecodingBatch.step

    def counted(batch, ids, positions):
        sizes.append(len(ids))
        return step(batch, ids, positions)

    monkeypatch.setattr(DecodingBatch, "step", counted)
    return sizes


@pytest.mark.parametrize(("rows", "tokens"), [(128, 10_000), (3, 10_000), (128, 130), (128, 1)])
def test_greedy_replies_are_the_lone_ones_as_rows_leave_join_and_are_put_back(
    rows, tokens, talkative, monkeypatch, batches
):
    for name, value in {
        "MOST_CPU_ROWS": rows,
        "_memory": lambda _: tokens * KEY_BYTES,
        "ROUND": 4,
        "HEADROOM": 4,
    }.items():
        monkeypatch.setattr(replies, name, value)
    monkeypatch.setattr(decoding, "CPU_SHELF_OVERHEAD", 8)
    expected = generated(plainly_loaded(talkative, "llama"), IN_CONTEXT, 20)
    assert len(set(map(len, expected))) > 3
    assert written(LanguageModel(on_cpu(talkative)), IN_CONTEXT, Sampling(20)) == expected


def test_a_row_that_has_ended_gives_its_place_to_another(talkative, monkeypatch, steps):
    monkeypatch.setattr(replies, "MOST_CPU_ROWS", 4)
    prompts = [np.array([row, 7]) for row in range(24)]
    tokens = sum(map(len, written(LanguageModel(on_cpu(talkative)), prompts, Sampling(20, temperature=1))))
    assert sum(steps[1:]) == tokens
    assert len(steps[1:]) <= tokens / 4 + 20


def test_a_context_is_read_once_and_takes_memory_once(loaded, monkeypatch, steps):
    monkeypatch.setattr(replies, "_memory", lambda _: KEY_BYTES * (300 + 6 * (5 + replies.HEADROOM)))
    monkeypatch.setattr(replies, "_decodes_rightly", lambda _: True)
    backbone, read = Backbone(loaded.model), []
    assert backbone.key_bytes == KEY_BYTES
    loaded.model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))
    written(loaded, [exchange((1, 300), (row, 5)).ids for row in range(2, 8)], Sampling(1), backbone=backbone)
    assert (sum(read), steps) == (300 + 6 * 5, [6])


def test_a_prefix_of_many_rows_does_not_pad_those_of_pairs():
    readers = {decoding.KeySpan(0, 400): list(range(300))}
    readers |= {decoding.KeySpan(0, 400 + pair): [300 + 2 * pair, 301 + 2 * pair] for pair in range(50)}
    assert sum(shelf.readers.size for shelf in decoding._shelves(readers, 0, torch.device("cpu"))) == 400


@pytest.mark.parametrize("top_k", [0, 20])
def test_a_sampled_reply_follows_from_the_seed_and_its_own_prompt(top_k, loaded, batches):
    state, sampling = torch.get_rng_state(), Sampling(6, temperature=1, top_k=top_k)
    together = written(loaded, PROMPTS, sampling, seed=1)
    assert together == [written(loaded, [prompt], sampling, seed=1)[0] for prompt in PROMPTS]
    assert together != written(loaded, PROMPTS, sampling, seed=2)
    assert written(loaded, PROMPTS, Sampling(6, temperature=1, top_p=1e-6)) == written(loaded, PROMPTS, Sampling(6))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("own", [{"top_k": 8, "top_p": 0.8}, {"top_k": 0, "min_p": 0.4}])
def test_tokens_are_drawn_from_transformers_own_distribution(own, model, tmp_path):
    folder = with_generation_config(model, tmp_path, do_sample=True, temperature=0.5, **own)
    loaded = LanguageModel(on_cpu(folder))
    loaded.model.model.embed_tokens.weight.data[:50] = loaded.model.model.embed_tokens.weight.data[0]
    prompts = [
        np.array([first, second, 99]) for first in range(50) for second in range(40)
    ]  # alike but for their draws
    counts = np.bincount([token for (token,) in written(loaded, prompts, Sampling(1))], minlength=259)
    options = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    shares = loaded.model.generate(torch.tensor([[0, 0, 99]]), **options).scores[0][0].softmax(0).numpy()
    assert (shares > 0).sum() > 2
    assert np.array_equal(counts > 0, shares > 0)
    assert np.abs(counts / len(prompts) - shares).max() < 0.035


@pytest.mark.parametrize(
    "own",
    [
        {"repetition_penalty": 5.0},
        {"no_repeat_ngram_size": 1},
        {"min_new_tokens": 8},
        {"suppress_tokens": [*range(99)]},
    ],
)
def test_the_generation_configs_processors_apply_to_each_row_as_if_alone(own, talkative, tmp_path, batches):
    folder = with_generation_config(talkative, tmp_path / "own", **own)
    expected = generated(plainly_loaded(folder, "llama"), IN_CONTEXT[3:], 10)
    assert expected != generated(plainly_loaded(talkative, "llama"), IN_CONTEXT[3:], 10)
    assert written(LanguageModel(on_cpu(folder)), IN_CONTEXT[3:], Sampling(10)) == expected


def test_a_reply_ends_at_a_stop_string(model, loaded, tmp_path, batches):
    prompts = [np.arange(start, start + 4) for start in range(8)]
    endless = written(loaded, prompts, Sampling(8))
    token = next(token for token in endless[0][1:] if token < 94)  # a printable character
    folder = with_generation_config(model, tmp_path, stop_strings=[loaded.tokenizer.decode([token])])
    expected = [reply[: reply.index(token) + 1] if token in reply else reply for reply in endless]
    assert written(LanguageModel(on_cpu(folder)), prompts, Sampling(8)) == expected != endless


def test_huge_attention_logits_keep_their_differences_in_bfloat16():
    """As in the first layer of Qwen2, whose keys and queries have large biases."""
    torch.manual_seed(0)
    query, keys, values = (torch.randn(1, 1, tokens, 32).bfloat16() for tokens in (1, 40, 40))
    query[..., 0] = keys[..., 0] = 64
    span = decoding.KeySpan(0, 39, {"layer": (keys, values)})
    batch = DecodingBatch(SimpleNamespace(device=query.device), [span], [None], steps=1)
    batch._positions_R = torch.tensor([39])
    actual = batch._attend("layer", query, keys[:, :, 39:], values[:, :, 39:], None, {})
    expected = torch.nn.functional.scaled_dot_product_attention(query.float(), keys.float(), values.float())
    assert (actual - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(
    ("asked", "own", "used"),
    [
        ({}, {}, (0.0, 1.0, 50)),
        ({}, {"do_sample": True, "temperature": 0.6, "top_k": 20}, (0.6, 1.0, 20)),
        ({"temperature": 0}, {"do_sample": True, "top_p": 0.9}, (0, 0.9, 50)),
        ({"top_p": 0.5}, {}, (1.0, 0.5, 50)),
    ],
)
def test_the_models_own_settings_fill_what_is_left_open(asked, own, used):
    assert sampling_used(Sampling(4, **asked), transformers.GenerationConfig(**own)) == Sampling(4, *used)


@pytest.mark.parametrize("wrong", [{"max_tokens": 0}, {"temperature": -1}, {"top_p": 0}, {"top_k": -1}])
def test_impossible_sampling_is_refused(wrong):
    with pytest.raises(UserError, match="must be"):
        Sampling(**{"max_tokens": 4} | wrong)


def test_a_reply_ends_with_the_context(tmp_path, batches):
    loaded = LanguageModel(on_cpu(tiny.save_model(tmp_path, "gpt2", max_position_embeddings=30)))
    prompts = [np.arange(length) for length in (3, 28, 5, 28, 4, 6, 7, 8, 9, 10, 11)]
    assert [len(reply) for reply in written(loaded, prompts, Sampling(6))] == [6, 2, 6, 2, *[6] * 7]
    with pytest.raises(UserError, match="no room for a reply"):
        written(loaded, [np.arange(30)], Sampling(6))


def test_a_batch_that_does_not_fit_goes_on_smaller(loaded, batches):
    sampling = Sampling(6, temperature=1)
    expected, passes, most_rows = written(loaded, IN_CONTEXT, sampling), itertools.count(), 2

    def small_memory(_module, inputs):
        if next(passes) > 4 and len(inputs[0]) > most_rows:
            raise torch.OutOfMemoryError

    loaded.model.lm_head.register_forward_pre_hook(small_memory)
    assert written(loaded, IN_CONTEXT, sampling) == expected
    passes, most_rows = itertools.count(), 0
    with pytest.raises(UserError, match="Out of GPU memory while replying"):
        written(loaded, IN_CONTEXT, sampling)


def test_a_checkpoint_without_a_head_writes_nothing(model, tmp_path):
    headless = edited(model, tmp_path, lambda weights: weights.pop("lm_head.weight"))
    with pytest.raises(UserError, match="no language-model head"):
        written(LanguageModel(on_cpu(headless)), PROMPTS, Sampling(4))


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "lfm2"])
def test_cuda_writes_the_cpus_replies(family, tmp_path):
    folder = with_generation_config(tiny.save_model(tmp_path / "plain", family), tmp_path, repetition_penalty=1.5)
    on_card = LanguageModel(ModelSpec(str(folder), device="cuda", dtype="float32"))
    assert replies._decodes_rightly(on_card.model) or family == "lfm2"
    for sampling in (Sampling(3), Sampling(3, temperature=1, top_p=0.9)):
        assert written(on_card, IN_CONTEXT, sampling) == written(LanguageModel(on_cpu(folder)), IN_CONTEXT, sampling)


def test_the_reference_is_the_base_models_while_the_adapter_is_off(model, tmp_path):
    adapted = LanguageModel(on_cpu(model, tiny.save_adapter(tmp_path, model)))
    ids = reference_ids(adapted.tokenizer)
    expected = from_the_stream(plainly_loaded(model, "llama"), ids)[1, [0, 2]].transpose(0, 1)
    with without_adapter(adapted.model):
        base = reference_of(adapted.model, ids, ["mlp"], [0, 2])
    torch.testing.assert_close(base.activations["mlp"], expected, rtol=1e-3, atol=1e-4)
    assert not torch.allclose(reference_of(adapted.model, ids, ["mlp"], [0, 2]).activations["mlp"], expected, atol=0.05)


@pytest.mark.parametrize("template", [None, templates.CHANNELS, tiny.CHATML])
@pytest.mark.parametrize("context", [None, 16, 100])
def test_the_fixed_text_fits_any_context_and_leaves_out_position_0(template, context):
    renderer = Renderer(tiny.tokenizer(template))
    exchanges = fixed_exchanges(renderer, context)
    assert all(0 < tokens.opening < len(tokens.ids) <= (context or 999) for tokens in exchanges)
    assert context or sum(tokens.length for tokens in exchanges) > 2000
    with_options = fixed_exchanges(renderer.with_options({"effort": "high"}), context)
    assert [tokens.ids.tolist() for tokens in with_options] == [tokens.ids.tolist() for tokens in exchanges]
