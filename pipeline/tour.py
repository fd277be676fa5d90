"""`probe-pipeline demo`: the three real stages on a small dataset that ships with the package."""

import os
from importlib.resources import files
from pathlib import Path

import actcache
import probes
from actcache.support import log
from probes.results import Results

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def demo(out: str | os.PathLike = "demo", model: str | os.PathLike = MODEL, device: str = "auto") -> Results:
    """Extract, fit and evaluate high against low stakes, into the folder `out`."""
    folder, stores = Path(out), {}
    with actcache.Workers() as workers:
        for name in ("train", "val", "test"):
            data, store = str(files("pipeline") / "demo_data" / f"{name}.jsonl"), folder / f"{name}.zarr"
            log.info(f"\n$ actcache extract {name}.jsonl --model {model} --out {store}")
            stores[name] = actcache.extract(data, model, store, device=device, workers=workers)
    log.info(f"\n$ probes fit {folder}/train.zarr --val {folder}/val.zarr --out {folder}/run")
    run = probes.fit(stores["train"], folder / "run", val=stores["val"], device=device)
    log.info(f"\n$ probes eval {folder}/run {folder}/test.zarr --out {folder}/report\n")
    return probes.evaluate(run, stores["test"], folder / "report", device=device)
