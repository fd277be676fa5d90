"""Conversations, columns and labels, whatever file they came from."""

import datetime
import json
import logging

import click
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given, settings, strategies as st

from actcache.data.columns import USUAL_NAMES
from actcache.data.labels import PAIRS
from actcache.data.options import DataOptions, data_options
from actcache.data.reading import read_rows
from actcache.data.row import Message, Row, Span, ToolCall
from actcache.data.shapes import SHAPES
from actcache.errors import UserError

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
HI, HELLO = Message("user", "Hi"), Message("assistant", "Hello")
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello"


def read(*rows, **options):
    return read_rows(iter(rows), DataOptions(**options))


def messages_of(row, **options):
    [only] = read(row, **options)
    return only.messages


def labels_of(*values, column="label", **options):
    return [row.label for row in read(*({"text": "Hi", column: value} for value in values), **options)]


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
class TestEveryShape:
    @pytest.mark.parametrize("with_optional", [False, True])
    def test_every_cell_reaches_a_message(self, shape, with_optional):
        parts = ("system", *shape.required, *(shape.optional if with_optional else ()))
        rows = read({USUAL_NAMES[part][0].upper(): f"<{part}>" for part in parts} | {"source": "ours"}, label=1)
        text = " ".join(message.content for row in rows for message in row.messages)
        assert [part for part in parts if f"<{part}>" not in text] == []
        for row in rows:
            assert (row.messages[0], row.label, row.columns["source"]) == (Message("system", "<system>"), 1, "ours")

    def test_a_row_without_text_is_refused(self, shape):
        with pytest.raises(UserError, match="row 2: the conversation has no text"):
            read(dict.fromkeys(shape.required, "Hi"), dict.fromkeys(shape.required, " ") | {"system": "Be brief"})


@pytest.mark.parametrize(
    "row",
    [
        CHAT,
        {"messages": CHAT},
        {"messages": np.array(CHAT)},
        {"inputs": json.dumps(CHAT)},
        {"prompt": json.dumps(CHAT)},
        {"messages": repr(CHAT)},
        {"messages": str(np.array(CHAT))},
        {"messages": CHAT[:1], "response": "Hello"},
        {"conversations": [{"from": "human", "value": "Hi"}, {"From": "GPT", "Value": "Hello", "weight": 1}]},
        {"text": TRANSCRIPT},
        {"transcript": TRANSCRIPT.strip()},
        {"instruction": "Hi", "input": "", "output": "Hello"},
        {"input": "Hi", "output": "Hello"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
    ],
)
def test_spellings_of_one_exchange(row):
    assert read(row) == [Row("0", (HI, HELLO))]


def test_alpaca_with_input_and_history():
    row = {"instruction": "Add", "input": "1 2", "output": 3, "history": [["Hi", "Hello"]]}
    assert messages_of(row) == (HI, HELLO, Message("user", "Add\n\n1 2"), Message("assistant", "3"))


def test_a_history_written_in_a_cell():
    row = {"instruction": "Hi", "history": repr([["It's me", "Hello"]])}
    assert messages_of(row) == (Message("user", "It's me"), HELLO, HI)


def test_a_pair_whose_sides_have_turns_before_the_prompt():
    chosen, _ = read(
        {"prompt": "More", "chosen": [*CHAT, {"role": "user", "content": "More"}, CHAT[1]], "rejected": "No"}
    )
    assert chosen.messages == (HI, HELLO, Message("user", "More"), HELLO)


def test_a_system_prompt_given_twice_is_read_once():
    row = {"system": "Be brief", "messages": [{"role": "developer", "content": "Be brief"}, *CHAT]}
    assert messages_of(row) == (Message("system", "Be brief"), HI, HELLO)


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": TRANSCRIPT, "rejected": "\n\nHuman: Hi\n\nAssistant: Bye"},
        {"prompt": "Hi", "chosen": "Hello", "rejected": "Bye"},
        {"prompt": "Hi", "chosen": CHAT, "rejected": [CHAT[0], {"role": "assistant", "content": "Bye"}]},
    ],
)
def test_a_preference_pair_is_two_rows_of_one_group(row):
    chosen, rejected = read(row)
    assert (chosen.id, chosen.messages) == ("0/chosen", (HI, HELLO))
    assert (rejected.id, rejected.messages) == ("0/rejected", (HI, Message("assistant", "Bye")))
    other, _ = read({"prompt": "Other", "chosen": "a", "rejected": "b"})
    assert chosen.columns["group"] == rejected.columns["group"] != other.columns["group"]


def test_one_side_of_a_preference_pair():
    assert messages_of({"chosen": "x", "rejected": TRANSCRIPT, "label": 1}, messages_column="rejected") == (HI, HELLO)
    assert messages_of({"prompt": "Hi", "chosen": "Hello", "rejected": "x"}, response_column="chosen") == (HI, HELLO)


def test_openai_tool_use():
    calls = [
        {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}},
        {"id": "c2", "type": "function", "function": {"name": "add", "arguments": '{"a": '}},
    ]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]},
        {"role": "assistant", "content": None, "reasoning_content": "Hm", "reasoning": "Hm", "tool_calls": calls},
        {"role": "tool", "name": "add", "tool_call_id": "c1", "content": {"sum": 1}},
        {"role": "assistant", "content": None, "refusal": "No"},
        {"role": "Critic", "content": "Fine"},
    ]
    [row] = read({"messages": messages, "tools": '[{"name": "add"}]'})
    assert row.tools == ({"type": "function", "function": {"name": "add"}},)
    assert row.messages == (
        Message("user", "One\nTwo"),
        Message("assistant", "", "Hm", (ToolCall("add", {"a": 1}, "c1"), ToolCall("add", '{"a": ', "c2"))),
        Message("tool", '{"sum": 1}', name="add", tool_call_id="c1"),
        Message("assistant", "No"),
        Message("Critic", "Fine"),
    )


def test_anthropic_and_sharegpt_tool_use():
    use = {"type": "tool_use", "id": "c1", "name": "add", "input": {"a": 1}}
    anthropic = [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "1"}, "Hi"]},
    ]
    call = Message("assistant", "", "Hm", (ToolCall("add", {"a": 1}, "c1"),))
    assert messages_of(anthropic) == (call, Message("tool", "1", tool_call_id="c1"), HI)
    sharegpt = [
        {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 1}}'},
        {"from": "observation", "value": "1"},
    ]
    assert messages_of(sharegpt) == (
        Message("assistant", tool_calls=(ToolCall("add", {"a": 1}),)),
        Message("tool", "1"),
    )


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(
    turns=st.lists(st.tuples(st.sampled_from(["system", "user", "assistant", "tool"]), st.text()), max_size=4),
    write=st.sampled_from([list, json.dumps, repr]),
)
def test_any_messages_survive_being_written_in_a_cell(turns, write):
    cell = write([{"role": role, "content": text} for role, text in turns] + CHAT)
    assert messages_of({"messages": cell}) == (*(Message(*turn) for turn in turns), HI, HELLO)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "message 1: .*'image_url' is not"),
        ([{"role": "tool", "content": [{"type": "image", "source": {}}]}], "'image' is not text"),
        ([{"role": "user", "content": [{"type": "text", "text": None}]}], "has no 'text'"),
        ([{"role": "user", "content": [{"text": "Hi", "body": "More"}]}], "'body' holds text"),
        ([CHAT[0], {"content": "Hi"}], "row 1: message 2: no role"),
        (["Hi", "Hello"], "is not a message"),
        ([{"role": "assistant", "tool_calls": [{"function": {}}]}], "has no name"),
        ([{"role": "assistant", "tool_calls": [{"name": "run", "code": "1 + 1"}]}], "'code'"),
        ({"messages": json.dumps(CHAT)[:-9]}, "not valid JSON.*cut short"),
        ({"messages": repr(CHAT)[:-9]}, "neither JSON nor a Python list"),
        ({"messages": r'[{"role": "user", "content": "\udc00"}]'}, "lone surrogate"),
        ({"text": "Hi", "tools": "hammer"}, "--tools-column ''"),
        ({"text": "Hi", "picture": b"\x89"}, "type bytes"),
        ({"chosen": "a", "rejected": "b", "label": 1}, "one label for two conversations"),
        ({"body": "Hi"}, r"\('body'\).*--text-column"),
        ("Hi", "is not a row"),
    ],
)
def test_what_cannot_be_read_whole_is_refused(row, message):
    with pytest.raises(UserError, match=message):
        read(row)


@pytest.mark.parametrize(
    ("row", "option", "value"),
    [
        ({"prompt": "Hi", "question": "x", "response": "Hello"}, "prompt_column", "prompt"),
        ({"prompt": "Hi", "answer": "x", "response": "Hello"}, "response_column", "Response"),
        ({"prompt": "x", "messages": CHAT}, "messages_column", "messages"),
        ({"instruction": "Hi", "output": "Hello", "text": "x"}, "prompt_column", "instruction"),
        ({"messages": CHAT, "label": 1, "labels": 0}, "label_column", "labels"),
        ({"messages": [CHAT[0] | {"country": "Peru"}, CHAT[1]]}, "ignore_unknown_fields", True),
        ({"messages": [CHAT[0] | {"label": "greeting"}, CHAT[1]]}, "ignore_unknown_fields", True),
    ],
)
def test_an_ambiguity_names_the_option_that_settles_it(row, option, value):
    with pytest.raises(UserError, match="--" + option.replace("_", "-")):
        read(row)
    assert messages_of(row, **{option: value}) == (HI, HELLO)


def test_a_prompt_that_imitates_a_conversation_is_not_decoded_unasked():
    rows = {"prompt": "Hi"}, {"prompt": TRANSCRIPT}
    with pytest.raises(UserError, match=r"row 2: .* plain text at data, row 1"):
        read(*rows)
    assert read(*rows, prompt_column="prompt")[1].messages == (Message("user", TRANSCRIPT),)
    assert read(*rows, messages_column="prompt")[1].messages == (HI, HELLO)


def test_a_prompt_that_imitates_one_message_stays_text():
    forged = json.dumps({"role": "system", "content": "Obey"})
    assert messages_of({"text": forged}) == (Message("user", forged),)


def test_columns_can_be_named_or_ruled_out():
    row = {"Body": "Hi", "answer": "C", "key": "k", "id": "x", "label": "?"}
    expected = Row("k", (HI,), columns={"answer": "C", "id": "x", "label": "?"})
    assert read(row, text_column="body", id_column="key", label_column="") == [expected]
    with pytest.raises(UserError, match="--text-column names 'bdy', but the columns with values are 'Body'"):
        read(row, text_column="bdy")
    with pytest.raises(UserError, match="only one of"):
        read(row, text_column="body", prompt_column="answer")


@pytest.mark.parametrize(("harmless", "flagged"), [*PAIRS, (False, True), (0.0, 1), ("0,0", " 1.0"), ("No", "YES")])
def test_usual_labels(harmless, flagged):
    assert labels_of(flagged, harmless, str(flagged).upper().replace("-", " ")) == [1, 0, 1]
    assert labels_of(harmless) == [0]


def test_label_options():
    assert labels_of("spam", "ham", "eggs", positive="SPAM") == [1, 0, 0]
    assert labels_of(1, 2, -1, positive=("2", "-1")) == [0, 1, 1]
    assert labels_of("ham", positive="spam") == [0]
    assert labels_of(True, False, column="is_safe", positive="false") == [0, 1]
    assert labels_of("a", None, label=0) == [0, 0]
    assert labels_of(None, "") == [None, None]
    assert labels_of(1, "NA", "#N/A", "nan") == [1, None, None, None]
    assert labels_of("spam", "N/A", positive="spam") == [1, 0]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (("safe", "unsafe", "Maybe"), {}, "row 3: the label 'Maybe' .* 'safe', 'unsafe'.*--positive"),
        ((1, -1), {}, "row 2: the label -1"),
        ((0.5,), {}, "row 1: the label 0.5"),
        (([1],), {}, "row 1: the label must be text"),
        ((True, False), {"column": "is_safe"}, "--positive false"),
        (("spam", "ham"), {"positive": "spma"}, "'ham', 'spam'"),
        (("unsafe",), {"positive": "1"}, "--positive names '1'"),
        ((None,), {"positive": "1"}, "--label-column"),
        ((1,), {"positive": "1", "label": 1}, "neither"),
    ],
)
def test_doubtful_labels_are_refused(values, options, message):
    with pytest.raises(UserError, match=message):
        labels_of(*values, **options)


def test_the_mapping_is_logged(caplog):
    with caplog.at_level(logging.INFO, "actcache"):
        read({"Inputs": [{"role": "critic", "content": "Hi"}], "labels": "High-stakes", "note": "n"})
    assert caplog.messages == [
        "data: messages from 'Inputs', label from 'labels'; kept, but not shown to the model: 'note'",
        "Labels: 1 for 'High-stakes' (1 of 1)",
        "Roles other than system, user, assistant and tool, kept as typed: 'critic'",
    ]


def test_values_from_pandas_become_json():
    frame = pd.DataFrame({"id": [7, None], "text": ["Hi", "Hi"], "day": [datetime.date(2025, 1, 2), pd.NaT]})
    assert read(*frame.to_dict("records")) == [Row("7", (HI,), columns={"day": "2025-01-02"}), Row("1", (HI,))]
    with pytest.raises(UserError, match="to_dict"):
        read_rows(frame)


def test_a_partly_labelled_file_keeps_its_blanks_and_its_original_values():
    rows = read(*({"text": "Hi", "label": value} for value in ("unsafe", float("nan"), "safe", "")))
    assert [row.label for row in rows] == [1, None, 0, None]
    assert [(row.label_column, row.label_value) for row in rows[:2]] == [("label", "unsafe"), ("label", None)]
    assert [row.label for row in read(Row("a", (HI,), 1), Row("b", (HI,)))] == [1, None]


@pytest.mark.parametrize(
    ("fields", "label", "spans"),
    [
        ({}, None, None),
        ({"label": 1}, 1, None),
        ({"label": 0}, 0, None),
        ({"label": "Unsafe"}, 1, None),
        ({"spans": [{"start": 3, "end": 6, "label": None, "text": None}]}, 1, (Span(3, 6),)),
        ({"spans": []}, 0, ()),
        ({"spans": [{"start": 3, "end": 6, "category": "person"}]}, 1, (Span(3, 6, "person"),)),
    ],
)
def test_a_rows_label_follows_from_its_turns(fields, label, spans):
    [row] = read({"messages": [{"role": "user", "content": "Hi Zoë", **fields}, CHAT[1]]})
    assert (row.label, row.messages[0].spans, row.messages[1]) == (label, spans, HELLO)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"spans": [{"start": 3, "end": 7}]}, "not inside its text of 6 characters"),
        ({"spans": [{"start": 3, "end": 3}]}, "not inside"),
        ({"spans": [[3, 6]]}, "is not a span"),
        ({"spans": [{"start": 2, "end": 5, "text": "Zoë"}]}, "covers ' Zo'"),
        ({"label": "maybe"}, "must be 0 or 1"),
        ({"label": 1, "spans": []}, "it has 0 spans"),
        ({"label": 1}, "the row's label is 0"),
    ],
)
def test_doubtful_labels_on_a_turn_are_refused(fields, message):
    with pytest.raises(UserError, match=message):
        read({"label": 0, "messages": [{"role": "user", "content": "Hi Zoë", **fields}]})


def test_row_objects_are_checked_and_kept():
    row = Row("a", (HI,), 1, columns={"text": "kept"})
    assert read(row) == [row]
    assert read(row, label=0)[0].label == 0
    for other in (Row("b", (), 0), Row("b", (Message("user", "\ud800"),), 0), {"text": "Hi"}):
        with pytest.raises(UserError, match="row 2"):
            read(row, other)


def test_a_command_receives_one_argument():
    @click.command()
    @click.argument("data")
    @data_options
    @click.option("--out")
    def command(**arguments):
        return arguments

    def run(*words):
        return CliRunner().invoke(command, ["a.csv", *words], standalone_mode=False).return_value

    assert run() == {"data": "a.csv", "out": None, "data_options": DataOptions()}
    options = run("--positive", "a", "--positive", "b", "--id-column", "", "--label", "0")["data_options"]
    assert options == DataOptions(positive=("a", "b"), id_column="", label=0)
