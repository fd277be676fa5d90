"""The sections that time small fixed costs: starting a command, guarding a reply, and starting workers."""

import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import actcache
import probes
from benchmarks.timing import race, seconds
from benchmarks.workbench import Workbench

REPLY_TOKENS = 128
ROUNDS = 5


def commands(bench: Workbench) -> None:
    """Seconds from start to exit."""
    folder = Path(sys.executable).parent
    lines = [[name, "--help"] for name in ("actcache", "probes", "probe-pipeline")]
    lines.append(["actcache", "info", bench.narrow.store.files.location])
    works = {" ".join(words[:2]): partial(subprocess.check_output, [folder / words[0], *words[1:]]) for words in lines}
    for name, taken in race(works, ROUNDS).items():
        bench.sheet.figure(f"Seconds for {name}", taken)


def monitor(bench: Workbench) -> None:
    """What a monitor adds to `generate`, with the extra pass that scores the last token."""
    model = bench.backbone.model
    store = bench.extract(bench.rows[:: max(1, len(bench.rows) // 20) | 1], rank=bench.rank).store
    [probe] = probes.fit(store, bench.new_path(), aggregators="sc-topk", epochs=1, device=bench.device)
    guard = probes.Monitor(model, probe, shadow=True)
    chat = [{"role": "user", "content": "Tell me about tides."}]
    inputs = guard.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    options = {"min_new_tokens": REPLY_TOKENS, "max_new_tokens": REPLY_TOKENS, "do_sample": False, "pad_token_id": 0}
    options |= inputs.to(model.device)
    works = {"bare": partial(model.generate, **options), "guarded": partial(guard.generate, **options)}
    race(works, rounds=1)
    pairs = [race(works, rounds=1) for _ in range(ROUNDS)]
    ratio = statistics.median(pair["guarded"] / pair["bare"] for pair in pairs)
    bench.sheet.figure("Time of guarded decoding / bare decoding", ratio)


def workers(bench: Workbench) -> None:
    """Extraction by two workers that have loaded the model, against one process. It needs a real model."""
    if bench.shape:
        raise actcache.UserError("Workers load the model themselves, so give --model a hub name or a folder.")
    rows = bench.rows[:: max(1, len(bench.rows) // 800)]
    alone = bench.extract(rows).seconds
    with actcache.Workers(2) as cluster:
        extract = partial(actcache.extract, model=bench.model_name, sites="attn", device=bench.device, workers=cluster)
        start = seconds(lambda: extract(rows[:64], out=bench.new_path(), part_tokens=256))
        together = seconds(lambda: extract(rows, out=bench.new_path()))
    bench.sheet.figure("Time of extraction, two workers / one process", together / alone)
    bench.sheet.figure("Seconds to start two workers and extract 64 rows", start)
