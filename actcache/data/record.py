"""A row as its source holds it, with the place that an error about it names."""

import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

from actcache.errors import UserError

_SHORT = reprlib.Repr()
_SHORT.maxstring = 60
_SHORT.maxlevel = 2
_MOST_LISTED = 20


class Record(NamedTuple):
    place: str  # such as "train.csv, line 7"
    cells: Any  # column name to value, once checked


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put the place in front of the message of a UserError."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from error.__cause__


def shown(value: Any) -> str:
    """A user's value, cut to fit in a message."""
    return _SHORT.repr(value)


def listed(values: Iterable[Any]) -> str:
    first = [shown(value) for value in islice(values, _MOST_LISTED + 1)]
    return ", ".join(first[:_MOST_LISTED]) + (", ..." if len(first) > _MOST_LISTED else "")
