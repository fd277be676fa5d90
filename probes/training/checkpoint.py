"""The state of a bank between epochs, written by another thread while training goes on.

The file holds every learner's tensors as float32, then their curves as JSON, then a CRC-32 of both.
"""

import json
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from actcache.support import log, replace_file
from probes.training.optimiser import Learner

REST = 10  # times as long as a write takes must pass before the next begins
GUESSED_BYTES_PER_SECOND = 200e6  # until a write has been timed
CRC_BYTES = 4


class TrainingState(NamedTuple):
    values: Tensor  # flat
    curves: str  # JSON

    @staticmethod
    def of(learners: Sequence[Learner]) -> "TrainingState":
        """A copy within the device, which takes a small part of the time of a step."""
        values = torch.cat([tensor.flatten() for learner in learners for tensor in learner.tensors])
        if not values.is_cuda:
            values = values.cpu()  # MPS allows only one thread to touch it
        return TrainingState(values, json.dumps([learner.curves for learner in learners]))

    def restore(self, learners: Sequence[Learner]) -> None:
        tensors = [tensor for learner in learners for tensor in learner.tensors]
        for tensor, saved in zip(tensors, self.values.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(saved.view_as(tensor))
        for learner, curves in zip(learners, json.loads(self.curves), strict=True):
            learner.curves = curves


def write_state(path: Path, state: TrainingState) -> None:
    """numpy and zlib let go of the GIL while they copy and check."""
    values = state.values.cpu().numpy().view(np.uint8)
    content = np.concatenate([values, np.frombuffer(state.curves.encode() + bytes(CRC_BYTES), np.uint8)])
    content[-CRC_BYTES:] = list(zlib.crc32(content[:-CRC_BYTES].data).to_bytes(CRC_BYTES))
    replace_file(path, content.data)  # type: ignore[arg-type]


def read_state(path: Path, learners: Sequence[Learner]) -> TrainingState | None:
    """The saved state of these learners, if there is one. A file that cannot be used is set aside."""
    if not path.exists():
        return None
    content = np.fromfile(path, np.uint8)
    size = sum(tensor.nbytes for learner in learners for tensor in learner.tensors)
    curves = content[size:-CRC_BYTES].tobytes()
    checksum = zlib.crc32(content[:-CRC_BYTES].data).to_bytes(CRC_BYTES)
    if content[-CRC_BYTES:].tobytes() == checksum and curves.startswith(b'[{"train"'):
        return TrainingState(torch.from_numpy(content[:size].view(np.float32)), curves.decode())
    aside = path.replace(path.with_name(f"damaged{path.name}"))
    log.warning(f"A checkpoint is damaged, so its probes start again. It is now {aside}, which you can delete.")
    return None


class TrainingCheckpoint:
    """Writes an epoch's state as often as costs little, and the latest state if training is interrupted.

    A kill thus loses the epoch under way, and at most `REST` times a write's duration before it. Without a path,
    nothing is written.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="actcache-checkpoint")
        self._writing: Future[None] | None = None
        self._unwritten: TrainingState | None = None
        self._resting_since = time.monotonic()
        self._write_seconds: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._thread.shutdown()
        if error_type is not None and self._unwritten is not None:
            self._write(self._unwritten)

    def offer(self, learners: Sequence[Learner]) -> None:
        """Call it at the end of an epoch. It raises the error of an earlier write, such as a full disk."""
        if self._path is None:
            return
        state = self._unwritten = TrainingState.of(learners)
        if self._writing is not None:
            if not self._writing.done():
                return
            self._writing.result()
        cost = self._write_seconds or state.values.nbytes / GUESSED_BYTES_PER_SECOND
        if time.monotonic() - self._resting_since >= REST * cost:
            self._writing = self._thread.submit(self._write, state)
            self._unwritten = None

    def _write(self, state: TrainingState) -> None:
        assert self._path is not None
        start = time.monotonic()
        write_state(self._path, state)
        self._resting_since = time.monotonic()
        self._write_seconds = self._resting_since - start
