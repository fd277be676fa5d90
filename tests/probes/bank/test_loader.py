"""How chunks reach a bank: the order of a pass, the places that keep chunks, and the checkpoint."""

import threading
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from actcache import DamagedStoreError, UserError, Workers
from actcache.storage import Chunk, ChunkReader, Copies, memory, pooling
from actcache.storage.snapshot import Snapshot
from probes.bank import loader, sampler
from probes.bank.loader import Budget, choose_budget
from probes.bank.sampler import BlockLimits, Corpus, Sampler
from probes.training import checkpoint
from probes.training.distributed import check_data_parallel
from probes.training.trainer import Trainer, train
from tests.probes.bank.jobs import ATTENTION, DEVICES, FEATURES, MEMBERS, job

GB = 10**9
CPU = torch.device("cpu")


@pytest.fixture(autouse=True, scope="module")
def small_windows():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler, "LONGEST_READ_ONCE", 64)
        patch.setattr("probes.bank.loader.window_bytes", lambda _: 0)
        yield


@pytest.fixture
def fetches(monkeypatch):
    """How often each chunk is read from its store."""
    counts = Counter()
    fetch = Snapshot.fetch_chunk

    def counting(store, site, chunk, layers=None):
        assert threading.current_thread() is not threading.main_thread()
        counts[store.files.location, chunk] += 1
        return fetch(store, site, chunk, layers)

    monkeypatch.setattr(Snapshot, "fetch_chunk", counting)
    return counts


def train_within(plan, budget):
    with Trainer(plan, budget=budget) as trainer:
        return trainer.run()


def same_bits(first, second):
    pairs = zip(first, second, strict=True)
    return all(torch.equal(a.weights.weight, b.weights.weight) and a.curves == b.curves for a, b in pairs)


@pytest.mark.parametrize("device", DEVICES)
def test_where_chunks_are_kept_changes_no_bit_and_saves_every_read_that_it_can(stores, fetches, device):
    plan = replace(job([stores["train"]], MEMBERS[2:5], epochs=2, device=device), val=[stores["val"]])
    streamed = train_within(plan, Budget())
    chunks = len(fetches)
    assert min(fetches.values()) >= 2
    chunk_bytes = 2 * 256 * (16 + 4)  # two planes of codes and scales
    for kept, limits in [
        (chunks, Budget(device=GB)),
        (chunks, Budget(host=GB)),
        (chunks, Budget(device=7 * chunk_bytes, host=GB)),
        (3, Budget(device=7 * chunk_bytes)),  # the window takes four slots
        (2, Budget(device=7 * chunk_bytes - 1)),
        (3 + 2, Budget(device=7 * chunk_bytes, host=2 * chunk_bytes)),
    ]:
        fetches.clear()
        assert same_bits(train_within(plan, limits), streamed)
        assert list(fetches.values()).count(1) == kept


@pytest.mark.parametrize("limits", [None, Budget(disk=GB)], ids=["by default", "on disk"])
def test_a_full_store_is_projected_in_one_read(stores, fetches, limits):
    plan = job([stores["train"]], [ATTENTION], epochs=2, rank=4)
    kept = train_within(plan, limits)
    assert set(fetches.values()) == {1}
    assert same_bits(kept, train_within(plan, Budget()))


def test_streaming_holds_one_window_however_large_the_store(stores):
    with Trainer(job([stores["train"]], memory=0)) as trainer:
        assert len(trainer.loader._codes) == trainer.train.pool_chunks < stores["train"].manifest.total("chunks")


@given(size=st.integers(1, 50), window=st.integers(6, 12), tokens=st.integers(1, 900), seed=st.integers(0, 99))
def test_a_pass_has_every_wanted_row_once_in_blocks_that_fit(stores, size, window, tokens, seed):
    corpus = Corpus([stores["train"], stores["val"]], FEATURES)
    wanted = np.random.default_rng(seed).random(len(corpus)) < 0.7
    updates = Sampler(corpus).updates(size, np.random.default_rng(seed), wanted, BlockLimits(window, tokens))
    assert sorted(row for update in updates for row in update.rows) == list(range(len(corpus)))
    for update in updates:
        assert sorted(row for block in update.blocks for row in block.rows) == sorted(update.rows[wanted[update.rows]])
        for block in update.blocks:
            assert set(corpus.chunks(block.rows)) <= set(block.chunks)
            assert len(block.chunks) <= window
            assert corpus.lengths[block.rows[:-1]].sum() < tokens


def test_each_epoch_has_fresh_updates(stores):
    plan = Sampler(Corpus([stores["train"]], FEATURES))
    everything = np.ones(len(stores["train"]), bool)
    epochs = [plan.updates(8, np.random.default_rng(epoch), everything, BlockLimits(4, 1000)) for epoch in range(2)]
    assert not {frozenset(update.rows) for update in epochs[0]} & {frozenset(update.rows) for update in epochs[1]}


def test_the_reader_gives_chunks_in_order_and_can_be_left_or_fail_in_mid_pass(stores, monkeypatch):
    store = stores["train"]
    chunks = [Chunk(store.files.location, number) for number in (5, 0, 3, 3, 1, 7, 2, 6, 4)]
    with ChunkReader([store.snapshot], ["mlp"], [0, 2], CPU) as reader:
        abandoned = reader.read(chunks)
        next(abandoned)
        abandoned.close()
        coding = reader.codings[store.files.location]
        for chunk, (codes, scales) in zip(chunks, reader.read(chunks), strict=True):
            acts = coding.frame.restore(coding.values(codes, scales.T).transpose(0, 1))
            torch.testing.assert_close(acts, store.decode("mlp", 256 * chunk.number, 256 * chunk.number + 256)[:, ::2])
        monkeypatch.setattr(Snapshot, "fetch_chunk", lambda *_: (_ for _ in ()).throw(DamagedStoreError("damaged")))
        with pytest.raises(DamagedStoreError):
            list(reader.read(chunks))


@pytest.mark.parametrize("pool", pooling.POOLS)
@pytest.mark.parametrize("roles", ["user,assistant,other", "user"])
def test_pooled_features_match_each_rows_activations(stores, fetches, monkeypatch, pool, roles):
    monkeypatch.setattr(pooling, "DECODED_VALUES", 20 * 32)
    store = stores["val"].select([9, 0, 3, 3, 17, 30, 12])
    pooled = store.features("resid", pool, roles=roles, layers=[1, 2])
    assert set(fetches.values()) == {1}
    monkeypatch.undo()
    reduce = {"mean": lambda acts: acts.mean(0), "last": lambda acts: acts[-1], "max": lambda acts: acts.amax(0)}[pool]
    expected = [reduce(row.activations("resid")[[role in roles for role in row.roles], 1:]) for row in store]
    assert pooled.dtype == np.float32
    np.testing.assert_allclose(pooled, torch.stack(expected), atol=1e-4)


def test_pooling_refuses_what_it_cannot_pool(stores):
    with pytest.raises(UserError, match=r"'r1-1' of val has no token with the role assistant"):
        stores["val"].features("attn", roles="assistant")
    with pytest.raises(UserError, match="Did you mean 'mean'"):
        stores["val"].features("attn", "maen")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step\n",
            {"job/step/memory.max": "max", "job/memory.max": 900, "job/memory.current": 700}
            | {"job/memory.stat": "anon 600\nactive_file 40\ninactive_file 60"},
        ),
        (
            "5:cpu:/\n4:memory:/hidden/by/the/container\n",
            {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 700}
            | {"memory/memory.stat": "total_inactive_file 100"},
        ),
    ],
)
def test_free_memory_respects_a_control_groups_limit(tmp_path, monkeypatch, membership, files):
    for name, content in (files | {"own": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    assert memory.free_host_memory() == 300
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=200))
    assert memory.free_host_memory() == 200


def test_the_default_budget_takes_the_card_and_then_a_share_of_the_host(monkeypatch):
    monkeypatch.setattr(loader, "free_host_memory", lambda: 100 * GB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (70 * GB, 80 * GB))
    card = torch.device("cuda")
    alone = choose_budget(card, None, disk_cache=0)
    assert 50 * GB < alone.device < 65 * GB and 50 * GB < alone.host < 80 * GB
    assert choose_budget(card, None, disk_cache=0, workers_here=4).host == alone.host // 4
    assert choose_budget(card, 0, disk_cache=0) == Budget()
    assert choose_budget(CPU, 5 * GB, disk_cache=7) == Budget(device=5 * GB, disk=7)


def test_no_more_copies_are_kept_once_other_programs_fill_the_memory(monkeypatch):
    kept = Copies(memory=GB, leave_free=1000)
    for key, free in enumerate([2000, 1005]):
        monkeypatch.setattr(memory, "free_host_memory", lambda free=free: free)
        kept.put(key, [np.zeros(10, np.uint8)], may_use_disk=False)
    assert (kept.in_memory(0) is None, kept.in_memory(1) is None) == (False, True)


def test_data_parallel_training_is_refused_where_it_cannot_work():
    with pytest.raises(UserError, match="needs --workers"):
        check_data_parallel(Workers(), "cpu")
    with pytest.raises(UserError, match="Apple's GPU"):
        check_data_parallel(Workers(2), "mps")


@pytest.fixture
def interrupted(stores, tmp_path, monkeypatch):
    """Trains a job, with Ctrl-C at the start of an epoch. Returns the job and the epochs that have been begun."""
    members = [ATTENTION, replace(ATTENTION, layer=2), MEMBERS[3]]
    plan = job([stores["val"]], members, epochs=4, checkpoint=tmp_path / ".checkpoint")
    train_epoch = Trainer.train_epoch

    def interrupted(at):
        begun = []

        def counting(trainer, epoch):
            begun.append(epoch)
            if len(begun) == at + 1:
                raise KeyboardInterrupt
            return train_epoch(trainer, epoch)

        monkeypatch.setattr(Trainer, "train_epoch", counting)
        with pytest.raises(KeyboardInterrupt):
            train(plan)
        return plan, begun

    return interrupted


def test_an_interrupt_loses_no_finished_epoch_however_costly_the_checkpoint(interrupted, monkeypatch):
    monkeypatch.setattr(checkpoint, "REST", 1e12)
    writes = []
    write = checkpoint.write_state
    monkeypatch.setattr(checkpoint, "write_state", lambda *given: writes.append(write(*given)))
    plan, begun = interrupted(at=2)
    resumed = train(plan)
    assert (begun, len(writes)) == ([0, 1, 2, 2, 3], 1)
    unbroken = train(replace(plan, checkpoint=None))
    assert same_bits(resumed, unbroken)
    assert all((a.val_scores == b.val_scores).all() for a, b in zip(resumed, unbroken, strict=True))


def test_training_does_not_wait_for_a_checkpoint(stores, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "REST", 0)
    last_epoch = threading.Event()
    waits = []
    monkeypatch.setattr(checkpoint, "write_state", lambda *_: waits.append(last_epoch.wait(60)))
    train_epoch = Trainer.train_epoch

    def signalling(trainer, epoch):
        if epoch == 3:
            last_epoch.set()
        return train_epoch(trainer, epoch)

    monkeypatch.setattr(Trainer, "train_epoch", signalling)
    train(job([stores["val"]], [ATTENTION], epochs=4, checkpoint=tmp_path / ".checkpoint"))
    assert waits == [True]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: b"\xff" * 4 + data[4:]])
def test_a_damaged_checkpoint_is_set_aside(interrupted, caplog, damage):
    plan, begun = interrupted(at=1)
    damaged = damage(plan.checkpoint.read_bytes())
    plan.checkpoint.write_bytes(damaged)
    restarted = train(plan)
    assert begun == [0, 1, 0, 1, 2, 3]
    assert plan.checkpoint.with_name("damaged.checkpoint").read_bytes() == damaged
    assert "start again" in caplog.text
    assert same_bits(restarted, train(replace(plan, checkpoint=None)))
