"""Finding the exchange that a correction is about, and checking that its text is the stored one."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from actcache.data.corrections import Correction, unescaped
from actcache.data.row import Message, Row
from actcache.data.values import listed, shown
from actcache.errors import UserError
from actcache.storage.data_file import conversation_number
from actcache.storage.labels import Alignment, Marks, has_marks
from actcache.storage.store import Exchange, Store
from actcache.support.seals import digest

CUT_SHORT = " […]"  # ends a text that was too long for a spreadsheet's cell


def find_rows(store: Store, corrections: Sequence[Correction]) -> list[int]:
    """The row of the store for each correction."""
    rows_by_id = defaultdict(list)
    for row, row_id in enumerate(store.ids):
        rows_by_id[row_id].append(row)
    ids = [each.id if each.id in rows_by_id else unescaped(each.id) for each in corrections]
    unknown = [each for each, row_id in zip(corrections, ids, strict=True) if row_id not in rows_by_id]
    if unknown:
        raise UserError(
            f"{unknown[0].place}: {store.name} has no row with the id {shown(unknown[0].id)} "
            f"(unknown ids: {listed(each.id for each in unknown)}). Correct or remove those rows, or add them with "
            "actcache extract --append. Nothing was changed."
        )

    @cache  # files without ids all number their rows from 0, so many corrections may ask about one row
    def text_digest(row: int) -> str:
        return digest(_plain(store[row].text))

    found = []
    for correction, row_id in zip(corrections, ids, strict=True):
        rows = rows_by_id[row_id]
        if correction.text is not None:
            rows = _with_text(store, rows, correction.text, text_digest)
        elif correction.row is not None:
            rows = _with_conversation(store, rows, correction.row)
        found.append(_only_row(store, correction, rows))
    return found


def _only_row(store: Store, correction: Correction, rows: list[int]) -> int:
    if not rows:
        raise UserError(
            f"{correction.place}: the text of {shown(correction.id)} is not the one in {store.name}, whose activations "
            "would not be its own. Restore the text, or extract the changed file to a new store. Nothing was changed."
        )
    if len(rows) > 1:
        raise UserError(
            f"{correction.place}: the id {shown(correction.id)} is ambiguous, since {len(rows)} rows of {store.name} "
            "have it. Give whole conversations, which tell such rows apart, or run actcache extract on the data "
            "file with its ids made unique. Nothing was changed."
        )
    return rows[0]


def _plain(text: str) -> str:
    """Spreadsheets change the ends of lines, and drop control characters and a leading apostrophe."""
    return "".join(filter(str.isprintable, text)).strip().lstrip("' ")


def _with_text(store: Store, rows: list[int], text: str, text_digest: Callable[[int], str]) -> list[int]:
    """Those of the rows whose stored tokens spell the text of a sheet's cell."""
    if text.endswith(CUT_SHORT):
        start = _plain(text.removesuffix(CUT_SHORT))
        return [row for row in rows if _plain(store[row].text).startswith(start)]
    wanted = digest(_plain(text))
    return [row for row in rows if text_digest(row) == wanted]


def _with_conversation(store: Store, rows: list[int], given: Row) -> list[int]:
    """Those of the rows that were extracted from the given conversation."""
    wanted = conversation_number(given)

    def is_same(exchange: Exchange) -> bool:
        if exchange.table_has_offsets:
            return exchange.table["conversation"][exchange.row] == wanted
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
