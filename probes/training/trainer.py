"""Training the probes of one job: a shared pass an epoch, and each probe with its own AdamW and early stopping.

After each epoch a token probe is judged on tokens, and any other on exchanges.
Shapes: P probes, V values of a token, E validation exchanges, W watched tokens, T tokens of a block.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from actcache import UserError
from actcache.storage import UNLABELLED, Chunk
from actcache.support import log, pick_device, progress
from probes.bank.bank import Bank, Batch, Batches, Fold, Group, conversions_for
from probes.bank.gradient import Labels, Question
from probes.bank.loader import Budget, LoadedBlock, Loader, block_tokens, choose_budget, to_device
from probes.bank.sampler import BlockLimits, Corpus, Sampler
from probes.bank.space import FeatureSpace, Scaling, draw_sample, measure_moments, measure_products, whitening_of
from probes.results.metrics import ranking_loss
from probes.training.checkpoint import TrainingCheckpoint, read_state
from probes.training.job import Job, Member, Replica, Trained
from probes.training.optimiser import BankOptimiser, Learner, initial_weights

ALONE = Replica()

TOKENS_OF_A_CLASS = 20_000  # are watched for each question, evenly spaced; all might not fit in memory
THREADED_PAIRS = 100_000  # of a positive and a negative, from which a ranking loss is worth a thread


def train(job: Job, replica: Replica = ALONE) -> list[Trained]:
    """A result for each of the job's members. It resumes from the job's checkpoint, if there is one."""
    try:
        with Trainer(job, replica) as trainer:
            return trainer.run()
    except torch.OutOfMemoryError as error:
        raise UserError(
            "Out of GPU memory. Free some and run the command again; it resumes. "
            "probes fit needs less with a small --memory, such as 1GB."
        ) from error


class Trainer:
    """Entering it measures the features and draws the first weights. `budget` replaces the one that the job implies."""

    def __init__(self, job: Job, replica: Replica = ALONE, budget: Budget | None = None) -> None:
        self.job = job
        self.replica = replica
        self.device = pick_device(job.device)
        self.space = FeatureSpace.of([*job.train, *job.val], job.features, job.rank)
        self.train = Sampler(Corpus(job.train, job.features))
        self.val = Sampler(Corpus(job.val, job.features))
        self.labels = Labels(self.train.corpus, [member.question for member in job.members])
        self.validation = Validation(self.val.corpus, job.members)
        self.loader = self._open_loader(budget or self._choose_budget())
        self.learners: list[Learner] = []
        self.optimisers: list[BankOptimiser] = []
        self.bar = progress(f"Fitting {job.features.site}", total=job.recipe.epochs * self._tokens_of_an_epoch())

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.bar.close()
        self.loader.close()

    def run(self) -> list[Trained]:
        start = time.perf_counter()
        epoch = self._resume()
        with TrainingCheckpoint(self.job.checkpoint if self.replica.leads else None) as checkpoint:
            self.regroup()
            while self.optimisers:
                self.bar.set_postfix(
                    epoch=epoch + 1, probes=sum(len(optimiser.learners) for optimiser in self.optimisers)
                )
                self.validate(self.train_epoch(epoch))
                epoch += 1
                self.regroup()
                if self.optimisers:
                    checkpoint.offer(self.learners)
        seconds = round(time.perf_counter() - start, 1)
        return [self._result(learner, seconds) for learner in self.learners]

    def regroup(self) -> None:
        """Put the learners that have not stopped into optimisers, unless they are there already."""
        active = [learner for learner in self.learners if not learner.has_stopped(self.job.recipe)]
        if len(active) == sum(len(optimiser.learners) for optimiser in self.optimisers):
            return
        kinds = defaultdict(list)
        for learner in active:
            kinds[learner.member.layer is None].append(learner)
        self.optimisers = [
            BankOptimiser(kind, self.labels, self.space, self.loader, self._conversions) for kind in kinds.values()
        ]

    def train_epoch(self, epoch: int) -> list[list[float]]:
        """Returns the mean loss of each optimiser's learners."""
        corpus = self.train.corpus
        random = np.random.default_rng([self.job.recipe.shuffle_seed, epoch])
        wanted = self.replica.own_rows(corpus) & (self.labels.rows_QE != UNLABELLED).any(0)
        updates = self.train.updates(self.job.recipe.batch_size, random, wanted, self._limits())
        blocks = [block for update in updates for block in update.blocks]
        with closing(self.loader.stream(corpus, blocks)) as stream:
            for number, update in enumerate(updates, epoch * len(updates)):
                self._take_step(update.rows, islice(stream, len(update.blocks)), number)
        return [optimiser.take_mean_losses(self.replica) for optimiser in self.optimisers]

    def _take_step(self, rows: np.ndarray, blocks: Iterable[LoadedBlock], number: int) -> None:
        gradients = [optimiser.gradient_of(rows) for optimiser in self.optimisers]
        for loaded in blocks:
            batches = self._batches(self.train.corpus, loaded, update=number)
            for optimiser, gradient in zip(self.optimisers, gradients, strict=True):
                optimiser.add_block(gradient, loaded, batches)
        for optimiser, gradient in zip(self.optimisers, gradients, strict=True):
            optimiser.step(gradient, self.replica, steps_done=number)

    def validate(self, train_losses: Sequence[Sequence[float]]) -> None:
        """Score the validation rows, and end every learner's epoch."""
        corpus = self.val.corpus
        sheets = [ValidationScores(optimiser.bank, self.validation) for optimiser in self.optimisers]
        for loaded in self.loader.stream(corpus, self.val.in_order(self.replica.own_rows(corpus), self._limits())):
            batches = self._batches(corpus, loaded)
            for sheet in sheets:
                sheet.add(loaded, batches)
        for optimiser, sheet, losses in zip(self.optimisers, sheets, train_losses, strict=True):
            self.replica.add_up(sheet.table_PN)
            table_PN = sheet.table_PN.cpu().numpy()
            members = [learner.member for learner in optimiser.learners]
            for member, loss, scores_N in zip(members, losses, table_PN, strict=True):
                if not (np.isfinite(loss) and np.isfinite(scores_N).all()):
                    raise UserError(f"Training diverged for {member.aggregator.name}. Lower its --lr.")
            val_losses = self.validation.losses(members, table_PN)
            for number, learner in enumerate(optimiser.learners):
                learner.finish_epoch(losses[number], val_losses[number], sheet.table_PN[number, : len(corpus)])

    def _tokens_of_an_epoch(self) -> int:
        corpora = (self.train.corpus, self.val.corpus)
        return sum(int(corpus.lengths[self.replica.own_rows(corpus)].sum()) for corpus in corpora)

    def _choose_budget(self) -> Budget:
        job = self.job
        columns = sum(member.aggregator.columns * len(self.space.planes_of(member.layer)) for member in job.members)
        weight_bytes = columns * self.space.width * torch.float32.itemsize
        return choose_budget(self.device, job.memory, job.disk_cache, weight_bytes, self.replica.workers_here)

    def _open_loader(self, budget: Budget) -> Loader:
        chunks: set[Chunk] = set()
        for corpus in (self.train.corpus, self.val.corpus):
            chunks.update(corpus.chunks(np.flatnonzero(self.replica.own_rows(corpus))))
        narrow_to = self.space.frame if self.job.rank else None
        return Loader([self.train, self.val], len(chunks), self.device, budget, narrow_to)

    def _start(self) -> None:
        statistics = self._adapt_space()
        self._conversions = conversions_for(self.space, self.loader)
        for member in self.job.members:
            weights = initial_weights(member, self.space, statistics)
            self.learners.append(Learner.starting_at(weights, member, len(self.val.corpus), self.device))

    def _adapt_space(self) -> Scaling:
        """Standardise and whiten the space, as far as the recipe asks. Returns the features' statistics before that."""
        sample = draw_sample(self.train, self.job.recipe.shuffle_seed)
        wanted = self.replica.own_rows(sample) & (sample.lengths > 0)
        blocks = self.train.in_order(wanted, self._limits())
        moments = measure_moments(sample, blocks, self.space, self.loader)
        for tensor in moments:
            self.replica.add_up(tensor)
        if self.job.recipe.standardise:
            self.space = self.space.scaled(moments.scaling())
        if self.job.recipe.whitens:
            products_LFF = measure_products(sample, blocks, self.space, self.loader)
            self.replica.add_up(products_LFF)
            self.space = replace(self.space, whitening_LFF=whitening_of(products_LFF, moments.tokens))
        return moments.scaling()

    def _limits(self) -> BlockLimits:
        aggregators = [aggregator for optimiser in self.optimisers for aggregator in optimiser.bank.aggregators]
        columns = sum(aggregator.columns for aggregator in aggregators)
        return BlockLimits(chunks=self.loader.window, tokens=block_tokens(self.device, columns, len(aggregators)))

    def _batches(self, corpus: Corpus, loaded: LoadedBlock, update: int | None = None) -> Batches:
        self.bar.update(len(loaded.tokens))
        with_roles = any(optimiser.bank.needs_roles for optimiser in self.optimisers)
        return Batches(corpus, loaded, self.device, with_roles, update)

    def _resume(self) -> int:
        """Take up the checkpoint, if there is one, and return the epochs done."""
        path = self.job.checkpoint
        state = self.replica.from_leader(read_state(path, self.learners) if path and self.replica.leads else None)
        if state is None:
            return 0
        state.restore(self.learners)
        epochs = max(learner.epochs for learner in self.learners)
        self.bar.update(epochs * self._tokens_of_an_epoch())
        log.info(f"Resuming {self.job.features.site} after epoch {epochs}.")
        return epochs

    def _result(self, learner: Learner, seconds: float) -> Trained:
        return Trained(
            weights=self.space.to_raw(learner.best, learner.member.layer),
            best_epoch=learner.best_epoch,
            curves=learner.curves,
            bank_size=len(self.learners),
            bank_seconds=seconds,
            val_scores=learner.best_scores.cpu().numpy(),
            rank=self.space.rank,
        )


class ClassPlaces(NamedTuple):
    """The places of each class in a row of `ValidationScores`."""

    positives: np.ndarray
    negatives: np.ndarray


class Validation:
    """Which scores judge each question."""

    def __init__(self, corpus: Corpus, members: Sequence[Member]) -> None:
        self.corpus = corpus
        labels = Labels(corpus, [member.question for member in members])
        self._sides: dict[Question, ClassPlaces] = {}
        for question, number in labels.numbers.items():
            self._sides[question] = _sides_of(labels, question, number)
        of_tokens = {question: sides for question, sides in self._sides.items() if question.of_tokens}
        samples = [side for sides in of_tokens.values() for side in sides]
        self.watched = np.unique(np.concatenate([np.zeros(0, int), *samples]))
        for question, sides in of_tokens.items():
            self._sides[question] = ClassPlaces(*(len(corpus) + np.searchsorted(self.watched, side) for side in sides))

    def losses(self, members: Sequence[Member], sheet_PN: np.ndarray) -> list[float]:
        """The ranking loss of each member, given the table of their `ValidationScores`."""
        sides = [self._sides[member.question] for member in members]
        positives = [own_N[side.positives] for own_N, side in zip(sheet_PN, sides, strict=True)]
        negatives = [own_N[side.negatives] for own_N, side in zip(sheet_PN, sides, strict=True)]
        if len(positives[0]) * len(negatives[0]) < THREADED_PAIRS:
            return list(map(ranking_loss, positives, negatives))
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            return list(threads.map(ranking_loss, positives, negatives))


def _sides_of(labels: Labels, question: Question, number: int) -> ClassPlaces:
    answers = labels.tokens_QN[number] if question.of_tokens else labels.rows_QE[number]
    sides = ClassPlaces(positives=np.flatnonzero(answers == 1), negatives=np.flatnonzero(answers == 0))
    if not (len(sides.positives) and len(sides.negatives)):
        kind = "tokens" if question.of_tokens else "rows"
        about = f" for {question.target.category}" if question.target.category else ""
        raise UserError(
            f"The validation data has {len(sides.positives)} {kind} labelled 1{about} and {len(sides.negatives)} "
            f"labelled 0, among those that the probe reads. Give --val with both, or check --roles."
        )
    if not question.of_tokens:
        return sides
    return ClassPlaces(*(side[:: 1 + len(side) // TOKENS_OF_A_CLASS] for side in sides))


class ValidationScores:
    """One bank's scores from one pass: for each probe, those of the E exchanges and then the logits of the W tokens.

    What another worker reads stays zero, so that the workers' tables add up.
    """

    def __init__(self, bank: Bank, validation: Validation) -> None:
        self._bank = bank
        self._watched = validation.watched
        self._exchanges = len(validation.corpus)
        self._folds: dict[str, Fold] = {}
        self.table_PN = bank.weights.bias.new_zeros(len(bank.aggregators), self._exchanges + len(self._watched))

    def add(self, loaded: LoadedBlock, batches: Batches) -> None:
        bank = self._bank
        location = loaded.block.location
        if location not in self._folds:
            self._folds[location] = bank.fold(location)
        values = bank.values(bank.logits(loaded, self._folds[location]), bank.weights.head)
        scores_PE = torch.cat(list(bank.measure(values, batches, _score)), 1)
        self.table_PN.index_copy_(1, to_device(loaded.block.rows, bank.loader.device), scores_PE)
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
