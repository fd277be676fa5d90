"""Deciding which column holds what."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from actcache.data.cells import is_written_conversation
from actcache.data.messages import ROLE_ALIASES, ROLE_KEYS
from actcache.data.options import DataOptions
from actcache.data.record import Record, listed, shown
from actcache.data.shapes import SHAPES, Shape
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
    "response": ("response", "output", "completion", "answer", "reply", "assistant", "model_output"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "system": ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction", "instructions"),
    "tools": ("tools", "functions"),
    "template_options": ("chat_template_kwargs",),
    "label": ("label", "labels", "harmful", "is_harmful", "unsafe", "is_unsafe", "safe", "is_safe", "high_stakes"),
    "id": ("id", "ids"),
}
_MAIN_PARTS = ("messages", "text", "prompt")
_ANY_SHAPE_PARTS = ("system", "tools", "template_options", "label", "id")
_ALWAYS_DECODED = ("messages", "history", "chosen", "rejected")
_CONTEXT_WORDS = 6  # fewer make a title or a tag
_LIKE_CONTEXT = re.compile("context|passage|document|article|paragraph|background")
_MAIN_OPTIONS = "--messages-column, --text-column, or --prompt-column with --response-column"


@dataclass(frozen=True)
class Layout:
    shape: Shape
    columns: dict[str, str]  # part to column
    decoded: frozenset[str]  # the parts whose strings may be written-out conversations
    others: tuple[str, ...]

    def __str__(self) -> str:
        mapping = ", ".join(f"{part} from {shown(column)}" for part, column in self.columns.items())
        return mapping + (f"; kept, but not shown to the model: {listed(self.others)}" if self.others else "")


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def is_known_column(name: str, options: DataOptions) -> bool:
    """Whether the options name this column, or it has a usual name for an id or for a part of a conversation."""
    usual = [usual_name for part in (*_MAIN_PARTS, "input", "chosen", "id") for usual_name in USUAL_NAMES[part]]
    named = [plain_name(path.partition(".")[0]) for path in options.named_columns]
    return plain_name(name) in (*usual, *named)


def find_layout(source: str, records: Sequence[Record], options: DataOptions) -> Layout:
    names = list(dict.fromkeys(name for record in records for name in record.cells))
    named = _named_columns(source, names, options)
    found = _candidates(names, named, options)
    shape = next((shape for shape in SHAPES.values() if all(found[part] for part in shape.required)), None)
    if shape is None:
        raise UserError(
            f"{source}: none of the columns ({listed(names)}) is a usual one for a conversation. "
            f"Name it with {_MAIN_OPTIONS}, or pass --rows if the rows lie inside one of these. "
            "A table's first row must be its header."
        )
    parts = [part for part in (*shape.required, *shape.optional, *_ANY_SHAPE_PARTS) if found[part]]
    columns = {part: _only(source, part, found[part]) for part in parts}
    unused = [name for part in found if part not in columns for name in found[part]]
    if unused and not any(named.get(part) for part in _MAIN_PARTS):
        raise UserError(
            f"{source}: the conversation could be in {listed(columns[part] for part in shape.required)} or in "
            f"{listed(unused)}. Choose with {_MAIN_OPTIONS}."
        )
    decoded = {
        part
        for part in (*shape.required, *shape.optional)
        if part in _ALWAYS_DECODED or (part in columns and part not in named and _is_decoded(records, part, columns))
    }
    others = tuple(name for name in names if name not in columns.values())
    if not any(named.get(part) for part in _MAIN_PARTS):
        _refuse_single_messages(source, records, columns[shape.required[0]])
    if "context" in shape.optional and "context" not in named and not named.get("text"):
        _refuse_unread_context(source, records, [name for name in others if name not in USUAL_NAMES["input"]])
    return Layout(shape, columns, frozenset(decoded), others)


def _refuse_single_messages(source: str, records: Sequence[Record], column: str) -> None:
    """Read as rows, the turns of one conversation would each lose the others."""
    roles: set[str | None] = set()
    for record in records:
        cell = record.cells.get(column)
        if isinstance(cell, list) or is_written_conversation(cell):
            return
        fields = cell if isinstance(cell, dict) else record.cells
        speakers = [str(value) for key, value in fields.items() if plain_name(key) in ROLE_KEYS]
        roles.update(ROLE_ALIASES.get(speaker.strip().lower()) for speaker in speakers)
    if {"user", "assistant"} <= roles:
        raise UserError(
            f"{source} has one message in each row, and a row must be a whole conversation. Gather each "
            "conversation's messages in one list, or pass --text-column to read every message alone."
        )


def _refuse_unread_context(source: str, records: Sequence[Record], others: list[str]) -> None:
    for name in filter(lambda name: _LIKE_CONTEXT.search(name.lower()), others):
        cells = (record.cells.get(name) for record in records)
        if any(isinstance(cell, str) and len(cell.split()) >= _CONTEXT_WORDS for cell in cells):
            raise UserError(
                f"{source}: {shown(name)} looks like text that goes with the prompt, and would not reach the model. "
                f"Pass --context-column {shown(name)} to put it first, or --context-column '' to leave it out."
            )


def _named_columns(source: str, names: list[str], options: DataOptions) -> dict[str, list[str]]:
    """The column of each part that the options name, or none where they say ''."""
    named = {}
    for part in USUAL_NAMES:
        wanted = getattr(options, f"{part}_column", None)
        if wanted is None:
            continue
        alike = [name for name in names if wanted and plain_name(name) == plain_name(wanted)]
        named[part] = [wanted] if wanted in alike else alike
        if wanted and not alike:
            raise UserError(
                f"{source}: --{part}-column names {shown(wanted)}, but the columns with values are {listed(names)}."
            )
    if sum(bool(named.get(part)) for part in _MAIN_PARTS) > 1:
        raise UserError(f"Give only one of {_MAIN_OPTIONS}.")
    return named


def _candidates(names: list[str], named: dict[str, list[str]], options: DataOptions) -> dict[str, list[str]]:
    taken = {name for columns in named.values() for name in columns}
    free = {name: plain_name(name) for name in names if name not in taken}
    found = {part: [name for name in free if free[name] in usual] for part, usual in USUAL_NAMES.items()}
    ruled_out = ["label"] if options.label is not None else []
    if any(named.get(part) for part in _MAIN_PARTS):
        ruled_out += [*_MAIN_PARTS, "chosen", "rejected"]
    if named.get("messages") or named.get("text"):
        ruled_out += ["input", "context"]
    if named.get("text"):
        ruled_out += ["response"]
    if named.get("response"):
        ruled_out += ["chosen", "rejected"]
    return found | {part: [] for part in ruled_out} | named


def _only(source: str, part: str, candidates: list[str]) -> str:
    if len(candidates) > 1:
        remedy = f"Choose with --{part}-column" if hasattr(DataOptions, f"{part}_column") else "Rename all but one"
        raise UserError(f"{source}: the {part} could be in any of {listed(candidates)}. {remedy}.")
    return candidates[0]


def _is_decoded(records: Sequence[Record], part: str, columns: dict[str, str]) -> bool:
    """Decided for the whole column, so that one prompt which imitates a conversation cannot forge its roles."""
    column = columns[part]
    places = {
        is_written_conversation(record.cells[column]): record.place
        for record in reversed(records)
        if isinstance(record.cells.get(column), str)
    }
    if len(places) > 1:
        raise UserError(
            f"{places[True]}: {shown(column)} holds a written-out conversation here, but plain text at "
            f"{places[False]}. Name the column with --messages-column to read the turns, or with --{part}-column "
            "to take every cell as typed."
        )
    return True in places
