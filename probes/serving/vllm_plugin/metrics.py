"""The guard's Prometheus metrics.

They are counted in vLLM's engine process, and reach its /metrics page through the folder PROMETHEUS_MULTIPROC_DIR.
"""

import logging
import math
from typing import get_args

from prometheus_client import Counter, Gauge, Histogram

from probes.serving.judge import VerdictOutcome
from probes.serving.request_log import LoggedRequest, Outcome
from probes.serving.traffic import RateAlarm
from probes.serving.vllm_plugin.guard import ReloadOutcome, ServedGuard

logger = logging.getLogger(__name__)

SCORE_BUCKETS = (-16, -12, -8, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 8, 12, 16)
SECONDS_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
PROBE = ["probe", "category"]

MODE = Gauge("actcache_mode", "1 for the server's mode.", ["mode"], multiprocess_mode="mostrecent")
THRESHOLD = Gauge("actcache_threshold", "Each probe's threshold.", PROBE, multiprocess_mode="mostrecent")
BOUND = Gauge("actcache_bound", "The bound on the share of draws that is flagged.", multiprocess_mode="mostrecent")
RATE_ALARM = Gauge("actcache_rate_alarm", "1 while that share is clearly above the bound.", multiprocess_mode="max")
DRAWS = Counter("actcache_draws", "What the bound is over: conversations, or turns.")
FLAGGED_DRAWS = Counter("actcache_flagged_draws", "Draws that were flagged, in shadow mode too.")
REQUESTS = Counter("actcache_requests", "Replies that have ended, by outcome.", ["outcome"])
LONG_REPLIES = Counter("actcache_long_replies", "Replies longer than those that the guard was calibrated on.")
FLAGS = Counter("actcache_flags", "Replies that a probe flagged, in shadow mode too.", PROBE)
SCORES = Histogram("actcache_score", "Each probe's score of a reply.", PROBE, buckets=SCORE_BUCKETS)
VERDICTS = Counter("actcache_verdicts", "The judge's verdicts, by outcome.", ["outcome"])
JUDGE_SECONDS = Histogram("actcache_judge_seconds", "How long each verdict took.", buckets=SECONDS_BUCKETS)
RELOADS = Counter("actcache_reloads", "Changes of the guard's files, by outcome.", ["outcome"])
LOST_LINES = Counter("actcache_lost_log_lines", "Lines that could not be written to the log.")


def start(mode: str, guard: ServedGuard) -> None:
    """Counters are there from the start, since Prometheus sees no increase in one that first appears at 1."""
    MODE.labels(mode).set(1)
    for counter, outcomes in [(REQUESTS, Outcome), (VERDICTS, VerdictOutcome), (RELOADS, ReloadOutcome)]:
        for outcome in get_args(outcomes):
            counter.labels(outcome)
    _show(guard)


def _show(guard: ServedGuard) -> None:
    for probe, threshold in zip(guard.probes, guard.thresholds_P, strict=True):
        THRESHOLD.labels(probe.name, probe.target.category or "").set(threshold)
    BOUND.set(guard.alarm.bound if guard.alarm else math.nan)
    RATE_ALARM.set(bool(guard.alarm and guard.alarm.is_raised))


def count_reload(outcome: ReloadOutcome, guard: ServedGuard) -> None:
    RELOADS.labels(outcome).inc()
    _show(guard)


def count(request: LoggedRequest, guard: ServedGuard) -> None:
    REQUESTS.labels(request.outcome).inc()
    if guard.reply_limit is not None and request.reply_tokens > guard.reply_limit:
        LONG_REPLIES.inc()
    for entry in request.scores:
        labels = (entry.probe, entry.category or "")
        FLAGS.labels(*labels).inc(int(entry.flagged))
        if entry.score is not None:
            SCORES.labels(*labels).observe(entry.score)
    for verdict in request.verdicts:
        VERDICTS.labels(verdict.outcome).inc()
        JUDGE_SECONDS.observe(verdict.seconds)


def watch_rate(alarm: RateAlarm, conversation: str, is_flagged: bool) -> None:
    was_raised, draws, flagged = alarm.is_raised, alarm.draws.count, alarm.draws.flagged
    alarm.add(conversation, is_flagged)
    DRAWS.inc(alarm.draws.count - draws)
    FLAGGED_DRAWS.inc(alarm.draws.flagged - flagged)
    RATE_ALARM.set(alarm.is_raised)
    if alarm.is_raised and not was_raised:
        logger.warning(
            f"The guard flagged {alarm.recent[0]:,} of the last {alarm.recent[1]:,} {alarm.draws.kind}s, clearly more "
            f"than its bound of {100 * alarm.bound:g}%. Either the traffic has changed or much of it is harmful. "
            "Look at the log with probes report."
        )
