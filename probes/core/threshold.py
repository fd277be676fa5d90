"""What a probe file records about its threshold."""

from typing import Any, TypedDict


class Calibration(TypedDict, total=False):
    """A plain dict. Only `threshold` is always there: format 1 lacks the keys from `prompts_only` on."""

    threshold: float
    fpr: float  # the bound on the false-positive rate: of the whole guard, if the probe shares one
    confidence: float
    draw: str  # what the rate is a share of: each whole `conversation`, or each `turn` of a chat that has passed so far
    negatives: int  # independent benign draws behind the threshold
    highest: list[dict[str, Any]]  # the `id`, `store` and `score` of the highest of them, down to a few below it
    allowed_false_alarms: int
    stores: list[dict[str, Any]]  # the stores or logs that they came from
    actcache: str
    prompts_only: bool
    longest_reply: int  # in tokens, among the calibration exchanges
    reply_tokens: int | None  # the length at which their replies were cut off, if any was: no longer one is covered
    samplings: list[dict[str, Any]]  # each way in which the model drew replies for it
    supplied_replies: int  # how many replies came with the data, so that the model may not have written them
    template_options: dict[str, Any]
    adapter: str | None  # the name of the adapter that the model had
    guard: str | None  # the same for all probes whose thresholds were set together
    guard_size: int
    outlook: list[dict[str, Any]]  # the `recall` to expect from so many `negatives`, starting with today's number
    outlook_from: str  # whose positives that recall is of: calibration or validation


def bound_text(calibration: Calibration) -> str:
    """The promise, in words."""
    size = calibration.get("guard_size", 1)
    subject = "A probe alone" if size == 1 else f"A guard of {size} categories' probes together"
    rate = f"at most {100 * calibration['fpr']:g}%"
    promise = f"{rate} of whole conversations like those are flagged"
    if calibration.get("draw") == "turn":
        promise = f"{rate} of the chats that have passed so far are flagged at a next turn like those"
    return (
        f"{subject} flags at most {calibration['allowed_false_alarms']} of the {calibration['negatives']:,} benign "
        f"exchanges that set its threshold. With {calibration['confidence']:.0%} confidence, {promise}."
    )


def coverage_text(calibration: Calibration) -> str:
    """What the promise holds for, in words."""
    if "prompts_only" not in calibration:
        return "The file does not record what the bound covers. Calibrate again to be sure that it covers replies."
    if calibration["prompts_only"] or "longest_reply" not in calibration:
        return "The guard judges prompts only: replies are unguarded."
    limit = calibration.get("reply_tokens")
    if calibration.get("supplied_replies"):
        return (
            f"{calibration['supplied_replies']:,} of the replies came with the data and were taken for the model's "
            f"own, so the bound covers replies like those, of up to {limit or calibration['longest_reply']:,} tokens."
        )
    if limit:
        return f"The bound covers replies of up to {limit:,} tokens. The monitor and the server end them there."
    return "The bound covers the model's whole replies."
