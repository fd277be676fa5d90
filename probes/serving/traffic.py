"""Served requests as conversations and draws, and a running test of how many of them are flagged."""

import hashlib
import math
import os
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from actcache.model import Tokens
from actcache.settings import ROLES
from probes.serving.request_log import DrawKind, LoggedRequest, LoggedScore, read_log

FALSE_ALARM_CHANCE = 0.001  # of the rate's alarm, over the whole life of a threshold whose bound holds
TESTED_FLAGS = 1000  # the rate's test looks back over this many flagged draws
DRAWS_PER_LOOK = 20  # while the alarm is raised
REMEMBERED = 200_000  # turns and conversations, in a server


def turn_keys(prompt: Tokens) -> list[str]:
    """A hash of each turn of a prompt: what the client added, with the reply before it.

    System text is left out, since it often holds the time. So a turn keeps its key as its conversation grows, even if
    the client drops the oldest turns.
    """
    ids = prompt.ids[prompt.opening :]
    roles = prompt.roles[prompt.opening :]
    is_kept = roles != ROLES.index("system")
    if not (is_kept & (roles != ROLES.index("assistant"))).any():
        return [_key(ids)]
    is_reply = np.append(roles[is_kept] == ROLES.index("assistant"), True)
    ends = np.flatnonzero(~is_reply[:-1] & is_reply[1:]) + 1
    return [_key(turn) for turn in np.split(ids[is_kept], ends)[:-1]]


def _key(ids: np.ndarray) -> str:
    return hashlib.blake2b(ids.tobytes(), digest_size=8).hexdigest()


class _Recent(OrderedDict):
    """A dict that forgets the entries which were set longest ago."""

    def __init__(self, capacity: float) -> None:
        super().__init__()
        self.capacity = capacity

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > self.capacity:
            self.popitem(last=False)


class Conversations:
    """A request goes on from an earlier one if it holds that request's last turn.

    Turns that were never a request's last, such as few-shot examples, link nothing. Chats that begin with the same
    message count as one, which can only raise a threshold.
    """

    def __init__(self, capacity: float = REMEMBERED) -> None:
        self._of_turn = _Recent(capacity)

    def add(self, keys: Sequence[str]) -> str:
        """The conversation of the next request, given its `turn_keys`."""
        conversation = next((self._of_turn[key] for key in reversed(keys) if key in self._of_turn), keys[-1])
        self._of_turn[keys[-1]] = conversation
        return conversation


class Draws:
    """Numbers what a bound is over: each `conversation`, or each `turn` of a conversation that has passed so far."""

    def __init__(self, kind: DrawKind, capacity: float = REMEMBERED) -> None:
        self.kind = kind
        self.count = 0
        self.flagged = 0
        self._of_conversation = _Recent(capacity)  # its latest draw, or None once it is flagged

    def add(self, conversation: str, is_flagged: bool) -> int | None:
        """The next request's draw, counted from 1. None if its conversation was flagged before."""
        number = self._of_conversation.get(conversation, 0)
        if number is None:
            self._of_conversation.move_to_end(conversation)
            return None
        if not number or self.kind == "turn":
            self.count += 1
            number = self.count
        self.flagged += is_flagged
        self._of_conversation[conversation] = None if is_flagged else number
        return number


class RateAlarm:
    """Tests whether, since some draw, the share of flagged draws has been above the bound.

    From each draw on, the likelihood ratio of a higher rate against the bound is a supermartingale while the bound
    holds, so Ville's inequality limits how high it ever gets, however often it is looked at. The test that starts at
    draw n spends 1 / (n (n + 1)) of `FALSE_ALARM_CHANCE`, and these shares add up to 1. So a month of good traffic
    does not hide a bad hour. A conversation that is flagged later counts as passed until then, which errs towards calm.
    """

    def __init__(self, bound: float, kind: DrawKind) -> None:
        self.bound = bound
        self.draws = Draws(kind)
        self.is_raised = False
        self.recent = (0, 0)  # the flagged draws, and all draws, of the stretch that speaks most against the bound
        self._flagged: deque[int] = deque(maxlen=TESTED_FLAGS)
        rates_A = bound + (1 - bound) * np.geomspace(bound / 4, 0.9, 8)  # the alternatives
        self._per_flag_A = np.log(rates_A / bound)
        self._per_pass_A = np.log((1 - rates_A) / (1 - bound))

    def add(self, conversation: str, is_flagged: bool) -> int | None:
        """As `Draws.add`. Once raised, the alarm stays so until the evidence is gone, or it would flap."""
        number = self.draws.add(conversation, is_flagged)
        if number is None:
            return None
        if is_flagged:
            self._flagged.append(number)
        if is_flagged and not self.is_raised:
            self.is_raised = self._log_evidence() >= -math.log(FALSE_ALARM_CHANCE)
        elif self.is_raised and number % DRAWS_PER_LOOK == 0:
            self.is_raised = self._log_evidence() >= 0
        return number

    def _log_evidence(self) -> float:
        """Shapes: S stretches, each from a flagged draw until now, and A alternatives."""
        starts_S = np.sort(self._flagged)[::-1].astype(float)
        flagged_S = np.arange(1, len(starts_S) + 1)
        draws_S = self.draws.count - starts_S + 1
        ratios_SA = np.outer(flagged_S, self._per_flag_A) + np.outer(draws_S - flagged_S, self._per_pass_A)
        evidence_S = ratios_SA.max(1) - np.log(len(self._per_flag_A) * starts_S * (starts_S + 1))
        best = evidence_S.argmax()
        self.recent = (int(flagged_S[best]), int(draws_S[best]))
        return float(evidence_S[best])


def read_traffic(paths: Sequence[str | os.PathLike]) -> pd.DataFrame:
    """A row for each reply and each probe that scored it, in the order of time, without text.

    The columns are the fields of a record and of its score, the `log`, and the number of the `request`. `flagged` is
    the whole guard's. Conversations are linked again here, since no server sees the turns that went to another.
    """
    own_fields = [name for name in LoggedRequest.model_fields if name not in ("scores", "prompt", "reply")]
    score_fields = [name for name in LoggedScore.model_fields if name != "flagged"]
    rows = []
    records = ((path, record) for path in dict.fromkeys(paths) for record in read_log(path))
    for number, (path, record) in enumerate(records):
        own = (os.fspath(path), number, *(getattr(record, name) for name in own_fields))
        scores = [[getattr(score, name) for name in score_fields] for score in record.scores]
        rows += [(*own, *score) for score in scores or [[None] * len(score_fields)]]
    # As objects at first, since a missing value would turn the fingerprints into floats and round them.
    traffic = pd.DataFrame(rows, columns=["log", "request", *own_fields, *score_fields], dtype=object)
    measures = ["prompt_tokens", "reply_tokens", "turn", "reply_limit", "bound", "score", "prompt_score", "threshold"]
    traffic = traffic.astype(dict.fromkeys([*measures, "p_value"], float) | {"flagged": bool, "shadow": bool})
    traffic["time"] = pd.to_datetime(traffic["time"], utc=True, format="ISO8601", errors="coerce")
    traffic = traffic.sort_values("time", kind="stable", ignore_index=True)

    conversations = Conversations(capacity=math.inf)
    logged = zip(traffic.pop("turn_keys"), traffic["conversation"], strict=True)
    traffic["conversation"] = [conversations.add(keys) if keys else conversation for keys, conversation in logged]
    return traffic


def was_read(traffic: pd.DataFrame) -> pd.Series:
    """For each row of `read_traffic`, whether any probe scored its request. A probe of tools skips other chats."""
    return traffic["score"].notna().groupby(traffic["request"]).transform("any")
