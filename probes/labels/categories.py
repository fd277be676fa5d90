"""Reading a column that gives each row's categories."""

import ast
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from actcache import Store, UserError
from actcache.storage import cell_text
from probes.core import Target
from probes.labels.views import check_column, joined_column, once_per_store

MAX_CATEGORIES = 200
SPAN_COLUMNS = ("spans", "category")  # these name the spans' categories, unless a store has such a column
BLANKS = ("", "none", "null", "nan", "n/a", "set()")  # how people and pandas write that there is no category

_SEPARATOR = re.compile(r"[,;|]")
_GAP_BETWEEN_QUOTES = re.compile(r"""(?<=['"])\s+(?=['"])""")


class _Index(NamedTuple):
    rows_naming: dict[str, list[int]]  # by category
    is_blank: np.ndarray


@once_per_store
def _index(store: Store, column: str) -> _Index:
    rows_naming: dict[str, list[int]] = {}
    is_blank = np.zeros(len(store), bool)
    for row, cell in enumerate(joined_column([store], column)):
        names = cell_categories(cell)
        is_blank[row] = not names
        for name in {*names, *_separated(cell, names)}:
            rows_naming.setdefault(name, []).append(row)
    return _Index(rows_naming=rows_naming, is_blank=is_blank)


def rows_in_category(store: Store, column: str, category: str) -> np.ndarray:
    """Whether each row's cell names the category."""
    is_named = np.zeros(len(store), bool)
    is_named[_index(store, column).rows_naming.get(category, [])] = True
    return is_named


def rows_without_category(store: Store, column: str) -> np.ndarray:
    """Whether each row's cell is blank."""
    return _index(store, column).is_blank


def has_category(cell: Any, category: str) -> bool:
    names = cell_categories(cell)
    return category in names or category in _separated(cell, names)


def cell_categories(cell: Any) -> tuple[str, ...]:
    """The names in one cell: a value, a list, a mapping of names to true or false, or one of these as text."""
    if isinstance(cell, str):
        return _text_categories(cell.strip())
    if isinstance(cell, dict):
        cell = [name for name, present in cell.items() if _is_present(name, present)]
    names = [_name(value) for value in (cell if isinstance(cell, list) else [cell])]
    return tuple(name for name in names if name.lower() not in BLANKS)


@lru_cache(4096)
def _text_categories(text: str) -> tuple[str, ...]:
    if not text.startswith(("[", "{")):
        return () if text.lower() in BLANKS else (text,)
    try:
        return cell_categories(_parse_list(text))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise UserError(f'Cannot read the categories {text[:60]!r}. Write a list as ["one", "two"].') from None


def _parse_list(text: str) -> list | dict:
    """A list as JSON writes it, or as pandas writes a Python list, a set or a NumPy array to CSV."""
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        # NumPy puts no commas between its items, and Python would read them as one string.
        parsed = ast.literal_eval(_GAP_BETWEEN_QUOTES.sub(",", text))
        return parsed if isinstance(parsed, dict) else sorted(parsed)


def _is_present(name: str, value: Any) -> bool:
    if value not in (True, False, None):
        raise UserError(f"The category '{name}' has the value {value!r}. Give true or false, or a list of names.")
    return bool(value)


def _name(value: Any) -> str:
    if isinstance(value, list | dict):
        raise UserError(f"A category must be a name, not {str(value)[:60]}. Give one name or a list of names.")
    if isinstance(value, float) and value.is_integer():  # pandas turns 7 into 7.0 in a column with a gap
        value = int(value)
    return cell_text(value).strip()


def _separated(cell: Any, names: tuple[str, ...]) -> tuple[str, ...]:
    """The names, with a plain text such as "fraud, spam" taken as a list."""
    if not (isinstance(cell, str) and names == (cell.strip(),)):
        return names
    return tuple(part.strip() for part in _SEPARATOR.split(cell) if part.strip())


def _categories_in(cells: Sequence[Any]) -> set[str]:
    """A comma may be part of a name. It separates names if some part also fills a cell by itself."""
    whole: set[str] = set()
    parts: set[str] = set()
    for cell in cells:
        names = cell_categories(cell)
        whole.update(names)
        separated = _separated(cell, names)
        if len(separated) > 1:
            parts.update(separated)
    if not whole & parts:
        return whole
    return {name for cell in cells for name in _separated(cell, cell_categories(cell))}


def span_targets(stores: Sequence[Store]) -> list[Target]:
    """A target for each category of the stores' spans."""
    names = {name for store in stores for name in store.span_categories}
    return [Target(category=name) for name in sorted(names)]


def category_targets(stores: Sequence[Store], column: str, base: Target) -> list[Target]:
    """A target for each category in the column. `base` says where the rows' own labels come from."""
    is_column = any(column in store.column_names for store in stores)
    if not is_column and column in SPAN_COLUMNS and span_targets(stores):
        return span_targets(stores)
    check_column(stores, column)
    names = _categories_in(joined_column(stores, column))
    if not names:
        raise UserError(f"The column '{column}' is blank on every row. Give --categories a column with names in it.")
    if len(names) > MAX_CATEGORIES:
        raise UserError(
            f"The column '{column}' has {len(names):,} categories, and the limit is {MAX_CATEGORIES}. "
            "Name another column, or merge categories with actcache relabel."
        )
    return [replace(base, category_column=column, category=name) for name in sorted(names)]
