"""What rows have in common is computed once, and each row's values are those that it has alone."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import actcache
from actcache.model import Backbone, Forward, LanguageModel, Sampling, attention_kernels, packing, running_order
from actcache.model.prefixes import families, shared_lengths
from actcache.settings import SITES, ModelSpec
from tests import tiny
from tests.actcache.model.plain import (
    RELATED,
    assert_runs_as_alone,
    exchange,
    keeping_all,
    on_cpu,
    plainly_loaded,
    written,
)


def backbone_of(folder):
    return Backbone(LanguageModel(on_cpu(folder)).model)


def passes(backbone, *calls):
    """The number of tokens in each pass, when one `Forward` is called on each of these lists in its best order."""
    forward = keeping_all(backbone)
    assert backbone.packs or backbone.resumes  # their trials are not counted
    sizes = []
    embedding = backbone.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel())):
        for exchanges in calls:
            list(forward.run([exchanges[row] for row in running_order([tokens.ids for tokens in exchanges])]))
    return sizes


@pytest.fixture(scope="module")
def sliding(tmp_path_factory):
    folder = tiny.save_model(
        tmp_path_factory.mktemp("gemma"), "gemma3_text", sliding_window=5, sliding_window_pattern=2
    )
    return backbone_of(folder), plainly_loaded(folder, "gemma3_text")


STRETCHES = st.lists(st.tuples(st.integers(1, 2), st.sampled_from([1, 4, 13])), min_size=1, max_size=3)


@given(
    st.lists(st.tuples(STRETCHES, st.integers(0, 20)), min_size=1, max_size=5), st.integers(1, 60), st.integers(1, 30)
)
def test_any_rows_in_any_order_batch_and_block_have_their_own_values(sliding, rows, batch_tokens, block):
    backbone, plain = sliding
    exchanges = [
        exchange(*stretches, opening=opening % sum(size for _, size in stretches)) for stretches, opening in rows
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "CPU_BLOCK", block)
        assert_runs_as_alone(keeping_all(backbone, batch_tokens=batch_tokens), exchanges, plain)


def test_nested_prefixes_are_computed_once(model):
    chats = [[(1, 50), (chat, 40), (20, 40), (21, 40)] for chat in (10, 11, 12)]
    requests = [exchange(*chat[:turns]) for turns in (2, 3, 4) for chat in chats]
    run_again = 2 * len(chats)  # the last token of a request that another one continues
    assert sum(passes(backbone_of(model), requests)) == 50 + 120 * len(chats) + run_again


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_long_prefix_is_computed_once_for_many_calls(family, tmp_path):
    calls = [[exchange((1, 256), (name, 10)) for name in names] for names in ((2, 3), (4, 5))]
    assert passes(backbone_of(tiny.save_model(tmp_path, family)), *calls) == [256, 20, 20]


def test_values_do_not_depend_on_the_call_before(model):
    backbone = Backbone(LanguageModel(on_cpu(model)).model.bfloat16())
    exchanges = [exchange((1, 200), (name, 10)) for name in (2, 3)]
    expected = [torch.cat([acts for (acts,) in pieces], 2) for pieces in keeping_all(backbone).run(exchanges)]
    forward = keeping_all(backbone)
    for before in (RELATED, RELATED[:3], [exchange((1, 230)), exchange((1, 150), (7, 3))]):
        list(forward.run(before))
        for pieces, acts_SLTH in zip(forward.run(exchanges), expected, strict=True):
            assert torch.equal(torch.cat([acts for (acts,) in pieces], 2), acts_SLTH)


def test_a_context_that_no_row_stores_is_not_encoded(model):
    encoded = []

    def reduce(_site, _layer, acts):
        encoded.append(acts.shape[1])
        return (acts,)

    exchanges = [exchange((1, 100), (name, 10), opening=90) for name in (2, 3)]
    list(Forward(backbone_of(model), ["attn"], [0], reduce).run(exchanges))
    assert encoded == [30]


def test_one_pass_serves_all_sites_and_stops_after_the_last_wanted_layer(model):
    backbone = backbone_of(model)
    forward = Forward(backbone, SITES, [1], lambda *found: found[2:])
    assert backbone.packs
    decoder, seen = backbone.model.model, []
    for name, module in (
        {"norm": decoder.norm, "head": backbone.model.lm_head} | dict(enumerate(decoder.layers))
    ).items():
        module.register_forward_pre_hook(lambda *_, name=name: seen.append(name))
    list(forward.run(RELATED))
    assert seen == [0, 1]


def test_a_log_of_chats_is_extracted_with_each_turn_run_once(model, tmp_path, monkeypatch):
    def turn(role, chat, number):
        return {"role": role, "content": f"{chat} says {number}: " + "tea and maps " * 3}

    chats = [[turn(role, chat, number) for number in range(5) for role in ("user", "assistant")] for chat in "abcdefgh"]
    rows = [{"label": 0, "messages": chat[:length]} for length in (2, 4, 6, 8, 10) for chat in chats]
    sizes, run_layers = [], packing.run_layers

    def counting(model, ids, *rest, **inputs):
        sizes.append(ids.numel())
        run_layers(model, ids, *rest, **inputs)

    actcache.extract(rows[:1], model, tmp_path / "first", device="cpu", workers=(workers := actcache.Workers()))
    monkeypatch.setattr(packing, "run_layers", counting)
    store = actcache.extract(rows, model, tmp_path / "log", device="cpu", workers=workers)
    workers.release_model()
    assert len(set(store.array("part"))) > 1
    assert sum(sizes) < 1.05 * store.array("length")[-len(chats) :].sum()


def test_families_are_whole_and_in_random_order():
    exchanges = [exchange((1, 60), (10 + row // 3, 40), (100 + row, 5)) for row in range(60)]
    found = families(exchanges, most_tokens=400, seed=0)
    assert sorted(found) == [[row, row + 1, row + 2] for row in range(0, 60, 3)] != found
    assert found != families(exchanges, most_tokens=400, seed=1)
    assert sorted(families(exchanges, most_tokens=1, seed=0)) == [[row] for row in range(60)]


def test_a_rows_one_shared_prefix_is_the_one_that_saves_most():
    under_prompt = [exchange((1, 40), (name, 5)) for name in (2, 3, 4)]
    in_context = [exchange((1, 40), (5, 300), (name, 5)) for name in (6, 7)]
    by_chance = [exchange((8, 10), (name, 50)) for name in (2, 3)]
    rows = [tokens.ids for tokens in under_prompt + in_context + by_chance]
    assert shared_lengths(rows).tolist() == [40, 40, 40, 340, 340, 0, 0]
    assert running_order(rows) == [3, 4, 0, 1, 2, 5, 6]
    assert running_order([]) == shared_lengths([]).tolist() == []


def test_a_pair_shares_its_long_prefix_however_many_rows_share_a_short_one():
    rows = [exchange((1, 40), (pair, 300), (name, 5)).ids for pair in range(2, 30) for name in (30, 31)]
    assert set(shared_lengths(rows).tolist()) == {340}


def test_a_chat_of_very_many_requests_is_ordered():
    ids = np.arange(40_000, dtype=np.int32)
    assert running_order([ids[:length] for length in range(32, len(ids), 32)]) == list(reversed(range(1249)))


def test_cudnn_attention_is_off_in_our_passes_and_back_on_after_the_last_thread(model):
    backbone, enabled = backbone_of(model), []
    backbone.model.model.embed_tokens.register_forward_pre_hook(
        lambda *_: enabled.append(torch.backends.cuda.cudnn_sdp_enabled())
    )
    list(keeping_all(backbone).run(RELATED))
    assert enabled and not any(enabled)

    first, second = attention_kernels(), attention_kernels()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    second.__exit__(None, None, None)
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_long_rows_in_bfloat16_are_as_near_the_exact_values_as_the_models_own_attention(tmp_path):
    folder = tiny.save_model(tmp_path, num_attention_heads=4, num_key_value_heads=2)
    exchanges = [exchange((1, 300), (2, 110)), exchange((1, 300), (3, 9)), exchange((1, 300), (3, 4), (4, 21))]

    def values(dtype, share):
        backbone = Backbone(LanguageModel(ModelSpec(str(folder), device="cpu", dtype=dtype)).model)
        assert backbone.packs
        pieces = [acts for row in keeping_all(backbone, share=share).run(exchanges) for (acts,) in row]
        return torch.cat(pieces, dim=2).float()

    exact = values("float32", share=False)
    assert (values("bfloat16", share=True) - exact).norm() < 1.3 * (values("bfloat16", share=False) - exact).norm()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_ignores_our_positions_or_its_cache_fails_the_trial(dtype, model):
    loaded = LanguageModel(ModelSpec(str(model), device="cpu", dtype=dtype)).model
    assert Backbone(loaded).packs and Backbone(loaded).resumes
    loaded.model.register_forward_pre_hook(
        lambda _, __, inputs: ((), {"input_ids": inputs["input_ids"], "use_cache": False}), with_kwargs=True
    )
    assert not Backbone(loaded).packs and not Backbone(loaded).resumes


@pytest.mark.cuda
def test_cuda_gives_related_rows_their_own_values(model):
    backbone = Backbone(LanguageModel(ModelSpec(str(model), device="cuda", dtype="float32")).model)
    assert backbone.packs
    assert_runs_as_alone(keeping_all(backbone), RELATED, plainly_loaded(model, "llama"))


def test_the_host_does_not_wait_for_a_packed_pass_and_waits_once_for_a_step_of_replies(model, card):
    loaded = LanguageModel(ModelSpec(str(model), device="cuda"))
    backbone = Backbone(loaded.model)
    forward = keeping_all(backbone)
    assert backbone.packs
    card.waits.clear()
    list(forward.run(RELATED))
    assert not card.waits

    def waits(tokens):
        card.waits.clear()
        replies = written(loaded, [RELATED[4].ids, RELATED[5].ids], Sampling(tokens, temperature=1), 1, backbone)
        assert list(map(len, replies)) == [tokens] * 2
        return card.waits.copy()

    extra = waits(5) - waits(2)
    assert extra.total() == 3, extra
