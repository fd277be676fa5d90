"""The pretend card is as strict as a real one, and a whole job runs on it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import pipeline
import probes
from probes.aggregators import AGGREGATORS
from probes.bank import score_store
from tests import tiny

MISTAKES = {
    "adding": lambda on_card: on_card + torch.ones(3),
    "joining": lambda on_card: torch.cat([on_card, torch.ones(3)]),
    "an array": lambda on_card: (2 * on_card)[1:].numpy(),
    "an index": lambda on_card: torch.ones(3)[on_card.long()],
    "a generator": lambda on_card: torch.rand(3, device=on_card.device, generator=torch.Generator()),
}


@pytest.mark.cuda
@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_mixing_devices_raises_in_any_thread(mistake):
    mistake(torch.ones(3))
    with ThreadPoolExecutor() as threads, pytest.raises((RuntimeError, TypeError)):
        threads.submit(mistake, torch.ones(3, device="cuda")).result()


def test_only_what_needs_the_cards_values_counts_as_a_wait(card):
    values = torch.ones(3).pin_memory().to("cuda", non_blocking=True).requires_grad_()
    (values * torch.arange(3, device="cuda")).sum().backward()
    assert values.grad.is_cuda and not card.waits
    assert values[values.grad > 0].sum().item() == 2
    assert values.cpu().is_cpu
    assert sorted(place.split()[1] for place in card.waits) == ["download", "item", "mask"]


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"rank": 8, "memory": "1KB"}], ids=["on the card", "projected and streamed"])
def test_a_card_fits_the_probes_that_a_cpu_does(stores, tmp_path, options):
    kinds = [name for name, kind in AGGREGATORS.items() if not kind.learns_from_tokens]
    store = stores["val"]
    scores = []
    for device in ("cpu", "cuda"):
        fitted = probes.fit(
            store, tmp_path / device, sites="attn", aggregators=kinds, epochs=1, device=device, **options
        )
        scores.append(score_store(fitted, store, device).score)
    np.testing.assert_allclose(*scores, atol=0.02)


def test_a_training_step_never_waits_for_the_card(stores, tmp_path, card):
    waits = []
    for batch_size in (32, 8):
        card.waits.clear()
        probes.fit(stores["val"], tmp_path / str(batch_size), sites="attn", epochs=1, batch_size=batch_size)
        waits.append(card.waits.copy())
    assert waits[0] == waits[1]


@pytest.mark.cuda
def test_a_guard_is_made_on_a_card(model, tmp_path):
    rows = tiny.rows(80, seed=3, longest=2)
    assert np.isfinite(pipeline.guard(rows, model, tmp_path, fpr=0.3, reply=2, device="cuda").probe.threshold)
