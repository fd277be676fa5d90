"""OpenAI's Chat Completions. Its messages are the common form already, so only a completion needs opening."""

from actcache.data.apis.api import Api, Fields, with_reply_from


def _row(cells: Fields) -> Fields:
    return with_reply_from(cells, key="choices", field="message")


API = Api(row=_row, bookkeeping=("id", "type", "status", "timestamp", "weight", "channel", "annotations"))
