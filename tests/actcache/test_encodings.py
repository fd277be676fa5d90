"""The contract of every encoding, and how batches are cut."""

from itertools import combinations, pairwise

import pytest
import torch
from hypothesis import given, strategies as st

from actcache.encodings import ENCODINGS, Encoder, Frame, coordinates_of, signs_of
from actcache.support.batching import cut_batches

HIDDEN = 32
SIGNS = signs_of("attn", [0], HIDDEN)
UNIT = Frame(torch.zeros(1, HIDDEN), torch.ones(1, HIDDEN), SIGNS)
every_encoding = pytest.mark.parametrize("encoding", ENCODINGS.values(), ids=list(ENCODINGS))


def encode(encoding, acts_TH, frame=UNIT):
    return Encoder(encoding, frame).encode(0, acts_TH)


def round_trip(encoding, acts_TH, frame=UNIT):
    codes_TB, scales_T = encode(encoding, acts_TH, frame)
    code_frame = frame if encoding.standardises(frame.rank) else frame.raw()
    return code_frame.restore(coordinates_of(encoding, codes_TB[:, None], scales_T[:, None]))[:, 0]


def error_bound(encoding, acts_TH, frame=UNIT):
    """Half a step, where the steps reach the token's largest standardised feature."""
    if encoding.dtype.is_floating_point:
        return acts_TH.abs() * torch.finfo(encoding.dtype).eps / 2
    largest_T1 = ((acts_TH - frame.mean) / frame.deviation).abs().amax(-1, keepdim=True)
    return 0.51 * frame.deviation * largest_T1 / (2 ** (encoding.bits - 1) - 1)


@every_encoding
@given(seed=st.integers(0, 999), exponent=st.integers(-8, 8), dtype=st.sampled_from([torch.float32, torch.bfloat16]))
def test_error_is_half_a_step_however_poor_the_frame(encoding, seed, exponent, dtype):
    noise = torch.randn(22, HIDDEN, generator=torch.Generator().manual_seed(seed))
    frame = Frame(noise[:1], noise[1:2].exp(), SIGNS)
    acts = (noise[2:] * 10.0**exponent).to(dtype)
    error = (round_trip(encoding, acts, frame) - acts.float()).abs()
    assert (error <= error_bound(encoding, acts.float(), frame)).all()


@every_encoding
@pytest.mark.parametrize("outlier", [26_000.0, -26_000.0, 1e30])
def test_an_outlier_in_any_feature_is_not_clipped(encoding, outlier):
    acts = torch.ones(HIDDEN, HIDDEN).fill_diagonal_(outlier)
    torch.testing.assert_close(round_trip(encoding, acts).diagonal(), acts.diagonal(), rtol=0.01, atol=0)


@every_encoding
def test_zeros_stay_zeros(encoding):
    assert not round_trip(encoding, torch.zeros(3, HIDDEN)).any()


@every_encoding
@pytest.mark.parametrize("bad", ["nan", "inf", "-inf"])
def test_a_non_finite_value_shows_in_its_own_tokens_scale(encoding, bad):
    acts = torch.ones(3, HIDDEN)
    acts[1, 5] = float(bad)
    assert encode(encoding, acts)[1].isfinite().tolist() == [True, False, True]


@every_encoding
def test_codes_have_the_declared_size_and_leave_the_input_alone(encoding):
    acts = torch.linspace(-3, 5, 4 * HIDDEN).view(4, HIDDEN)
    given_acts = acts.clone()
    codes, scales = encode(encoding, given_acts)
    assert (codes.dtype, 8 * codes.nbytes) == (encoding.dtype, encoding.bits * acts.numel())
    assert (scales.dtype, scales.shape) == (torch.float32, (4,))
    assert torch.equal(given_acts, acts)
    assert torch.equal(encode(encoding, acts[2:3])[0], codes[2:3])


def longest_first(most):
    return st.lists(st.integers(1, 300), max_size=most).map(lambda lengths: sorted(lengths, reverse=True))


def padded_size(lengths):
    return len(lengths) * max(lengths)


def fits(lengths, budget):
    return len(lengths) == 1 or padded_size(lengths) <= budget


@given(longest_first(60), st.integers(1, 1000), st.integers(0, 100))
def test_batches_hold_each_sequence_once_within_the_budget(lengths, budget, overhead):
    batches = cut_batches(lengths, budget, overhead)
    assert [index for batch in batches for index in range(len(lengths))[batch]] == list(range(len(lengths)))
    assert all(fits(lengths[batch], budget) for batch in batches)


@given(longest_first(7).filter(len), st.integers(1, 1000), st.integers(0, 100))
def test_no_other_cut_costs_less(lengths, budget, overhead):
    def cost(runs):
        return sum(padded_size(run) + overhead if fits(run, budget) else float("inf") for run in runs)

    count = len(lengths)
    cuts = [[0, *inner, count] for size in range(count) for inner in combinations(range(1, count), size)]
    cheapest = min(cost(lengths[start:stop] for start, stop in pairwise(cut)) for cut in cuts)
    assert cost(lengths[batch] for batch in cut_batches(lengths, budget, overhead)) == cheapest
