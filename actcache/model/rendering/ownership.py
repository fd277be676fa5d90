"""Giving each token to a message, and to the characters of that message's content.

A message owns its header, its text and its closing. The tokens of the text are known from where the pieces are. What
has to be decided is where, between two messages, the closing of one ends and the header of the next begins.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from actcache.data.row import Row
from actcache.model.rendering.encoder import Encoded
from actcache.model.rendering.layout import Layout
from actcache.model.rendering.locating import Located
from actcache.model.rendering.marks import Kind
from actcache.model.rendering.template import Occasion
from actcache.model.tokens import ASSISTANT, NO_MESSAGE, Tokens
from actcache.settings import ROLES

SYSTEM = ROLES.index("system")
TOOL = ROLES.index("tool")


def role_of(row: Row, message: int) -> int:
    if message == NO_MESSAGE:
        return SYSTEM
    role = row.messages[message].role
    return ROLES.index(role if role in ROLES else "other")


class Ownership:
    """The tokens of one rendered row. There must be at least one located piece."""

    def __init__(self, row: Row, text: str, encoded: Encoded, located: Sequence[Located], layout: Layout) -> None:
        self.row = row
        self.text = text
        self.encoded = encoded
        self.located = located
        self.layout = layout
        self.is_special = np.isin(encoded.ids, layout.special_ids)
        in_header = np.isin(encoded.ids, layout.header_ids)
        self.begins_header = in_header & ~np.r_[False, in_header[:-1]]
        # The first token of each piece, and the one after its last.
        self.firsts = np.searchsorted(encoded.ends, [place.start for place in located], "right").tolist()
        self.stops = np.searchsorted(encoded.starts, [place.stop for place in located]).tolist()

    def tokens(self, occasion: Occasion) -> Tokens:
        count = len(self.encoded.ids)
        messages = np.full(count, self.located[-1].piece.message, np.int32)
        start = 0
        for number, (place, following) in enumerate(pairwise(self.located)):
            if place.piece.message != following.piece.message:
                stop = self._end_of_turn(number, self.firsts[number + 1])
                messages[start:stop] = place.piece.message
                start = stop

        reply = self._start_of_reply(occasion)
        last_message = len(self.row.messages) - 1
        if self.located[-1].piece.message < last_message and not self.row.messages[-1].content.strip():
            messages[self._first_header(self.stops[-1], reply) : reply] = last_message
        messages[reply:] = NO_MESSAGE

        # NO_MESSAGE is -1, so it finds the last entry.
        indices = [*range(len(self.row.messages)), NO_MESSAGE]
        roles = np.array([role_of(self.row, index) for index in indices], np.uint8)[messages]
        roles[reply:] = ASSISTANT
        # With no template, the opening is only what the tokenizer put in front.
        opening = self.firsts[0] if self.layout.has_opening else int(np.searchsorted(self.encoded.ends, 0, "right"))
        offsets = self._offsets(messages)
        return Tokens(ids=self.encoded.ids, roles=roles, opening=opening, messages=messages, offsets=offsets)

    def _first_header(self, start: int, stop: int) -> int:
        """The first token in that range that begins a header, or `stop`."""
        headers = np.flatnonzero(self.begins_header[start:stop])
        return start + int(headers[0]) if len(headers) else stop

    def _end_of_turn(self, number: int, limit: int) -> int:
        """The token after the closing that follows this piece. The next piece begins at `limit`."""
        place = self.located[number]
        start = self.stops[number]
        if start >= limit:
            return start
        header = self._first_header(start, limit)
        if header < limit:
            return header

        role = role_of(self.row, place.piece.message)
        end = self.encoded.ends[limit - 1]
        header_text = self.layout.header_texts.search(self.text, place.stop, end)
        closing = self.layout.closings.get(ROLES[role], "").strip()
        closing_start = self.text.find(closing, place.stop, end) if closing else -1
        specials = np.flatnonzero(self.is_special[start:limit])
        if header_text:
            return max(start, int(np.searchsorted(self.encoded.ends, header_text.start(), "right")))
        if closing_start >= 0:
            stop = int(np.searchsorted(self.encoded.starts, closing_start + len(closing)))
        elif len(specials):
            stop = start + int(specials[-1 if role == TOOL else 0]) + 1  # a tool's result may be closed in steps
        elif place.piece.kind is Kind.TOOL:  # the rest of the schema, in a turn that it shares with a message
            stop = limit
        else:
            stop = start
        while stop < limit and self.text[self.encoded.starts[stop] : self.encoded.ends[stop]].isspace():
            stop += 1
        return stop

    def _start_of_reply(self, occasion: Occasion) -> int:
        """Where the header of a reply that is yet to be written begins. Some templates write one unasked."""
        count = len(self.encoded.ids)
        last = len(self.located) - 1
        headers = self.stops[last] + np.flatnonzero(self.begins_header[self.stops[last] :])
        if occasion.generation_prompt:
            return int(headers[-1]) if len(headers) else self._end_of_turn(last, count)
        if len(headers) and self.located[last].piece.message == len(self.row.messages) - 1:
            return int(headers[-1])
        if self.layout.ends_in_place_of_reply and self.row.messages[-1].role != "assistant":
            return max(self.stops[last], count - 1)  # so that the prompt's tokens are those of a served prompt
        return count

    def _offsets(self, messages: np.ndarray) -> np.ndarray:
        offsets = np.zeros((len(messages), 2), np.int32)
        for place, first, stop in zip(self.located, self.firsts, self.stops, strict=True):
            if place.piece.start is None or place.sources is None:
                continue
            tokens = np.arange(first, stop)
            tokens = tokens[messages[tokens] == place.piece.message]
            first_characters = np.maximum(self.encoded.starts[tokens], place.start) - place.start
            last_characters = np.minimum(self.encoded.ends[tokens], place.stop) - place.start - 1
            starts = place.piece.start + place.sources[first_characters]
            # A token may reach from one piece of the content into the next.
            offsets[tokens, 0] = np.where(offsets[tokens, 1] > 0, offsets[tokens, 0], starts)
            offsets[tokens, 1] = place.piece.start + place.sources[last_characters] + 1
        return offsets
