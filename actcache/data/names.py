"""The usual names of columns, by the part of a row that each holds."""

import re

from actcache.data.options import DataOptions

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


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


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
