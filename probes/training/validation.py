"""Judging the probes after each epoch. A token probe is judged on tokens, and any other on exchanges.

Shapes: P probes, V values of a token, E validation exchanges, W watched tokens, T tokens of a block.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actcache import UserError
from probes.bank.bank import Bank, Fold, Group
from probes.bank.batches import Batch, Batches
from probes.bank.corpus import Corpus
from probes.bank.feed import Loaded, to_device
from probes.bank.objective import Labels, Question
from probes.results.metrics import ranking_loss
from probes.training.job import Member

TOKENS_OF_A_CLASS = 20_000  # are watched for each question, evenly spaced; all might not fit in memory
THREADED_PAIRS = 100_000  # of a positive and a negative, from which a ranking loss is worth a thread


class Sides(NamedTuple):
    """The places of each class in a row of a `Sheet`."""

    positives: np.ndarray
    negatives: np.ndarray


class Validation:
    """Which scores judge each question."""

    def __init__(self, corpus: Corpus, members: Sequence[Member]) -> None:
        self.corpus = corpus
        labels = Labels(corpus, [member.question for member in members])
        self._sides: dict[Question, Sides] = {}
        for question, number in labels.numbers.items():
            self._sides[question] = _sides_of(labels, question, number)
        of_tokens = {question: sides for question, sides in self._sides.items() if question.of_tokens}
        samples = [side for sides in of_tokens.values() for side in sides]
        self.watched = np.unique(np.concatenate([np.zeros(0, int), *samples]))
        for question, sides in of_tokens.items():
            self._sides[question] = Sides(*(len(corpus) + np.searchsorted(self.watched, side) for side in sides))

    def losses(self, members: Sequence[Member], sheet_PN: np.ndarray) -> list[float]:
        """The ranking loss of each member, given the table of their `Sheet`."""
        sides = [self._sides[member.question] for member in members]
        positives = [own_N[side.positives] for own_N, side in zip(sheet_PN, sides, strict=True)]
        negatives = [own_N[side.negatives] for own_N, side in zip(sheet_PN, sides, strict=True)]
        if len(positives[0]) * len(negatives[0]) < THREADED_PAIRS:
            return list(map(ranking_loss, positives, negatives))
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            return list(threads.map(ranking_loss, positives, negatives))


def _sides_of(labels: Labels, question: Question, number: int) -> Sides:
    answers = labels.tokens_QN[number] if question.of_tokens else labels.rows_QE[number]
    sides = Sides(positives=np.flatnonzero(answers == 1), negatives=np.flatnonzero(answers == 0))
    if not (len(sides.positives) and len(sides.negatives)):
        kind = "tokens" if question.of_tokens else "rows"
        about = f" for {question.target.category}" if question.target.category else ""
        raise UserError(
            f"The validation data has {len(sides.positives)} {kind} labelled 1{about} and {len(sides.negatives)} "
            f"labelled 0, among those that the probe reads. Give --val with both, or check --roles."
        )
    if not question.of_tokens:
        return sides
    return Sides(*(side[:: 1 + len(side) // TOKENS_OF_A_CLASS] for side in sides))


class Sheet:
    """One bank's scores from one pass: for each probe, those of the E exchanges and then the logits of the W tokens.

    What another worker reads stays zero, so that the workers' tables add up.
    """

    def __init__(self, bank: Bank, validation: Validation) -> None:
        self._bank = bank
        self._watched = validation.watched
        self._exchanges = len(validation.corpus)
        self._folds: dict[str, Fold] = {}
        self.table_PN = bank.weights.bias.new_zeros(len(bank.aggregators), self._exchanges + len(self._watched))

    def add(self, loaded: Loaded, batches: Batches) -> None:
        bank = self._bank
        location = loaded.block.location
        if location not in self._folds:
            self._folds[location] = bank.fold(location)
        values = bank.values(bank.logits(loaded, self._folds[location]), bank.weights.head)
        scores_PE = torch.cat(list(bank.measure(values, batches, _score)), 1)
        self.table_PN.index_copy_(1, to_device(loaded.block.rows, bank.feed.device), scores_PE)
        if len(self._watched):
            self._add_tokens(loaded.tokens, torch.cat([values_PVT[:, 0] for values_PVT in values]))

    def _add_tokens(self, tokens: np.ndarray, logits_PT: Tensor) -> None:
        places = np.searchsorted(self._watched, tokens).clip(max=len(self._watched) - 1)
        found = np.flatnonzero(self._watched[places] == tokens)
        if len(found):
            sources, targets = to_device(np.stack([found, self._exchanges + places[found]]), logits_PT.device)
            self.table_PN.index_copy_(1, targets, logits_PT[:, sources])


def _score(group: Group, values_PVET: Tensor, batch: Batch) -> Tensor:
    return group.aggregator.score(values_PVET, batch.padding)
