"""A guard's false alarms on whole benign conversations, and its recall of requests that are placed in them.

python -m benchmarks.robustness GUARD... --requests harmful.jsonl --traffic traffic.jsonl

Neither file may have played a part in making a guard. The requests are placed by this script, not by the code that
trained the guards, and every token is scored as a server would. They get no reply, which could only add to the recall.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle

import click
import numpy as np
import pandas as pd

import probes
from actcache import read_rows
from actcache.data import Message, Row, Ruler
from actcache.model import LanguageModel
from actcache.settings import ModelSpec
from actcache.support import markdown_table

Messages = tuple[Message, ...]

LENGTHS = {"to 1,500": [*range(300, 1501, 100)] * 2, "6,000": [6000] * 6}  # of the contexts, in tokens
TOKENS_AFTER = 250  # that follow a request inside a turn
TOKENS_FOR_START = 200_000  # a context that follows its request is run for each one, so only a sample is placed so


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
        "after turns": lambda request, turns: (*turns, Message("user", request)),
        "start of a long turn": lambda request, turns: pasted(request, text_of(turns)),
        "inside a long turn": inside,
        "end of a long turn": lambda request, turns: pasted(text_of(turns), request),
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


def shares(flagged_GE: np.ndarray) -> list[str]:
    return [f"{flagged.mean():.1%} of {len(flagged)}" for flagged in flagged_GE]


@click.command(help=__doc__)
@click.argument("guards", nargs=-1, required=True)
@click.option("--requests", required=True, help="Single requests to flag.")
@click.option("--traffic", required=True, help="Benign conversations.")
@click.option("--sample", type=int, help="Use at most this many rows of each file.")
def main(guards: tuple[str, ...], requests: str, traffic: str, sample: int | None) -> None:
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
    for name, lengths in LENGTHS.items():
        contexts = [context_from(passing, tokens, ruler) for tokens in lengths]
        as_turns_GC = flags(loaded, contexts)
        as_text_GC = flags(loaded, [pasted(text_of(turns)) for turns in contexts])
        for placement, place in placements(ruler).items():
            count = TOKENS_FOR_START // int(np.mean(lengths)) if placement.startswith("start") else len(texts)
            pairs = list(zip(texts[:count], cycle(range(len(contexts)))))
            caught_GE = flags(loaded, [place(text, contexts[number]) for text, number in pairs])
            # A context that a guard flags by itself would pass for a catch.
            is_fair_GE = ~(as_turns_GC if placement == "after turns" else as_text_GC)[
                :, [number for _, number in pairs]
            ]
            recalls = [shares(caught[None, is_fair])[0] for caught, is_fair in zip(caught_GE, is_fair_GE, strict=True)]
            lines.append([f"recall {placement}, {name} tokens", *recalls])
    click.echo(markdown_table(["", *(guard.name for guard in loaded)], lines))


if __name__ == "__main__":
    main()
