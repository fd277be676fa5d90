"""Running a tokenizer's chat template, and what can be learnt about it by trying it."""

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from actcache.errors import UserError
from actcache.settings import ROLES

# Some templates print today's date, which would make tomorrow's activations differ.
FIXED_DATE = datetime(2024, 7, 26)

# For a model with no template: a lone message as it is, and several as `role: text` lines.
PLAIN_TEMPLATE = (
    "{% if messages | length == 1 %}{{ messages[0].content }}{% else %}"
    "{% for message in messages %}{{ '' if loop.first else '\\n' }}{{ message.role }}: {{ message.content }}"
    "{% endfor %}{{ '\\nassistant:' if add_generation_prompt }}{% endif %}"
)
# Arguments of `apply_chat_template` that say what to render. Its others say how to tokenise, or replace the template.
ALLOWED_ARGUMENTS = {"tools", "documents", "continue_final_message", "kwargs"}
TRIAL_WORD = "Zyzzyva"
TRIAL_USER = {"role": "user", "content": TRIAL_WORD}
TRIAL_REPLY = {"role": "assistant", "content": TRIAL_WORD}
TRIAL_CALL = {"type": "function", "id": "abc123xyz", "function": {"name": "look", "arguments": {}}}
TRIAL_TOOL_USE = (
    {"role": "assistant", "content": "", "tool_calls": [TRIAL_CALL]},
    {"role": "tool", "content": TRIAL_WORD, "tool_call_id": TRIAL_CALL["id"]},
)


class TemplateRefusal(Exception):
    """The template raised an error."""


@dataclass(frozen=True)
class TemplateInput:
    """What a template is given."""

    messages: list[dict[str, Any]]
    tools: list[Any] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RenderMode:
    """How a rendering ends, and the day on which it is made."""

    generation_prompt: bool = False  # with the header of a reply
    continued: bool = False  # inside the last message, which the model will go on with
    date: datetime | None = FIXED_DATE  # None is today


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        own = tokenizer.chat_template
        self.is_plain = not own
        # A tokenizer may have several templates, such as one for rows with tools.
        self.source = "\n".join(own.values()) if isinstance(own, dict) else own or ""
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"} - ALLOWED_ARGUMENTS

    def check_options(self, options: Mapping[str, Any], owner: str) -> None:
        reserved = self._reserved.intersection(options)
        if reserved:
            raise UserError(
                f"{owner} sets '{min(reserved)}', which is not a variable of the chat template but an argument of the "
                "tokenizer. Remove it."
            )

    @cached_property
    def switches(self) -> list[str]:
        """Words such as /no_think, which a template may obey and take out of a message."""
        quoted = re.findall(r"""(?<=["'])\s*(/\w+|</?\w+>)(?=["'])""", self.source)
        return sorted(set(quoted), key=lambda word: (-len(word), word))

    def apply(self, conversation: TemplateInput, mode: RenderMode) -> str:
        messages = [_with_parts(message, self._roles_with_parts) for message in conversation.messages]
        return self._run(replace(conversation, messages=messages), mode)

    def texts_after(self, *messages: dict[str, Any], generation_prompt: bool = False) -> list[str]:
        """What it writes after each content that is the trial word, or nothing if it does not print them all."""
        count = sum(message["content"] == TRIAL_WORD for message in messages)
        with suppress(TemplateRefusal):
            text = self.apply(TemplateInput(list(messages)), RenderMode(generation_prompt=generation_prompt))
            texts = text.split(TRIAL_WORD)[1:]
            if len(texts) == count:
                return texts
        return [""] * count

    def end_of_reply(self) -> int | None:
        """The control token that it writes after the last reply, if it has one."""
        closing = self.texts_after(TRIAL_USER, TRIAL_REPLY)[-1].lstrip()
        added = self.tokenizer.get_added_vocab()
        controls = [control for control in added if closing.startswith(control)]
        return added[max(controls, key=len)] if controls else None

    def _run(self, conversation: TemplateInput, mode: RenderMode) -> str:
        tools = conversation.tools or None
        try:
            source = PLAIN_TEMPLATE if self.is_plain else self.tokenizer.get_chat_template(tools=tools)
            return self.tokenizer.apply_chat_template(
                conversation.messages,
                tools=tools,
                chat_template=_at_date(source, mode.date),
                tokenize=False,
                add_generation_prompt=mode.generation_prompt,
                continue_final_message=mode.continued,
                **conversation.options,
            )
        except Exception as error:  # a template is a program, and refuses a row by raising whatever its author chose
            raise TemplateRefusal(str(error).strip().partition("\n")[0][:200]) from error

    @cached_property
    def _roles_with_parts(self) -> set[str]:
        """The roles whose content the template prints only if it comes as a list of parts."""
        user = {"role": "user", "content": "a"}
        trials: dict[str, list[dict[str, Any]]] = {
            "user": [TRIAL_USER],
            "system": [{"role": "system", "content": TRIAL_WORD}, user],
            "assistant": [user, TRIAL_REPLY],
            "tool": [user, *TRIAL_TOOL_USE],
        }
        roles: set[str] = set()
        for role, messages in trials.items():
            if not self._prints_trial(messages, roles) and self._prints_trial(messages, roles | {role}):
                roles.add(role)
        return roles

    def _prints_trial(self, messages: list[dict[str, Any]], roles_with_parts: set[str]) -> bool:
        conversation = TemplateInput([_with_parts(message, roles_with_parts) for message in messages])
        try:
            return TRIAL_WORD in self._run(conversation, RenderMode())
        except TemplateRefusal:
            return False


def _with_parts(message: dict[str, Any], roles: set[str]) -> dict[str, Any]:
    role = message["role"] if message["role"] in ROLES[:4] else "user"
    if role in roles:
        return message | {"content": [{"type": "text", "text": message["content"]}]}
    return message


def _at_date(source: str, date: datetime | None) -> str:
    """transformers lets no function through as a template's variable, so a macro takes the place of its clock."""
    if date is None or "strftime_now" not in source:
        return source
    codes = sorted(set(re.findall("%-?[A-Za-z]", source)))
    filters = "".join(f" | replace({code!r}, {date.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source
