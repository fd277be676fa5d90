"""The Triton kernels with no card: their results in the interpreter, and what they need once compiled."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.manual import REPOSITORY

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton exists for Linux only")

# The shared memory that one block may use: A100, L40S and RTX 4090, H100, B200, and RTX 5090.
SHARED_BYTES = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}


def without_a_card(*arguments, **environment):
    command = [sys.executable, "-m", "tests.probes.bank.triton_without_a_card", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, cwd=REPOSITORY, env=os.environ | environment))


def test_the_kernels_match_float64_in_the_interpreter():
    errors = without_a_card("interpret", TRITON_INTERPRET="1")
    assert len(errors) == 14
    for case, pair in errors.items():
        assert all(error < 2e-5 for error in pair), case


def test_the_kernels_fit_every_card_and_spill_no_register():
    compiled = without_a_card("compile", *SHARED_BYTES)
    assert len(compiled) == 9 * len(SHARED_BYTES)
    for kernel in compiled:
        assert kernel["shared_bytes"] <= SHARED_BYTES[kernel["architecture"]], kernel
        assert kernel["spilled_bytes"] == 0, kernel
        assert kernel["uses_tensor_cores"] == (kernel["kernel"] != "_split"), kernel
