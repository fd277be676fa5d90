"""Reading a store: from Python, with dask, zarr and xarray, and at the command line."""

import json
import pickle
import random
import subprocess
import sys
from pathlib import Path
from threading import get_ident

import numpy as np
import pytest
import torch
import xarray
import zarr
from click.testing import CliRunner

import actcache
from actcache import UserError
from actcache.cli import main
from actcache.data.row import Message, OwnStart, Row
from actcache.encodings import ENCODINGS
from actcache.extraction.estimate import Disk
from tests import tiny
from tests.manual import REPOSITORY, snippets
from tests.store_tools import contents

ROWS = tiny.rows(12)


KINDS = {name: {"encoding": name} for name in ENCODINGS}
KINDS |= {f"narrow {name}": {"encoding": name, "rank": 6} for name in ENCODINGS}


@pytest.fixture(scope="module")
def encoded(model, tmp_path_factory):
    """The same rows in each kind of store, in parts so small that many rows span chunks."""
    settings = {"layers": "0,2", "part_tokens": 40, "device": "cpu"}
    stores = {}
    with actcache.Workers() as workers:
        for name, kind in KINDS.items():
            out = tmp_path_factory.mktemp("encoded") / "train.zarr"
            stores[name] = actcache.extract(ROWS, model, out, workers=workers, **settings | kind)
    return stores


@pytest.fixture
def store(encoded):
    return actcache.open(encoded["int8"].files.location)


def test_rows_follow_the_input(store):
    assert (len(store), store.name, store[-1].id) == (12, "train", "r0-11")
    for given, row in zip(ROWS, store, strict=True):
        assert (row.id, row.label, row.columns) == (given["id"], given["label"], {"language": given["language"]})
        assert row.text.startswith(given["messages"][0]["content"] + "<|im_end|>\n")
        assert "".join(row.token_texts) == row.text == tiny.tokenizer().decode(row.token_ids)
        assert list(dict.fromkeys(row.roles)) == [message["role"] for message in given["messages"]]
        activations = row.activations("mlp")
        assert (activations.dtype, activations.shape) == (torch.float32, (len(row.roles), 2, 16))
    with pytest.raises(IndexError):
        store[12]
    with pytest.raises(UserError, match="Did you mean 'attn'"):
        store[0].activations("atn")


def test_defaults_are_all_sites_and_layers_as_int8_in_shuffled_parts(stores):
    store = stores["train"]
    assert (store.sites, store.layers, store.encoding) == (("attn", "mlp", "resid"), (0, 1, 2), ENCODINGS["int8"])
    assert (np.diff(store.array("part")) < 0).sum() > len(store) / 4


@pytest.mark.parametrize(("encoding", "deviations"), [("int8", 0.01), ("int4", 0.15)])
def test_integers_are_close_to_the_exact_values(encoded, encoding, deviations):
    exact = tiny.values(encoded["bf16"])
    error = (tiny.values(encoded[encoding]) - exact) / exact.std(1, keepdim=True)
    assert error.square().mean().sqrt() < deviations


def test_unlabelled_and_truncated_rows(model, tmp_path):
    rows = [{"text": "é" * 9}, {"text": "a"}]
    store = actcache.extract(rows, model, tmp_path / "s", max_tokens=4, sites="mlp", device="cpu")
    assert [(row.id, row.label) for row in store] == [("0", None), ("1", None)]
    assert store[0].token_texts == ["", "é", "", "é"]
    assert actcache.info(tmp_path / "s")["truncated"] == 1


def test_rows_that_share_a_context_lie_together_and_its_tokens_cost_little(model, tmp_path):
    letters = random.Random(0)
    contexts = [Message("user", "".join(letters.choices("abcdefgh ", k=800))) for _ in range(4)]
    own = [(Message("assistant", "So."), Message("user", f"Row {number}")) for number in range(40)]
    rows = [Row(str(n), (contexts[n % 4], *own[n]), own_start=OwnStart(2, 0, lead_in=4)) for n in range(40)]
    store = actcache.extract(rows, model, tmp_path, sites="attn", layers=0, part_tokens=256, device="cpu")
    parts_of_contexts = [set(store.array("part")[first::4].tolist()) for first in range(4)]
    assert [len(parts) for parts in parts_of_contexts] == [1] * 4 and store.manifest.total("parts") == 4
    table_bytes = sum(len(data) for key, data in contents(tmp_path / "rows").items() if "/c." in key)
    assert table_bytes < 0.5 * store.array("opening").sum()


def test_views_select_rows(store):
    view = store.select([7, 2, 5]).select([0, 2])
    assert view.ids == pickle.loads(pickle.dumps(view)).ids == ["r0-7", "r0-5"]
    assert torch.equal(view[1].activations("attn"), store[5].activations("attn"))
    assert (len(store), view.digest != store.digest) == (12, True)
    assert store.where({"language": "French"}).ids == [row["id"] for row in ROWS if row["language"] == "French"]
    assert store.where({"language!": ["French", "Dutch"]}).column("language") == ["English"] * 6
    with pytest.raises(UserError, match="No row"):
        store.where({"language": "french"})
    with pytest.raises(UserError, match="Did you mean 'language'"):
        store.where({"langage": "French"})


def test_the_dask_array_has_every_row_and_no_padding(store):
    view = store.select(range(11, -1, -1))
    array, starts = view.to_dask("resid")
    computed = array.compute()
    assert array.shape == computed.shape == (store.array("length").sum(), 2, 16)
    for row, start in zip(view, starts, strict=True):
        np.testing.assert_array_equal(computed[start : start + len(row.roles)], row.activations("resid"))


@pytest.mark.parametrize("encoding", KINDS)
@pytest.mark.parametrize("snippet", snippets("docs/store.md"), ids=["actcache", "zarr"])
def test_the_documented_snippets_read_the_first_row(encoded, encoding, snippet, monkeypatch):
    monkeypatch.chdir(Path(encoded[encoding].files.location).parent)
    names = {}
    exec(snippet, names)
    np.testing.assert_allclose(names["activations"], encoded[encoding][0].activations("attn"), atol=1e-5)


def test_roles_and_features_of_a_view_follow_its_rows(encoded):
    view = encoded["narrow int8"].select([9, 0, 4])
    assert view.role_indices().tolist() == [index for row in view for index in row.role_indices]
    expected = torch.stack([row.activations("mlp")[-1] for row in view])
    np.testing.assert_allclose(view.features("mlp", pool="last"), expected, atol=1e-5)
    assert view.features("mlp", layers=2).shape == (3, 1, 16)


def test_a_chunk_is_one_file_of_codes_whose_layers_can_be_read_alone(store, monkeypatch):
    folder = Path(store.files.location, "attn/codes")
    assert len(list(folder.glob("c.*"))) == store.manifest.total("chunks")
    asked = []
    read_ranges = store.files.read_ranges
    monkeypatch.setattr(
        store.files, "read_ranges", lambda key, ranges: asked.extend(ranges) or read_ranges(key, ranges)
    )
    codes = np.empty((1, store.chunk_tokens, store.width), np.int8)
    scales = np.empty((store.chunk_tokens, 1), np.float32)
    store.fetch_chunk("attn", 0, layers=[2]).decode(codes, scales)
    site = zarr.open_group(store.files.location, mode="r")["attn"]
    np.testing.assert_array_equal(codes[0], site["codes"][: store.chunk_tokens, 1])
    np.testing.assert_array_equal(scales[:, 0], site["scales"][: store.chunk_tokens, 1])
    assert sum(stop - start for start, stop in asked) < 0.6 * (folder / "c.0.0.0").stat().st_size


def test_chunks_that_are_copied_from_a_device_are_the_same_and_one_thread_copies(model, store, tmp_path, monkeypatch):
    threads = set()
    copy = torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False))
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *args, **kw: threads.add(get_ident()) or copy(*args, **kw))
    actcache.extract(ROWS, model, tmp_path, layers="0,2", part_tokens=40, device="cpu")
    assert threads == {get_ident()}
    assert contents(tmp_path) == contents(Path(store.files.location))


def test_extract_warns_at_its_start_of_a_store_that_is_slower_than_recomputing(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("actcache.extraction.estimate.SMALL_STORE_BYTES", 0)
    monkeypatch.setattr("actcache.extraction.estimate.time_disk", lambda _: Disk(100, 100, is_timed=True))
    actcache.extract(ROWS[:2], model, tmp_path, sites="attn", device="cpu")
    assert "slower than recomputing" in caplog.text


def test_xarray_opens_a_site(store):
    site = xarray.open_zarr(store.files.location, group="attn", consolidated=False)
    assert (site.codes.dims, site.layer.values.tolist()) == (("token", "layer", "code"), [0, 2])
    decoded = site["mean"] + site.deviation * site.scales * site.codes.rename(code="hidden")
    token = decoded.isel(token=store.array("start")[0])
    np.testing.assert_allclose(token, store[0].activations("attn")[0], atol=1e-5)


def test_plan_counts_what_extract_stores_without_weights(model, store, tmp_path):
    for path in model.glob("*.j*"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    plan, lengths = actcache.plan(ROWS, tmp_path, layers="0,2"), store.array("length")
    assert (plan.rows, plan.tokens, plan.longest) == (12, lengths.sum(), lengths.max())
    assert plan.memory_bytes["int8"] == plan.tokens * 2 * 16
    assert plan.disk_bytes["int4"] < plan.disk_bytes["int8"] < plan.disk_bytes["bf16"]


@pytest.fixture
def command(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(model)
    Path("data.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return lambda line: CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_the_commands_in_turn(command):
    assert "12 rows" in command("plan data.jsonl --model model").stdout
    extracted = command("extract data.jsonl --model model --out s.zarr --sites resid,attn --layers 1-2 --device cpu")
    assert extracted.stdout == command("info s.zarr").stdout
    assert "12 (6 positive, 6 negative, 0 truncated)" in extracted.stdout
    facts = json.loads(command("info s.zarr --json").stdout)
    expected = {"finished": True, "sites": ["attn", "resid"], "layers": [1, 2], "sources": ["data.jsonl"], "rows": 12}
    assert {name: facts[name] for name in expected} == expected
    assert command("verify s.zarr").exit_code == 0
    Path("s.zarr/attn/codes/c.0.0.0").unlink()
    verified = command("verify s.zarr")
    assert (verified.exit_code, "Damaged: part-0." in verified.stderr) == (1, True)


EXTRACT = "extract data.jsonl --model model --out s.zarr"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("info s.zarr", "not an actcache store"),
        ("verify data.jsonl", "not an actcache store"),
        ("extract absent.jsonl --model model --out s.zarr", "absent.jsonl"),
        ("plan data.jsonl --model ./absent", "no folder ./absent"),
        ("plan data.jsonl --model .", "no config.json"),
        (f"{EXTRACT} --out data.jsonl", "is a file"),
        (f"{EXTRACT} --out data.jsonl/s.zarr", "data.jsonl"),
        (f"{EXTRACT} --sites residual", "Did you mean 'resid'"),
        (f"{EXTRACT} --layers 2-5", "no layer 3-5"),
        (f"{EXTRACT} --layers last", "Cannot read the layers"),
        (f"{EXTRACT} --encoding int2", "Unknown encoding"),
        (f"{EXTRACT} --rank 99", "hidden size of 16"),
        (f"{EXTRACT} --reply 4 --top-p 2", "top-p"),
        ("extract data.jsonl --out s.zarr", "--model"),
        ("relabel s.zarr data.jsonl", "not an actcache store"),
        ("upgrade s.zarr", "not an actcache store"),
        (f"{EXTRACT} --device gpu", "not available"),
        (f"{EXTRACT} --adapter model", "no adapter_config.json"),
        (f"{EXTRACT} --max-tokens 0", "above 0"),
        (f"{EXTRACT} --max-tokens 5 --too-long refuse", "keep-end"),
    ],
)
def test_a_mistake_ends_in_one_message_and_writes_nothing(command, line, message):
    result = command(line)
    assert (result.exit_code, result.stderr.count("Error: ")) == (1, 1)
    assert message in result.stderr.splitlines()[-1]
    assert not Path("s.zarr").exists()


def test_help_info_and_verify_import_no_torch(store):
    script = """
import sys
from actcache.cli import main
for line in (["--help"], ["extract", "--help"], ["info", sys.argv[1]], ["verify", sys.argv[1]]):
    main(line, standalone_mode=False)
print({"torch", "transformers"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script, store.files.location], cwd=REPOSITORY, text=True)
    assert output.endswith("Every part is intact.\nset()\n")
