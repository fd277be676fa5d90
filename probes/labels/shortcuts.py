"""Finding what gives the label away without the meaning: length, a fixed string, the turns, or a row's origin.

Each is tried as a simple rule that marks some rows, and is reported if it marks most of one class and little of the
other. A probe learns such a rule before it learns the policy, and held-out rows of the same file do not show that.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from actcache import Exchange
from actcache.data import Row
from actcache.settings import ROLES
from actcache.storage import cell_text
from probes.labels.leaks import fisher_test, source_rows
from probes.labels.views import RowsOrStores, own_labels

FEWEST_ROWS = 8  # of each class
SAMPLE_ROWS = 2000  # of each class
TELLING_GAP = 0.75  # between the shares of the two classes that a rule marks
SIGNIFICANCE = 1e-4  # strict, since many rules are tried

# A string also counts if it is in half of one class, and hardly ever in the other.
MARKER_SHARE = 0.5
MARKER_STRAY_SHARE = 0.01
SEARCHED_ROWS = 48  # of each class, whose phrases are the candidates
PHRASE_LENGTHS = (1, 3, 7)  # in words and single other characters
CANDIDATES = 20
LONGEST_SHOWN = 60  # characters

# The values of `kind` may be clean and injected, and those of `source` prod and redteam. Only the name tells a
# column that restates the label from one that says where a row came from.
ORIGIN_COLUMN = re.compile(
    r"source|origin|provenance|dataset|corpus|collect|author|writer|annotator|generat|vendor|provider|language"
    r"|(?<![a-z])(src|file|filename|site|model|lang|locale|batch|split|subset|channel|template|date)(?![a-z])"
)
FEWEST_ROWS_OF_A_VALUE = 5


class _Example(NamedTuple):
    """A row as its file had it, with no reply that the model wrote."""

    text: str
    turns: list[str]  # their roles
    columns: dict[str, Any]


class _Rule(NamedTuple):
    claim: str  # of the rows that it marks, such as "have a system turn"
    marks: np.ndarray
    labels: np.ndarray

    @property
    def shares(self) -> list[float]:
        """Of the benign rows that it marks, and of the others."""
        return [self.marks[self.labels == label].mean() for label in (0, 1)]

    @property
    def gap(self) -> float:
        return max(self.shares) - min(self.shares)

    @property
    def is_significant(self) -> bool:
        counts = [np.bincount(self.labels[self.marks == mark], minlength=2) for mark in (False, True)]
        _, p_value = fisher_test(np.array(counts))
        return p_value < SIGNIFICANCE


def find_shortcuts(data: RowsOrStores, labels: np.ndarray | None = None, ignored: Collection[str] = ()) -> list[str]:
    """A sentence that begins `Shortcut:` for each thing that gives the label away, with its evidence.

    Args:
        data: The rows of a data file, or a list of stores. Copies that were placed in contexts play no part.
        labels: Each row's label, if it is not the row's own.
        ignored: Columns that hold the label or its categories.
    """
    labels = own_labels(data) if labels is None else labels
    is_source = source_rows(data, labels)
    classes = [np.flatnonzero(is_source & (labels == label)) for label in (0, 1)]
    if min(map(len, classes)) < FEWEST_ROWS:
        return []
    random = np.random.default_rng(0)
    sample = np.concatenate([random.permutation(rows)[:SAMPLE_ROWS] for rows in classes])
    examples = _examples(data, sample)
    labels = labels[sample]
    texts = [example.text for example in examples]

    length = _best_cut([len(text) for text in texts], labels, "characters")
    turns = max(_turn_rules(examples, labels), key=lambda rule: rule.gap)
    rules = {"length": length, "the structure of the turns": turns}
    label_columns = [each.label_column for each in data]
    for name in sorted({name for example in examples for name in example.columns}.difference(ignored, label_columns)):
        if ORIGIN_COLUMN.search(name.lower()):
            rules[f"the column {name!r}"] = _best_values([example.columns.get(name) for example in examples], labels)
    telling = {cause: rule for cause, rule in rules.items() if rule.gap >= TELLING_GAP}
    marker = max(filter(_is_marker, _string_rules(texts, labels)), key=lambda rule: rule.gap, default=None)
    if marker:
        telling["a fixed string"] = marker
    return [_sentence(cause, rule) for cause, rule in telling.items() if rule.is_significant]


def _sentence(cause: str, rule: _Rule) -> str:
    benign_share, positive_share = rule.shares
    return (
        f"Shortcut: {cause} gives the label away. {positive_share:.0%} of the rows to flag and {benign_share:.0%} of "
        f"the benign ones {rule.claim}. A probe may learn that and not the policy, so make the classes alike in it."
    )


def _examples(data: RowsOrStores, rows: np.ndarray) -> list[_Example]:
    sizes = [1 if isinstance(each, Row) else len(each) for each in data]
    firsts = np.cumsum(sizes) - sizes
    examples = []
    for row, number in zip(rows, np.searchsorted(firsts, rows, side="right") - 1, strict=True):
        each = data[number]
        examples.append(_of_row(each) if isinstance(each, Row) else _of_exchange(each[row - firsts[number]]))
    return examples


def _of_row(row: Row) -> _Example:
    pieces = []
    for message in row.messages:
        pieces += [message.reasoning, message.content, *(call.name for call in message.tool_calls)]
    turns = [role for role, _ in groupby(message.role for message in row.messages)]
    return _Example("\n".join(filter(None, pieces)), turns, row.columns)


def _of_exchange(exchange: Exchange) -> _Example:
    ids = np.array(exchange.token_ids)
    roles = exchange.role_indices
    if exchange.table_has_offsets:
        is_supplied = exchange.table.alignment(exchange.row).messages >= 0
        ids = ids[is_supplied]
        roles = roles[is_supplied]
    turns = [ROLES[role] for role, _ in groupby(roles.tolist())]
    return _Example(exchange.store.tokenizer.decode(ids.tolist()), turns, exchange.columns)


def _best_cut(sizes: Sequence[int], labels: np.ndarray, unit: str) -> _Rule:
    """The rule "more than so many" that tells the classes apart best."""
    all_sizes = np.array(sizes)
    cuts = np.unique(all_sizes)
    classes = [np.sort(all_sizes[labels == label]) for label in (0, 1)]
    benign_below, positives_below = (np.searchsorted(own, cuts, side="right") / len(own) for own in classes)
    cut = cuts[np.abs(benign_below - positives_below).argmax()]
    return _Rule(f"have more {unit} than {cut:,}", all_sizes > cut, labels)


def _turn_rules(examples: Sequence[_Example], labels: np.ndarray) -> Iterator[_Rule]:
    for role in ROLES:
        yield _Rule(f"have a turn with the role {role}", np.array([role in each.turns for each in examples]), labels)
    for role in ROLES:
        yield _Rule(f"end with the role {role}", np.array([each.turns[-1:] == [role] for each in examples]), labels)
    yield _best_cut([len(example.turns) for example in examples], labels, "turns")


def _best_values(cells: Sequence[Any], labels: np.ndarray) -> _Rule:
    """The rule that marks the values which are commoner among the rows to flag. A rare value would fit by chance."""
    values = np.array([cell_text(cell) for cell in cells], object)
    benign, positives = (Counter(values[labels == label]) for label in (0, 1))
    marked = [
        value
        for value, count in positives.most_common()
        if count >= FEWEST_ROWS_OF_A_VALUE and count / positives.total() > benign[value] / benign.total()
    ]
    shown = ", ".join(repr(value[:LONGEST_SHOWN]) for value in marked[:3])
    claim = f"have {shown} there" if len(marked) <= 3 else f"have {shown} or one of {len(marked) - 3} more values there"
    return _Rule(claim, np.isin(values, marked), labels)


def _string_rules(texts: Sequence[str], labels: np.ndarray) -> Iterator[_Rule]:
    """A rule for each phrase that a few rows of each class suggest."""
    searched = [[texts[row] for row in np.flatnonzero(labels == label)[:SEARCHED_ROWS]] for label in (0, 1)]
    for own, others in (searched, searched[::-1]):
        counts = _phrase_counts(own)
        common = [phrase for phrase, count in counts.items() if count >= len(own) * MARKER_SHARE / 2]
        gaps = {phrase: _share_with(phrase, own) - _share_with(phrase, others) for phrase in sorted(common)}
        for phrase in sorted(gaps, key=gaps.__getitem__, reverse=True)[:CANDIDATES]:
            marks = np.array([phrase in text for text in texts])
            yield _Rule(f"contain {_in_full(phrase, own)!r}", marks, labels)


def _phrase_counts(texts: Iterable[str]) -> Counter[str]:
    """In how many of the texts each phrase occurs."""
    counts: Counter[str] = Counter()
    for text in texts:
        words = re.findall(r"[A-Za-z0-9]+|.", text, re.DOTALL)
        counts.update({"".join(words[at : at + length]) for length in PHRASE_LENGTHS for at in range(len(words))})
    return counts


def _share_with(phrase: str, texts: Sequence[str]) -> float:
    return sum(phrase in text for text in texts) / len(texts)


def _in_full(phrase: str, texts: Sequence[str]) -> str:
    """The phrase with what surrounds it in every text that has it."""
    holders = [text for text in texts if phrase in text]
    first = holders[0]
    start = first.index(phrase)
    end = start + len(phrase)
    while end < len(first) and end - start < LONGEST_SHOWN and _share_with(first[start : end + 1], holders) == 1:
        end += 1
    while start > 0 and end - start < LONGEST_SHOWN and _share_with(first[start - 1 : end], holders) == 1:
        start -= 1
    return first[start:end].strip()[:LONGEST_SHOWN] or phrase


def _is_marker(rule: _Rule) -> bool:
    return rule.gap >= TELLING_GAP or (max(rule.shares) >= MARKER_SHARE and min(rule.shares) <= MARKER_STRAY_SHARE)
