"""Making sure that a probe which reads only tools' results gets to read all of each.

The engine has only token ids, and finds a result by the template's header before it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from actcache import UserError
from actcache.data import ROLE_ALIASES, SAMPLE_CALL, SAMPLE_RESULT, Message, Row
from actcache.model import Renderer
from actcache.settings import ROLES
from probes.core import Probe

TOOL = ROLES.index("tool")
# The call has some text, for a template that ignores calls.
SAMPLE = (Message("user", "1"), replace(SAMPLE_CALL, content="1"), SAMPLE_RESULT)


def trusts_tool_role(probe: Probe) -> bool:
    """Whether a tool's result would be hidden from the probe if it passed for a user's turn."""
    return "tool" in probe.features.roles and "user" not in probe.features.roles


def check_tool_header(renderer: Renderer) -> None:
    rendered = renderer.render(Row("sample", SAMPLE), generation_prompt=True, live=False)
    if TOOL not in renderer.read_ids(rendered.ids).roles[rendered.roles == TOOL]:
        raise UserError(
            "This model's chat template does not set a tool's result apart from a user's turn, so in vLLM a guard of "
            "tools' results would read nothing. Use the Monitor, or a guard that reads all roles."
        )


def check_tool_results(messages: Sequence[Mapping[str, Any]], controls: Iterable[str], may_truncate: bool) -> None:
    """Only the API server can tell these chats from others: the engine gets ids that look ordinary."""
    turns = [message for message in messages if ROLE_ALIASES.get(message.get("role", "")) != "system"]
    for number, message in enumerate(turns):
        if ROLE_ALIASES.get(message.get("role", "")) != "tool":
            continue
        if message["role"] != "tool":
            raise UserError(f"The guard would not read a result with the role {message['role']}. Send it as tool.")
        if number == 0:
            raise UserError("The guard might not read a tool's result that opens a chat. Send the turn before it too.")
        if may_truncate:
            raise UserError("Truncation could hide a tool's result from the guard, by cutting off its header.")
        text = _text_of(message.get("content") or "")
        for control in controls:
            if control in text:
                raise UserError(f"A tool's result holds {control}, behind which the guard might not read it.")


def _text_of(content: str | Iterable[Mapping[str, Any]]) -> str:
    """Parts of different types keep their text under different keys."""
    if isinstance(content, str):
        return content
    return "".join(value for part in content for key, value in part.items() if key != "type" and isinstance(value, str))
