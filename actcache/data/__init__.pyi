from .apis.api import ROLE_ALIASES as ROLE_ALIASES
from .contexts import (
    AFTER_TURNS as AFTER_TURNS,
    ALONE as ALONE,
    CONTEXT as CONTEXT,
    CONTEXT_TOKENS as CONTEXT_TOKENS,
    IN_LONG_TURN as IN_LONG_TURN,
    PLACEMENTS as PLACEMENTS,
    ROWS_PER_CALIBRATION_CONTEXT as ROWS_PER_CALIBRATION_CONTEXT,
    ROWS_PER_TEST_CONTEXT as ROWS_PER_TEST_CONTEXT,
    Contexts as Contexts,
    Ruler as Ruler,
    as_source as as_source,
    clear_of_our_columns as clear_of_our_columns,
    contexts_for as contexts_for,
    is_placed_copy as is_placed_copy,
    place as place,
)
from .labels import labels_of as labels_of
from .options import DataOptions as DataOptions, data_options as data_options
from .reading import read_row as read_row, read_rows as read_rows
from .row import (
    SAMPLE_CALL as SAMPLE_CALL,
    SAMPLE_RESULT as SAMPLE_RESULT,
    Message as Message,
    Row as Row,
    Span as Span,
    ToolCall as ToolCall,
    conversation_digest as conversation_digest,
    digest_of as digest_of,
    has_reply as has_reply,
    prompt_of as prompt_of,
)
from .sheets import (
    AS_WRITTEN as AS_WRITTEN,
    ROLE_HEADER as ROLE_HEADER,
    AsWritten as AsWritten,
    SheetRow as SheetRow,
    control_ids as control_ids,
    conversation_text as conversation_text,
    escaped as escaped,
    sheet_of as sheet_of,
)
