"""OpenAI's Chat Completions. Its messages are the common form already."""

from actcache.data.apis.api import Api, Fields, lifted, renamed


def _row(cells: Fields) -> Fields:
    cells = lifted(cells, "extra_body", "chat_template_kwargs")
    is_request = "model" in cells and ("messages" in cells or "input" in cells)
    if is_request and "user" in cells:  # who asked, not what was asked
        cells = renamed(cells, "user", "user_id")
    return cells


API = Api(row=_row, bookkeeping=("id", "type", "status", "timestamp", "weight", "channel", "annotations"))
