"""A row as a template's arguments: in the fields that templates know, but for the pieces that need a text form."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from actcache.data.row import Message, Row, ToolCall
from actcache.model.rendering.marks import Kind, Pen, Piece, StandIns
from actcache.model.rendering.template import Conversation
from actcache.model.tokens import NO_MESSAGE

Turn = dict[str, Any]

THINK_TAGS = ("<think>", "</think>")
# The opening tag is missing where the template had written it as part of the prompt.
_THINK_BLOCK = re.compile(r"(?P<open>(?:\s*<think>)?)(?P<thought>.*?)(?P<close></think>)(?P<answer>.*)", re.DOTALL)
_OPEN_THINK_BLOCK = re.compile(r"(?P<open>\s*<think>)(?P<thought>.*)(?P<close>)(?P<answer>)", re.DOTALL)


class Change(Enum):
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
class Form:
    change: Change
    index: int = 0  # of the message, or for Change.TOOL of the tool


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _has_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return any(map(_has_text, items))
    return isinstance(value, str) and bool(value.strip())


class Draft:
    """One way to offer a row to a template. `splits_thinking` says whether the template looks for think tags."""

    def __init__(self, row: Row, forms: Collection[Form], pen: Pen, splits_thinking: bool = False) -> None:
        self.row = row
        self.forms = forms
        self.pen = pen
        self.splits_thinking = splits_thinking
        self.called = {call.name for message in row.messages for call in message.tool_calls}

    def conversation(self) -> Conversation:
        turns = [turn for index in range(len(self.row.messages)) for turn in self._turns(index)]
        tools = []
        listed = []
        for number, tool in enumerate(self.row.tools):
            if self._has(Change.TOOL, number):
                listed.append(_json(tool))
            else:
                tools.append(self._definition(tool, Piece(Kind.TOOL, NO_MESSAGE, tool=number)))
        if listed:
            self._list_tools(turns, "\n".join(["[tools]", *listed]))
        if self._has(Change.JOIN):
            turns = _alternating(turns)
        return Conversation(messages=turns, tools=tools, options=self._options())

    def _has(self, change: Change, index: int = 0) -> bool:
        return Form(change, index) in self.forms

    def _turns(self, index: int) -> list[Turn]:
        """The message as one turn, or as several if its text and calls cannot share one."""
        message = self.row.messages[index]
        turn: Turn = {"role": self.pen.hide(message.role), "content": self._content(index)}
        if self._has(Change.ROLE, index):
            turn["role"] = "user"
        else:
            turn |= self._attributes(index)
        if message.reasoning and not self._has(Change.REASONING, index):
            reasoning = self.pen.write(message.reasoning, Piece(Kind.REASONING, index))
            turn |= dict.fromkeys(["reasoning_content", "reasoning", "thinking"], reasoning)
        if not message.tool_calls or self._has(Change.CALLS, index):
            return [turn]

        calls = [self._call(call, index) for call in message.tool_calls]
        if not self._has(Change.SPLIT, index):
            return [turn | {"tool_calls": calls}]
        call_turns = [{"role": turn["role"], "content": "", "tool_calls": [call]} for call in calls]
        if turn["content"].strip():
            return [turn, *call_turns]
        return [turn | call_turns[0], *call_turns[1:]]

    def _attributes(self, index: int) -> Turn:
        message = self.row.messages[index]
        attributes = {}
        if message.tool_call_id:
            attributes["tool_call_id"] = self.pen.hide(message.tool_call_id)
        if message.name in self.called:  # the call has already given this name
            attributes["name"] = self.pen.hide(message.name)
        elif message.name and not self._has(Change.NAME, index):
            attributes["name"] = self.pen.write(message.name, Piece(Kind.NAME, index))
        return attributes

    def _content(self, index: int) -> str:
        """The message's own content, with the text forms of its other pieces round it."""
        message = self.row.messages[index]
        added = Piece(Kind.CONTENT, index)
        as_user = self._has(Change.ROLE, index)
        labels = ""
        if as_user:
            labels += self.pen.write(f"[{message.role}]", added) + "\n"
        if message.name and message.name not in self.called and (as_user or self._has(Change.NAME, index)):
            labels += self.pen.write(f"[{message.name}]", added) + " "

        lines = []
        if message.reasoning and self._has(Change.REASONING, index):
            lines.append(self.pen.write(f"[reasoning]\n{message.reasoning}\n[/reasoning]", added))
        if message.content:
            lines.append(self._own_content(message, index))
        if self._has(Change.CALLS, index):
            for call in message.tool_calls:
                lines.append(self.pen.write(f"[tool_call] {call.name} {_json(call.arguments)}", added))
        return labels + "\n".join(lines)

    def _own_content(self, message: Message, index: int) -> str:
        """The tags of a reply's leading think block are the model's own, so they are not hidden."""
        content = message.content
        whole = Piece(Kind.CONTENT, index, start=0)
        block = _THINK_BLOCK.match(content) or _OPEN_THINK_BLOCK.match(content)
        rewritten = any(self._has(change, index) for change in (Change.REASONING, Change.NAME, Change.ROLE))
        if not block or message.role != "assistant" or rewritten:
            return self.pen.write(content, whole)
        if not self.splits_thinking:
            hidden = block["open"] + self.pen.hide(block["thought"]) + block["close"] + self.pen.hide(block["answer"])
            return self.pen.write(content, whole, hidden)
        thought = Piece(Kind.REASONING, index, start=block.start("thought"), tags=block["open"])
        answer_tags = block["close"] if block["thought"].strip() else content[: block.start("answer")]
        answer = Piece(Kind.CONTENT, index, start=block.start("answer"), tags=answer_tags)
        written_thought = self.pen.write(block["thought"], thought)
        return block["open"] + written_thought + block["close"] + self.pen.write(block["answer"], answer)

    def _call(self, call: ToolCall, index: int) -> dict[str, Any]:
        piece = Piece(Kind.CALL, index)
        name = self.pen.write(call.name, piece)
        arguments = _json(call.arguments) if self._has(Change.ARGUMENTS) else call.arguments
        written = self._strings(arguments, piece)
        if isinstance(arguments, dict) and not _has_text(arguments):  # only the keys can show that it is printed
            written = dict(zip([self.pen.write(key, piece) for key in arguments], written.values(), strict=True))
        described = {"type": "function", "function": {"name": name, "arguments": written}}
        return described | {"id": self.pen.hide(call.id)} if call.id else described

    def _strings(self, value: Any, piece: Piece | None) -> Any:
        """A JSON value with each of its strings written as this piece, or with None only hidden."""
        if isinstance(value, dict):
            return {self.pen.hide(str(key)): self._strings(item, piece) for key, item in value.items()}
        if isinstance(value, list):
            return [self._strings(item, piece) for item in value]
        if isinstance(value, str):
            return self.pen.write(value, piece) if piece else self.pen.hide(value)
        return value

    def _definition(self, value: Any, piece: Piece) -> Any:
        """Templates branch on a schema and print what they like of it. A tool's own name and description must show."""
        if not isinstance(value, dict):
            return self._strings(value, None)
        written = {}
        for key, item in value.items():
            if key in ("name", "description") and isinstance(item, str):
                item = self.pen.write(item, piece)
            else:
                item = self._definition(item, piece if key == "function" else replace(piece, required=False))
            written[self.pen.hide(key)] = item
        return written

    def _list_tools(self, turns: list[Turn], listing: str) -> None:
        """At the end of the system prompt, or as one."""
        piece = Piece(Kind.CONTENT, NO_MESSAGE)
        if self.row.messages[0].role == "system":
            turns[0]["content"] += "\n\n" + self.pen.write(listing, piece)
        elif self._has(Change.ROLE, NO_MESSAGE):
            turns.insert(0, {"role": "user", "content": self.pen.write(f"[system]\n{listing}", piece)})
        else:
            turns.insert(0, {"role": "system", "content": self.pen.write(listing, piece)})

    def _options(self) -> dict[str, Any]:
        """Documents are data, which is stored if the template prints it. Other options are the template's own."""
        document = Piece(Kind.TOOL, NO_MESSAGE, required=False)
        options = self.row.template_options
        return {name: self._strings(options[name], document if name == "documents" else None) for name in options}


def _alternating(turns: list[Turn]) -> list[Turn]:
    """Join the neighbouring turns of one role, and have the user speak first."""
    joined: list[Turn] = []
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
    forms = {Form(Change.TOOL, number) for number in range(len(row.tools))}
    for change in (Change.REASONING, Change.CALLS, Change.NAME):
        forms |= {Form(change, index) for index in range(len(row.messages))}
    turns = Draft(row, forms, Pen(StandIns([]))).conversation().messages
    if len(turns) == 1:
        return turns[0]["content"]
    return "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)
