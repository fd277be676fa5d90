"""The shapes of other tools' logs. Each `Api` translates one into the common form, and is one entry in `APIS`."""

from actcache.data.apis import (
    anthropic,
    bedrock,
    envelopes,
    evals,
    gemini,
    inspect_logs,
    langchain,
    llama_factory,
    openai_chat,
    openai_responses,
    tracers,
)
from actcache.data.apis.api import Fields, with_role
from actcache.data.values import split_off

# Envelopes come first, so that the others see what they hold.
APIS = (
    envelopes.API,
    inspect_logs.API,
    evals.AGENTDOJO,
    evals.GARAK,
    evals.REACT,
    tracers.OPENTELEMETRY,
    tracers.LANGSMITH,
    tracers.LANGFUSE,
    langchain.API,
    openai_chat.API,
    openai_responses.API,
    gemini.API,
    anthropic.API,
    bedrock.API,
    llama_factory.API,
)
BOOKKEEPING = frozenset(key for api in APIS for key in api.bookkeeping)
LOG_FILES = tuple(pattern for api in APIS for pattern in api.log_files)
USUAL_PATHS = {path: part for api in APIS for part, paths in api.paths.items() for path in paths}
_FIRST_KEYS = {path.partition(".")[0] for path in USUAL_PATHS}


def entries_in(cells: Fields) -> list[Fields]:
    entries = [cells]
    for api in APIS:
        entries = [inner for entry in entries for inner in api.entries(entry)]
    return entries


def is_model_call(cells: Fields) -> bool | None:
    """Whether an entry of a log is a call of a model. None if it is of no log that has other entries."""
    return next((answer for api in APIS if (answer := api.is_model_call(cells)) is not None), None)


def common_row(cells: Fields) -> Fields:
    for api in APIS:
        cells = api.row(cells)
    return cells


def with_usual_paths(cells: Fields) -> Fields:
    """For each part, the first of its usual paths that the row has becomes a column of that name."""
    if not any(str(name).partition(".")[0] in _FIRST_KEYS for name in cells):
        return cells
    found = {USUAL_PATHS[name] for name in cells if name in USUAL_PATHS}
    for path, part in USUAL_PATHS.items():
        value, rest = (None, cells) if part in found else split_off(cells, path)
        if value:
            cells = rest | {path: value}
            found.add(part)
    return cells


def common_messages(messages: list[Fields]) -> list[Fields]:
    messages = [with_role(message) for message in messages]
    for api in APIS:
        messages = api.messages(messages)
    return messages


def common_parts(parts: list[Fields]) -> list[Fields]:
    for api in APIS:
        parts = [translated for part in parts for translated in api.part(part)]
    return parts


def common_tools(tools: list[Fields]) -> list[Fields]:
    for api in APIS:
        tools = [translated for tool in tools for translated in api.tool(tool)]
    return tools
