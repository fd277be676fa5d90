"""Running a server on loopback. The environment must hold `cpu_stand_ins.ENVIRONMENT`."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import cpu_stand_ins
import openai

from tests_vllm.engines import OPTIONS

START_SECONDS = 600


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def command(*arguments, program="probes"):
    words = [str(Path(sys.executable).with_name(program)), "serve", *map(str, arguments)]
    for name, value in OPTIONS.items():
        option = "--" + name.replace("_", "-")
        if option not in words:
            words += [option] if value is True else [option, value if isinstance(value, str) else json.dumps(value)]
    return words


@contextmanager
def server(*arguments, output, program="probes"):
    """An `openai` client of a new server, whose own output goes to the file `output`."""
    port = free_port()
    environment = os.environ | {cpu_stand_ins.ASYNC_SCHEDULING: "1"}
    words = command(*arguments, "--host", "127.0.0.1", "--port", port, "--served-model-name", "m", program=program)
    with output.open("w") as file:
        process = subprocess.Popen(words, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        direct = openai.DefaultHttpxClient(trust_env=False)  # never through a proxy
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0, http_client=direct)
        _wait_until_ready(client, process, output)
        yield client
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _wait_until_ready(client, process, output):
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(openai.APIConnectionError):
            client.models.list()
            return
        time.sleep(0.5)
    raise RuntimeError("The server did not start:\n" + output.read_text()[-6000:])
