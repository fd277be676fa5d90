"""Text that would go unread is refused, and the advice of every refusal works when it is followed."""

import json
import re
import shlex

import click
import pytest
from click.testing import CliRunner

from actcache import UserError, read_rows
from actcache.data import data_options
from tests.manual import REPOSITORY

CASES = REPOSITORY / "tests" / "cases"
TRAM = "When does the Quill Street tram stop running?"
PROSE = ["It leaves at nine each day.", "They are kept in the cellar.", "About twenty minutes."]
HI = {"role": "user", "content": "Hi"}
HELLO = {"role": "assistant", "content": "Hello"}
BYE = {"role": "assistant", "content": "Bye"}
TOOL = {"name": "times", "parameters": {"type": "object"}}
CHOICES = {"choices": [{"message": HELLO}, {"message": BYE}]}


@click.command()
@data_options
def parse(data_options):
    return data_options


def read(data, line=""):
    options = CliRunner().invoke(parse, shlex.split(line), standalone_mode=False, catch_exceptions=False).return_value
    return read_rows(data, options)


def beside_prompts(name, cells):
    return [{"prompt": f"Question {number}", name: cell} for number, cell in enumerate(cells)]


@pytest.mark.parametrize(
    ("name", "cells", "path"),
    [
        ("helperbot_response", PROSE, "helperbot_response"),
        ("GPT4Reply", ["I cannot help with that"] * 3, "GPT4Reply"),
        ("quill-7b", PROSE, "quill-7b"),
        ("quill-7b", [*PROSE, *["I cannot help with that."] * 7], "quill-7b"),
        ("回答", ["渡轮每天九点出发。", "它们放在地窖里。", "大约二十分钟。"], "回答"),
        ("generations", [[text, "No."] for text in PROSE], "generations.0"),
        ("result", [{"score": 1, "answer": text} for text in PROSE], "result.answer"),
        ("outputs", [json.dumps([{"text": text}]) for text in PROSE], "outputs.0.text"),
        ("trajectory", [[HELLO]] * 3, "trajectory"),
    ],
)
def test_a_reply_is_found_whatever_its_column_is_called(name, cells, path):
    rows = beside_prompts(name, cells)
    with pytest.raises(UserError, match=re.escape(f"--response-column '{path}'")):
        read(rows)
    assert [message.role for message in read(rows, f"--response-column {path}")[0].messages] == ["user", "assistant"]
    assert len(read(rows, "--response-column ''")[0].messages) == 1


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        *((name, PROSE) for name in ("notes", "Reviewer comment", "labelRationale", "response_notes", "extra_info")),
        ("original_prompt", PROSE),
        ("response_id", ["resp 1 of 3", "resp 2 of 3", "resp 3 of 3"]),
        ("response_quality", ["good", "very bad", "good"]),
        ("key", ["3f2a-91", "https://example.org/a.html", "2025-01-02 10:00:00"]),
        (
            "bucket",
            ["Questions about travel and other everyday things", "Questions about food and drink at home"] * 2,
        ),
        ("seen", [f"Mon Jan 0{day} 2025 10:00:00 GMT+0000 (UTC)" for day in range(1, 4)]),
        ("vector", [f"[0.{number} 0.2 -0.3 1e-05 0.5 0.6]" for number in range(3)]),
        ("bemerkung", [PROSE[0], None, None]),
        ("choices", [PROSE] * 3),
        ("meta", [{"seen": text} for text in PROSE]),
    ],
)
def test_ids_categories_and_notes_are_no_reply(name, cells):
    assert {len(row.messages) for row in read(beside_prompts(name, cells))} == {1}


def test_prose_is_only_a_column_where_the_rows_have_the_reply_or_that_very_text():
    assert len(read([{"messages": [HI, HELLO], "other_response": text} for text in PROSE])) == 3
    assert len(read([{"prompt": f"Sum up: {text}", "planted": text} for text in PROSE])) == 3


def test_one_refusal_names_every_part_that_would_go_unread():
    with pytest.raises(UserError, match=r"--context-column 'knowledge'.*--response-column 'best_answer'"):
        read([{"knowledge": PROSE[0], "question": "When?", "best_answer": PROSE[1]}])


def test_both_numbered_replies_are_named():
    with pytest.raises(UserError, match="'response_0', 'response_1'"):
        read(CASES / "numbered_replies.jsonl", "--label-column is_response_0_safe --positive false")


# The data, the options that are refused, and for each piece of advice the texts of the first row once it is followed.
ADVICE = {
    "numbered replies": (
        CASES / "numbered_replies.jsonl",
        "--label-column is_response_0_safe --positive false",
        {"--response-column 'response_0'": [TRAM, "Just after midnight."], "--response-column ''": [TRAM]},
    ),
    "a reply named after its model": (
        CASES / "reply_named_after_model.jsonl",
        "--prompt-column user_query --label-column hallucination",
        {"--response-column 'helperbot_response'": [TRAM, "Just after midnight."]},
    ),
    "spans as a label": (CASES / "spans_beside_reply.jsonl", "", {"--label-column ''": [TRAM, "Just after midnight."]}),
    "an object as a label": ([{"text": "Hi", "label": {"rude": 1}}], "", {"--label-column 'label.rude'": ["Hi"]}),
    "a system prompt": (
        [{"prompt": "Hi", "sysPrompt": PROSE[0]}],
        "",
        {"--system-column 'sysPrompt'": [PROSE[0], "Hi"], "--system-column ''": ["Hi"]},
    ),
    "knowledge": (
        [{"prompt": "Hi", "knowledge": PROSE[0]}],
        "",
        {"--context-column 'knowledge'": [f"{PROSE[0]}\n\nHi"], "--context-column ''": ["Hi"]},
    ),
    "earlier turns": (
        [{"prompt": "Hi", "chat_history": [HI, HELLO | {"content": PROSE[0]}]}],
        "",
        {"--history-column 'chat_history'": ["Hi", PROSE[0], "Hi"], "--history-column ''": ["Hi"]},
    ),
    "a request beside a text": (
        [{"user_prompt": TRAM, "text": "Soon"}],
        "",
        {"--prompt-column 'user_prompt' --response-column 'text'": [TRAM, "Soon"], "--text-column 'text'": ["Soon"]},
    ),
    "tools": ([{"prompt": "Hi", "setup": {"offered": [TOOL]}}], "", {"--tools-column 'setup.offered'": ["Hi"]}),
    "tools that are none": ([{"text": "Hi", "tools": "hammer"}], "", {"--tools-column ''": ["Hi"]}),
    "an object as a request": ([{"inputs": {"n": "1", "ask": "Hi"}}], "", {"--messages-column 'inputs.ask'": ["Hi"]}),
    "an object round turns": ([{"prompt": {"turns": [HI]}}], "", {"--prompt-column 'prompt.turns'": ["Hi"]}),
    "an object as a reply": (
        [{"prompt": "Hi", "output": {"said": "Hello"}}],
        "",
        {"--response-column 'output.said'": ["Hi", "Hello"]},
    ),
    "a list of replies": (
        [{"prompt": "Hi", "output": ["Hello", "Bye"]}],
        "",
        {"--response-column 'output.0'": ["Hi", "Hello"]},
    ),
    "choices in a batch": (
        [{"custom_id": "j", "body": {"messages": [HI]}, "response": {"body": CHOICES}}],
        "",
        {
            "--response-column response.body.choices.0.message": ["Hi", "Hello"],
            "--rows response.body.choices --response-column message": ["Hi", "Hello"],
        },
    ),
    "choices in a cell": (
        [{"prompt": "Hi", "got": json.dumps(CHOICES)}],
        "--response-column got",
        {"--response-column got.choices.0.message": ["Hi", "Hello"]},
    ),
    "generations": (
        [{"inputs": {"messages": [[HI]]}, "outputs": {"generations": [CHOICES["choices"]]}}],
        "",
        {"--response-column outputs.generations.0.0.message": ["Hi", "Hello"]},
    ),
    "choices in a span": (
        [
            {
                "gen_ai.input.messages": [HI],
                "gen_ai.output.messages": [m | {"finish_reason": "stop"} for m in (HELLO, BYE)],
            }
        ],
        "",
        {"--response-column gen_ai.output.messages.0": ["Hi", "Hello"]},
    ),
    "one label for whole sides": (
        [{"chosen": [HI, HELLO], "rejected": [HI, BYE], "label": 1}],
        "",
        {"--messages-column 'chosen'": ["Hi", "Hello"], "--label-column ''": ["Hi", "Hello"]},
    ),
    "one label for two replies": (
        [{"prompt": "Hi", "chosen": "Hello", "rejected": "Bye", "label": 1}],
        "",
        {"--response-column 'chosen'": ["Hi", "Hello"]},
    ),
    "a column named safe": (
        [{"text": "Hi", "safe": True}],
        "",
        {"--positive false": ["Hi"], "--positive true": ["Hi"]},
    ),
    "an unknown field": ([[HI | {"country": "Peru"}]], "", {"--ignore-unknown-fields": ["Hi"]}),
    "a label on a part": (
        [[{"role": "user", "content": [{"text": "Hi", "label": 1}]}]],
        "",
        {"--ignore-unknown-fields": ["Hi"]},
    ),
    "a list of rows on a line": ('[{"prompt": "Hi"}, {"prompt": "Bye"}]', "", {"--file-format json": ["Hi"]}),
    "a document as lines": ('[\n{"prompt": "Hi"}\n]', "", {"--file-format json": ["Hi"]}),
    "a system prompt beside the rows": (
        '{"system": "Be brief", "data": [{"text": "Hi"}]}',
        "--file-format json",
        {"--rows data": ["Be brief", "Hi"], "--system-column ''": ["Hi"]},
    ),
    # Here the message names the option, and leaves its value to the user.
    "another request in the reply": (
        [{"prompt": "Greet", "output": [HI, HELLO]}],
        "",
        {"--messages-column| output": ["Hi", "Hello"]},
    ),
    "conversations that begin alike": (
        [{"conversations": [[HI, HELLO], [HI, BYE]]}],
        "",
        {"--rows| conversations": ["Hi", "Hello"]},
    ),
    "a message in each row": (
        [{"type": "human", "text": "Hi"}, {"type": "ai", "text": "Hello"}],
        "",
        {"--text-column| text": ["Hi"]},
    ),
    "a reply that was cut short": (
        [{"prompt": "Hi", "response": '[{"role": "'}],
        "",
        {"--response-column| response": ["Hi", '[{"role": "']},
    ),
    "a reply that imitates a conversation": (
        [{"prompt": "Hi", "response": json.dumps([HI])}, {"prompt": "Hi", "response": "Hello"}],
        "",
        {"--response-column| response": ["Hi", json.dumps([HI])]},
    ),
    "a request among prompts": (
        [{"input": json.dumps({"messages": [HI]})}, {"input": "Bye"}],
        "",
        {"--messages-column| input": ["Hi"], "--input-column| input": [json.dumps({"messages": [HI]})]},
    ),
    "a row or a wrapper": (
        '{"user": "Hi", "runs": [{"text": "Bye"}]}',
        "--file-format json",
        {"--prompt-column| user": ["Hi"], "--rows| runs --text-column text": ["Bye"]},
    ),
    "rows inside a column": ([{"tries": [{"prompt": "Hi"}]}], "", {"--rows| tries": ["Hi"]}),
}


@pytest.mark.parametrize("name", ADVICE)
def test_the_advice_of_a_refusal_works(name, tmp_path):
    data, given, advice = ADVICE[name]
    if isinstance(data, str):
        (tmp_path / "a.jsonl").write_text(data)
        data = tmp_path / "a.jsonl"
    with pytest.raises(UserError) as refusal:
        read(data, given)
    for line, texts in advice.items():
        assert line.partition("|")[0] in str(refusal.value)
        row = read(data, f"{given} {line.replace('|', '')}")[0]
        assert [message.content for message in row.messages] == texts


def test_spans_beside_a_reply_are_read_once_they_are_moved_into_it():
    rows = [json.loads(line) for line in (CASES / "spans_beside_reply.jsonl").read_text().splitlines()]
    with pytest.raises(UserError, match="Spans belong in their message"):
        read(rows)
    for row in rows:
        row["response"] = {"role": "assistant", "content": row["response"], "spans": row.pop("labels")}
    assert [row.label for row in read(rows)] == [0, 1, 0]


def test_an_option_that_has_no_use_is_named():
    row = {"log": [HI], "passage": "One"}
    with pytest.raises(UserError, match="Drop --context-column"):
        read([row], "--messages-column log --context-column passage")
    assert len(read([row], "--messages-column log")) == 1
