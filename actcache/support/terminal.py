"""What the commands share at the terminal: notes, progress bars, tables and one-line errors."""

import io
import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from tqdm import tqdm

from actcache.errors import UserError

log = logging.getLogger("actcache")

TERMINAL_COLUMNS = 80
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out control characters, so that text from a dataset or a model cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def progress(description: str, total: int | None = None, unit: str = "tok", items: Iterable[Any] | None = None) -> tqdm:
    """A bar with rate and time left, silent unless stderr is a terminal."""
    return tqdm(items, desc=description, total=total, unit=unit, unit_scale=True, disable=None, leave=False)


def size_text(n_bytes: float) -> str:
    return tqdm.format_sizeof(n_bytes, "B", 1000)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table that fits a terminal of 80 columns. Long cells wrap, and nothing is cut."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in header:
        grid.add_column(Text(printable(heading)), overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    output = io.StringIO()
    Console(file=output, width=TERMINAL_COLUMNS, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode():
            click.echo(printable(record.getMessage()), err=True)


class Commands(click.Group):
    """A command group that shows the library's notes and turns a user's mistake into one message."""

    def invoke(self, ctx: click.Context) -> Any:
        log.handlers = [_Notes()]
        log.propagate = False
        log.setLevel(logging.INFO)
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (UserError, OSError) as error:
            raise click.ClickException(printable(str(error))) from error
        finally:
            log.handlers = []
            log.propagate = True
