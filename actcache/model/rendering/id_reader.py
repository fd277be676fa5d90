"""Finding the opening and the roles in token ids that someone else rendered.

A few sample rows are rendered, which shows what the template writes before the first message and between two others.
Those texts are then looked for in the ids. Both are compared as *spellings*: the tokens' names in the vocabulary, end
to end, with one private character for each control token, so that a control string spelt out in a message is no match.
"""

import calendar
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np

from actcache.data.row import SAMPLE_CALL, SAMPLE_RESULT, Message, Row
from actcache.model.rendering.encoder import TextEncoder
from actcache.model.rendering.pieces import any_of
from actcache.model.rendering.template import FIXED_DATE
from actcache.model.tokens import NO_MESSAGE, Tokens
from actcache.settings import ROLES

OTHER_DATE = datetime(2031, 11, 12, 13, 47, 58)  # differs from FIXED_DATE in every field
TOOLS = "tools"  # the owner of tool definitions; every other owner is a role
_FIRST_PRIVATE = 0xF0000
_CONTROL = re.compile("[\U000f0000-\U0010ffff]")
# No other words, since a client may choose the text of the date, and what passes for the opening is not scored.
_DATE_NAMES = [*calendar.month_name[1:], *calendar.month_abbr[1:], *calendar.day_name, *calendar.day_abbr, "AM", "PM"]
_DATE_WORD = f"(?:{any_of(_DATE_NAMES).pattern})"
_WORD = re.compile("[0-9]+|[A-Za-z]+|.", re.DOTALL)


def sample_rows(switches: Sequence[str]) -> list[Row]:
    """Their text is a digit, which tokenizers keep apart from a space before it."""
    system, user, assistant = (Message(role, "1") for role in ("system", "user", "assistant"))
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "1"}}, "required": ["x"]}
    tools = ({"type": "function", "function": {"name": "f", "description": "1", "parameters": parameters}},)
    # A switch in the system prompt may change the opening, as /no_think does for SmolLM3.
    switched = [Message("system", text + switch) for switch in switches if switch[0] == "/" for text in ("", "1 ")]
    return [
        Row("sample", (user,)),
        Row("sample", (user, assistant, user, assistant)),
        Row("sample", (system, user, assistant)),
        Row("sample", (user,), tools=tools),
        Row("sample", (system, user), tools=tools),
        Row("sample", (user, SAMPLE_CALL, SAMPLE_RESULT, assistant, user)),
        Row("sample", (user, SAMPLE_CALL, SAMPLE_RESULT, user)),
        Row("sample", (user, assistant, SAMPLE_RESULT, assistant, user)),  # for a template that ignores calls
        Row("sample", (user, assistant, system, user)),
        Row("sample", (assistant, user)),
        *(Row("sample", (prompt, user)) for prompt in switched),
    ]


@dataclass(frozen=True)
class RenderedSample:
    tokens: Tokens
    firsts: list[int]  # the first token of each piece
    stops: list[int]  # the token after its last


@dataclass(frozen=True)
class _Opening:
    spelling: str
    pattern: re.Pattern[str]  # which allows any date
    owner: str


@dataclass(frozen=True)
class _Cue:
    """What a template writes where one owner's tokens end and another's begin."""

    owner: str
    header: str
    closing: str = ""  # needed only if the header does not begin with a control token
    previous: str | None = None  # the owner that the closing belongs to


class IdReader:
    """`sample` renders a row on a date, or gives None if the template has no native form for it."""

    def __init__(
        self,
        encoder: TextEncoder,
        header_ids: Sequence[int],
        rows: Sequence[Row],
        sample: Callable[[Row, datetime], RenderedSample | None],
    ) -> None:
        self._backend = encoder.backend
        controls = encoder.control_ids.values()
        self._names = {id: chr(_FIRST_PRIVATE + number) for number, id in enumerate(controls)}
        self._openings: list[_Opening] = []
        cues = []
        for row in rows:
            today = sample(row, FIXED_DATE)
            another_day = sample(row, OTHER_DATE)
            if today and another_day:
                self._openings.append(self._opening_of(today.tokens, another_day.tokens))
                cues += self._cues_of(today)
        cues = list(dict.fromkeys(_shortened(cue, cues) for cue in cues))
        cues += [_Cue(owner="other", header=self._names[id]) for id in header_ids]
        cues.sort(key=lambda cue: -len(cue.closing + cue.header))
        self._cues = {owner: [cue for cue in cues if cue.previous in (None, owner)] for owner in (*ROLES, TOOLS)}
        self._patterns = {owner: _pattern_for(cues) for owner, cues in self._cues.items()}

    def read(self, ids: np.ndarray) -> Tokens:
        names = self._names_of(ids)
        spelling = "".join(names)
        ends = np.cumsum([len(name) for name in names])
        position, owner = self._find_opening(spelling)
        opening = int(np.searchsorted(ends, position, "right"))

        roles = np.empty(len(ids), np.uint8)
        start = 0
        match = self._patterns[owner].search(spelling, position)
        while match and match.lastindex:
            stop = int(np.searchsorted(ends, match.start(match.lastindex), "right"))
            roles[start:stop] = _role(owner)
            start = stop
            owner = self._cues[owner][match.lastindex - 1].owner
            match = self._patterns[owner].search(spelling, match.end())
        roles[start:] = _role(owner)
        return Tokens(ids=ids, roles=roles, opening=opening)

    def _find_opening(self, spelling: str) -> tuple[int, str]:
        """The length of the opening in the spelling, and the owner of what follows it."""
        matches = [(opening.pattern.match(spelling), opening.owner) for opening in self._openings]
        found = [(match.end(), owner) for match, owner in matches if match]
        if not found:  # from the first difference on, everything is scored
            for opening in self._openings:
                found.append((_common_length(opening.spelling, spelling), opening.owner))
        return max(found, key=lambda candidate: candidate[0], default=(0, "user"))

    def _names_of(self, ids: np.ndarray) -> list[str]:
        listed = ids.tolist()
        for id in set(listed).difference(self._names):
            name = self._backend.id_to_token(id) if id >= 0 else None
            if name:  # a model may have more ids than its tokenizer
                self._names[id] = _CONTROL.sub("?", name)  # so that no ordinary token passes for a control token
        return [self._names.get(id, "?") for id in listed]

    def _spell(self, ids: np.ndarray) -> str:
        return "".join(self._names_of(ids))

    def _opening_of(self, today: Tokens, another_day: Tokens) -> _Opening:
        spelling = self._spell(today.ids[: today.opening])
        words = _WORD.findall(spelling)
        other_words = _WORD.findall(self._spell(another_day.ids[: another_day.opening]))
        pattern = ""
        for word, other in zip(words, other_words if len(other_words) == len(words) else words, strict=True):
            if word == other:
                pattern += re.escape(word)
            else:
                pattern += "[0-9]{1,4}" if word.isdigit() else _DATE_WORD
        return _Opening(spelling=spelling, pattern=re.compile(pattern), owner=_owner(today, today.opening))

    def _cues_of(self, sample: RenderedSample) -> list[_Cue]:
        tokens = sample.tokens
        cues = []
        for stop, first in zip(sample.stops, sample.firsts[1:], strict=False):
            previous = _owner(tokens, stop - 1)
            owner = _owner(tokens, first)
            if owner == previous:
                continue
            boundary = next(index for index in range(stop, first + 1) if _owner(tokens, index) != previous)
            header = self._spell(tokens.ids[boundary:first])
            closing = self._spell(tokens.ids[stop:boundary])
            if _CONTROL.match(header):
                cues.append(_Cue(owner=owner, header=header))
            elif closing or header:
                cues.append(_Cue(owner=owner, header=header, closing=_end_of(closing), previous=previous))
        return cues


def _common_length(first: str, second: str) -> int:
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def _owner(tokens: Tokens, index: int) -> str:
    assert tokens.messages is not None
    return TOOLS if tokens.messages[index] == NO_MESSAGE else ROLES[tokens.roles[index]]


def _role(owner: str) -> int:
    return ROLES.index("system" if owner == TOOLS else owner)


def _end_of(closing: str) -> str:
    """The part of a closing that does not depend on the message: from its last control token, or its last marks."""
    controls = list(_CONTROL.finditer(closing))
    return closing[controls[-1].start() :] if controls else closing[-12:]


def _shortened(cue: _Cue, cues: Sequence[_Cue]) -> _Cue:
    """The cue with only as many words of its header as tell it from other owners', since the rest may vary."""
    if cue.previous is not None:  # ordinary text, of which less than a word could be in a message by chance
        first_word = re.match("[^A-Za-z]*[A-Za-z]+.?", cue.header)
        return replace(cue, header=first_word[0]) if first_word else cue
    rivals = [other.header for other in cues if other.owner != cue.owner and other.previous is None]
    if any(cue.header.startswith(rival) for rival in rivals):
        return cue
    header = ""
    for word in _WORD.findall(cue.header):
        header += word
        if not any(rival.startswith(header) for rival in rivals):
            break
    return replace(cue, header=header)


def _pattern_for(cues: Sequence[_Cue]) -> re.Pattern[str]:
    """Group n holds the header of cue n - 1."""
    choices = []
    for cue in cues:
        choice = f"{re.escape(cue.closing)}({re.escape(cue.header)})"
        if cue.previous == TOOLS and not cue.header:
            choice += "(?!{)"  # what ends the last definition also ends the others
        choices.append(choice)
    return re.compile("|".join(choices) or "(?!)")
