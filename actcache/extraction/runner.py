"""Everything that an extraction asks of the tokenizer and the model.

Importing this imports transformers, so it is left until a store turns out to lack something.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from actcache.data.row import has_reply
from actcache.encodings import ENCODINGS
from actcache.errors import UserError
from actcache.extraction.config import ExtractSettings
from actcache.extraction.recorder import ModelStatistics, Recorder
from actcache.extraction.replies import replies_to
from actcache.extraction.sources import NOT_FOUND, NewSource, file_keys, match_rows, row_keys
from actcache.model.checkpoint import LanguageModel
from actcache.model.loading import check_config, pick_dtype
from actcache.model.reference import fixed_exchanges, reference_ids
from actcache.model.rendering.length import within_limit
from actcache.model.replies import Prompt
from actcache.model.tokens import ASSISTANT, Tokens
from actcache.settings import SITES, ModelSpec, pick
from actcache.storage.data_file import DataFile
from actcache.storage.files import Files
from actcache.storage.labels import Annotation, Marks, has_marks
from actcache.storage.manifest import Contents, Manifest
from actcache.storage.table import RenderedRow, RowTable, prompt_fingerprint
from actcache.storage.writer import Part
from actcache.support.terminal import log, progress
from actcache.workers import Workers

# A worker's device idles while a task's last chunks are written, so a large job gives it several parts at a time.
TASKS_TO_SHARE = 256
MOST_PARTS_IN_A_TASK = 8


class Runner:
    def __init__(self, spec: ModelSpec, settings: ExtractSettings, workers: Workers) -> None:
        self.spec = spec
        self.settings = settings
        self.workers = workers
        self.model = LanguageModel(spec, settings.template_options)

    def check_model(self) -> None:
        settings = self.settings
        hidden = self.model.config.hidden_size
        if settings.rank is not None and settings.rank > hidden:
            raise UserError(
                f"--rank {settings.rank} is above the model's hidden size of {hidden}. Lower it, or drop it."
            )
        if (settings.rank or hidden) * ENCODINGS[settings.encoding].bits % 8:
            if settings.rank is not None:
                raise UserError(f"{settings.encoding} packs two codes into a byte. Use an even --rank.")
            raise UserError(f"{settings.encoding} cannot pack a hidden size of {hidden}. Use --encoding int8.")
        check_config(self.spec, pick("site", settings.sites, SITES))

    def fast_dtype(self) -> str:
        return self.workers.call(partial(pick_dtype, config=self.model.config), self.spec)

    def render(self, file: DataFile) -> NewSource:
        settings = self.settings
        exchanges, _ = self.model.renderer.render_all(file.rows, self.model.context, settings.limit, settings.reply)
        if max(tokens.ids.max() for tokens in exchanges) >= self.model.config.vocab_size:
            raise UserError(f"The tokenizer of {self.spec.name} has tokens that the model lacks. Use its own.")
        rows = []
        for row, tokens, conversation in zip(file.rows, exchanges, file.conversations.tolist(), strict=True):
            # Some templates end a prompt in an assistant's token, and truncation may cut a reply off.
            is_answered = has_reply(row) and tokens.roles[-1] == ASSISTANT
            rows.append(RenderedRow(tokens, conversation, prompt_fingerprint(tokens), is_answered))
        return NewSource(
            source=file.source(settings.part_tokens, sum(bool(tokens.text_forms) for tokens in exchanges)),
            rows=rows,
            annotate=partial(_annotations, file, exchanges),
            unanswered=self._unanswered(file, exchanges),
        )

    def _unanswered(self, file: DataFile, exchanges: Sequence[Tokens]) -> list[int]:
        """The rows that get a reply. One whose end was cut off gets none."""
        limit = self.settings.limit
        if self.settings.reply is None:
            return []
        numbers = []
        for number, (row, prompt) in enumerate(zip(file.rows, exchanges, strict=True)):
            if not has_reply(row) and (not prompt.truncated or limit.too_long == "keep-end"):
                numbers.append(number)
                if limit.max_tokens:  # a row that its reply could make too long is refused before any is written
                    within_limit(row, prompt.with_reply(np.zeros(self.settings.reply, np.int32)), None, limit)
        return numbers

    def with_replies(self, new: NewSource, files: Files, manifest: Manifest) -> list[RenderedRow]:
        """The rows, with the model's replies for those that are to have one."""
        if not new.unanswered:
            return new.rows
        limit = self.settings.limit
        assert manifest.sampling is not None
        prompts = []
        for number in new.unanswered:
            sampling = manifest.sampling.other_kind() if number in new.other_kind else manifest.sampling
            prompts.append(Prompt(new.rows[number].tokens.ids, sampling))
        replies = replies_to(prompts, files, self._recorder(manifest.contents), self.workers)
        rows = list(new.rows)
        truncated = 0
        for number, reply in zip(new.unanswered, replies, strict=True):
            row = rows[number].with_reply(reply.ids, reply.cut)
            if limit.max_tokens and row.tokens.length > limit.max_tokens:
                truncated += not row.tokens.truncated
                row = row.truncated_to(limit.max_tokens, keep_start=limit.too_long == "keep-start")
            rows[number] = row
        if truncated:
            log.warning(f"Truncated {truncated} more exchanges, which their replies took past --max-tokens.")
        return rows

    def _recorder(self, contents: Contents) -> Recorder:
        return Recorder(self.spec, contents, self.settings.batch_tokens)

    def measure(self, contents: Contents) -> ModelStatistics:
        ids = reference_ids(self.model.tokenizer, self.model.context)
        fixed_text = fixed_exchanges(self.model.renderer, self.model.context)
        return self.workers.call(partial(self._recorder(contents).measure, ids), fixed_text)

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


def _annotations(file: DataFile, exchanges: Sequence[Tokens], table: RowTable) -> list[Annotation]:
    """The table may have been written from the same conversations in another order."""
    ids = [row.id for row in file.rows]
    numbers = match_rows(file_keys(file), row_keys(table["conversation"], ids))
    has_offsets = NOT_FOUND not in numbers
    if not has_offsets:  # it was upgraded from format 1
        fingerprints = np.array([tokens.fingerprint for tokens in exchanges])
        numbers = match_rows(row_keys(fingerprints, ids), row_keys(table["fingerprint"], ids))
    if NOT_FOUND in numbers:
        raise UserError(f"The labels of {file.name} are lost, and it now gives other tokens. Choose another --out.")
    annotations = []
    for place, row in enumerate(file.rows[number] for number in numbers):
        marks = Marks.locate(row.messages, table.alignment(place)) if has_offsets and has_marks(row) else None
        annotations.append(Annotation.of(row, marks))
    return annotations
