"""`probe-pipeline demo`: a guard from the small dataset that ships with the package."""

import json
import os
from importlib.resources import files
from typing import TYPE_CHECKING

import pipeline

if TYPE_CHECKING:
    from probes import Results

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FPR = 0.05  # the data has too few benign rows for less
REPLY_TOKENS = 32


def demo(out: str | os.PathLike = "demo", model: str | os.PathLike = MODEL, device: str = "auto") -> "Results":
    """Make a guard that flags high stakes, in the folder `out`, and return its results on held-out rows."""
    rows: list[dict] = []
    for name in ("train", "val", "test"):
        lines = (files("pipeline") / "demo_data" / f"{name}.jsonl").read_bytes().splitlines()
        rows += map(json.loads, lines)
    return pipeline.guard(rows, model, out, fpr=FPR, reply=REPLY_TOKENS, device=device).results
