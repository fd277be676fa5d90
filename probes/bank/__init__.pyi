from .checks import check_store as check_store
from .scoring import (
    Scores as Scores,
    Trace as Trace,
    score_store as score_store,
    score_tokens as score_tokens,
    trace_store as trace_store,
)
