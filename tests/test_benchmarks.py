"""The benchmarks run. No test looks at a time."""

import json
import re

import pytest
import torch
from click.testing import CliRunner

import probes
from benchmarks import (
    __main__ as benchmarks,
    counters,
    epochs,
    interfaces,
    overheads,
    robustness,
    serving,
    sharing,
    speed,
    synthetic,
)
from tests import made_up, tiny
from tests.manual import REPOSITORY


@pytest.fixture
def figures_of(tmp_path, monkeypatch):
    """Runs some sections at a tiny size, and gives their figures by name."""
    monkeypatch.setitem(epochs.STUDY, "epochs", 2)
    monkeypatch.setattr(speed, "ROUNDS", 1)
    monkeypatch.setattr(speed, "GUARD", {"fpr": 0.3, "reply": 2, "context_tokens": 100})
    monkeypatch.setattr(synthetic, "demo_rows", lambda: tiny.rows(80, longest=3))
    monkeypatch.setattr(overheads, "REPLY_TOKENS", 2)
    monkeypatch.setattr(sharing, "REPLY_TOKENS", 2)
    monkeypatch.setattr(sharing, "CHATS", 1)

    def run(hardware, sections):
        line = [hardware, "--model", "random-tiny", "--exchanges", "12", "--only", sections, "--work", str(tmp_path)]
        result = CliRunner().invoke(benchmarks.main, line, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        figures = dict(re.findall(r"^\| ([^|]*?) +\| ([\d,.e+-]*\d) +\|$", result.stdout, re.MULTILINE))
        assert not list(tmp_path.iterdir())
        return {name: float(value.replace(",", "")) for name, value in figures.items()}

    return run


def test_the_benchmark_runs_at_a_tiny_size_and_reports_the_whole_job_first(figures_of):
    figures = figures_of("cpu", "replies,prefixes,monitor,counts,fitting,streaming,extraction,job")
    assert next(iter(figures)) == "The whole job at rank 8 / recomputing"
    assert all(value > 0 for value in figures.values())
    assert figures.keys() >= {
        "A second study, from a cold disk / recomputing",
        "Extraction, full int4 / the lower of bare forward and disk",
        "Streaming from a cold disk, rank 8 / the disk",
        "25 probes in host memory, full int4 / recomputing",
        "25 probes on the device, full int4 / recomputing",
        "Time of probes fit, rank 8 / its bare epochs",
        "Reads for each GB, full int4",
        "Time of guarded decoding / bare decoding",
        "Writing replies / generate in fixed batches",
        "A log of chats, with shared prefixes / each request whole",
    }


@pytest.mark.cuda
def test_the_sections_of_the_gpu_check_run(figures_of):
    sections = re.findall(r"-m benchmarks gpu --only (\S+)", (REPOSITORY / ".ci/gpu").read_text())
    figures = figures_of("gpu", ",".join(sections))
    assert figures.keys() >= {
        "The whole job at rank 8 / recomputing",
        "Extraction, rank 8 / the lower of bare forward and disk",
        "Seconds for a guard from 80 rows",
        "Its peak GB on the card",
    }


@pytest.mark.cuda
def test_the_hooks_for_vllm_are_timed_in_a_cuda_graph(monkeypatch):
    for name, size in {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}.items():
        monkeypatch.setattr(serving.CONFIG, name, size)
    monkeypatch.setattr(serving, "STREAMS", (3,))
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    result = CliRunner().invoke(serving.main, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert re.search(r"as a CUDA graph.*\n3 .*%", result.stdout, re.DOTALL)


def test_each_command_of_the_job_is_timed(figures_of, monkeypatch):
    monkeypatch.setattr(interfaces, "SIZES", [(20, 30)])
    monkeypatch.setattr(interfaces, "_command", interfaces._call)  # which saves starting Python nine times
    timed = {name.split()[2] for name in figures_of("cpu", "interfaces")}
    assert timed == {"extract", "fit", "eval", "score", "explain", "calibrate", "relabel", "guard"}


def test_launches_leave_out_views():
    matrix = torch.ones(2, 2)
    assert counters.launches(lambda: (matrix.T[0] + 1).sum()) == {"Launches in the products": 0, "Other launches": 2}


def test_a_guard_that_flags_nothing_has_no_recall_in_any_placement(run, tmp_path, monkeypatch):
    sweep = robustness.SWEEPS["to 1,500"]._replace(lengths=[100, 120])
    monkeypatch.setattr(robustness, "SWEEPS", {"100": sweep})
    monkeypatch.setattr(robustness, "TOKENS_AFTER", 20)
    [probe] = probes.load(run / "swim-attn-seed0.safetensors")
    (tmp_path / "lax.safetensors").write_bytes(made_up.at(probe, 1e9).dump())
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps(row) + "\n" for row in tiny.rows(6)))
    line = [tmp_path / "lax.safetensors", "--requests", rows, "--traffic", rows]
    result = CliRunner().invoke(robustness.main, list(map(str, line)), catch_exceptions=False)
    assert re.findall(r"\| recall .*100 tokens *\| (.*?) *\|", result.stdout) == ["0.0% of 6"] * 4
