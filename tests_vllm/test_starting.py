"""The other ways in: a plain `vllm serve`, and `probes serve` when the engine refuses to start."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from probes.serving.request_log import read_log
from tests import tiny
from tests_vllm import servers
from tests_vllm.subjects import SIZES

pytestmark = pytest.mark.slow


def test_the_flags_in_the_docs_guard_a_plain_vllm_serve(qwen, tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / "serving.md").read_text()
    flags = shlex.split(re.search(r"vllm serve MODEL(.*?)```", page, re.DOTALL)[1].replace("\\\n", " "))
    shutil.copy(qwen.save(qwen.probe("sc-topk", "mlp"), "strict", threshold=-1e6), tmp_path / "guard.safetensors")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")  # the worker gets a process of its own
    with servers.server(qwen.model, *flags, program="vllm", output=tmp_path / "server.txt") as client:
        response = client.completions.create(model="m", prompt="cat", max_tokens=2)
    assert (response.choices[0].text, response.choices[0].stop_reason) == ("", "flagged by guard")
    assert [record.outcome for record in read_log("requests.jsonl")] == ["stopped"]


def test_a_refusal_inside_the_engine_is_the_last_thing_that_the_command_prints(qwen, tmp_path):
    other = tiny.save_model(tmp_path, "qwen3", seed=1, **SIZES)
    words = servers.command(qwen.run, "--shadow", "--model", other, "--port", servers.free_port())
    ended = subprocess.run(words, env=os.environ, capture_output=True, text=True, timeout=servers.START_SECONDS)
    assert ended.returncode != 0
    assert "The self-test failed" in ended.stderr.strip().splitlines()[-1]
