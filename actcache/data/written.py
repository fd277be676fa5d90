"""Lists and objects that a table holds as text: JSON, or what pandas' `to_csv` makes of them."""

import ast
import re
from contextlib import suppress
from typing import Any

from actcache.data.values import json_value, parse_json
from actcache.errors import UserError

_START = re.compile(r"""\s*(\[\s*)?[\[{]\s*["']""")
_PYTHON_START = re.compile(r"""[\s\[{]*'|\[\["|\[array""")
# NumPy prints a list, such as one that pandas read from Parquet, as array([{...} {...}], dtype=object).
_STRING = r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?"""
_NUMPY_HABIT = re.compile(rf"{_STRING}|(?P<gap>(?<=\}})\s+(?=\{{))|(?P<call>array(?=\()|,\s*dtype=object(?=\)))")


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
            return parse_written(cell, remedy="")
    return cell


def _as_python(match: re.Match[str]) -> str:
    if match["gap"]:
        return ","
    return "" if match["call"] else match[0]
