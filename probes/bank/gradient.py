"""What each probe of a bank is to predict, and the gradient of its loss over the blocks of one update.

Autograd runs only from the logits on. The product's backward pass reads the codes again, so no activation is kept.
Shapes are those of bank.py, with Q questions and N stored tokens of a corpus.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from actcache.storage import UNLABELLED
from probes.bank.bank import Bank, Batch, Batches, Fold, Group
from probes.bank.loader import LoadedBlock, Tile, to_device
from probes.bank.sampler import Corpus
from probes.bank.weights import Weights
from probes.core.target import Target
from probes.labels import joined_labels, token_labels

# Takes each group's values [P, V, T] for a block. Gives each probe's loss, summed over the block's exchanges.
Loss = Callable[[Sequence[Tensor]], Tensor]


class Question(NamedTuple):
    """Probes with the same question have the same labels."""

    target: Target
    of_tokens: bool


class Labels:
    """A corpus's answers to some questions, in which -1 leaves a row or a token out.

    For a question of tokens, a row's label is the highest of its tokens'.
    """

    def __init__(self, corpus: Corpus, questions: Iterable[Question]) -> None:
        distinct = dict.fromkeys(questions)
        of_tokens = [question for question in distinct if question.of_tokens]
        of_rows = [question for question in distinct if not question.of_tokens]
        # The questions of tokens come first, so that one number finds a question in both tables.
        self.numbers = {question: number for number, question in enumerate(of_tokens + of_rows)}
        self.tokens_QN = np.full((len(of_tokens), corpus.stored.sum()), UNLABELLED, np.int8)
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
        labels_N[~corpus.is_read_N] = UNLABELLED


class BlockLoss:
    """Call it with each group's values. `questions_P` has the number of each probe's question in `labels`."""

    def __init__(
        self, bank: Bank, labels: Labels, questions_P: np.ndarray, loaded: LoadedBlock, batches: Batches
    ) -> None:
        self._bank = bank
        self._labels = labels
        self._questions_P = questions_P
        self._tokens = loaded.tokens
        self._batches = batches
        given_PE = labels.rows_QE[np.ix_(questions_P, loaded.block.rows)]
        both = np.stack([given_PE != UNLABELLED, given_PE == 1]).astype(np.float32)
        self._is_known_PE, self._labels_PE = to_device(both, bank.loader.device)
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
        return self._batches.pad(to_device(labels_PT, self._bank.loader.device).float(), fill=UNLABELLED)

    def _loss(self, group: Group, values_PVET: Tensor, batch: Batch) -> Tensor:
        if group.aggregator.learns_from_tokens:
            labels = self._token_labels[group.extent.probes.start][batch.number]
        else:
            labels = self._labels_PE[group.extent.probes, batch.exchanges]
        return group.aggregator.loss(values_PVET, batch.padding, labels)


class _StoreSums(NamedTuple):
    """Gradients with respect to one store's fold."""

    fold: Fold
    weights_KLW: Tensor
    bias_C: Tensor


class Gradient:
    """Each probe's loss is multiplied by its number in `factors_P`."""

    def __init__(self, bank: Bank, factors_P: Tensor) -> None:
        self.bank = bank
        self._factors_P = factors_P
        self._head_N = torch.zeros_like(bank.weights.head)
        self._sums: dict[str, _StoreSums] = {}

    def add(self, loaded: LoadedBlock, loss: Loss) -> Tensor:
        """Add one block, and return its losses [P]."""
        sums = self._sums_for(loaded.block.location)
        logits_CT = self.bank.logits(loaded, sums.fold).requires_grad_()
        head_N = self.bank.weights.head.detach().requires_grad_()
        with torch.enable_grad():
            losses_P = loss(self.bank.values(logits_CT, head_N))
            total = losses_P @ self._factors_P
        of_logits_CT, of_head_N = torch.autograd.grad(total, [logits_CT, head_N], materialize_grads=True)
        self._head_N += of_head_N
        sums.bias_C.add_(of_logits_CT.sum(1))
        of_logits_GKT = self.bank.layout.spread_logits(of_logits_CT)
        first = 0
        for tile in loaded.tiles():
            stop = first + len(tile.rows_T)
            self._multiply_back(tile, of_logits_GKT[..., first:stop], sums)
            first = stop
        return losses_P.detach()

    def write_to(self, total: Weights) -> None:
        """Fill tensors that are shaped like the bank's weights."""
        layout = self.bank.layout
        total.weight.zero_()
        total.bias.zero_()
        total.head.copy_(self._head_N)
        for location, sums in self._sums.items():
            of_shift_GK = layout.spread_logits(sums.bias_C[:, None])[..., 0]
            of_weights_KLF = self.bank.conversions[location].unfold(sums.weights_KLW, of_shift_GK)
            total.weight.add_(layout.gather_weights(of_weights_KLF))
            total.bias.add_(sums.bias_C)

    def _sums_for(self, location: str) -> _StoreSums:
        if location not in self._sums:
            fold = self.bank.fold(location)
            weights_KLW = fold.bias_C1.new_zeros(fold.product.weights_KLW.shape)
            self._sums[location] = _StoreSums(fold, weights_KLW, torch.zeros_like(self.bank.weights.bias))
        return self._sums[location]

    def _multiply_back(self, tile: Tile, of_logits_GKT: Tensor, sums: _StoreSums) -> None:
        product = sums.fold.product
        # Finding the tokens that a sparse gradient touches would make a GPU's host wait, which costs more than zeros.
        if not tile.rows_T.is_cpu or product.by_plane:
            product.backward(tile, of_logits_GKT, sums.weights_KLW)
            return
        is_sparse = [aggregator.sparse for aggregator in self.bank.aggregators]
        for extent in self.bank.extents(is_sparse):
            own_GKT = of_logits_GKT[:, extent.columns]
            if is_sparse[extent.probes.start]:
                touched_T = own_GKT[0].ne(0).any(0).nonzero()[:, 0]
                product.backward(tile.take(touched_T), own_GKT[..., touched_T], sums.weights_KLW[extent.columns])
            else:
                product.backward(tile, own_GKT, sums.weights_KLW[extent.columns])
