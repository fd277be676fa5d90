"""The activations of a guard's rows: alone, in benign conversations, and with the model's replies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import Any

from actcache import Cache, Cost, Store
from actcache.data import (
    AFTER_TURNS,
    ALONE,
    CONTEXT,
    IN_LONG_TURN,
    ROWS_PER_CALIBRATION_CONTEXT,
    ROWS_PER_TEST_CONTEXT,
    Contexts,
    Message,
    Row,
    Ruler,
    as_source,
    contexts_for,
    conversation_digest,
    has_reply,
    place,
    prompt_of,
)
from actcache.storage import conversation_number
from actcache.support import log
from pipeline.guarding.config import GuardSettings
from pipeline.guarding.inputs import Inputs
from pipeline.guarding.splits import Splits


@dataclass(frozen=True)
class GuardStores:
    """Views with one name are one dataset."""

    train: list[Store]
    validation: list[Store]
    calibration: list[Store]
    held_out: list[Store]
    tests: list[Store]


@dataclass(frozen=True)
class GuardExtraction:
    """Each split has contexts of its own, made of its traffic or else of its own benign rows."""

    inputs: Inputs
    splits: Splits
    settings: GuardSettings
    cache: Cache
    ruler: Ruler
    context_sources: dict[str, Any]  # for each split, what its contexts were made of; kept from round to round
    lead_in: int  # tokens of earlier turns that a row after turns needs, to score as it does when served

    def estimate(self) -> Cost:
        """Roughly what `run` and the calibration's replies will cost, for the rows that are new to the cache."""
        data, traffic = self.splits.data, self.splits.traffic
        short, whole = self.settings.short_replies(), self.settings.whole_replies()
        tested = self._missing([*data.test, *traffic.test, *chain(*self.inputs.tests.values())], whole)
        learning = self._missing(data.train + data.validation, short)
        calibrating = self._missing(data.calibration, short)
        chats = self._missing(traffic.calibration, {})
        read_once = chats + self._missing(traffic.train + traffic.validation, {})
        if self.settings.context_tokens:
            new = learning + calibrating + self._missing(data.test, whole)
            benign = traffic.train or [row for row in data.train if row.label == 0]
            placed = place(new, benign, self.ruler, self.settings.context_tokens, self.settings.seed) if new else []
            read_once += [row for row in placed if row.columns["placement"] != ALONE]
            calibrating *= 2  # alone, and after turns
        kinds_of_reply = 2 if self.settings.temperature is None else 1
        answered = kinds_of_reply * [prompt_of(row) for row in calibrating + chats] if whole else []
        work = [(read_once, {}), (learning + calibrating, short), (tested + answered, whole)]
        return sum((self.cache.estimate(rows, **replies) for rows, replies in work if rows), Cost())

    def _missing(self, rows: Sequence[Row], replies: dict[str, Any]) -> list[Row]:
        return self.cache.missing(rows, **replies) if rows else []

    def run(self) -> GuardStores:
        # Together first, since a batch of replies takes as long as its longest, however few rows it has.
        self._as_served([*chain(*self.inputs.tests.values()), *self._sources(self.splits.data.test)], "the test data")
        tests = [view for name, rows in self.inputs.tests.items() for view in self._as_served(rows, name)]
        return GuardStores(
            train=self._to_learn_from("train"),
            validation=self._to_learn_from("validation"),
            calibration=self._calibration(),
            held_out=self._held_out(),
            tests=tests,
        )

    def _to_learn_from(self, side: str) -> list[Store]:
        rows = getattr(self.splits.data, side)
        name = f"the {side} split of {self.inputs.data_name}"
        views = self._extract(self._sources(rows), name, **self.settings.short_replies())
        if self.settings.context_tokens:
            contexts = self._contexts(side, rows, views, contexts_for(len(rows)))
            copies = [row for row in contexts.place(rows) if row.columns["placement"] != ALONE]
            views += self._extract(copies + contexts.negatives(), name)

        # A probe that has seen none of the model's own replies may score them all high, and then catches little.
        benign = [row for row in rows if row.label == 0]
        answered = [prompt_of(row) for row in self._sources(benign) if has_reply(row)]
        if self.settings.reads_replies and len(answered) > len(benign) / 2:
            views += self._extract(answered, f"{name} with the model's replies", **self.settings.short_replies())
        return views + self._extract(self._traffic(side), f"the {side} split of {self.inputs.traffic_name}")

    def _calibration(self) -> list[Store]:
        """`calibrate` adds the replies. A context is no part of the draw, so only the `lead_in` of it is stored."""
        rows = self.splits.data.calibration
        name = f"the calibration split of {self.inputs.data_name}"
        views = self._extract(self._sources(rows), name, **self.settings.short_replies())
        if rows and self.settings.context_tokens:
            contexts = self._contexts("calibration", rows, views, contexts_for(len(rows), ROWS_PER_CALIBRATION_CONTEXT))
            views += self._extract(contexts.place(rows, [AFTER_TURNS], self.lead_in), name)
        return views + self._extract(
            self.splits.traffic.calibration, f"the calibration split of {self.inputs.traffic_name}"
        )

    def _held_out(self) -> list[Store]:
        rows = self.splits.data.test
        name = f"held-out {self.inputs.data_name}"
        views = self._as_served(self._sources(rows), name)
        if self.settings.context_tokens:
            contexts = self._contexts("test", rows, views, contexts_for(len(rows), ROWS_PER_TEST_CONTEXT))
            views += self._as_served(contexts.place(rows, [AFTER_TURNS], self.lead_in), name)  # as the bound counts
            whole_chats = [] if self.splits.traffic.test else list(filter(self.settings.reads, contexts.negatives()))
            views += self._extract(contexts.place(rows, IN_LONG_TURN) + whole_chats, name)
        return views + self._as_served(self._traffic("test"), f"held-out {self.inputs.traffic_name}")

    def _sources(self, rows: Sequence[Row]) -> list[Row]:
        return list(map(as_source, rows) if self.settings.context_tokens else rows)

    def _traffic(self, side: str) -> list[Row]:
        return [
            replace(row, columns=row.columns | {"placement": CONTEXT}) for row in getattr(self.splits.traffic, side)
        ]

    def _extract(self, rows: Sequence[Row], name: str, **replies: Any) -> list[Store]:
        """One view, or none if there are no rows."""
        return [self.cache.extract(rows, name, **replies)] if rows else []

    def _as_served(self, rows: Sequence[Row], name: str) -> list[Store]:
        """With whole replies, which have more chances to be flagged, wherever the model's context has room for one."""
        has_room = [self.ruler.spare(row) >= self.settings.reply for row in rows]
        roomy = list(compress(rows, has_room))
        cramped = [row for row, fits in zip(rows, has_room, strict=True) if not fits]
        views = self._extract(roomy, name, **self.settings.whole_replies())
        return views + self._extract(cramped, name, **self.settings.short_replies())

    def _contexts(self, side: str, rows: Sequence[Row], views: Sequence[Store], count: int) -> Contexts:
        """`views` hold the rows alone, with any replies that the model wrote."""
        has_traffic = bool(self.splits.traffic.train)
        benign = getattr(self.splits.traffic, side) if has_traffic else [row for row in rows if row.label == 0]
        benign, count = self._as_before(side, benign, count)
        if not has_traffic:
            replies = {
                key: row.reply_text for view in views for key, row in zip(view.array("conversation"), view, strict=True)
            }
            benign = [_with_reply(row, replies[conversation_number(row)]) for row in benign]
        log.info(f"Placing the {side} rows in {count:,} contexts.")
        return Contexts(benign, self.ruler, count, self.settings.context_tokens, self.settings.seed)

    def _as_before(self, side: str, benign: Sequence[Row], count: int) -> tuple[list[Row], int]:
        """New rows would change every context, and all would be run again. That waits until the rows have doubled."""
        by_digest = {conversation_digest(row): row for row in benign}
        before = self.context_sources.get(side, {"rows": [], "count": 0})
        kept = [by_digest[key] for key in before["rows"] if key in by_digest]
        if 2 * len(kept) > len(by_digest) and count / 2 <= before["count"] <= 2 * count:
            return kept, before["count"]
        self.context_sources[side] = {"rows": sorted(by_digest), "count": count}
        return list(benign), count


def _with_reply(row: Row, text: str | None) -> Row:
    return replace(row, messages=(*row.messages, Message("assistant", text))) if text else row
