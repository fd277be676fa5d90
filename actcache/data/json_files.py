"""JSON Lines and JSON."""

import re
from collections.abc import Iterator
from pathlib import Path

from actcache.data.documents import rows_in
from actcache.data.files import read_lines
from actcache.data.options import DataOptions
from actcache.data.record import Record, located
from actcache.data.values import JSON_DECODER, json_errors

_NOT_SPACE = re.compile(r"\S")


def read_json_lines(path: Path, options: DataOptions) -> Iterator[Record]:
    remedy = "Each line must hold one whole row; if the file is one JSON document, pass --file-format json."
    for number, line in enumerate(read_lines(path, options.text_encoding), 1):
        line = line.lstrip("\ufeff").strip()  # joined files have byte-order marks in the middle
        if line:
            place = f"{path}, line {number}"
            with located(place), json_errors(remedy):
                cells = JSON_DECODER.decode(line)
            yield Record(place, cells)


def read_json(path: Path, options: DataOptions) -> Iterator[Record]:
    """One document that holds the rows, or rows one after another, as `datasets` and `jq` write them."""
    text = "".join(read_lines(path, options.text_encoding, one_row_at_most=False))
    documents = []
    start = _NOT_SPACE.search(text)
    while start:
        with located(str(path)), json_errors("Correct the file at that place."):
            document, end = JSON_DECODER.raw_decode(text, start.start())
        documents.append(document)
        start = _NOT_SPACE.search(text, end)
    with located(str(path)):
        rows = rows_in(documents[0], options) if len(documents) == 1 else documents
    for number, cells in enumerate(rows, 1):
        yield Record(f"{path}, row {number}", cells)
