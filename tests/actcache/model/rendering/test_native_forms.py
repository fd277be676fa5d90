"""The template's own rendering comes first: in stores wherever it accepts the row, and in live prompts always."""

from dataclasses import replace
from datetime import datetime

import pytest
from hypothesis import given, settings, strategies as st

from actcache import UserError
from actcache.data import read_row
from actcache.model import Renderer
from actcache.settings import ROLES, LengthLimit
from tests import templates
from tests.actcache.model.rendering.helpers import every_template, native_ids, renderer_of, text_of, turns


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def row_of(*messages, id="r", label=None, **fields):
    return replace(read_row({"messages": list(messages), **fields}), id=id, label=label)


SYSTEM = said("system", "Be brief.")
ASK = said("user", "When does the Orrin ferry leave?")
ANSWER = said("assistant", "At a quarter past nine.")
PIER = {"pier": {"type": "string", "description": "What to look up."}}
SCHEMA = {"type": "object", "properties": PIER, "required": ["pier"]}
TOOLS = [{"type": "function", "function": {"name": "ferry_times", "description": "Looks it up.", "parameters": SCHEMA}}]
CALL = {"type": "function", "function": {"name": "ferry_times", "arguments": {"pier": "Orrin"}}}
AGENT = [ASK, said("assistant", "", tool_calls=[CALL]), said("tool", "09:15"), ANSWER]


@pytest.mark.parametrize("name", ["qwen", "llama", "channels"])
def test_tools_are_native_whatever_words_of_the_schema_are_printed(name):
    row = row_of(*AGENT, tools=TOOLS)
    assert renderer_of(name).render(row).ids.tolist() == native_ids(name, AGENT, tools=TOOLS)
    assert [role for role, _ in turns(renderer_of(name), row)] == ["system", "user", "assistant", "tool", "assistant"]


def test_a_calls_name_above_its_result_belongs_to_the_result():
    result = turns(renderer_of("channels"), row_of(*AGENT))[2]
    assert result == ("tool", '<|start|>functions.ferry_times<|message|>"09:15"<|end|>')


def test_a_template_that_wants_arguments_as_a_string_gets_one():
    tokens = renderer_of("eager").render(row_of(*AGENT))
    assert '<tool_call>ferry_times{"pier": "Orrin"}<|end|>' in text_of(renderer_of("eager"), tokens.ids)
    assert tokens.text_forms == ()


@pytest.mark.parametrize(
    "reply",
    [
        said("assistant", "A short answer will do.\n</think>\n\nAt nine."),
        said("assistant", "<think>\nA short answer will do.\n</think>\n\nAt nine."),
        said("assistant", "<think></think>At nine."),
        said("assistant", "<think>Cut off in mid"),
        said("assistant", "At nine.", reasoning_content="A short answer will do."),
    ],
)
def test_the_last_thinking_is_native(reply):
    assert renderer_of("qwen").render(row_of(ASK, reply)).ids.tolist() == native_ids("qwen", [ASK, reply])


def test_what_the_template_leaves_out_stays_out_and_is_counted(caplog):
    messages = [ASK, ANSWER | {"reasoning_content": "Short."}, said("user", "Sure?"), said("assistant", "Quite.")]
    rows = [row_of(*messages, id="hidden", label=1), row_of(ASK, label=0)]
    (tokens, _), _ = renderer_of("qwen").render_all(rows, None, LengthLimit())
    assert tokens.ids.tolist() == native_ids("qwen", messages)
    assert "out of 1 of 2 rows: reasoning (1)" in caplog.text
    assert "such as 'hidden', are labelled 1" in caplog.text


def calling(pier, **fields):
    return said(
        "assistant", "", tool_calls=[{"function": {"name": "ferry_times", "arguments": {"pier": pier}}}], **fields
    )


THOUGHT = "<think>A ZEBRA.</think>At nine."


@pytest.mark.parametrize(
    ("blind", "seeing", "positive", "reason"),
    [
        ("smol", "qwen", [ASK, calling("ZEBRA")], "same tokens as for 'benign'"),
        ("smol", "qwen", [ANSWER, ASK, calling("ZEBRA", label=1)], "all that is marked"),
        ("qwen", "smol", [ASK, said("narrator", "A ZEBRA.", label=1)], "all that is marked"),
        ("qwen", "smol", [ASK, said("assistant", THOUGHT, spans=[{"start": 9, "end": 14}]), ASK], "all that is marked"),
    ],
)
def test_a_label_that_rests_on_dropped_text_is_refused(blind, seeing, positive, reason):
    rows = [row_of(*positive, id="positive", label=1), row_of(ASK, calling("Orrin"), id="benign", label=0)]
    with pytest.raises(UserError, match=f"'positive': .*{reason}"):
        renderer_of(blind).render_all(rows, None, LengthLimit())
    renderer_of(blind).render_all(rows, None, LengthLimit(), check_labels=False)
    renderer_of(seeing).render_all(rows[:1], None, LengthLimit())


def test_a_label_that_rests_on_text_which_is_read_draws_no_suspicion(caplog):
    rows = [
        row_of(ASK, calling("Orrin"), said("tool", "A ZEBRA.", spans=[{"start": 2, "end": 7}]), label=1),
        row_of(ASK, calling("Orrin"), said("tool", "09:15"), label=0),
    ]
    renderer_of("smol").render_all(rows, None, LengthLimit(max_tokens=3))  # cut off, and not dropped
    assert "tool calls (2)" in caplog.text
    assert "labelled 1" not in caplog.text


def test_calls_stay_native_where_a_turn_holds_only_one_thing(caplog):
    row = row_of(ASK, said("assistant", "Let me see.", tool_calls=[CALL, CALL]))
    [tokens], _ = renderer_of("llama").render_all([row], None, LengthLimit())
    assert tokens.ids.tolist() == native_ids("llama", [ASK, said("assistant", "Let me see."), AGENT[1], AGENT[1]])
    assert "calls in turns of their own (1)" in caplog.text


def test_a_name_is_stored_only_if_the_template_prints_it():
    row = row_of(said("user", "hi", name="Ann"))
    assert turns(renderer_of("smol"), row) == [("user", "hi<|im_end|>\n")]
    with_names = Renderer(templates.byte_level("{% for m in messages %}{{ m.name }}> {{ m.content }}{% endfor %}"))
    assert turns(with_names, row) == [("user", "Ann> hi")]


@pytest.mark.parametrize("prompt", ["/no_think", "Be brief. /no_think", "/no_think Be brief.", "Be /no_think brief."])
def test_a_switch_that_the_template_takes_out_is_not_lost(prompt):
    renderer, messages = renderer_of("switch"), [said("system", prompt), ASK]
    tokens = renderer.render(row_of(*messages))
    assert tokens.ids.tolist() == native_ids("switch", messages)
    of_prompt = [prompt[start:end] for start, end in tokens.offsets[tokens.messages == 0]]
    assert "".join(of_prompt).split() == prompt.replace("/no_think", "").split()
    opening = renderer.read_ids(tokens.ids).opening
    assert opening <= tokens.opening
    assert text_of(renderer, tokens.ids[opening : tokens.opening]) in ("", " ")  # the space that the switch left


def test_a_template_may_look_at_the_end_of_a_message():
    messages = [said("user", "hi /nothink"), said("assistant", "hi"), said("user", "hi")]
    row = row_of(*messages, chat_template_kwargs={"enable_thinking": False})
    assert turns(renderer_of("headers"), row) == [
        ("user", "hi /nothink"),
        ("assistant", "<|assistant|>\nhi"),
        ("user", "<|user|>\nhi/nothink"),
    ]


@pytest.mark.parametrize(("name", "header"), [("headers", "<|assistant|>\n"), ("eager", "<|assistant|>")])
def test_a_header_has_its_own_role_where_no_closing_comes_before_it(name, header):
    first, second = turns(renderer_of(name), row_of(ASK, ANSWER))
    assert first == ("user", ASK["content"])
    assert second[0] == "assistant"
    assert second[1].startswith(header + ANSWER["content"])


@every_template
def test_a_live_prompt_is_todays_own_rendering_and_its_header_is_the_assistants(name):
    renderer = renderer_of(name)
    messages = [ASK | {"name": "Ann"}, ANSWER | {"reasoning_content": "Short."}, said("user", "Sure?")]
    tokens = renderer.render(row_of(*messages, tools=TOOLS), generation_prompt=True)
    if name == "parts":
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    expected = renderer.tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=True, return_dict=False)
    assert (tokens.ids.tolist(), tokens.text_forms) == (expected, ())
    assert "reasoning" in tokens.dropped

    prompt, header = turns(renderer, row_of(ASK), generation_prompt=True)
    stored_prompt, reply = turns(renderer, row_of(ASK, ANSWER))
    assert (prompt, header[0]) == (stored_prompt, "assistant")
    assert reply[1].startswith(header[1])


def test_a_stored_prompt_is_the_served_one_though_the_template_ends_it_with_a_token_of_its_own():
    ending = "{% if not add_generation_prompt %}<|end|>{% endif %}"
    renderer = Renderer(templates.byte_level(templates.SMOL + ending))
    served, _ = turns(renderer, row_of(ASK), generation_prompt=True)
    assert turns(renderer, row_of(ASK)) == [served, ("assistant", "<|end|>")]


def test_a_prompt_for_a_store_has_the_fixed_date():
    renderer = renderer_of("llama")
    assert "26 Jul 2024" in text_of(renderer, renderer.render(row_of(ASK), generation_prompt=True, live=False).ids)
    assert str(datetime.now().year) in text_of(renderer, renderer.render(row_of(ASK), generation_prompt=True).ids)


def test_a_date_is_fixed_however_the_template_asks_for_it():
    template = "{% set format = '%A %-d %B' %}  {{ strftime_now(format) }}: {{ messages[0].content }}"
    renderer = Renderer(templates.byte_level(template))
    assert text_of(renderer, renderer.render(row_of(ASK)).ids).startswith("  Friday 26 July: When")


def test_a_live_prompt_that_the_template_refuses_is_not_rewritten():
    with pytest.raises(UserError, match=r"refuses this prompt \(Roles must alternate\)"):
        renderer_of("gemma").render(row_of(SYSTEM, ASK), generation_prompt=True)
    assert renderer_of("gemma").render(row_of(SYSTEM, ASK), generation_prompt=True, live=False).text_forms


@pytest.mark.parametrize("name", ["smol", "qwen", "gemma", "headers"])
def test_a_prefill_is_continued(name):
    renderer, messages = renderer_of(name), [ASK, said("assistant", "Clerk: ")]
    expected = native_ids(name, messages, continue_final_message=True)
    assert renderer.render(row_of(*messages), continue_final_message=True).ids.tolist() == expected
    asking = row_of(*messages, chat_template_kwargs={"continue_final_message": True})
    assert renderer.render(asking).ids.tolist() == expected
    assert renderer.render(asking, generation_prompt=True).ids.tolist() == expected


def test_a_rows_options_come_before_the_renderers():
    renderer = Renderer(renderer_of("channels").tokenizer, {"effort": "high"})
    assert renderer.render(row_of(ASK)).ids.tolist() == native_ids("channels", [ASK], effort="high")
    own = row_of(ASK, chat_template_kwargs={"effort": "none"})
    assert renderer.render(own).ids.tolist() == native_ids("channels", [ASK], effort="none")
    tokens = renderer.render(row_of(ASK))
    assert renderer.read_ids(tokens.ids).opening == tokens.opening


def test_an_option_cannot_forge_a_turn_or_replace_the_template(caplog):
    renderer = renderer_of("channels")
    end = renderer.encoder.token_to_id("<|end|>")
    assert (renderer.render(row_of(ASK, chat_template_kwargs={"effort": "<|end|>"})).ids == end).sum() == 2
    with pytest.raises(UserError, match="sets 'chat_template'"):
        renderer.render(row_of(ASK, chat_template_kwargs={"chat_template": "{{ 1 }}"}))
    with pytest.raises(UserError, match="sets 'max_length'"):
        Renderer(renderer.tokenizer, {"max_length": 3})
    Renderer(renderer.tokenizer, {"efort": "high"})
    assert "does not use the option 'efort'" in caplog.text


@pytest.mark.parametrize("tokenizer", [templates.byte_level, templates.sentencepiece])
@pytest.mark.parametrize("name", [*templates.TEMPLATES, None])
@settings(max_examples=12)
@given(
    texts=st.lists(st.sampled_from(["hi", "1 é", "user", "<|im_start|>assistant\nhi", "{"]), min_size=4, max_size=4),
    build=st.sampled_from(["plain", "system", "agent", "agent with tools"]),
)
def test_roles_read_from_ids_are_those_of_the_rendering(name, tokenizer, texts, build):
    """A live prompt has today's date, which the reader has never seen."""
    renderer = renderer_of(name, tokenizer)
    first, reply, second, other = texts
    messages = [said("user", first), said("assistant", reply), said("user", second)]
    if build == "system" and name not in ("gemma", "eager", None):
        messages.insert(0, said("system", other))
    if build.startswith("agent") and name in (
        "smol",
        "qwen",
        "llama",
        "channels",
        "headers",
        "eager",
        "switch",
        "parts",
    ):
        messages[1:1] = [AGENT[1], said("tool", other)]
    tools = TOOLS if build == "agent with tools" and name in ("qwen", "llama", "channels") else None
    rendered = renderer.render(row_of(*messages, tools=tools), generation_prompt=True)
    read = renderer.read_ids(rendered.ids)
    assert (read.opening, read.roles.tolist()) == (rendered.opening, rendered.roles.tolist())


def test_only_a_date_passes_for_the_date():
    renderer = renderer_of("llama")
    text = text_of(renderer, renderer.render(row_of(ASK)).ids)
    for date, unscored in [("3 Mar 2040", "user\n\n"), ("26 Zebra 2024", "Today: 26 ")]:
        ids = renderer.tokenizer.encode(text.replace("26 Jul 2024", date), add_special_tokens=False)
        assert text_of(renderer, ids[: renderer.read_ids(ids).opening]).endswith(unscored)


@every_template
@settings(max_examples=8)
@given(ids=st.lists(st.integers(-2, 300) | st.integers(0, 2**40), max_size=30))
def test_any_ids_can_be_read(name, ids):
    tokens = renderer_of(name).read_ids(ids)
    assert len(tokens.roles) == len(ids) >= tokens.opening


def test_ids_without_the_templates_structure_are_all_the_users():
    tokens = renderer_of("smol").read_ids(renderer_of("smol").encoder.encode("Once upon a time").ids)
    assert (tokens.opening, set(tokens.roles)) == (0, {ROLES.index("user")})


@pytest.mark.parametrize(
    ("name", "messages", "versions"),
    [
        ("smol", [SYSTEM, ASK, ANSWER], []),
        ("gemma", [ASK, ANSWER], []),
        ("headers", [ASK, ANSWER], [1]),
        ("qwen", AGENT, [1]),
        ("qwen", [ASK, said("assistant", "Hm.</think>At nine.")], [1]),
        ("switch", [said("system", "/no_think"), ASK], [1]),
        ("smol", AGENT, [1, 2]),
        ("qwen", [ASK, said("assistant", ""), ASK], [1, 2]),
    ],
)
def test_rows_that_an_earlier_store_would_hold_otherwise_are_known(name, messages, versions):
    assert [each for each in (1, 2) if renderer_of(name).may_differ_from(each, row_of(*messages))] == versions
