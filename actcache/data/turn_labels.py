"""Labels on one message: of the whole turn, or of spans of its text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from actcache.data.labels import PAIRS
from actcache.data.record import shown
from actcache.data.row import Message, Span
from actcache.data.values import as_name, is_blank, without_nulls
from actcache.errors import UserError

TURN_LABEL_KEYS = ("label", "spans")
_LABELS = {"0.0": 0, "1.0": 1} | {value: label for pair in PAIRS for label, value in enumerate(pair)}
_SPAN_FORM = 'Write each span as {"start": 0, "end": 5, "category": "name"}, with the category optional.'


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
