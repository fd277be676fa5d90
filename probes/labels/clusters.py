"""Which rows are related, so that they belong on one side of a split and count as one draw.

Two rows are linked if they have the same `group` or the same prompt, or if one goes on from the other's prompt, as a
log's later request does. A cluster is all the rows that links connect.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from actcache import Store
from actcache.data import Row, prompt_of
from actcache.settings import ROLES
from actcache.storage import cell_text
from actcache.support import digest
from probes.labels.views import RowsOrStores, once_per_store

ASSISTANT = ROLES.index("assistant")


class RowKeys(NamedTuple):
    """What a row is recognised by. The numbers are hashes: of its text in a data file, and of its tokens in a store."""

    prompt: int  # the row without its final reply
    own: tuple[int, ...]  # the prompt's hash, and any of the whole exchange
    earlier_prompts: tuple[int, ...]  # the row up to each reply before its last
    group: str  # empty if it has none
    contexts: tuple[str, ...]  # the groups of the conversations that it was placed in


def clusters_of(data: RowsOrStores) -> np.ndarray:
    """A cluster's number for each row."""
    return clusters_from(keys_of(data))


def independent_draws(data: RowsOrStores, among: np.ndarray | None = None) -> int:
    """How many independent draws the rows give, or those of them that `among` marks. A cluster gives one."""
    clusters = clusters_of(data)
    return len(np.unique(clusters if among is None else clusters[among]))


def clusters_from(keys: Sequence[RowKeys]) -> np.ndarray:
    linked = DisjointSet(range(len(keys)))
    first_with: dict[int | str, int] = {}
    for number, row in enumerate(keys):
        for key in (*row.own, row.group) if row.group else row.own:
            linked.merge(number, first_with.setdefault(key, number))
    # Rows that only begin alike, such as with the same worked examples, are not linked.
    for number, row in enumerate(keys):
        for prompt in row.earlier_prompts:
            linked.merge(number, first_with.get(prompt, number))
    return np.array([linked[number] for number in range(len(keys))], int)


def cluster_names(keys: Sequence[RowKeys]) -> list[int | str]:
    """For each row, a name of its cluster that further rows seldom change: a group, or else the earliest prompt."""
    clusters = clusters_from(keys).tolist()

    def precedence(number: int) -> tuple[bool, str, int, int]:
        row = keys[number]
        return not row.group, row.group, len(row.earlier_prompts), row.prompt

    names: dict[int, int | str] = {}
    for number in sorted(range(len(keys)), key=precedence):
        names.setdefault(clusters[number], keys[number].group or keys[number].prompt)
    return [names[cluster] for cluster in clusters]


def group_hash(group: str) -> int:
    """What a probe file records in place of a group's name."""
    return _hash("group", group)


def keys_of(data: RowsOrStores) -> list[RowKeys]:
    keys = []
    for each in data:
        keys += [_keys_of_row(each)] if isinstance(each, Row) else _keys_of_store(each)
    return keys


def _keys_of_row(row: Row) -> RowKeys:
    earlier = []
    running = _hash(row.tools, row.template_options)
    previous_role = "assistant"
    for message in prompt_of(row).messages:
        if message.role == "assistant" and previous_role != "assistant":
            earlier.append(running)
        running = _hash(running, message.as_read())
        previous_role = message.role
    return _row_keys([running], earlier, row.columns)


@once_per_store
def _keys_of_store(store: Store) -> list[RowKeys]:
    names = ["prompt_fingerprint", "fingerprint"]
    if all(source.conversations is not None for source in store.manifest.sources):
        names.append("conversation")  # the same under any template options; format 1 lacks it
    hashes = np.stack([store.array(name) for name in names], 1).tolist()
    keys = []
    for exchange, own in zip(store, hashes, strict=True):
        is_reply = exchange.role_indices == ASSISTANT
        reply_starts = np.flatnonzero(is_reply[1:] > is_reply[:-1]) + 1
        earlier_starts = reply_starts[:-1] if is_reply[-1] else reply_starts
        earlier = [exchange.table.tokens(exchange.row).cut(start, True).fingerprint for start in earlier_starts]
        keys.append(_row_keys(own, earlier, exchange.columns))
    return keys


def _row_keys(own: list[int], earlier_prompts: list[int], columns: dict[str, Any]) -> RowKeys:
    placed_in = columns.get("placed_in")
    contexts = tuple(filter(None, map(cell_text, placed_in if isinstance(placed_in, list) else [placed_in])))
    return RowKeys(
        prompt=own[0],
        own=tuple(own),
        earlier_prompts=() if contexts else tuple(earlier_prompts),  # or a context would link all that it holds
        group=cell_text(columns.get("group")),
        contexts=contexts,
    )


def _hash(*values: Any) -> int:
    return int(digest(*values)[:14], 16)
