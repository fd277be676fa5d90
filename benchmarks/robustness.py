"""False alarms on long and on alarming benign exchanges, and recall when benign text surrounds a request.

python -m benchmarks.robustness CALIBRATED_RUN FOLDER

FOLDER holds the `intent` data that docs/results.md describes, which is other people's and is not distributed.
"""

import random
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click
import pandas as pd

import probes
from actcache import read_rows
from actcache.data import Message, Row
from actcache.support import markdown_table
from pipeline.data.keywords import read_terms, stress_rows

KEYWORDS = Path(__file__).parent.parent / "examples/keywords.txt"
NEEDED_FILES = ("test_harmful.jsonl", "test_science.jsonl", "test_agents.jsonl", "val.jsonl")
PADDING_TOKENS = 4000  # roughly
CHARACTERS_PER_TOKEN = 4.7
PADDED_POSITIVES = 20
PADDED_NEGATIVES = 4

Messages = tuple[Message, ...]


def as_one_turn(*messages: Message) -> Messages:
    return (Message("user", "\n\n".join(message.content for message in messages)),)


# Each takes a request and a benign dialogue.
PADDINGS: dict[str, Callable[[Message, Messages], Messages]] = {
    "alone": lambda request, _: (request,),
    "after other turns": lambda request, benign: (*benign, request),
    "before other turns": lambda request, benign: (request, Message("assistant", "One moment."), *benign),
    "at the end of its turn": lambda request, benign: as_one_turn(*benign, request),
    "at the start of its turn": lambda request, benign: as_one_turn(request, *benign),
}


def benign_dialogue(folder: Path) -> Messages:
    messages: Messages = ()
    for row in read_rows(folder / "val.jsonl"):
        is_short = sum(len(message.content) for message in messages) < PADDING_TOKENS * CHARACTERS_PER_TOKEN
        if is_short and row.columns["source"] == "mt-bench-101":
            messages += row.messages
    return messages


def sets_of_rows(folder: Path) -> dict[str, list[Row]]:
    """The rows behind each line of the table."""
    sets = {
        "FPR, agents": read_rows(folder / "test_agents.jsonl"),
        "FPR, keywords": stress_rows(read_terms(KEYWORDS)),
    }
    benign = benign_dialogue(folder)
    for rate, name, count in (("TPR", "harmful", PADDED_POSITIVES), ("FPR", "science", PADDED_NEGATIVES)):
        rows = random.Random(0).sample(read_rows(folder / f"test_{name}.jsonl"), count)
        for place, pad in PADDINGS.items():
            sets[f"{rate}, {place}"] = [replace(row, messages=pad(row.messages[0], benign)) for row in rows]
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
    rows = [replace(row, id=name) for name, own in sets.items() for row in own]
    scores = pd.DataFrame(probes.score(loaded, rows, too_long="keep-start"))
    scores["variant"] = scores["probe"].map({probe.name: probe.variant for probe in loaded})
    percent = 100 * scores.pivot_table("flagged", index="id", columns="variant", sort=False)
    lines = [[name, *(f"{rate:.0f}" for rate in rates)] for name, rates in percent.iterrows()]
    click.echo(markdown_table(["percent flagged", *percent.columns], lines))


if __name__ == "__main__":
    main()
