"""`probe-pipeline demo`: a guard from the small dataset that ships with the package."""

import json
import os
from importlib.resources import as_file, files
from typing import TYPE_CHECKING

import pipeline

if TYPE_CHECKING:
    from probes import Results

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FPR = 0.05  # the data has too few benign rows for less
REPLY_TOKENS = 32
CONTEXT_TOKENS = 500


def demo(out: str | os.PathLike = "demo", model: str | os.PathLike = MODEL, device: str = "auto") -> "Results":
    """Make a guard that flags high stakes, in the folder `out`, and return its results on held-out rows."""
    rows: list[dict] = []
    for name in ("train", "val", "test"):
        lines = (files("pipeline") / "demo_data" / f"{name}.jsonl").read_bytes().splitlines()
        rows += map(json.loads, lines)
    with as_file(files("pipeline") / "demo_data" / "traffic.jsonl") as traffic:
        built = pipeline.guard(
            rows, model, out, benign=traffic, fpr=FPR, reply=REPLY_TOKENS, context_tokens=CONTEXT_TOKENS, device=device
        )
    return built.results
