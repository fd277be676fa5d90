"""Which rows are related, so that they belong on one side of a split and count as one draw.

Two rows are linked if they have the same `group` or the same prompt, or if one goes on from the other's prompt, as a
log's later request does. A cluster is all the rows that links connect.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from actcache import Store
from actcache.data import Row, prompt_of
from actcache.model import prompt_length
from actcache.settings import ROLES
from actcache.storage import cell_text, digest_number
from actcache.support import digest
from probes.labels.views import RowsOrStores, joined_column, once_per_store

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
    first_with: dict[int | str, int] = {}
    links = []
    for number, row in enumerate(keys):
        links += [(number, first_with.setdefault(key, number)) for key in row.own]
        if row.group:
            links.append((number, first_with.setdefault(row.group, number)))
    # Rows that only begin alike, such as with the same worked examples, are not linked.
    for number, row in enumerate(keys):
        links += [(number, first_with[prompt]) for prompt in row.earlier_prompts if prompt in first_with]
    starts, ends = np.array(links, int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(links)), (starts, ends)), shape=(len(keys), len(keys)))
    return connected_components(graph, directed=False)[1]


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
    return _row_keys([running], earlier, row.columns.get("group"), row.columns.get("placed_in"))


@once_per_store
def _keys_of_store(store: Store) -> list[RowKeys]:
    names = ["prompt_fingerprint", "fingerprint", "conversation"]  # the last is the same under any template options
    hashes = np.stack([store.array(name) for name in names], 1).tolist()
    earlier = _earlier_prompts(store)
    columns = zip(joined_column([store], "group"), joined_column([store], "placed_in"), strict=True)
    return [_row_keys(hashes[row], earlier.get(row, []), *cells) for row, cells in enumerate(columns)]


def _earlier_prompts(store: Store) -> dict[int, list[int]]:
    """For each row that goes on after a reply, the fingerprints of its prompts before the last."""
    is_reply = store.role_indices() == ASSISTANT
    row_ends = np.cumsum(store.array("length"))
    after_replies = np.setdiff1d(np.flatnonzero(is_reply[:-1] & ~is_reply[1:]) + 1, row_ends)
    earlier = {}
    for row in np.unique(np.searchsorted(row_ends, after_replies)).tolist():
        exchange = store[row]
        tokens = exchange.table.tokens(exchange.row)
        roles = exchange.role_indices[: prompt_length(exchange.role_indices)]
        reply_starts = np.flatnonzero((roles[:-1] != ASSISTANT) & (roles[1:] == ASSISTANT)) + 1
        earlier[row] = [tokens.cut(start, keep_start=True).fingerprint for start in reply_starts.tolist()]
    return earlier


def _row_keys(own: list[int], earlier_prompts: list[int], group: Any, placed_in: Any) -> RowKeys:
    contexts = tuple(filter(None, map(cell_text, placed_in if isinstance(placed_in, list) else [placed_in])))
    return RowKeys(
        prompt=own[0],
        own=tuple(own),
        earlier_prompts=() if contexts else tuple(earlier_prompts),  # or a context would link all that it holds
        group=cell_text(group),
        contexts=contexts,
    )


def _hash(*values: Any) -> int:
    return digest_number(digest(*values))
