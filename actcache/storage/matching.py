"""Finding the exchange that a correction is about, and checking that its text is the stored one."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from actcache.data.contexts import COLUMNS as PLACEMENT_COLUMNS, CONTEXT, COPY_ENDING
from actcache.data.corrections import Correction
from actcache.data.row import Message, Row
from actcache.data.sheets import CUT_SHORT, stamp, surviving_text, unescaped
from actcache.data.values import listed, shown
from actcache.errors import UserError
from actcache.storage.data_file import conversation_number
from actcache.storage.guard_labels import GuardLabels
from actcache.storage.labels import Alignment, Marks, has_marks
from actcache.storage.store import Exchange, Store
from actcache.support.seals import digest

Narrowing = Callable[[Correction, list[int]], list[int]]  # of some rows, those whose text is the correction's


def find_rows(name: str, ids: Sequence[str], corrections: Sequence[Correction], with_text: Narrowing) -> list[int]:
    """The row for each correction, among those of the store or guard with that name."""
    rows_by_id = defaultdict(list)
    for row, row_id in enumerate(ids):
        rows_by_id[row_id].append(row)
    wanted = [each.id if each.id in rows_by_id else unescaped(each.id) for each in corrections]
    unknown = [each for each, row_id in zip(corrections, wanted, strict=True) if row_id not in rows_by_id]
    if unknown:
        raise UserError(
            f"{unknown[0].place}: {name} has no row with the id {shown(unknown[0].id)} "
            f"(unknown ids: {listed(each.id for each in unknown)}). Correct or remove those rows; a new row belongs "
            "in the data file. Nothing was changed."
        )
    pairs = zip(corrections, wanted, strict=True)
    return [_only_row(name, correction, with_text(correction, rows_by_id[row_id])) for correction, row_id in pairs]


def _only_row(name: str, correction: Correction, rows: list[int]) -> int:
    if not rows:
        raise UserError(
            f"{correction.place}: the text of {shown(correction.id)} is not the one in {name}, whose activations "
            "would not be its own. Restore the text, or remove the row and change it in the data file. "
            "Nothing was changed."
        )
    if len(rows) > 1:
        raise UserError(
            f"{correction.place}: the id {shown(correction.id)} is ambiguous, since {len(rows)} rows of {name} "
            "have it. Give whole conversations, which tell such rows apart, or make the ids in the data file "
            "unique. Nothing was changed."
        )
    return rows[0]


def rows_in_store(store: Store, corrections: Sequence[Correction]) -> list[int]:
    @cache  # files without ids all number their rows from 0, so many corrections may ask about one row
    def digests(row: int) -> set[str]:
        return set(map(digest, _texts(store[row])))

    def with_text(correction: Correction, rows: list[int]) -> list[int]:
        if correction.text is None:
            return _with_conversation(store, rows, correction.row) if correction.row else rows
        text = surviving_text(correction.text.removesuffix(CUT_SHORT))
        if correction.text.endswith(CUT_SHORT):
            return [row for row in rows if any(whole.startswith(text) for whole in _texts(store[row]))]
        wanted = digest(text)
        return [row for row in rows if wanted in digests(row)]

    return find_rows(store.name, store.ids, corrections, with_text)


def about_data_rows(labels: GuardLabels, corrections: Sequence[Correction]) -> list[Correction]:
    """A guard's scores and stores also list contexts, and copies of rows in them. A copy stands for its row."""
    ids = {row.id for row in labels.annotations}
    kept = []
    for each in corrections:
        if each.as_written:
            edited = [name for name, cell in each.cells.items() if stamp(cell) != each.as_written.stamps.get(name, "")]
            if not edited:
                continue
            added = {*PLACEMENT_COLUMNS, "group"} - set(edited)
            each = replace(each, cells={name: cell for name, cell in each.cells.items() if name not in added})
        is_known = each.id in ids or unescaped(each.id) in ids
        if not is_known and each.placement == CONTEXT and stamp(each.cells.get("label")) == stamp(0):
            continue
        if not is_known and COPY_ENDING.search(each.id):
            as_written = each.as_written and each.as_written._replace(conversation=None)
            each = replace(each, id=COPY_ENDING.sub("", each.id), as_written=as_written)
        kept.append(each)
    return kept


def rows_in_guard(labels: GuardLabels, corrections: Sequence[Correction]) -> list[int]:
    def with_text(correction: Correction, rows: list[int]) -> list[int]:
        if correction.row:
            wanted = conversation_number(correction.row)
        elif correction.as_written and correction.as_written.conversation is not None:
            wanted = correction.as_written.conversation
        else:
            return rows
        whole = [row for row in rows if labels.rows[row].conversation == wanted]
        return whole or [row for row in rows if labels.rows[row].prompt == wanted]

    return find_rows(str(labels.folder), [row.id for row in labels.annotations], corrections, with_text)


def _texts(exchange: Exchange) -> list[str]:
    """The sheets of release 0.2 have the control tokens too."""
    return [surviving_text(exchange.plain_text), surviving_text(exchange.text)]


def _with_conversation(store: Store, rows: list[int], given: Row) -> list[int]:
    """Those of the rows that were extracted from the given conversation."""
    wanted = conversation_number(given)

    def is_same(exchange: Exchange) -> bool:
        if exchange.table_has_offsets:
            return exchange.conversation == wanted
        return _content_starts(exchange, given) is not None

    return [row for row in rows if is_same(store[row])]


def _content_starts(exchange: Exchange, row: Row) -> dict[int, int] | None:
    truncated = bool(exchange.table["truncated"][exchange.row])
    return _find_contents(row.messages, "".join(exchange.token_texts), truncated)


def marks_of(exchange: Exchange, row: Row) -> Marks | None:
    """Where the labels of the row's turns and spans lie among the exchange's tokens."""
    if not has_marks(row):
        return None
    if exchange.table_has_offsets:
        alignment = exchange.table.alignment(exchange.row)
    else:
        alignment = _align_by_text(row.messages, _content_starts(exchange, row) or {}, exchange.token_texts)
    return Marks.locate(row.messages, alignment)


def _find_contents(messages: Sequence[Message], text: str, truncated: bool) -> dict[int, int] | None:
    """Where each message's content starts in a row's stored text, or None if the text is another.

    This is for tables of format 1, which have neither offsets nor a digest of each conversation. A message that
    truncation has cut is left out.
    """
    starts = {}
    position = 0
    for index, message in enumerate(messages):
        core = message.content.strip()
        if not core:
            continue
        found = _find_whole(core, text, position)
        if found is not None:
            starts[index] = found - message.content.index(core)
            position = found + len(core)
        elif not truncated:
            return None
    return starts


def _find_whole(core: str, text: str, position: int) -> int | None:
    """The first place where the content stands between pieces of a template, not inside a longer text."""
    found = text.find(core, position)
    while found >= 0:
        before = text[:found].rstrip(" ")[-1:]
        after = text[found + len(core) :].lstrip(" ")[:1]
        if before in ">]:\n" and after in "<[\n":  # true of an empty string too
            return found
        found = text.find(core, found + 1)
    return None


def _align_by_text(messages: Sequence[Message], starts: dict[int, int], token_texts: Sequence[str]) -> Alignment:
    """The alignment of the tokens that cover the contents that `_find_contents` found."""
    lengths = np.array([len(text) for text in token_texts])
    firsts = np.cumsum(lengths) - lengths
    # A token without text is an early part of the character that comes next.
    bounds = np.stack([firsts, firsts + np.maximum(lengths, 1)], axis=1)
    alignment = Alignment(messages=np.full(len(lengths), -1), offsets=np.zeros_like(bounds))
    for index, start in starts.items():
        within = np.clip(bounds - start, 0, len(messages[index].content.rstrip()))
        covering = within[:, 1] > within[:, 0]
        alignment.messages[covering] = index
        alignment.offsets[covering] = within[covering]
    return alignment
