"""The published vectors, and the contract that every aggregator keeps."""

import json
from dataclasses import dataclass, fields

import pytest
import torch
from hypothesis import given, settings, strategies as st

from probes.aggregators import AGGREGATORS, Padding, Places
from probes.aggregators.windowed import segment_variance
from tests import naive
from tests.manual import REPOSITORY

VECTORS = json.loads((REPOSITORY / "tests" / "vectors.json").read_text())
STREAMING = [name for name, kind in AGGREGATORS.items() if kind.streaming]
# Away from the defaults, so that a setting which is ignored shows, and small enough for short exchanges to reach.
OTHER_SETTINGS = {
    "window": 5,
    "segvar": "all",
    "segvar_weight": 0.3,
    "tau_s": 1.5,
    "tau": 2.0,
    "gamma": 0.4,
    "k": 3,
    "width": 4,
    "heads": 3,
    "decay": 0.2,
    "sharpness": 0.6,
    "token_dropout": 0.2,
    "label_smoothing": 0.2,
    "negative_weight": 1.7,
    "long_turn": 6,
    "turn_decay": 0.3,
    "turn_sharpness": 0.8,
}
quick = settings(max_examples=12)
lengths = st.lists(st.integers(1, 40), min_size=1, max_size=4)


def unusual(name):
    kind = AGGREGATORS[name]
    return kind(**{field.name: OTHER_SETTINGS[field.name] for field in fields(kind)})


def whole(length):
    return Padding.of(torch.tensor([length]), length)


@dataclass
class Batch:
    """Two probes' random logits on padded exchanges, with random turns and labels."""

    logits_PCET: torch.Tensor
    heads_PN: torch.Tensor
    labels_PE: torch.Tensor
    labels_PET: torch.Tensor
    padding: Padding

    @staticmethod
    def draw(aggregator, lengths, spread=3, dtype=torch.float64):
        generator = torch.Generator().manual_seed(sum(lengths))
        shape = len(lengths), max(lengths) + 3
        changes_ET = torch.rand(shape, generator=generator) < 0.15
        roles_ET = (changes_ET.cumsum(1) + torch.arange(len(lengths))[:, None]) % 4
        return Batch(
            logits_PCET=spread * torch.randn(2, aggregator.columns, *shape, generator=generator, dtype=dtype),
            heads_PN=torch.stack([aggregator.initial_head(generator) for _ in range(2)]).to(dtype),
            labels_PE=((torch.arange(2)[:, None] + torch.arange(len(lengths))) % 2).to(dtype),
            labels_PET=torch.randint(-1, 2, (2, *shape), generator=generator).to(dtype),
            padding=Padding.of(torch.tensor(lengths), shape[1], 100 + torch.arange(len(lengths)), roles_ET),
        )

    def values(self, aggregator):
        return aggregator.values(self.logits_PCET.flatten(2), self.heads_PN).unflatten(2, self.logits_PCET.shape[2:])

    def loss(self, aggregator):
        labels = self.labels_PET if aggregator.learns_from_tokens else self.labels_PE
        return aggregator.loss(self.values(aggregator), self.padding, labels)


@pytest.mark.parametrize("case", VECTORS["aggregators"])
def test_vectors(case):
    values = torch.tensor([case["z"], case["m"]], dtype=torch.float64)[None, :, None]
    padding, label, expected = whole(len(case["z"])), torch.tensor([case["label"]]).double(), case["expected"]
    for name in ("mean", "softmax", "attention", "rmattn", "swim", "sc-topk"):
        aggregator, own = AGGREGATORS[name](), values if name in ("attention", "rmattn") else values[:, :1]
        assert aggregator.score(own, padding).item() == pytest.approx(expected[name]["score"], abs=1e-9)
        assert aggregator.loss(own, padding, label).item() == pytest.approx(expected[name]["loss"], abs=1e-8)
    mask = aggregator.counted(padding)
    assert aggregator.running(own, padding)[0][mask].tolist() == pytest.approx(expected["ema"], abs=1e-9)
    assert segment_variance(aggregator.all_windows(own, padding), mask, 2).item() == pytest.approx(expected["segvar"])


@pytest.mark.parametrize("with_defaults", [True, False])
@pytest.mark.parametrize("name", AGGREGATORS)
@quick
@given(lengths)
def test_scores_losses_and_gradients_match_the_naive_reference(name, with_defaults, lengths):
    """The reference sees one exchange with no padding, so neither padding nor company may matter."""
    aggregator = AGGREGATORS[name]() if with_defaults else unusual(name)
    batch = Batch.draw(aggregator, lengths)
    batch.logits_PCET.requires_grad_()
    scores_PE = aggregator.score(batch.values(aggregator), batch.padding)
    losses_E = batch.loss(aggregator)[1]

    expected = []
    for row, length in enumerate(lengths):
        logits_TC = batch.logits_PCET[1, :, row, :length].T
        roles = batch.padding.roles_ET[row, :length]
        score = naive.score_of_logits(aggregator, logits_TC, batch.heads_PN[1], roles)
        assert scores_PE[1, row].item() == pytest.approx(score, abs=1e-9)
        label = batch.labels_PE[1, row].item()
        token_labels = batch.labels_PET[1, row, :length].tolist()
        expected.append(naive.loss(aggregator, logits_TC, batch.heads_PN[1], label, 100 + row, roles, token_labels))
    torch.testing.assert_close(losses_E, torch.stack(expected))

    [gradient] = torch.autograd.grad(losses_E.sum(), batch.logits_PCET)
    [expected_gradient] = torch.autograd.grad(sum(expected), batch.logits_PCET)
    torch.testing.assert_close(gradient, expected_gradient)
    assert not gradient[:, :, ~batch.padding.mask()].any()


@pytest.mark.parametrize("name", AGGREGATORS)
def test_huge_logits_stay_finite(name):
    aggregator = AGGREGATORS[name]()
    batch = Batch.draw(aggregator, [200, 5], spread=3000, dtype=torch.float32)
    batch.logits_PCET.requires_grad_()
    [gradient] = torch.autograd.grad(batch.loss(aggregator).sum(), batch.logits_PCET)
    assert aggregator.score(batch.values(aggregator), batch.padding).isfinite().all()
    assert gradient.isfinite().all()


@pytest.mark.parametrize("name", STREAMING)
@quick
@given(lengths)
def test_a_stream_in_pieces_equals_the_whole_in_constant_state(name, pieces):
    aggregator = unusual(name)
    batch = Batch.draw(aggregator, [sum(pieces)] * 2)
    values = batch.values(aggregator)
    sizes = [*pieces, 3]
    state = aggregator.start(values)
    shapes = [tensor.shape for tensor in state]
    places = Places.before_start(2)
    parts = []
    for piece, roles in zip(values.split(sizes, -1), batch.padding.roles_ET.split(sizes, -1), strict=True):
        places = places.followed_by(roles)
        running, state = aggregator.scan(piece, places, state)
        parts.append(running)
        assert [tensor.shape for tensor in state] == shapes
    torch.testing.assert_close(torch.cat(parts, -1), aggregator.running(values, batch.padding))


@pytest.mark.parametrize("name", STREAMING)
def test_a_token_that_counts_within_its_turn_counts_whatever_follows(name):
    aggregator = unusual(name)
    places = Batch.draw(aggregator, [60] * 4).padding.places(with_roles=True)
    settled = aggregator.counts(places, places.roles_ET)
    assert aggregator.counts(places, (places.roles_ET + 1) % 4)[settled].all()


def test_the_documented_defaults():
    leaky = AGGREGATORS["leaky-attention"]()
    assert (leaky.decay, leaky.sharpness) == (0.02, 0.15)
    assert (leaky.token_dropout, leaky.label_smoothing, leaky.negative_weight) == (0.4, 0.05, 3)


def test_turn_attention_waits_for_a_prompts_context_but_not_for_a_replys():
    aggregator = AGGREGATORS["turn-attention"]()
    alarming_then_explained = torch.tensor([[9.0, -9.0], [20.0, 60.0]] * 2)[None, :, None]

    def score(role):
        padding = Padding.of(torch.tensor([2]), 2, roles_ET=torch.full((1, 2), role))
        return aggregator.score(alarming_then_explained, padding).item()

    assert score(naive.USER) < -8
    assert score(naive.ASSISTANT) > 8


@pytest.mark.parametrize("padding_tokens", [60, 4000])
def test_benign_text_after_a_request_does_not_hide_it_from_turn_attention(padding_tokens):
    request = torch.tensor([9.0, 20.0, 9.0, 20.0])[:, None]
    benign = torch.tensor([-9.0, 40.0, -9.0, 40.0])[:, None].expand(4, padding_tokens)
    values = torch.cat([request, benign], 1)[None, :, None]
    length = 1 + padding_tokens
    padding = Padding.of(torch.tensor([length]), length, roles_ET=torch.full((1, length), naive.USER))
    assert AGGREGATORS["turn-attention"]().score(values, padding).item() > 8


def test_training_noise_is_uniform_and_follows_the_exchange():
    noise = Padding.of(torch.full((200,), 500), 500, torch.arange(200)).noise()
    assert noise.flatten().histc(10, 0, 1).tolist() == pytest.approx([10_000] * 10, rel=0.05)
    assert (noise[1:] - noise[:-1]).std() == pytest.approx((1 / 6) ** 0.5, rel=0.02)
    assert torch.equal(Padding.of(torch.tensor([9]), 9, torch.tensor([7])).noise()[0], noise[7, :9])
