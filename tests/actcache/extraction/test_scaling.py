"""A real scheduler with workers in their own processes, and an S3 API on loopback."""

import os
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import psutil
import pytest
import s3fs
import torch
from safetensors.torch import load_file, save_file

import actcache
import probes
from actcache import DamagedStoreError, UserError
from actcache.storage import bucket
from actcache.storage.files import LOCK, ByteRange
from actcache.storage.locations import open_files
from actcache.workers import worker_environments
from tests import tiny
from tests.store_tools import FIXTURES, contents

SMALL = {"sites": "attn", "layers": "0,1", "part_tokens": 256, "device": "cpu"}
FIT = {"aggregators": "attention,rmattn,sc-topk", "epochs": 2, "device": "cpu"}
SECRET = "not-a-real-secret"


def use_endpoint(patch, url):
    patch.setenv("AWS_ENDPOINT_URL", url)
    patch.setenv("AWS_ACCESS_KEY_ID", "tester")
    patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(scope="module")
def s3():
    """A bucket's URL. Set ACTCACHE_TEST_S3 to the address of a server on loopback to use it in place of moto."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        use_endpoint(patch, os.environ.get("ACTCACHE_TEST_S3", f"http://127.0.0.1:{server.get_host_and_port()[1]}"))
        name = f"stores-{os.getpid()}"
        s3fs.S3FileSystem().mkdir(name)
        yield f"s3://{name}"
    server.stop()


@pytest.fixture(scope="module")
def cluster(s3):
    """Two local workers, which inherit the bucket's settings."""
    with pytest.MonkeyPatch.context() as patch, actcache.Workers(2) as workers:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr(torch.cuda, "device_count", lambda: 0)
        assert len(workers.addresses) == 2
        yield workers


@pytest.fixture(scope="module")
def alone(model, tmp_path_factory):
    return actcache.extract(tiny.rows(96), model, tmp_path_factory.mktemp("alone") / "rows.zarr", **SMALL)


def assert_same_values(store, other):
    assert store.ids == other.ids
    torch.testing.assert_close(
        *(torch.from_numpy(each.to_dask("attn")[0].compute(scheduler="sync")) for each in (store, other)),
        atol=0,
        rtol=0,
    )


def assert_same_probes(first, second):
    for one, other in zip(first, second, strict=True):
        assert (one.weight - other.weight).norm() < 5e-3 * one.weight.norm()
        assert one.training["curves"]["val"] == pytest.approx(other.training["curves"]["val"], rel=5e-3)


def test_extract_fit_eval_and_verify_on_workers_through_s3(cluster, s3, model, alone, tmp_path, caplog):
    with actcache.Workers(scheduler=cluster.client.scheduler.address) as existing:
        store = actcache.extract(tiny.rows(96), model, f"{s3}/rows.zarr", workers=existing, **SMALL)
    assert_same_values(store, alone)
    assert actcache.verify(store.files.location, cluster) == []
    expected = probes.fit(alone, tmp_path / "alone", **FIT)
    assert_same_probes(probes.fit(store, tmp_path / "spread", workers=cluster, **FIT), expected)
    spread, single = probes.evaluate(expected, store, workers=cluster), probes.evaluate(expected, alone)
    np.testing.assert_allclose(spread.datasets[0].scores.score, single.datasets[0].scores.score, atol=1e-5)
    written = b"".join(
        [store.files.read("zarr.json"), *(path.read_bytes() for path in (tmp_path / "spread").iterdir())]
    )
    assert SECRET.encode() not in written and b"127.0.0.1" not in written


def test_a_local_cluster_listens_on_loopback_only(cluster):
    processes = [psutil.Process(pid) for pid in [os.getpid(), *cluster.client.run(os.getpid).values()]]
    sockets = [each for process in processes for each in process.net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}


def test_data_parallel_training_gives_the_single_process_result(cluster, alone, tmp_path):
    together = probes.fit(alone, tmp_path / "together", workers=cluster, data_parallel=True, **FIT)
    assert_same_probes(together, probes.fit(alone, tmp_path / "alone", **FIT))


def test_a_tasks_error_reaches_the_user_with_its_cause(cluster, tmp_path):
    incomplete = tiny.save_model(tmp_path / "model")
    weights = load_file(incomplete / "model.safetensors")
    del weights["model.layers.0.mlp.up_proj.weight"]
    save_file(weights, incomplete / "model.safetensors")
    with pytest.raises(UserError, match="lacks 1 weights"):
        actcache.extract(tiny.rows(4), incomplete, tmp_path / "store", workers=cluster, **SMALL)


def test_a_task_may_run_twice_and_a_run_may_change_its_workers(cluster, model, alone, tmp_path, monkeypatch):
    mapped = cluster.map

    def twice_then_stop(function, items):
        items = list(items)
        yield from mapped(function, items if len(items) == 1 else [item for item in items[:3] for _ in range(2)])
        if len(items) > 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(cluster, "map", twice_then_stop)
    with pytest.raises(KeyboardInterrupt):
        actcache.extract(tiny.rows(96), model, tmp_path, workers=cluster, **SMALL)
    assert actcache.info(tmp_path)["parts_written"] == 3
    assert_same_values(actcache.extract(tiny.rows(96), model, tmp_path, **SMALL), alone)


def test_a_worker_killed_in_mid_run_loses_nothing(cluster, model, tmp_path):
    rows = tiny.rows(400)
    pids = cluster.client.run(os.getpid)
    killed_at = []

    def markers():
        return list(Path(tmp_path, "store").glob("parts/part-*.json"))

    def kill():
        deadline = time.monotonic() + 120
        while not markers() and time.monotonic() < deadline:
            time.sleep(0.002)
        killed_at.append(len(markers()))
        os.kill(next(iter(pids.values())), signal.SIGKILL)

    killer = threading.Thread(target=kill)
    killer.start()
    store = actcache.extract(rows, model, tmp_path / "store", workers=cluster, **SMALL)
    killer.join()
    assert 0 < killed_at[0] < store.manifest.total("parts")
    assert_same_values(store, actcache.extract(rows, model, tmp_path / "alone", **SMALL))


def test_each_worker_gets_its_own_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [each["CUDA_VISIBLE_DEVICES"] for each in worker_environments(2, 2)] == ["4,5", "6,7"]
    with pytest.raises(UserError, match="need 5 GPUs"):
        worker_environments(5, 1)


def test_a_bucket_resumes_detects_damage_and_is_read_once(s3, model, tmp_path, monkeypatch):
    url = f"{s3}/small.zarr"
    rows = tiny.rows(64)
    write = bucket.Bucket.write
    read = bucket.Bucket.read_ranges

    def fail_on_the_third_chunk(self, key, data):
        if key == "attn/codes/c.2.0.0":
            raise OSError("connection lost")
        write(self, key, data)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="connection lost"):
        patch.setattr(bucket.Bucket, "write", fail_on_the_third_chunk)
        actcache.extract(rows, model, url, **SMALL)
    with pytest.raises(UserError, match="unfinished"):
        actcache.open(url)
    store = actcache.extract(rows, model, url, **SMALL)
    store.files.write("attn/codes/c.1.0.0", store.files.read("attn/codes/c.0.0.0"))
    with pytest.raises(DamagedStoreError):
        probes.fit(url, tmp_path / "damaged", **FIT)
    assert actcache.verify(url) == ["part-1"]
    assert_same_values(
        actcache.extract(rows, model, url, **SMALL), actcache.extract(rows, model, tmp_path / "local", **SMALL)
    )
    keys = []
    monkeypatch.setattr(bucket.Bucket, "read_ranges", lambda self, key, at: keys.append(key) or read(self, key, at))
    monkeypatch.setattr("probes.bank.loader.window_bytes", lambda _: 0)
    monkeypatch.setattr("probes.bank.sampler.LONGEST_READ_ONCE", 0)
    for disk_cache, once in (("1GB", True), (0, False)):
        keys.clear()
        probes.fit(url, tmp_path / str(once), memory=0, disk_cache=disk_cache, **FIT)
        assert (keys.count("attn/codes/c.0.0.0") == 1) == once


def test_workers_write_the_replies_that_one_process_writes(cluster, model, tmp_path):
    settings = SMALL | {"reply": 4, "temperature": 1, "rank": 8}
    spread = actcache.extract(tiny.rows(12), model, tmp_path / "spread", workers=cluster, **settings)
    assert_same_values(spread, actcache.extract(tiny.rows(12), model, tmp_path / "alone", **settings))


def test_an_empty_folder_in_a_bucket_takes_a_store_that_can_be_relabelled(s3, model):
    for marker in ("made-by-hand/", "made-by-hand/parts/"):
        s3fs.S3FileSystem().call_s3("put_object", Bucket=s3.removeprefix("s3://"), Key=marker)
    store = actcache.extract(tiny.rows(2), model, f"{s3}/made-by-hand", **SMALL)
    assert actcache.relabel(store, [{"id": "r0-0", "label": 1}]).labels.tolist() == [1, 1]
    store.files.write("attn/codes/c.0.0.0", b"")
    assert actcache.verify(store.files.location) == ["part-0"]


def test_a_bucket_holds_a_cache_and_upgrades_a_store(s3, model, monkeypatch):
    monkeypatch.setattr(bucket, "SETTLE_SECONDS", 0)
    actcache.Cache(f"{s3}/cache", model, **SMALL).extract(tiny.rows(2), "unused", rank=4)
    cache = actcache.Cache(f"{s3}/cache", model, **SMALL)
    view = cache.extract(tiny.rows(2), "used")
    cache.remove_unused()
    assert {key.partition("/")[0] for key, _ in cache.files.entries()} == {f"{view.files.name}.zarr"}

    old = open_files(f"{s3}/old.zarr")
    for key, data in contents(FIXTURES / "format-1/positives.zarr").items():
        old.write(key, data)
    assert len(actcache.upgrade(old.location, model=FIXTURES / "format-1/model", device="cpu")) == 8
    assert actcache.verify(old.location) == [] and not any("upgrade" in key for key, _ in old.entries())


def test_a_bucket_is_read_32_ranges_at_a_time(monkeypatch):
    """The server answers nobody until all are waiting."""
    together = threading.Barrier(32, timeout=10)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            together.wait()
            self.send_response(206)
            self.send_header("Content-Length", "1")
            self.end_headers()
            self.wfile.write(b"x")

    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        use_endpoint(monkeypatch, f"http://127.0.0.1:{server.server_port}")
        s3fs.S3FileSystem.clear_instance_cache()
        try:
            ranges = [ByteRange(start, start + 1) for start in range(0, 64, 2)]
            assert open_files("s3://bucket/store").read_ranges("shard", ranges) == [b"x"] * 32
        finally:
            s3fs.S3FileSystem.clear_instance_cache()
            server.shutdown()


def test_a_buckets_lock_refuses_a_second_writer_and_outlives_no_dead_one(s3):
    files = open_files(f"{s3}/locked.zarr")
    with files.lock(), pytest.raises(UserError, match="Another process"), open_files(files.location).lock():
        pass
    files.write(LOCK, b'{"id": "x", "host": "elsewhere", "pid": 1, "until": 1}')
    with files.lock():
        assert b"elsewhere" not in files.read(LOCK)


def test_credentials_in_a_url_are_refused_without_being_repeated():
    with pytest.raises(UserError, match="must not carry credentials") as error:
        actcache.open(f"s3://key:{SECRET}@bucket/store.zarr")
    assert SECRET not in str(error.value)
