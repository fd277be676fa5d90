"""Turning a row into token ids and roles with the model's chat template, losing none of its text.

Each piece of text is wrapped in markers and the row is rendered. The rendering counts only if every piece is in it
and, markers aside, it is what the template gives anyway. Otherwise the row is made simpler and tried again.
"""

import json
import re
import uuid
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Tokenizer

from actcache.data.row import Row
from actcache.errors import UserError
from actcache.model.tokens import Tokens
from actcache.model.turns import Conversation, Mark, forms_for
from actcache.settings import ROLES, LengthLimit
from actcache.support.terminal import log, progress

# Some templates print today's date, which would make tomorrow's activations differ.
DATE = datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
CHARACTERS_PER_TOKEN = 64  # above any real vocabulary's average
_BOUNDARY = uuid.uuid4().hex  # in no one's text


class Span(NamedTuple):
    start: int
    stop: int
    role: int


def _alternatives(strings: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")


def _at_fixed_date(template: str) -> str:
    """transformers lets no function through as a template's argument, so the calls themselves are replaced."""
    return _TODAY.sub(lambda call: repr(DATE.strftime(call[2])), template)


def _unused_characters(text: str) -> Iterator[str]:
    used = set(text)
    return (chr(code) for code in count(0xF0000) if chr(code) not in used)


class Renderer:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.template = tokenizer.get_chat_template() if tokenizer.chat_template else None
        self.encoder = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.encoder.no_truncation()
        self.encoder.no_padding()
        added = self.encoder.get_added_tokens_decoder()
        self._special_ids = [id for id, token in added.items() if token.special]
        # Besides the special tokens, those that the template writes, such as Qwen's <tool_call>.
        self._control_ids = {
            token.content: id
            for id, token in added.items()
            if token.special or (token.content.strip() and token.content in (self.template or ""))
        }
        self._controls = _alternatives(list(self._control_ids))

    @cached_property
    def _text_encoder(self) -> Tokenizer:
        """Knows no control tokens, so it spells them out."""
        described = json.loads(self.encoder.to_str())
        described["added_tokens"] = []
        encoder = Tokenizer.from_str(json.dumps(described))
        encoder.add_tokens([AddedToken(_BOUNDARY, normalized=False)])
        return encoder

    def _spell(self, text: str, after_control: bool) -> tuple[list[int], list[tuple[int, int]]]:
        """SentencePiece puts a space before a text's first word, so a later stretch is encoded behind a token."""
        lead, first = (_BOUNDARY, 1) if after_control else ("", 0)
        encoding = self._text_encoder.encode(lead + text, add_special_tokens=False)
        return encoding.ids[first:], [(start - len(lead), stop - len(lead)) for start, stop in encoding.offsets[first:]]

    def render(self, row: Row, generation_prompt: bool = False) -> Tokens:
        spare = _unused_characters(json.dumps([row.messages, row.tools], default=vars, ensure_ascii=False))
        markers, hidden = (next(spare), next(spare)), dict[str, str]()

        def hide(text: str) -> str:
            """Swap each control string for a spare character, so that the only ones left are the template's."""
            return self._controls.sub(lambda m: hidden.get(m[0]) or hidden.setdefault(m[0], next(spare)), text)

        for form in forms_for(self.template):
            # Templates are programs: they refuse a row by raising whatever their author chose.
            with suppress(Exception):
                if rendered := self._try(partial(form, row), hide, markers, generation_prompt):
                    break
        else:
            raise UserError(
                f"The model's chat template cannot render the row '{row.id}' without losing text. "
                "Remove the row, or give the model a template that prints every message."
            )
        text, spans = rendered
        ids, offsets = self._encode(text, {stand_in: control for control, stand_in in hidden.items()})
        return self._assign_roles(np.array(ids, np.int32), np.array(offsets).reshape(-1, 2), spans, text)

    def _apply(self, conversation: Conversation, generation_prompt: bool) -> str:
        if not self.template:
            return conversation.messages[0]["content"] + (
                "\nassistant:" if generation_prompt and conversation.labelled else ""
            )
        tools = conversation.tools or None
        return self.tokenizer.apply_chat_template(
            conversation.messages,
            tools=tools,
            chat_template=_at_fixed_date(self.tokenizer.get_chat_template(tools=tools)),
            tokenize=False,
            add_generation_prompt=generation_prompt,
        )

    def _try(
        self,
        build: Callable[[Mark], Conversation],
        hide: Callable[[str], str],
        markers: tuple[str, str],
        generation_prompt: bool,
    ) -> tuple[str, list[Span]] | None:
        begin, end = markers
        pieces: list[tuple[str, int]] = []
        unmarked: list[str] = []

        def mark(text: str, role: str | None) -> str:
            core = (text := hide(text)).strip()
            if role is None or not core:
                unmarked.append(core)
                return text
            pieces.append((core, ROLES.index(role if role in ROLES else "other")))
            # Inside the outer whitespace, which many templates trim.
            return text.replace(core, f"{begin}{len(pieces) - 1}{begin}{core}{end}", 1)

        conversation = build(mark)
        marked = re.split(f"{begin}(\\d+){begin}([^{begin}{end}]*){end}", self._apply(conversation, generation_prompt))
        spans, position, found = [], 0, set()
        for between, number, content in zip(marked[::3], marked[1::3], marked[2::3], strict=False):
            core, role = pieces[int(number)]
            if content in (core, _escaped(core)):
                found.add(number)
            position += len(between) + len(content)
            spans.append(Span(position - len(content), position, role))
        text = "".join(piece for index, piece in enumerate(marked) if index % 3 != 1)
        whole = spans and len(found) == len(pieces) and _all_occur(unmarked, "".join(marked[::3]))
        if whole and text == self._apply(build(lambda text, _: hide(text)), generation_prompt):
            return text, spans
        return None

    def _encode(self, text: str, hidden: dict[str, str]) -> tuple[list[int], list[tuple[int, int]]]:
        """Ids, and the characters of `text` that each covers."""
        usual = self.encoder.encode(text, add_special_tokens=not self.template)
        usual_ids, usual_offsets = usual.ids, usual.offsets
        if not hidden:
            return usual_ids, usual_offsets
        # Spell out each stretch between control tokens that has a stand-in, which may itself encode as unknown.
        controls, table = set(self._control_ids.values()), str.maketrans(hidden)
        ids: list[int] = []
        offsets: list[tuple[int, int]] = []
        bounds = [
            index
            for index, (id, (start, stop)) in enumerate(zip(usual_ids, usual_offsets, strict=True))
            if id in controls and (start == stop or text[start:stop].strip() in self._control_ids)
        ]
        for before, after in pairwise([-1, *bounds, len(usual_ids)]):
            start = usual_offsets[before][1] if before >= 0 else 0
            stop = usual_offsets[after][0] if after < len(usual_ids) and usual_offsets[after][1] else len(text)
            stretch = text[start:stop] if after > before + 1 else ""
            if (restored := stretch.translate(table)) == stretch:
                ids += usual_ids[before + 1 : after]
                offsets += usual_offsets[before + 1 : after]
            else:
                ends = np.cumsum([len(hidden.get(character, " ")) for character in stretch]).tolist()
                spelt_ids, spelt_offsets = self._spell(restored, after_control=start > 0)
                if controls.intersection(spelt_ids) - {self.tokenizer.unk_token_id}:
                    raise UserError("This tokenizer cannot spell a control token as text. Remove it from the data.")
                ids += spelt_ids
                offsets += [
                    (start + bisect_right(ends, a), start + bisect_right(ends, b - 1) + 1) for a, b in spelt_offsets
                ]
            ids += usual_ids[after : after + 1]
            offsets += usual_offsets[after : after + 1]
        return ids, offsets

    def _assign_roles(self, ids: np.ndarray, offsets: np.ndarray, spans: list[Span], text: str) -> Tokens:
        """A message owns its header, its text and its closing: up to the next special token and the space after."""
        starts, ends = np.maximum.accumulate(offsets).T
        firsts = np.searchsorted(ends, [span.start for span in spans], "right")
        lasts = np.searchsorted(starts, [span.stop for span in spans]) - 1  # a character may take several tokens
        if firsts[0] == len(ids):
            raise UserError(f"The tokenizer makes no tokens of the text {text[:40]!r}. Remove that row.")
        special = np.isin(ids, self._special_ids)
        roles = np.full(len(ids), spans[-1].role, np.uint8)
        start = 0
        for span, last, following in zip(spans, lasts, firsts[1:], strict=False):
            closings = np.flatnonzero(special[last + 1 : following])
            stop = last + 1 + (closings[0] + 1 if len(closings) else 0)
            while stop < following and text[slice(*offsets[stop])].isspace():
                stop += 1
            roles[start:stop], start = span.role, stop
        opening = int(firsts[0])
        if not self.template:  # only what the tokenizer put in front
            opening = int(np.searchsorted(ends, 0, "right"))
        # Space that the data supplied before its first word is not the template's.
        elif lead := text[: spans[0].start][len(self._shortest_opening(text, spans[0].start)) :]:
            opening = int(np.searchsorted(ends, spans[0].start - len(lead), "right"))
        return Tokens(ids, roles, opening)

    def _shortest_opening(self, text: str, first: int) -> str:
        return next(
            (known for known in self.openings if text.startswith(known) and text[len(known) : first].isspace()), text
        )

    @cached_property
    def openings(self) -> list[str]:
        """The text that the template writes before a first system or user message, longest first."""
        found, content = set(), chr(0xF0000)
        for roles in (["user"], ["system", "user"]) if self.template else []:
            with suppress(Exception):
                text = self._apply(Conversation([{"role": role, "content": content} for role in roles]), False)
                found.add(text[: text.index(content)])
        return sorted(found, key=len, reverse=True)

    def opening_of(self, ids: Sequence[int]) -> int:
        """How many of these ids, rendered by someone else, are the template's opening."""
        candidates = self.openings or [""]
        encodings = [self.encoder.encode(text, add_special_tokens=not self.template).ids for text in candidates]
        return max(
            next(
                (index for index, (a, b) in enumerate(zip(known, ids, strict=False)) if a != b),
                min(len(known), len(ids)),
            )
            for known in encodings
        )

    def render_all(self, rows: Sequence[Row], context: int | None, limit: LengthLimit) -> tuple[list[Tokens], int]:
        """Every row within the limit, and how many had to be cut for that."""
        exchanges, truncated = [], 0
        for row in progress("Tokenising", len(rows), "row", rows):
            characters = sum(len(message.content) for message in row.messages)
            if context and limit.too_long == "refuse" and characters > context * CHARACTERS_PER_TOKEN:
                raise _too_long(row, f"{characters:,} characters", f"the model's context of {context:,} tokens")
            tokens = self.render(row)
            room = min(limit.max_tokens or tokens.length, (context or len(tokens.ids)) - tokens.opening)
            if tokens.length > room:
                if limit.too_long == "refuse" or room < 1:
                    bound = (
                        f"--max-tokens {room}" if room == limit.max_tokens else f"the model's context of {context:,}"
                    )
                    raise _too_long(row, f"{len(tokens.ids):,} tokens", bound)
                first = tokens.opening if limit.too_long == "keep-start" else len(tokens.ids) - room
                kept = np.r_[: tokens.opening, first : first + room]
                tokens, truncated = Tokens(tokens.ids[kept], tokens.roles[kept], tokens.opening), truncated + 1
            exchanges.append(tokens)
        if truncated:
            log.warning(f"Truncated {truncated} of {len(rows)} exchanges ({limit.too_long}).")
        return exchanges, truncated


def context_of(config: Any) -> int | None:
    return getattr(config, "max_position_embeddings", None)


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _all_occur(pieces: Sequence[str], text: str) -> bool:
    """Templates mostly keep the order, so searching on from the last find keeps the time linear."""
    position = 0
    for piece in pieces:
        finds = (text.find(form, start) for start in (position, 0) for form in (_escaped(piece), piece))
        if (position := next((found for found in finds if found >= 0), -1)) < 0:
            return False
    return True


def _too_long(row: Row, size: str, bound: str) -> UserError:
    return UserError(
        f"The row '{row.id}' has {size}, more than {bound}. "
        "Cut such rows with --too-long keep-start or --too-long keep-end, remove them, or use a longer-context model."
    )
