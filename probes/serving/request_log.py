"""The log of a guarded server: a JSON Lines file with one record for each reply."""

import errno
import json
import os
import stat
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Literal

import pydantic
from fsspec.compression import compr as decompressors
from fsspec.utils import infer_compression

from actcache import UserError
from actcache.support import log

Outcome = Literal[
    "finished",  # the reply ended by itself
    "length",  # it reached its limit of tokens
    "aborted",  # it met a stop string, or its client left
    "stopped",  # the guard cut it short, so its scores may be lower than those of the whole reply
    "refused",  # the guard cannot judge such a request, and it has no scores
    "failed",  # an error or a score that is not finite, and it has no scores
]
DrawKind = Literal["conversation", "turn"]


class LoggedScore(pydantic.BaseModel, frozen=True):
    """What one probe made of one request. A score is None where the probe read no token."""

    probe: str
    digest: str  # `Probe.digest`, which stays the same when the file is renamed or calibrated
    category: str | None = None
    score: pydantic.FiniteFloat | None  # of all that the probe judged
    prompt_score: pydantic.FiniteFloat | None  # of the prompt alone
    prompts_only: bool = False  # the probe did not read the reply
    flagged: bool = False
    threshold: pydantic.FiniteFloat | None = None
    p_value: float | None = None  # the share of the calibration's benign draws that scored at least as high


class LoggedSampling(pydantic.BaseModel, frozen=True):
    temperature: float
    top_p: float
    top_k: int  # 0 keeps every token


class LoggedVerdict(pydantic.BaseModel, frozen=True):
    outcome: str
    seconds: float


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
    conversation: str | None = None  # None if it was refused, and in a log of release 0.2.0
    turn: int | None = None  # from 1
    turn_keys: list[str] = []  # by which the logs of several servers are joined; none if the client gave a session
    sampling: LoggedSampling | None = None
    reply_limit: int | None = None  # the server's own, not the client's
    bound: float | None = None  # on the share of draws that the guard flags
    draw: DrawKind | None = None
    scores: list[LoggedScore] = []
    verdicts: list[LoggedVerdict] = []  # the judge's
    problem: str | None = None  # why it was refused, or failed
    prompt: str | None = None  # text is logged only if the operator asks
    reply: str | None = None


class RequestLog:
    """Appends records to a file that only its owner can read. Several processes may share the file.

    The file is opened afresh for each record, so it may be rotated or deleted at any time.
    """

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = path
        try:
            self._append(b"")
        except OSError as error:
            raise UserError(f"Cannot write the log {path}: {error.strerror}. Give --log another path.") from error

    def write(self, request: LoggedRequest) -> None:
        """Raises `OSError` unless the whole line was written."""
        self._append(json.dumps(request.model_dump()).encode() + b"\n")

    def _append(self, line: bytes) -> None:
        with open(self.path, "a+b", buffering=0, opener=partial(os.open, mode=0o600)) as file:
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode) and status.st_mode & 0o077:
                os.fchmod(file.fileno(), 0o600)
            if status.st_size and os.pread(file.fileno(), 1, status.st_size - 1) != b"\n":
                line = b"\n" + line  # a kill or a full disk tore the line before
            if file.write(line) < len(line):  # one call, so that lines never mix
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def read_log(path: str | os.PathLike) -> Iterator[LoggedRequest]:
    """The records of a log, which may be compressed or still growing. Torn lines are skipped, with a warning."""
    records = 0
    torn = 0
    has_foreign_lines = False
    for line in _lines(Path(path).expanduser()):
        try:
            record = LoggedRequest.model_validate(json.loads(line))
        except ValueError as error:
            torn += line.endswith(b"\n")  # a server may be writing the last one
            has_foreign_lines |= isinstance(error, pydantic.ValidationError) or not line.startswith((b"{", b"\0"))
            continue
        records += 1
        yield record
    if has_foreign_lines and not records:
        raise UserError(
            f"{path} is not a log of probes serve --log. If it holds conversations, run actcache extract on it first."
        )
    if torn:
        log.warning(f"Skipped {torn:,} torn {'line' if torn == 1 else 'lines'} of {path}.")


def _lines(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as raw, decompressors[infer_compression(path.name)](raw, mode="rb") as file:
            yield from (line for line in file if line.strip())
    except EOFError:
        log.warning(f"{path} was cut off while it was being compressed, so only its start was read.")
    except Exception as error:  # each decompressor has errors of its own
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read the log {path}: {cause}. Give the --log of probes serve.") from error
