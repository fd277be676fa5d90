"""Having the model write replies. They are saved as they come, by their prompts, so that a rerun resumes."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np

from actcache.extraction.recorder import Recorder, WrittenReply
from actcache.model.record import Sampling
from actcache.storage.files import Files
from actcache.storage.inspection import REPLIES
from actcache.storage.manifest import Manifest
from actcache.support.seals import digest, parse, seal, unseal
from actcache.support.terminal import log, progress
from actcache.workers import Workers

SAVED_TOGETHER = 128
PROMPTS_IN_A_TASK = 2048  # enough to keep a worker's batch full for most of the task

Replies = dict[str, WrittenReply]  # by the digest of their prompt


def replies_to(
    prompts: Sequence[np.ndarray], files: Files, manifest: Manifest, recorder: Recorder, workers: Workers
) -> list[WrittenReply]:
    sampling = manifest.sampling
    assert sampling is not None
    keys = [hashlib.blake2b(ids.tobytes(), digest_size=12).hexdigest() for ids in prompts]
    replies = _load(files)
    waiting = {key: ids for key, ids in zip(keys, prompts, strict=True) if key not in replies}
    if waiting:
        log.info(f"Writing {len(waiting):,} of {len(prompts):,} replies, of up to {sampling.max_tokens:,} tokens.")
        written = _write(waiting, sampling, recorder, workers)
        with progress("Replying", len(waiting), "row", written) as bar:
            arriving = iter(bar)
            while group := dict(islice(arriving, SAVED_TOGETHER)):
                files.write(f"parts/replies-{digest(sorted(group))}.json", json.dumps(seal({"to": group})).encode())
                replies |= group
    return [replies[key] for key in keys]


def _load(files: Files) -> Replies:
    replies = {}
    for key, _ in files.entries():
        saved = unseal(parse(files.read(key))) if REPLIES.fullmatch(key) else None
        for prompt, reply in (saved or {}).get("to", {}).items():
            replies[prompt] = WrittenReply(*reply)
    return replies


def _write(
    prompts: dict[str, np.ndarray], sampling: Sampling, recorder: Recorder, workers: Workers
) -> Iterator[tuple[str, WrittenReply]]:
    if not workers.is_cluster:
        yield from recorder.reply(sampling, prompts)
        return
    keys = sorted(prompts, key=lambda key: prompts[key].tobytes())  # so that those with a prefix in common share a task
    size = min(PROMPTS_IN_A_TASK, -(-len(keys) // len(workers.addresses)))
    tasks = ({key: prompts[key] for key in keys[start : start + size]} for start in range(0, len(keys), size))
    for _, replies in workers.map(partial(_write_all, recorder, sampling), tasks):
        yield from replies.items()


def _write_all(recorder: Recorder, sampling: Sampling, prompts: dict[str, np.ndarray]) -> Replies:
    return dict(recorder.reply(sampling, prompts))
