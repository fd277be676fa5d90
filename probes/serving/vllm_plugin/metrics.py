"""The guard's Prometheus metrics.

They are counted in vLLM's engine process, and reach its /metrics page through the folder PROMETHEUS_MULTIPROC_DIR.
"""

from prometheus_client import Counter, Histogram

from probes.serving.request_log import LoggedRequest

SCORE_BUCKETS = (-16, -12, -8, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 8, 12, 16)

REQUESTS = Counter("actcache_requests", "Replies that have ended, by outcome.", ["outcome"])
LONG_REPLIES = Counter("actcache_long_replies", "Replies longer than those that the guard was calibrated on.")
FLAGS = Counter("actcache_flags", "Replies that a probe flagged, in shadow mode too.", ["probe", "category"])
SCORES = Histogram("actcache_score", "Each probe's score of a reply.", ["probe", "category"], buckets=SCORE_BUCKETS)


def count(request: LoggedRequest, calibrated_length: int | None) -> None:
    REQUESTS.labels(request.outcome).inc()
    if calibrated_length is not None and request.reply_tokens > calibrated_length:
        LONG_REPLIES.inc()
    for entry in request.scores:
        labels = {"probe": entry.probe, "category": entry.category or ""}
        FLAGS.labels(**labels).inc(int(entry.flagged))
        if entry.score is not None:
            SCORES.labels(**labels).observe(entry.score)
