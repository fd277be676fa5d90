"""Finding the exchange that a correction is about, and checking that its text is the stored one."""

from collections import defaultdict
from collections.abc import Sequence

from actcache.data.corrections import Correction, unescaped
from actcache.data.record import listed, shown
from actcache.data.row import Row
from actcache.errors import UserError
from actcache.storage.data_file import conversation_number
from actcache.storage.exchange import Exchange
from actcache.storage.marks import Marks, align_by_text, find_contents, has_marks
from actcache.storage.store import Store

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
    return [_only_row(store, each, rows_by_id[row_id]) for each, row_id in zip(corrections, ids, strict=True)]


def _only_row(store: Store, correction: Correction, candidates: list[int]) -> int:
    rows = [row for row in candidates if _has_same_text(store[row], correction)]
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


def _has_same_text(exchange: Exchange, correction: Correction) -> bool:
    if correction.text is not None:
        return _is_text_of(exchange, correction.text)
    if correction.row is None:
        return True
    if exchange.table_has_offsets:
        return exchange.table["conversation"][exchange.row] == conversation_number(correction.row)
    return _content_starts(exchange, correction.row) is not None


def _is_text_of(exchange: Exchange, text: str) -> bool:
    def plain(text: str) -> str:
        """Spreadsheets change the ends of lines, and drop control characters and a leading apostrophe."""
        return "".join(filter(str.isprintable, text)).strip().lstrip("' ")

    if text.endswith(CUT_SHORT):
        return plain(exchange.text).startswith(plain(text.removesuffix(CUT_SHORT)))
    return plain(exchange.text) == plain(text)


def _content_starts(exchange: Exchange, row: Row) -> dict[int, int] | None:
    truncated = bool(exchange.table["truncated"][exchange.row])
    return find_contents(row.messages, "".join(exchange.token_texts), truncated)


def marks_of(exchange: Exchange, row: Row) -> Marks | None:
    """Where the labels of the row's turns and spans lie among the exchange's tokens."""
    if not has_marks(row):
        return None
    if exchange.table_has_offsets:
        alignment = exchange.table.alignment(exchange.row)
    else:
        alignment = align_by_text(row.messages, _content_starts(exchange, row) or {}, exchange.token_texts)
    return Marks.locate(row.messages, alignment)
