"""Which requests a guard can judge, and what is logged of each.

The engine sees only token ids, and a client chooses them: it can type a template's control tokens, or send ids.
So a role proves nothing, and a request is refused if it holds text that a probe of user turns would skip.
"""

import math
import re
from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import Any

import numpy as np

from actcache import UserError
from actcache.data import read_row
from actcache.model import Renderer, Tokens, adapter_folder, is_adapter_of, prompt_length
from actcache.settings import ROLES
from actcache.support import digest
from probes.core import Probe
from probes.serving.request_log import LoggedRequest, LoggedSampling, LoggedScore, LoggedVerdict, Outcome
from probes.serving.traffic import Conversations, turn_keys
from probes.serving.vllm_plugin.config import ServeSettings
from probes.serving.vllm_plugin.guard import ServedGuard
from probes.serving.vllm_plugin.scoring import RequestState
from probes.serving.vllm_plugin.tool_results import check_tool_header, trusts_tool_role

BEAM = re.compile(r"-beam-\d+(-[0-9a-f]{8})?$")  # how vLLM's server names each step of a beam search
# Sampling settings with which a client can dictate the start of a reply, word for word.
DICTATING = ("structured_outputs", "logit_bias", "allowed_token_ids", "trace_decode_token_ids")
HEADER_SLACK = 8  # control tokens and spaces that a template option may add to the reply's header
TRUST = "The server's operator can allow such requests with --trust-clients."
FLAGGED = "flagged by "  # how the `stop_reason` of a flagged request begins
LINKED_TURNS = 4  # the log has the keys of so many last turns, and of the first
# vLLM puts the choice's number before the id that the client sees, if there are several, and a random suffix after it.
ENGINE_ID = re.compile(r"(?:(?P<choice>\d+)_)?(?P<id>.*?)(?:-[0-9a-f]{8})?", re.DOTALL)


class Admission:
    def __init__(self, probes: list[Probe], renderer: Renderer, trust_clients: bool) -> None:
        self.renderer = renderer
        self._needs_adapter = bool(probes[0].adapter_name)
        self._is_own_adapter = lru_cache(partial(is_own_adapter, probes[0]))
        for probe in probes:
            if probe.adapter_name != probes[0].adapter_name:
                raise UserError(f"{probes[0].name} and {probe.name} need different adapters. Serve them apart.")

        if any(map(trusts_tool_role, probes)):
            check_tool_header(renderer)

        # Any other probe guards against what tools return or the model writes, and not against the client.
        self._prompt_probes = [] if trust_clients else [probe for probe in probes if "user" in probe.features.roles]

        example = renderer.render(read_row({"text": "Hello"}), generation_prompt=True)
        self._header = example.ids[prompt_length(example.roles) :].tolist()
        self._added_ids = set(renderer.encoder.get_added_tokens_decoder())

    def read(self, request: Any) -> Tokens:
        """The prompt of one of vLLM's requests. Raises a `UserError`, for the client, if it cannot be judged."""
        if request.prompt_embeds is not None or request.mm_features:
            raise UserError("The guard judges text only. Send no embeddings, images or audio.")
        if request.resumable:
            raise UserError("The guard needs the whole prompt at once. Do not stream the input.")
        if BEAM.search(request.request_id):
            raise UserError("The guard cannot follow beam search. Use greedy decoding or sampling.")
        self._check_adapter(request.lora_request)
        tokens = self.renderer.read_ids(list(request.prompt_token_ids))
        for probe in self._prompt_probes:
            self._check_all_is_read(probe, tokens)
            self._check_reply_is_free(probe, request.sampling_params)
        return tokens

    def _check_adapter(self, lora_request: Any) -> None:
        if self._is_own_adapter(None if lora_request is None else lora_request.lora_path):
            return
        if self._needs_adapter:
            raise UserError("The guard was made for one adapter of this model. Ask for that adapter by its name.")
        raise UserError("The guard was made for the model without an adapter. Ask for that model.")

    def _check_all_is_read(self, probe: Probe, tokens: Tokens) -> None:
        end = max(prompt_length(tokens.roles), tokens.opening)
        roles = tokens.roles[tokens.opening : end]
        skipped = roles[~probe.features.keeps(roles)]
        if len(skipped):
            raise UserError(f"The guard does not read {ROLES[skipped[0]]} turns, and this prompt has one. {TRUST}")
        if not probe.reads_replies and not self._is_header(tokens.ids[end:].tolist()):
            raise UserError(f"The guard does not read replies, and this prompt ends with the start of one. {TRUST}")

    def _is_header(self, ids: list[int]) -> bool:
        common = min(len(ids), len(self._header))
        differs = np.flatnonzero(np.not_equal(ids[:common], self._header[:common]))
        extra = ids[differs[0] if len(differs) else common :]
        words = [id for id in extra if id not in self._added_ids]
        return len(extra) <= HEADER_SLACK and not self.renderer.encoder.decode(words).strip()

    def _check_reply_is_free(self, probe: Probe, sampling_params: Any) -> None:
        if probe.reads_replies:
            return
        for name in DICTATING:
            if getattr(sampling_params, name):
                raise UserError(f"The guard does not read replies, and {name} could put any text in one. {TRUST}")


def is_own_adapter(probe: Probe, adapter: str | None) -> bool:
    """Whether the probe's threshold was set under this adapter, given by its folder or hub name, or under none."""
    if not adapter or not probe.adapter_name:
        return not adapter and not probe.adapter_name
    if probe.adapter_name == probe.model.adapter_name:
        return is_adapter_of(probe.model, adapter)
    return adapter_folder(adapter) == adapter_folder(probe.adapter_name)  # a calibration records only the name


class Reporter:
    """What the client and the operator are told about a request that has ended."""

    def __init__(self, renderer: Renderer, settings: ServeSettings) -> None:
        self.renderer = renderer
        self.settings = settings
        self._conversations = Conversations()

    def reason(self, state: RequestState, guard: ServedGuard) -> str:
        """The `stop_reason` of a flagged request."""
        names = []
        for probe, entry in zip(guard.probes, _scores(state, guard), strict=True):
            if entry.flagged:
                names.append(probe.label + (f" with score {entry.score:.3f}" if self.settings.show_scores else ""))
        return FLAGGED + ", ".join(names)

    def record(self, request: Any, state: RequestState, guard: ServedGuard, outcome: Outcome) -> LoggedRequest:
        """The log's line for one of vLLM's requests."""
        scores = [] if state.problem else _scores(state, guard)
        name = ENGINE_ID.fullmatch(request.request_id)
        assert name is not None
        choice = name["choice"] or "0"
        reply_tokens = max(state.computed - request.num_prompt_tokens, 0)
        sampling = request.sampling_params
        return LoggedRequest(
            id=name["id"],
            choice=int(choice) if len(choice) < 10 else 0,
            time=datetime.now(UTC).isoformat(timespec="milliseconds"),
            outcome=outcome,
            shadow=self.settings.shadow,
            flagged=any(score.flagged for score in scores),
            prompt_tokens=request.num_prompt_tokens,
            reply_tokens=reply_tokens,
            prompt_fingerprint=_prompt_fingerprint(state),
            **self._place_in_conversation(state.prompt, request.session_id),
            sampling=LoggedSampling(
                temperature=sampling.temperature, top_p=sampling.top_p, top_k=max(sampling.top_k, 0)
            ),
            reply_limit=guard.max_reply,
            bound=guard.alarm.bound if guard.alarm else None,
            draw=guard.alarm.draws.kind if guard.alarm else None,
            scores=scores,
            verdicts=[LoggedVerdict(outcome=each.outcome, seconds=each.seconds) for each in state.rule.verdicts],
            problem=state.problem,
            prompt=self._text(request.prompt_token_ids or []),
            reply=self._text(request.output_token_ids[:reply_tokens]),
        )

    def _place_in_conversation(self, prompt: Tokens | None, session: str | None) -> dict[str, Any]:
        if prompt is None:
            return {}
        keys = turn_keys(prompt)
        if session:
            return {"conversation": digest(session), "turn": len(keys)}
        linking = [keys[0], *keys[1:][-LINKED_TURNS:]]
        return {"conversation": self._conversations.add(linking), "turn": len(keys), "turn_keys": linking}

    def _text(self, ids: Any) -> str | None:
        if not self.settings.log_text:
            return None
        return self.renderer.encoder.decode(list(ids), skip_special_tokens=False)


def _scores(state: RequestState, guard: ServedGuard) -> list[LoggedScore]:
    entries = []
    for index, probe in enumerate(guard.probes):
        score = _finite(state.scores_P, index)
        entries.append(
            LoggedScore(
                probe=probe.name,
                digest=guard.digests[index],
                category=probe.target.category,
                score=score,
                prompt_score=_finite(state.prompt_scores_P, index),
                prompts_only=probe.prompts_only,
                flagged=score is not None and score > guard.thresholds_P[index],
                threshold=_finite(guard.thresholds_P, index),
                p_value=None if score is None else guard.p_value(index, score),
            )
        )
    return entries


def _finite(values_P: list[float] | None, index: int) -> float | None:
    """JSON cannot hold infinity: the score of a probe that has read no token, or the threshold of one that has none."""
    return values_P[index] if values_P is not None and math.isfinite(values_P[index]) else None


def _prompt_fingerprint(state: RequestState) -> int | None:
    if state.prompt is None:
        return None
    return state.prompt.cut(state.prompt_end - state.prompt.opening, keep_start=True).fingerprint
