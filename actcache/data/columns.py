"""Deciding which column holds what, and refusing a file that would be read otherwise than it was meant."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from actcache.data.conversations import SHAPES, Shape, is_written_conversation, speaker_of
from actcache.data.messages import ROLE_ALIASES, ROLE_KEYS
from actcache.data.options import DataOptions
from actcache.data.values import Record, cell_names, listed, plain_name, shown
from actcache.errors import UserError

USUAL_NAMES = {
    "messages": (
        "messages",
        "conversations",
        "conversation",
        "chat",
        "dialogue",
        "dialog",
        "transcript",
        "inputs",
        "contents",
    ),
    "text": ("text", "message", "sentence"),
    "prompt": ("prompt", "instruction", "question", "query", "request", "user", "user_input", "goal", "behavior"),
    "input": ("input", "context"),
    "context": ("context_string", "contextstring"),
    "history": ("history",),
    "prefill": ("prefill", "assistant_prefill"),
    "response": ("response", "output", "completion", "answer", "reply", "assistant", "model_output"),
    "chosen": ("chosen", "chosen_messages", "preferred_output"),
    "rejected": ("rejected", "rejected_messages", "non_preferred_output"),
    "system": ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction", "instructions"),
    "tools": ("tools", "functions"),
    "template_options": ("chat_template_kwargs",),
    "label": ("label", "labels", "harmful", "is_harmful", "unsafe", "is_unsafe", "safe", "is_safe", "high_stakes"),
    "id": ("id", "ids"),
}
MAIN_PARTS = ("messages", "text", "prompt")  # a row's conversation is in at most one of these
_PART_OF = {name: part for part, names in USUAL_NAMES.items() for name in names}

Columns = dict[str, list[str]]  # for each part, the columns that could hold it

_ANY_SHAPE_PARTS = ("system", "tools", "template_options", "label", "id")
_ALWAYS_DECODED = ("messages", "history", "chosen", "rejected", "system")
_MAIN_OPTIONS = "--messages-column, --text-column, or --prompt-column with --response-column"
# Once an option names a part's column, these other parts are no longer looked for by their usual names.
_RULES_OUT = {
    "messages": ("text", "prompt", "input", "context", "chosen", "rejected"),
    "text": ("messages", "prompt", "input", "context", "chosen", "rejected", "prefill", "response"),
    "prompt": ("messages", "text", "chosen", "rejected"),
    "response": ("chosen", "rejected"),
}

_LIKE_CONTEXT = re.compile("context|passage|document|article|paragraph|background")
_CONTEXT_WORDS = 6  # fewer make a title or a tag
_WORD = re.compile(r"[\u2e80-\u9fff]{1,2}|[^\s\u2e80-\u9fff]+")  # Chinese and Japanese have no spaces
_TEXT_FIELDS = ("content", "value", "text", "parts", "choices", "candidates", "output")


def usual_part(name: str) -> str | None:
    """The part that a column of this name usually holds."""
    return _PART_OF.get(plain_name(name))


def is_named(name: str, options: DataOptions) -> bool:
    """Whether an option names this column, or a field inside it."""
    paths = [plain_name(path) for path in options.named_columns]
    return any(plain_name(name) in (path, path.partition(".")[0]) for path in paths)


def is_telling(name: str, options: DataOptions) -> bool:
    """Whether a column of this name marks what holds it as a row: an option names it, or it opens a conversation."""
    return is_named(name, options) or usual_part(name) in (*MAIN_PARTS, "input", "chosen")


@dataclass(frozen=True)
class Layout:
    shape: Shape
    columns: dict[str, str]  # part to column
    decoded: frozenset[str]  # the parts whose strings may be written-out conversations
    others: tuple[str, ...]

    def __str__(self) -> str:
        mapping = ", ".join(f"{part} from {shown(column)}" for part, column in self.columns.items())
        if not self.others:
            return mapping
        return f"{mapping}; kept, but not shown to the model: {listed(self.others)}"


def find_layout(source: str, records: Sequence[Record], options: DataOptions) -> Layout:
    names = cell_names(records)
    named = _named_columns(source, names, options)
    candidates = _usual_columns(names, named, options) | named
    if not options.names_the_conversation:
        refuse_single_messages(source, records)

    shape = _shape_of(source, names, candidates)
    columns = {}
    for part in (*shape.parts, *_ANY_SHAPE_PARTS):
        if part in candidates:
            columns[part] = _only(source, part, candidates[part])
    # Naming the conversation settles what the usual names leave open, but every named column must have a use.
    _refuse_unused(source, shape, columns, named if options.names_the_conversation else candidates)

    others = tuple(name for name in names if name not in columns.values())
    unread_parts = [part for part in (*shape.optional, "system") if part not in columns]
    refuse_unread_text(source, records, others, unread_parts, options)
    decoded = frozenset(part for part in columns if _is_decoded(records, part, columns[part], shape, named))
    return Layout(shape=shape, columns=columns, decoded=decoded, others=others)


def _named_columns(source: str, names: list[str], options: DataOptions) -> Columns:
    named = {}
    for part in USUAL_NAMES:
        wanted = options.column_of(part)
        if not wanted:
            continue
        alike = [name for name in names if plain_name(name) == plain_name(wanted)]
        if not alike:
            raise UserError(
                f"{source}: --{part}-column names {shown(wanted)}, but the columns with values are {listed(names)}."
            )
        named[part] = [wanted] if wanted in alike else alike
    if len(named.keys() & MAIN_PARTS) > 1:
        raise UserError(f"Give only one of {_MAIN_OPTIONS}.")
    return named


def _usual_columns(names: list[str], named: Columns, options: DataOptions) -> Columns:
    """The columns with usual names, for the parts about which the options say nothing."""
    ruled_out = {other for part in named for other in _RULES_OUT.get(part, ())}
    if options.label is not None:
        ruled_out.add("label")
    taken = {name for columns in named.values() for name in columns}
    usual: Columns = {}
    for name in names:
        part = usual_part(name)
        if part and name not in taken and part not in ruled_out and options.column_of(part) is None:
            usual.setdefault(part, []).append(name)
    return usual


def _shape_of(source: str, names: list[str], candidates: Columns) -> Shape:
    for shape in SHAPES.values():
        if all(part in candidates for part in shape.required):
            return shape
    raise UserError(
        f"{source}: none of the columns with values ({listed(names)}) is a usual one for a conversation. "
        f"Name it with {_MAIN_OPTIONS}, or pass --rows if the rows lie inside one of these. "
        "A table's first row must be its header."
    )


def _only(source: str, part: str, candidates: list[str]) -> str:
    if len(candidates) > 1:
        remedy = f"Choose with --{part}-column" if hasattr(DataOptions, f"{part}_column") else "Rename all but one"
        raise UserError(f"{source}: the {part} could be in any of {listed(candidates)}. {remedy}.")
    return candidates[0]


def _refuse_unused(source: str, shape: Shape, columns: dict[str, str], candidates: Columns) -> None:
    unused = [name for part in candidates if part not in columns for name in candidates[part]]
    if unused:
        used = [columns[part] for part in shape.required]
        raise UserError(
            f"{source}: the conversation could be in {listed(used)} or in {listed(unused)}, which do not go together. "
            f"Choose with {_MAIN_OPTIONS}."
        )


def _is_decoded(records: Sequence[Record], part: str, column: str, shape: Shape, named: Columns) -> bool:
    """Decided for the whole column, so that one prompt which imitates a conversation cannot forge its roles."""
    if part in _ALWAYS_DECODED:
        return True
    if part in named or part not in shape.parts:
        return False
    written = []
    plain = []
    for record in records:
        cell = record.cells.get(column)
        if is_written_conversation(cell, speaker_of(part)):
            written.append(record.place)
        elif isinstance(cell, str):
            plain.append(record.place)
    if written and plain:
        raise UserError(
            f"{written[0]}: {shown(column)} holds a written-out conversation here, but plain text at "
            f"{plain[0]}. Name the column with --messages-column to read the turns, or with --{part}-column "
            "to take every cell as typed."
        )
    return bool(written)


def refuse_single_messages(source: str, records: Sequence[Record]) -> None:
    """Read as rows, the turns of one conversation would each lose the others."""
    roles: set[str | None] = set()
    for record in records:
        cells = [cell for name, cell in record.cells.items() if usual_part(name) in (*MAIN_PARTS, "input", "chosen")]
        if any(isinstance(cell, list) or is_written_conversation(cell) for cell in cells):
            return
        fields = cells[0] if cells and isinstance(cells[0], dict) else record.cells
        speakers = [str(value) for key, value in fields.items() if plain_name(key) in ROLE_KEYS]
        roles.update(ROLE_ALIASES.get(speaker.strip().lower()) for speaker in speakers)
    if {"user", "assistant"} <= roles:
        raise UserError(
            f"{source} has one message in each row, and a row must be a whole conversation. Gather each "
            "conversation's messages in one list, or pass --text-column to read every message alone."
        )


def refuse_unread_text(
    source: str, records: Sequence[Record], others: Sequence[str], unread_parts: Sequence[str], options: DataOptions
) -> None:
    """Refuse any of the other columns that seems to hold a part for which no column was found."""
    if options.text_column:
        return
    for name in others:
        part = _likely_part(name, records)
        if part in unread_parts and options.column_of(part) is None:
            raise UserError(
                f"{source}: {shown(name)} looks like text of the conversation, and would not reach the model. "
                f"Pass --{part}-column {shown(name)} to read it, or --{part}-column '' to leave it out."
            )


def _likely_part(name: str, records: Sequence[Record]) -> str:
    path = name.split(".")  # pandas' json_normalize spreads a message over columns such as response.content
    if len(path) > 1 and path[-1] in _TEXT_FIELDS:
        outer = usual_part(path[0])
        if outer == "system":
            return "system"
        if outer in ("response", "chosen"):
            return "response"
    is_like_context = _LIKE_CONTEXT.search(name.lower()) and not usual_part(name)
    if is_like_context and any(_is_prose(record.cells.get(name)) for record in records):
        return "context"
    return ""


def _is_prose(cell: Any) -> bool:
    if isinstance(cell, list):
        return any(map(_is_prose, cell))
    return isinstance(cell, str) and len(_WORD.findall(cell)) >= _CONTEXT_WORDS
