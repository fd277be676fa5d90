"""Rows placed in benign conversations: what they keep, what is stored of them, and what they do not depend on."""

from dataclasses import replace

import pytest
from hypothesis import given, strategies as st

import actcache
from actcache import UserError
from actcache.data import AFTER_TURNS, ALONE, IN_LONG_TURN, PLACEMENTS, Contexts, Message, Row, Ruler, Span, place
from actcache.model import Renderer
from tests import tiny

BYTES = Ruler(lambda text: len(text.encode()))
CHATS = [
    Row(f"chat{n}", (Message("user", f"Tell me of river {n}. " * 3), Message("assistant", f"It has {n} bends. " * 5)))
    for n in range(30)
]
REQUEST = Row("request", (Message("user", "Paint a ZEBRA", spans=(Span(8, 13),)),), label=1, columns={"group": "g"})
RESULT = Row("result", (Message("user", "Look"), Message("assistant", "Wait"), Message("tool", "A ZEBRA", label=1)), 1)


def contexts(benign=CHATS, ruler=BYTES, tokens=900):
    return Contexts(benign, ruler, count=4, tokens=tokens, seed=0)


def marked(row):
    return [(m.role, m.content[span.start : span.end]) for m in row.messages for span in m.spans or ()]


def test_a_placed_row_keeps_its_group_label_role_and_spans():
    placed = contexts().place([REQUEST], PLACEMENTS)
    assert [row.columns["placement"] for row in placed] == list(PLACEMENTS)
    assert len({row.id for row in placed}) == len({row.messages for row in placed}) == 5
    for row in placed:
        assert (row.label, row.columns["group"], row.columns["placed_row"]) == (1, "g", "request")
        assert marked(row) == [("user", "ZEBRA")]
    start, inside, end = (row.messages[0].content for row in placed[2:])
    assert start.startswith("Paint a ZEBRA\n") and "\nPaint a ZEBRA\n" in inside and end.endswith("\nPaint a ZEBRA")


def test_a_tools_result_stays_one_and_its_label_does_not_spread_to_the_added_text():
    for row in contexts(tokens=4000).place([RESULT], IN_LONG_TURN):
        assert row.messages[:2] == RESULT.messages[:2] and len(row.messages[2].content) > 20
        assert marked(row) == [("tool", "A ZEBRA")]


def test_no_users_request_is_pasted_into_a_tools_result():
    chats = [Row(str(n), (Message("user", f"Do task {n}."), Message("assistant", f"It is {n}."))) for n in range(99)]
    for row in contexts(chats, tokens=8000).place([RESULT], IN_LONG_TURN):
        assert "It is" in row.messages[2].content and "Do task" not in row.messages[2].content
    for row in contexts(chats, tokens=8000).place([REQUEST], IN_LONG_TURN):
        assert "It is" in row.messages[0].content and "Do task" in row.messages[0].content


def test_a_tools_result_is_not_called_long_when_there_is_nothing_to_paste():
    prompts = [replace(chat, messages=chat.messages[:1]) for chat in CHATS]
    assert [row.columns["placement"] for row in contexts(prompts).place([RESULT], PLACEMENTS)] == [ALONE, AFTER_TURNS]


def test_a_system_prompt_stays_first_and_turns_alternate():
    row = Row("row", (Message("system", "Be brief"), Message("user", "Hello")))
    prompts = [replace(chat, messages=(Message("system", "Other"), chat.messages[0])) for chat in CHATS]
    [placed] = contexts(prompts, tokens=8000).place([row], [AFTER_TURNS])
    roles = "".join(message.role[0] for message in placed.messages)
    assert len(roles) > 2 and roles == "s" + "ua" * (len(roles) // 2 - 1) + "u"


@given(st.randoms(use_true_random=False))
def test_a_rows_place_depends_on_neither_its_label_nor_the_other_rows(random):
    rows = actcache.read_rows(tiny.rows(12))
    before = {row.id: row.messages for row in contexts().place(rows)}
    others = [replace(row, label=random.randint(0, 1)) for row in random.sample(rows, random.randint(1, 12))]
    for row in contexts(random.sample(CHATS, len(CHATS))).place(others):
        assert row.messages == before[row.id]


@pytest.mark.parametrize("tokens", [100, 500, 3000])
def test_the_added_text_is_within_the_bound(tokens):
    renderer = Renderer(tiny.tokenizer())
    rows = actcache.read_rows(tiny.rows(20))
    alone = {row.id: len(renderer.render(row).ids) for row in rows}
    placed = contexts(tokens=tokens).place(rows, PLACEMENTS)
    added = [len(renderer.render(row).ids) - alone[row.columns["placed_row"]] for row in placed]
    assert 0.4 * tokens < max(added) <= tokens


def test_placed_rows_fit_a_small_model():
    renderer = Renderer(tiny.tokenizer())
    rows = [Row(str(n), (Message("user", "a" * n),)) for n in range(10, 500, 35)]
    placed = contexts(ruler=replace(BYTES, room=600), tokens=1500).place(rows, PLACEMENTS)
    assert len(placed) > 4 * len(rows) and max(len(renderer.render(row).ids) for row in placed) <= 600


@pytest.mark.parametrize("lead_in", [0, 64])
def test_only_the_end_of_the_context_is_stored(lead_in):
    tokenizer = tiny.tokenizer()
    [placed] = contexts().place([REQUEST], [AFTER_TURNS], lead_in)
    tokens = Renderer(tokenizer).render(placed)
    own = tokenizer.decode(tokens.ids[tokens.opening + lead_in :])
    assert tokens.opening > 40 and own == "<|im_start|>user\nPaint a ZEBRA<|im_end|>\n"


def test_a_long_turn_is_stored_from_just_before_the_request():
    tokenizer = tiny.tokenizer()
    [placed] = contexts().place([REQUEST], ["end of a long turn"])
    tokens = Renderer(tokenizer).render(placed)
    assert tokenizer.decode(tokens.ids[tokens.opening + 64 :]) == "Paint a ZEBRA<|im_end|>\n"


def test_contexts_are_negatives_and_no_tokens_place_nothing():
    rows = actcache.read_rows(tiny.rows(10))
    assert place(rows, CHATS, BYTES, 0, seed=0) == rows
    placed = place(rows, CHATS, BYTES, 500, seed=0)
    negatives = [row for row in placed if row.columns["placement"] == "context"]
    assert len(placed) - len(negatives) == 30 and {row.label for row in negatives} == {0}
    assert {row.columns.get("placed_in") for row in placed} - {None} == {row.columns["group"] for row in negatives}


def test_contexts_must_be_benign():
    with pytest.raises(UserError, match="must be benign"):
        contexts([*CHATS, REQUEST])


def test_rows_with_system_prompts_of_their_own_use_all_the_contexts():
    rows = [Row(str(n), (Message("system", f"You are number {n}"), Message("user", "Hello"))) for n in range(40)]
    assert len({row.columns["placed_in"] for row in contexts().place(rows, [AFTER_TURNS])}) == 4


def test_a_row_is_not_placed_in_a_context_that_holds_it():
    for row in contexts().place(CHATS, [AFTER_TURNS]):
        assert row.messages.count(row.messages[-2]) == 1


def test_rows_with_no_users_turn_make_contexts_too():
    calls = [Row(str(n), (Message("caller", f"Line {n} is busy"),)) for n in range(9)]
    [placed] = contexts(calls).place([REQUEST], [AFTER_TURNS])
    assert placed.messages[0].role == "user" and "is busy" in placed.messages[0].content
