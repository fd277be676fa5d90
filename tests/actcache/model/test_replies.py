"""What the model is made to do besides reading rows: write replies, and read the fixed texts."""

import numpy as np
import pytest
import torch
import transformers

from actcache import UserError
from actcache.model import LanguageModel, Renderer, reference_of, replies
from actcache.model.loading import without_adapter
from actcache.model.record import Sampling, sampling_used
from actcache.model.reference import fixed_exchanges, reference_ids
from actcache.model.replies import write_replies
from tests import templates, tiny
from tests.actcache.model.plain import (
    edited,
    from_the_stream,
    on_cpu,
    plainly_loaded,
)

PROMPTS = [np.arange(start, start + length) for start, length in [(10, 3), (30, 9), (50, 5), (70, 9)]]


@pytest.fixture
def loaded(model):
    return LanguageModel(on_cpu(model)).model


def written(model, sampling, seed=0, prompts=PROMPTS):
    return [reply.tolist() for reply in write_replies(model, prompts, sampling, seed)]


def greedy(model, prompt, count):
    ids = prompt.tolist()
    for _ in range(count):
        ids.append(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax().item())
    return ids[len(prompt) :]


def test_greedy_replies_come_in_the_prompts_order_across_batches(loaded, monkeypatch):
    monkeypatch.setattr(replies, "CPU_TOKENS", 30)
    assert written(loaded, Sampling(6)) == [greedy(loaded, prompt, 6) for prompt in PROMPTS]


def test_a_reply_ends_with_its_end_token(loaded):
    endless = written(loaded, Sampling(6))
    loaded.generation_config.eos_token_id = [257, endless[0][2]]
    assert written(loaded, Sampling(6))[0] == endless[0][: endless[0].index(endless[0][2]) + 1]


def test_sampling_follows_the_seed_and_leaves_the_callers_generator_alone(loaded):
    state, sampling = torch.get_rng_state(), Sampling(6, temperature=1)
    assert written(loaded, sampling, seed=1) == written(loaded, sampling, seed=1) != written(loaded, sampling, seed=2)
    assert torch.equal(state, torch.get_rng_state())
    assert written(loaded, Sampling(6, temperature=1, top_p=1e-6)) == written(loaded, Sampling(6, temperature=0))


def test_padding_is_not_penalised_as_repetition(loaded):
    loaded.generation_config.repetition_penalty = 5.0
    loaded.lm_head.weight.data[0] = loaded.lm_head.weight.data[greedy(loaded, PROMPTS[0], 1)[0]] * 1.1
    assert written(loaded, Sampling(1))[0] == written(loaded, Sampling(1), prompts=PROMPTS[:1])[0] == [0]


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


def test_a_reply_ends_with_the_context(tmp_path):
    loaded = LanguageModel(on_cpu(tiny.save_model(tmp_path, "gpt2", max_position_embeddings=11))).model
    assert [len(reply) for reply in written(loaded, Sampling(6))] == [6, 2, 6, 2]
    with pytest.raises(UserError, match="no room for a reply"):
        written(loaded, Sampling(6), prompts=[np.arange(11)])


def test_a_batch_that_does_not_fit_is_halved(loaded, monkeypatch):
    expected, generate = written(loaded, Sampling(4)), loaded.generate

    def small_memory(input_ids, **options):
        if len(input_ids) > 1:
            raise torch.OutOfMemoryError
        return generate(input_ids=input_ids, **options)

    monkeypatch.setattr(loaded, "generate", small_memory)
    assert written(loaded, Sampling(4)) == expected


def test_a_checkpoint_without_a_head_writes_nothing(model, tmp_path):
    headless = edited(model, tmp_path, lambda weights: weights.pop("lm_head.weight"))
    with pytest.raises(UserError, match="no language-model head"):
        written(LanguageModel(on_cpu(headless)).model, Sampling(4))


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
