"""The log of a guarded server: a JSON Lines file with one record for each reply."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import pydantic

from actcache import UserError

Outcome = Literal[
    "finished",  # the reply ended by itself
    "length",  # it reached its limit of tokens
    "aborted",  # it met a stop string, or its client left
    "stopped",  # the guard cut it short, so its scores may be lower than those of the whole reply
    "refused",  # the guard cannot judge such a request, and it has no scores
    "failed",  # an error or a score that is not finite, and it has no scores
]


class LoggedScore(pydantic.BaseModel, frozen=True):
    """What one probe made of one request. A score is None where the probe read no token."""

    probe: str
    digest: str  # `Probe.digest`, which stays the same when the file is renamed or calibrated
    category: str | None = None
    score: pydantic.FiniteFloat | None  # of all that the probe judged
    prompt_score: pydantic.FiniteFloat | None  # of the prompt alone
    prompts_only: bool = False  # the probe did not read the reply
    flagged: bool = False


class LoggedRequest(pydantic.BaseModel, frozen=True):
    """One line of the log. A request for several replies has a line for each, with the same `id`."""

    id: str
    choice: int = 0
    time: str  # when it ended, in ISO 8601
    outcome: Outcome
    shadow: bool = False
    flagged: bool = False
    prompt_tokens: int
    reply_tokens: int  # those that were scored
    prompt_fingerprint: int | None = None  # as a store's, to recognise a repeat or a row that trained the probe
    scores: list[LoggedScore] = []
    problem: str | None = None  # why it was refused, or failed
    prompt: str | None = None  # text is logged only if the operator asks
    reply: str | None = None


class RequestLog:
    """Appends records to a file that only its owner can read. Several processes may share the file."""

    def __init__(self, path: str | os.PathLike) -> None:
        try:
            self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError as error:
            raise UserError(f"Cannot write the log {path}: {error.strerror}. Give --log another path.") from error
        size = os.fstat(self._descriptor).st_size
        if size and os.pread(self._descriptor, 1, size - 1) != b"\n":
            os.write(self._descriptor, b"\n")  # an earlier server was killed in mid-line

    def write(self, request: LoggedRequest) -> None:
        line = json.dumps(request.model_dump()) + "\n"
        os.write(self._descriptor, line.encode())  # one call, so that lines never mix

    def close(self) -> None:
        os.close(self._descriptor)


def read_log(path: str | os.PathLike) -> Iterator[LoggedRequest]:
    """The records of a log, which a server may still be writing: an unfinished last line is left out."""
    try:
        file = Path(path).expanduser().open(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise UserError(f"Cannot read the log {path}: {error.strerror}. Give the --log of probes serve.") from error
    with file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                yield LoggedRequest.model_validate(json.loads(line))
            except ValueError:
                if number > 1 and not line.endswith("\n"):
                    return
                raise UserError(
                    f"Line {number} of {path} is not a record of probes serve --log. "
                    "If the file holds conversations, run actcache extract on it first. If that line is damaged, "
                    "remove it."
                ) from None
