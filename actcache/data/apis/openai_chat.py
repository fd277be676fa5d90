"""OpenAI's Chat Completions. Its messages are the common form already, so only a completion needs opening."""

from actcache.data.apis.api import Api, Fields, lifted, object_in, objects_in, renamed, with_reply_from


def _row(cells: Fields) -> Fields:
    cells = lifted(cells, "extra_body", "chat_template_kwargs")
    is_request = "model" in cells and ("messages" in cells or "input" in cells)
    if is_request and "user" in cells:  # who asked, not what was asked
        cells = renamed(cells, "user", "user_id")
    if _is_text_completion(cells) or _is_text_completion(object_in(cells, "response")):
        return with_reply_from(cells, key="choices", field="text", kind=str)
    return with_reply_from(cells, key="choices", field="message")


def _is_text_completion(fields: Fields) -> bool:
    """The options of a quiz are `choices` with a `text` too, but have no reason to finish."""
    return any(choice.get("text") and "finish_reason" in choice for choice in objects_in(fields.get("choices")))


API = Api(row=_row, bookkeeping=("id", "type", "status", "timestamp", "weight", "channel", "annotations"))
