"""TOML tables as dataclasses, with errors that name the key."""

import dataclasses
import re
import tomllib
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from actcache import UserError
from actcache.settings import check_choice

Settings = TypeVar("Settings")

_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", list: "a list", dict: "a table"}


def read_toml(path: Path | str) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}. Correct it there.") from error


def build(kind: type[Settings], table: dict[str, Any], place: str) -> Settings:
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    for key in table:
        check_choice(f"key in {place or 'the study'}:", key, fields)
    for name, field in fields.items():
        if name not in table and field.default is field.default_factory is dataclasses.MISSING:
            raise UserError(f"{place or 'The study'} needs the key '{name}'.")
    values = {key: _convert(fields[key].type, value, f"{place}.{key}".lstrip(".")) for key, value in table.items()}
    try:
        return kind(**values)
    except UserError as error:
        raise UserError(f"In {place or 'the study'}: {error}") from None


def _plain(kind: Any) -> Any:
    origin = get_origin(kind) or kind
    return dict if dataclasses.is_dataclass(kind) else list if origin is tuple else origin


def _convert(kind: Any, value: Any, place: str) -> Any:
    if kind is Any:
        return value
    choices = [
        choice for choice in (get_args(kind) if isinstance(kind, UnionType) else [kind]) if choice is not type(None)
    ]
    for choice in choices:
        if dataclasses.is_dataclass(choice) and isinstance(value, dict):
            return build(choice, value, place)  # type: ignore[arg-type]
        if _plain(choice) is dict and isinstance(value, dict):
            return {key: _convert(get_args(choice)[1], item, f"{place}.{key}") for key, item in value.items()}
        if _plain(choice) is list:  # one item may stand for a list of it
            items = value if isinstance(value, list) else [value]
            return tuple(_convert(get_args(choice)[0], item, place) for item in items)
        if type(value) is choice or (choice is float and type(value) is int):
            return choice(value)
    raise UserError(f"{place} must be {' or '.join(_KINDS[_plain(choice)] for choice in choices)}, not {value!r}.")


def check_name(what: str, name: str) -> None:
    """Names become parts of paths."""
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise UserError(f"The {what} name '{name}' must be up to 64 letters, digits, '_', '.' or '-'.")
