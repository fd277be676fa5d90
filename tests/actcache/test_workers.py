"""Local workers, as a user's script starts them."""

import os
import subprocess
import sys

from tests.manual import REPOSITORY

SCRIPT = """
import torch

import actcache

if __name__ == "__main__":
    with actcache.Workers(2) as workers:
        print(workers.call(lambda _: torch.get_num_threads(), None))
"""


def test_workers_keep_their_share_of_threads_when_the_script_imports_torch_first(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    environment |= {"PYTHONPATH": str(REPOSITORY), "CUDA_VISIBLE_DEVICES": ""}
    threads = subprocess.check_output([sys.executable, tmp_path / "script.py"], env=environment, text=True)
    assert 1 <= int(threads) <= max(1, os.cpu_count() // 2)
