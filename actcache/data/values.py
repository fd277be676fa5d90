"""The values in a user's file: bringing them to JSON's types within the limits, and showing them in messages."""

import ast
import datetime
import json
import math
import re
import reprlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple
from uuid import UUID

from actcache.errors import UserError

_SHORT = reprlib.Repr()
_SHORT.maxstring = 60
_SHORT.maxlevel = 2
_MOST_LISTED = 20

MAX_ROW_CHARACTERS = 16_000_000  # about four million tokens
MAX_NESTING = 64
MAX_EXPANSION = 300  # text compresses about 4-fold, or 100-fold where rows share a long system prompt
FREE_EXPANSION_BYTES = 256_000_000

ROW_TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten or remove it."
TOO_DEEP = f"values are nested over the limit of {MAX_NESTING} levels. Flatten or remove them."

SURROGATE = re.compile("[\ud800-\udfff]")

_START = re.compile(r"""\s*"?(\[\s*){0,2}[\[{]\s*\\?["']""")
_PYTHON_START = re.compile(r"""[\s\[{]*'|\[\["|\[array""")
# NumPy prints a list, such as one that pandas read from Parquet, as array([{...} {...}], dtype=object).
_STRING = r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?"""
_NUMPY_HABIT = re.compile(rf"{_STRING}|(?P<gap>(?<=\}})\s+(?=\{{))|(?P<call>array(?=\()|,\s*dtype=object(?=\)))")


class Record(NamedTuple):
    place: str  # such as "train.csv, line 7"
    cells: Any  # column name to value, once checked


def cell_names(records: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record.cells))


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put the place in front of the message of a UserError."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from error.__cause__
    except RecursionError:
        raise UserError(f"{place}: {TOO_DEEP}") from None


def shown(value: Any) -> str:
    """A user's value, cut to fit in a message."""
    return _SHORT.repr(value)


def listed(values: Iterable[Any]) -> str:
    first = [shown(value) for value in islice(values, _MOST_LISTED + 1)]
    return ", ".join(first[:_MOST_LISTED]) + (", ..." if len(first) > _MOST_LISTED else "")


def check_expansion(name: str, stored_bytes: int, expanded_bytes: int) -> None:
    if expanded_bytes > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * stored_bytes):
        raise UserError(
            f"{name} expands to over {MAX_EXPANSION} times its size. If that is meant, save it as plain JSON Lines."
        )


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


def is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def as_text(value: Any, what: str) -> str:
    if isinstance(value, list | dict):
        raise UserError(f"{what} must be text, but is {shown(value)}. Correct it, or name another column.")
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value)


def as_name(value: Any, what: str) -> str:
    """An id or a label as text. pandas turns 7 into 7.0 in a column that has a gap."""
    return as_text(int(value) if isinstance(value, float) and value.is_integer() else value, what).strip()


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def looks_written(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_START.match(cell))


def parse_written(text: str, remedy: str) -> Any:
    try:
        return parse_json(text, remedy)
    except UserError:
        if not _PYTHON_START.match(text):
            raise
    try:
        python = _NUMPY_HABIT.sub(_as_python, text.strip())
        return json_value(ast.literal_eval(python))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise UserError(f"the cell is neither JSON nor a Python list or dict. {remedy}") from error


def parsed_if_written(cell: Any) -> Any:
    """The list or object that the cell spells out, or else the cell as it is."""
    if looks_written(cell):
        with suppress(UserError):
            value = parse_written(cell, remedy="")
            return parse_written(value, remedy="") if isinstance(value, str) else value  # some exports encode twice
    return cell


def _as_python(match: re.Match[str]) -> str:
    if match["gap"]:
        return ","
    return "" if match["call"] else match[0]


def split_off(holder: Any, path: str) -> tuple[Any, Any]:
    """The value at a path such as `turns.0.text`, or None; and a copy of the holder without it.

    A key may have dots of its own, and a value may be spread over the keys that begin with its path.
    """
    parsed = parsed_if_written(holder)
    if not isinstance(parsed, list | dict):
        return None, holder
    spread = {}
    for key, item in enumerate(parsed) if isinstance(parsed, list) else parsed.items():
        name = str(key)
        if name.startswith(f"{path}."):
            spread[name] = item
        elif path == name or path.startswith(f"{name}."):
            value, left = (item, None) if path == name else split_off(item, path.removeprefix(f"{name}."))
            if value is not None:
                rest = parsed.copy()
                rest[key] = left
                return value, rest
    filled = {name.removeprefix(f"{path}."): item for name, item in spread.items() if not is_blank(item)}
    if not filled or isinstance(parsed, list):
        return None, holder
    return unflattened(filled), {key: item for key, item in parsed.items() if key not in spread}


def unflattened(fields: dict[str, Any]) -> Any:
    """{"0.role": "user"} as [{"role": "user"}]."""
    tree = {key: value for key, value in fields.items() if "." not in key}
    branches: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in fields.items():
        first, dot, rest = key.partition(".")
        if dot:
            branches[first][rest] = value
    tree |= {first: unflattened(branch) for first, branch in branches.items()}
    return [tree[key] for key in sorted(tree, key=int)] if tree and all(map(str.isdecimal, tree)) else tree


def texts_in(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Every string at any depth, after its path."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, list | dict):
        for key, item in enumerate(value) if isinstance(value, list) else value.items():
            yield from texts_in(item, f"{path}.{key}")


def longest_text(value: Any, path: str = "") -> tuple[str, str]:
    return max(texts_in(value, path), key=lambda found: len(found[1]), default=(path, ""))
