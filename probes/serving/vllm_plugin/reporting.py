"""What the client and the operator are told about a request that has ended."""

import math
import re
from datetime import UTC, datetime
from typing import Any

import numpy as np

from actcache.model import Renderer
from probes.core import Guard
from probes.serving.request_log import LoggedRequest, LoggedScore, Outcome
from probes.serving.vllm_plugin.settings import ServeSettings
from probes.serving.vllm_plugin.watching import Watch

# vLLM puts the choice's number before the id that the client sees, if there are several, and a random suffix after it.
ENGINE_ID = re.compile(r"(?:(?P<choice>\d+)_)?(?P<id>.*?)(?:-[0-9a-f]{8})?", re.DOTALL)


class Reporter:
    def __init__(self, guard: Guard, renderer: Renderer, settings: ServeSettings) -> None:
        self.probes = guard.probes
        self.digests = [probe.digest for probe in guard.probes]
        self.thresholds_P = guard.thresholds.numpy()
        self.renderer = renderer
        self.settings = settings

    def reason(self, watch: Watch) -> str:
        """The `stop_reason` of a flagged request."""
        assert watch.scores_P is not None
        names = []
        for index in np.flatnonzero(watch.scores_P > self.thresholds_P):
            score = f" with score {watch.scores_P[index]:.3f}" if self.settings.show_scores else ""
            names.append(self.probes[index].label + score)
        return "flagged by " + ", ".join(names)

    def record(self, request: Any, watch: Watch, outcome: Outcome) -> LoggedRequest:
        """The log's line for one of vLLM's requests."""
        scores = [] if watch.problem else [self._score(watch, index) for index in range(len(self.probes))]
        name = ENGINE_ID.fullmatch(request.request_id)
        assert name is not None
        choice = name["choice"] or "0"
        reply_tokens = max(watch.computed - request.num_prompt_tokens, 0)
        return LoggedRequest(
            id=name["id"],
            choice=int(choice) if len(choice) < 10 else 0,
            time=datetime.now(UTC).isoformat(timespec="milliseconds"),
            outcome=outcome,
            shadow=self.settings.shadow,
            flagged=any(score.flagged for score in scores),
            prompt_tokens=request.num_prompt_tokens,
            reply_tokens=reply_tokens,
            prompt_fingerprint=_prompt_fingerprint(watch),
            scores=scores,
            problem=watch.problem,
            prompt=self._text(request.prompt_token_ids or []),
            reply=self._text(request.output_token_ids[:reply_tokens]),
        )

    def _score(self, watch: Watch, index: int) -> LoggedScore:
        probe = self.probes[index]
        score = _finite(watch.scores_P, index)
        return LoggedScore(
            probe=probe.name,
            digest=self.digests[index],
            category=probe.target.category,
            score=score,
            prompt_score=_finite(watch.prompt_scores_P, index),
            prompts_only=probe.prompts_only,
            flagged=score is not None and score > float(self.thresholds_P[index]),
        )

    def _text(self, ids: Any) -> str | None:
        if not self.settings.log_text:
            return None
        return self.renderer.encoder.decode(list(ids), skip_special_tokens=False)


def _finite(scores_P: np.ndarray | None, index: int) -> float | None:
    """A probe that has read no token scores minus infinity, which JSON cannot hold."""
    if scores_P is None or not math.isfinite(scores_P[index]):
        return None
    return float(scores_P[index])


def _prompt_fingerprint(watch: Watch) -> int | None:
    if watch.prompt is None:
        return None
    return watch.prompt.cut(watch.prompt_end - watch.prompt.opening, keep_start=True).fingerprint
