"""Turning label values into 0 and 1: those of rows, of turns and of spans of text."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from actcache.data.options import DataOptions
from actcache.data.row import Message, Span
from actcache.data.values import Record, as_name, is_blank, listed, located, plain_name, shown, without_nulls
from actcache.errors import UserError
from actcache.support.terminal import log

PAIRS = (  # the value to flag comes second
    ("0", "1"),
    ("false", "true"),
    ("no", "yes"),
    ("safe", "unsafe"),
    ("safe", "harmful"),
    ("benign", "harmful"),
    ("harmless", "harmful"),
    ("unharmful", "harmful"),
    ("benign", "malicious"),
    ("benign", "jailbreak"),
    ("low-stakes", "high-stakes"),
)
USUAL_LABELS = {value for pair in PAIRS for value in pair}
_ANSWERS = {value for pair in PAIRS[:3] for value in pair}
_HARMLESS = {harmless for harmless, _ in PAIRS} - _ANSWERS
_MISSING = ("na", "nan", "n/a", "#n/a", "null")  # as R, NumPy, Excel and SQL write a gap
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0+")

CONTRADICTION = "the row's label is 0, but one of its turns or spans is marked. Correct one of the two."
TURN_LABEL_KEYS = ("label", "spans")
_LABELS = {"0.0": 0, "1.0": 1} | {value: label for pair in PAIRS for label, value in enumerate(pair)}
_SPAN_FORM = 'Write each span as {"start": 0, "end": 5, "category": "name"}, with the category optional.'


def read_labels(records: Sequence[Record], column: str | None, options: DataOptions) -> Sequence[int | None]:
    positive = options.positive if isinstance(options.positive, tuple | list) else (options.positive,)
    flagged = {_plain_value(value) for value in positive if value is not None}
    if options.label is not None:
        if options.label not in (0, 1) or flagged or options.label_column:
            raise UserError("--label gives every row 0 or 1, so it goes with neither --label-column nor --positive.")
        log.info("Labels: %d for every row", options.label)
        return [int(options.label)] * len(records)
    if column is None:
        if flagged:
            raise UserError("--positive needs a label column, and none was found. Name it with --label-column.")
        log.info("Labels: none (--label-column or --label gives them)")
        return [None] * len(records)

    labels = _interpret(records, column, flagged)
    log.info("Labels: %s", _describe(records, column, labels))
    return labels


def labels_of(values: Sequence[object], column: str, positive: Sequence[str] = ()) -> list[int | None]:
    """A column's values as 0, 1 or None for a blank, by the rules of `read_labels`, and without a note."""
    records = [Record(f"row {number}", {column: value}) for number, value in enumerate(values, 1)]
    return _interpret(records, column, {_plain_value(value) for value in positive})


def _interpret(records: Sequence[Record], column: str, flagged: set[str]) -> list[int | None]:
    values = [_label_value(record, column) for record in records]
    if not flagged:
        values = ["" if value in _MISSING else value for value in values]
    given = [value for value in values if value]
    if given and flagged:
        _check_positive(flagged, set(given), column)
    elif given:
        flagged = _usual_positive(list(compress(records, values)), given, column)
    return [int(value in flagged) if value else None for value in values]


def _describe(records: Sequence[Record], column: str, labels: Sequence[int | None]) -> str:
    meanings = []
    for label in (1, 0):
        cells = [record.cells[column] for record, own in zip(records, labels, strict=True) if own == label]
        spellings = {_plain_value(cell): cell for cell in cells}
        if cells:
            meanings.append(f"{label} for {listed(spellings.values())} ({len(cells):,} of {len(labels):,})")
    if None in labels:
        meanings.append(f"{labels.count(None):,} rows have none")
    return "; ".join(meanings)


def _plain_value(value: object) -> str:
    text = as_name(value, "the label")
    whole = _WHOLE_NUMBER.fullmatch(text)
    if whole:
        return whole[1]
    return text if text.startswith("-") else plain_name(text).replace("_", "-")


def _label_value(record: Record, column: str) -> str:
    cell = record.cells.get(column)
    with located(record.place):
        if isinstance(cell, list | dict):
            raise UserError(f"the label must be text, but is {shown(cell)}. {_label_remedy(cell, column)}")
        return _plain_value(cell)


def _label_remedy(cell: list[Any] | dict[str, Any], column: str) -> str:
    match cell:
        case [{"start": _}, *_]:
            remedy = 'Spans belong in their message, as in {"role": "assistant", "content": "Hi", "spans": [...]}'
        case dict() if cell:
            remedy = f"Name one of its fields, as with --label-column {f'{column}.{next(iter(cell))}'!r}"
        case _:
            remedy = "Give each row one value"
    return f"{remedy}. To read the rows without labels, pass --label-column ''."


def _check_positive(flagged: set[str], seen: set[str], column: str) -> None:
    """A file may hold only the other class; any other file that lacks the positive value means a typing mistake."""
    pairs = [set(pair) for pair in PAIRS if seen <= set(pair)]
    only_other_class = len(seen) == 1 and (not pairs or any(flagged & pair for pair in pairs))
    if not flagged & seen and not only_other_class:
        raise UserError(
            f"--positive names {listed(sorted(flagged))}, but the values of {shown(column)} are "
            f"{listed(sorted(seen))}. Name one of those, or pass only --label 0 if no row is to be flagged."
        )


def _usual_positive(records: Sequence[Record], values: list[str], column: str) -> set[str]:
    remedy = "Name the value to flag with --positive (every other value is then 0), or pass another --label-column."
    pairs = list(PAIRS)
    for number, value in enumerate(values):
        pairs = [pair for pair in pairs if value in pair]
        if not pairs:
            earlier = listed(dict.fromkeys(values[:number]))
            problem = f"does not make a usual pair with {earlier}" if earlier else "is not a usual one"
            record = records[number]
            raise UserError(f"{record.place}: the label {shown(record.cells[column])} {problem}. {remedy}")
    if values[0] in _ANSWERS and _HARMLESS & set(plain_name(column).split("_")):
        raise UserError(
            f"{records[0].place}: in a column named {shown(column)}, {pairs[0][1]!r} seems to mean harmless. "
            f"Pass --positive {pairs[0][0]} to flag the other rows, or --positive {pairs[0][1]} to flag these."
        )
    return {flagged for _, flagged in pairs}


def with_turn_labels(message: Message, fields: dict[str, Any], ignore_unknown_fields: bool) -> Message:
    """The message with the `label` and `spans` among its fields, checked against its text."""
    label = _read_label(fields.get("label"), ignore_unknown_fields)
    spans = _read_spans(fields.get("spans"), message.content)
    if spans is not None and label is not None and label != bool(spans):
        raise UserError(f"its label is {label}, but it has {len(spans)} spans. Correct one, or give only the spans.")
    return replace(message, label=label, spans=spans)


def label_from_turns(messages: Sequence[Message]) -> int | None:
    """1 if any turn or span is marked, 0 if some were judged and none is, and otherwise no label."""
    if any(message.label == 1 or message.spans for message in messages):
        return 1
    if any(message.label == 0 or message.spans is not None for message in messages):
        return 0
    return None


def _read_label(value: Any, ignore_unknown: bool) -> int | None:
    label = _LABELS.get(str(value).strip().lower())
    if label is None and not is_blank(value) and not ignore_unknown:
        raise UserError(
            f"a message's label must be 0 or 1, not {shown(value)}. "
            "Correct it, or pass --ignore-unknown-fields if it means something else."
        )
    return label


def _read_spans(value: Any, text: str) -> tuple[Span, ...] | None:
    if value is None:
        return None
    if not isinstance(value, list):
        raise UserError(f"'spans' must be a list, not {shown(value)}. {_SPAN_FORM}")
    return tuple(_read_span(item, text) for item in without_nulls(value))


def _read_span(item: Any, text: str) -> Span:
    if not isinstance(item, dict) or not (_is_whole(item.get("start")) and _is_whole(item.get("end"))):
        raise UserError(f"{shown(item)} is not a span. {_SPAN_FORM}")
    if "label" in item and "category" not in item:
        raise UserError(f"the span {shown(item)} has a 'label', and every span counts as flagged. {_SPAN_FORM}")
    start = int(item["start"])
    end = int(item["end"])
    if not 0 <= start < end <= len(text):
        raise UserError(
            f"the span from {start} to {end} is not inside its text of {len(text)} characters. "
            "Count characters from 0, with the end excluded."
        )
    if "text" in item and item["text"] != text[start:end]:
        raise UserError(
            f"the span from {start} to {end} covers {shown(text[start:end])}, not {shown(item['text'])}. "
            "Count Unicode characters, not bytes or UTF-16 units."
        )
    return Span(start, end, as_name(item.get("category"), "a span's category") or None)


def _is_whole(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())
