"""Made-up logs of `probes serve`."""

from datetime import UTC, datetime, timedelta

import torch

from probes.serving.request_log import LoggedRequest, LoggedScore, RequestLog
from tests import made_up

PROBE = made_up.probe(trained_on=torch.tensor([7]))
START = datetime(2030, 1, 1, tzinfo=UTC)


def request(number, score, outcome="finished", probe=PROBE, scored=None, **fields):
    """By default the only turn of a conversation, `number` minutes after the start."""
    entry = {"probe": probe.name, "digest": probe.digest, "score": score, "prompt_score": -score} | (scored or {})
    defaults = {
        "id": f"r{number}",
        "time": (START + timedelta(minutes=number)).isoformat(),
        "outcome": outcome,
        "shadow": True,
        "prompt_tokens": 9,
        "reply_tokens": 5,
        "prompt_fingerprint": 2**55 + number,  # too large for a float
        "conversation": f"c{number}",
        "turn": 1,
        "scores": [LoggedScore(**entry)],
    }
    return LoggedRequest(**defaults | fields)


def write(path, requests):
    log = RequestLog(path)
    for each in requests:
        log.write(each)
    return path
