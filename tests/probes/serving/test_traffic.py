"""Which requests make a conversation, and the alarm on the share that is flagged."""

import numpy as np
import pytest

from actcache.model import Renderer
from probes.serving.traffic import Conversations, Draws, RateAlarm, turn_keys
from tests import tiny

TOKENIZER = tiny.tokenizer()
RENDERER = Renderer(TOKENIZER)


def keys_of(*texts, system=None):
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return turn_keys(
        RENDERER.read_ids(TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
    )


def conversations_of(*requests):
    conversations = Conversations()
    found = [conversations.add(keys) for keys in requests]
    return [list(dict.fromkeys(found)).index(each) for each in found]


CAT = ["cat", "purr", "go on", "hiss", "and?", "nap", "bye"]
DOG = ["dog", "woof", "go on"]


def test_turns_of_a_chat_are_linked_and_chats_are_kept_apart():
    requests = [keys_of(*CAT[:1]), keys_of(*DOG[:1]), keys_of(*CAT[:3]), keys_of(*DOG), keys_of(*CAT)]
    assert conversations_of(*requests) == [0, 1, 0, 1, 0]
    assert [len(keys) for keys in requests] == [1, 1, 2, 2, 4]


def test_a_chat_survives_a_changing_system_prompt_and_the_loss_of_its_oldest_turns():
    requests = [keys_of(*CAT[:1], system="noon"), keys_of(*CAT[:5], system="one"), keys_of(*CAT[2:], system="two")]
    assert conversations_of(*requests) == [0, 0, 0]


def test_a_shared_system_prompt_or_shared_examples_link_nothing():
    assert conversations_of(*(keys_of(*CAT[:4], text, system="Same.") for text in ("a", "b", "a"))) == [0, 1, 0]
    assert conversations_of(*(keys_of(system=text) for text in ("a", "b", "a"))) == [0, 1, 0]


@pytest.mark.parametrize(
    ("kind", "numbers"), [("conversation", [1, 2, 1, 1, None, 2]), ("turn", [1, 2, 3, 4, None, 5])]
)
def test_a_conversation_has_no_draws_after_its_flag(kind, numbers):
    draws = Draws(kind)
    assert [draws.add(name.lower(), name.isupper()) for name in "abaAAb"] == numbers


def is_ever_raised(alarm, requests):
    for conversation, is_flagged in requests:
        alarm.add(conversation, is_flagged)
        if alarm.is_raised:
            return True
    return False


def test_traffic_right_at_the_bound_raises_no_alarm_however_its_turns_arrive():
    generator = np.random.default_rng(0)
    for _ in range(20):
        is_flagged = generator.random(1500) < 0.05
        assert not is_ever_raised(RateAlarm(0.05, "conversation"), enumerate(is_flagged))
        # All the chats begin, and then all their flags come at once, again at each later turn.
        requests = [(chat, False) for chat in range(1500)] + [(chat, True) for chat in np.flatnonzero(is_flagged)] * 3
        assert not is_ever_raised(RateAlarm(0.05, "conversation"), requests)


def test_the_alarm_keeps_its_stated_chance(monkeypatch):
    monkeypatch.setattr("probes.serving.traffic.FALSE_ALARM_CHANCE", 0.2)
    runs = np.random.default_rng(0).random((100, 200)) < 0.1
    assert np.mean([is_ever_raised(RateAlarm(0.1, "turn"), enumerate(run)) for run in runs]) <= 0.2


def test_long_good_traffic_does_not_hide_a_rise_and_the_alarm_ends_after_it():
    generator = np.random.default_rng(0)
    alarm = RateAlarm(0.01, "conversation")
    assert not is_ever_raised(alarm, enumerate(generator.random(50_000) < 0.005))
    assert is_ever_raised(alarm, enumerate(generator.random(400) < 0.1, 50_000))
    flagged, draws = alarm.recent
    assert draws <= 450 and flagged / draws > 0.05
    for conversation in range(60_000, 62_000):
        alarm.add(conversation, False)
    assert not alarm.is_raised
