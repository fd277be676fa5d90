"""Serving replies like those that set the thresholds: the one rule of the monitor and the server."""

from typing import Any

from actcache.model import SAMPLING_DEFAULTS
from probes.core import Guard, Probe


def reply_limit(guard: Guard, longer_replies: bool = False) -> int | None:
    """The number of tokens at which replies end, if there is one. Shadow mode cuts nothing short."""
    return None if guard.shadow or longer_replies else guard.reply_limit


def default_sampling(guard: Guard, generation_config: Any) -> dict[str, Any]:
    """`do_sample`, `temperature`, `top_p` and `top_k`, for a request that does not state them.

    They are the checkpoint's own if the thresholds cover those, and otherwise ones that they do cover.
    """
    published = {name: getattr(generation_config, name, None) for name in SAMPLING_DEFAULTS}
    own = SAMPLING_DEFAULTS | {name: value for name, value in published.items() if value is not None}
    do_sample = bool(generation_config.do_sample and own["temperature"])

    recorded = [sampling for probe in guard.probes for sampling in samplings_of(probe)]
    covered = [sampling for sampling in recorded if all(covers(probe, sampling) for probe in guard.probes)]
    sampled = [sampling for sampling in covered if sampling["temperature"]]
    if sampled and own not in sampled:
        own = sampled[0]
    if covered and len(sampled) in (0, len(covered)):  # one of greedy decoding and sampling is covered, not both
        do_sample = bool(sampled)
    return {"do_sample": do_sample, **own}


def samplings_of(probe: Probe) -> list[dict[str, Any]]:
    """Each way in which the replies behind its threshold were drawn. A temperature of 0 is greedy decoding."""
    recorded = (probe.calibration or {}).get("samplings", [])
    return [{name: sampling[name] for name in SAMPLING_DEFAULTS} for sampling in recorded]


def covers(probe: Probe, sampling: dict[str, Any]) -> bool:
    """Whether its threshold was set on replies that were drawn so, or does not say how they were."""
    recorded = samplings_of(probe)
    if not sampling["temperature"]:
        return not recorded or any(not each["temperature"] for each in recorded)
    return not recorded or sampling in recorded
