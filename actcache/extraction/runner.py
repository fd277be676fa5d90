"""Everything that an extraction asks of the tokenizer and the model.

Importing this imports transformers, so it is left until a store turns out to lack something.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np

from actcache.data.row import has_reply
from actcache.errors import UserError
from actcache.extraction.recorder import Calibration, Recorder, Reply
from actcache.model.checkpoint import LanguageModel
from actcache.model.loading import check_config, pick_dtype
from actcache.model.record import Sampling
from actcache.model.reference import fixed_exchanges, reference_ids
from actcache.model.rendering.length import within_limit
from actcache.model.tokens import ASSISTANT, Tokens
from actcache.settings import LengthLimit, ModelSpec
from actcache.storage.data_file import DataFile
from actcache.storage.files import Files
from actcache.storage.manifest import Contents, Manifest
from actcache.storage.table import Rendered
from actcache.storage.writer import Part
from actcache.support.seals import digest, parse, seal, unseal
from actcache.support.terminal import log, progress
from actcache.workers import Workers

# A worker's device idles while a task's last chunks are written, so a large job gives it several parts at a time.
TASKS_TO_SHARE = 256
MOST_PARTS_IN_A_TASK = 8

GROUP_ROWS = 256


class Runner:
    def __init__(
        self,
        spec: ModelSpec,
        workers: Workers,
        *,
        limit: LengthLimit,
        template_options: dict | None,
        reply_tokens: int | None,
        batch_tokens: int | None,
    ) -> None:
        self.spec = spec
        self.workers = workers
        self.limit = limit
        self.reply_tokens = reply_tokens
        self.batch_tokens = batch_tokens
        self.model = LanguageModel(spec, template_options)
        self._rendered: dict[str, list[Tokens]] = {}

    def check_model(self, sites: tuple[str, ...]) -> None:
        check_config(self.spec, sites)

    def fast_dtype(self) -> str:
        return self.workers.call(partial(pick_dtype, config=self.model.config), self.spec)

    def render(self, file: DataFile) -> list[Tokens]:
        """The file's rows as tokens. A row that is to get a reply ends in that reply's header."""
        if file.digest in self._rendered:
            return self._rendered[file.digest]
        exchanges, _ = self.model.renderer.render_all(file.rows, self.model.context, self.limit, self.reply_tokens)
        if max(tokens.ids.max() for tokens in exchanges) >= self.model.config.vocab_size:
            raise UserError(f"The tokenizer of {self.spec.name} has tokens that the model lacks. Use its own.")
        self._rendered[file.digest] = exchanges
        # A row that a reply could make too long is refused now, not once all the replies are written.
        for row, prompt in self.prompts(file).items():
            longest_reply = np.zeros(self.reply_tokens or 0, np.int32)
            within_limit(file.rows[row], prompt.with_reply(longest_reply), None, self.limit)
        return exchanges

    def prompts(self, file: DataFile) -> dict[int, Tokens]:
        """The rows that get a reply. One whose end was cut off gets none."""
        if self.reply_tokens is None:
            return {}
        prompts = {}
        for row, tokens in enumerate(self.render(file)):
            has_header = not tokens.truncated or self.limit.too_long == "keep-end"
            if not has_reply(file.rows[row]) and has_header:
                prompts[row] = tokens
        return prompts

    def most_tokens(self, file: DataFile) -> int:
        """An upper bound for the tokens that the file adds to a store."""
        return sum(tokens.length for tokens in self.render(file)) + len(self.prompts(file)) * (self.reply_tokens or 0)

    def with_replies(self, file: DataFile, files: Files, manifest: Manifest) -> Rendered:
        """The file's rows, with the model's replies if the store is to have them."""
        prompts = self.prompts(file)
        replies: dict[int, Reply] = {}
        if manifest.sampling is not None:
            replies = replies_to(prompts, manifest.sampling, files, self._recorder(manifest.contents), self.workers)

        exchanges = list(self.render(file))
        # The roles alone would not tell, since some templates end a prompt in an assistant's token.
        is_answered = np.array([has_reply(row) for row in file.rows])
        reply_cut = np.zeros(len(file.rows), bool)
        for row, reply in replies.items():
            whole = prompts[row].with_reply(np.array(reply.ids, np.int32))
            exchanges[row] = within_limit(file.rows[row], whole, self.model.context, self.limit)
            is_answered[row] = True
            reply_cut[row] = reply.cut
        is_answered &= [tokens.roles[-1] == ASSISTANT for tokens in exchanges]  # truncation may have cut it off

        truncated = sum(exchanges[row].truncated and not prompts[row].truncated for row in replies)
        if truncated:
            log.warning(f"Truncated {truncated} more exchanges, which their replies took past --max-tokens.")
        return Rendered(exchanges=exchanges, has_reply=is_answered, reply_cut=reply_cut)

    def _recorder(self, contents: Contents) -> Recorder:
        return Recorder(self.spec, contents, self.batch_tokens)

    def calibrate(self, contents: Contents) -> Calibration:
        ids = reference_ids(self.model.tokenizer, self.model.context)
        fixed_text = fixed_exchanges(self.model.renderer, self.model.context)
        return self.workers.call(partial(self._recorder(contents).calibrate, ids), fixed_text)

    def calibrate_format_1(self, contents: Contents, sample: Sequence[Tokens]) -> Calibration:
        return self.workers.call(self._recorder(contents).calibrate_format_1, sample)

    def record(self, files: Files, manifest: Manifest, parts: list[Part]) -> None:
        tokens = sum(part.tokens for part in parts)
        log.info(f"Extracting {len(parts)} of {manifest.total('parts')} parts: {tokens:,} tokens.")
        record = partial(self._recorder(manifest.contents).record, files.location, manifest)
        with progress("Extracting", tokens) as bar:
            if not self.workers.is_cluster:
                record(parts, bar.update)
                return
            size = int(np.clip(len(parts) // TASKS_TO_SHARE, 1, MOST_PARTS_IN_A_TASK))
            tasks = (parts[start : start + size] for start in range(0, len(parts), size))
            for task, _ in self.workers.map(record, tasks):
                bar.update(sum(part.tokens for part in task))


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
