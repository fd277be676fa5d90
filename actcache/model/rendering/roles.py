"""Giving each token to a message, and so a role, and to the characters of that message's content.

A message owns its header, its text and its closing. The tokens of the text are known from where the pieces are. What
has to be decided is where, between two messages, the closing of one ends and the header of the next begins.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from actcache.data.row import Row
from actcache.model.rendering.encoder import EncodedText, TextEncoder
from actcache.model.rendering.pieces import LocatedPiece, PieceKind, any_of
from actcache.model.rendering.template import (
    TRIAL_REPLY,
    TRIAL_TOOL_USE,
    TRIAL_USER,
    ChatTemplate,
    RenderMode,
)
from actcache.model.tokens import ASSISTANT, NO_MESSAGE, Tokens
from actcache.settings import ROLES

# Control tokens that are headers by their names, such as GLM's <|assistant|> and DeepSeek's <｜User｜>.
_NAMES_A_ROLE = re.compile(r"[<\[|｜]+(system|developer|user|assistant|observation)[>\]|｜]+", re.IGNORECASE)
# The headers of a tool's result in Gemma-4, Mistral and DeepSeek.
_HEADS_A_RESULT = ("<|tool_response>", "[TOOL_RESULTS]", "<｜tool▁outputs▁begin｜>")


@dataclass(frozen=True)
class TurnLayout:
    header_ids: list[int]  # the control tokens with which a header begins
    header_texts: re.Pattern[str]  # the first words of the headers that have no control token
    special_ids: list[int]
    closings: dict[str, str]  # what follows the last message, by its role
    ends_in_place_of_reply: bool  # a last token, as Phi-3's end of text, is written only if no reply is asked for
    has_opening: bool
    closes_turns: bool  # every message is closed by a special token before the next header


def layout_of(template: ChatTemplate, encoder: TextEncoder) -> TurnLayout:
    controls = any_of(encoder.control_ids)
    special_ids = set(encoder.special_ids)
    specials = any_of(control for control, id in encoder.control_ids.items() if id in special_ids)
    closings = {
        "user": template.texts_after(TRIAL_USER)[-1],
        "assistant": template.texts_after(TRIAL_USER, TRIAL_REPLY)[-1],
    }
    closing_controls = set(controls.findall("".join(closings.values())))

    headers = {name for name in encoder.control_ids if _NAMES_A_ROLE.fullmatch(name) or name in _HEADS_A_RESULT}
    header_texts = set()
    betweens = template.texts_after(TRIAL_USER, TRIAL_REPLY, TRIAL_USER)[:-1]
    for closing, between in zip(closings.values(), betweens, strict=False):
        first_word = between.removeprefix(closing).split()[:1]
        if between.startswith(closing) and not controls.search("".join(first_word)):
            header_texts.update(first_word)
        else:
            headers.update([name for name in controls.findall(between) if name not in closing_controls][:1])

    def is_closed(between: str) -> bool:
        first = specials.search(between)
        return first is not None and first[0] not in headers

    before_reply = template.texts_after(TRIAL_USER, generation_prompt=True)[-1]
    ends_in_control = closings["user"].endswith(tuple(encoder.control_ids))
    return TurnLayout(
        header_ids=[encoder.control_ids[header] for header in headers],
        header_texts=any_of(header_texts),
        special_ids=encoder.special_ids,
        closings=closings | {"tool": template.texts_after(TRIAL_USER, *TRIAL_TOOL_USE)[-1]},
        ends_in_place_of_reply=ends_in_control and not before_reply.startswith(closings["user"]),
        has_opening=not template.is_plain,
        closes_turns=template.is_plain or all(map(is_closed, betweens)),
    )


SYSTEM = ROLES.index("system")
TOOL = ROLES.index("tool")


def role_of(row: Row, message: int) -> int:
    if message == NO_MESSAGE:
        return SYSTEM
    role = row.messages[message].role
    return ROLES.index(role if role in ROLES else "other")


class TokenOwners:
    """The tokens of one rendered row. There must be at least one located piece."""

    def __init__(
        self, row: Row, text: str, encoded: EncodedText, located: Sequence[LocatedPiece], layout: TurnLayout
    ) -> None:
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

    def tokens(self, mode: RenderMode) -> Tokens:
        reply = self._start_of_reply(mode)
        messages = self._messages(reply)
        # NO_MESSAGE is -1, so it finds the last entry.
        indices = [*range(len(self.row.messages)), NO_MESSAGE]
        roles = np.array([role_of(self.row, index) for index in indices], np.uint8)[messages]
        roles[reply:] = ASSISTANT
        # With no template, the opening is only what the tokenizer put in front.
        opening = self.firsts[0] if self.layout.has_opening else int(np.searchsorted(self.encoded.ends, 0, "right"))
        offsets = self._offsets(messages)
        return Tokens(ids=self.encoded.ids, roles=roles, opening=opening, messages=messages, offsets=offsets)

    def _messages(self, reply: int) -> np.ndarray:
        """Each token's message, where the header of a new reply begins at `reply`."""
        messages = np.full(len(self.encoded.ids), self.located[0].piece.message, np.int32)
        # These have a header and a closing with nothing between, as a call has that the template ignores.
        printed = {place.piece.message for place in self.located}
        blanks = [index for index, message in enumerate(self.row.messages) if not message.content.strip()]
        blanks = [index for index in blanks if index not in printed and index > self.located[0].piece.message]
        for number, (place, following) in enumerate(pairwise(self.located)):
            if place.piece.message == following.piece.message:
                continue
            limit = self.firsts[number + 1]
            start = self._end_of_turn(number, limit)
            while blanks and blanks[0] < following.piece.message:
                blank = blanks.pop(0)
                stop = self._next_header(start + 1, limit)
                if stop < limit:
                    messages[start:stop] = blank
                    start = stop
            messages[start:] = following.piece.message

        start = self.stops[-1]
        for blank in blanks:
            start = self._next_header(start, reply)
            messages[start:] = blank
            start += 1
        messages[reply:] = NO_MESSAGE
        return messages

    def _next_header(self, start: int, stop: int) -> int:
        """The first token in that range that begins a header, or `stop`."""
        if start >= stop:
            return stop
        headers = np.flatnonzero(self.begins_header[start:stop])
        if len(headers):
            return start + int(headers[0])
        found = self.layout.header_texts.search(self.text, self.encoded.starts[start], self.encoded.ends[stop - 1])
        return max(start, int(np.searchsorted(self.encoded.ends, found.start(), "right"))) if found else stop

    def _end_of_turn(self, number: int, limit: int) -> int:
        """The token after the closing that follows this piece. The next piece begins at `limit`."""
        place = self.located[number]
        start = self.stops[number]
        if start >= limit:
            return start
        header = self._next_header(start, limit)
        if header < limit:
            return header

        role = role_of(self.row, place.piece.message)
        closing = self.layout.closings.get(ROLES[role], "").strip()
        closing_start = self.text.find(closing, place.stop, self.encoded.ends[limit - 1]) if closing else -1
        specials = np.flatnonzero(self.is_special[start:limit])
        if closing_start >= 0:
            stop = int(np.searchsorted(self.encoded.starts, closing_start + len(closing)))
        elif len(specials):
            stop = start + int(specials[-1 if role == TOOL else 0]) + 1  # a tool's result may be closed in steps
        elif place.piece.kind is PieceKind.TOOL:  # the rest of the schema, in a turn that it shares with a message
            stop = limit
        else:
            stop = start
        while stop < limit and self.text[self.encoded.starts[stop] : self.encoded.ends[stop]].isspace():
            stop += 1
        return stop

    def _start_of_reply(self, mode: RenderMode) -> int:
        """Where the header of a reply that is yet to be written begins. Some templates write one unasked."""
        count = len(self.encoded.ids)
        last = len(self.located) - 1
        headers = self.stops[last] + np.flatnonzero(self.begins_header[self.stops[last] :])
        if mode.generation_prompt:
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
