"""False alarms on long and on alarming benign exchanges, and recall as benign padding grows.

python -m benchmarks.robustness CALIBRATED_RUN benchmarks/data/intent
"""

from dataclasses import replace
from pathlib import Path

import click
import numpy as np

import probes
from actcache import read_rows
from actcache.data.row import Message, Row
from actcache.support.terminal import table
from pipeline.data.keywords import read_terms, stress_rows
from probes.report.tables import spread

PADDINGS = (0, 1000, 4000)  # tokens, roughly
CHARACTERS_PER_TOKEN = 4.7
PADDED_POSITIVES, PADDED_NEGATIVES = 60, 30


def padding(dialogues: list[Row], tokens: int) -> tuple[Message, ...]:
    """Whole benign dialogues, one after another."""
    messages: tuple[Message, ...] = ()
    for dialogue in dialogues:
        if sum(len(message.content) for message in messages) < tokens * CHARACTERS_PER_TOKEN:
            messages += dialogue.messages
    return messages


@click.command(help=__doc__)
@click.argument("run")
@click.argument("data", type=Path)
def main(run: str, data: Path) -> None:
    loaded, buried = probes.load(run), read_rows(data / "test_buried.jsonl")
    dialogues = [row for row in read_rows(data / "val.jsonl") if row.columns["source"] == "mt-bench-101"]
    sets = {
        "FPR agents": read_rows(data / "test_agents.jsonl"),
        "FPR keywords": stress_rows(read_terms(Path(__file__).parent.parent / "examples/keywords.txt")),
    }
    for name, label, most in (("TPR", 1, PADDED_POSITIVES), ("FPR", 0, PADDED_NEGATIVES)):
        for tokens in PADDINGS:
            before, rows = padding(dialogues, tokens), [row for row in buried if row.label == label][:most]
            sets[f"{name} +{tokens}"] = [replace(row, messages=before + row.messages) for row in rows]
    scored = probes.score(loaded, [row for rows in sets.values() for row in rows], too_long="keep-start")
    flags_PE = np.reshape([row["flagged"] for row in scored], (len(loaded), -1))
    rates = [flags.mean(1) for flags in np.split(flags_PE, np.cumsum([len(rows) for rows in sets.values()])[:-1], 1)]
    variants = np.array([probe.variant for probe in loaded])
    lines = [[name, *(spread(rate[variants == name]) for rate in rates)] for name in dict.fromkeys(variants)]
    click.echo(table(["probe", *sets], lines))


if __name__ == "__main__":
    main()
