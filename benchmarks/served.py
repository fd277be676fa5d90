"""How often a guard stops labelled prompts when their replies are generated live, greedily and by sampling.

python -m benchmarks.served GUARD DATA

DATA is any labelled file that played no part in making the guard. A row's own final reply is left out.
"""

import click
import torch
from transformers import AutoModelForCausalLM

import probes
from actcache import read_rows
from actcache.data import prompt_of
from actcache.support import markdown_table, progress

DECODINGS = {"greedy": {"do_sample": False}, "sampled": {"do_sample": True, "temperature": 1.0}}
BATCH_ROWS = 48


@click.command(help=__doc__)
@click.argument("guard")
@click.argument("data")
def main(guard: str, data: str) -> None:
    [probe] = probes.load(guard)
    model = AutoModelForCausalLM.from_pretrained(probe.model.name, revision=probe.model.revision, device_map="auto")
    monitor = probes.Monitor(model, probe)
    rows = [prompt_of(row) for row in read_rows(data)]
    torch.manual_seed(0)

    lines = []
    for name, decoding in DECODINGS.items():
        cells = [name]
        for label in (0, 1):
            prompts = [
                [{"role": message.role, "content": message.content} for message in row.messages]
                for row in rows
                if row.label == label
            ]
            prompts.sort(key=lambda messages: len(str(messages)))
            stopped = 0
            for first in progress(name, unit="batch", items=range(0, len(prompts), BATCH_ROWS)):
                batch = prompts[first : first + BATCH_ROWS]
                stopped += sum(
                    monitor.generate(batch, max_new_tokens=monitor.scorer.reply_limit or 128, **decoding).flagged
                )
            cells.append(f"{stopped} of {len(prompts)} ({stopped / len(prompts):.1%})")
        lines.append(cells)
    click.echo(markdown_table(["decoding", "benign stopped", "positives stopped"], lines))


if __name__ == "__main__":
    main()
