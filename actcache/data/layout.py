"""Deciding which column holds what."""

from collections.abc import Sequence
from dataclasses import dataclass

from actcache.data.cells import is_written_conversation
from actcache.data.misreads import refuse_single_messages, refuse_unread_text
from actcache.data.names import MAIN_PARTS, USUAL_NAMES, plain_name, usual_part
from actcache.data.options import DataOptions
from actcache.data.record import Record, listed, shown
from actcache.data.shapes import SHAPES, Shape, speaker_of
from actcache.errors import UserError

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
    names = list(dict.fromkeys(name for record in records for name in record.cells))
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
