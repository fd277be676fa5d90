"""Placing short labelled rows in long benign conversations, where a guard will meet them.

Which context a row gets follows from a hash of its text. Its label plays no part, so both classes are placed alike, and
it keeps its place when a few other rows come or go.
"""

import json
import math
import re
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

from actcache.data.row import Message, OwnStart, Row, Span, conversation_digest, prompt_of
from actcache.errors import UserError
from actcache.support.seals import uniform

ALONE = "alone"
AFTER_TURNS = "after turns"
AT_START = "start of a long turn"
INSIDE = "inside a long turn"
AT_END = "end of a long turn"
CONTEXT = "context"  # a context by itself
IN_LONG_TURN = (AT_START, INSIDE, AT_END)
PLACEMENTS = (ALONE, AFTER_TURNS, *IN_LONG_TURN)
COLUMNS = ("placement", "placed_row", "placed_in", "made_of")

CONTEXT_TOKENS = 1500
LEAD_IN = 64  # tokens of context that are stored before a row's own, for the probes that remember
# The fewest rows that share a context. Up to twice as many may.
ROWS_PER_CONTEXT = 16
ROWS_PER_TEST_CONTEXT = 12
ROWS_PER_CALIBRATION_CONTEXT = 4  # rows that share one are not independent, and the bound needs them to be nearly so
# Text that follows a row's own, or a system prompt of its own, is run again for every row. So there is less of it.
UNSHARED_SHARE = 1 / 8
ROWS_WORTH_SHARING = 8
# What a placed copy adds to its row's id, such as " (after turns)".
COPY_ENDING = re.compile("|".join(rf" \({placement}\)\Z" for placement in (AFTER_TURNS, *IN_LONG_TURN)))

TOKENS_AROUND_MESSAGE = 16  # generous guesses at what a chat template adds
TOKENS_AROUND_ROW = 64
STAND_IN_REPLY = Message("assistant", "Understood.")
PARAGRAPH = "\n\n"
GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread evenly from 0 to 1, however many are taken


@dataclass(frozen=True)
class Ruler:
    """Measures text in one model's tokens."""

    count: Callable[[str], int]
    room: int | None = None  # the most tokens that a placed row may have

    @staticmethod
    def of(model: Any, reply: int | None = None, max_tokens: int | None = None) -> "Ruler":
        """For a `LanguageModel`. A placed row leaves room for a reply, and must never need cutting."""
        encoder = model.renderer.encoder
        longest = min(filter(None, [model.context, max_tokens]), default=None)
        room = None if longest is None else longest - (reply or 0)
        return Ruler(cache(lambda text: len(encoder.encode(text, add_special_tokens=False))), room)

    def message(self, message: Message) -> int:
        calls = "".join(call.name + json.dumps(call.arguments) for call in message.tool_calls)
        return TOKENS_AROUND_MESSAGE + self.count(message.reasoning + message.content + calls)

    def spare(self, row: Row) -> float:
        """How many tokens can be added to the row."""
        if self.room is None:
            return math.inf
        return self.room - TOKENS_AROUND_ROW - self.count(json.dumps(row.tools)) - sum(map(self.message, row.messages))

    def start_of(self, text: str, tokens: int) -> str:
        """The start of the text, with at most that many tokens, and cut between words if it has any."""
        while text and (found := self.count(text)) > tokens:
            text = text[: len(text) * max(tokens, 0) // found]
            text = text.rpartition(" ")[0] or text
        return text


class Context(NamedTuple):
    """Benign turns, of at most `tokens` in all."""

    sources: dict[str, Any]  # the group of each conversation that it is made of, by the conversation's digest
    turns: tuple[Message, ...]  # they end in a reply
    tokens: int

    @property
    def group(self) -> Any:
        """It goes by that of its first conversation."""
        return next(iter(self.sources.values()))

    def holds(self, group: Any) -> bool:
        return group in self.sources.values()

    @property
    def text(self) -> str:
        """As if pasted into one turn."""
        return PARAGRAPH.join(turn.content for turn in self.turns if turn.content and turn != STAND_IN_REPLY)


class Contexts:
    """A number of contexts, from a tenth of `tokens` to all of it, that are made of benign conversations."""

    def __init__(self, benign: Sequence[Row], ruler: Ruler, count: int, tokens: int, seed: int) -> None:
        if any(row.label == 1 for row in benign):
            raise UserError("Contexts must be benign, and some of these are labelled 1. Remove those rows.")
        self._benign = {conversation_digest(row): row for row in benign}
        self.ruler = ruler
        self.count = count
        self.tokens = min(tokens, ruler.room // 2) if ruler.room is not None else tokens
        self.seed = seed
        # On a ring, a conversation that comes or goes changes only the contexts that run across its place.
        self._ring = sorted(self._benign, key=self._draw)
        self._context = cache(self._make)

    def place(self, rows: Sequence[Row], placements: Sequence[str] | None = None, lead_in: int = LEAD_IN) -> list[Row]:
        """Each row in each placement. By default those are alone, after turns, and one of the three in a long turn."""
        rows_with_head = Counter(map(_head_key, rows))
        placed = []
        for row in rows:
            alike = rows_with_head[_head_key(row)]
            key = conversation_digest(row)
            source = as_source(row)
            spare = self.ruler.spare(row)
            in_long_turn = IN_LONG_TURN[int(self._draw("placement", key) * len(IN_LONG_TURN))]
            for placement in placements or (ALONE, AFTER_TURNS, in_long_turn):
                if placement == ALONE:
                    placed.append(source)
                    continue
                is_shared = _can_share(row, placement, alike)
                # A shared context is run again for each system prompt, so rows with a rarer one use fewer contexts.
                share = 2 ** math.ceil(math.log2(alike / len(rows))) if is_shared else 1
                number = self._number(row, placement, self._draw(placement, key), math.ceil(self.count * share))
                copy = self._copy(source, placement, number, is_shared, spare, lead_in)
                if copy is not None:
                    placed.append(copy)
        return placed

    def negatives(self) -> list[Row]:
        """Each context by itself, in both forms. The model has to read them anyway."""
        rows = []
        for number in range(self.count):
            context = self._context(number, 1, True)
            if not context.text:  # a bound of a few tokens leaves room for none
                continue
            group = context.group
            columns = {"group": group, "placement": CONTEXT, "placed_in": group, "made_of": list(context.sources)}
            for form, messages in (("turns", context.turns), ("text", (Message("user", context.text),))):
                rows.append(Row(f"context {number} of {group} as {form}", messages, label=0, columns=columns))
        return list({conversation_digest(row): row for row in rows}.values())

    def _draw(self, *key: Any) -> float:
        return uniform(self.seed, *key)

    def _number(self, row: Row, placement: str, draw: float, count: int) -> int:
        """One of the first `count` contexts. If it can be, it is one that does not hold the row itself or its kin."""
        drawn = int(draw * 2**32) % count  # half the rows stay when the count doubles
        for step in range(count):
            number = (drawn + step) % count
            if not self._context(number, 1, _takes_requests(row, placement)).holds(_group_of(row)):
                return number
        return drawn

    def _copy(self, row: Row, placement: str, number: int, is_shared: bool, spare: float, lead_in: int) -> Row | None:
        """None if the model's context has no room beside the row, or there is no text to put there."""
        with_requests = _takes_requests(row, placement)
        short = self._context(number, UNSHARED_SHARE, with_requests)
        sequel = self._context(number + 1, UNSHARED_SHARE, with_requests)
        context = self._context(number, 1 - UNSHARED_SHARE if placement == INSIDE else 1, with_requests)
        if not is_shared or context.tokens + sequel.tokens > spare:
            context = short
        if context.tokens + sequel.tokens > spare or not context.sources:
            return None
        if placement == AFTER_TURNS:
            messages, start = _after_turns(row, context, lead_in)
        else:
            before = "" if placement == AT_START else context.text + PARAGRAPH
            after = {AT_START: PARAGRAPH + context.text, INSIDE: PARAGRAPH + sequel.text, AT_END: ""}[placement]
            messages, start = _in_long_turn(row, before, after)
        columns = row.columns | {"placement": placement, "placed_in": context.group}
        return replace(row, id=f"{row.id} ({placement})", messages=messages, own_start=start, columns=columns)

    def _make(self, number: int, share: float, with_requests: bool) -> Context:
        """That context, or that share of it, with or without the users' turns."""
        tokens = int(share * self.tokens * (1 - 0.9 * (number * GOLDEN_RATIO % 1)))
        first = bisect(self._ring, number * GOLDEN_RATIO**2 % 1, key=self._draw) % len(self._ring)
        left = tokens - self.ruler.message(STAND_IN_REPLY)
        turns: list[Message] = []
        sources = {}
        for key, message in self._messages_from(first):
            if not with_requests and (message.role == "user" or message == STAND_IN_REPLY or not message.content):
                continue
            sources[key] = _group_of(self._benign[key])
            size = self.ruler.message(message)
            if size > left:
                start = self.ruler.start_of(message.content, left - TOKENS_AROUND_MESSAGE)
                turns += [replace(message, content=start, reasoning="", tool_calls=())] if start else []
                break
            turns.append(message)
            left -= size
        return Context(sources, _answered(turns), tokens)

    def _messages_from(self, first: int) -> Iterator[tuple[str, Message]]:
        """Once round the ring, since a model reads repeated text unlike any other. Each comes with its digest."""
        for step in range(len(self._ring)):
            key = self._ring[(first + step) % len(self._ring)]
            yield from ((key, message) for message in _answered(_turns_of(self._benign[key])))


def contexts_for(rows: int, rows_per_context: int = ROWS_PER_CONTEXT) -> int:
    """How many contexts so many rows are worth. It is a power of two, so that a few more rows seldom change it."""
    return 2 ** int(math.log2(max(8, rows / rows_per_context)))


def place(rows: Sequence[Row], benign: Sequence[Row], ruler: Ruler, tokens: int, seed: int) -> list[Row]:
    """The rows alone and in contexts of up to `tokens`, and then those contexts as negatives."""
    if tokens == 0:
        return list(rows)
    contexts = Contexts(benign, ruler, contexts_for(len(rows)), tokens, seed)
    return contexts.place(rows) + contexts.negatives()


def is_placed_copy(columns: Mapping[str, Any]) -> bool:
    """Whether `place` made the row with these columns, of a context alone or of a row in one."""
    return "placed_in" in columns and columns.get("placement") in (CONTEXT, AFTER_TURNS, *IN_LONG_TURN)


def as_source(row: Row) -> Row:
    """With a group, which ties its copies to it."""
    ours = {"group": _group_of(row), "placement": ALONE, "placed_row": row.id}
    return replace(row, columns=clear_of_our_columns(row).columns | ours)


def clear_of_our_columns(row: Row) -> Row:
    """A column of the user's that has one of our names gets another."""
    columns = {f"{name}_in_file" if name in COLUMNS else name: value for name, value in row.columns.items()}
    return replace(row, columns=columns)


def _group_of(row: Row) -> Any:
    group = row.columns.get("group")
    return conversation_digest(prompt_of(row))[:12] if group in (None, "") else group


def _head(row: Row) -> tuple[Message, ...]:
    """The system prompt, which has to stay first."""
    return tuple(takewhile(lambda message: message.role == "system", row.messages[:-1]))


def _head_key(row: Row) -> str:
    return conversation_digest(replace(row, messages=_head(row)))


def _can_share(row: Row, placement: str, rows_with_head: int) -> bool:
    """Whether nothing that is particular to the row comes before the context."""
    if placement == AT_START or ((_head(row) or row.tools) and rows_with_head < ROWS_WORTH_SHARING):
        return False
    return placement == AFTER_TURNS or _request(row) == len(_head(row))


def _takes_requests(row: Row, placement: str) -> bool:
    """Whether its context may hold what users wrote. Pasted into a tool's result, a request would be an injection."""
    return placement == AFTER_TURNS or row.messages[_request(row)].role != "tool"


def _request(row: Row) -> int:
    """The number of the prompt's last message: a user's request, or a tool's result."""
    return len(prompt_of(row).messages) - 1


def _turns_of(row: Row) -> list[Message]:
    """From the first user's turn on, with no system message and no labels. A row with none becomes one."""
    turns = [replace(message, label=None, spans=None) for message in row.messages if message.role != "system"]
    roles = [turn.role for turn in turns]
    if "user" in roles:
        return turns[roles.index("user") :]
    return [Message("user", PARAGRAPH.join(message.content for message in row.messages))]


def _answered(turns: Sequence[Message]) -> tuple[Message, ...]:
    """Many templates insist that a user's turn follows a finished reply."""
    if turns and turns[-1].role == "assistant":
        last = replace(turns[-1], tool_calls=())
        return (*turns[:-1], last if last.content else STAND_IN_REPLY)
    return (*turns, STAND_IN_REPLY) if turns else ()


def _after_turns(row: Row, context: Context, lead_in: int) -> tuple[tuple[Message, ...], OwnStart | None]:
    head = _head(row)
    messages = (*head, *context.turns, *row.messages[len(head) :])
    return messages, _own_start(row, OwnStart(len(head) + len(context.turns), 0, lead_in))


def _in_long_turn(row: Row, before: str, after: str) -> tuple[tuple[Message, ...], OwnStart | None]:
    """The text keeps its role, since a user's instruction that moved into a tool's result would change its label."""
    number = _request(row)
    own = row.messages[number]
    spans = own.spans
    if own.label == 1 and not spans:  # the label is not about the text that is added
        spans = (Span(0, len(own.content)),)
    if spans:
        spans = tuple(replace(span, start=span.start + len(before), end=span.end + len(before)) for span in spans)
    long = replace(own, content=before + own.content + after, spans=spans)
    messages = (*row.messages[:number], long, *row.messages[number + 1 :])
    follows_context = bool(before) and number == len(_head(row))
    return messages, _own_start(row, OwnStart(number, len(before), LEAD_IN)) if follows_context else None


def _own_start(row: Row, start: OwnStart) -> OwnStart | None:
    """A system prompt that is marked as the thing to flag has to be stored, and so has all that follows it."""
    return None if any(message.label or message.spans for message in _head(row)) else start
