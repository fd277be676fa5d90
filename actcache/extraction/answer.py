"""The rows of a store, with the model's own replies in place of theirs. It needs only their stored tokens."""

import os
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from actcache.data.row import SAMPLE_CALL, SAMPLE_RESULT, Message, Row
from actcache.errors import UserError
from actcache.extraction.builder import Builder
from actcache.extraction.cache import ANSWERS, find_or_add
from actcache.extraction.config import ExtractSettings
from actcache.extraction.sources import NewSource, row_keys
from actcache.model.prefixes import common_length
from actcache.model.record import RENDERING, Sampling, sampling_used
from actcache.model.tokens import Tokens, prompt_length
from actcache.settings import ROLES
from actcache.storage.labels import Annotation, Marks, Run
from actcache.storage.locations import open_files
from actcache.storage.manifest import Source
from actcache.storage.store import Exchange, Store, open
from actcache.storage.table import RenderedRow
from actcache.support.seals import digest
from actcache.workers import Workers, using

_USER = Message("user", "1")
_REPLY = Message("assistant", "1")


def answer(
    store: str | os.PathLike | Store,
    folder: str | os.PathLike,
    *,
    reply: int,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: int = 0,
    twice: bool = False,
    model: str | os.PathLike | None = None,
    adapter: str | os.PathLike | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
    workers: Workers | int | None = None,
) -> Store:
    """A store's rows in order, with their ids, labels and columns, and each with the model's own final reply.

    A truncated row, and one that leaves no room for a reply, stay as they are.

    Args:
        store: A store or a view. The new rows have its model, sites, layers and encoding.
        folder: Where the new rows are kept, so that the model answers each only once.
        reply: The longest reply, in tokens. A prompt near the end of the model's context gets the room that is left.
        temperature: 0 is greedy. Like `top_p` and `top_k`, it is the model's own by default.
        seed: Of the sampling.
        twice: Whether to follow each row by a copy with the other kind of reply: greedy if its own is sampled, and
            else sampled at temperature 1. That is much faster than two calls, since the two share their prompt.
        model: Where the store's model is now, if it has moved. The same goes for `adapter`.
    """
    source = open(store)
    if not len(source):
        raise UserError(f"The view {source.name} has no rows to answer. Select some.")
    copies = 2 if twice else 1
    # Copies are added side by side, and equal keys are matched in order, so an odd row always has the other kind.
    source = source.select(np.arange(len(source)).repeat(copies))
    asked: dict[str, Any] = {"reply": reply, "temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed}
    renderings = sorted({each.rendering for each in source.manifest.sources})
    sampling = repr(ExtractSettings(**asked).sampling)
    key = digest(source.manifest.contents.digest, renderings, RENDERING, sampling, seed, copies)
    files = open_files(f"{open_files(folder).location}/{source.files.name}{ANSWERS}{key[:16]}.zarr")
    with using(workers) as pool:
        no_limit = {"max_tokens": None, "too_long": None}  # which would cut off the replies
        loading = {"adapter": adapter, "device": device, "trust_remote_code": trust_remote_code}
        builder = Builder.like(source.manifest, files, model, pool, **asked, **no_limit, **loading)
        answered = find_or_add(
            builder,
            row_keys(source.array("conversation"), source.ids),
            render=lambda numbers: _Prompts(builder, source.select(numbers)).new_source(numbers % copies == 1),
            annotate=lambda _, rows: dict(zip(rows, map(_annotation, source), strict=True)),
        )
    return answered.as_dataset(source.name, source.label_column, source.sites)


class _Header(NamedTuple):
    """What turns the stored tokens of a prompt into those that ask for a reply."""

    dropped: int  # tokens at its end
    ids: np.ndarray
    roles: np.ndarray


class _Prompts:
    """Makes prompts of a view's rows."""

    def __init__(self, builder: Builder, source: Store) -> None:
        self.source = source
        self.settings = builder.settings
        self.model = builder.runner.model
        self._header = cache(self._find_header)

    def new_source(self, is_second: np.ndarray) -> NewSource:
        """`is_second` marks the rows that get the other kind of reply."""
        assert self.settings.sampling is not None
        sampling = sampling_used(self.settings.sampling, self.model.generation_config)
        rows = []
        unanswered = []
        for number, exchange in enumerate(self.source):
            row = exchange.table.rendered(exchange.row)
            prompt = self._prompt(row)
            if prompt is not None:
                written = self._earlier_reply(row, sampling.other_kind() if is_second[number] else sampling)
                row = RenderedRow(prompt, row.conversation, row.prompt_fingerprint, has_reply=False)
                if written is None:
                    unanswered.append(number)
                else:
                    row = row.with_reply(*written)
            rows.append(row)
        conversations = digest(self.source.array("conversation").tolist())
        source = Source(
            name=self.source.name,
            digest=conversations,
            rows=len(rows),
            part_tokens=self.settings.part_tokens,
            rendering=RENDERING,
            conversations=conversations,
            labels="",
            label_column=self.source.label_column,
        )
        return NewSource(
            source=source,
            rows=rows,
            annotate=lambda _: list(map(_annotation, self.source)),
            unanswered=unanswered,
            other_kind=set(np.flatnonzero(is_second).tolist()),
        )

    def _prompt(self, row: RenderedRow) -> Tokens | None:
        tokens = row.tokens
        length = prompt_length(tokens.roles[tokens.opening :])
        if tokens.truncated or not length:
            return None
        end = tokens.opening + length
        last_role = tokens.roles[end - 1]
        if row.written:
            prompt = _first(tokens, len(tokens.ids) - row.written)
        else:
            has_earlier_turns = bool((tokens.roles[:end] != last_role).any())
            header = self._header(ROLES[last_role], has_earlier_turns, bool(row.has_reply))
            prompt = _first(tokens, end - header.dropped).with_reply(header.ids)
            prompt.roles[len(prompt.ids) - len(header.ids) :] = header.roles
        if self.model.context is not None and len(prompt.ids) >= self.model.context:
            return None
        return prompt

    def _find_header(self, last_role: str, has_earlier_turns: bool, has_reply: bool) -> _Header:
        """From a sample prompt, rendered both as it would be stored and as it would be served."""
        messages: tuple[Message, ...] = (_USER,)  # which, with no template, is given as it is
        if last_role == "tool":
            messages = (_USER, SAMPLE_CALL, SAMPLE_RESULT)
        elif has_earlier_turns or has_reply:
            messages = (_USER, _REPLY, _USER)
        render = self.model.renderer.render
        stored = render(Row("sample", (*messages, _REPLY) if has_reply else messages))
        served = render(Row("sample", messages), generation_prompt=True, live=False)
        kept = stored.ids[: prompt_length(stored.roles)]
        common = common_length(kept, served.ids)
        return _Header(dropped=len(kept) - common, ids=served.ids[common:], roles=served.roles[common:])

    def _wrote_alike(self, wanted: Sampling) -> bool:
        """Whether the replies in the source were sampled so."""
        if ANSWERS in self.source.files.name:  # it may hold both kinds, and records only one
            return False
        earlier = self.source.sampling
        if earlier is None or earlier.temperature == 0 or wanted.temperature == 0:
            return earlier is not None and earlier.temperature == wanted.temperature
        same_seed = self.source.manifest.contents.seed == self.settings.seed
        return same_seed and replace(earlier, max_tokens=wanted.max_tokens) == wanted

    def _earlier_reply(self, row: RenderedRow, wanted: Sampling) -> tuple[list[int], bool] | None:
        """What the model would write again, and whether that is cut; or None if that is not known."""
        longest = wanted.max_tokens
        if not row.written or not self._wrote_alike(wanted) or (row.reply_cut and row.written < longest):
            return None
        return row.tokens.ids[-row.written :][:longest].tolist(), row.reply_cut or row.written > longest


def _first(tokens: Tokens, count: int) -> Tokens:
    return tokens.cut(count - tokens.opening, keep_start=True)._replace(truncated=False)


def _annotation(exchange: Exchange) -> Annotation:
    """Without the labels of the tokens of its old reply."""
    marks = exchange.annotation.marks
    if marks is None:
        return exchange.annotation
    end = prompt_length(exchange.role_indices)

    def in_prompt(runs: tuple[Run, ...]) -> tuple[Run, ...]:
        return tuple(run._replace(stop=min(run.stop, end)) for run in runs if run.start < end)

    return replace(exchange.annotation, marks=Marks(in_prompt(marks.searched), in_prompt(marks.flagged)))
