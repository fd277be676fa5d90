from .labels import labels_of as labels_of
from .options import DataOptions as DataOptions, data_options as data_options
from .reading import read_row as read_row, read_rows as read_rows
from .row import (
    Message as Message,
    Row as Row,
    Span as Span,
    conversation_digest as conversation_digest,
    digest_of as digest_of,
    has_reply as has_reply,
    prompt_of as prompt_of,
)
