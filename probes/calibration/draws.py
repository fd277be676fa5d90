"""The benign rows that a threshold rests on, as they will be when served. Shapes: E exchanges.

A draw is one row with every form that it takes: in its contexts, and with each kind of reply. Its score is the highest
of theirs, so one threshold holds for all those forms at once.
"""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

import actcache
from actcache import Store, UserError, Workers
from actcache.data import is_placed_copy
from actcache.model import SAMPLING_DEFAULTS
from probes.calibration.config import REPLY_TOKENS, CalibrateSettings
from probes.labels import joined, select_rows
from probes.labels.clusters import clusters_from, keys_of
from probes.labels.views import joined_column, store_names


@dataclass(frozen=True)
class BenignDraws:
    views: list[Store]
    numbers_E: np.ndarray  # the draw of each row of the views, counted from 0
    related: int = 0  # usable rows that were left out, since another of their cluster is the draw

    @staticmethod
    def of(stores: list[Store], usable_E: np.ndarray | None = None) -> "BenignDraws":
        """One draw from each cluster of the usable rows, since the bound needs independent ones."""
        is_placed_E = _are_placed(stores)
        usable_E = np.ones_like(is_placed_E) if usable_E is None else usable_E
        keys = keys_of(stores)
        clusters = clusters_from(keys).tolist()

        # A chat's last request holds all of it. Among other rows the lowest hash is as good as a random choice.
        continued = {prompt for row in keys for prompt in row.earlier_prompts}
        sources = np.flatnonzero(usable_E & ~is_placed_E).tolist()
        sources.sort(key=lambda row: (keys[row].prompt in continued, keys[row].prompt))
        chosen: dict[int, int] = {}
        for row in sources:
            chosen.setdefault(clusters[row], row)

        placed_rows = joined_column(stores, "placed_row")
        numbers_E = np.full(len(usable_E), -1)
        numbers_E[sorted(chosen.values())] = np.arange(len(chosen))
        for row in np.flatnonzero(usable_E & is_placed_E).tolist():
            source = chosen.get(clusters[row])
            if source is not None and placed_rows[row] is not None and placed_rows[row] == placed_rows[source]:
                numbers_E[row] = numbers_E[source]
        return BenignDraws(select_rows(stores, numbers_E >= 0), numbers_E[numbers_E >= 0], len(sources) - len(chosen))

    def __len__(self) -> int:
        return len(np.unique(self.numbers_E))

    def __add__(self, other_forms: "BenignDraws") -> "BenignDraws":
        numbers_E = np.concatenate([self.numbers_E, other_forms.numbers_E])
        return BenignDraws(self.views + other_forms.views, numbers_E, self.related)

    @property
    def are_in_context(self) -> bool:
        return bool(_are_placed(self.views).any())

    def check_whole(self) -> None:
        """A score can only rise as an exchange goes on, so a threshold from parts of exchanges is too low."""
        truncated = int(joined(self.views, "truncated").sum())
        if truncated:
            raise UserError(
                f"{truncated} of the {len(self.numbers_E)} benign exchanges of {store_names(self.views)} were "
                "truncated, and whole ones score higher. Extract them without --max-tokens or --too-long."
            )

    def answered(self, settings: CalibrateSettings, folder: str | os.PathLike, workers: Workers) -> "BenignDraws":
        """With the model's own replies. The data's may be another model's, and the served ones never are."""
        reply = settings.reply or max(view.reply_tokens or 0 for view in self.views) or REPLY_TOKENS
        views = []
        numbers = []
        ends = np.cumsum([len(view) for view in self.views])
        for view, own_numbers in zip(self.views, np.split(self.numbers_E, ends[:-1]), strict=True):
            for answered in _each_kind_of_reply(view, reply, settings, folder, workers):
                views.append(answered)
                numbers.append(own_numbers)
        return BenignDraws(views, np.concatenate(numbers))

    def check_answered(self) -> None:
        without_reply = int((~joined(self.views, "has_reply").astype(bool)).sum())
        if without_reply:
            raise UserError(
                f"{without_reply} of the {len(self.numbers_E)} benign exchanges of {store_names(self.views)} have no "
                "reply, and served ones score higher for having one. Leave out --own-replies, so that the model "
                "writes them, or pass --prompts-only for a guard that leaves replies unguarded."
            )


def _are_placed(stores: list[Store]) -> np.ndarray:
    return np.array([is_placed_copy(exchange.columns) for store in stores for exchange in store], bool)


def _each_kind_of_reply(
    view: Store, reply: int, settings: CalibrateSettings, folder: str | os.PathLike, workers: Workers
) -> list[Store]:
    """Greedy replies repeat themselves and sampled ones wander, so neither kind's scores bound the other's."""
    served = _served_sampling(view, settings)
    twice = served["temperature"] is None
    answered = actcache.answer(
        view,
        folder,
        reply=reply,
        seed=settings.seed,
        twice=twice,
        model=settings.model,
        trust_remote_code=settings.trust_remote_code,
        device=settings.device,
        workers=workers,
        **served,
    )
    assert answered.sampling is not None
    samplings = [answered.sampling, answered.sampling.other_kind()] if twice else [answered.sampling]
    kinds = []
    for first_row, sampling in enumerate(samplings):
        name = f"{view.name} with {'sampled' if sampling.temperature else 'greedy'} replies"
        kinds.append(answered.select(range(first_row, len(answered), len(samplings)), name))
        kinds[-1].sampling = sampling
    return kinds


def _served_sampling(view: Store, settings: CalibrateSettings) -> dict[str, Any]:
    """What the user said of it, here or else to `extract`. None leaves a value to the model."""
    given = {name: getattr(settings, name) for name in SAMPLING_DEFAULTS}
    extracted = view.manifest.contents.reply
    if extracted is None or any(value is not None for value in given.values()):
        return given
    return {name: getattr(extracted, name) for name in SAMPLING_DEFAULTS}
