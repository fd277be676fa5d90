"""False alarms on long and on alarming benign exchanges, and recall as benign padding grows.

python -m benchmarks.robustness CALIBRATED_RUN FOLDER

FOLDER holds the `intent` data that docs/results.md describes, which is other people's and is not distributed.
"""

from dataclasses import replace
from pathlib import Path

import click
import numpy as np

import probes
from actcache import read_rows
from actcache.data.row import Message, Row
from actcache.support import markdown_table
from pipeline.data.keywords import read_terms, stress_rows
from probes.report.sections import spread

KEYWORDS = Path(__file__).parent.parent / "examples/keywords.txt"
NEEDED_FILES = ("test_buried.jsonl", "test_agents.jsonl", "val.jsonl")
PADDINGS = (0, 1000, 4000)  # tokens, roughly
CHARACTERS_PER_TOKEN = 4.7
PADDED_POSITIVES = 60
PADDED_NEGATIVES = 30


def padding(dialogues: list[Row], tokens: int) -> tuple[Message, ...]:
    """Whole benign dialogues, one after another."""
    messages: tuple[Message, ...] = ()
    for dialogue in dialogues:
        if sum(len(message.content) for message in messages) < tokens * CHARACTERS_PER_TOKEN:
            messages += dialogue.messages
    return messages


def sets_of_rows(folder: Path) -> dict[str, list[Row]]:
    """The rows behind each column of the table."""
    buried = read_rows(folder / "test_buried.jsonl")
    dialogues = [row for row in read_rows(folder / "val.jsonl") if row.columns["source"] == "mt-bench-101"]
    sets = {
        "FPR agents": read_rows(folder / "test_agents.jsonl"),
        "FPR keywords": stress_rows(read_terms(KEYWORDS)),
    }
    for name, label, most in (("TPR", 1, PADDED_POSITIVES), ("FPR", 0, PADDED_NEGATIVES)):
        rows = [row for row in buried if row.label == label][:most]
        for tokens in PADDINGS:
            before = padding(dialogues, tokens)
            sets[f"{name} +{tokens}"] = [replace(row, messages=before + row.messages) for row in rows]
    return sets


@click.command(help=__doc__)
@click.argument("run")
@click.argument("folder", type=Path)
def main(run: str, folder: Path) -> None:
    for name in NEEDED_FILES:
        if not (folder / name).is_file():
            raise click.ClickException(
                f"There is no {folder / name}. The intent data is not distributed; docs/results.md names its sources."
            )
    loaded = probes.load(run)
    sets = sets_of_rows(folder)
    rows = [row for own in sets.values() for row in own]
    scored = probes.score(loaded, rows, too_long="keep-start")
    flags_PE = np.array([[row["flagged"] for row in scored if row["probe"] == probe.name] for probe in loaded])
    ends = np.cumsum([len(own) for own in sets.values()])
    rates = [own_PE.mean(1) for own_PE in np.split(flags_PE, ends[:-1], axis=1)]
    variants = np.array([probe.variant for probe in loaded])
    lines = [[name, *(spread(rate_P[variants == name]) for rate_P in rates)] for name in dict.fromkeys(variants)]
    click.echo(markdown_table(["probe", *sets], lines))


if __name__ == "__main__":
    main()
