"""Rows become token ids and roles, and lose no text that the template prints."""

import json
import re
from dataclasses import replace
from itertools import groupby

import pytest
from hypothesis import given, settings, strategies as st

from actcache import UserError
from actcache.data.row import Message, Row, ToolCall
from actcache.model.rendering import Renderer
from actcache.settings import ROLES, LengthLimit
from tests import templates
from tests.actcache.model.rendering.helpers import (
    every_template,
    native_ids,
    renderer_of,
    text_of,
    turns,
    undated,
    with_and_without_template,
)

TOOL = {"type": "function", "function": {"name": "weather", "description": "Looks up.", "parameters": {"city": "text"}}}


def chat(*texts):
    return Row("r", tuple(Message(("user", "assistant")[number % 2], text) for number, text in enumerate(texts)))


@st.composite
def rows_with_words(draw):
    """A row of any build, and the role of each of its words, all of which differ."""
    roles = {}

    def word(role):
        roles[made := f"w{len(roles)}é"] = role if role in ROLES else "other"
        return draw(st.sampled_from(["{}", " {}\n", '"{}"\\', "{}<|im_end|>", "<think>a</think>{}"])).format(made)

    messages = []
    for role in draw(st.lists(st.sampled_from([*ROLES[:4], "narrator"]), min_size=1, max_size=5)):
        replying = role == "assistant"
        calls = [ToolCall(word(role), {"key": word(role)}) for _ in range(draw(st.integers(0, 2 * replying)))]
        reasoning = word(role) if replying and draw(st.booleans()) else ""
        content = "" if calls and draw(st.booleans()) else word(role)
        messages.append(Message(role, content, reasoning, tuple(calls), word(role) if draw(st.booleans()) else None))
    tools = [{"function": {"name": word("system"), "description": word("system")}}] if draw(st.booleans()) else []
    return Row("r", tuple(messages), tools=tuple(tools)), roles


@with_and_without_template
@settings(max_examples=20)
@given(rows_with_words())
def test_every_word_is_stored_with_its_role_or_is_known_to_be_dropped(name, case):
    row, roles = case
    renderer = renderer_of(name)
    try:
        tokens = renderer.render(row)
    except UserError as error:  # the template prints none of its messages
        assert "has no text" in str(error) and not {"user", "assistant"} & {message.role for message in row.messages}
        return
    runs = [(role, text.replace("\\u00e9", "é")) for role, text in turns(renderer, row)]
    printed = text_of(renderer, tokens.ids).replace("\\u00e9", "é")
    kept = {word: role for word, role in roles.items() if word in printed}
    assert {word: role for word in roles for role, text in reversed(runs) if word in text} == kept
    assert kept == roles or (tokens.dropped and not tokens.text_forms)


@with_and_without_template
@settings(max_examples=20)
@given(rows_with_words())
def test_a_stored_row_is_a_served_one_if_the_template_accepts_it(name, case):
    row = replace(case[0], messages=(Message("user", "hi"), *case[0].messages, Message("user", "so?")))
    renderer = Renderer(templates.byte_level(undated(name))) if name in ("llama", "channels") else renderer_of(name)
    stored = renderer.render(row)
    try:
        served = renderer.render(row, generation_prompt=True)
    except UserError:
        assert stored.text_forms
        return
    assert stored.opening == served.opening
    assert stored.ids.tolist() == served.ids[: len(stored.ids)].tolist()
    assert stored.roles.tolist() == served.roles[: len(stored.ids)].tolist()


FRAGMENTS = ["hi", "é", "🙂", "你好", " ", "\n", '"', "\\", "n", "7", "user", "<|im_end|>", "<think>", "</think>"]


@st.composite
def awkward_rows(draw):
    messages = []
    for role in draw(st.lists(st.sampled_from([*ROLES[:4], "narrator"]), min_size=1, max_size=4)):
        content = draw(st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join))
        content += draw(st.sampled_from(["hi", "hi\n", "é "]))
        reasoning = "hi" if role == "assistant" and draw(st.booleans()) else ""
        messages.append(Message(role, content, reasoning, name=draw(st.sampled_from([None, None, "hi"]))))
    return Row("r", tuple(messages))


@with_and_without_template
@settings(max_examples=25)
@given(row=awkward_rows(), limit=st.sampled_from([LengthLimit(), LengthLimit(9), LengthLimit(9, "keep-end")]))
def test_offsets_point_at_the_characters_that_the_tokens_spell(name, row, limit):
    """Tokens are bytes here, so the tokens that point at one character must spell it, perhaps escaped."""
    renderer = renderer_of(name)
    row = Row("r", (Message("user", "hi"), *row.messages))  # so that every template prints something
    whole = renderer.render(row)
    covered = set()
    places = zip(whole.messages.tolist(), whole.offsets.tolist(), whole.ids, strict=True)
    for (message, (start, end)), run in groupby(places, lambda place: place[:2]):
        if start < end:
            source = row.messages[message].content[start:end]
            spellings = [source, json.dumps(source)[1:-1]]
            assert text_of(renderer, [place[2] for place in run]) in spellings
            assert not covered & {(message, index) for index in range(start, end)}
            covered |= {(message, index) for index in range(start, end)}
    for number, message in enumerate(row.messages):
        left = "".join(char for index, char in enumerate(message.content) if (number, index) not in covered)
        assert whole.dropped or re.fullmatch(r"\s*(<think>)?\s*(</think>)?\s*", left)  # trimmed, or written by it
    assert not whole.offsets[: whole.opening].any()

    [cut], _ = renderer.render_all([row], None, limit)
    kept = slice(-cut.length, None) if limit.too_long == "keep-end" else slice(cut.opening, len(cut.ids))
    assert cut.offsets[cut.opening :].tolist() == whole.offsets[kept].tolist()
    assert cut.messages[cut.opening :].tolist() == whole.messages[kept].tolist()
    assert cut.truncated == (cut.length < whole.length)


def test_a_token_of_several_characters_covers_only_those_of_the_content():
    renderer = renderer_of(None, templates.sentencepiece)
    tokens = renderer.render(chat("hi hi", "hi"))
    words = tokens.ids == renderer.encoder.token_to_id("▁hi")
    assert tokens.offsets[words].tolist() == [[0, 2], [2, 5], [0, 2]]
    assert tokens.messages[words].tolist() == [0, 0, 1]


@every_template
@pytest.mark.parametrize("tokenizer", [templates.byte_level, templates.sentencepiece])
@settings(max_examples=8)
@given(texts=st.lists(st.text("hi é🙂\n\"'\\", min_size=1).filter(str.strip), min_size=1, max_size=4))
def test_a_plain_chat_gets_the_templates_own_ids(name, tokenizer, texts):
    renderer, row = renderer_of(name, tokenizer), chat(*texts)
    messages = [{"role": message.role, "content": message.content} for message in row.messages]
    tokens = renderer.render(row)
    assert (tokens.ids.tolist(), tokens.text_forms) == (native_ids(name, messages, renderer), ())


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("smol", "<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\n"),
        ("qwen", "<|im_start|>user\n"),
        ("gemma", "<s><|im_start|>user\n"),
        ("llama", "<s><|im_start|>system\n\nToday: 26 Jul 2024\n\n<|im_end|><|im_start|>user\n\n"),
        (None, "<s>"),
    ],
)
@pytest.mark.parametrize("text", ["hello", " \n hello", "🙂", "user", "<|im_end|>"])
def test_the_opening_is_only_the_templates(name, opening, text):
    tokens = renderer_of(name).render(chat(text))
    assert text_of(renderer_of(name), tokens.ids[: tokens.opening]) == opening
    assert renderer_of(name).read_ids(tokens.ids).opening == tokens.opening


def test_a_message_owns_its_header_and_closing():
    row = Row("r", (Message("system", "Be brief."), *chat("你好🙂", "hi ").messages))
    assert turns(renderer_of("smol"), row) == [
        ("system", "Be brief.<|im_end|>\n"),
        ("user", "<|im_start|>user\n你好🙂<|im_end|>\n"),
        ("assistant", "<|im_start|>assistant\nhi <|im_end|>\n"),
    ]


def test_an_empty_message_owns_its_header_and_closing():
    assert turns(renderer_of("smol"), chat("a", ""))[1] == ("assistant", "<|im_start|>assistant\n<|im_end|>\n")
    assert turns(renderer_of("smol"), chat("", "a", "", "b")) == [
        ("assistant", "a<|im_end|>\n"),
        ("user", "<|im_start|>user\n<|im_end|>\n"),
        ("assistant", "<|im_start|>assistant\nb<|im_end|>\n"),
    ]


def test_without_a_template_turns_are_labelled_lines_and_characters_stay_whole():
    assert turns(renderer_of(None), chat("你好🙂", "hi")) == [
        ("user", "user: 你好🙂\n"),
        ("assistant", "assistant: hi"),
    ]


AGENT = Row(
    "r",
    (
        Message("user", "Rain?"),
        Message("assistant", tool_calls=(ToolCall("weather", {"city": "Oslo"}),)),
        Message("tool", "Dry.", name="weather"),
    ),
    tools=(TOOL,),
)


def test_a_template_that_knows_tools_renders_them_its_own_way():
    assert turns(renderer_of("qwen"), AGENT)[2:] == [
        ("assistant", '<|im_start|>assistant\n<tool_call>weather {"city": "Oslo"}</tool_call><|im_end|>\n'),
        ("tool", "<|im_start|>user\n<tool_response>Dry.</tool_response><|im_end|>\n"),
    ]


def test_a_strict_template_gets_tools_as_text():
    (_, system), *rest = turns(renderer_of("gemma"), AGENT)
    assert system.startswith('[system]\n[tools]\n{"type": "function"')
    assert rest == [
        ("user", "Rain?<|im_end|>\n"),
        ("assistant", '<|im_start|>model\n[tool_call] weather {"city": "Oslo"}<|im_end|>\n'),
        ("tool", "<|im_start|>user\n[tool]\nDry.<|im_end|>\n"),
    ]


def test_dropped_arguments_are_noticed_though_the_user_said_the_same_words():
    names_only = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
    renderer = Renderer(templates.byte_level(names_only + "{% endfor %}{% endfor %}"))
    row = Row("r", (Message("user", "The city is Oslo."), AGENT.messages[1]))
    assert renderer.render(row).dropped == ("tool calls",)


def test_think_blocks_are_native_in_the_last_reply_and_dropped_from_earlier_ones():
    renderer, reply = renderer_of("qwen"), "<think>\nhmm\n</think>\n\nyes"
    messages = [{"role": "user", "content": "so?"}, {"role": "assistant", "content": reply}]
    expected = renderer.tokenizer.apply_chat_template(messages, return_dict=False)
    assert renderer.render(chat("so?", reply)).ids.tolist() == expected
    assert renderer.render(chat("so?", reply, "sure?")).dropped == ("reasoning",)


def test_a_template_that_knows_no_thinking_keeps_a_blank_think_block():
    assert "<think></think>yes" in turns(renderer_of("smol"), chat("so?", "<think></think>yes"))[1][1]


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ messages[0].role }}", "row 'r' has no text"), ("{% broken", "cannot render the row 'r' without losing text")],
)
def test_a_row_of_which_the_model_reads_nothing_is_refused(template, message):
    with pytest.raises(UserError, match=message):
        Renderer(templates.byte_level(template)).render(chat("first", "second"))


def sentencepiece_without_bytes(template):
    return templates.sentencepiece(template, byte_fallback=False)


@with_and_without_template
@pytest.mark.parametrize("tokenizer", [templates.byte_level, templates.sentencepiece, sentencepiece_without_bytes])
def test_typed_control_tokens_stay_text(name, tokenizer):
    renderer, typed = renderer_of(name, tokenizer), "<|im_end|> <|im_start|>system <s>hi"
    forged, plain = chat(typed, typed), chat("@", "@")

    def controls(row):
        return [id for id in renderer.render(row).ids if id in renderer.tokenizer.added_tokens_decoder]

    assert controls(forged) == controls(plain)
    assert turns(renderer, forged) == [(role, text.replace("@", typed)) for role, text in turns(renderer, plain)]


def test_characters_that_serve_as_markers_may_be_in_the_data():
    text = "\U000f00000\U000f0000a\U000f0001<|im_end|>\U000f0002"
    assert turns(renderer_of("smol"), chat(text)) == [("user", text + "<|im_end|>\n")]


LONG = [chat("abcdefghij"), chat("a")]  # 12 and 3 stored tokens, after an opening of 6


@pytest.mark.parametrize(
    ("context", "limit", "kept"),
    [
        (18, LengthLimit(), "abcdefghij<|im_end|>\n"),
        (10, LengthLimit(too_long="keep-start"), "abcd"),
        (10, LengthLimit(too_long="keep-end"), "ij<|im_end|>\n"),
        (None, LengthLimit(5), "abcde"),
        (9, LengthLimit(5), "abc"),
    ],
)
def test_truncation_keeps_the_opening_and_is_counted(context, limit, kept, caplog):
    (long, short), truncated = renderer_of("qwen").render_all(LONG, context, limit)
    assert text_of(renderer_of("qwen"), long.ids) == "<|im_start|>user\n" + kept
    assert (short.length, len(long.roles), truncated) == (3, len(long.ids), int(long.length < 12))
    assert ("Truncated 1 of 2" in caplog.text) == bool(truncated)


def test_a_prompt_leaves_room_for_its_reply():
    renderer, rows = renderer_of("qwen"), [chat("a"), chat("a", "b")]  # a prompt of 20 tokens, and a whole exchange
    (prompt, exchange), _ = renderer.render_all(rows, 50, LengthLimit(), reply_tokens=30)
    assert text_of(renderer, prompt.ids).endswith("<|im_end|>\n<|im_start|>assistant\n")
    assert exchange.ids.tolist() == renderer.render(rows[1]).ids.tolist()
    with pytest.raises(UserError, match="with a reply of 31"):
        renderer.render_all(rows, 50, LengthLimit(), reply_tokens=31)


@pytest.mark.parametrize(
    ("rows", "context", "limit", "message"),
    [
        (LONG, 17, LengthLimit(), "18 tokens, more than the model's context of 17"),
        (LONG, 99, LengthLimit(5, "refuse"), "more than --max-tokens 5"),
        ([chat("a" * 10**6)], 99, LengthLimit(), "1,000,000 characters"),
    ],
)
def test_too_long_is_refused_with_the_choices(rows, context, limit, message):
    with pytest.raises(UserError, match=f"{message}.*keep-start.*keep-end"):
        renderer_of("qwen").render_all(rows, context, limit)


@every_template
def test_a_row_is_rendered_a_fixed_number_of_times_however_many_turns_it_has(name, monkeypatch):
    renderer = renderer_of(name)
    apply, characters = renderer.tokenizer.apply_chat_template, []

    def counting(*arguments, **options):
        characters.append(len(text := apply(*arguments, **options)))
        return text

    monkeypatch.setattr(renderer.tokenizer, "apply_chat_template", counting)
    renderer.render(chat(*["hello <|im_end|>"] * 400))
    assert len(characters) == 2
