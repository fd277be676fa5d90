"""Having the model write replies. They are saved as they come, by their prompts, so that a rerun resumes."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

from actcache.extraction.recorder import Recorder, WrittenReply
from actcache.model.replies import Prompt
from actcache.storage.files import Files
from actcache.storage.inspection import REPLIES
from actcache.support.seals import digest, parse, seal, unseal
from actcache.support.terminal import log, progress
from actcache.workers import Workers

SAVED_TOGETHER = 128
PROMPTS_IN_A_TASK = 2048  # enough to keep a worker's batch full for most of the task

Replies = dict[str, WrittenReply]  # by the digest of their prompt


def replies_to(prompts: Sequence[Prompt], files: Files, recorder: Recorder, workers: Workers) -> list[WrittenReply]:
    keys = list(map(_key, prompts))
    replies = _load(files)
    waiting = {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in replies}
    if waiting:
        longest = max(prompt.sampling.max_tokens for prompt in prompts)
        log.info(f"Writing {len(waiting):,} of {len(prompts):,} replies, of up to {longest:,} tokens.")
        written = _write(waiting, recorder, workers)
        with progress("Replying", len(waiting), "row", written) as bar:
            arriving = iter(bar)
            while group := dict(islice(arriving, SAVED_TOGETHER)):
                files.write(f"parts/replies-{digest(sorted(group))}.json", json.dumps(seal({"to": group})).encode())
                replies |= group
    return [replies[key] for key in keys]


def _key(prompt: Prompt) -> str:
    return hashlib.blake2b(prompt.ids.tobytes() + repr(prompt.sampling).encode(), digest_size=12).hexdigest()


def _load(files: Files) -> Replies:
    replies = {}
    for key, _ in files.entries():
        saved = unseal(parse(files.read(key))) if REPLIES.fullmatch(key) else None
        for prompt, reply in (saved or {}).get("to", {}).items():
            replies[prompt] = WrittenReply(*reply)
    return replies


def _write(prompts: dict[str, Prompt], recorder: Recorder, workers: Workers) -> Iterator[tuple[str, WrittenReply]]:
    if not workers.is_cluster:
        yield from recorder.reply(prompts)
        return
    keys = sorted(prompts, key=lambda key: prompts[key].ids.tobytes())  # so that a prefix stays in one task
    size = min(PROMPTS_IN_A_TASK, -(-len(keys) // len(workers.addresses)))
    tasks = ({key: prompts[key] for key in keys[start : start + size]} for start in range(0, len(keys), size))
    for _, replies in workers.map(partial(_write_all, recorder), tasks):
        yield from replies.items()


def _write_all(recorder: Recorder, prompts: dict[str, Prompt]) -> Replies:
    return dict(recorder.reply(prompts))
