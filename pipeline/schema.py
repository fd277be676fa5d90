"""Reading TOML files through pydantic, with errors that name the key, the cause and the remedy."""

import dataclasses
import re
import tomllib
from collections.abc import Collection, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Self, get_args, get_origin, get_type_hints

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from actcache import UserError
from actcache.settings import check_choice

# What pydantic's errors expect, in the words of TOML.
_EXPECTED = {
    "string_type": "text",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "tuple_type": "a list",
    "is_instance_of": "a list",  # of a field that takes any sequence
    "dict_type": "a table",
    "model_type": "a table",
}


class TomlTable(BaseModel):
    """A table of a file. A subclass checks its values in `check`, and raises `UserError` there."""

    model_config = ConfigDict(frozen=True, strict=True)

    def check(self) -> None:
        pass

    @classmethod
    def from_toml(cls, table: dict[str, Any], path: Path) -> Self:
        """The checked contents of `table`, which was read from the file at `path`."""
        try:
            return cls.model_validate(table, context={"folder": path.absolute().parent})
        except ValidationError as error:
            raise UserError(_explanation(error, table, path.name)) from None

    @model_validator(mode="wrap")
    @classmethod
    def _checked(cls, given: Any, validate: Any) -> Self:
        try:
            table = validate(cls.arranged(given))
            table.check()
        except UserError as error:
            raise ValueError(error) from None  # pydantic adds the place to a ValueError only
        return table

    @classmethod
    def arranged(cls, given: Any) -> Any:
        """What the file holds, with one key for each field."""
        if isinstance(given, dict):
            for key in given:
                check_choice("key", key, cls.model_fields)
        return given

    @field_validator("*", mode="before")
    @classmethod
    def _lists_as_tuples(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, list) or (value is not None and _is_a_list(annotation)):
            return as_tuple(value)
        return value


def _is_a_list(annotation: Any) -> bool:
    kinds = get_args(annotation) if isinstance(annotation, UnionType) else [annotation]
    return all(get_origin(kind) is tuple or kind is NoneType for kind in kinds)


def as_tuple(value: Any) -> tuple[Any, ...]:
    """One value may stand for a list of one."""
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def table_for(settings_class: type, without: Collection[str] = ()) -> PlainValidator:
    """Annotates a field whose table has the keys, types and checks of a command's settings dataclass."""
    hints = get_type_hints(settings_class)
    # Only the keys that the file gives are passed on, so the defaults stay the dataclass's own.
    fields: dict[str, Any] = {name: (hints[name], None) for name in field_names(settings_class) if name not in without}
    table_class = create_model(settings_class.__name__, __base__=TomlTable, **fields)

    def validate(given: Any) -> Any:
        table = table_class.model_validate(given)
        try:
            return settings_class(**{name: getattr(table, name) for name in table.model_fields_set})
        except UserError as error:
            raise ValueError(error) from None

    return PlainValidator(validate)


def field_names(settings_class: type) -> list[str]:
    return [field.name for field in dataclasses.fields(settings_class)]


def _beside_the_file(name: str, info: ValidationInfo) -> str:
    path = info.context["folder"] / name if info.context else Path(name)
    return str(path) if path.exists() else name


# A path that starts from the file's own folder. A name that is no path there is left for the hub.
PathOrHubName = Annotated[str, AfterValidator(_beside_the_file)]


def check_name(what: str, name: str) -> None:
    """Names become parts of paths."""
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise UserError(f"The {what} name '{name}' must be up to 64 letters, digits, '_', '.' or '-'.")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}. Correct it there.") from error


def _explanation(error: ValidationError, table: dict[str, Any], file_name: str) -> str:
    """The first mistake, in one sentence."""
    problems = error.errors()
    first = problems[0]
    place = _place(first["loc"], table)
    if first["type"] == "missing":
        return f"{place or file_name} needs the key '{first['loc'][-1]}'. Add it."
    if first["type"] not in _EXPECTED:
        return f"In {place or file_name}: {first['msg'].removeprefix('Value error, ')}"
    # A key that may have one of several types has a problem for each.
    expected = [_EXPECTED.get(problem["type"]) for problem in problems if _place(problem["loc"], table) == place]
    kinds = " or ".join(dict.fromkeys(filter(None, expected)))
    given = list(first["input"]) if isinstance(first["input"], tuple) else first["input"]
    return f"{place} must be {kinds}, not {given!r}."


def _place(location: Sequence[int | str], table: dict[str, Any]) -> str:
    """The keys of the file among the steps that pydantic took, which also include the names of types."""
    keys = []
    value: Any = table
    for step in location:
        if isinstance(value, dict) and step in value:
            keys.append(str(step))
            value = value[step]
    return ".".join(keys)
