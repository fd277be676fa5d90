"""The published vectors, and the contract that every aggregator keeps."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, strategies as st

from probes.aggregators import AGGREGATORS, Padding
from probes.aggregators.windowed import segment_variance
from tests import naive

VECTORS = json.loads((Path(__file__).parent / "vectors.json").read_text())
STREAMING = [name for name, kind in AGGREGATORS.items() if kind.streaming]
lengths = st.lists(st.integers(1, 60), min_size=1, max_size=4)


@pytest.mark.parametrize("case", VECTORS["aggregators"])
def test_vectors(case):
    values = torch.tensor([case["z"], case["m"]], dtype=torch.float64)[None, :, None]
    padding, label, expected = naive.whole(len(case["z"])), torch.tensor([case["label"]]).double(), case["expected"]
    for name in ("mean", "softmax", "attention", "rmattn", "swim", "sc-topk"):
        aggregator, own = AGGREGATORS[name](), values if name in ("attention", "rmattn") else values[:, :1]
        assert aggregator.score(own, padding).item() == pytest.approx(expected[name]["score"], abs=1e-9)
        assert aggregator.loss(own, padding, label).item() == pytest.approx(expected[name]["loss"], abs=1e-8)
    mask = padding.mask(16)
    assert aggregator.running(own, padding)[0][mask].tolist() == pytest.approx(expected["ema"], abs=1e-9)
    assert segment_variance(aggregator.all_windows(own, padding), mask, 2).item() == pytest.approx(expected["segvar"])


def random_values(aggregator, exchanges, tokens, spread=3):
    generator = torch.Generator().manual_seed(tokens)
    logits = spread * torch.randn(2, aggregator.columns, exchanges * tokens, generator=generator, dtype=torch.float64)
    heads = torch.stack([aggregator.initial_head(generator) for _ in range(2)]).double()
    return aggregator.values(logits, heads).unflatten(2, (exchanges, tokens))


@pytest.mark.parametrize("name", AGGREGATORS)
@given(lengths)
def test_padding_and_company_change_nothing(name, lengths):
    aggregator = AGGREGATORS[name]()
    values = random_values(aggregator, len(lengths), max(lengths) + 3).requires_grad_()
    padding, labels = Padding.of(torch.tensor(lengths), max(lengths) + 3), torch.arange(len(lengths)) % 2
    scores, losses = aggregator.score(values, padding), aggregator.loss(values, padding, labels)
    for row, length in enumerate(lengths):
        alone = values[1:, :, row : row + 1, :length], naive.whole(length)
        assert scores[1, row].item() == pytest.approx(aggregator.score(*alone).item())
        assert losses[1, row].item() == pytest.approx(aggregator.loss(*alone, labels[row : row + 1]).item())
    [gradient] = torch.autograd.grad(losses.sum(), values)
    assert gradient.isfinite().all()
    assert not gradient[:, :, ~padding.mask()].any()


@pytest.mark.parametrize("name", AGGREGATORS)
def test_huge_logits_stay_finite(name):
    aggregator = AGGREGATORS[name]()
    values = random_values(aggregator, 2, 200, spread=3000).float().requires_grad_()
    padding = Padding.of(torch.tensor([200, 5]), 200)
    [gradient] = torch.autograd.grad(aggregator.loss(values, padding, torch.tensor([0.0, 1.0])).sum(), values)
    assert aggregator.score(values, padding).isfinite().all()
    assert gradient.isfinite().all()


@pytest.mark.parametrize("name", STREAMING)
@given(lengths)
def test_a_stream_in_pieces_equals_the_whole_in_constant_state(name, pieces):
    aggregator = AGGREGATORS[name]()
    values = random_values(aggregator, 2, sum(pieces))
    state, parts = aggregator.start(values), []
    shapes = [tensor.shape for tensor in state]
    for piece, positions in zip(values.split(pieces, -1), torch.arange(sum(pieces)).split(pieces), strict=True):
        running, state = aggregator.scan(piece, positions[None], state)
        parts.append(running)
        assert [tensor.shape for tensor in state] == shapes
    torch.testing.assert_close(torch.cat(parts, -1), aggregator.running(values, naive.whole(sum(pieces))))


def test_leaky_attention_follows_its_equation():
    aggregator, (z, m) = (
        AGGREGATORS["leaky-attention"](),
        5 * torch.randn(2, 70, generator=torch.manual_seed(0)).double(),
    )
    ages = torch.arange(70.0).double()[:, None] - torch.arange(70)
    weights = (0.15 * m - 0.02 * ages).exp().tril()
    values = aggregator.values(torch.stack([z, m])[None], torch.zeros(1, 0))[:, :, None]
    torch.testing.assert_close(aggregator.running(values, naive.whole(70))[0, 0], weights @ z / (1 + weights.sum(1)))


def test_multimax_sums_each_heads_maximum():
    aggregator = AGGREGATORS["multimax"](heads=2)
    values = torch.tensor([[1.0, 3.0, 0.0], [1.0, 4.0, -2.0], [0.0, -1.0, 2.0]])[None, :, None]
    assert aggregator.running(values, naive.whole(3)).tolist() == [[[1, 4, 6]]]
    assert aggregator.score(values, naive.whole(3)).item() == 6


def test_training_noise_is_uniform_and_follows_the_exchange():
    noise = Padding.of(torch.full((200,), 500), 500, torch.arange(200)).noise()
    assert noise.flatten().histc(10, 0, 1).tolist() == pytest.approx([10_000] * 10, rel=0.05)
    assert (noise[1:] - noise[:-1]).std() == pytest.approx((1 / 6) ** 0.5, rel=0.02)
    assert torch.equal(Padding.of(torch.tensor([9]), 9, torch.tensor([7])).noise()[0], noise[7, :9])
