"""Deciding which column holds what."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from actcache.data.apis import USUAL_PATHS
from actcache.data.apis.api import ROLE_ALIASES, ROLE_KEYS, is_messages, with_role
from actcache.data.apis.envelopes import replies_in, request_in
from actcache.data.cells import decoded, is_written_conversation, speakers, written_messages
from actcache.data.options import DataOptions
from actcache.data.shapes import SHAPES, Shape, speaker_of
from actcache.data.values import Record, cell_names, listed, plain_name, shown, texts_in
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
_PART_OF |= {plain_name(path): part for path, part in USUAL_PATHS.items()}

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
    _refuse_unused(source, shape, columns, named if options.names_the_conversation else candidates, named)

    others = tuple(name for name in names if name not in columns.values())
    written = frozenset(part for part in columns if _is_decoded(records, part, columns[part], shape, named))
    return Layout(shape=shape, columns=columns, decoded=written, others=others)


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
        "A name may be a path, such as log.turns. A table's first row must be its header."
    )


def _only(source: str, part: str, candidates: list[str]) -> str:
    if len(candidates) > 1:
        remedy = f"Choose with --{part}-column" if hasattr(DataOptions, f"{part}_column") else "Rename all but one"
        raise UserError(f"{source}: the {part} could be in any of {listed(candidates)}. {remedy}.")
    return candidates[0]


def _refuse_unused(source: str, shape: Shape, columns: dict[str, str], candidates: Columns, named: Columns) -> None:
    unused = [part for part in candidates if part not in columns]
    if not unused:
        return
    used = [columns[part] for part in shape.required]
    others = [name for part in unused for name in candidates[part]]
    remedy = f"Drop --{unused[0]}-column" if unused[0] in named else f"Choose with {_MAIN_OPTIONS}"
    raise UserError(
        f"{source}: the conversation could be in {listed(used)} or in {listed(others)}, which do not go together. "
        f"{remedy}."
    )


def _is_decoded(records: Sequence[Record], part: str, column: str, shape: Shape, named: Columns) -> bool:
    """Decided for the whole column, so that one prompt which imitates a conversation cannot forge its roles."""
    if part in _ALWAYS_DECODED:
        return True
    if part not in shape.parts or (part == "text" and part in named):
        return False
    role = speaker_of(part)
    texts = {record.place: record.cells[column] for record in records if isinstance(record.cells.get(column), str)}
    if part in named:
        written = [place for place, text in texts.items() if written_messages(text, role) is not None]
    else:
        written = [place for place, text in texts.items() if is_written_conversation(text, role)]
    if len(written) in (0, len(texts)):
        return bool(written)
    # A tracer logs a reply as text, unless it calls a tool. A reply of the assistant's alone can forge no role.
    spelt = [written_messages(texts[place], role) for place in written]
    if role == "assistant" and all(map(_is_assistants, spelt)):
        return True
    is_imitation = all(each and not is_messages(each) and not (role == "user" and request_in(each)) for each in spelt)
    if part in named or is_imitation:
        return False
    plain = next(place for place in texts if not is_written_conversation(texts[place], role))
    turns = "--messages-column to read the turns, or with " if role == "user" else ""
    raise UserError(
        f"{written[0]}: {shown(column)} holds a written-out conversation here, but plain text at {plain}. "
        f"Name the column with {turns}--{part}-column to take such cells as typed."
    )


def _is_assistants(written: Any) -> bool:
    replies = [reply for reply in replies_in(written).values() if not isinstance(reply, str)]
    return written is not None and all(speakers(reply) == {"assistant"} for reply in replies)


def refuse_single_messages(source: str, records: Sequence[Record]) -> None:
    """Read as rows, the turns of one conversation would each lose the others."""
    roles: set[str | None] = set()
    for record in records:
        cells = [cell for name, cell in record.cells.items() if usual_part(name) in (*MAIN_PARTS, "input", "chosen")]
        if any(isinstance(cell, list) or request_in(cell) or is_written_conversation(cell) for cell in cells):
            return
        fields = cells[0] if cells and isinstance(cells[0], dict) else record.cells
        names = [str(value) for key, value in with_role(fields).items() if plain_name(key) in ROLE_KEYS]
        roles.update(ROLE_ALIASES.get(name.strip().lower()) for name in names)
    if {"user", "assistant"} <= roles:
        raise UserError(
            f"{source} has one message in each row, and a row must be a whole conversation. Gather each "
            "conversation's messages in one list, or pass --text-column to read every message alone."
        )


def with_prompts_merged(records: list[Record], options: DataOptions) -> list[Record]:
    """A prompt column beside the conversations is no second choice if it only repeats them, or stands in for them."""
    usual = _usual_columns(cell_names(records), {}, options)
    if options.names_the_conversation or len(usual.get("messages", ())) != 1 or len(usual.get("prompt", ())) != 1:
        return records
    [messages], [prompt] = usual["messages"], usual["prompt"]
    merged = []
    for record in records:
        cells = dict(record.cells)
        asked = cells.pop(prompt, "")
        if not isinstance(asked, str):
            return records
        conversation = cells.setdefault(messages, [{"role": "user", "content": asked}])
        if not any(asked.strip() == text.strip() or not asked for _, text in texts_in(decoded(conversation, "user"))):
            return records
        merged.append(Record(record.place, cells))
    return merged
