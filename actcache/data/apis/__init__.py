"""The shapes of other tools' logs. Each module translates one into the common form, and is one entry in `APIS`."""

from actcache.data.apis import (
    agentdojo,
    anthropic,
    batches,
    gemini,
    inspect_logs,
    llama_factory,
    openai_chat,
    openai_responses,
)
from actcache.data.apis.api import Fields

# Envelopes come first, so that the others see what they hold.
APIS = (
    batches.API,
    inspect_logs.API,
    agentdojo.API,
    openai_chat.API,
    openai_responses.API,
    gemini.API,
    anthropic.API,
    llama_factory.API,
)
BOOKKEEPING = frozenset(key for api in APIS for key in api.bookkeeping)
LOG_FILES = tuple(pattern for api in APIS for pattern in api.log_files)


def common_row(cells: Fields) -> Fields:
    for api in APIS:
        cells = api.row(cells)
    return cells


def common_messages(messages: list[Fields]) -> list[Fields]:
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
