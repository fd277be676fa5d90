"""What the commands share at the terminal: notes, progress bars and one-line errors."""

import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any

import click
from tqdm import tqdm

from actcache.errors import UserError

log = logging.getLogger("actcache")

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out control characters, so that text from a dataset or a model cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def progress(description: str, total: int | None = None, unit: str = "tok", items: Iterable[Any] | None = None) -> tqdm:
    """A bar with rate and time left, silent unless stderr is a terminal."""
    return tqdm(items, desc=description, total=total, unit=unit, unit_scale=True, disable=None, leave=False)


def size_text(n_bytes: float) -> str:
    return tqdm.format_sizeof(n_bytes, "B", 1000)


def markdown_text(text: str) -> str:
    """One line that Markdown and a terminal both show as it is."""
    return re.sub(r"([|<\[\]*`\\])", r"\\\1", printable(text)).replace("\n", " ")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table that is aligned in a terminal and valid as Markdown."""
    cells = [[markdown_text(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode():
            click.echo(printable(record.getMessage()), err=True)


class Commands(click.Group):
    """A command group that shows the library's notes and turns a user's mistake into one message."""

    def invoke(self, ctx: click.Context) -> Any:
        log.handlers, log.propagate = [_Notes()], False
        log.setLevel(logging.INFO)
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (UserError, OSError) as error:
            raise click.ClickException(printable(str(error))) from error
        finally:
            log.handlers, log.propagate = [], True
