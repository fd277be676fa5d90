"""A row as a template's arguments, and the fewest text forms with which a template that refused it prints it all."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from actcache.data.row import Message, Row, ToolCall
from actcache.model.rendering.pieces import (
    LocatedPiece,
    MarkingWriter,
    PieceKind,
    PieceWriter,
    RowPiece,
    StandIns,
    locate,
)
from actcache.model.rendering.template import ChatTemplate, RenderMode, TemplateInput, TemplateRefusal
from actcache.model.tokens import NO_MESSAGE

ChatTurn = dict[str, Any]

THINK_TAGS = ("<think>", "</think>")
# The opening tag is missing where the template had written it as part of the prompt.
_THINK_BLOCK = re.compile(r"(?P<open>(?:\s*<think>)?)(?P<thought>.*?)(?P<close></think>)(?P<answer>.*)", re.DOTALL)
_OPEN_THINK_BLOCK = re.compile(r"(?P<open>\s*<think>)(?P<thought>.*)(?P<close>)(?P<answer>)", re.DOTALL)


class FormKind(Enum):
    """The ways to depart from a template's usual fields. The values are shown to users."""

    ARGUMENTS = "arguments as a JSON string"  # which is the native form for some templates
    TOOL = "tool definitions as text"
    REASONING = "reasoning as text"
    CALLS = "tool calls as text"
    NAME = "speakers' names as text"
    SPLIT = "calls in turns of their own"
    ROLE = "other roles as user turns"
    JOIN = "turns joined to alternate"


@dataclass(frozen=True)
class TextForm:
    kind: FormKind
    index: int = 0  # of the message, or for FormKind.TOOL of the tool


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _has_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return any(map(_has_text, items))
    return isinstance(value, str) and bool(value.strip())


class InputBuilder:
    """One way to offer a row to a template. `splits_thinking` says whether the template looks for think tags."""

    def __init__(
        self, row: Row, forms: Collection[TextForm], writer: PieceWriter, splits_thinking: bool = False
    ) -> None:
        self.row = row
        self.forms = forms
        self.writer = writer
        self.splits_thinking = splits_thinking
        self.called = {call.name for message in row.messages for call in message.tool_calls}

    def conversation(self) -> TemplateInput:
        turns = [turn for index in range(len(self.row.messages)) for turn in self._turns(index)]
        tools = []
        listed = []
        for number, tool in enumerate(self.row.tools):
            if self._has(FormKind.TOOL, number):
                listed.append(_json(tool))
            else:
                tools.append(self._definition(tool, RowPiece(PieceKind.TOOL, NO_MESSAGE, tool=number)))
        if listed:
            self._list_tools(turns, "\n".join(["[tools]", *listed]))
        if self._has(FormKind.JOIN):
            turns = _alternating(turns)
        return TemplateInput(messages=turns, tools=tools, options=self._options())

    def _has(self, kind: FormKind, index: int = 0) -> bool:
        return bool(self.forms) and TextForm(kind, index) in self.forms

    def _turns(self, index: int) -> list[ChatTurn]:
        """The message as one turn, or as several if its text and calls cannot share one."""
        message = self.row.messages[index]
        turn: ChatTurn = {"role": self.writer.hide(message.role), "content": self._content(index)}
        if self._has(FormKind.ROLE, index):
            turn["role"] = "user"
        else:
            turn |= self._attributes(index)
        if message.reasoning and not self._has(FormKind.REASONING, index):
            reasoning = self.writer.write(message.reasoning, RowPiece(PieceKind.REASONING, index))
            turn |= dict.fromkeys(["reasoning_content", "reasoning", "thinking"], reasoning)
        if not message.tool_calls or self._has(FormKind.CALLS, index):
            return [turn]

        calls = [self._call(call, index) for call in message.tool_calls]
        if not self._has(FormKind.SPLIT, index):
            return [turn | {"tool_calls": calls}]
        call_turns = [{"role": turn["role"], "content": "", "tool_calls": [call]} for call in calls]
        if turn["content"].strip():
            return [turn, *call_turns]
        return [turn | call_turns[0], *call_turns[1:]]

    def _attributes(self, index: int) -> ChatTurn:
        message = self.row.messages[index]
        attributes = {}
        if message.tool_call_id:
            attributes["tool_call_id"] = self.writer.hide(message.tool_call_id)
        if message.name in self.called:  # the call has already given this name
            attributes["name"] = self.writer.hide(message.name)
        elif message.name and not self._has(FormKind.NAME, index):
            attributes["name"] = self.writer.write(message.name, RowPiece(PieceKind.NAME, index))
        return attributes

    def _content(self, index: int) -> str:
        """The message's own content, with the text forms of its other pieces round it."""
        message = self.row.messages[index]
        added = RowPiece(PieceKind.CONTENT, index)
        as_user = self._has(FormKind.ROLE, index)
        labels = ""
        if as_user:
            labels += self.writer.write(f"[{message.role}]", added) + "\n"
        if message.name and message.name not in self.called and (as_user or self._has(FormKind.NAME, index)):
            labels += self.writer.write(f"[{message.name}]", added) + " "

        lines = []
        if message.reasoning and self._has(FormKind.REASONING, index):
            lines.append(self.writer.write(f"[reasoning]\n{message.reasoning}\n[/reasoning]", added))
        if message.content:
            lines.append(self._own_content(message, index))
        if self._has(FormKind.CALLS, index):
            for call in message.tool_calls:
                lines.append(self.writer.write(f"[tool_call] {call.name} {_json(call.arguments)}", added))
        return labels + "\n".join(lines)

    def _own_content(self, message: Message, index: int) -> str:
        """The tags of a reply's leading think block are the model's own, so they are not hidden."""
        content = message.content
        whole = RowPiece(PieceKind.CONTENT, index, start=0)
        if message.role != "assistant" or "think>" not in content:
            return self.writer.write(content, whole)
        block = _THINK_BLOCK.match(content) or _OPEN_THINK_BLOCK.match(content)
        rewritten = any(self._has(kind, index) for kind in (FormKind.REASONING, FormKind.NAME, FormKind.ROLE))
        if not block or rewritten:
            return self.writer.write(content, whole)
        if not self.splits_thinking:
            hidden = (
                block["open"] + self.writer.hide(block["thought"]) + block["close"] + self.writer.hide(block["answer"])
            )
            return self.writer.write(content, whole, hidden)
        thought = RowPiece(PieceKind.REASONING, index, start=block.start("thought"), tags=block["open"])
        answer_tags = block["close"] if block["thought"].strip() else content[: block.start("answer")]
        answer = RowPiece(PieceKind.CONTENT, index, start=block.start("answer"), tags=answer_tags)
        written_thought = self.writer.write(block["thought"], thought)
        return block["open"] + written_thought + block["close"] + self.writer.write(block["answer"], answer)

    def _call(self, call: ToolCall, index: int) -> dict[str, Any]:
        piece = RowPiece(PieceKind.CALL, index)
        name = self.writer.write(call.name, piece)
        arguments = _json(call.arguments) if self._has(FormKind.ARGUMENTS) else call.arguments
        written = self._strings(arguments, piece)
        if isinstance(arguments, dict) and not _has_text(arguments):  # only the keys can show that it is printed
            written = dict(zip([self.writer.write(key, piece) for key in arguments], written.values(), strict=True))
        described = {"type": "function", "function": {"name": name, "arguments": written}}
        return described | {"id": self.writer.hide(call.id)} if call.id else described

    def _strings(self, value: Any, piece: RowPiece | None) -> Any:
        """A JSON value with each of its strings written as this piece, or with None only hidden."""
        if isinstance(value, dict):
            return {self.writer.hide(str(key)): self._strings(item, piece) for key, item in value.items()}
        if isinstance(value, list):
            return [self._strings(item, piece) for item in value]
        if isinstance(value, str):
            return self.writer.write(value, piece) if piece else self.writer.hide(value)
        return value

    def _definition(self, value: Any, piece: RowPiece) -> Any:
        """Templates branch on a schema and print what they like of it. A tool's own name and description must show."""
        if not isinstance(value, dict):
            return self._strings(value, None)
        written = {}
        for key, item in value.items():
            if key in ("name", "description") and isinstance(item, str):
                item = self.writer.write(item, piece)
            else:
                item = self._definition(item, piece if key == "function" else replace(piece, required=False))
            written[self.writer.hide(key)] = item
        return written

    def _list_tools(self, turns: list[ChatTurn], listing: str) -> None:
        """At the end of the system prompt, or as one."""
        piece = RowPiece(PieceKind.CONTENT, NO_MESSAGE)
        if self.row.messages[0].role == "system":
            turns[0]["content"] += "\n\n" + self.writer.write(listing, piece)
        elif self._has(FormKind.ROLE, NO_MESSAGE):
            turns.insert(0, {"role": "user", "content": self.writer.write(f"[system]\n{listing}", piece)})
        else:
            turns.insert(0, {"role": "system", "content": self.writer.write(listing, piece)})

    def _options(self) -> dict[str, Any]:
        """Documents are data, which is stored if the template prints it. Other options are the template's own."""
        document = RowPiece(PieceKind.TOOL, NO_MESSAGE, required=False)
        options = self.row.template_options
        return {name: self._strings(options[name], document if name == "documents" else None) for name in options}


def _alternating(turns: list[ChatTurn]) -> list[ChatTurn]:
    """Join the neighbouring turns of one role, and have the user speak first."""
    joined: list[ChatTurn] = []
    for turn in turns:
        only_text = joined and {*joined[-1], *turn} == {"role", "content"}
        if only_text and joined[-1]["role"] == turn["role"]:
            joined[-1]["content"] += "\n\n" + turn["content"]
        else:
            joined.append(turn)
    first = 1 if joined[0]["role"] == "system" else 0
    if first == len(joined) or joined[first]["role"] != "user":
        joined.insert(first, {"role": "user", "content": ""})
    return joined


def transcript(row: Row) -> str:
    """All of a row as plain text: a lone message as it is, and several as `role: text` lines."""
    forms = {TextForm(FormKind.TOOL, number) for number in range(len(row.tools))}
    for kind in (FormKind.REASONING, FormKind.CALLS, FormKind.NAME):
        forms |= {TextForm(kind, index) for index in range(len(row.messages))}
    turns = InputBuilder(row, forms, PieceWriter(StandIns([]))).conversation().messages
    if len(turns) == 1:
        return turns[0]["content"]
    return "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)


Forms = frozenset[TextForm]
Attempt = Callable[[Forms], "RenderedText"]


@dataclass(frozen=True)
class RenderedText:
    """What a template made of a row."""

    text: str
    typed: list[range]  # the control strings in it that came from the data
    located: list[LocatedPiece]
    lost: list[RowPiece]
    forms: Forms


def attempt(template: ChatTemplate, stand_ins: StandIns, row: Row, mode: RenderMode, forms: Forms) -> RenderedText:
    """Run the template on the row in these forms. It may raise a `TemplateRefusal`."""
    splits_thinking = "</think>" in template.source
    hidden = template.apply(InputBuilder(row, forms, PieceWriter(stand_ins), splits_thinking).conversation(), mode)
    text = stand_ins.restore(hidden)

    writer = MarkingWriter(stand_ins)
    marked = ""
    with suppress(TemplateRefusal):  # if it minds the markers, no piece is found
        marked = template.apply(InputBuilder(row, forms, writer, splits_thinking).conversation(), mode)
    located = locate(writer.find(stand_ins.restore(marked)), text, template.switches)
    intact = {place.piece for place in located if place.sources is not None}
    return RenderedText(
        text=text,
        typed=stand_ins.places(hidden),
        located=_owned(located),
        lost=[piece for piece in writer.pieces if piece.required and piece not in intact],
        forms=forms,
    )


def _owned(located: list[LocatedPiece]) -> list[LocatedPiece]:
    """Without the switches, which take up no text, and without a call's name where it heads the tool's result."""
    owned = []
    seen = set()
    for place in located:
        repeats_call = place.piece.kind is PieceKind.CALL and place.piece in seen
        if place.start < place.stop and not repeats_call:
            owned.append(place)
        seen.add(place.piece)
    return owned


def as_served(row: Row, attempt: Attempt) -> RenderedText:
    """The template's own rendering, whatever it leaves out. It may raise a `TemplateRefusal`."""
    try:
        return attempt(frozenset())
    except TemplateRefusal:
        if not any(message.tool_calls for message in row.messages):
            raise
    return attempt(frozenset([TextForm(FormKind.ARGUMENTS)]))


def whole(row: Row, attempt: Attempt) -> RenderedText | None:
    """A rendering that has lost nothing, if there is one.

    A template that raises an error does not say at which piece. So ever more is rewritten until it accepts the row,
    and then each earlier step is taken back if the template can do without it.
    """
    text = _mend(row, attempt, [])
    if text:
        return text
    taken: list[Forms] = []
    for step in _steps(row):
        taken.append(step)
        text = _mend(row, attempt, taken)
        if text:
            break
    else:
        return None
    for step in reversed(taken[:-1]):
        fewer = [other for other in taken if other is not step]
        plainer = _mend(row, attempt, fewer)
        if plainer:
            taken = fewer
            text = plainer
    return text


def _mend(row: Row, attempt: Attempt, steps: Sequence[Forms]) -> RenderedText | None:
    """Start from these steps, and rewrite each piece that gets lost. None if that is refused or does not help."""
    forms: Forms = frozenset().union(*steps)
    while True:
        try:
            text = attempt(forms)
        except TemplateRefusal:
            return None
        if not text.lost:
            return text
        remedies = set()
        for piece in text.lost:
            untried = [form for form in _remedies(piece, row) if form not in forms]
            remedies.update(untried[:1])
        if not remedies:
            return None
        forms |= remedies


def _remedies(piece: RowPiece, row: Row) -> list[TextForm]:
    """What may save a lost piece, mildest first."""
    if piece.kind is PieceKind.TOOL:
        return [TextForm(FormKind.TOOL, piece.tool)]
    if piece.message == NO_MESSAGE:
        return [TextForm(FormKind.ROLE, NO_MESSAGE)]
    message = row.messages[piece.message]
    kinds = {
        PieceKind.REASONING: [FormKind.REASONING],
        PieceKind.NAME: [FormKind.NAME],
        PieceKind.CALL: [FormKind.SPLIT, FormKind.CALLS] if _can_split(message) else [FormKind.CALLS],
        PieceKind.CONTENT: [FormKind.SPLIT, FormKind.CALLS] if message.tool_calls else [],
    }[piece.kind]
    if message.role != "user":
        kinds.append(FormKind.ROLE)
    return [TextForm(kind, piece.message) for kind in kinds]


def _can_split(message: Message) -> bool:
    return len(message.tool_calls) > 1 or bool(message.tool_calls and (message.content or message.reasoning))


def _steps(row: Row) -> list[Forms]:
    """What may make a template accept a row that it refused, mildest first."""

    def where(kind: FormKind, applies: Callable[[Message], object], first: int = 0) -> set[TextForm]:
        indices = range(first, len(row.messages))
        return {TextForm(kind, index) for index in indices if applies(row.messages[index])}

    calls = where(FormKind.CALLS, lambda message: message.tool_calls)
    system_prompt = {TextForm(FormKind.ROLE, NO_MESSAGE)} if row.tools else set()
    if row.messages[0].role == "system":
        system_prompt = {TextForm(FormKind.ROLE, 0)}
    steps = [
        {TextForm(FormKind.ARGUMENTS)} if calls else set(),
        where(FormKind.SPLIT, _can_split),
        where(FormKind.NAME, lambda message: message.name),
        where(FormKind.REASONING, lambda message: message.reasoning),
        where(FormKind.ROLE, lambda message: message.role not in ("system", "user", "assistant", "tool")),
        where(FormKind.ROLE, lambda message: message.role == "system", first=1),
        {TextForm(FormKind.TOOL, number) for number in range(len(row.tools))},
        calls,
        where(FormKind.ROLE, lambda message: message.role == "tool"),
        {TextForm(FormKind.JOIN)},
        system_prompt,
    ]
    return [frozenset(step) for step in steps if step]


def names_of(forms: Forms) -> tuple[str, ...]:
    """The text forms that show in the rendering, as users are told of them."""
    # Calls that are text leave nothing to split.
    hidden = {TextForm(FormKind.SPLIT, form.index) for form in forms if form.kind is FormKind.CALLS}
    shown = {form.kind for form in forms - hidden}
    return tuple(kind.value for kind in FormKind if kind in shown - {FormKind.ARGUMENTS})
