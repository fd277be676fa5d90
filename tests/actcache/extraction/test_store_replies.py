"""`extract --reply`, template options, and the reference: what a store holds so that a guard holds when served."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from click.testing import CliRunner

import actcache
from actcache import UserError
from actcache.cli import main
from actcache.extraction import recorder, replies
from tests import tiny
from tests.store_tools import WORKERS, contents, speed_up, writes

ROWS = tiny.rows(6, longest=3)  # the first and the fourth have a reply


@pytest.fixture
def extract(model, tmp_path, monkeypatch):
    speed_up(monkeypatch)

    def extract(name, rows=ROWS, **settings):
        settings = {"sites": "resid", "layers": "1", "device": "cpu", "part_tokens": 128, "reply": 5} | settings
        return actcache.extract(rows, model, tmp_path / name, workers=WORKERS, **settings)

    return extract


@pytest.fixture(scope="module")
def plain_model(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model)


def test_the_stored_reply_is_what_the_model_writes(extract, plain_model):
    store = extract("greedy", encoding="bf16")
    without = extract("without", reply=None)
    assert (store.sampling.temperature, store.reply_tokens, without.sampling) == (0, 5, None)
    assert without.array("has_reply").tolist() == [True, False, False, True, False, False]
    assert store.array("has_reply").all()
    assert store.array("prompt_fingerprint").tolist() == without.array("prompt_fingerprint").tolist()
    assert (store[0].token_ids, store.array("reply_cut")[0]) == (without[0].token_ids, False)

    prompt = tiny.tokenizer().apply_chat_template(ROWS[1]["messages"], add_generation_prompt=True, return_tensors="pt")
    served = plain_model.generate(**prompt, max_new_tokens=5, do_sample=False)
    exchange = store[1]
    length = len(exchange.token_ids)
    assert exchange.token_ids == served[0, -length:].tolist()
    assert store.array("reply_cut")[1] == (served[0, -1] != 257)
    assert set(exchange.roles[len(without[1].roles) :]) == {"assistant"}
    with torch.inference_mode():
        expected = plain_model(served, output_hidden_states=True).hidden_states[2][0, -length:]
    torch.testing.assert_close(exchange.activations("resid")[:, 0], expected, rtol=2**-7, atol=1e-4)


def test_sampled_replies_follow_the_seed_and_resume(extract, tmp_path, monkeypatch):
    monkeypatch.setattr(replies, "SAVED_TOGETHER", 2)
    unbroken = extract("unbroken", temperature=1.5)
    assert (unbroken.sampling.temperature, unbroken.sampling.top_k) == (1.5, 50)
    assert extract("seed", temperature=1.5, seed=1)[1].token_ids != unbroken[1].token_ids

    def second_group(_, key):
        return key.startswith("parts/replies-") and any((tmp_path / "resumed").glob("parts/replies-*"))

    with writes(second_group), pytest.raises(OSError):
        extract("resumed", temperature=1.5)
    with pytest.raises(UserError, match="unfinished"):
        actcache.open(tmp_path / "resumed")
    with pytest.raises(UserError, match=r"temperature \(was 1.5, now 0.5\)"):
        extract("resumed", temperature=0.5)
    with writes() as keys:
        extract("resumed", temperature=1.5)
    assert sum(key.startswith("parts/replies-") for key in keys) == 1
    assert contents(tmp_path / "resumed") == contents(tmp_path / "unbroken")

    (tmp_path / "resumed/rows/0/token_ids/c.0").unlink()
    extract("resumed", temperature=1.5)
    assert contents(tmp_path / "resumed") == contents(tmp_path / "unbroken")


def test_replies_keep_within_the_length_limit(extract, monkeypatch):
    rows = [{"text": "a"}, {"text": "a" * 30}]
    store = extract("cut", rows, max_tokens=16)
    assert store.array("length").tolist() == [16, 16]
    assert (store.array("truncated").tolist(), store.array("has_reply").tolist()) == ([True, True], [True, False])
    monkeypatch.delattr(recorder.Recorder, "_load")
    with pytest.raises(UserError, match="--max-tokens 16"):
        extract("refused", rows[:1], max_tokens=16, too_long="refuse")
    with pytest.raises(UserError, match="Add --reply"):
        extract("refused", reply=None, temperature=1)


def test_a_token_that_the_template_writes_in_place_of_a_reply_is_none(tmp_path):
    like_phi = tiny.CHATML.removesuffix("{% endif %}") + "{% else %}<|pad|>{% endif %}"
    model = tiny.save_model(tmp_path / "model", template=like_phi)
    store = actcache.extract(ROWS[:2], model, tmp_path / "store", sites="attn", layers="0", device="cpu")
    assert [row.roles[-1] for row in store] == ["assistant", "assistant"]
    assert store.array("has_reply").tolist() == [True, False]


def test_template_options_that_cannot_be_recorded_are_refused(extract):
    for value in ({"a", "b"}, float("nan")):
        with pytest.raises(UserError, match="cannot record"):
            extract("refused", template_options={"tone": value})


def test_the_reference_is_the_base_models_own(extract, plain_model, model, tmp_path):
    reference = extract("adapted", reply=None, rank=4, adapter=tiny.save_adapter(tmp_path / "lora", model)).reference
    with torch.inference_mode():
        states = plain_model(torch.tensor(reference.ids)[None], output_hidden_states=True).hidden_states
    torch.testing.assert_close(reference.activations["resid"][:, 0], states[2][0])


def test_template_options_are_typed_applied_and_recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    strict = "{{ raise_exception('No calls') if messages[-1].tool_calls }}"
    tiny.save_model(Path("model"), template=strict + tiny.CHATML + "{% if loud is false %}hush {{ tone }}{% endif %}")
    call = {"role": "assistant", "tool_calls": [{"name": "weather", "arguments": {"city": "Oslo"}}]}
    Path("data.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Rain?"}, call]}))
    line = "extract data.jsonl --model model --out s --sites attn --device cpu --template-option loud=False"
    result = CliRunner().invoke(main, [*line.split(), "--template-option", "tone=a=b"])
    assert 'loud=false, tone="a=b"' in result.stdout and "1 rows were rewritten in text forms" in result.stdout
    store = actcache.open("s")
    assert store[0].text.endswith("hush a=b") and store.template_options == {"loud": False, "tone": "a=b"}
    assert "template-option (was" in CliRunner().invoke(main, line.split()).stderr
    assert "Cannot read the template option" in CliRunner().invoke(main, [*line.split()[:-1], "loud"]).stderr
