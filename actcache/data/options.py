"""The settings that say how to read a dataset, and their command-line options."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import click

from actcache.support.options import options_of, setting


def _name(help: str) -> Any:
    return setting(None, help, metavar="NAME")


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How to read a dataset. A column left as None is found by its usual names, and "" means that there is none.

    A column's name may be a path into nested fields, such as `meta.label` or `turns.0.text`.
    """

    messages_column: str | None = _name("Column with the conversation. Any column may be a path, such as log.turns.")
    text_column: str | None = _name("Column with one user message, to be read with no response.")
    prompt_column: str | None = _name("Column with the user's message.")
    input_column: str | None = _name("Column with text to put after the prompt ('' for none).")
    context_column: str | None = _name("Column with text to put before the prompt ('' for none).")
    history_column: str | None = _name("Column with the turns before the prompt ('' for none).")
    prefill_column: str | None = _name("Column with the words that the reply was made to start with ('' for none).")
    response_column: str | None = _name("Column with the assistant's reply ('' for none).")
    system_column: str | None = _name("Column with the system prompt ('' for none).")
    tools_column: str | None = _name("Column with the tool definitions ('' for none).")
    label_column: str | None = _name("Column with the label ('' for none).")
    id_column: str | None = _name("Column with the row's id ('' to number the rows).")
    positive: str | tuple[str, ...] = setting(
        (), "Label value to flag; others are 0. Repeatable.", metavar="VALUE", multiple=True
    )
    label: int | None = setting(None, "One label for every row.", type=click.IntRange(0, 1), metavar="0|1")
    rows: str | None = setting(None, "Where the rows are nested, such as results.rollouts.", metavar="PATH")
    ignore_unknown_fields: bool = setting(False, "Leave out message fields of unknown meaning.")
    config: str | None = _name("Configuration of a Hugging Face dataset.")
    split: str | None = _name("Split of a Hugging Face dataset.")
    sheet: str | None = _name("Sheet of a workbook.")
    file_format: str | None = _name("Format, such as jsonl, where the file's name does not say.")
    text_encoding: str | None = _name("Encoding of a text file.  [default: UTF-8]")
    delimiter: str | None = setting(None, "Separator in CSV or TSV.  [default: as in the header]", metavar="CHAR")
    literal_quotes: bool = setting(False, "Read quotation marks in CSV or TSV as ordinary text.")

    def column_of(self, part: str) -> str | None:
        """What the options say of a part such as "prompt": its column, "" for none, or None if they are silent."""
        return getattr(self, f"{part}_column", None)

    @property
    def names_the_conversation(self) -> bool:
        return bool(self.messages_column or self.text_column or self.prompt_column)

    @property
    def named_columns(self) -> list[str]:
        names = [getattr(self, field.name) for field in fields(self) if field.name.endswith("_column")]
        return [name for name in names if name]


def data_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options to a click command, which receives them as one argument, `data_options`."""

    @options_of(DataOptions)
    @functools.wraps(command)
    def with_options(**arguments: Any) -> Any:
        typed = {field.name: arguments.pop(field.name) for field in fields(DataOptions) if field.name in arguments}
        return command(data_options=DataOptions(**typed), **arguments)

    return with_options
