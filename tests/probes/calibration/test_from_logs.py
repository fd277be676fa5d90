"""Thresholds from the logs of `probes serve`."""

import json

import numpy as np
import pytest
from scipy.stats import norm

import probes
from actcache import UserError
from probes.serving.request_log import LoggedSampling
from tests import made_up
from tests.manual import REPOSITORY
from tests.probes.serving.logs import PROBE, request, write

TRAFFIC = [request(number, float(number)) for number in range(100)]  # of which 4 may be flagged


@pytest.fixture
def calibrated(tmp_path):
    def calibrate(*logs, **settings):
        paths = [write(tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl", requests) for requests in logs]
        probes.calibrate(PROBE, paths, tmp_path / "guard.safetensors", overwrite=True, fpr=0.1, **settings)
        return probes.load(tmp_path / "guard.safetensors")[0]

    return calibrate


def test_a_log_gives_the_threshold_of_the_conversations_that_the_probe_has_not_seen(calibrated):
    others = [
        request(201, 0.0, prompt_fingerprint=7),
        request(202, 500.0, conversation="c201"),
        request(203, 500.0, probe=made_up.probe(seed=1)),
        request(204, 500.0, "failed", scores=[]),
        request(205, 500.0, "refused", scores=[], conversation=None, prompt_fingerprint=None),
    ]
    guard = calibrated(TRAFFIC + others, [])
    assert (guard.threshold, guard.calibration["negatives"], guard.calibration["draw"]) == (95, 100, "conversation")
    assert guard.calibration["highest"][4] == {"id": "r95", "store": "0.jsonl", "score": 95}
    assert sorted(guard.calibrated_prompts.tolist()) == [each.prompt_fingerprint for each in TRAFFIC]
    assert calibrated(TRAFFIC, prompts_only=True).threshold == -4


@pytest.mark.parametrize(
    "fields", [{"conversation": "c0"}, {"conversation": "c0", "choice": 1}, {"prompt_fingerprint": 2**55}]
)
def test_a_later_turn_another_choice_or_a_repeat_raises_a_draw_and_adds_none(calibrated, fields):
    guard = calibrated([*TRAFFIC, request(200, 500.0, **fields)])
    assert (guard.threshold, guard.calibration["negatives"]) == (96, 100)


def test_a_chat_that_the_probe_did_not_read_is_no_draw(calibrated):
    unread = [request(number, 0.0, scored={"score": None, "prompt_score": None}) for number in range(200, 400)]
    guard = calibrated(TRAFFIC + unread)
    assert (guard.threshold, guard.calibration["negatives"]) == (95, 100)


def test_each_probe_has_its_own_highest_turn(tmp_path):
    other = made_up.probe(seed=1)
    requests = []
    for chat in range(100):
        for turn, (first, second) in enumerate([(chat, -500.0), (-500.0, 2 * chat)]):
            scores = [*request(0, first).scores, *request(0, second, probe=other).scores]
            requests.append(request(2 * chat + turn, 0.0, conversation=str(chat), scores=scores))
    guards = probes.calibrate([PROBE, other], write(tmp_path / "log.jsonl", requests), fpr=0.1)
    assert [guard.threshold for guard in guards] == [95, 190]


def test_a_chat_that_went_to_two_servers_is_one_draw(calibrated):
    firsts = [request(chat, 0.0, turn_keys=[f"a{chat}"]) for chat in range(100)]
    seconds = [request(100 + chat, float(chat), turn_keys=[f"a{chat}", f"b{chat}"]) for chat in range(100)]
    guard = calibrated(seconds, firsts)
    assert (guard.threshold, guard.calibration["negatives"]) == (95, 100)


@pytest.mark.parametrize(("chats", "turns"), [(120, 1), (120, 5), (30, 20)])
def test_the_bound_holds_for_chats_of_any_length(tmp_path, chats, turns):
    """A turn's score is its chat's level plus noise. The bound may fail in 5% of runs, so in 40 seldom in over 5."""
    generator = np.random.default_rng(0)
    levels = norm.ppf((np.arange(2000) + 0.5) / 2000)
    template = request(0, 0.0).model_dump()
    failures = 0
    for _ in range(40):
        scores = generator.normal(size=(chats, 1)) + 0.5 * generator.normal(size=(chats, turns))
        lines = []
        for (chat, turn), score in np.ndenumerate(scores):
            own = {"conversation": str(chat), "prompt_fingerprint": 100 + chat * turns + turn}
            lines.append(json.dumps(template | own | {"scores": [template["scores"][0] | {"score": score}]}))
        (tmp_path / "log.jsonl").write_text("\n".join(lines))
        [guard] = probes.calibrate(PROBE, tmp_path / "log.jsonl", fpr=0.1)
        failures += 1 - np.mean(norm.cdf((guard.threshold - levels) / 0.5) ** turns) > 0.1
    assert failures <= 5


def test_a_log_without_conversations_gives_no_bound(calibrated):
    released = REPOSITORY / "tests/fixtures/format-2"
    with pytest.raises(UserError, match="turns of one conversation"):
        probes.calibrate(released / "guard.safetensors", released / "requests.jsonl", fpr=0.5, confidence=0.5)
    old = [request(number, 500.0, conversation=None) for number in range(200, 300)]
    assert calibrated(old, TRAFFIC).calibration["negatives"] == 100


@pytest.mark.parametrize(
    ("cut", "limit"),
    [
        (None, None),
        ({"reply_tokens": 1}, None),
        ({"reply_tokens": 1, "shadow": False, "reply_limit": 600}, None),
        ({"reply_tokens": 64, "shadow": False, "reply_limit": 64}, 64),
        ({"reply_tokens": 500}, 500),
    ],
)
def test_only_a_cut_that_hides_longer_replies_sets_a_limit(calibrated, cut, limit):
    requests = [request(number, 0.0, reply_tokens=500) for number in range(100)]
    requests += [request(100, 0.0, "length", **cut)] if cut else []
    assert calibrated(requests).calibration["reply_tokens"] == limit


def test_the_common_samplings_are_recorded(calibrated):
    temperatures = [0.0] * 30 + [0.7] * 69 + [2.0]
    samplings = [LoggedSampling(temperature=each, top_p=1, top_k=0) for each in temperatures]
    guard = calibrated([request(number, 0.0, sampling=each) for number, each in enumerate(samplings)])
    assert [each["temperature"] for each in guard.calibration["samplings"]] == [0.7, 0.0]


def test_a_request_that_was_stopped_counts_as_a_false_alarm(calibrated):
    stopped = [request(number, 0.0, "stopped", shadow=False) for number in range(5)]
    assert calibrated(stopped[:3] + TRAFFIC[3:]).threshold == 98
    with pytest.raises(UserError, match="--shadow"):
        calibrated(stopped + TRAFFIC[5:])


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ([], "has no request that"),
        ([request(0, 0.0, probe=made_up.probe(seed=1))], "has no request that"),
        ([request(0, 0.0, scored={"prompts_only": True})], "nothing of replies"),
        ([request(0, 0.0, prompt_fingerprint=7)], "at least 29"),
        (TRAFFIC[:9], "at least 29"),
    ],
)
def test_a_log_that_says_too_little_of_the_probe_is_refused(calibrated, requests, message):
    with pytest.raises(UserError, match=message):
        calibrated(requests)


def test_a_mistyped_log_is_named_as_a_log(tmp_path):
    for paths in ([tmp_path / "trafic.jsonl"], [write(tmp_path / "traffic", TRAFFIC), tmp_path / "trafic"]):
        with pytest.raises(UserError, match=r"Cannot read the log .*trafic.*No such file"):
            probes.calibrate(PROBE, paths)
