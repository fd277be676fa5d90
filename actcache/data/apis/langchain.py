"""LangChain's messages, which may hold one tool call three times: as its own, as the provider's and in the content."""

from actcache.data.apis.api import Api, Fields, object_in, objects_in, without

_CALL_PARTS = ("tool_use", "tool_call", "function_call")


def _message(message: Fields) -> Fields:
    provided = object_in(message, "additional_kwargs")
    message = {key: provided[key] for key in ("reasoning_content", "refusal") if provided.get(key)} | message
    calls = objects_in(message.get("tool_calls")) + objects_in(message.get("invalid_tool_calls"))
    if not any("args" in call for call in calls):
        return {key: provided[key] for key in ("tool_calls", "function_call") if provided.get(key)} | message
    content = message.get("content")
    if isinstance(content, list):
        content = [part for part in content if not (isinstance(part, dict) and part.get("type") in _CALL_PARTS)]
    return message | {"content": content, "tool_calls": [without(call, "error") for call in calls]}


API = Api(
    messages=lambda messages: [_message(message) for message in messages],
    bookkeeping=(
        "additional_kwargs",
        "response_metadata",
        "usage_metadata",
        "invalid_tool_calls",
        "tool_call_chunks",
        "chunk_position",
        "artifact",
        "extras",
    ),
)
