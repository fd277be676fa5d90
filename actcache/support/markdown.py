"""Text and tables for Markdown. Whatever a cell holds stays text."""

import re
from collections.abc import Iterable, Sequence

from actcache.support.terminal import printable


def markdown_text(text: str) -> str:
    """One line that Markdown shows as it is."""
    return re.sub(r"([|<\[\]*`\\])", r"\\\1", printable(text)).replace("\n", " ")


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table whose source is aligned too."""
    lines = [[markdown_text(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
