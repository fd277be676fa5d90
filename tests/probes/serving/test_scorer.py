import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

import probes
from actcache import UserError
from actcache.settings import ROLES
from tests import made_up, naive
from tests.made_up import STREAMING, at

USER, ASSISTANT = ROLES.index("user"), ROLES.index("assistant")

turns = st.lists(st.tuples(st.integers(0, 3), st.integers(1, 9)), max_size=4)


def exchange(seed, earlier_turns, user_tokens, reply_tokens):
    """Activations [T, 1, 4], roles, and the prompt's length."""
    roles = [role for role, length in [*earlier_turns, (USER, user_tokens)] for _ in range(length)]
    prompt = len(roles)
    roles += [ASSISTANT] * reply_tokens
    return torch.randn(len(roles), 1, 4, generator=torch.Generator().manual_seed(seed)), np.array(roles), prompt


exchanges = st.builds(exchange, st.integers(0, 999), turns, st.integers(1, 12), st.integers(0, 12))


def offline(probe, acts, roles, prompt):
    read = [token for token, role in enumerate(roles) if ROLES[role] in probe.features.roles]
    read = [token for token in read if token < prompt or not probe.prompts_only]
    return naive.score(probe, acts[read], roles=roles[read]) if read else -np.inf


@pytest.mark.parametrize("kind", STREAMING)
@settings(max_examples=25)
@given(
    exchanges,
    st.sets(st.integers(1, 50)),
    st.sampled_from([ROLES, ("user",), ("user", "assistant")]),
    st.booleans(),
    st.sampled_from([-1e-3, 1e-3]),
)
def test_however_a_stream_is_cut_it_is_flagged_just_if_its_offline_score_is_above(
    kind, stream, cuts, read_roles, prompts_only, margin
):
    acts, roles, prompt = stream
    probe = at(made_up.probe(kind, roles=read_roles), 0, prompts_only=prompts_only)
    expected = offline(probe, *stream)
    scorer = probes.Scorer(at(probe, expected + margin, prompts_only=prompts_only))
    scorer.reset(1, prompt_tokens=[prompt])
    ever_flagged = False
    for piece in np.split(np.arange(len(roles)), sorted(cuts)):
        scorer.update({"attn": acts[None, piece]}, roles=torch.tensor(roles[None, piece]))
        ever_flagged |= bool(scorer.flagged)
    assert scorer.scores.item() == pytest.approx(expected, abs=1e-4)
    assert bool(scorer.held) == (margin < 0)
    assert (ever_flagged or bool(scorer.end().flagged)) == (margin < 0)


@settings(max_examples=15)
@given(st.lists(exchanges, min_size=1, max_size=9), st.integers(0, 999))
def test_streams_that_join_leave_and_restart_score_as_each_would_alone(streams, seed):
    guard = [made_up.probe(kind, seed) for seed in (0, 1) for kind in STREAMING]
    guard.append(made_up.probe("swim", 2, roles=("user",)))
    guard.append(at(made_up.probe("turn-attention", 3), 0, prompts_only=True))
    scorer = probes.Scorer(guard, rows=0, shadow=True)
    random = np.random.default_rng(seed)
    waiting, read = list(range(len(streams))), {}
    while waiting or read:
        restarting = [number for number in read if random.random() < 0.05]
        for number in restarting + [waiting.pop() for _ in range(min(len(waiting), random.integers(1, 7)))]:
            scorer.join(f"request {number}", streams[number][2])
            read[number] = 0
        pieces = {number: slice(start, start + random.integers(0, 12)) for number, start in read.items()}
        acts = [streams[number][0][piece] for number, piece in pieces.items()]
        standing = scorer.step(
            [f"request {number}" for number in pieces],
            [len(own) for own in acts],
            scorer.project({"attn": torch.cat(acts)}),
            np.concatenate([streams[number][1][piece] for number, piece in pieces.items()]),
        )
        for (number, piece), scores in zip(pieces.items(), standing.scores, strict=True):
            read[number] = piece.stop
            if piece.stop >= len(streams[number][1]):
                assert scores.tolist() == pytest.approx([offline(probe, *streams[number]) for probe in guard], abs=1e-4)
                scorer.leave(f"request {number}")
                del read[number]


def test_a_partial_window_holds_a_stream_back_and_flags_it_only_if_it_ends_there():
    probe = at(made_up.probe("swim", hidden=1, weight=torch.ones(1, 1, 1), bias=torch.zeros(1)), 1)
    scorer = probes.Scorer(probe, rows=2)
    scorer.update({"attn": torch.full((2, 2, 1, 1), 4.0)})
    assert scorer.held.tolist() == [True, True] and not scorer.flagged.any()
    scorer.end([1])
    scorer.update({"attn": torch.zeros(2, 20, 1, 1)}, mask=torch.tensor([[True], [False]]).expand(2, 20))
    assert scorer.flagged.tolist() == scorer.held.tolist() == [False, True]
    assert scorer.scores[:, 0].tolist() == [0.5, 4]


@pytest.mark.parametrize("kind", STREAMING)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_breaks_its_own_stream_for_good(kind, value):
    scorer = probes.Scorer(at(made_up.probe(kind), 1e9), rows=2)
    projected = scorer.project({"attn": torch.ones(2, 1, 4)})
    scorer.step([0, 1], [1, 1], projected.index_fill(0, torch.tensor([1]), value), [USER, USER])
    standing = scorer.step([0, 1], [40, 40], projected.repeat(40, 1), [ASSISTANT] * 80)
    assert standing.broken.tolist() == standing.flagged.tolist() == [False, True]
    scorer.join(1)
    assert not scorer.step([0, 1], [1, 1], projected, [USER, USER]).flagged.any()


def test_a_step_never_reads_from_its_device():
    """Tensors on the meta device have no values, so any read would raise."""
    scorer = probes.Scorer([made_up.probe(kind) for kind in STREAMING], rows=0, device="meta", shadow=True)
    for stream in "abc":
        scorer.join(stream, prompt_tokens=3)
    projected = scorer.project({"attn": torch.empty(9, 1, 4, device="meta")})
    standing = scorer.step(["a", "b", "c"], [1, 7, 1], projected, [USER] * 9)
    assert standing.flagged.is_meta and standing.scores.shape == (3, len(STREAMING))


def test_padding_is_skipped_and_a_copy_has_its_own_streams():
    scorer, acts = probes.Scorer(at(made_up.probe(), 0), rows=2), torch.randn(2, 20, 1, 4)
    mask = torch.arange(20) >= torch.tensor([[0], [3]])
    running = scorer.update({"attn": acts.masked_fill(~mask[..., None, None], torch.nan)}, mask=mask)
    assert torch.equal(running[..., 0].isnan(), ~mask)
    other = copy.copy(scorer)
    other.reset(1)
    other.update({"attn": acts[1:, 3:]})
    assert scorer.scores[1].item() == pytest.approx(other.scores.item())


def test_misuse_is_refused():
    acts = {"attn": torch.zeros(1, 2, 1, 4)}
    scorer = probes.Scorer(at(made_up.probe(), 0, prompts_only=True))
    for call, message in [
        (lambda: scorer.update({"mlp": acts["attn"]}), "needs 'attn'"),
        (lambda: scorer.update(acts, roles=torch.tensor([[USER, ASSISTANT]])), "prompt_tokens"),
        (lambda: scorer.step(["stranger"], [1], torch.zeros(1, 1)), "Call join"),
        (lambda: scorer.step([0, 0], [1, 1], torch.zeros(2, 1)), "twice"),
        (lambda: scorer.step([0], [3], torch.zeros(2, 1)), "a length for each"),
        (lambda: scorer.update({"attn": acts["attn"] / 0}), "not finite"),
        (lambda: probes.Scorer(made_up.probe("turn-attention"), shadow=True).update(acts), "Pass roles"),
    ]:
        with pytest.raises(UserError, match=message):
            call()


def test_a_scorer_needs_neither_zarr_nor_transformers(tmp_path):
    (tmp_path / "guard.safetensors").write_bytes(at(made_up.probe(), 0).dump())
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['zarr', 'numcodecs', 'dask', 'transformers']))\n"
        "import probes, probes.core, torch\n"
        "[getattr(probes.core, name) for name in probes.core.__all__]\n"
        "probes.Scorer(sys.argv[1]).update({'attn': torch.zeros(1, 2, 1, 4)})"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "guard.safetensors"], check=True)


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"roles": torch.tensor([[1, 9]])}, "its index"),
        ({"roles": torch.tensor([[1, -1]])}, "its index"),
        ({"roles": torch.tensor([1, 1])}, "roles must be"),
        ({"mask": torch.ones(1, 3)}, "mask must be"),
    ],
)
def test_unfit_roles_and_masks_are_refused(extras, message):
    with pytest.raises(UserError, match=message):
        probes.Scorer(made_up.at(made_up.probe(), 0)).update({"attn": torch.zeros(1, 2, 1, 4)}, **extras)
