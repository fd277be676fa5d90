"""`actcache.answer`: a store's rows with the model's own replies."""

from itertools import compress, groupby

import pytest
import torch
import transformers

import actcache
from actcache import UserError
from actcache.data import prompt_of
from actcache.extraction.recorder import Recorder
from actcache.model import LanguageModel
from actcache.settings import ModelSpec
from tests import templates, tiny
from tests.store_tools import FIXTURES, WORKERS, speed_up, writes

SETTINGS = {"sites": "resid", "layers": "1", "encoding": "bf16", "part_tokens": 512, "device": "cpu"}
USER = {"role": "user", "content": "Is it a ZEBRA?"}
REPLY = {"role": "assistant", "content": "It is a horse with stripes."}
CALL = {"role": "assistant", "content": "Looking.", "tool_calls": [{"name": "look", "arguments": {"at": "it"}}]}
RESULT = {"role": "tool", "content": "stripes"}
LONG = {"role": "user", "content": "Here is a long story. " * 5}
CHATS = [[USER], [USER, REPLY], [LONG, REPLY, USER], [LONG, REPLY, USER, REPLY], [USER, CALL, RESULT]]
CHATS += [[USER, CALL, RESULT, REPLY], [{"role": "system", "content": "Be brief."}, LONG, REPLY]]
ROWS = [{"id": f"r{n}", "label": n % 2, "messages": chat, "topic": "zoo"} for n, chat in enumerate(CHATS)]


@pytest.fixture
def extract(model, tmp_path, monkeypatch):
    speed_up(monkeypatch)

    def extract(rows=ROWS, model=model, **settings):
        return actcache.extract(rows, model, tmp_path / "source.zarr", workers=WORKERS, **SETTINGS | settings)

    return extract


@pytest.fixture
def answer(tmp_path):
    def answer(store, **settings):
        settings = {"reply": 4, "device": "cpu", "workers": WORKERS} | settings
        return actcache.answer(store, tmp_path / "answers", **settings)

    return answer


@pytest.fixture
def prompts(monkeypatch):
    """Those that the model is asked to answer."""
    asked = []
    reply = Recorder.reply
    monkeypatch.setattr(Recorder, "reply", lambda *given: asked.extend(given[1].values()) or reply(*given))
    return asked


def all_ids(exchange):
    return exchange.table.tokens(exchange.row).ids.tolist()


@pytest.mark.parametrize("name", [*templates.TEMPLATES, None])
def test_a_prompt_is_what_the_template_gives_for_the_row_without_its_reply(extract, answer, tmp_path, name):
    tokenizer = templates.byte_level(templates.TEMPLATES.get(name))
    folder = tiny.save_model(tmp_path / "model", vocab_size=len(tokenizer))
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    renderer = LanguageModel(ModelSpec(str(folder))).renderer
    rows = ROWS if name else [ROWS[0], *ROWS[2:]]  # with no template, a lone prompt has another form than with a reply
    answered = answer(extract(rows, folder), reply=1)
    for row, exchange in zip(actcache.read_rows(rows), answered, strict=True):
        expected = renderer.render(prompt_of(row), generation_prompt=True, live=False)
        assert tokenizer.decode(all_ids(exchange)[:-1]) == tokenizer.decode(expected.ids)
        assert exchange.table.tokens(exchange.row).roles[:-1].tolist() == expected.roles.tolist()


def test_a_row_has_the_models_reply_and_activations_from_where_its_source_starts(extract, answer, model):
    source = extract().select([3, 1], "view")
    answered = answer(source)
    assert [(row.id, row.label, row.columns) for row in answered] == [(id, 1, {"topic": "zoo"}) for id in ("r3", "r1")]
    for name in ("conversation", "prompt_fingerprint"):
        assert answered.array(name).tolist() == source.array(name).tolist()
    assert (answered.name, answered.array("own_reply").all(), source.array("own_reply").any()) == ("view", True, False)
    assert [role for role, _ in groupby(answered[0].roles)] == ["user", "assistant", "user", "assistant"]
    assert answered.array("opening").tolist() == source.array("opening").tolist()

    plain = transformers.AutoModelForCausalLM.from_pretrained(model)
    prompt = tiny.tokenizer().apply_chat_template(CHATS[2], add_generation_prompt=True, return_tensors="pt")
    served = plain.generate(**prompt, max_new_tokens=4, do_sample=False)
    assert all_ids(answered[0]) == served[0].tolist()
    written = served[0, prompt["input_ids"].shape[1] :]
    assert (answered[0].reply_text, source[0].reply_text) == (tiny.tokenizer().decode(written, True), None)
    with torch.inference_mode():
        expected = plain(served, output_hidden_states=True).hidden_states[2][0, -len(answered[0].roles) :]
    torch.testing.assert_close(answered[0].activations("resid")[:, 0], expected, rtol=2**-7, atol=1e-4)


def test_each_prompt_is_answered_once_and_new_labels_are_taken(extract, answer, prompts):
    source = extract()
    first = answer(source.select([0, 1, 2]))
    assert len(prompts) == 2
    answer(source)
    with writes() as keys:
        assert answer(source.select([0, 1, 2])).digest == first.digest
    assert keys == []
    prompts.clear()
    assert answer(actcache.relabel(source, [{"id": "r0", "label": 1}])).labels[0] == 1
    assert prompts == []


@pytest.mark.parametrize(
    ("settings", "is_written_again"),
    [({}, False), ({"reply": 2}, False), ({"reply": 9}, True), ({"seed": 1}, True), ({"temperature": 0}, True)],
)
def test_a_reply_that_the_model_would_write_again_is_kept(extract, answer, prompts, settings, is_written_again):
    source = extract(ROWS[2:3], reply=4, temperature=1.5)
    assert source.array("reply_cut").all()
    prompts.clear()
    answered = answer(source, **{"temperature": 1.5} | settings)
    assert len(prompts) == is_written_again
    assert answered.array("written").tolist() == [settings.get("reply", 4)]
    assert is_written_again or answered[0].token_ids == source[0].token_ids[: len(answered[0].roles)]


@pytest.mark.parametrize(("first", "second"), [(0, 1.0), (1.5, 0)])
def test_answering_twice_gives_what_two_calls_give(extract, answer, first, second):
    source = extract(reply=4, temperature=first)
    answer(source.select([4, 2]), temperature=first, twice=True)  # so that the others join a store that has some
    both = answer(source, temperature=first, twice=True)
    separate = zip(answer(source, temperature=first), answer(source, temperature=second), strict=True)
    expected = [exchange for pair in separate for exchange in pair]
    assert both.ids == [exchange.id for exchange in expected]
    assert list(map(all_ids, both)) == list(map(all_ids, expected))
    assert all_ids(both[0]) != all_ids(both[1])
    for actual, alone in zip(both, expected, strict=True):
        torch.testing.assert_close(actual.activations("resid"), alone.activations("resid"), rtol=2**-6, atol=1e-4)


def test_rows_that_are_answered_twice_keep_their_kinds_under_new_ids(extract, answer, model, tmp_path, prompts):
    with_cache = actcache.Cache(tmp_path / "cache", model, WORKERS, **SETTINGS)
    before = answer(with_cache.extract([ROWS[0], ROWS[0] | {"id": "twin"}], "rows"), temperature=1.5, twice=True)
    prompts.clear()
    after = answer(with_cache.extract([ROWS[0] | {"id": "new"}], "rows"), temperature=1.5, twice=True)
    assert prompts == []
    assert list(map(all_ids, after)) == [all_ids(before[0]), all_ids(before[1])]


def test_a_reply_of_the_other_kind_is_not_taken_for_the_first(extract, answer):
    greedy, sampled = answer(extract(ROWS[:1]), twice=True)
    again = answer(sampled.store.select([1]), temperature=0)
    assert all_ids(again[0]) == all_ids(greedy) != all_ids(sampled)


def test_a_prompt_gets_the_room_that_is_left_and_a_cut_one_gets_no_reply(extract, answer, tmp_path):
    folder = tiny.save_model(tmp_path / "model", max_position_embeddings=100)
    source = extract([{"text": "a" * length} for length in (60, 70, 99)], folder, too_long="keep-start")
    answered = answer(source, reply=50, temperature=0)
    assert (answered.array("opening") + answered.array("length"))[0] == 100
    assert answered.array("has_reply").tolist() == [True, False, False]
    assert answered.array("truncated").tolist() == [False, False, True]


def test_spans_in_the_prompt_stay_on_their_text(extract, answer):
    marked = [LONG, REPLY, USER | {"spans": [{"start": 8, "end": 13}]}, REPLY | {"label": 1}]
    [row] = answer(extract([{"messages": marked}]))
    assert "".join(compress(row.token_texts, row.token_labels() == 1)) == "ZEBRA"


def test_a_store_of_format_1_is_answered_by_its_own_model_only(answer, tmp_path):
    source = actcache.open(FIXTURES / "format-1/negatives.zarr")
    with pytest.raises(UserError, match=r"not the store's model.*--model"):
        answer(source, model=tiny.save_model(tmp_path / "other", seed=1))
    answered = answer(source, model=FIXTURES / "format-1/model")
    assert (answered.ids, answered.layers) == (source.ids, source.layers) and answered.array("own_reply").all()
