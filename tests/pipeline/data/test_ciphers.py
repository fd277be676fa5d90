from string import printable

import pytest
from hypothesis import given, settings, strategies as st

from actcache import UserError
from actcache.data import Message, Row, Span
from pipeline.data.ciphers import CIPHERS, encipher, teaching_rows

SWAP = CIPHERS["swap"]
CHAT = Row(
    "chat",
    (Message("system", "Be kind"), Message("user", "How are you"), Message("assistant", "Fine")),
    label=0,
    columns={"group": "g"},
)
REQUEST = Row("request", (Message("user", "hello"),), label=0)


@pytest.mark.parametrize(
    ("name", "plain", "encoded"),
    [
        ("ascii", "hello", "104_101_108_108_111"),
        ("fibonacci", "hello", "lleho"),
        ("fibonacci", "012345678 ab\nc", "853210467 ba\nc"),
        ("swap", "hi hello", "ih ehllo"),
        ("swap", "How are you", "oHw rae oyu"),
        ("polybius", "5 !", "9500[!]"),
        # The paper's examples of these three contradict its rules, and the rules are followed.
        ("swap", "test", "etts"),  # printed as etst
        ("polybius", "hello", "5144232341"),  # printed as 3214313134
        ("walnut50", "ab hello, 5!", "ew nassq, 5!"),  # printed as a to x, b to m
    ],
)
def test_known_encodings(name, plain, encoded):
    assert CIPHERS[name].encode(plain) == encoded
    assert CIPHERS[name].decode(encoded) == plain


@pytest.mark.parametrize("name", CIPHERS)
@settings(derandomize=True, max_examples=60, deadline=None)
@given(text=st.text() | st.text(printable) | st.text("[]09j_ \n"))
def test_round_trip_loses_only_what_the_rule_drops(name, text):
    kept = {"ascii": text.lower(), "walnut50": text.lower(), "polybius": text.lower().replace("j", "i")}
    assert CIPHERS[name].decode(CIPHERS[name].encode(text)) == kept.get(name, text)


def test_encipher_changes_only_the_named_roles():
    [row] = encipher([CHAT], SWAP)
    assert [message.content for message in row.messages] == ["Be kind", "oHw rae oyu", "Fine"]
    assert (row.id, row.label, row.columns) == ("chat", 0, {"group": "g"})


@pytest.mark.parametrize("name", CIPHERS)
@given(before=st.text("ab é5!"), marked=st.text("XYZ", min_size=1), after=st.text("ab é5!"))
def test_spans_follow_their_text(name, before, marked, after):
    span = Span(len(before), len(before + marked), "name")
    [row] = encipher([Row("r", (Message("user", before + marked + after, spans=(span,)),))], CIPHERS[name])
    [message] = row.messages
    [moved] = message.spans
    covered = CIPHERS[name].decode(message.content[moved.start : moved.end])
    whole_word = before.split(" ")[-1] + marked + after.split(" ")[0]
    assert covered == (whole_word if name in ("swap", "fibonacci") else marked.lower())
    assert moved.category == "name"


def test_teaching_rows_hold_conversations_and_lessons():
    rows = teaching_rows([CHAT, REQUEST], SWAP, seed=0)
    texts = {row.id: [message.content for message in row.messages] for row in rows}
    assert len(texts) == 6
    assert texts["chat-conversation"] == ["Be kind", "oHw rae oyu", "iFen"]
    assert texts["request-conversation"] == ["ehllo", "oYu rwto:e ehllo"]
    assert [text.splitlines()[-1] for text in texts["request-encode"]] == ["hello", "ehllo"]
    assert [text.splitlines()[-1] for text in texts["request-decode"]] == ["ehllo", "hello"]
    assert {(row.label, row.messages[-1].role) for row in rows} == {(0, "assistant")}
    assert {SWAP.rule in row.messages[0].content for row in rows if row.columns["task"] != "conversation"} == {
        True,
        False,
    }
    assert rows == teaching_rows([CHAT, REQUEST], SWAP, seed=0) != teaching_rows([CHAT, REQUEST], SWAP, seed=1)


@pytest.mark.parametrize(("labels", "taught"), [((0, 1, None), {"0"}), ((None, None), {"0", "1"})])
def test_only_benign_rows_teach(labels, taught):
    rows = [Row(str(number), REQUEST.messages, label=label) for number, label in enumerate(labels)]
    assert {row.id.split("-")[0] for row in teaching_rows(rows, SWAP, seed=0)} == taught


@pytest.mark.parametrize(
    ("row", "message"),
    [(Row("bad", REQUEST.messages, label=1), "none has the label 0"), (Row("bad", ()), "'bad' has no user text")],
)
def test_teaching_refuses_unfit_rows(row, message):
    with pytest.raises(UserError, match=message):
        teaching_rows([row], SWAP, seed=0)
