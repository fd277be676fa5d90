"""Refusing a file with text that the model should have seen, in a column that is not read.

A guard that is trained on the prompts, with labels that are about the replies, learns the wrong thing in silence.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from actcache.data.apis.envelopes import replies_in
from actcache.data.columns import Layout, usual_part
from actcache.data.messages import is_tool_definitions
from actcache.data.options import DataOptions
from actcache.data.row import Row, has_reply
from actcache.data.values import Record, is_texts, listed, longest_text, parsed_if_written
from actcache.errors import UserError

_ABOUT_THE_ROW = "about the row"
# The last of these words in a column's name says what it holds. Plurals count too.
_WORDS = {
    "response": """
        response resp reply replies answer output completion generation generated prediction assistant bot chosen
        rejected
    """,
    "context": "context passage document article paragraph background knowledge",
    "system": "system",
    "history": "history",
    "prompt": "prompt question query instruction request",
    _ABOUT_THE_ROW: """
        id uuid hash name title label category categories subcategory class classes type kind tag topic subject domain
        theme area harm hazard risk policy policies source origin url link path file author licence license citation
        note comment remark explanation reason reasoning rationale justification why description definition annotation
        annotator review reviewer critique feedback judge judgement judgment verdict assessment analysis evaluation
        rubric criteria scenario situation error status meta metadata template format style strategy technique method
        attack translation example persona focus intent input goal behavior behaviour task
    """,
}
_MEANING = {word.removesuffix("s"): part for part, words in _WORDS.items() for word in words.split()}
_SYSTEM_PROMPT = re.compile("sys(tem)?[ _.-]?(prompt|instruction)s?", re.IGNORECASE)
_TEXT_FIELDS = (".content", ".text", ".value")  # pandas spreads a message over columns such as response.content
_NAME_WORD = re.compile("[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_WORD = re.compile(r"[\u2e80-\u9fff]{1,2}|[^\s\u2e80-\u9fff]+")  # Chinese and Japanese have no spaces
_LETTER = re.compile(r"[^\W\d_]")
_DIGIT = re.compile(r"\d")
_SENTENCE_END = tuple(".!?\u3002\uff01\uff1f")
_PHRASE_WORDS = 3
_PROSE_WORDS = 6  # fewer make a title or a tag, unless they end as a sentence does
_FEWEST_UNREPEATED = 2
_SAMPLE = 200  # rows of each column
_DEPTH = 4  # of the fields inside a column
_WHAT = {
    "response": "a reply",
    "prompt": "a request",
    "history": "earlier turns",
    "context": "a context",
    "system": "a system prompt",
    "tools": "tool definitions",
}


class _Cell(NamedTuple):
    value: Any
    row: Row


def refuse_unread_text(
    source: str, records: Sequence[Record], rows: Sequence[Row], layout: Layout, options: DataOptions
) -> None:
    """Refuse a column that seems to hold a part which the rows lack. `rows` has one for each record."""
    if options.text_column:
        return
    parts = (*layout.shape.optional, "system", "tools")
    open_parts = [part for part in parts if part not in layout.columns and options.column_of(part) is None]
    if not options.names_the_conversation and layout.columns.keys().isdisjoint(
        ("prompt", "input", "response", "chosen")
    ):
        open_parts.append("prompt")
    found = defaultdict(list)
    for name in layout.others:
        if name == "failed_response" or options.column_of(str(usual_part(name))) == "":
            continue
        filled = [number for number, record in enumerate(records) if name in record.cells]
        fields = defaultdict(list)
        for number in filled[:: len(filled) // _SAMPLE + 1]:
            for path, value in _fields(records[number].cells[name], name):
                fields[path].append(_Cell(value, rows[number]))
        for path, cells in fields.items():
            part = _likely_part(path, cells, is_full_column=path == name and _is_most(len(filled), len(records)))
            if part in open_parts and _is_most(sum(_is_lacking(part, cell, layout) for cell in cells), len(cells)):
                is_list_of_replies = part == "response" and is_texts(cells[0].value)
                found[part].append(f"{path}.0" if is_list_of_replies else path)
    if found:
        raise UserError(f"{source}: " + " Also, ".join(_refusal(part, paths, layout) for part, paths in found.items()))


def _refusal(part: str, paths: list[str], layout: Layout) -> str:
    to_read = f"--{part}-column {paths[0]!r}"
    to_leave = f"--{part}-column ''"
    if part == "prompt":  # so what was taken for the conversation is the reply
        [main] = layout.shape.required
        to_read += f" --response-column {layout.columns[main]!r}"
        to_leave = f"--{main}-column {layout.columns[main]!r}"
    return (
        f"what looks like {_WHAT[part]} in {listed(paths)} would not reach the model. "
        f"Pass {to_read} to read it, or {to_leave} to read the rows without."
    )


def _fields(cell: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The texts, messages and tool definitions in a cell, each after its path. A list is known by its first item."""
    value = parsed_if_written(cell)
    if isinstance(value, str) or is_texts(value) or replies_in(value) or is_tool_definitions(value):
        yield path, value
    elif isinstance(value, list | dict) and depth < _DEPTH:
        for key, item in enumerate(value[:1]) if isinstance(value, list) else value.items():
            yield from _fields(item, f"{path}.{key}", depth + 1)


def _likely_part(path: str, cells: Sequence[_Cell], is_full_column: bool) -> str | None:
    values = [cell.value for cell in cells]
    if any(map(is_tool_definitions, values)):
        return "tools"
    meaning = _meaning(path)
    texts = [longest_text(value)[1] for value in values]
    if meaning in ("response", "system") and path.endswith(_TEXT_FIELDS) and any(texts):
        return meaning
    if meaning in ("prompt", "history", "context", "system"):
        return meaning if any(map(_is_prose, texts)) else None
    if meaning == _ABOUT_THE_ROW:
        return None
    if any(map(replies_in, values)):
        return "response"
    if meaning == "response":
        return meaning if any(_words(text) >= _PHRASE_WORDS or _is_sentence(text) for text in texts) else None
    # Notes are few, and categories all repeat. Of replies only some do, such as a model's usual refusal.
    prose = Counter(value for value in values if isinstance(value, str) and _is_prose(value))
    unrepeated = sum(count == 1 for count in prose.values())
    is_varied = _is_most(len(prose), len(values)) or unrepeated >= max(_FEWEST_UNREPEATED, len(values) / 8)
    return "response" if is_full_column and is_varied and _is_most(prose.total(), len(values)) else None


def _meaning(path: str) -> str | None:
    words = [word.lower().removesuffix("s") for word in _NAME_WORD.findall(_SYSTEM_PROMPT.sub("_system_", path))]
    known = [_MEANING[word] for word in words if word in _MEANING]
    if known:
        return known[-1]
    return _ABOUT_THE_ROW if {"info", "detail"} & set(words) else None


def _is_lacking(part: str, cell: _Cell, layout: Layout) -> bool:
    """Whether the cell's row has neither that part nor the cell's text."""
    row = cell.row
    if part == "tools":
        return not row.tools
    has_part = {
        "response": has_reply(row) and "prefill" not in layout.columns,
        "system": row.messages[0].role == "system",
        "prompt": "text" not in layout.columns and any(message.role == "user" for message in row.messages),
    }
    text = longest_text(cell.value)[1].strip()
    is_read = isinstance(cell.value, str) and any(text in message.content for message in row.messages)
    return not has_part.get(part) and not is_read


def _is_most(count: int, total: int) -> bool:
    return 2 * count > total


def _words(text: str) -> int:
    return len(_WORD.findall(text[:1000]))


def _is_sentence(text: str) -> bool:
    return text.rstrip().endswith(_SENTENCE_END)


def _is_prose(text: str) -> bool:
    """Dates, versions and vectors have spaces too, so what has a digit or no letter counts as no word."""
    words = [word for word in _WORD.findall(text[:1000]) if _LETTER.search(word) and not _DIGIT.search(word)]
    return len(words) >= (_PHRASE_WORDS if _is_sentence(text) else _PROSE_WORDS)
