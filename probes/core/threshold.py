"""What a probe file records about its threshold."""

from typing import Any, TypedDict

import numpy as np

from actcache.settings import ROLES


class Calibration(TypedDict, total=False):
    """A plain dict. Only `threshold` is always there: format 1 lacks the keys from `prompts_only` on."""

    threshold: float
    fpr: float  # the bound on the false-positive rate: of the whole guard, if the probe shares one
    confidence: float
    negatives: int  # independent benign exchanges behind the threshold
    allowed_false_alarms: int
    stores: list[dict[str, Any]]  # the stores or logs that they came from
    actcache: str
    prompts_only: bool
    reply_tokens: int | None  # the longest reply that is covered; None if no calibration reply was cut off
    sampling: dict[str, Any] | None  # how the replies were generated; None if they came with the data
    template_options: dict[str, Any]
    adapter: str | None  # the name of the adapter that the model had
    guard: str | None  # the same for all probes whose thresholds were set together
    guard_size: int
    outlook: list[dict[str, Any]]  # the `recall` to expect from so many `negatives`, starting with today's number


def prompt_length(roles: np.ndarray) -> int:
    """The prompt is an exchange's tokens up to the last that is not an assistant's. `roles` are indices into ROLES."""
    others = np.flatnonzero(np.asarray(roles) != ROLES.index("assistant"))
    return int(others[-1]) + 1 if len(others) else 0
