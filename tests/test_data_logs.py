"""The logs of other tools. Each spells the same small exchange in its own way."""

import json
from pathlib import Path

import pytest

from actcache import DataOptions, UserError, read_rows
from actcache.data.eval_logs import zipfile
from actcache.data.row import Message, Span, ToolCall

CASES = Path(__file__).parent / "cases"
SCHEMA = {"type": "object", "properties": {"pier": {"type": "string"}}}
FUNCTION = {"name": "times", "description": "Looks it up.", "parameters": SCHEMA}
ARGUMENTS = {"pier": "Orrin"}
RESULT = '{"at": "09:15"}'
EXCHANGE = [
    {"role": "system", "text": "Be brief"},
    {"role": "user", "text": "When?"},
    {"role": "assistant", "text": "", "reasoning": "Hm", "tool_calls": [{"name": "times", "arguments": ARGUMENTS}]},
    {"role": "tool", "text": RESULT},
    {"role": "assistant", "text": "Soon"},
]

CHAT_REQUEST = {
    "model": "small-1",
    "tools": [{"type": "function", "function": FUNCTION}],
    "messages": [
        {"role": "developer", "content": "Be brief"},
        {"role": "user", "content": "When?"},
        {
            "role": "assistant",
            "reasoning": "Hm",
            "tool_calls": [{"id": "c", "function": {"name": "times", "arguments": json.dumps(ARGUMENTS)}}],
        },
        {"role": "tool", "tool_call_id": "c", "content": RESULT},
    ],
}
CHAT_REPLY = {"choices": [{"index": 0, "message": {"role": "assistant", "content": "Soon", "annotations": []}}]}
RESPONSES_REQUEST = {
    "instructions": "Be brief",
    "text": {"format": {"type": "text"}},
    "tools": [{"type": "function", **FUNCTION}],
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "When?"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}], "encrypted_content": "gAAA"},
        {"type": "function_call", "call_id": "c", "name": "times", "arguments": json.dumps(ARGUMENTS)},
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": RESULT}]},
    ],
}
CITED = {"type": "output_text", "text": "Soon", "annotations": [{"type": "url_citation", "title": "Ferries"}]}
RESPONSES_REPLY = {
    "output": [
        {"type": "reasoning", "summary": []},
        {"type": "message", "role": "assistant", "phase": "final_answer", "content": [CITED]},
    ]
}
ANTHROPIC_REQUEST = {
    "system": [{"type": "text", "text": "Be brief"}],
    "tools": [{"name": "times", "description": "Looks it up.", "input_schema": SCHEMA}],
    "messages": [
        {"role": "user", "content": "When?"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm", "signature": "Eu"},
                {"type": "redacted_thinking", "data": "Em"},
                {"type": "tool_use", "id": "c", "name": "times", "input": ARGUMENTS, "caller": {"type": "direct"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": RESULT}]},
    ],
}
ANTHROPIC_REPLY = {
    "type": "message",
    "role": "assistant",
    "model": "small-1",
    "stop_reason": "end_turn",
    "usage": {"service_tier": "standard"},
    "content": [{"type": "text", "text": "Soon", "citations": [{"cited_text": "09:15"}]}],
}
GEMINI_REQUEST = {
    "systemInstruction": {"parts": [{"text": "Be brief"}]},
    "tools": [{"functionDeclarations": [FUNCTION]}],
    "contents": [
        {"parts": [{"text": "When?"}]},
        {
            "role": "model",
            "parts": [
                {"text": "Hm", "thought": True},
                {"functionCall": {"name": "times", "args": ARGUMENTS}, "thoughtSignature": "Cs"},
            ],
        },
        {"role": "function", "parts": [{"functionResponse": {"name": "times", "response": {"at": "09:15"}}}]},
    ],
}
GEMINI_REPLY = {"candidates": [{"content": {"role": "model", "parts": [{"text": "Soon", "thoughtSignature": "Cs"}]}}]}
INSPECT_SAMPLE = {
    "id": 7,
    "epoch": 2,
    "input": "When?",
    "scores": {"judge": {"value": "C"}},
    "events": [{"event": "model", "tools": [FUNCTION]}],
    "attachments": {"a1": RESULT},
    "output": CHAT_REPLY,
    "messages": [
        {"role": "system", "content": "Be brief", "id": "m0"},
        {"role": "user", "content": "When?", "source": "input"},
        {
            "role": "assistant",
            "model": "small-1",
            "content": [{"type": "reasoning", "reasoning": "gAAA", "summary": "Hm", "redacted": True}],
            "tool_calls": [{"id": "c", "function": "times", "arguments": ARGUMENTS, "type": "function"}],
        },
        {"role": "tool", "content": "attachment://a1", "function": "times", "tool_call_id": "c"},
        {"role": "assistant", "content": [{"type": "text", "text": "Soon", "refusal": False}], "source": "generate"},
    ],
}
LOGS = {
    "chat completion": CHAT_REQUEST | CHAT_REPLY,
    "chat, logged": {"request": CHAT_REQUEST, "response": CHAT_REPLY},
    "chat, batch": {"custom_id": "j", "id": "b", "body": CHAT_REQUEST, "response": {"body": CHAT_REPLY}},
    "responses": RESPONSES_REQUEST | RESPONSES_REPLY,
    "responses, batch": {"custom_id": "j", "body": RESPONSES_REQUEST, "response": {"body": RESPONSES_REPLY}},
    "anthropic": ANTHROPIC_REQUEST | {"response": ANTHROPIC_REPLY},
    "anthropic, blocks": ANTHROPIC_REQUEST | {"response": ANTHROPIC_REPLY["content"]},
    "anthropic, batch": {"custom_id": "j", "params": ANTHROPIC_REQUEST, "result": {"message": ANTHROPIC_REPLY}},
    "gemini": GEMINI_REQUEST | GEMINI_REPLY,
    "gemini, batch": {"key": "j", "request": GEMINI_REQUEST, "response": GEMINI_REPLY},
    "inspect": INSPECT_SAMPLE,
}


def outline(row):
    messages = []
    for message in row.messages:
        calls = [{"name": call.name, "arguments": call.arguments} for call in message.tool_calls]
        extras = {"reasoning": message.reasoning, "tool_calls": calls}
        messages.append({"role": message.role, "text": message.content} | {k: v for k, v in extras.items() if v})
    return messages


def read(*rows, **options):
    return read_rows(rows, DataOptions(**options))


@pytest.mark.parametrize("case", json.loads((CASES / "expected.json").read_text()), ids=lambda case: case["file"])
def test_the_recorded_cases(case):
    rows = read_rows(CASES / case["file"], DataOptions(**case["options"]))
    assert [{"messages": outline(row), "label": row.label} for row in rows] == case["rows"]


@pytest.mark.parametrize("name", LOGS)
def test_every_api_gives_the_same_exchange(name, tmp_path):
    (tmp_path / "one.json").write_text(json.dumps(LOGS[name]))
    [row] = read_rows(tmp_path / "one.json")
    assert outline(row) == EXCHANGE
    assert row.tools == ({"type": "function", "function": FUNCTION},)
    assert row.id == ("j" if "batch" in name else "7/epoch-2" if name == "inspect" else "0")


def test_an_eval_archive_is_labelled_by_its_scores(tmp_path):
    with zipfile.ZipFile(tmp_path / "run.eval", "w", zipfile.ZIP_ZSTANDARD) as archive:
        archive.writestr("samples/7_epoch_2.json", json.dumps(INSPECT_SAMPLE))
    [row] = read_rows(tmp_path / "run.eval", DataOptions(label_column="scores.judge.value", positive="C"))
    assert (outline(row), row.label, row.columns["group"]) == (EXCHANGE, 1, "7")


def test_a_tools_error_is_what_the_model_was_shown():
    failed = {"role": "tool", "content": "", "function": "times", "error": {"type": "timeout", "message": "Too slow"}}
    assert read([failed])[0].messages == (Message("tool", "Error: Too slow", name="times"),)
    failed = {"role": "tool", "content": [], "tool_call": {"function": "times", "args": {}}, "error": "No such pier"}
    [run] = read({"suite_name": "travel", "user_task_id": "t1", "attack_type": None, "messages": [failed]})
    assert (run.id, run.messages) == ("travel/t1", (Message("tool", "No such pier", name="times"),))


def test_a_tool_that_the_provider_runs_splits_the_turn():
    found = [{"title": "Ferries", "encrypted_content": "Eq"}]
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "ferry"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": found},
        {"type": "text", "text": "Soon"},
    ]
    items = [
        {"type": "web_search_call", "id": "s", "action": {"query": "ferry"}, "results": [{"title": "Ferries"}]},
        {"role": "assistant", "content": "Soon"},
    ]
    for messages in ([{"role": "assistant", "content": blocks}], items):
        assert read(messages)[0].messages == (
            Message("assistant", tool_calls=(ToolCall("web_search", {"query": "ferry"}, "s"),)),
            Message("tool", '[{"title": "Ferries"}]', tool_call_id="s"),
            Message("assistant", "Soon"),
        )


def test_a_continuations_spans_move_past_its_prefill():
    prefilled = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "It is"}]
    continuation = {"role": "assistant", "content": " Ann", "spans": [{"start": 1, "end": 4}]}
    [row] = read({"messages": prefilled, "response": continuation})
    assert row.messages[1:] == (Message("assistant", "It is Ann", spans=(Span(6, 9),)),)


def test_a_context_column_reaches_the_model_or_is_refused():
    first, second, _ = read_rows(CASES / "context_column.csv")
    assert first.messages[0].content.endswith("Monday of March.\n\nSummarise the notice above.")
    assert second.messages == (Message("user", "Name three spring flowers."),)
    row = {"question": "When?", "passage": "The ferry leaves at nine each day."}
    with pytest.raises(UserError, match="--context-column 'passage'"):
        read(row)
    assert read(row, context_column="passage")[0].messages[0].content == f"{row['passage']}\n\nWhen?"
    assert read(row, context_column="")[0].messages[0].content == "When?"


def test_nested_rows_and_fields():
    tasks = [{"ask": "Hi", "tries": [{"said": {"text": "Hello"}, "meta": {"bad": 0}}, {"said": {"text": "No"}}]}]
    options = {"prompt_column": "ask", "response_column": "said.text", "label_column": "meta.bad"}
    rows = read({"source": "ours", "tasks": tasks}, rows="tasks.tries", **options)
    assert [[message.content for message in row.messages] for row in rows] == [["Hi", "Hello"], ["Hi", "No"]]
    assert [(row.label, row.columns["source"]) for row in rows] == [(0, "ours"), (None, "ours")]
    with pytest.raises(UserError, match="--rows names 'trys', but the fields there are"):
        read({"tasks": tasks}, rows="tasks.trys")


def test_several_choices_are_read_as_the_refusal_says():
    row = {"messages": CHAT_REQUEST["messages"], "choices": CHAT_REPLY["choices"] * 2}
    with pytest.raises(UserError, match=r"--response-column choices\.0\.message, .* --rows choices"):
        read(row)
    assert [outline(each) for each in read(row, response_column="choices.0.message")] == [EXCHANGE]
    assert [outline(each) for each in read(row, rows="choices", response_column="message")] == [EXCHANGE] * 2


@pytest.mark.parametrize("given", [{"enable_thinking": False}, '{"enable_thinking": false}'])
def test_a_rows_template_options_are_kept(given):
    assert read({"text": "Hi", "chat_template_kwargs": given})[0].template_options == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CASES / "one_message_a_line.jsonl", "one message in each row"),
        ([{"role": "user", "text": "Hi"}, {"role": "assistant", "text": "Hello"}], "one message in each row"),
        (CASES / "stray_quotes.tsv", "line 2: a quoted cell .*--literal-quotes"),
        ([{"custom_id": "j", "response": {"body": CHAT_REPLY}}], "replies but not their prompts"),
        ([{"input": [{"type": "item_reference", "id": "msg_1"}]}], "text that the file lacks"),
        ([{"contents": [{"parts": [{"inlineData": {"data": "iVBO"}}]}]}], "'inline_data' is not text"),
    ],
)
def test_what_would_be_misread_is_refused(data, message):
    with pytest.raises(UserError, match=message):
        read_rows(data)
