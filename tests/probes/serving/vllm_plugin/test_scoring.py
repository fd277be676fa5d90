"""The parts of the vLLM guard that need no vLLM: holding back, the prefix cache's logits, and the hooks."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, strategies as st

from actcache import UserError
from actcache.model import Tokens
from probes.core.projection import Projection
from probes.serving import Scorer
from probes.serving.release import ReleaseRule
from probes.serving.vllm_plugin.hooks import ProjectingHooks
from probes.serving.vllm_plugin.scoring import (
    HeldOutput,
    PrefixCursor,
    PrefixLogitCache,
    ProjectedTokens,
    RequestScorer,
)
from tests import made_up, naive

SYSTEM, USER, ASSISTANT = 0, 1, 2
BLOCK = 4
OPENING = 3


def scorer_of(probe, shadow=False):
    return RequestScorer(Scorer(probe, rows=0, shadow=shadow), PrefixLogitCache(BLOCK, 1000, lambda _: True))


def opened(scorer, prompt, hashes):
    guard = scorer.scorer.guard
    return scorer.open(prompt, PrefixCursor(hashes), ReleaseRule(guard.thresholds.tolist(), shadow=guard.shadow))


def prompt_of(roles):
    return Tokens(
        ids=np.zeros(OPENING + len(roles), np.int32), roles=np.array([SYSTEM] * OPENING + roles), opening=OPENING
    )


def serve(scorer, prompt, sums_TC, chunk, cached=0, preempted_at=None):
    """Play vLLM's part for one request. Its outputs are the positions of the reply's tokens."""
    state = opened(scorer, prompt, range(len(sums_TC) // BLOCK))
    known = len(prompt.ids)
    start = cached
    released = []
    while True:
        stop = min(start + chunk, known)
        scorer.read([ProjectedTokens(state, start, sums_TC[start:stop])])
        if state.must_stop:
            return state, released, True
        released += state.release()
        if state.is_complete:
            return state, released, False
        start = stop
        if stop == known:
            state.held.append(HeldOutput(known, needs=known + 1))
            known += 1
            state.length = known if known == len(sums_TC) else None
        if known == preempted_at:
            start = 0
            preempted_at = None


@given(
    kind=st.sampled_from(made_up.STREAMING),
    roles=st.lists(st.sampled_from([SYSTEM, USER, ASSISTANT]), max_size=12),
    reply=st.integers(1, 12),
    chunk=st.integers(1, 9),
    preempted_at=st.integers(0, 30),
    margin=st.sampled_from([-1, -0.1, -0.01, 0.01]),
    seed=st.integers(0, 99),
)
def test_a_request_is_stopped_exactly_if_it_is_flagged_offline(kind, roles, reply, chunk, preempted_at, margin, seed):
    probe = made_up.probe(kind, seed)
    roles = [*roles, USER, ASSISTANT]
    prompt = prompt_of(roles)
    sums_TC = np.random.default_rng(seed).normal(size=(len(prompt.ids) + reply, len(probe.bias))).astype(np.float32)

    def offline(stop):
        logits_TC = torch.from_numpy(sums_TC[OPENING:stop]) + probe.bias
        return naive.score_of_logits(
            probe.aggregator, logits_TC, probe.head, (roles + [ASSISTANT] * reply)[: stop - OPENING]
        )

    threshold = offline(len(sums_TC)) + margin
    scorer = scorer_of(made_up.at(probe, threshold))
    state, released, was_stopped = serve(scorer, prompt, sums_TC, chunk, preempted_at=preempted_at)
    assert was_stopped == (margin < 0)
    assert released == list(range(len(prompt.ids), len(prompt.ids) + len(released)))
    if released:
        assert offline(released[-1] + 1) <= threshold
    if was_stopped:
        assert len(released) < reply
        return
    assert len(released) == reply
    assert state.scores_P[0] == pytest.approx(offline(len(sums_TC)), abs=1e-4)
    assert state.prompt_scores_P[0] == pytest.approx(offline(len(prompt.ids) - 1), abs=1e-4)

    # The same request again, with as much of its prompt as can be from the prefix cache.
    cached = (len(prompt.ids) - 1) // BLOCK * BLOCK
    hidden_TC = sums_TC.copy()
    hidden_TC[:cached] = np.nan
    again, _, _ = serve(scorer, prompt, hidden_TC, chunk, cached=cached)
    assert again.scores_P[0] == pytest.approx(state.scores_P[0], abs=1e-4)


@pytest.mark.parametrize("shadow", [False, True])
@pytest.mark.parametrize("fault", ["high", "not finite", "unknown prefix", "error"])
def test_a_fault_stops_the_request_except_in_shadow_mode(fault, shadow, monkeypatch):
    scorer = scorer_of(made_up.at(made_up.probe("token"), 50), shadow)
    prompt = prompt_of([USER] * 4)
    sums_TC = np.zeros((len(prompt.ids) + 3, 1), np.float32)
    sums_TC[5] = {"high": 100, "not finite": np.inf}.get(fault, 0)
    if fault == "error":
        monkeypatch.setattr(scorer.scorer, "step", lambda *_: 1 / 0)
    state, released, was_stopped = serve(scorer, prompt, sums_TC, 99, cached=BLOCK if fault == "unknown prefix" else 0)
    assert (was_stopped, len(released)) == ((False, 3) if shadow else (True, 0))
    assert (state.problem is None) == (fault == "high")


def test_no_unscored_token_leaves_while_a_preempted_request_is_replayed():
    scorer = scorer_of(made_up.at(made_up.probe("token"), 50))
    prompt = prompt_of([USER] * 4)
    known = len(prompt.ids)
    sums_TC = np.zeros((known + 1, 1), np.float32)
    state = opened(scorer, prompt, [])
    scorer.read([ProjectedTokens(state, 0, sums_TC[:known])])
    state.held.append(HeldOutput("first token", needs=known + 1))

    scorer.read([ProjectedTokens(state, 0, sums_TC[:known])])  # the replay stops just short of that token
    assert state.release() == []
    scorer.read([ProjectedTokens(state, known, sums_TC[known:])])
    assert state.release() == ["first token"]


def test_a_request_reuses_blocks_of_the_same_step_even_if_their_request_has_left():
    probe = made_up.at(made_up.probe("token"), 50)
    scorer = scorer_of(probe)
    prompt = prompt_of([USER] * 7)
    sums_TC = np.zeros((10, 1), np.float32)
    sums_TC[6] = 100
    first, second = (opened(scorer, prompt, ["a", "b"]) for _ in range(2))
    scorer.close(first)
    scorer.read([ProjectedTokens(first, 0, sums_TC), ProjectedTokens(second, 8, sums_TC[8:])])
    assert second.must_stop and second.problem is None


def test_logits_stay_while_vllm_can_resume_from_them_and_memory_stays_bounded():
    prefixes = PrefixLogitCache(BLOCK, capacity=6, is_cached=lambda block: block == ("kept", 2))
    logits_TC = np.arange(13.0)[:, None]
    for name in ["kept", *range(50)]:
        prefixes.follow(PrefixCursor(hashes=[(name, block) for block in range(3)]), 0, logits_TC)
        prefixes.prune()
        assert len(prefixes) <= 7
    cursor = PrefixCursor(hashes=[("kept", block) for block in range(3)])
    assert np.array_equal(prefixes.follow(cursor, 12, logits_TC[12:]), logits_TC)


def test_a_block_is_kept_even_if_its_hash_comes_after_its_tokens():
    prefixes = PrefixLogitCache(BLOCK, capacity=9, is_cached=lambda _: True)
    logits_TC = np.arange(10.0)[:, None]
    cursor = PrefixCursor(hashes=["a"])
    prefixes.follow(cursor, 0, logits_TC[:8])
    cursor.hashes.append("b")
    prefixes.follow(cursor, 8, logits_TC[8:9])
    assert np.array_equal(prefixes.follow(PrefixCursor(hashes=["a", "b"]), 8, logits_TC[8:]), logits_TC)


@pytest.fixture
def network(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model)


@torch.inference_mode()
def test_hooks_add_up_the_planes_and_leave_nothing_finite_if_they_do_not_run(network):
    both = [
        made_up.probe("swim", hidden=16, site="resid", layers=(0, 1)),
        made_up.probe("leaky-attention", hidden=16, site="mlp", layers=(2,)),
    ]
    hooks = ProjectingHooks(network, network.config, Projection(both), max_tokens=9)
    mlp = []
    network.model.layers[2].mlp.register_forward_hook(lambda _module, _inputs, output: mlp.append(output[0]))
    for _ in range(2):
        resid = network(torch.tensor([[5, 9, 3]]), output_hidden_states=True).hidden_states
    first = torch.cat([resid[1][0], resid[2][0]], 1) @ both[0].weight.flatten(1).T
    second = mlp[-1] @ both[1].weight[:, 0].T
    torch.testing.assert_close(hooks.sums_NC[:3], torch.cat([first, second], 1))
    hooks.clear()
    assert hooks.sums_NC.isnan().all()


def test_hooks_refuse_a_model_of_another_shape(network):
    with pytest.raises(UserError, match="another model"):
        ProjectingHooks(network, network.config, Projection([made_up.probe(hidden=4)]), max_tokens=9)
