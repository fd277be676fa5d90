"""Runs the kernels in Triton's interpreter, or compiles them for a card, and prints what it finds as JSON.

Either changes Triton for the whole process, so test_kernels.py runs this as a program.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from itertools import product
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import driver, interpreter

from actcache.encodings import ENCODINGS
from probes.bank import kernels
from probes.bank.loader import Tile
from tests.probes.bank.jobs import product_case


def interpret():
    """The relative errors of the logits and the gradient against float64, for each case."""
    _teach_interpreter_bfloat16()
    kernels.PARTIAL_VALUES = 1  # so that a long tile is cut into slices
    shapes = [(1, 16, 1), (37, 80, 150)]
    cases = [*product(ENCODINGS, [False, True], shapes), ("int8", True, (3, 16, 1100))]
    errors = {}
    for name, by_plane, shape in cases:
        errors[f"{name} {by_plane=} {shape}"] = _errors(product_case(ENCODINGS[name], by_plane, *shape))

    # Pages that are never written take no memory.
    case = product_case(ENCODINGS["int8"], False, 3, 64, 40)
    first_row = (5 << 30) // 64
    codes = torch.empty(first_row + len(case.tile.codes_NB), 64, dtype=torch.int8)
    codes[first_row:] = case.tile.codes_NB
    case.tile = case.tile._replace(codes_NB=codes, rows_T=case.tile.rows_T + first_row)
    errors["codes beyond 4 GiB"] = _errors(case)
    return errors


def _errors(case):
    fused = kernels.FusedProduct(case.weights, case.encoding, case.by_plane)
    total = torch.zeros_like(case.weights)
    fused.backward(case.tile, case.gradients, total)
    pairs = [(fused.forward(case.tile), case.logits), (total, case.total)]
    return [float((found - exact).norm() / exact.norm()) for found, exact in pairs]


def _teach_interpreter_bfloat16():
    """It holds bfloat16 as uint16, and would cast and multiply those bits as integers."""
    builder = interpreter.InterpreterBuilder
    plain_cast = builder.cast_impl
    plain_dot = builder.create_dot

    def as_float32(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        values = torch.tensor(handle.data).view(torch.bfloat16).float()
        return interpreter.TensorHandle(values.numpy(), tl.float32)

    def cast(self, handle, dtype):
        if dtype.scalar != tl.bfloat16:
            return plain_cast(self, as_float32(handle), dtype)
        rounded = torch.tensor(handle.data.astype(np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    builder.cast_impl = cast
    builder.create_dot = lambda self, left, right, *more: plain_dot(self, as_float32(left), as_float32(right), *more)


class Compiling:
    """Stands in for a kernel. A launch compiles it for the very arguments that it would run on."""

    def __init__(self, kernel, compiled):
        self.kernel = kernel
        self.compiled = compiled

    def __getitem__(self, grid):
        return lambda *arguments, **options: self.compiled.append(self.kernel.warmup(*arguments, grid=grid, **options))


def compile_for(*architectures):
    """What each kernel needs of each card, for a narrow store and for an 8B model's full width."""
    compiled = []
    for name in ("_forward", "_backward", "_split"):
        setattr(kernels, name, Compiling(getattr(kernels, name), compiled))
    found = []
    for architecture in map(int, architectures):
        driver.set_active(_driver_of(architecture))
        for name, width in [("int8", 256), ("int4", 4096), ("bf16", 4096)]:
            codes, scales = ENCODINGS[name].quantise(torch.randn(2, 256, width))
            tile = Tile(codes.flatten(0, 1), torch.arange(256), 256, scales)
            weights = torch.randn(40, 2, width)
            fused = kernels.FusedProduct(weights, ENCODINGS[name])
            compiled.clear()
            fused.forward(tile)
            fused.backward(tile, torch.randn(1, 40, 256), weights)
            found += [{"architecture": architecture, "encoding": name} | _needs(kernel) for kernel in compiled]
    return found


def _driver_of(architecture):
    return SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps its compiled kernels by device
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, warp_size=32),
    )


def _needs(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {
        "kernel": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "uses_tensor_cores": "mma" in kernel.asm["ptx"],
    }


if __name__ == "__main__":
    torch.cuda.device = nullcontext
    task, *arguments = sys.argv[1:]
    print(json.dumps({"interpret": interpret, "compile": compile_for}[task](*arguments)))
