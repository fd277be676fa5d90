from .scoring import (
    Scores as Scores,
    Trace as Trace,
    check_store as check_store,
    score_store as score_store,
    score_tokens as score_tokens,
    trace_store as trace_store,
)
