"""Bringing whatever a source holds to JSON values, within the limits."""

import datetime
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any
from uuid import UUID

from actcache.data.limits import MAX_NESTING, MAX_ROW_CHARACTERS, ROW_TOO_LARGE, TOO_DEEP
from actcache.data.record import shown
from actcache.errors import UserError

SURROGATE = re.compile("[\ud800-\udfff]")


def unique_keys(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """A dict of the pairs. `dict` alone would keep the last of two values and lose the other."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise UserError(f"the name {shown(repeated)} occurs twice. Rename or remove one.")
    return mapping


JSON_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys, strict=False)


@contextmanager
def json_errors(remedy: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise UserError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in error.doc else ""
        raise UserError(f"not valid JSON ({error.msg}: {line}column {error.colno}). {remedy}") from error
    except ValueError as error:  # a number of thousands of digits
        raise UserError(f"not valid JSON ({error}). {remedy}") from error


def parse_json(text: str, remedy: str) -> Any:
    with json_errors(remedy):
        return json_value(JSON_DECODER.decode(text))


def json_value(row: Any) -> Any:
    """A copy made of JSON's types only. NaN, which is how pandas writes an empty cell, becomes None."""
    size = 0

    def copy(value: Any, depth: int) -> Any:
        nonlocal size
        if hasattr(value, "tolist"):  # NumPy's arrays and scalars
            value = value.tolist()
        size += len(value) if isinstance(value, str | bytes) else 1
        if size > MAX_ROW_CHARACTERS:
            raise UserError(ROW_TOO_LARGE)
        if depth > MAX_NESTING:
            raise UserError(TOO_DEEP)
        if isinstance(value, str):
            return _whole_characters(value)
        if isinstance(value, Mapping):
            return unique_keys([(copy(str(key), depth), copy(item, depth + 1)) for key, item in value.items()])
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        return _scalar(value)

    return copy(row, 0)


def _whole_characters(text: str) -> str:
    half = None if text.isascii() else SURROGATE.search(text)
    if half:
        before = text[max(0, half.start() - 30) : half.start()]
        raise UserError(
            f"{half[0]!a} after {before!r} is half a character (a lone surrogate), which no tokenizer takes. "
            "Remove it or restore the character."
        )
    return text


def _scalar(value: Any) -> Any:
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        if math.isnan(value):
            return None
        return value if math.isfinite(value) else str(value)
    if type(value).__name__ in ("NAType", "NaTType"):  # by name, to spare the import of pandas
        return None
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal | UUID):
        return str(value)
    raise UserError(f"a value of type {type(value).__name__} is not text or a number. Convert or remove its column.")


def without_nulls(value: Any) -> Any:
    """Arrow and the SDKs write every field that an object could have, which would add to tools and their calls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value == [] or value == {}


def as_text(value: Any, what: str) -> str:
    if isinstance(value, list | dict):
        raise UserError(f"{what} must be text, but is {shown(value)}. Correct it, or name another column.")
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value)


def as_name(value: Any, what: str) -> str:
    """An id or a label as text. pandas turns 7 into 7.0 in a column that has a gap."""
    return as_text(int(value) if isinstance(value, float) and value.is_integer() else value, what).strip()
