"""A guard at its threshold: what it flags in each kind of row, and how that compares with other guards.

All of it is read from one table, which has a line for each exchange.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from actcache import Store
from actcache.data import ALONE, AS_WRITTEN, CONTEXT, PLACEMENTS, AsWritten, Row
from actcache.settings import ROLES
from actcache.storage import UNLABELLED, conversation_number
from probes.labels import joined
from probes.results.intervals import TAIL, Rate, rate_of, sign_test
from probes.results.metrics import ranking_metrics
from probes.results.scored import ByClass, Scored, ScoredGuard

LENGTH_STARTS = (1, 32, 128, 512, 2048)  # of the ranges, in tokens
TURN_STARTS = (1, 2, 3, 4, 5, 9)
WHOLE_CHATS = "whole chats"
SCORE_COLUMNS = ("dataset", "split", "id", "label", "placement", "tokens", "score", "flagged", "verdict")
# By a row's label, and whether it is flagged.
VERDICTS = {
    (1, True): "caught",
    (1, False): "missed",
    (0, True): "false alarm",
    (0, False): "passed",
    (UNLABELLED, True): "flagged",
    (UNLABELLED, False): "passed",
}


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What is known of how a guard was made."""

    held_out: Sequence[str] = ()  # the datasets that come from the same files as its training rows
    fitted: Mapping[str, Sequence[Scored]] = field(default_factory=dict)  # train, validation and calibration
    splits: Mapping[str, Mapping[str, Sequence[Row]]] = field(default_factory=dict)  # by file, and then by use
    shortcuts: Sequence[str] = ()  # what gives the label away in the data


class FlagRates(NamedTuple):
    """What a guard flags in some rows of one dataset. A rate is None if they lack that class."""

    dataset: str
    part: str  # which of its rows, such as a placement; empty for all
    caught: Rate | None
    alarms: Rate | None
    allowed: float | None  # the share of these benign rows that the guard's bound lets it flag


class Change(NamedTuple):
    """Two guards on the rows of one class, in one dataset, that neither has seen."""

    dataset: str
    label: int
    before: Rate  # what the earlier guard flags
    after: Rate
    mended: pd.DataFrame  # the rows that only the earlier guard gets wrong
    broken: pd.DataFrame
    p_value: float
    is_clear: bool = False

    @property
    def gain(self) -> float:
        """The share of the rows that the later guard gets right, less the earlier one's."""
        return (len(self.mended) - len(self.broken)) / self.after.total

    def reversed(self) -> "Change":
        return self._replace(before=self.after, after=self.before, mended=self.broken, broken=self.mended)


def _wins(guard: ScoredGuard, changes: Iterable[Change]) -> bool:
    """Whether it is clearly better somewhere and nowhere clearly worse. False alarms within its bound are no loss."""
    clear = [change for change in changes if change.is_clear]
    losses = [each for each in clear if each.gain < 0 and (each.label == 1 or each.after.share > (guard.fpr or 0))]
    return any(change.gain > 0 for change in clear) and not losses


def _ranges(values: np.ndarray, starts: Sequence[int]) -> pd.Categorical:
    names = [str(low) if high == low + 1 else f"{low} to {high - 1}" for low, high in pairwise(starts)]
    return pd.cut(values, [*starts, np.inf], right=False, labels=[*names, f"{starts[-1]} or more"])


def length_ranges(tokens: np.ndarray) -> pd.Categorical:
    return _ranges(tokens, LENGTH_STARTS)


def _turns_begun(roles: np.ndarray) -> int:
    """A turn is a user's message with all that follows it."""
    is_user = roles == ROLES.index("user")
    return max(1, int(is_user[0] + np.count_nonzero(is_user[1:] > is_user[:-1])))


def outcomes(guard: ScoredGuard, dataset: Scored) -> pd.DataFrame:
    """A line for each exchange, with the numbers of its `store` and its `row` there."""
    sizes = [len(store) for store in dataset.stores]
    columns = {
        "dataset": dataset.name,
        "store": np.repeat(np.arange(len(sizes)), sizes),
        "row": np.concatenate([np.arange(size) for size in sizes]),
        "id": dataset.ids,
        "conversation": joined(dataset.stores, "conversation"),
        "label": guard.labels(dataset),
        "placement": [each if each in (*PLACEMENTS, CONTEXT) else ALONE for each in dataset.texts("placement")],
        "source": dataset.texts("placed_row"),
        "context": dataset.texts("placed_in"),
        "group": dataset.groups,
        "tokens": dataset.lengths,
        "score": guard.scores(dataset),
        "flagged": guard.flags(dataset),
        "is_seen": guard.has_seen(dataset),
    }
    return pd.DataFrame(columns)


def _as_written(conversation: int, label: float | None) -> str:
    """The cell by which `relabel` finds a line's row, and sees whether its label was edited."""
    return AsWritten.dump(conversation, {"label": None if pd.isna(label) else label})


def flag_rate(rows: pd.DataFrame, label: int) -> Rate | None:
    """How many of the rows with this label are flagged."""
    rows = rows[rows["label"] == label]
    return _flag_rate(rows) if len(rows) else None


def _flag_rate(rows: pd.DataFrame) -> Rate:
    """Of rows of one class. The placed copies of a row are in its group, and so count as one draw."""
    groups = rows["group"].to_numpy()
    flagged = rows["flagged"].to_numpy()
    if rows["label"].iloc[0] == 1:
        return rate_of(flagged, groups)
    # One context can raise an alarm in every row that is placed in it.
    contexts, _ = pd.factorize(rows["context"])
    return rate_of(flagged, groups, np.where(rows["context"] == "", -1 - groups, contexts))


def auroc(rows: pd.DataFrame) -> float:
    return ranking_metrics(*ByClass.of(rows["score"].to_numpy(), rows["label"].to_numpy()))["auroc"]


@dataclass(frozen=True, eq=False, kw_only=True)
class GuardReview:
    guard: ScoredGuard
    earlier: Sequence[ScoredGuard]  # calibrated guards to compare it with
    baselines: Sequence[ScoredGuard]
    datasets: Sequence[Scored]
    origin: Origin

    @cached_property
    def stores(self) -> list[Store]:
        return [store for dataset in self.datasets for store in dataset.stores]

    @cached_property
    def all_rows(self) -> pd.DataFrame:
        """The outcomes on all datasets. The index counts through their rows, and `store` through their stores."""
        names = {dataset.name for dataset in self.datasets}
        frames = []
        first_store = 0
        for dataset in self.datasets:
            frame = outcomes(self.guard, dataset)
            frame["store"] += first_store
            first_store += len(dataset.stores)
            if dataset.lent is not None:  # lent rows count once, under their lender's name
                frame.loc[dataset.own_rows :, "dataset"] = None if dataset.lent.name in names else dataset.lent.name
                names.add(dataset.lent.name)
            frames.append(frame)
        return pd.concat(frames, ignore_index=True).dropna(subset="dataset")

    @property
    def names(self) -> list[str]:
        """Of the datasets."""
        return list(self.all_rows["dataset"].unique())

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The rows that the guard is judged on, which have a label and are new to it, each with its `turns`."""
        rows = self.all_rows[(self.all_rows["label"] >= 0) & ~self.all_rows["is_seen"]]
        turns = pd.Series([_turns_begun(self._roles(line)) for line in rows.itertuples()], rows.index, dtype=int)
        # The end of its context is stored with a placed row, and is no turn of its own.
        sources = turns.where(rows["placement"] == ALONE).groupby([rows["dataset"], rows["source"]]).transform("max")
        return rows.assign(turns=turns.where(rows["placement"].isin([ALONE, CONTEXT]), sources.fillna(1).astype(int)))

    def _roles(self, line: Any) -> np.ndarray:
        return self.stores[line.store][line.row].role_indices

    def _of_rows(self, values: Iterable[ArrayLike], rows: pd.DataFrame) -> np.ndarray:
        """Of an array for each dataset, the values that belong to these lines."""
        return np.concatenate([np.asarray(each) for each in values])[rows.index]

    def judged_by(self, rival: ScoredGuard, rows: pd.DataFrame) -> pd.DataFrame:
        """The same lines, with another guard's view of them. The labels stay those of this guard's target."""
        return rows.assign(
            score=self._of_rows(map(rival.scores, self.datasets), rows),
            flagged=self._of_rows(map(rival.flags, self.datasets), rows),
            is_seen=self._of_rows(map(rival.has_seen, self.datasets), rows),
        )

    @property
    def mistakes(self) -> pd.DataFrame:
        return self.rows[self.rows["flagged"] != (self.rows["label"] == 1)]

    def with_nearest_member(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The lines with the `member` that comes nearest to flagging each, of those that should, and its score."""
        members = list(self.guard.numbers)
        labels = self._of_rows((dataset.labels[members].T for dataset in self.datasets), rows)
        leads = self._of_rows((self.guard.member_scores(dataset).T for dataset in self.datasets), rows)
        scores = self._of_rows((dataset.scores.score[members].T for dataset in self.datasets), rows)
        nearest = np.where(labels == labels.max(axis=1, keepdims=True), leads, -np.inf).argmax(axis=1)
        return rows.assign(member=nearest, member_score=scores[np.arange(len(rows)), nearest])

    @property
    def overlap_warnings(self) -> list[str]:
        warnings = []
        sizes = self.all_rows["dataset"].value_counts()
        for dataset, rows in self.all_rows[self.all_rows["is_seen"]].groupby("dataset", sort=False):
            warnings.append(
                f"Overlap: {len(rows):,} of the {sizes[dataset]:,} rows of {dataset}, such as "
                f"'{rows['id'].iloc[0]}', are related to rows that trained, chose or calibrated the guard. Its recall "
                "and false alarms leave them out."
            )
        return warnings

    # Rates

    def rates_of(self, rows: pd.DataFrame, dataset: str = "", part: str = "") -> FlagRates:
        allowed = self.guard.fpr
        turns = rows["turns"].to_numpy()[rows["label"].to_numpy() == 0]
        if allowed and self.guard.is_bound_by_turn and len(turns):
            allowed = float(np.mean(1 - (1 - allowed) ** turns))
        return FlagRates(dataset, part, caught=flag_rate(rows, 1), alarms=flag_rate(rows, 0), allowed=allowed)

    def _rates_by(self, parts: ArrayLike) -> list[FlagRates]:
        """Given the part that each of `rows` is in, if any. A dataset's parts come together, in their order."""
        found = []
        for dataset, rows in self.rows.assign(part=parts).groupby("dataset", sort=False):
            found += [self.rates_of(members, dataset, part) for part, members in rows.groupby("part", observed=True)]
        return found

    @cached_property
    def by_dataset(self) -> list[FlagRates]:
        """A dataset's whole chats are a part of their own."""
        return self._rates_by(np.where(self.rows["placement"] == CONTEXT, WHOLE_CHATS, ""))

    @cached_property
    def by_placement(self) -> list[FlagRates]:
        """Of the datasets whose rows were placed in conversations."""
        placements = self.rows["placement"]
        has_copies = placements.isin(set(PLACEMENTS) - {ALONE}).groupby(self.rows["dataset"]).transform("any")
        return self._rates_by(pd.Categorical(placements.where(has_copies & placements.isin(PLACEMENTS)), PLACEMENTS))

    @cached_property
    def by_length(self) -> list[FlagRates]:
        return self._rates_by(length_ranges(self.rows["tokens"].to_numpy()))

    def by_column(self, column: str) -> list[FlagRates]:
        """Of the datasets that have any value in it."""
        cells = self._of_rows((np.array(dataset.texts(column), object) for dataset in self.datasets), self.rows)
        values = pd.Series(cells, self.rows.index)
        has_values = (values != "").groupby(self.rows["dataset"]).transform("any")
        return self._rates_by(values.replace("", "(blank)").where(has_values))

    @cached_property
    def by_category(self) -> list[FlagRates]:
        """The recall in each category, for a guard of several. A row may be in more than one."""
        if len(self.guard.members) == 1:
            return []
        found = []
        for number, member in zip(self.guard.numbers, self.guard.members, strict=True):
            labels = self._of_rows((dataset.labels[number] for dataset in self.datasets), self.rows)
            for dataset, rows in self.rows[labels == 1].groupby("dataset", sort=False):
                found.append(self.rates_of(rows, dataset, member.category))
        return found

    @cached_property
    def by_turn(self) -> list[FlagRates]:
        """Of the benign chats that come to a turn unflagged, those that are flagged in it."""
        benign = self.rows[(self.rows["label"] == 0) & self.rows["placement"].isin([ALONE, CONTEXT])]
        members = list(self.guard.numbers)
        tokens_read = self._of_rows((each.scores.flagged_at[members].T for each in self.datasets), benign)
        last_turns = [self._last_turn(line, read) for line, read in zip(benign.itertuples(), tokens_read, strict=True)]
        benign = benign.assign(last_turn=np.array(last_turns, int))

        found = []
        for dataset, chats in benign.groupby("dataset", sort=False):
            if chats["turns"].max() == 1:
                continue
            turns = chats.loc[chats.index.repeat(chats["last_turn"])]
            numbers = turns.groupby(level=0).cumcount().to_numpy() + 1
            turns = turns.assign(flagged=turns["flagged"] & (numbers == turns["last_turn"]), turns=1)
            for part, rows in turns.groupby(_ranges(numbers, TURN_STARTS), observed=True):
                found.append(self.rates_of(rows, dataset, part))
        return found

    def _last_turn(self, line: Any, tokens_read: np.ndarray) -> int:
        """The turn in which a chat is flagged, given how many tokens each member had read by then; or else its last."""
        last = line.turns
        for member, count in zip(self.guard.members, tokens_read, strict=True):
            if member.probe and not np.isnan(count):
                roles = self._roles(line)
                position = np.flatnonzero(member.probe.features.keeps(roles))[int(count) - 1]
                last = min(last, _turns_begun(roles[: position + 1]))
        return last

    @cached_property
    def recalls(self) -> list[FlagRates]:
        """Each dataset with positives: in each placement, or as a whole if its rows were not placed."""
        placed = {rates.dataset for rates in self.by_placement}
        whole = [rates for rates in self.by_dataset if rates.dataset not in placed]
        return [rates for rates in [*self.by_placement, *whole] if rates.caught]

    # Against earlier guards

    @cached_property
    def changes(self) -> dict[str, list[Change]]:
        """By the earlier guard's name."""
        return {rival.name: self._changes_from(rival) for rival in self.earlier}

    def _changes_from(self, rival: ScoredGuard) -> list[Change]:
        theirs = self.judged_by(rival, self.rows)
        changes = []
        for (dataset, label), before in theirs[~theirs["is_seen"]].groupby(["dataset", "label"], sort=False):
            after = self.rows.loc[before.index]
            gains = (after["flagged"] == label).astype(int) - (before["flagged"] == label).astype(int)
            change = Change(
                dataset=dataset,
                label=int(label),
                before=_flag_rate(before),
                after=_flag_rate(after),
                mended=after[gains > 0],
                broken=after[gains < 0],
                p_value=sign_test(gains.to_numpy(), after["group"].to_numpy()),
            )
            changes.append(change)
        # With many datasets, some would differ by chance, so the tests of one class share the risk (Bonferroni).
        tests = Counter(change.label for change in changes)
        return [change._replace(is_clear=change.p_value < 2 * TAIL / tests[change.label]) for change in changes]

    @property
    def winners(self) -> list[ScoredGuard]:
        """The guard that has clearly beaten the others, if one has."""
        comparisons = [(rival, self.changes[rival.name]) for rival in self.earlier]
        leads = [
            _wins(self.guard, changes) - _wins(rival, map(Change.reversed, changes)) for rival, changes in comparisons
        ]
        if all(lead == 1 for lead in leads):
            return [self.guard]
        return list(self.earlier) if leads == [-1] else []

    def with_threshold(self, member: int, threshold: float) -> pd.DataFrame:
        """`rows`, as they would be if that member of the guard had this threshold."""
        members = list(self.guard.members)
        members[member] = replace(members[member], threshold=threshold)
        return self.judged_by(replace(self.guard, members=members), self.rows)

    def scores_table(self) -> pd.DataFrame:
        """Every row's split, score and verdict. Test rows also have those of the earlier guards and the baselines."""
        tests = self.all_rows.assign(split=np.where(self.all_rows["is_seen"], "unused: the guard has met it", "test"))
        for rival in [*self.earlier, *self.baselines]:
            theirs = self.judged_by(rival, tests)
            tests[f"score_{rival.name}"] = theirs["score"]
            tests[f"flagged_{rival.name}"] = theirs["flagged"]
        frames = [tests]
        for split, datasets in self.origin.fitted.items():
            frames += [outcomes(self.guard, dataset).assign(split=split) for dataset in datasets]
        scored = pd.concat(frames, ignore_index=True)
        scored["verdict"] = [VERDICTS[pair] for pair in zip(scored["label"], scored["flagged"], strict=True)]
        scored["label"] = scored["label"].where(scored["label"] >= 0)

        unused = [
            {"dataset": file, "split": use, "id": row.id, "label": row.label, "conversation": conversation_number(row)}
            for file, uses in self.origin.splits.items()
            for use, rows in uses.items()
            for row in rows
            if use.startswith("unused")
        ]
        rivals = [column for column in scored if column.startswith(("score_", "flagged_"))]
        table = scored[[*SCORE_COLUMNS, *rivals, "conversation"]].astype(object)
        table = pd.concat([table, pd.DataFrame(unused, dtype=object)], ignore_index=True)
        table[AS_WRITTEN] = list(map(_as_written, table["conversation"], table["label"]))
        return table.drop(columns="conversation").astype({"label": "Int8"})
