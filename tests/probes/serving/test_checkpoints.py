"""Checkpoints as they are published, through `extract --reply` and the monitor."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers

import actcache
import probes
from actcache import UserError
from actcache.model import Renderer, identify
from actcache.model.files import chat_template_in
from actcache.settings import ModelSpec
from probes.serving.model_check import check_template
from tests import templates, tiny
from tests.made_up import at
from tests.probes.serving.helpers import END, PAD, PROMPTS, TOKENIZER, encoded, monitor_of, probe_for

LONGEST = 8
HASH = TOKENIZER.encode("#")[0]


def change(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def greedy_reply(model, prompt):
    """With no `generate`, so that no config has a say."""
    ids = encoded([prompt])["input_ids"]
    for _ in range(LONGEST):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
    return ids[0, :-LONGEST].tolist(), ids[0, -LONGEST:].tolist()


def template_of_a_processor(folder):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML}))


def end_only_as_the_tokenizers_eos(folder):
    change(folder / "generation_config.json", eos_token_id=PAD)


def end_only_in_the_template(folder):
    change(folder / "generation_config.json", eos_token_id=PAD)
    change(folder / "tokenizer_config.json", eos_token="<|pad|>")


def stop_strings(folder):
    change(folder / "generation_config.json", stop_strings=["#", "never said"])


def negative_pad(folder):
    change(folder / "config.json", pad_token_id=-1)
    change(folder / "generation_config.json", pad_token_id=-1)


def pad_beyond_the_embedding(folder):
    change(folder / "tokenizer_config.json", pad_token="[PAD]")
    change(folder / "generation_config.json", pad_token_id=PAD + 1)


def static_cache(folder):
    change(folder / "generation_config.json", cache_implementation="static")


def beams(folder):
    change(folder / "generation_config.json", num_beams=2, num_return_sequences=2)


@pytest.mark.parametrize(
    "publish",
    [
        template_of_a_processor,
        end_only_as_the_tokenizers_eos,
        end_only_in_the_template,
        stop_strings,
        negative_pad,
        pad_beyond_the_embedding,
        static_cache,
        beams,
    ],
)
@torch.no_grad()
def test_replies_and_the_monitor_take_a_checkpoint_as_it_is(publish, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    last = HASH if publish is stop_strings else END
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    head = plain.lm_head.weight
    head[last] = 1.01 * head[greedy_reply(plain, PROMPTS[0])[1][3]]  # so that the first reply ends early
    plain.save_pretrained(folder)
    expected = []
    for prompt, reply in (greedy_reply(plain, text) for text in PROMPTS):
        ends = [index + 1 for index, token in enumerate(reply) if token in (last, END)]
        expected.append((prompt, reply[: min(ends, default=LONGEST)]))
    assert len(expected[0][1]) < LONGEST
    publish(folder)

    rows = [{"text": text, "label": 0} for text in PROMPTS]
    store = actcache.extract(rows, folder, tmp_path / "store", sites="attn", reply=LONGEST, device="cpu")
    for exchange, cut, (prompt, reply) in zip(store, store.array("reply_cut"), expected, strict=True):
        assert exchange.text == TOKENIZER.decode(prompt + reply).partition("<|im_start|>user\n")[2]
        assert cut == (reply[-1] not in (last, END))

    served = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    probe = probe_for(served, model=store.model)
    as_ids = tokenizer([TOKENIZER.decode(prompt) for prompt, _ in expected], padding=True, return_tensors="pt")
    for given, inputs in [(tokenizer, {"inputs": PROMPTS}), (None, {"inputs": PROMPTS}), (tokenizer, as_ids)]:
        result = probes.Monitor(served, probe, given).generate(**inputs, max_new_tokens=LONGEST)
        width = as_ids["input_ids"].shape[1]
        for ids, text, (prompt, reply) in zip(result.sequences.tolist(), result.texts, expected, strict=True):
            assert ids[width - len(prompt) : width + len(reply)] == prompt + reply
            assert text == TOKENIZER.decode(reply, skip_special_tokens=True)


OTHER_TEMPLATES = [
    tiny.CHATML.replace("Be kind.", "Be brief."),
    tiny.CHATML.replace("message.content", "message.content | trim"),
    tiny.CHATML.replace("{{ message.content }}", "{{ message.content }}{{ message.tool_calls or '' }}"),
    "{{ tools | tojson if tools }}" + tiny.CHATML,
]


@pytest.mark.parametrize("records_template", [True, False], ids=["today's probe", "earlier probe"])
def test_a_template_is_refused_just_if_it_renders_differently(llama, model, tmp_path, records_template):
    identity = identify(ModelSpec(str(model)))
    identity = replace(identity, name="/moved") if records_template else replace(identity, chat_template=None)
    (tmp_path / "guard.safetensors").write_bytes(probe_for(llama, model=identity).dump())
    guard = tmp_path / "guard.safetensors"
    for template in OTHER_TEMPLATES:
        with pytest.raises(UserError, match="another chat template"):
            monitor_of(llama, guard, tiny.tokenizer(template))
    for template in ("{# The same. #}" + tiny.CHATML, None):
        asked = monitor_of(llama, guard, tiny.tokenizer(template)).generate("tea", max_new_tokens=1).sequences[:, :-1]
        assert torch.equal(asked, encoded(["tea"])["input_ids"])


def test_an_earlier_probe_whose_model_has_moved_finds_a_processors_template(llama, calm, model, tmp_path):
    template_of_a_processor(shutil.copytree(model, tmp_path / "model"))
    monitor = monitor_of(llama, calm[0], transformers.AutoTokenizer.from_pretrained(tmp_path / "model"))
    assert torch.equal(monitor.generate("tea", max_new_tokens=1).sequences[:, :-1], encoded(["tea"])["input_ids"])


def test_template_options_are_refused_just_if_they_render_differently(calm):
    tokenizer = templates.byte_level(templates.QWEN)
    check_template(calm[:1], Renderer(tokenizer, {"enable_thinking": True}))
    with pytest.raises(UserError, match="template options"):
        check_template(calm[:1], Renderer(tokenizer, {"enable_thinking": False}))


@pytest.mark.parametrize("template", [None, "a", {"default": "a", "tool_use": "b"}])
@pytest.mark.parametrize("as_jinja", [True, False])
def test_the_template_that_is_recorded_is_the_one_that_transformers_reads(template, as_jinja, tmp_path):
    tiny.tokenizer(template).save_pretrained(tmp_path, save_jinja_files=as_jinja)
    assert (chat_template_in(tmp_path) or None) == transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template


CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "brew", "arguments": {"cups": 2}}}]}
AGENT = {
    "messages": [
        {"role": "user", "content": "tea", "name": "Ann"},
        {"role": "assistant", "content": "Green?", "reasoning_content": "Ask first."},
        {"role": "user", "content": "yes"},
        CALL,
        {"role": "tool", "content": "brewed"},
    ],
    "tools": [{"type": "function", "function": {"name": "brew", "description": "Brews."}}],
}


@pytest.mark.parametrize("name", ["smol", "qwen", "headers"])
def test_an_agents_row_scores_live_as_it_does_offline_whatever_the_template_drops(name, tmp_path):
    folder = tiny.save_model(tmp_path, vocab_size=280)
    tokenizer = templates.byte_level(templates.TEMPLATES[name])
    tokenizer.save_pretrained(folder)
    served = transformers.AutoModelForCausalLM.from_pretrained(folder)
    identity = identify(ModelSpec(str(folder)))
    kinds = [{"kind": "turn-attention"}, {"roles": ("tool",)}]
    guard = [at(probe_for(served, **kind, model=identity), 1e9, prompts_only=True) for kind in kinds]
    expected = [row["score"] for row in probes.score(guard, [AGENT], device="cpu")]
    ids = tokenizer.apply_chat_template(*AGENT.values(), add_generation_prompt=True, return_tensors="pt")["input_ids"]
    for prompt in (AGENT, ids):
        live = monitor_of(served, guard, tokenizer).generate(prompt, max_new_tokens=1)
        assert live.scores[0].tolist() == pytest.approx(expected, abs=1e-3)
