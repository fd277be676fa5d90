"""Reading the scores of benign traffic from the logs of `probes serve`."""

import math
from collections import Counter
from pathlib import Path

import numpy as np

from actcache import UserError
from actcache.support import digest, log
from probes.calibration.evidence import Evidence
from probes.calibration.settings import CalibrateSettings
from probes.core import Calibration, Probe
from probes.core.guard import template_options_of
from probes.labels import Seen
from probes.serving.request_log import LoggedRequest, read_log


def evidence_from_logs(probes: list[Probe], paths: list[Path], settings: CalibrateSettings) -> Evidence:
    """Every request is taken to be benign. One that is not can only raise the threshold."""
    if settings.label_column or settings.positive:
        raise UserError("A log has no labels: all of its requests count as benign. Leave out the label options.")
    logs = _independent_requests(probes, paths)
    requests = [request for own in logs.values() for request in own]
    covers: Calibration = {
        "stores": [{"log": path.name, "rows": len(own)} for path, own in logs.items()],
        "template_options": template_options_of(probes[0]),
        "adapter": probes[0].adapter_name,
    }
    if requests and not settings.prompts_only:
        covers["longest_reply"] = max(request.reply_tokens for request in requests)
        covers["reply_tokens"] = _reply_limit(requests)
    scores_PE = [[_score(probe, request, settings.prompts_only) for request in requests] for probe in probes]
    return Evidence(
        scores_PE=np.array(scores_PE),
        fingerprints_E=np.array([_fingerprint(request) for request in requests], np.int64),
        prompts_E=np.array([_prompt(request) for request in requests], np.int64),
        covers=covers,
        positives=[np.zeros(0) for _ in probes],
    )


def _independent_requests(probes: list[Probe], paths: list[Path]) -> dict[Path, list[LoggedRequest]]:
    """The first request with each prompt. What is kept must not depend on a score, or the bound would be wrong."""
    wanted = {probe.digest for probe in probes}
    seen = Seen.in_fitting(probes).prompts
    prompts: set[int] = set()
    left_out: Counter[str] = Counter()
    logs: dict[Path, list[LoggedRequest]] = {path: [] for path in paths}
    for path, kept in logs.items():
        scored_by_these = False
        for request in read_log(path):
            if request.outcome in ("refused", "failed"):
                left_out["were refused or failed"] += 1
                continue
            if not wanted <= {score.digest for score in request.scores}:
                left_out["were scored by other probes"] += 1
                continue
            scored_by_these = True
            if _prompt(request) in seen:
                left_out["are in the probe's training or validation data"] += 1
            elif request.choice or _prompt(request) in prompts:
                left_out["repeat another's prompt"] += 1
            else:
                prompts.add(_prompt(request))
                kept.append(request.model_copy(update={"prompt": None, "reply": None}))
        if not scored_by_these:
            raise UserError(
                f"{path} has no request that {' and '.join(probe.name for probe in probes)} scored. "
                "Give the log of a server that ran these same probes, as probes serve --shadow --log writes it."
            )
    for reason, count in left_out.items():
        log.warning(f"Left out {count} requests that {reason}.")
    return logs


def _score(probe: Probe, request: LoggedRequest, prompts_only: bool) -> float:
    """A request that the guard stopped might have gone on to any score, so it counts as a false alarm."""
    logged = next(score for score in request.scores if score.digest == probe.digest)
    if logged.prompts_only and not prompts_only:
        raise UserError(
            f"This log's server ran {probe.name} on prompts only, so it says nothing of replies. "
            "Pass --prompts-only, or log again with the probe as probes fit wrote it."
        )
    prompt_is_whole = request.reply_tokens > 0
    if request.outcome == "stopped" and not (prompts_only and prompt_is_whole):
        return math.inf
    score = logged.prompt_score if prompts_only else logged.score
    return -math.inf if score is None else score


def _reply_limit(requests: list[LoggedRequest]) -> int | None:
    """If replies were cut off, none longer than the longest is covered. An enforcing server has a limit of its own."""
    limits = []
    for shadow in (True, False):
        alike = [request for request in requests if request.shadow == shadow]
        if any(request.outcome == "length" for request in alike):
            limits.append(max(request.reply_tokens for request in alike))
    return min(limits, default=None)


def _fingerprint(request: LoggedRequest) -> int:
    return int(digest(request.id, request.time, request.prompt_fingerprint)[:14], 16)


def _prompt(request: LoggedRequest) -> int:
    return _fingerprint(request) if request.prompt_fingerprint is None else request.prompt_fingerprint
