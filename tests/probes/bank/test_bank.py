"""Training and scoring in a bank, against plain autograd in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import actcache
import probes
from actcache import UserError
from actcache.encodings import ENCODINGS
from probes.aggregators import AGGREGATORS
from probes.bank import bank, matmul, sampler, score_store, score_tokens, trace_store
from probes.bank.loader import Tile
from probes.bank.matmul import IntegerProduct, Product
from probes.bank.sampler import Corpus, Sampler
from probes.bank.space import FeatureSpace, Scaling
from probes.core import Features, Target
from probes.training.config import Rates
from probes.training.job import Member
from probes.training.optimiser import initial_weights
from probes.training.trainer import Trainer, train
from tests import naive, tiny
from tests.probes.bank.jobs import ATTENTION, DEVICES, FEATURES, MEMBERS, RATES, job, product_case

LONG_ROW = {"id": "long", "label": 1, "messages": [{"role": "user", "content": "oak tea " * 36}], "language": "French"}


def assert_same(first, second, tolerance):
    for one, other in zip(first, second, strict=True):
        assert (one.weights.weight - other.weights.weight).norm() <= tolerance * one.weights.weight.norm()
        assert one.curves["train"] == pytest.approx(other.curves["train"], rel=tolerance)


@pytest.mark.parametrize("encoding", ENCODINGS.values(), ids=ENCODINGS)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("by_plane", [False, True])
@pytest.mark.parametrize(("columns", "width", "tokens"), [(1, 16, 1), (37, 208, 4500)])
def test_every_product_matches_float64(encoding, device, by_plane, columns, width, tokens, monkeypatch):
    monkeypatch.setitem(matmul.PIECE_VALUES, device, 2 * 4096 * 74)  # pieces of one or two planes
    case = product_case(encoding, by_plane, columns, width, tokens)
    codes, rows, stride, scales = case.tile
    tile = Tile(codes.to(device), rows.to(device), stride, scales.to(device))
    totals = 1 + case.total
    kinds = {Product, matmul.fastest_product(encoding, torch.device(device))}
    for kind in kinds | ({IntegerProduct} if device == "cpu" and encoding.bits < 16 else set()):
        product = kind(case.weights.to(device), encoding, by_plane)
        assert (product.forward(tile).cpu() - case.logits).norm() <= 2e-4 * case.logits.norm()
        total = torch.ones(columns, 3, width, device=device)
        product.backward(tile, case.gradients.to(device), total)
        assert ((total.cpu() - totals).norm(dim=(1, 2)) <= 3e-4 * totals.norm(dim=(1, 2))).all()
    assert not matmul.KernelProduct.has_failed


def test_the_plain_product_takes_over_when_triton_cannot_compile(stores, monkeypatch, caplog):
    def no_compiler(self):
        raise RuntimeError("Failed to find C compiler.\nPlease specify one.")

    monkeypatch.setattr(bank, "fastest_product", lambda *_: Product)
    plain = train(job([stores["val"]], [ATTENTION]))
    monkeypatch.setattr(bank, "fastest_product", lambda *_: matmul.KernelProduct)
    monkeypatch.setattr(matmul.KernelProduct, "_kernels", property(no_compiler))
    monkeypatch.setattr(matmul.KernelProduct, "has_failed", False)
    assert_same(train(job([stores["val"]], [ATTENTION])), plain, 0)
    assert caplog.text.count("Failed to find C compiler.)") == 1


def read_features(exchange, features, space):
    """An exchange's features and roles, from its decoded activations."""
    acts = torch.cat([exchange.activations(site)[:, features.layers] for site in features.sites], 1).double()
    if space.frame:
        standard = (acts - space.frame.mean) / space.frame.deviation
        acts = torch.einsum("tlh,lhr->tlr", standard, space.frame.basis.double())
    is_read = np.array([role in features.roles for role in exchange.roles])
    return acts[is_read], exchange.role_indices[is_read], is_read


def naive_training(members, job, label_of=lambda exchange, _member: exchange.label):
    """One exchange at a time, with torch's own AdamW. The order of the rows and the first weights are the bank's."""
    with Trainer(replace(job, recipe=replace(job.recipe, standardise=True))) as trainer:
        statistics = trainer.space.scaling
        space = trainer.space.scaled(statistics if job.recipe.standardise else None)
    whitening = torch.eye(space.width).expand(len(job.features.planes), -1, -1)
    whitening = (whitening if space.whitening_LFF is None else space.whitening_LFF).double()
    mean, deviation = space.scaling or Scaling(torch.zeros_like(statistics.mean), torch.ones_like(statistics.mean))
    exchanges = [exchange for store in job.train for exchange in store]
    read = [read_features(exchange, job.features, space) for exchange in exchanges]
    order = np.concatenate(Sampler(Corpus(job.train, job.features)).pools(np.random.default_rng([0, 0])))
    for member in members:
        planes = [index for index, (_, layer) in enumerate(job.features.planes) if member.layer in (None, layer)]
        weight, bias, head = initial_weights(member, space, statistics).map(lambda each: each.double().requires_grad_())
        rates = member.rates
        groups = [(weight, rates.lr, rates.weight_decay), (bias, rates.bias_lr, 0), (head, rates.head_lr, 0)]
        optimiser = torch.optim.AdamW([{"params": [each], "lr": lr, "weight_decay": wd} for each, lr, wd in groups])
        for step, first in enumerate(range(0, len(order), job.recipe.batch_size)):
            losses = []
            for row in order[first : first + job.recipe.batch_size]:
                acts, roles, is_read = read[row]
                features = torch.einsum("tlf,lfg->tlg", (acts - mean) / deviation, whitening)
                logits = features[:, planes].flatten(1) @ weight.flatten(1).T + bias
                label = label_of(exchanges[row], member)
                if label is not None:
                    of_tokens = label[is_read].tolist() if member.aggregator.learns_from_tokens else None
                    label = 0 if of_tokens else label
                    key = step * len(order) + row
                    losses.append(naive.loss(member.aggregator, logits, head, label, key, roles, of_tokens))
            optimiser.zero_grad()
            torch.stack(losses).mean().backward()
            optimiser.step()
        with torch.no_grad():
            weight = (whitening[planes] @ weight[..., None])[..., 0] / deviation[planes]
            bias = bias - (weight * mean[planes]).sum((1, 2))
            if space.frame:
                weight = torch.einsum("clr,lhr->clh", weight, space.frame.basis[planes].double())
                weight = weight / space.frame.deviation[planes]
                bias = bias - (weight * space.frame.mean[planes]).sum((1, 2))
        yield weight, bias, head.detach()


def assert_trains_as_naive(job, **naive_options):
    expected = naive_training(job.members, job, **naive_options)
    for member, trained, (weight, bias, head) in zip(job.members, train(job), expected, strict=True):
        # Adam magnifies rounding where a gradient is all but zero, so a few weights may stray.
        assert (trained.weights.weight - weight).abs().flatten().quantile(0.98) < 2e-3 * weight.std(), member
        assert trained.weights.bias[0].item() == pytest.approx(bias[0].item(), abs=2e-3), member
        torch.testing.assert_close(trained.weights.head.double(), head, atol=2e-3, rtol=0)


@pytest.fixture(scope="module")
def extract(model, tmp_path_factory):
    with actcache.Workers() as workers:

        def extract(rows, **settings):
            out = tmp_path_factory.mktemp("store")
            return actcache.extract(rows, model, out, workers=workers, device="cpu", **{"part_tokens": 32} | settings)

        yield extract


@pytest.fixture(scope="module")
def mixed(extract):
    """A store in each encoding. The last has an exchange that no window can hold."""
    return [
        extract(tiny.rows(14, seed=0, longest=4), encoding="int8"),
        extract(tiny.rows(14, seed=1, longest=4), encoding="bf16"),
        extract([*tiny.rows(4, seed=2, longest=4), LONG_ROW], encoding="int4"),
    ]


@pytest.fixture(scope="module")
def narrow(extract):
    """The rows of `mixed[0]` and `mixed[1]`, in two ranks."""
    return [extract(tiny.rows(14, seed=0, longest=4), rank=6), extract(tiny.rows(14, seed=1, longest=4), rank=10)]


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(sampler, "LONGEST_READ_ONCE", 64)
    monkeypatch.setattr("probes.bank.loader.window_bytes", lambda _: 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("standardise", "roles"), [(True, FEATURES.roles), (False, ("user",))])
def test_the_bank_matches_a_naive_loop(mixed, small_windows, device, standardise, roles):
    plan = job(mixed, features=Features("attn", (0, 2), roles), standardise=standardise, device=device)
    corpus = Corpus(mixed, plan.features)
    assert (corpus.last_chunk - corpus.first_chunk).max() >= Sampler(corpus).pool_chunks
    assert_trains_as_naive(plan)


@pytest.mark.parametrize("device", DEVICES)
def test_probes_on_single_layers_of_joined_sites_match_a_naive_loop(mixed, small_windows, device):
    members = [replace(ATTENTION, layer=layer) for layer in (2, None, 0)]
    members += [Member(AGGREGATORS["multimax"](width=3, heads=2), RATES, seed=2, layer=2)]
    assert_trains_as_naive(job(mixed, members, Features("attn+mlp", (0, 1, 2)), device=device))


def test_probes_on_all_layers_in_turn_share_one_column(stores):
    mean = Member(AGGREGATORS["mean"](), RATES, seed=0)
    members = [replace(mean, layer=layer) for layer in range(3)]
    with Trainer(job([stores["val"]], members, Features("attn", (0, 1, 2)))) as trainer:
        trainer.regroup()
        [optimiser] = trainer.optimisers
        assert optimiser.bank.fold(stores["val"].files.location).product.weights_KLW.shape == (1, 3, 16)


def test_each_probe_learns_its_own_target_from_its_own_rows(mixed):
    french = Target(column="language", positive=("French",))
    english_only = Target(left_out=("language", "French"))

    def label_of(exchange, member):
        is_french = exchange.columns["language"] == "French"
        return {french: int(is_french), english_only: None if is_french else exchange.label}[member.target]

    members = [replace(ATTENTION, target=french), replace(ATTENTION, target=english_only)]
    assert_trains_as_naive(job(mixed[:2], members), label_of=label_of)


def test_a_token_probe_learns_from_the_labelled_tokens_and_stops_on_them(extract):
    rows = tiny.rows(40, longest=4)
    for row in rows[4:]:
        turn = row["messages"][0]
        start = turn["content"].find("ZEBRA")
        turn["spans"] = [{"start": start, "end": start + 5}] if start >= 0 else []
    plan = job([extract(rows, sites="attn")], [Member(AGGREGATORS["token"](), RATES, seed=1), ATTENTION])

    def label_of(exchange, member):
        return exchange.token_labels() if member.aggregator.learns_from_tokens else exchange.label

    assert_trains_as_naive(plan, label_of=label_of)
    trained = train(plan)[0]
    labelled = [exchange for exchange in plan.val[0] if exchange.token_labels() is not None]
    acts = torch.cat([exchange.activations("attn")[:, FEATURES.layers] for exchange in labelled])
    logits = (acts.flatten(1) @ trained.weights.weight.flatten() + trained.weights.bias).numpy()
    labels = np.concatenate([exchange.token_labels() for exchange in labelled])
    leads = logits[labels == 1][:, None] - logits[labels == 0]
    expected = np.logaddexp(0, -leads / (0.2 * logits[labels >= 0].std())).mean()
    assert trained.curves["val"] == pytest.approx([expected], rel=1e-2)


def test_features_are_standardised_on_the_training_rows(stores):
    store = stores["train"]
    with Trainer(replace(job([store]), val=[stores["val"]])) as trainer:
        mean, deviation = trainer.space.scaling
    acts = torch.cat([exchange.activations("attn")[:, FEATURES.layers] for exchange in store])
    assert ((mean - acts.mean(0)) / acts.std(0)).abs().max() < 0.01
    torch.testing.assert_close(deviation, acts.std(0), rtol=0.02, atol=0)
    assert not torch.allclose(mean, store.frame("attn", FEATURES.layers).mean, atol=1e-3)


def whitened(plan):
    return replace(plan, recipe=replace(plan.recipe, name="whitened"))


def test_whitened_features_are_uncorrelated_on_the_training_rows(stores):
    store = stores["train"]
    with Trainer(whitened(job([store]))) as trainer:
        space = trainer.space
    acts = torch.cat([exchange.activations("attn")[:, FEATURES.layers] for exchange in store]).double()
    for plane, whitening in enumerate(space.whitening_LFF.double()):
        correlations = torch.corrcoef(acts[:, plane].T)
        assert (correlations - torch.eye(16)).abs().max() > 0.3
        floor = 16 / min(len(acts), 8192)
        after = whitening.T @ (correlations + floor * torch.eye(16)) @ whitening
        torch.testing.assert_close(after, torch.eye(16).double(), atol=0.1, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_whitened_probes_match_a_naive_loop(mixed, narrow, device):
    members = [ATTENTION, replace(ATTENTION, layer=2)]
    assert_trains_as_naive(whitened(job(mixed, members, device=device)))
    assert_trains_as_naive(whitened(job([narrow[0], mixed[2]], members, device=device)))


def test_stores_of_different_ranks_train_together_in_the_narrowest(mixed, narrow):
    plan = job([narrow[1], mixed[2], narrow[0]], [ATTENTION, replace(ATTENTION, layer=2)])
    assert_trains_as_naive(plan)
    assert [trained.rank for trained in train(plan)] == [6, 6]
    with pytest.raises(UserError, match="--rank must be from 1 to 6, not 8"):
        train(replace(plan, rank=8))


def test_projecting_a_full_store_trains_as_the_narrow_store_does(mixed, narrow):
    assert_same(train(job(mixed[:1], [ATTENTION], rank=6)), train(job(narrow[:1], [ATTENTION])), 0.05)


def test_pooled_means_are_in_the_space_that_the_bank_trains_in(mixed, narrow):
    features = Features("attn+mlp", (1,), ("user",))
    space = FeatureSpace.of([mixed[1], narrow[0]], features)
    for store in (mixed[1], narrow[0]):
        expected = torch.stack([read_features(exchange, features, space)[0].mean(0) for exchange in store])
        np.testing.assert_allclose(space.pooled_means(store), expected, atol=1e-4)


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


@pytest.fixture(scope="module")
def fitted(run):
    return [probe for probe in probes.load(run) if probe.seed == 0]


def naive_scores(probes, store, prompts_only=False):
    scores = np.zeros((len(probes), len(store)))
    for row, exchange in enumerate(store):
        end = len(exchange.roles)
        while prompts_only and exchange.roles[end - 1] == "assistant":
            end -= 1
        acts = exchange.activations("attn")[:end]
        for number, probe in enumerate(probes):
            scores[number, row] = naive.score(probe, acts[:, probe.features.layers], exchange.role_indices[:end])
    return scores


def on_layers(probe, layers):
    return replace(probe, features=replace(probe.features, layers=layers), weight=probe.weight[:, layers])


@pytest.mark.parametrize("device", DEVICES)
def test_no_score_depends_on_its_batch_or_on_the_other_probes(fitted, mixed, small_windows, device):
    loaded = [*fitted, *(on_layers(probe, layers) for probe in fitted[2:4] for layers in [(1,), (2,), (0, 2)])]
    for store in mixed:
        together = score_store(loaded, store, device).score
        np.testing.assert_allclose(together, naive_scores(loaded, store), atol=2e-3)
        alone = score_store(loaded, store.select([3]), device).score
        np.testing.assert_allclose(alone[:, 0], together[:, 3], atol=1e-5)


def test_the_validation_scores_are_those_of_the_best_epoch(fitted, stores):
    noise = Target(column="language", positive=("French",))
    plan = job([stores["val"]], [replace(ATTENTION, rates=Rates(0.05, 0.05, 0, 0), target=noise)], epochs=6)
    [trained] = train(replace(plan, val=[stores["train"]]))
    assert trained.best_epoch < 6
    probe = replace(fitted[0], aggregator=ATTENTION.aggregator, features=FEATURES, **trained.weights._asdict())
    np.testing.assert_allclose(trained.val_scores, naive_scores([probe], stores["train"])[0], atol=2e-2)


def test_prompts_only_scoring_ends_at_the_prompt(fitted, mixed):
    store = mixed[0]
    expected = naive_scores(fitted, store, prompts_only=True)
    assert np.abs(expected - naive_scores(fitted, store)).max() > 0.1
    np.testing.assert_allclose(score_store(fitted, store, "cpu", prompts_only=True).score, expected, atol=2e-3)
    guard = replace(fitted[0], calibration={"threshold": 0.0, "prompts_only": True})
    scores = score_store([guard, fitted[0]], store, "cpu").score
    np.testing.assert_allclose(scores, [expected[0], naive_scores(fitted[:1], store)[0]], atol=2e-3)


def test_token_scores_and_traces_skip_the_roles_that_a_probe_skips(fitted, mixed, small_windows):
    store = mixed[2]
    swim = next(probe for probe in fitted if probe.aggregator.name == "swim")
    loaded = [on_layers(swim, (1,)), replace(swim, features=replace(swim.features, roles=("user",)))]
    acts = torch.cat([exchange.activations("attn") for exchange in store])
    expected = np.stack([acts[:, p.features.layers].flatten(1) @ p.weight.flatten() + p.bias for p in loaded])
    expected[1, [role != "user" for exchange in store for role in exchange.roles]] = np.nan
    np.testing.assert_allclose(score_tokens(loaded, store, "cpu"), expected, atol=2e-3)
    traces = trace_store(loaded, store, "cpu")
    np.testing.assert_allclose([np.concatenate([trace.logit for trace in own]) for own in traces], expected, atol=2e-3)
    peaks = [[np.nanmax(trace.running) for trace in own] for own in traces]
    np.testing.assert_allclose(peaks, score_store(loaded, store, "cpu").score, atol=1e-5)


def test_a_narrow_store_scores_the_probes_that_it_holds_and_refuses_others(fitted, mixed, narrow):
    [trained] = train(job(narrow[:1], [ATTENTION]))
    probe = replace(fitted[0], aggregator=ATTENTION.aggregator, features=FEATURES, **trained.weights._asdict())
    for store, full in zip(narrow, mixed, strict=False):
        scores = score_store([probe], store, "cpu").score
        np.testing.assert_allclose(scores, naive_scores([probe], store), atol=2e-3)
        np.testing.assert_allclose(scores, naive_scores([probe], full), atol=0.02)
    with pytest.raises(UserError, match=r"keeps 6 directions.*without --rank"):
        score_store(fitted, narrow[0], "cpu")
    [wider] = train(job(narrow[1:], [ATTENTION]))
    with pytest.raises(UserError, match="with --rank 10"):
        score_tokens([replace(probe, rank=10, **wider.weights._asdict())], narrow[0], "cpu")
