"""The fast path against plain autograd."""

import numpy as np
import pytest
import torch

import actcache
import probes
from actcache.encodings import ENCODINGS
from probes.aggregators import AGGREGATORS
from probes.bank import bank, schedule
from probes.bank.fastest import fastest_product
from probes.bank.feed import Feed, Tile
from probes.bank.products import IntegerProduct, Product
from probes.bank.schedule import Dataset
from probes.bank.scoring import score_store
from probes.core.features import Features
from probes.training.recipes import Rates, Recipe
from probes.training.trainer import Job, Member, initial_weights, train
from tests import naive, tiny

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
FEATURES = Features("attn", (0, 2))
RATES = Rates(lr=3e-3, bias_lr=0.02, head_lr=0.01, weight_decay=0.1)
KINDS = [kind() for kind in AGGREGATORS.values()]
KINDS += [
    AGGREGATORS[name](segvar=segvar, segvar_weight=0.5) for name in ("rmattn", "swim") for segvar in ("neg", "all")
]
MEMBERS = [Member(aggregator, RATES, seed=1) for aggregator in KINDS]


def job(stores, members=MEMBERS, features=FEATURES, standardise=True, **changes):
    recipe = Recipe("default", standardise, epochs=1, batch_size=24, patience=1)
    return Job(stores, stores, features, members, recipe, **{"device": "cpu"} | changes)


def assert_same(first, second, tolerance):
    for one, other in zip(first, second, strict=True):
        assert (one.weights.weight - other.weights.weight).norm() <= tolerance * one.weights.weight.norm()
        assert one.curves["train"] == pytest.approx(other.curves["train"], rel=tolerance)


@pytest.mark.parametrize("encoding", ENCODINGS.values(), ids=ENCODINGS)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("columns", "hidden", "tokens"), [(1, 16, 1), (37, 208, 4500)])
def test_every_product_matches_float64(encoding, device, columns, hidden, tokens):
    torch.manual_seed(0)
    codes, scales = encoding.encode(torch.randn(3, 5000, hidden), torch.zeros(hidden), torch.ones(hidden))
    rows, weights = torch.randperm(5000)[:tokens], torch.randn(columns, 3, hidden)
    gradients = torch.randn(columns, tokens) * torch.rand(columns, 1) ** 8
    x = (encoding.unpack(codes).double() * scales[..., None])[:, rows]
    tile = Tile(codes.flatten(0, 1).to(device), rows.to(device), 5000, scales[:, rows].to(device))
    kinds = {Product, fastest_product(encoding, torch.device(device))}
    for kind in kinds | ({IntegerProduct} if device == "cpu" and encoding.bits < 16 else set()):
        product, total = kind(weights.to(device), encoding), torch.ones(columns, 3, hidden, device=device)
        expected = torch.einsum("clh,lth->ct", weights.double(), x)
        assert (product.forward(tile).cpu() - expected).norm() <= 2e-4 * expected.norm()
        expected = 1 + torch.einsum("ct,lth->clh", gradients.double(), x)
        product.backward(tile, gradients.to(device), total)
        assert ((total.cpu() - expected).norm(dim=(1, 2)) <= 3e-4 * expected.norm(dim=(1, 2))).all()


def naive_training(member, job):
    """Float64, one exchange at a time, with torch's own AdamW."""
    dataset, statistics = Dataset(job.train, job.features), job.features.statistics(job.train[0])
    mean, deviation = statistics if job.recipe.standardise else (0, 1)
    weight, bias, head = (
        each.double().requires_grad_() for each in initial_weights(member, statistics, job.recipe.standardise)
    )
    rates = member.rates
    groups = [(weight, rates.lr, rates.weight_decay), (bias, rates.bias_lr, 0), (head, rates.head_lr, 0)]
    optimiser = torch.optim.AdamW([{"params": [each], "lr": lr, "weight_decay": decay} for each, lr, decay in groups])
    exchanges = [exchange for store in job.train for exchange in store]
    order = np.concatenate(list(dataset.pools(np.random.default_rng([0, 0]))))
    for first in range(0, len(order), job.recipe.batch_size):
        losses = []
        for row in order[first : first + job.recipe.batch_size]:
            exchange, key = exchanges[row], first // job.recipe.batch_size * len(order) + row
            acts = exchange.activations("attn")[:, job.features.layers].double()
            acts = acts[[role in job.features.roles for role in exchange.roles]]
            logits = ((acts - mean) / deviation).flatten(1) @ weight.flatten(1).T + bias
            losses.append(naive.loss(member.aggregator, logits, head, exchange.label, key))
        optimiser.zero_grad()
        torch.stack(losses).mean().backward()
        optimiser.step()
    return (weight / deviation).detach(), (bias - (weight / deviation * mean).sum((1, 2))).detach(), head.detach()


@pytest.fixture(scope="module")
def mixed(model, tmp_path_factory):
    """A store in each encoding, with statistics of its own. The last has exchanges that no pool can hold."""
    folder = tmp_path_factory.mktemp("mixed")
    return [
        actcache.extract(
            tiny.rows(16, seed, longest), model, folder / name, encoding=name, part_tokens=32, device="cpu"
        )
        for seed, (name, longest) in enumerate([("int8", 12), ("bf16", 12), ("int4", 110)])
    ]


@pytest.fixture
def small_pools(monkeypatch):
    monkeypatch.setattr(schedule, "LONGEST_READ_ONCE", 64)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("standardise", "roles"), [(True, FEATURES.roles), (False, ("user",))])
def test_the_bank_matches_a_naive_loop(mixed, small_pools, device, standardise, roles):
    plan = job(mixed, features=Features("attn", (0, 2), roles), standardise=standardise, device=device)
    dataset = Dataset(mixed, plan.features)
    assert (dataset.last_chunk - dataset.first_chunk).max() > dataset.pool_chunks
    for member, trained in zip(MEMBERS, train(plan), strict=True):
        weight, bias, head = naive_training(member, plan)
        # Adam magnifies rounding where a gradient is all but zero, so a few weights may stray.
        assert (trained.weights.weight - weight).abs().flatten().quantile(0.98) < 2e-3 * weight.std(), member
        assert trained.weights.bias[0].item() == pytest.approx(bias[0].item(), abs=2e-3), member
        torch.testing.assert_close(trained.weights.head.double(), head, atol=2e-3, rtol=0)


def test_the_integer_product_trains_as_the_plain_one(stores, monkeypatch):
    results = []
    for product in (Product, IntegerProduct):
        monkeypatch.setattr(bank, "fastest_product", lambda *_, product=product: product)
        results.append(train(job([stores["train"]])))
    assert_same(*results, 5e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_a_probe_trains_the_same_alone_and_in_a_bank(stores, device):
    others = [Member(member.aggregator, Rates(0.1, 0.1, 0.1, 0), seed=2) for member in MEMBERS]
    together = train(job([stores["train"]], others + MEMBERS, device=device))[len(others) :]
    assert_same(together, [train(job([stores["train"]], [member], device=device))[0] for member in MEMBERS], 1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_the_same_seed_gives_the_same_bits(stores, device):
    first, second = (train(job([stores["train"]], device=device)) for _ in range(2))
    assert all(torch.equal(a.weights.weight, b.weights.weight) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("device", DEVICES)
def test_the_memory_budget_changes_nothing(stores, small_pools, device):
    streamed, *others = (train(job([stores["train"]], memory=memory, device=device)) for memory in (0, 90_000, 10**9))
    for other in others:
        assert_same(streamed, other, 5e-3)


def test_streaming_holds_one_pool_however_large_the_store(stores, small_pools):
    dataset = Dataset([stores["train"]], FEATURES)
    with Feed([dataset], torch.device("cpu")) as feed:
        assert len(feed._codes) == dataset.pool_chunks < stores["train"].manifest.total("chunks")


def test_epochs_cover_every_row_in_fresh_batches(mixed, small_pools):
    dataset, batches = Dataset(mixed, FEATURES), []
    for epoch in range(2):
        steps = dataset.steps(8, np.random.default_rng(epoch), np.ones(len(dataset), bool), False, 1000)
        batches.append([frozenset(row for block in step.blocks for row in block.rows) for step in steps])
        assert sorted(row for batch in batches[-1] for row in batch) == list(range(len(dataset)))
    assert not set(batches[0]) & set(batches[1])


@pytest.mark.parametrize("device", DEVICES)
def test_no_score_depends_on_its_batch(run, mixed, small_pools, device):
    loaded = probes.load(run)
    for store in mixed:
        together = score_store(loaded, store, device).score
        expected = [
            [naive.score(probe, acts) for probe in loaded] for acts in (row.activations("attn") for row in store)
        ]
        np.testing.assert_allclose(together, np.transpose(expected), atol=2e-3)
        np.testing.assert_allclose(
            score_store(loaded, store.select([5]), device).score[:, 0], together[:, 5], atol=1e-5
        )
