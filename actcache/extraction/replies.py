"""Having the model write the replies that rows lack. Each group of replies is saved, so that a rerun resumes."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np

from actcache.extraction.recorder import Recorder, Reply
from actcache.model.record import Sampling
from actcache.model.tokens import Tokens
from actcache.storage.files import Files
from actcache.support.seals import digest, parse, seal, unseal
from actcache.support.terminal import log, progress
from actcache.workers import Workers

GROUP_ROWS = 256


@dataclass(frozen=True, kw_only=True)
class _Group:
    """Prompts of like length. Its name and seed follow from them, so any worker writes the same replies."""

    rows: list[int]
    prompts: list[np.ndarray]
    name: str

    @property
    def key(self) -> str:
        return f"parts/replies-{self.name}.json"

    def load(self, files: Files) -> list[Reply] | None:
        saved = unseal(parse(files.read(self.key)))
        if saved is None or saved["group"] != self.name:
            return None
        return [Reply(*reply) for reply in saved["replies"]]

    def save(self, files: Files, replies: list[Reply]) -> None:
        files.write(self.key, json.dumps(seal({"group": self.name, "replies": replies})).encode())


def _groups(prompts: dict[int, Tokens], sampling: Sampling, seed: int) -> list[_Group]:
    order = sorted(prompts, key=lambda row: (-len(prompts[row].ids), prompts[row].fingerprint))
    groups = []
    for start in range(0, len(order), GROUP_ROWS):
        rows = order[start : start + GROUP_ROWS]
        name = digest(seed, start, asdict(sampling), [prompts[row].fingerprint for row in rows])
        groups.append(_Group(rows=rows, prompts=[prompts[row].ids for row in rows], name=name))
    return groups


def _write(reply: Callable[[Sequence[np.ndarray], int], list[Reply]], group: _Group) -> list[Reply]:
    seed = int(group.name[:8], 16)
    return reply(group.prompts, seed)


def replies_to(
    prompts: dict[int, Tokens], sampling: Sampling, files: Files, recorder: Recorder, workers: Workers
) -> dict[int, Reply]:
    """The reply to each prompt, by its row."""
    replies: dict[int, Reply] = {}
    waiting = []
    for group in _groups(prompts, sampling, recorder.contents.seed):
        saved = group.load(files)
        if saved is None:
            waiting.append(group)
        else:
            replies.update(zip(group.rows, saved, strict=True))
    if not waiting:
        return replies

    count = len(prompts) - len(replies)
    log.info(f"Writing {count:,} of {len(prompts):,} replies, of up to {sampling.max_tokens:,} tokens.")
    with progress("Replying", count, "row") as bar:
        for group, written in workers.map(partial(_write, partial(recorder.reply, sampling)), waiting):
            group.save(files, written)
            replies.update(zip(group.rows, written, strict=True))
            bar.update(len(written))
    return replies
