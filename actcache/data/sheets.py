"""The sheet that `probes score --to-label` writes and `actcache relabel` takes back."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from actcache.data.apis.api import ROLE_ALIASES
from actcache.data.values import Record, cell_names, listed
from actcache.errors import UserError
from actcache.settings import ROLES
from actcache.support.seals import digest, parse
from actcache.support.terminal import log

if TYPE_CHECKING:
    from tokenizers import Tokenizer

EXCHANGE_TEXT = "exchange_text"
AS_WRITTEN = "as_written"
CUT_SHORT = " […]"  # ends a text that was too long for a cell
LONGEST_CELL = 32_000  # characters; Excel holds 32,767

_OWN_COLUMNS = ("probe", "priority", "flagged", "score", EXCHANGE_TEXT, AS_WRITTEN)
_GUARD_COLUMNS = ("dataset", "split", "placement", "tokens", "score", "flagged", "verdict", AS_WRITTEN)  # of scores.csv
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", re.IGNORECASE)
ROLE_HEADER = re.compile(rf"\A({'|'.join(ROLE_ALIASES)})(\n|\Z)")


class SheetRow(NamedTuple):
    """What a sheet shows of an exchange, besides its scores."""

    id: str
    label: int | None
    label_value: Any  # as the data's label column has it
    text: str
    columns: dict[str, Any]
    conversation: int | None  # its `conversation_number`, if that is known


class AsWritten(NamedTuple):
    """What a sheet's row held before anyone edited it. It travels in the row, so rows may be sorted and deleted."""

    conversation: int | None
    stamps: dict[str, str]  # of each cell that may be edited

    @staticmethod
    def dump(conversation: int | None, cells: Mapping[str, Any]) -> str:
        return json.dumps(AsWritten(conversation, {name: stamp(value) for name, value in cells.items()}))

    @staticmethod
    def read(cell: Any) -> AsWritten:
        match parse(str(cell)):
            case [int() | None as conversation, dict() as stamps]:
                return AsWritten(conversation, stamps)
        raise UserError(f"its cell in '{AS_WRITTEN}' was changed. Restore it or empty it. Nothing was changed.")


def sheet_of(
    rows: Sequence[SheetRow],
    label_column: str | None,
    *,
    priorities: Sequence[float],
    flags: Sequence[bool | None],
    scores: Mapping[str, Sequence[float]],
) -> list[dict[str, Any]]:
    """The sheet's cells, by falling priority. `scores` has those of each probe, by its name.

    Labels are in the data's own column and words, if it had such a column.
    """
    scores = {"score" if len(scores) == 1 else f"score_{probe}": values for probe, values in scores.items()}
    reserved = {*_OWN_COLUMNS, *scores}
    if label_column in reserved:
        label_column = None
    label_name = label_column or "label"
    names = [name for name in dict.fromkeys(name for row in rows for name in row.columns) if name != label_name]
    for name in sorted(reserved.intersection(names)):
        log.warning(f"The column '{name}' of the data is left out, since files of scores use that name.")
    names = [name for name in names if name != "id" and name not in reserved]

    sheet = []
    for number, row in enumerate(rows):
        label = {label_name: _cell(row.label_value) if label_column else row.label}
        columns = {name: _cell(row.columns.get(name)) for name in names}
        sheet.append(
            {
                "id": row.id,
                "priority": priorities[number],
                "flagged": flags[number],
                **label,
                EXCHANGE_TEXT: row.text if len(row.text) <= LONGEST_CELL else row.text[:LONGEST_CELL] + CUT_SHORT,
                **columns,
                **{name: values[number] for name, values in scores.items()},
                AS_WRITTEN: AsWritten.dump(row.conversation, label | columns),
            }
        )
    return sorted(sheet, key=itemgetter("priority"), reverse=True)


def is_sheet(names: Collection[str]) -> bool:
    """Whether a file with these columns is a sheet to label, or plain scores."""
    return EXCHANGE_TEXT in names or AS_WRITTEN in names or is_scores(names)


def is_scores(names: Collection[str]) -> bool:
    """Whether `probes score` or a guard wrote it as plain scores, whose `label` is 1 for the class to flag."""
    return "score" in names and ("probe" in names or _is_guards(names))


def _is_guards(names: Collection[str]) -> bool:
    return EXCHANGE_TEXT not in names and all(name in names for name in ("dataset", "split", "placement", "verdict"))


def sheets_own_columns(records: Sequence[Record], data_columns: Collection[str]) -> set[str]:
    """The columns that hold no label or column of the data's. A probe's scores are a number in every row."""
    names = cell_names(records)
    if _is_guards(names):
        return {*_GUARD_COLUMNS, *(name for name in names if name.startswith(("score_", "flagged_")))}
    alike = [name for name in names if name.startswith("score_") and name not in data_columns]
    scores = [name for name in alike if all(_NUMBER.fullmatch(str(record.cells.get(name))) for record in records)]
    if scores:
        log.info(f"Left out as scores: {listed(scores)}")
    return {*_OWN_COLUMNS, *scores}


def _cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def stamp(value: Any) -> str:
    """A short digest of a cell, which a trip through a spreadsheet does not change. A blank's is empty."""
    text = "" if value is None else surviving_text(str(_cell(value)))
    if _NUMBER.fullmatch(text):
        text = f"{float(text.replace(',', '.')):.15g}"
    elif text.lower() in ("true", "false"):
        text = text.lower()
    return digest(text)[:8] if text else ""


def surviving_text(text: str) -> str:
    """Spreadsheets change the ends of lines, and drop control characters and a leading apostrophe."""
    return "".join(filter(str.isprintable, text)).strip().lstrip("' ")


def escaped(text: str) -> str:
    """With a leading apostrophe, if a spreadsheet would run the text as a formula."""
    return f"'{text}" if _is_formula(text) else text


def unescaped(text: str) -> str:
    rest = text.removeprefix("'")
    return rest if _is_formula(rest) else text


def _is_formula(text: str) -> bool:
    return text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))


def conversation_text(tokenizer: Tokenizer, ids: Sequence[int], role_indices: Sequence[int]) -> str:
    """Tokens as a person would read them: a paragraph for each role's turn, with no control tokens."""
    controls = control_ids(tokenizer)
    turns = []
    follows_control = False
    for role, tokens in groupby(zip(role_indices, ids, strict=True), itemgetter(0)):
        pieces = []
        for is_control, run in groupby((token for _, token in tokens), controls.__contains__):
            text = "" if is_control else tokenizer.decode(list(run))
            pieces.append(ROLE_HEADER.sub("", text).strip() if follows_control else text.strip())
            follows_control = is_control
        if any(pieces):
            turns.append(f"{ROLES[role].title()}: " + "\n".join(filter(None, pieces)))
    return "\n\n".join(turns)


@lru_cache(maxsize=4)
def control_ids(tokenizer: Tokenizer) -> set[int]:
    return {number for number, token in tokenizer.get_added_tokens_decoder().items() if token.special}
