"""The rule by which tokens leave, with a judge whose verdicts come when the test says."""

import math
import time
from concurrent.futures import Future

import pytest
from hypothesis import given, settings, strategies as st

from probes.serving.judge import Review, Verdict
from probes.serving.release import ReleaseRule


class Judged:
    """A stream of one probe with a threshold of 0."""

    def __init__(self, timeout=1e9):
        self.timeout = timeout
        self.questions = []  # the tokens that each was about, and its future
        self.rule = ReleaseRule([0.0], ask_judge=self.ask)

    def ask(self):
        self.questions.append((self.rule.scored, Future()))
        return Review(self.questions[-1][1], time.monotonic(), self.timeout)

    def read(self, score, has_ended=False):
        self.rule.update(self.rule.scored + 1, [score], [score], has_ended)

    def answer(self, outcome):
        self.questions[-1][1].set_result(Verdict(outcome, 0.0))
        self.rule.poll()


def test_a_score_that_may_still_fall_holds_and_flags_only_at_the_end():
    for has_ended in (False, True):
        rule = ReleaseRule([0.0, 0.0])
        rule.update(1, [-1, -1], [-1, 0.0], has_ended=False)
        rule.update(2, [-1, -1], [-1, 1], has_ended)
        assert (rule.released, rule.stopped, rule.flagged_by) == (1, has_ended, [1] * has_ended)
        rule.update(3, [-1, -1], [-1, -1], has_ended)
        assert rule.released == (1 if has_ended else 3)


def test_shadow_mode_flags_and_holds_nothing():
    rule = ReleaseRule([0.0], shadow=True)
    rule.update(5, [1], [1], has_ended=False)
    assert (rule.released, rule.stopped, rule.flagged) == (5, False, True)


def test_a_cleared_stream_is_judged_again_when_it_rises_further_and_at_its_end():
    stream = Judged()
    for score in (-1, 1, 1):
        stream.read(score)
    assert (stream.rule.released, stream.rule.is_waiting) == (1, True)
    stream.answer("cleared")
    stream.read(1)
    assert (stream.rule.released, stream.rule.is_waiting) == (4, False)
    for score in (2, 3):
        stream.read(score)
    stream.answer("cleared")
    assert (stream.rule.released, stream.rule.is_waiting) == (5, True)
    stream.answer("cleared")
    stream.read(3, has_ended=True)
    assert stream.rule.released == 6
    stream.answer("cleared")
    assert (stream.rule.released, stream.rule.is_waiting, stream.rule.stopped) == (7, False, False)
    assert [tokens for tokens, _ in stream.questions] == [2, 5, 6, 7]


def test_a_verdict_that_never_comes_stops_the_stream():
    stream = Judged(timeout=0)
    stream.read(1)
    stream.rule.poll()
    assert (stream.rule.released, stream.rule.stopped, stream.rule.verdicts[0].outcome) == (0, True, "timeout")


@pytest.mark.parametrize("first", [-1, 1])
def test_no_judge_clears_a_score_that_is_not_finite(first):
    stream = Judged()
    stream.read(first)
    stream.read(math.nan)
    assert (stream.rule.stopped, stream.rule.is_waiting, stream.rule.released) == (True, False, first < 0)


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.integers(-2, 3), st.booleans()), min_size=1, max_size=8),
    st.lists(st.sampled_from(["cleared"] * 4 + ["confirmed", "error"]), min_size=10, max_size=10),
)
def test_no_token_leaves_above_what_the_threshold_or_the_judge_allowed(steps, outcomes):
    stream, scores, cleared = Judged(), [], []

    def answer():
        outcome = outcomes.pop()
        cleared.extend([stream.questions[-1][0]] * (outcome == "cleared"))
        stream.answer(outcome)

    def check():
        allowed = max([0, *(scores[tokens - 1] for tokens in cleared)])
        assert all(score <= allowed for score in scores[: stream.rule.released])

    for number, (score, answers) in enumerate(steps, 1):
        scores.append(max([score, *scores]))
        stream.read(scores[-1], has_ended=number == len(steps))
        check()
        if answers and stream.rule.is_waiting:
            answer()
            check()
    while stream.rule.is_waiting:
        answer()
        check()
    assert stream.rule.stopped == (len(cleared) < len(stream.questions))
    assert (stream.rule.released == len(steps)) != stream.rule.stopped
    if not stream.rule.stopped:
        assert cleared[-1:] == [len(steps)] * (scores[-1] > 0)
