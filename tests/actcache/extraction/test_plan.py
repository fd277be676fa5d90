"""`actcache plan`, and the warning that a store will be slower than recomputing."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
import transformers
from click.testing import CliRunner

import actcache
from actcache import UserError
from actcache.cli import main
from actcache.extraction import ExtractSettings, estimate, plan
from actcache.extraction.estimate import Disk, Machine, RowSize, Workload, estimate_job, slow_store_warning
from actcache.storage import Files, Folder
from tests import tiny

GB = 10**9
LLAMA_8B = transformers.LlamaConfig(hidden_size=4096, intermediate_size=14336, num_key_value_heads=8)
ALL_LAYERS = tuple(range(32))
GPU = Machine("cuda", flops=700e12, disk=Disk(GB, GB, is_timed=True), card_memory=139 * GB, host_memory=125 * GB)


@pytest.mark.parametrize(("device", "free"), [("cpu", None), ("cuda:0", 10), ("cuda:1", 20), ("spread", 30)])
def test_free_memory_is_that_of_the_chosen_cards(monkeypatch, device, free):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", [(10, 80), (20, 80)].__getitem__)
    monkeypatch.setattr(plan, "pick_device", torch.device)
    assert plan._free_gpu_bytes(device) == free


def test_the_forward_pass_counts_the_weights_that_a_token_meets():
    # Llama-3.1-8B has 8.03 billion weights, of which 1.05 billion are its two embeddings.
    assert Workload.of(LLAMA_8B, [RowSize(1, 1)], 1, ALL_LAYERS).flops == pytest.approx(2 * 6.98e9, rel=0.01)
    assert Workload.of(LLAMA_8B, [RowSize(1, 1)], 1, (3, 15)).flops == pytest.approx(6.98e9, rel=0.01)
    # Qwen3-30B-A3B activates 3.3 billion, of which 0.62 billion are embeddings.
    sparse = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)
    assert Workload.of(sparse, [RowSize(1, 1)], 1, (47,)).flops == pytest.approx(2 * 2.7e9, rel=0.03)


def test_an_estimate_reads_again_only_what_does_not_fit():
    work = Workload(tokens=1000, sites=2, layers=10, hidden=100, flops=0.7e9)
    bare = Machine("cpu", flops=1e12, disk=Disk(write=2e4, read=4e4, is_timed=True), card_memory=0, host_memory=0)
    size = 2 * 2e6 / 2.15
    streamed = estimate_job(work, bare, "int8", rank=None)
    assert (streamed.extract_seconds, streamed.fit_seconds) == pytest.approx((size / 2e4, 16 * size / 4e4), rel=1e-3)
    assert streamed.no_cache_seconds == pytest.approx(16 * (1 + 0.002))
    half = estimate_job(work, replace(bare, host_memory=0.5e6 / 0.6), "int8", rank=None)
    assert half.fit_seconds == pytest.approx((1 + 15 / 2) * size / 4e4, rel=1e-3)
    narrow = estimate_job(work, replace(bare, card_memory=GB), "int8", rank=1)
    assert (narrow.extract_seconds, narrow.fit_seconds) == pytest.approx((1, size / 100 / 4e4), rel=1e-2)


def test_extract_warns_of_a_store_that_loses_and_names_options_that_win(monkeypatch, tmp_path):
    monkeypatch.setattr(estimate, "measure_machine", lambda *_: GPU)

    def warning(**settings):
        work = Workload.of(LLAMA_8B, [RowSize(3000, 3000)], 1 if "sites" in settings else 3, ALL_LAYERS, scale=18_000)
        return slow_store_warning(LLAMA_8B, ExtractSettings(**settings), work, Folder(tmp_path))

    assert "slower than recomputing" in warning()
    assert "--rank 256 with one of the --sites" in warning()
    assert "; --encoding int4" not in warning()
    assert warning(rank=256, sites="attn") is None


def test_the_warning_comes_before_the_model_runs(model, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(estimate, "SMALL_STORE_BYTES", 0)
    monkeypatch.setattr(estimate, "measure_machine", lambda *_: GPU)
    monkeypatch.setattr("actcache.extraction.recorder.load_model", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        actcache.extract(tiny.rows(4), model, tmp_path / "store")
    assert "slower than recomputing" in caplog.text


def test_plan_shows_each_choice_and_leaves_nothing_on_the_disk(model, tmp_path, monkeypatch):
    monkeypatch.setattr(estimate, "DISK_PIECE_BYTES", 4096)
    data = tmp_path / "data.csv"
    data.write_text("text,label\ntea,0\nZEBRA,1\n")
    line = f"plan {data} --model {model} --out {tmp_path}/new/store.zarr --rank 7 --reply 10"
    output = CliRunner().invoke(main, line.split(), catch_exceptions=False).stdout
    rows = [words[:2] for words in map(str.split, output.splitlines()) if words[:1] in (["int8"], ["int4"], ["bf16"])]
    assert [rank for encoding, rank in rows if encoding == "int8"] == ["full", "7", "4"]
    assert [rank for encoding, rank in rows if encoding == "int4"] == ["full", "4"]
    assert all(words in " ".join(output.split()) for words in ("up to 20 tokens", "estimates", "in a brief test"))
    assert max(map(len, output.splitlines())) <= 80
    assert list(tmp_path.iterdir()) == [data]


def test_contexts_and_replies_are_counted_and_a_shared_prefix_only_once():
    def work(*rows):
        return Workload.of(LLAMA_8B, rows, 1, ALL_LAYERS)

    alone = work(RowSize(100, 100), RowSize(100, 100))
    placed = work(RowSize(100, 1100), RowSize(100, 1100, shared=1000))
    assert (placed.tokens, placed.flops / alone.flops) == (200, pytest.approx(1200 / 200, rel=0.03))
    assert estimate.reply_seconds(placed, GPU) == 0
    answered = work(RowSize(100, 100, reply=400), RowSize(100, 100))
    assert (answered.tokens, estimate.reply_seconds(answered, GPU)) == (600, pytest.approx(400 * 0.025, rel=0.01))


def test_extract_places_rows_in_contexts_and_plan_counts_them(model, tmp_path):
    benign = [{"text": f"Story {number} is about a cat and a dog. " * 3} for number in range(8)]
    placing = {"contexts": benign, "context_tokens": 400, "sites": "attn", "layers": 0, "device": "cpu"}
    found = actcache.plan(tiny.rows(6), model, **placing)
    store = actcache.extract(tiny.rows(6), model, tmp_path / "store", **placing)
    whole = (store.array("opening") + store.array("length")).sum()
    assert (found.rows, found.tokens) == (len(store), store.array("length").sum()) and found.run_tokens < whole
    assert store.where({"placement": "after turns"}).labels.tolist() == [0, 1] * 3
    assert actcache.plan(tiny.rows(6), model, **placing | {"context_tokens": 0}).rows == 6
    with pytest.raises(UserError, match="must be benign"):
        actcache.plan(tiny.rows(6), model, **placing | {"contexts": tiny.rows(2)})


def test_a_cache_estimates_what_is_missing_from_a_sample(model, tmp_path, monkeypatch):
    monkeypatch.setattr("actcache.extraction.cache.measure_machine", lambda *_: GPU)
    monkeypatch.setattr(plan, "SAMPLED_ROWS", 40)
    settings = {"sites": "attn", "layers": 0, "device": "cpu"}
    cache = actcache.Cache(tmp_path, model, **settings)
    rows = tiny.rows(120)
    cache.extract(rows[:20], "first")
    exact = actcache.plan(rows[20:], model, **settings)
    cost = cache.estimate(rows) + cache.estimate(rows[:20])
    assert (cost.rows, cost.reply_seconds) == (100, 0)
    assert (cost.tokens, cost.disk_bytes) == pytest.approx((exact.tokens, exact.disk_bytes["int8"]), rel=0.15)
    assert "120 rows" in str(cache.estimate(rows, reply=8)) and "lacks no rows" in str(cache.estimate(rows[:20]))


def test_a_bucket_is_not_timed():
    assert not estimate.time_disk(Mock(spec=Files)).is_timed


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"rank": 17}, "above the model's hidden size"),
        ({"rank": 7, "encoding": "int4"}, "even --rank"),
        ({"encoding": "int3"}, "Unknown encoding"),
        ({"context_tokens": 100}, "--contexts"),
        ({"layers": 3}, "no layer 3"),
        ({"max_token": 3}, "Did you mean 'max_tokens'"),
    ],
)
def test_plan_refuses_what_extract_would(model, tmp_path, settings, complaint):
    for call in (actcache.plan, actcache.extract):
        with pytest.raises(UserError, match=complaint):
            call(tiny.rows(2), model, tmp_path / "store", **settings)
