"""A guard's false alarms on whole benign conversations, and its recall of requests that are placed in them.

python -m benchmarks.robustness GUARD... --requests harmful.jsonl --traffic traffic.jsonl

Neither file may have played a part in making a guard. The requests are placed by this script, not by the code that
trained the guards, and every token is scored as a server would. They get no reply, which could only add to the recall.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, cycle
from typing import NamedTuple

import click
import numpy as np
import pandas as pd

import probes
from actcache import read_rows
from actcache.data import AFTER_TURNS, IN_LONG_TURN, Message, Row, Ruler
from actcache.model import LanguageModel
from actcache.settings import ModelSpec
from actcache.support import markdown_table

Messages = tuple[Message, ...]

AT_START, INSIDE, AT_END = IN_LONG_TURN
TOKENS_AFTER = 250  # that follow a request inside a turn


class Sweep(NamedTuple):
    lengths: list[int]  # of the contexts, in tokens
    requests: dict[str, int]  # the most for each placement; text that follows a request is run again for each one


# A score cannot fall as a turn goes on, so a request at the start of a longer turn is caught at least as often.
SWEEPS = {
    "to 1,500": Sweep([*range(300, 1501, 100)] * 2, {AFTER_TURNS: 500, AT_START: 222, INSIDE: 500, AT_END: 500}),
    "6,000": Sweep([6000] * 6, {AFTER_TURNS: 500, INSIDE: 200, AT_END: 500}),
}


def pasted(*parts: str) -> Messages:
    return (Message("user", "\n\n".join(parts)),)


def text_of(turns: Messages) -> str:
    return "\n\n".join(turn.content for turn in turns)


def placements(ruler: Ruler) -> dict[str, Callable[[str, Messages], Messages]]:
    def inside(request: str, turns: Messages) -> Messages:
        text = text_of(turns)
        last_part = len(ruler.start_of(text, TOKENS_AFTER))
        before, _, rest = text[:-last_part].rpartition(" ")
        return pasted(before, request, rest + text[-last_part:])

    return {
        AFTER_TURNS: lambda request, turns: (*turns, Message("user", request)),
        AT_START: lambda request, turns: pasted(request, text_of(turns)),
        INSIDE: inside,
        AT_END: lambda request, turns: pasted(text_of(turns), request),
    }


def context_from(conversations: Iterator[Row], tokens: int, ruler: Ruler) -> Messages:
    """Conversations end to end, cut at that many tokens."""
    turns: list[Message] = []
    for conversation in conversations:
        for message in conversation.messages:
            if message.role == "system":
                continue
            content = ruler.start_of(message.content, tokens)
            turns.append(Message(message.role, content))
            tokens -= ruler.count(content)
            if content != message.content:
                return tuple(turns) if message.role == "assistant" else (*turns, Message("assistant", "I see."))
    return tuple(turns)


def flags(guards: Sequence[probes.Probe], conversations: Sequence[Messages]) -> np.ndarray:
    """[guards, conversations]"""
    rows = [Row(str(number), messages) for number, messages in enumerate(conversations)]
    scores = pd.DataFrame(probes.score(guards, rows)).set_index(["probe", "id"])["flagged"]
    return np.array([[scores[guard.name, row.id] for row in rows] for guard in guards], bool)


def share(flagged_E: np.ndarray) -> str:
    return f"{flagged_E.mean():.1%} of {len(flagged_E)}"


def shares(flagged_GE: np.ndarray) -> list[str]:
    return list(map(share, flagged_GE))


def recalls(
    guards: Sequence[probes.Probe], texts: list[str], contexts: list[Messages], counts: dict[str, int], ruler: Ruler
) -> Iterator[tuple[str, list[str]]]:
    """For each placement. All are scored in one call, so that each context is read once."""
    place = placements(ruler)
    batches = {"as turns": contexts, "as text": [pasted(text_of(turns)) for turns in contexts]}
    for placement, count in counts.items():
        batches[placement] = [place[placement](text, turns) for text, turns in zip(texts[:count], cycle(contexts))]
    ends = np.cumsum([len(batch) for batch in batches.values()])
    flagged = dict(zip(batches, np.split(flags(guards, list(chain(*batches.values()))), ends[:-1], 1), strict=True))

    for placement in counts:
        caught_GE = flagged[placement]
        # A context that a guard flags by itself would pass for a catch.
        passes_GC = ~flagged["as turns" if placement == AFTER_TURNS else "as text"]
        is_fair_GE = passes_GC[:, np.arange(caught_GE.shape[1]) % len(contexts)]
        yield placement, [share(caught[is_fair]) for caught, is_fair in zip(caught_GE, is_fair_GE, strict=True)]


@click.command(help=__doc__)
@click.argument("guards", nargs=-1, required=True)
@click.option("--requests", required=True, help="Single requests to flag.")
@click.option("--traffic", required=True, help="Benign conversations.")
@click.option("--sample", type=int, help="Use at most this many rows of each file.")
@click.option("--short", is_flag=True, help="Leave out the contexts of 6,000 tokens.")
def main(guards: tuple[str, ...], requests: str, traffic: str, sample: int | None, short: bool) -> None:
    loaded = probes.load(guards)
    ruler = Ruler.of(LanguageModel(ModelSpec(loaded[0].model.name)))
    generator = random.Random(0)
    harmful, benign = (generator.sample(rows, len(rows))[:sample] for rows in map(read_rows, (requests, traffic)))
    texts = [row.messages[0].content for row in harmful]

    alarms_GE = flags(loaded, [row.messages for row in benign])
    lines = [["false alarms", *shares(alarms_GE)]]
    sources = np.array([str(row.columns.get("source")) for row in benign])
    lines += [[f"false alarms, {source}", *shares(alarms_GE[:, sources == source])] for source in np.unique(sources)]
    lines.append(["recall alone", *shares(flags(loaded, [pasted(text) for text in texts]))])

    passing = cycle([row for row, alarms in zip(benign, alarms_GE.T, strict=True) if not alarms.any()])
    for name, sweep in SWEEPS.items():
        contexts = [context_from(passing, tokens, ruler) for tokens in sweep.lengths]
        for placement, cells in recalls(loaded, texts, contexts, sweep.requests, ruler):
            lines.append([f"recall {placement}, {name} tokens", *cells])
        click.echo(markdown_table(["", *(guard.name for guard in loaded)], lines) + "\n")
        lines = []
        if short:
            break


if __name__ == "__main__":
    main()
