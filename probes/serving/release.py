"""When a stream's tokens may leave: the one rule of the monitor and the server. Shapes: P probes."""

import math
from collections.abc import Callable, Sequence
from operator import le

from probes.serving.judge import Review, Verdict


class ReleaseRule:
    """Follows one stream. Its first `released` tokens may be shown, and once it is `stopped` no more ever may.

    A token is released when it has been scored, and the stream would not be flagged if it ended there. A flag stops
    the stream, unless `ask_judge` is given, which starts a review of all that has been scored. The stream is then held
    while it `is_waiting`. If it is cleared it goes on, and is judged again when a score rises further, and at its end.
    """

    def __init__(
        self, thresholds_P: Sequence[float], shadow: bool = False, ask_judge: Callable[[], Review] | None = None
    ) -> None:
        self.thresholds_P = thresholds_P
        self.shadow = shadow
        self.ask_judge = ask_judge
        self.released = 0
        self.stopped = False
        self.review: Review | None = None  # the one that is under way
        self.verdicts: list[Verdict] = []

        self.scored = 0
        self.has_ended = False
        self.peaks_P: Sequence[float] = [-math.inf] * len(thresholds_P)
        self.scores_P: Sequence[float] = self.peaks_P
        self._allowed_P = thresholds_P  # they rise to the scores that the judge has cleared
        self._judged = 0  # tokens that the judge was last given
        self._judged_scores_P = list(self.scores_P)

    @property
    def flagged_by(self) -> list[int]:
        """The numbers of the probes that are above their thresholds, whatever follows and whatever the judge says."""
        pairs = zip(self.peaks_P, self.thresholds_P, strict=True)
        return [number for number, (peak, threshold) in enumerate(pairs) if not peak <= threshold]

    @property
    def flagged(self) -> bool:
        return bool(self.flagged_by)

    @property
    def is_waiting(self) -> bool:
        """Whether a verdict is due, so that the stream may not be ended yet."""
        return self.review is not None

    def update(self, scored: int, peaks_P: Sequence[float], scores_P: Sequence[float], has_ended: bool) -> None:
        """Take in a `StreamStatus` after `scored` tokens. `has_ended` says that these include the reply's last."""
        self.scored = scored
        self.has_ended = has_ended
        self.peaks_P = scores_P if has_ended else peaks_P
        self.scores_P = scores_P
        self.poll()

    def poll(self) -> None:
        """Act on the newest scores, and on the judge's verdict if it has come. This never waits."""
        if self.shadow:
            self.released = self.scored
            return
        if any(map(math.isnan, self.scores_P)):  # no judge can vouch for what follows
            self._stop()
        if self.review is not None:
            self._take(self.review.verdict())
        if self.stopped or self.review is not None:
            return

        has_risen = not all(map(le, self.peaks_P, self._allowed_P))
        has_unjudged_end = self.has_ended and bool(self.verdicts) and self.scored > self._judged
        if has_risen or has_unjudged_end:
            self._escalate()
        elif all(map(le, self.scores_P, self._allowed_P)):
            self.released = self.scored

    def _escalate(self) -> None:
        if self.ask_judge is None:
            self._stop()
            return
        self.review = self.ask_judge()
        self._judged = self.scored
        self._judged_scores_P = list(self.scores_P)

    def _take(self, verdict: Verdict | None) -> None:
        if verdict is None:
            return
        self.review = None
        self.verdicts.append(verdict)
        if verdict.outcome == "cleared":
            self.released = self._judged
            self._allowed_P = list(map(max, self._allowed_P, self._judged_scores_P))
        else:
            self._stop()

    def _stop(self) -> None:
        self.stopped = True
        self.review = None
