"""What each probe of a bank is to predict, and its loss on a block. A label of -1 leaves a row or a token out.

Shapes: Q questions, P probes, V values of a token, E exchanges, T tokens of a block, N stored tokens of a corpus.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from probes.bank.bank import Bank, Group
from probes.bank.batches import Batch, Batches
from probes.bank.corpus import Corpus
from probes.bank.feed import Loaded, to_device
from probes.core.target import Target
from probes.labels import joined_labels, token_labels

UNKNOWN = -1


class Question(NamedTuple):
    """Probes with the same question have the same labels."""

    target: Target
    of_tokens: bool


class Labels:
    """A corpus's answers to some questions. For a question of tokens, a row's label is the highest of its tokens'."""

    def __init__(self, corpus: Corpus, questions: Iterable[Question]) -> None:
        distinct = dict.fromkeys(questions)
        of_tokens = [question for question in distinct if question.of_tokens]
        of_rows = [question for question in distinct if not question.of_tokens]
        # The questions of tokens come first, so that one number finds a question in both tables.
        self.numbers = {question: number for number, question in enumerate(of_tokens + of_rows)}
        self.tokens_QN = np.full((len(of_tokens), corpus.stored.sum()), UNKNOWN, np.int8)
        for question, labels_N in zip(of_tokens, self.tokens_QN, strict=True):
            _fill_token_labels(labels_N, corpus, question.target)
        rows = [np.maximum.reduceat(labels_N, corpus.first_token) for labels_N in self.tokens_QN]
        rows += [joined_labels(corpus.stores, question.target) for question in of_rows]
        self.rows_QE = np.stack(rows)


def _fill_token_labels(labels_N: np.ndarray, corpus: Corpus, target: Target) -> None:
    exchanges = (exchange for store in corpus.stores for exchange in store)
    for first, exchange in zip(corpus.first_token.tolist(), exchanges, strict=True):
        own = token_labels(exchange, target)
        if own is not None:
            labels_N[first : first + len(own)] = own
    if corpus.is_read_N is not None:
        labels_N[~corpus.is_read_N] = UNKNOWN


class BlockLoss:
    """Call it with each group's values. `questions_P` has the number of each probe's question in `labels`."""

    def __init__(self, bank: Bank, labels: Labels, questions_P: np.ndarray, loaded: Loaded, batches: Batches) -> None:
        self._bank = bank
        self._labels = labels
        self._questions_P = questions_P
        self._tokens = loaded.tokens
        self._batches = batches
        given_PE = labels.rows_QE[np.ix_(questions_P, loaded.block.rows)]
        both = np.stack([given_PE != UNKNOWN, given_PE == 1]).astype(np.float32)
        self._is_known_PE, self._labels_PE = to_device(both, bank.feed.device)
        self._token_labels = {
            group.extent.probes.start: self._padded_token_labels(group)
            for group in bank.groups
            if group.aggregator.learns_from_tokens
        }

    def __call__(self, values: Sequence[Tensor]) -> Tensor:
        """Each probe's loss, summed over the exchanges that have a label for it."""
        losses_PE = torch.cat(list(self._bank.measure(values, self._batches, self._loss)), 1)
        return (losses_PE * self._is_known_PE).sum(1)

    def _padded_token_labels(self, group: Group) -> list[Tensor]:
        labels_PT = self._labels.tokens_QN[:, self._tokens][self._questions_P[group.extent.probes]]
        return self._batches.pad(to_device(labels_PT, self._bank.feed.device).float(), fill=UNKNOWN)

    def _loss(self, group: Group, values_PVET: Tensor, batch: Batch) -> Tensor:
        if group.aggregator.learns_from_tokens:
            labels = self._token_labels[group.extent.probes.start][batch.number]
        else:
            labels = self._labels_PE[group.extent.probes, batch.exchanges]
        return group.aggregator.loss(values_PVET, batch.padding, labels)
