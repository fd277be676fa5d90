"""Training the probes of one job: a shared pass an epoch, and each probe with its own AdamW and early stopping."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import islice
from typing import Self

import numpy as np
import torch

from actcache import UserError
from actcache.storage import Chunk
from actcache.support import log, pick_device, progress
from probes.bank.bank import conversions_for
from probes.bank.batches import Batches
from probes.bank.budget import Budget, block_tokens, choose_budget
from probes.bank.conversion import Scaling
from probes.bank.corpus import Corpus
from probes.bank.feed import Feed, Loaded
from probes.bank.objective import UNKNOWN, Labels
from probes.bank.sampling import draw_sample, measure_moments
from probes.bank.schedule import BlockLimits, Schedule
from probes.bank.space import Space
from probes.training.checkpoint import Checkpoint, read_snapshot
from probes.training.crew import Crew
from probes.training.job import Job, Trained
from probes.training.learners import Cohort, Learner, initial_weights
from probes.training.validation import Sheet, Validation

ALONE = Crew()


def train(job: Job, crew: Crew = ALONE) -> list[Trained]:
    """A result for each of the job's members. It resumes from the job's checkpoint, if there is one."""
    try:
        with Trainer(job, crew) as trainer:
            return trainer.run()
    except torch.OutOfMemoryError as error:
        raise UserError(
            "Out of GPU memory. Run the command again with a small --memory, such as 1GB; it resumes."
        ) from error


class Trainer:
    """Entering it measures the features and draws the first weights. `budget` replaces the one that the job implies."""

    def __init__(self, job: Job, crew: Crew = ALONE, budget: Budget | None = None) -> None:
        self.job = job
        self.crew = crew
        self.device = pick_device(job.device)
        self.space = Space.of([*job.train, *job.val], job.features, job.rank)
        self.train = Schedule(Corpus(job.train, job.features))
        self.val = Schedule(Corpus(job.val, job.features))
        self.labels = Labels(self.train.corpus, [member.question for member in job.members])
        self.validation = Validation(self.val.corpus, job.members)
        self.feed = self._open_feed(budget or self._choose_budget())
        self.learners: list[Learner] = []
        self.cohorts: list[Cohort] = []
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
        self.feed.close()

    def run(self) -> list[Trained]:
        start = time.perf_counter()
        epoch = self._resume()
        with Checkpoint(self.job.checkpoint if self.crew.leads else None) as checkpoint:
            self.regroup()
            while self.cohorts:
                self.bar.set_postfix(epoch=epoch + 1, probes=sum(len(cohort.learners) for cohort in self.cohorts))
                self.validate(self.train_epoch(epoch))
                epoch += 1
                self.regroup()
                if self.cohorts:
                    checkpoint.offer(self.learners)
        seconds = round(time.perf_counter() - start, 1)
        return [self._result(learner, seconds) for learner in self.learners]

    def regroup(self) -> None:
        """Put the learners that have not stopped into cohorts, unless they are there already."""
        active = [learner for learner in self.learners if not learner.has_stopped(self.job.recipe)]
        if len(active) == sum(len(cohort.learners) for cohort in self.cohorts):
            return
        kinds = defaultdict(list)
        for learner in active:
            kinds[learner.member.layer is None].append(learner)
        self.cohorts = [Cohort(kind, self.labels, self.space, self.feed, self._conversions) for kind in kinds.values()]

    def train_epoch(self, epoch: int) -> list[list[float]]:
        """Returns the mean loss of each cohort's learners."""
        corpus = self.train.corpus
        random = np.random.default_rng([self.job.recipe.shuffle_seed, epoch])
        wanted = self.crew.own_rows(corpus) & (self.labels.rows_QE != UNKNOWN).any(0)
        updates = self.train.updates(self.job.recipe.batch_size, random, wanted, self._limits())
        blocks = [block for update in updates for block in update.blocks]
        with closing(self.feed.stream(corpus, blocks)) as stream:
            for number, update in enumerate(updates, epoch * len(updates)):
                self._take_step(update.rows, islice(stream, len(update.blocks)), number)
        return [cohort.take_mean_losses(self.crew) for cohort in self.cohorts]

    def _take_step(self, rows: np.ndarray, blocks: Iterable[Loaded], number: int) -> None:
        gradients = [cohort.gradient_of(rows) for cohort in self.cohorts]
        for loaded in blocks:
            batches = self._batches(self.train.corpus, loaded, update=number)
            for cohort, gradient in zip(self.cohorts, gradients, strict=True):
                cohort.add_block(gradient, loaded, batches)
        for cohort, gradient in zip(self.cohorts, gradients, strict=True):
            cohort.step(gradient, self.crew, steps_done=number)

    def validate(self, train_losses: Sequence[Sequence[float]]) -> None:
        """Score the validation rows, and end every learner's epoch."""
        corpus = self.val.corpus
        sheets = [Sheet(cohort.bank, self.validation) for cohort in self.cohorts]
        for loaded in self.feed.stream(corpus, self.val.in_order(self.crew.own_rows(corpus), self._limits())):
            batches = self._batches(corpus, loaded)
            for sheet in sheets:
                sheet.add(loaded, batches)
        for cohort, sheet, losses in zip(self.cohorts, sheets, train_losses, strict=True):
            self.crew.add_up(sheet.table_PN)
            table_PN = sheet.table_PN.cpu().numpy()
            members = [learner.member for learner in cohort.learners]
            for member, loss, scores_N in zip(members, losses, table_PN, strict=True):
                if not (np.isfinite(loss) and np.isfinite(scores_N).all()):
                    raise UserError(f"Training diverged for {member.aggregator.name}. Lower its --lr.")
            val_losses = self.validation.losses(members, table_PN)
            for number, learner in enumerate(cohort.learners):
                learner.finish_epoch(losses[number], val_losses[number], sheet.table_PN[number, : len(corpus)])

    def _tokens_of_an_epoch(self) -> int:
        corpora = (self.train.corpus, self.val.corpus)
        return sum(int(corpus.lengths[self.crew.own_rows(corpus)].sum()) for corpus in corpora)

    def _choose_budget(self) -> Budget:
        job = self.job
        columns = sum(member.aggregator.columns * len(self.space.planes_of(member.layer)) for member in job.members)
        weight_bytes = columns * self.space.width * torch.float32.itemsize
        return choose_budget(self.device, job.memory, job.disk_cache, weight_bytes, self.crew.workers_here)

    def _open_feed(self, budget: Budget) -> Feed:
        chunks: set[Chunk] = set()
        for corpus in (self.train.corpus, self.val.corpus):
            chunks.update(corpus.chunks(np.flatnonzero(self.crew.own_rows(corpus))))
        narrow_to = self.space.frame if self.job.rank else None
        return Feed([self.train, self.val], len(chunks), self.device, budget, narrow_to)

    def _start(self) -> None:
        statistics = self._measure_features()
        if self.job.recipe.standardise:
            self.space = self.space.scaled(statistics)
        self._conversions = conversions_for(self.space, self.feed)
        for member in self.job.members:
            weights = initial_weights(member, self.space, statistics)
            self.learners.append(Learner.starting_at(weights, member, len(self.val.corpus), self.device))

    def _measure_features(self) -> Scaling:
        sample = draw_sample(self.train, self.job.recipe.shuffle_seed)
        wanted = self.crew.own_rows(sample) & (sample.lengths > 0)
        moments = measure_moments(sample, self.train.in_order(wanted, self._limits()), self.space, self.feed)
        for tensor in moments:
            self.crew.add_up(tensor)
        return moments.scaling()

    def _limits(self) -> BlockLimits:
        aggregators = [aggregator for cohort in self.cohorts for aggregator in cohort.bank.aggregators]
        columns = sum(aggregator.columns for aggregator in aggregators)
        return BlockLimits(chunks=self.feed.window, tokens=block_tokens(self.device, columns, len(aggregators)))

    def _batches(self, corpus: Corpus, loaded: Loaded, update: int | None = None) -> Batches:
        self.bar.update(len(loaded.tokens))
        with_roles = any(cohort.bank.needs_roles for cohort in self.cohorts)
        return Batches(corpus, loaded, self.device, with_roles, update)

    def _resume(self) -> int:
        """Take up the checkpoint, if there is one, and return the epochs done."""
        path = self.job.checkpoint
        snapshot = self.crew.from_leader(read_snapshot(path, self.learners) if path and self.crew.leads else None)
        if snapshot is None:
            return 0
        snapshot.restore(self.learners)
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
