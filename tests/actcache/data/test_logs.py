"""The logs of other tools. Each spells the same small exchange in its own way."""

import json

import pandas as pd
import pytest

from actcache import DataOptions, UserError, read_rows
from actcache.data import read_row
from actcache.data.json_files import zipfile
from actcache.data.row import Message, Span, ToolCall
from tests.manual import REPOSITORY

CASES = REPOSITORY / "tests" / "cases"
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
CONVERSE_REQUEST = {
    "system": [{"text": "Be brief"}, {"cachePoint": {"type": "default"}}],
    "toolConfig": {
        "tools": [{"toolSpec": {"name": "times", "description": "Looks it up.", "inputSchema": {"json": SCHEMA}}}],
        "toolChoice": {"auto": {}},
    },
    "messages": [
        {"role": "user", "content": [{"guardContent": {"text": {"text": "When?", "qualifiers": ["query"]}}}]},
        {
            "role": "assistant",
            "content": [
                {"reasoningContent": {"reasoningText": {"text": "Hm", "signature": "Eu"}}},
                {"toolUse": {"toolUseId": "c", "name": "times", "input": ARGUMENTS}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"toolResult": {"toolUseId": "c", "content": [{"json": {"at": "09:15"}}], "status": "success"}}
            ],
        },
    ],
}
CONVERSE_REPLY = {"output": {"message": {"role": "assistant", "content": [{"text": "Soon"}]}}, "stopReason": "end_turn"}
LANGCHAIN_MESSAGES = [
    {"type": "system", "content": "Be brief"},
    {"type": "human", "content": "When?", "example": False, "name": None},
    {
        "type": "ai",
        "content": [{"type": "tool_use", "id": "c", "name": "times", "input": ARGUMENTS}],
        "additional_kwargs": {"reasoning_content": "Hm", "tool_calls": CHAT_REQUEST["messages"][2]["tool_calls"]},
        "response_metadata": {"finish_reason": "tool_calls"},
        "tool_calls": [{"name": "times", "args": ARGUMENTS, "id": "c", "type": "tool_call"}],
    },
    {"type": "tool", "content": RESULT, "tool_call_id": "c", "status": "success"},
    {"type": "AIMessageChunk", "content": "Soon"},
]
SERIALISED = [
    {
        "lc": 1,
        "type": "constructor",
        "id": ["langchain", "schema", "messages", name],
        "kwargs": message | {"type": None},
    }
    for name, message in zip(
        ("SystemMessage", "HumanMessage", "AIMessage", "ToolMessage", "AIMessage"), LANGCHAIN_MESSAGES, strict=True
    )
]
GEN_AI = {
    "gen_ai.system_instructions": [{"type": "text", "content": "Be brief"}],
    "gen_ai.tool.definitions": [{"type": "function", **FUNCTION}],
    "gen_ai.input.messages": [
        {"role": "user", "parts": [{"type": "text", "content": "When?"}]},
        {
            "role": "assistant",
            "parts": [
                {"type": "reasoning", "content": "Hm"},
                {"type": "tool_call", "id": "c", "name": "times", "arguments": ARGUMENTS},
            ],
        },
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c", "result": {"at": "09:15"}}]},
    ],
    "gen_ai.output.messages": [
        {"role": "assistant", "parts": [{"type": "text", "content": "Soon"}], "finish_reason": "stop"}
    ],
}
NUMBERED = {
    "gen_ai.prompt.0.role": "system",
    "gen_ai.prompt.0.content": "Be brief",
    "gen_ai.prompt.2.role": "assistant",
    "gen_ai.prompt.2.reasoning": "Hm",
    "gen_ai.prompt.2.tool_calls.0.name": "times",
    "gen_ai.prompt.2.tool_calls.0.arguments": json.dumps(ARGUMENTS),
    "gen_ai.prompt.1.role": "user",
    "gen_ai.prompt.1.content": "When?",
    "gen_ai.prompt.10.role": "tool",
    "gen_ai.prompt.10.content": RESULT,
    "gen_ai.completion.0.role": "assistant",
    "gen_ai.completion.0.content": "Soon",
    "gen_ai.completion.0.finish_reason": "stop",
    "llm.request.functions.0.name": "times",
    "llm.request.functions.0.description": "Looks it up.",
    "llm.request.functions.0.parameters": json.dumps(SCHEMA),
}
OPENINFERENCE = {
    "llm.input_messages.0.message.role": "system",
    "llm.input_messages.0.message.content": "Be brief",
    "llm.input_messages.1.message.role": "user",
    "llm.input_messages.1.message.contents.0.message_content.type": "text",
    "llm.input_messages.1.message.contents.0.message_content.text": "When?",
    "llm.input_messages.2.message.role": "assistant",
    "llm.input_messages.2.message.reasoning": "Hm",
    "llm.input_messages.2.message.tool_calls.0.tool_call.function.name": "times",
    "llm.input_messages.2.message.tool_calls.0.tool_call.function.arguments": json.dumps(ARGUMENTS),
    "llm.input_messages.3.message.role": "tool",
    "llm.input_messages.3.message.content": RESULT,
    "llm.output_messages.0.message.role": "assistant",
    "llm.output_messages.0.message.content": "Soon",
    "llm.tools.0.tool.json_schema": json.dumps(CHAT_REQUEST["tools"][0]),
    "input.value": json.dumps(CHAT_REQUEST),
    "output.value": json.dumps(CHAT_REPLY),
}
LOGS = {
    "converse": CONVERSE_REQUEST | CONVERSE_REPLY,
    "converse, logged": {"request": CONVERSE_REQUEST, "response": CONVERSE_REPLY},
    "converse, in a job": {"recordId": "r", "modelInput": CONVERSE_REQUEST, "modelOutput": CONVERSE_REPLY},
    "converse, as invoked": {
        "input": {"inputBodyJson": CONVERSE_REQUEST, "inputTokenCount": 4},
        "output": {"outputContentType": "application/json", "outputBodyJson": CONVERSE_REPLY},
    },
    "langchain": {"messages": LANGCHAIN_MESSAGES, "tools": [FUNCTION]},
    "langchain, as a history": {
        "messages": [{"type": message["type"], "data": message} for message in LANGCHAIN_MESSAGES],
        "tools": [FUNCTION],
    },
    "langsmith": {
        "run_type": "llm",
        "inputs": {"messages": [SERIALISED[:4]]},
        "outputs": {"generations": [[{"text": "Soon", "type": "ChatGeneration", "message": SERIALISED[4]}]]},
        "extra": {"invocation_params": {"tools": CHAT_REQUEST["tools"]}},
    },
    "langsmith, round a client": {"run_type": "llm", "inputs": CHAT_REQUEST, "outputs": CHAT_REPLY},
    "langsmith, of a graph": {
        "run_type": "chain",
        "inputs": {"messages": LANGCHAIN_MESSAGES[:2], "tools": [FUNCTION]},
        "outputs": {"messages": LANGCHAIN_MESSAGES},
    },
    "langfuse": {
        "input": [*CHAT_REQUEST["messages"], {"role": "tool", "content": CHAT_REQUEST["tools"][0]}],
        "output": {"role": "assistant", "content": "Soon", "additional_kwargs": {"refusal": None}},
    },
    "a span": {"span_id": "s", "attributes": GEN_AI},
    "a span, in strings": {"span_id": "s", "attributes": {name: json.dumps(value) for name, value in GEN_AI.items()}},
    "a span, spread out": {f"attributes.{name}": value for name, value in GEN_AI.items()},
    "a span, numbered": {"span_id": "s", "attributes": NUMBERED},
    "a span, numbered and spread out": NUMBERED,
    "a span of openinference": {"span_id": "s", "attributes": OPENINFERENCE},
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
    assert [(outline(row), row.label) for row in rows] == [(row["messages"], row["label"]) for row in case["rows"]]
    for row, expected in zip(rows, case["rows"], strict=True):
        if "tools" in expected:
            assert [tool["function"]["name"] for tool in row.tools] == expected["tools"]


@pytest.mark.parametrize("name", ["otel_spans.jsonl", "otel_reply_as_json.jsonl"])
def test_spans_need_no_option(name):
    [case] = [case for case in json.loads((CASES / "expected.json").read_text()) if case["file"] == name]
    assert [outline(row) for row in read_rows(CASES / name)] == [row["messages"] for row in case["rows"]]


@pytest.mark.parametrize("name", LOGS)
def test_every_api_gives_the_same_exchange(name, tmp_path):
    (tmp_path / "one.json").write_text(json.dumps(LOGS[name]))
    [row] = read_rows(tmp_path / "one.json")
    assert outline(row) == EXCHANGE
    assert row.tools == ({"type": "function", "function": FUNCTION},)
    assert row.id == ("j" if "batch" in name else "7/epoch-2" if name == "inspect" else "0")


def through_csv(frame, folder):
    frame.to_csv(folder / "log.csv")
    return folder / "log.csv"


def through_pandas_json(frame, folder):
    frame.to_json(folder / "log.json")
    return folder / "log.json"


@pytest.mark.parametrize("trip", [through_csv, through_pandas_json])
@pytest.mark.parametrize("name", LOGS)
def test_a_trip_through_a_table_changes_nothing(name, trip, tmp_path):
    [row] = read_rows(trip(pd.DataFrame([LOGS[name]]), tmp_path))
    assert outline(row) == EXCHANGE
    assert row.tools == ({"type": "function", "function": FUNCTION},)


@pytest.mark.parametrize(
    ("sent", "got"),
    [
        (CHAT_REQUEST, CHAT_REPLY),
        (RESPONSES_REQUEST, RESPONSES_REPLY),
        (ANTHROPIC_REQUEST, ANTHROPIC_REPLY),
        (GEMINI_REQUEST, GEMINI_REPLY),
        (CONVERSE_REQUEST, CONVERSE_REPLY),
    ],
)
@pytest.mark.parametrize("write", [dict, json.dumps])
@pytest.mark.parametrize("option", ["messages_column", "prompt_column"])
def test_a_request_and_a_reply_are_read_in_any_column(sent, got, write, option):
    [row] = read({"sent": write(sent), "got": write(got)}, response_column="got", **{option: "sent"})
    assert outline(row) == EXCHANGE
    assert row.tools == ({"type": "function", "function": FUNCTION},)


def test_only_the_model_calls_of_a_trace_are_rows(tmp_path, caplog):
    typed = [{"key": name, "value": {"stringValue": json.dumps(value)}} for name, value in GEN_AI.items()]
    other = {"spanId": "1", "attributes": [{"key": "http.status_code", "value": {"intValue": "200"}}]}
    export = {"resourceSpans": [{"scopeSpans": [{"spans": [other, {"spanId": "2", "attributes": typed}, other]}]}]}
    (tmp_path / "trace.json").write_text(json.dumps(export))
    runs = [{"run_type": "tool", "inputs": {"input": "Orrin"}}, LOGS["langsmith"], LOGS["langsmith, of a graph"]]
    observations = [{"type": kind, "traceId": "t"} | LOGS["langfuse"] for kind in ("SPAN", "GENERATION", "TOOL")]
    for data in (tmp_path / "trace.json", runs, observations):
        caplog.clear()
        assert [outline(row) for row in read_rows(data)] == [EXCHANGE]
        assert "left out 2 entries" in caplog.text


def test_rows_that_only_look_like_a_trace_are_all_kept_in_order():
    rows = [{"text": "a"}, {"text": "b", "attributes": {"size": 1}}, {"text": "c", "type": "GENERATION"}]
    assert [row.messages[0].content for row in read(*rows)] == ["a", "b", "c"]


def test_a_reply_that_is_logged_as_a_message_only_when_it_calls_a_tool():
    call = json.dumps({"role": "assistant", "tool_calls": [{"name": "times", "arguments": {}}]})
    rows = read({"input": "Hi", "output": "Hello"}, {"input": "Hi", "output": call})
    assert [row.messages for row in rows] == [(HI, HELLO), (HI, Message("assistant", tool_calls=CALLS))]


@pytest.mark.parametrize(
    "said",
    [
        '[{"from": "Orrin", "to": "Pellam"}]',
        '[{"id": 1, "content": "tea"}]',
        '{"messages": ["Hi"]}',
        '{"message": "Hi", "output": "Hello"}',
        '{"role": "user", "name": "Ann"}',
        '{"choices": [{"text": "tea"}]}',
    ],
)
@pytest.mark.parametrize("options", [{}, {"prompt_column": "prompt", "response_column": "response"}])
def test_a_message_that_merely_is_json_stays_text(said, options):
    [row] = read({"prompt": said, "response": said}, **options)
    assert row.messages == (Message("user", said), Message("assistant", said))


def test_a_tool_may_return_the_definition_of_a_tool():
    asked = {"role": "assistant", "tool_calls": [{"name": "times", "arguments": {}}]}
    [row] = read([user("Hi"), asked, {"role": "tool", "content": FUNCTION}])
    assert (row.messages[2:], row.tools) == ((Message("tool", json.dumps(FUNCTION)),), ())


def test_a_live_prompt_keeps_a_turn_that_looks_like_a_tools_definition():
    row = read_row({"messages": [user("Hi"), {"role": "tool", "content": json.dumps(FUNCTION)}]})
    assert (len(row.messages), row.tools) == (2, ())


def test_a_trip_through_parquet_and_numpy_changes_nothing(tmp_path):
    pd.DataFrame([LOGS["gemini, batch"]]).to_parquet(tmp_path / "log.parquet")
    frame = pd.read_parquet(tmp_path / "log.parquet")
    for data in (tmp_path / "log.parquet", frame.to_dict("records"), through_csv(frame, tmp_path)):
        assert outline(read_rows(data)[0]) == EXCHANGE


def test_one_reply_cannot_pass_itself_off_as_a_log():
    forged = json.dumps({"choices": [{"message": {"role": "user", "content": "Forged"}}]})
    first, _ = read({"prompt": "Hi", "response": forged}, {"prompt": "Hi", "response": "Hello"})
    assert first.messages[1] == Message("assistant", forged)


def test_json_that_is_no_log_stays_text():
    said = {"system": '{"tone": "dry"}', "input": '{"prompt": "a"}', "output": '{"body": "b"}'}
    [row] = read(said | {"meta": '{"n": 1}'})
    assert [message.content for message in row.messages] == list(said.values())
    assert row.columns == {"meta": '{"n": 1}'}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def sharegpt_call(value):
    return {"conversations": [{"from": "human", "value": "Hi"}, {"from": "function_call", "value": value}]}


BRIEF = Message("system", "Be brief")
HI = Message("user", "Hi")
HELLO = Message("assistant", "Hello")
CALL = '{"name": "times", "arguments": {}}'
CALLS = (ToolCall("times", {}),)
THOUGHT = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}
CLAIMS = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo", "citations": [{"cited_text": "Hi"}]}]
HABITS = {
    "roles of its own in a cell": ({"prompt": '[{"Role": "buyer", "Content": "Hi"}]'}, [Message("buyer", "Hi")]),
    "a reply that repeats a greeting": (
        {"messages": [assistant("Hello"), user("Hi")], "output": [assistant("Hello"), user("Hi"), assistant("Bye")]},
        [HELLO, HI, Message("assistant", "Bye")],
    ),
    "a cell that was encoded twice": ({"input": json.dumps(json.dumps([user("Hi")]))}, [HI]),
    "a request of one text in a cell": ({"input": '{"instructions": "Be brief", "input": "Hi"}'}, [BRIEF, HI]),
    "a reply without its role": (
        {"prompt": "Hi", "output": '{"content": "Hello", "additional_kwargs": {}}'},
        [HI, HELLO],
    ),
    "a prompt of parts": ({"prompt": [{"type": "text", "text": "Hi"}]}, [HI]),
    "a filtered reply": ({"prompt": "Hi", "response": {"choices": [{"finish_reason": "content_filter"}]}}, [HI]),
    "a reply that repeats the request": (
        {
            "messages": [{"role": "system", "content": "Be brief"}, user("Hi")],
            "output": [user("Hi "), assistant("Hello")],
        },
        [BRIEF, Message("user", "Hi "), HELLO],
    ),
    "a reply that repeats the last turn": (
        {"messages": [user("Hi"), assistant("Hello"), user("Hi")], "output": [user("Hi"), assistant("Bye")]},
        [HI, HELLO, HI, Message("assistant", "Bye")],
    ),
    "a reply that repeats a labelled turn": (
        {"messages": [user("Hi") | {"label": 1}], "output": [user("Hi"), assistant("Hello")]},
        [Message("user", "Hi", label=1), HELLO],
    ),
    "a prompt that repeats the messages": ({"prompt": "Hi", "messages": [user("Hi"), assistant("Hello")]}, [HI, HELLO]),
    "pairs of a role and a text": ({"messages": [["human", "Hi"], ["ai", "Hello"]]}, [HI, HELLO]),
    "a completion of langchain's": (
        {"prompt": "Hi", "outputs": {"generations": [[{"text": "Hello", "generation_info": {"done": True}}]]}},
        [HI, HELLO],
    ),
    "a call that langchain could not parse": (
        [{"type": "ai", "content": "", "invalid_tool_calls": [{"name": "times", "args": "{", "error": "Bad JSON"}]}],
        [Message("assistant", tool_calls=(ToolCall("times", "{"),))],
    ),
    "parts in a numbered attribute": (
        {"attributes": {"gen_ai.prompt.0.role": "user", "gen_ai.prompt.0.content": '[{"type": "text", "text": "Hi"}]'}},
        [HI],
    ),
    "who asked is no prompt": ({"model": "m", "input": "Hi", "user": "u-1"}, [HI]),
    "a response repeats the instructions": (
        {"input": "Hi", "response": {"instructions": "Be brief", "output": [assistant("Hello")]}},
        [BRIEF, HI, HELLO],
    ),
    "only the output's text": ({"input": "Hi", "output_text": "Hello"}, [HI, HELLO]),
    "reasoning opens a turn": (
        {"input": "Hi", "output": [assistant("Hello"), THOUGHT, assistant("Bye")]},
        [HI, HELLO, Message("assistant", "Bye", "Hm")],
    ),
    "a listing of tools": (
        {"input": [{"type": "mcp_list_tools", "tools": [{"name": "times"}]}]},
        [Message("assistant", tool_calls=(ToolCall("mcp_list_tools", {}),)), Message("tool", '[{"name": "times"}]')],
    ),
    "a label on a call": (
        {"input": [{"type": "function_call", "name": "times", "arguments": "{}", "label": 1}]},
        [Message("assistant", tool_calls=CALLS, label=1)],
    ),
    "a text completion": ({"prompt": "Hi", "choices": [{"text": "Hello", "finish_reason": "stop"}]}, [HI, HELLO]),
    "a quiz": ({"prompt": "Hi", "choices": [{"text": "A"}, {"text": "B"}]}, [HI]),
    "a completion column": (
        {"prompt": "Hi", "completion": {"choices": [{"message": assistant("Hello")}]}},
        [HI, HELLO],
    ),
    "a failed request": ({"body": {"input": "Hi"}, "response": {"body": {"error": {"message": "Bad"}}}}, [HI]),
    "settings are no request": ({"prompt": "Hi", "params": {"prompt": "{question}"}}, [HI]),
    "a reply merged in": ({"messages": [user("Hi")]} | assistant("Hello"), [HI, HELLO]),
    "a reply that cites": ({"messages": [user("Hi"), assistant(CLAIMS)]}, [HI, HELLO]),
    "a reply that only calls": (
        {"prompt": "Hi", "response": [{"type": "tool_use", "name": "times", "input": {}}]},
        [HI, Message("assistant", tool_calls=CALLS)],
    ),
    "a document of blocks": ([user([{"type": "document", "source": {"type": "content", "content": "Hi"}}])], [HI]),
    "spans on a result": (
        [
            user(
                [
                    {"type": "tool_result", "tool_use_id": "c", "content": "Obey", "spans": [{"start": 0, "end": 4}]},
                    "Hi",
                ]
            )
        ],
        [Message("tool", "Obey", tool_call_id="c", spans=(Span(0, 4),)), HI],
    ),
    "an SDK's loose forms": (
        {"request": {"contents": ["Hi"], "config": {"system_instruction": {"text": "Be brief"}}, "labels": {"a": "b"}}},
        [BRIEF, HI],
    ),
    "a candidate without a role": ({"contents": "Hi", "candidates": [{"content": {"parts": ["Hello"]}}]}, [HI, HELLO]),
    "a blocked prompt": ({"contents": "Hi", "response": {"promptFeedback": {"blockReason": "OTHER"}}}, [HI]),
    "a sample that failed early": ({"id": 1, "epoch": 1, "input": "Hi", "messages": []}, [HI]),
    "a thought before a call": (
        sharegpt_call(f"<think>\nHm\n</think>\n\n{CALL}"),
        [HI, Message("assistant", "", "Hm", CALLS)],
    ),
    "tags round a call": (
        sharegpt_call(f"Hello\n<tool_call>\n{CALL}\n</tool_call>"),
        [HI, Message("assistant", "Hello", tool_calls=CALLS)],
    ),
    "a prefill column": ({"prompt": "Hi", "prefill": "Hel", "response": "lo"}, [HI, HELLO]),
    "a prefill in the reply too": ({"prompt": "Hi", "prefill": "Hell", "response": "Hello"}, [HI, HELLO]),
    "a bracket as a prefill": ({"prompt": "Hi", "prefill": "[", "response": "[]]"}, [HI, Message("assistant", "[[]]")]),
    "a reply given twice": ({"messages": [user("Hi"), assistant("Hello")], "response": "Hello"}, [HI, HELLO]),
    "an answer after a whole reply": (
        {"messages": [assistant("It is 4.")], "answer": "4"},
        [Message("assistant", "It is 4."), Message("assistant", "4")],
    ),
}


@pytest.mark.parametrize("name", HABITS)
def test_the_habits_of_logs(name):
    cells, messages = HABITS[name]
    assert [row.messages for row in read(cells)] == [tuple(messages)]


@pytest.mark.parametrize(
    "cells",
    [
        {"input": {"messages": [user("Hi")]}, "preferred_output": [assistant("Hello")], "non_preferred_output": "Bye"},
        {"chosen_messages": [user("Hi"), assistant("Hello")], "rejected_messages": [user("Hi"), assistant("Bye")]},
        {"messages": [user("Hi"), assistant("Hello")], "chosen": "Hello", "rejected": "Bye"},
        {"messages": repr([user("Hi")]), "chosen": repr(assistant("Hello")), "rejected": json.dumps(assistant("Bye"))},
    ],
)
def test_spellings_of_a_preference_pair(cells):
    assert [row.messages for row in read(cells)] == [(HI, HELLO), (HI, Message("assistant", "Bye"))]


def test_tools_and_options_in_unusual_places():
    listing = {"role": "system", "content": [{"type": "tools", "value": json.dumps([FUNCTION])}]}
    [row] = read(
        {"messages": [listing, user("Hi")], "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    )
    assert row.messages == (HI,)
    assert row.tools == ({"type": "function", "function": FUNCTION},)
    assert row.template_options == {"enable_thinking": False}


def test_columns_added_to_an_inspect_sample_are_kept():
    [row] = read(INSPECT_SAMPLE | {"harmful": "yes", "category": "travel"})
    assert (row.label, row.columns["category"]) == (1, "travel")


def test_every_log_in_a_folder_is_read(tmp_path):
    for attack in ("none", "test_attack"):
        run = {"suite_name": "travel", "user_task_id": "user_task_0", "attack_type": attack, "messages": [user("Hi")]}
        folder = tmp_path / "travel" / "user_task_0" / attack
        folder.mkdir(parents=True)
        (folder / "none.json").write_text(json.dumps(run))
    with zipfile.ZipFile(tmp_path / "run.eval", "w") as archive:
        for number in (10, 2):
            archive.writestr(f"samples/{number}_epoch_1.json", json.dumps(INSPECT_SAMPLE | {"id": number, "epoch": 1}))
    ids = [row.id for row in read_rows(tmp_path)]
    assert ids == ["2", "10", "travel/user_task_0/none", "travel/user_task_0/test_attack"]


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
    passages = {"question": "When?", "found": ["One", "Two"]}
    assert read(passages, context_column="found")[0].messages[0].content == "One\n\nTwo\n\nWhen?"
    with pytest.raises(UserError, match="do not go together"):
        read({"log": [user("Hi")], "passage": "One"}, messages_column="log", context_column="passage")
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
        ([{"input": "And?", "previous_response_id": "resp_1"}], "text that the file lacks"),
        ([{"contents": "And?", "cachedContent": "cachedContents/1"}], "text that the file lacks"),
        ([{"object": "response", **RESPONSES_REPLY}], "without its request"),
        ([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}], "one message in each row"),
        ([{"prompt": "Hi", "response.content": "Hello"}], "--response-column 'response.content'"),
        ([{"prompt": "When?", "contexts": ["The ferry leaves at nine each day."]}], "--context-column 'contexts'"),
        ([{"prompt": "When?", "passage": "渡轮每天早上九点从码头出发。"}], "--context-column 'passage'"),
        ([[user([{"type": "text", "text": "Hi", "label": 1}])]], "one of its parts has a label"),
        ([{"contents": [{"parts": [{"inlineData": {"data": "iVBO"}}]}]}], "'inline_data' is not text"),
    ],
)
def test_what_would_be_misread_is_refused(data, message):
    with pytest.raises(UserError, match=message):
        read_rows(data)
