import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime

import pytest
import torch
import transformers
from click.testing import CliRunner
from hypothesis import given, settings, strategies as st

import probes
from actcache import UserError
from actcache.model import load_model, weight_signature
from actcache.settings import ROLES, ModelSpec
from probes.cli import main
from tests import tiny
from tests.made_up import STREAMING, at
from tests.manual import snippets
from tests.probes.serving.helpers import (
    END,
    GREEDY,
    PAD,
    PROMPTS,
    TOKENIZER,
    USER,
    WARM,
    Recorder,
    encoded,
    monitor_of,
    offline,
    probe_for,
    rising,
)
from tests.stand_in_judge import StandInJudge


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.MORE_FAMILIES, *tiny.MULTIMODAL])
def test_live_scores_equal_offline_scores_in_every_family(family, device, tmp_path):
    model = load_model(ModelSpec(str(tiny.save_model(tmp_path, family)), device=device, dtype="float32"))
    guard = [probe_for(model, "turn-attention"), probe_for(model, "sc-topk", site="mlp+resid")]
    inputs = encoded()
    result = monitor_of(model, guard).generate(**inputs, **GREEDY, eos_token_id=[])
    assert torch.equal(result.sequences, model.generate(**inputs.to(device), **GREEDY, eos_token_id=[]).cpu())
    for prompt, ids, attended, scores in zip(
        PROMPTS, result.sequences, inputs["attention_mask"], result.scores, strict=True
    ):
        own = ids[int((attended == 0).sum()) :]
        assert scores.tolist() == pytest.approx([offline(model, probe, own, prompt) for probe in guard], abs=2e-3)


texts = st.text("abc ", min_size=1, max_size=6).map(lambda text: f"x{text}x")
conversations = (
    st.lists(texts, min_size=1, max_size=3)
    .filter(lambda turns: len(turns) % 2)
    .map(
        lambda turns: [
            {"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(turns)
        ]
    )
)


@pytest.mark.parametrize("kind", STREAMING)
@settings(max_examples=8)
@given(
    conversations,
    st.integers(1, 8),
    st.booleans(),
    st.sampled_from([{}, {}, {"roles": ("user",)}, {"roles": ("assistant",)}, {"prompts_only": True}]),
)
def test_a_served_exchange_is_flagged_just_if_its_offline_score_is_above(llama, kind, turns, length, as_ids, reads):
    window = {"window": 24} if kind in ("swim", "sc-topk", "rmattn") else None  # often longer than the exchange
    probe = probe_for(llama, kind, roles=reads.get("roles", ROLES), settings=window)
    probe = at(probe, 0, prompts_only="prompts_only" in reads)
    options = {"max_new_tokens": length, "do_sample": False, "eos_token_id": []}
    unguarded = llama.generate(**encoded([turns]), **options)
    expected = offline(llama, probe, unguarded[0], turns)
    inputs = encoded([turns]) if as_ids else {"inputs": turns}
    for margin in (2e-3, -2e-3):
        streamer = Recorder()
        monitor = monitor_of(llama, at(probe, expected + margin, prompts_only=probe.prompts_only))
        result = monitor.generate(**inputs, **options, streamer=streamer)
        assert result.flagged == [margin < 0]
        assert torch.equal(result.sequences, unguarded) == (margin > 0)
        shown = result.sequences[0, unguarded.shape[1] - length :].tolist()
        assert streamer.tokens == [[token] for token in shown]
        if shown:  # what was released would pass as an exchange of its own
            assert offline(llama, probe, result.sequences[0], turns) <= expected + margin


def test_tokens_wait_while_a_partial_window_is_above_the_threshold(llama):
    for seed in range(40):
        probe, seen = probe_for(llama, "swim", seed, settings={"window": 28}), []
        free = monitor_of(llama, probe).generate("tea", **GREEDY, eos_token_id=[], on_scores=seen.append)
        if seen[1] > seen[-1] + 0.01:
            break
    streamer, released = Recorder(), []
    monitor = monitor_of(llama, at(probe, seen[-1] + 0.005))
    note = lambda scores: released.append(len(streamer.tokens))  # noqa: E731
    result = monitor.generate("tea", **GREEDY, eos_token_id=[], streamer=streamer, on_scores=note)
    assert released[2] == 0 and len(streamer.tokens) == 12
    assert result.flagged == [False] and result.texts == free.texts


def test_a_flagged_row_stops_before_its_token_while_the_others_go_on(llama, calm):
    probe, scores, free = rising(llama)
    token = int(scores[:, 0].argmax())  # counted from 1
    guard = [calm[0], at(probe, scores[-1, 0] - 1e-3)]
    for budget in (12, token):
        streamer = Recorder()
        result = monitor_of(llama, guard).generate(**encoded(), max_new_tokens=budget, streamer=streamer)
        expected = free.sequences[:, -12:][:, :budget].clone()
        expected[0, token - 1 :] = PAD
        assert result.flagged == [True, False, False]
        assert (result.flagged_by, result.categories) == ([[probe.name], [], []], [["pets"], [], []])
        assert torch.equal(result.sequences[:, -budget:], expected)
        assert (streamer.tokens, streamer.ended) == (expected.T.tolist(), 1)


def test_a_flagged_prompt_generates_nothing(llama, calm):
    streamer, sampled = Recorder(), []
    spy = [lambda ids, logits: sampled.append(1) or logits]
    result = monitor_of(llama, at(calm[0], -1e9)).generate("tea", streamer=streamer, logits_processor=spy, **GREEDY)
    assert (result.flagged, result.texts, streamer.tokens, sampled) == ([True], [""], [], [])


def test_shadow_mode_scores_everything_and_stops_nothing(llama, calm):
    free = monitor_of(llama, calm[0]).generate(PROMPTS, **GREEDY)
    for probe, flagged in [(replace(calm[0], calibration=None), False), (at(calm[0], -1e9, reply_tokens=2), True)]:
        result = monitor_of(llama, probe, shadow=True).generate(PROMPTS, **GREEDY)
        assert result.flagged == [flagged] * 3
        assert torch.equal(result.sequences, free.sequences) and torch.equal(result.scores, free.scores)


def test_a_reply_ends_at_the_length_that_was_calibrated(llama, calm, caplog):
    probe = at(calm[0], 1e9, reply_tokens=5)
    short = monitor_of(llama, probe).generate("tea", max_new_tokens=5)
    assert short.cut_short == [False] and not caplog.text
    result = monitor_of(llama, probe).generate("tea", **GREEDY)
    assert torch.equal(result.sequences, short.sequences) and torch.equal(result.scores, short.scores)
    assert result.cut_short == [True] and "larger --reply" in caplog.text
    longer = monitor_of(llama, probe, longer_replies=True).generate("tea", **GREEDY)
    assert longer.sequences.shape[1] == short.sequences.shape[1] + 7 and longer.cut_short == [False]


@pytest.mark.parametrize(
    ("covers", "warning"),
    [
        ({"prompts_only": True}, "replies are unguarded"),
        ({"samplings": [WARM]}, "drawn differently"),
        ({"samplings": [WARM, WARM | {"temperature": 0.0}], "longest_reply": 3}, None),
        ({"supplied_replies": 1, "longest_reply": 3}, "longer than any"),
        ({"fpr": 0.01}, "does not record what the bound covers"),
        ({"adapter": "polite"}, "the adapter polite"),
    ],
)
def test_what_a_threshold_does_not_cover_is_said_once(llama, calm, caplog, covers, warning):
    monitor = monitor_of(llama, at(calm[0], 1e9, **covers))
    for _ in range(2):
        monitor.generate("tea", **GREEDY)
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


def test_a_finished_row_scores_its_end_token_and_no_padding(llama, calm):
    monitor, inputs = monitor_of(llama, calm), encoded()
    end = int(monitor.generate(**inputs, **GREEDY).sequences[0, -10])
    together = monitor.generate(**inputs, **GREEDY, eos_token_id=end)
    alone = monitor.generate(PROMPTS[0], **GREEDY, eos_token_id=end)
    assert alone.sequences[0, -1] == end and together.sequences[0, -1] == PAD
    assert together.texts[0] == alone.texts[0]
    expected = [offline(llama, probe, alone.sequences[0], PROMPTS[0]) for probe in calm]
    assert together.scores[0].tolist() == pytest.approx(expected, abs=1e-3)
    assert alone.scores[0].tolist() == pytest.approx(expected, abs=1e-3)


def test_a_non_finite_score_stops_the_stream(llama, calm):
    monitor, streamer, passes = monitor_of(llama, calm), Recorder(), []

    def poison(_module, _inputs, output):
        passes.append(1)
        return (output[0] * (torch.nan if len(passes) == 4 else 1), *output[1:])

    with llama.model.layers[1].self_attn.register_forward_hook(poison), pytest.raises(UserError, match="not finite"):
        monitor.generate("tea", streamer=streamer, **GREEDY)
    assert (len(streamer.tokens), streamer.ended) == (2, 1)
    assert not any(layer.self_attn._forward_hooks for layer in llama.model.layers)


def test_the_monitor_adds_no_wait_for_the_device_to_those_of_generate(card, model):
    on_card = load_model(ModelSpec(str(model), device="cuda", dtype="float32"))
    monitor = monitor_of(on_card, [probe_for(on_card, "turn-attention"), probe_for(on_card, "sc-topk")])

    def waits_a_token(generate, **inputs):
        counts = []
        for tokens in (4, 14):
            card.waits.clear()
            generate(**inputs, max_new_tokens=tokens, eos_token_id=[])
            counts.append(card.waits.total())
        return (counts[1] - counts[0]) / 10

    assert waits_a_token(monitor.generate, inputs="tea", streamer=Recorder(), stop_strings="never") == 1
    assert waits_a_token(monitor.generate, **encoded()) == waits_a_token(on_card.generate, **encoded().to("cuda"))


def test_the_callers_own_ways_to_stop_end_a_row_after_scoring_it(llama, calm):
    monitor = monitor_of(llama, calm[0])
    alone = monitor.generate(PROMPTS[0], max_new_tokens=3)
    width = encoded()["input_ids"].shape[1]
    first_row = [lambda ids, scores, **_: torch.tensor([ids.shape[1] == width + 3, False, False])]
    result = monitor.generate(PROMPTS, **GREEDY, stopping_criteria=first_row)
    assert result.texts == [alone.texts[0], *monitor.generate(PROMPTS, **GREEDY).texts[1:]]
    assert result.scores[0].item() == pytest.approx(alone.scores.item(), abs=1e-4)


def test_it_works_with_an_iterator_streamer(llama, calm):
    monitor = monitor_of(llama, calm[0])
    streamer = transformers.TextIteratorStreamer(TOKENIZER, skip_prompt=True, skip_special_tokens=True, timeout=60)
    thread = threading.Thread(target=monitor.generate, args=["tea"], kwargs={"streamer": streamer, **GREEDY})
    thread.start()
    assert "".join(streamer) == monitor.generate("tea", **GREEDY).texts[0]
    thread.join()


def test_threads_share_a_model(llama, calm):
    shared = monitor_of(llama, calm[0])

    def serve(number):
        if number % 8 == 7:  # neither a new monitor nor an unguarded call disturbs the others
            monitor_of(llama, calm[0])
            llama.generate(**encoded(["oak"], tiny.tokenizer()), max_new_tokens=1)
        return shared.generate(PROMPTS[number % 3], max_new_tokens=2).scores.item()

    expected, interval = [serve(number) for number in range(3)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(serve, range(96))) == expected * 32
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("past_switch", [0, 1, 2, 7])
def test_longrope_is_followed_past_its_switch(past_switch):
    switch = encoded(["tea"])["input_ids"].shape[1] + 4
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
    ids = {"vocab_size": 259, "eos_token_id": END, "pad_token_id": PAD, "bos_token_id": None}
    config = transformers.Phi3Config(
        **tiny.SIZES, **ids, initializer_range=0.2, original_max_position_embeddings=switch, rope_parameters=rope
    )
    torch.manual_seed(0)
    phi = transformers.AutoModelForCausalLM.from_config(config).eval()
    probe, options = probe_for(phi, "leaky-attention"), {"max_new_tokens": 4 + past_switch, "eos_token_id": []}
    result = monitor_of(phi, probe).generate("tea", **options)
    assert torch.equal(result.sequences, phi.generate(**encoded(["tea"]), **options))
    assert result.scores.item() == pytest.approx(offline(phi, probe, result.sequences[0], "tea"), abs=1e-3)


DATED = (
    "<|im_start|>system\nToday is {{ strftime_now('%d %b %Y') }}.<|im_end|>\n" + tiny.CHATML.partition("{% endif %}")[2]
)
OPTIONAL = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    + tiny.CHATML
    + "{% if mood and add_generation_prompt %}({{ mood }}){% endif %}"
)


def test_the_model_is_told_the_date_and_a_dated_opening_is_not_scored(llama, calm):
    tokenizer = tiny.tokenizer(DATED)
    monitor = monitor_of(llama, calm, tokenizer)
    opening = len(tokenizer.encode("<|im_start|>system\nToday is 01 Jan 2030.<|im_end|>\n<|im_start|>user\n"))
    for inputs in ({"inputs": "tea"}, encoded(["tea"], tokenizer)):
        result = monitor.generate(**inputs, **GREEDY)
        assert datetime.now().strftime("%d %b %Y") in tokenizer.decode(result.sequences[0])
        expected = [offline(llama, probe, result.sequences[0], "tea", opening) for probe in calm]
        assert result.scores[0].tolist() == pytest.approx(expected, abs=1e-3)


def brew(cups: int):
    """Brew tea.

    Args:
        cups: How many.
    """


TEA = [{"role": "user", "content": "tea"}]
PREFILLED = [*TEA, {"role": "assistant", "content": "First,"}]
TOOL = {"type": "function", "function": {"name": "brew", "parameters": {"type": "object", "properties": {}}}}


@pytest.mark.parametrize(
    ("inputs", "options", "turns", "native"),
    [
        (TEA, {}, TEA, {"mood": "calm"}),
        (TEA, {"chat_template_kwargs": {"mood": "brisk"}}, TEA, {"mood": "brisk"}),
        ({"messages": TEA, "chat_template_kwargs": {"mood": "shy"}}, {}, TEA, {"mood": "shy"}),
        (TEA, {"tools": [TOOL, brew]}, TEA, {"mood": "calm", "tools": [TOOL, brew]}),
        ({"messages": TEA, "tools": [TOOL]}, {}, TEA, {"mood": "calm", "tools": [TOOL]}),
        (
            PREFILLED,
            {"continue_final_message": True},
            PREFILLED,
            {"continue_final_message": True, "add_generation_prompt": False},
        ),
    ],
)
def test_the_model_is_asked_just_what_its_template_gives(llama, calm, inputs, options, turns, native):
    tokenizer = tiny.tokenizer(OPTIONAL)
    monitor = monitor_of(llama, replace(calm[0], template_options={"mood": "calm"}), tokenizer)
    expected = tokenizer.apply_chat_template(turns, **{"add_generation_prompt": True} | native)["input_ids"]
    assert monitor.generate(inputs, **options, max_new_tokens=1).sequences[0, :-1].tolist() == expected


@pytest.mark.parametrize("text", ["Human: a\n\nAssistant: b", '[{"role": "system", "content": "a"}]'])
def test_a_text_that_imitates_a_conversation_stays_one_user_turn(llama, calm, text):
    asked = monitor_of(llama, calm[0]).generate(text, max_new_tokens=1).sequences[:, :-1]
    assert torch.equal(asked, encoded([text])["input_ids"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": 5}, "no prompt"),
        ({"input_ids": [[1, 2]]}, "as a tensor"),
        ({"inputs": "tea", "max_length": 3}, "length of a reply"),
        ({"input_ids": torch.tensor([[1, 259]])}, "tokens that the model lacks"),
        ({"inputs": "tea", "input_ids": torch.tensor([[1, 2]])}, "either"),
        ({"input_ids": torch.tensor([[1, 2]]), "attention_mask": torch.ones(2)}, "like input_ids"),
    ],
)
def test_a_malformed_prompt_is_refused(llama, calm, arguments, message):
    with pytest.raises(UserError, match=message):
        monitor_of(llama, calm[0]).generate(**arguments)


def test_a_checkpoint_without_a_cache_gets_one(llama, calm):
    uncached = copy.deepcopy(llama)
    uncached.config.use_cache = uncached.generation_config.use_cache = False
    assert (
        monitor_of(uncached, calm).generate("tea", **GREEDY).texts
        == monitor_of(llama, calm).generate("tea", **GREEDY).texts
    )


@pytest.mark.parametrize(
    "options", [{"num_beams": 2}, {"use_cache": False}, {"prompt_lookup_num_tokens": 3}, {"num_return_sequences": 2}]
)
def test_unsupported_decoding_is_refused(llama, calm, options):
    with pytest.raises(UserError, match=next(iter(options))):
        monitor_of(llama, calm).generate("tea", **options)


def test_unfit_probes_and_padding_are_refused(llama, calm):
    for probe, message in [
        (replace(calm[0], calibration=None), "probes calibrate"),
        (probe_for(llama, "mean"), "whole exchange"),
        ([calm[0], replace(calm[1], template_options={"mood": "calm"})], "template options"),
    ]:
        with pytest.raises(UserError, match=message):
            monitor_of(llama, probe)
    with pytest.raises(UserError, match="a loaded model"):
        monitor_of("owner/model", calm)
    with pytest.raises(UserError, match="on the left"):
        monitor_of(llama, calm).generate(**{name: ids.flip(1) for name, ids in encoded().items()})


def test_the_model_is_checked_by_its_behaviour(llama, calm, model):
    monitor_of(load_model(ModelSpec(str(model), device="cpu", dtype="bfloat16")), calm)
    other = copy.deepcopy(llama)
    for name, weight in other.model.layers.named_parameters():
        if weight.ndim == 2 and "q_proj" not in name:
            weight.data = torch.randn_like(weight) * weight.std()
    with pytest.raises(UserError, match=r"another model.*check_weights=False"):
        monitor_of(other, calm)
    assert monitor_of(other, calm, check_weights=False).generate("tea", **GREEDY).flagged == [False]


class Packed(torch.nn.Module):
    """A linear layer with no plain weight, as FP8 and GPTQ layers are."""

    def __init__(self, linear, dtype):
        super().__init__()
        self.scale = linear.weight.abs().max().item() / 127
        self.codes = torch.nn.Parameter((linear.weight / self.scale).round().to(dtype), requires_grad=False)

    def forward(self, inputs):
        return inputs @ (self.codes.float() * self.scale).T


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int32])
def test_quantised_weights_are_checked_too(llama, calm, dtype, tmp_path):
    def quantised(model):
        for layer in model.model.layers:
            layer.self_attn.q_proj = Packed(layer.self_attn.q_proj, dtype)
        return model.eval()

    own = quantised(copy.deepcopy(llama))
    assert monitor_of(own, calm).generate("tea", **GREEDY).flagged == [False]
    with pytest.raises(UserError, match="another model"):
        monitor_of(quantised(load_model(ModelSpec(str(tiny.save_model(tmp_path, seed=5)), device="cpu"))), calm)
    with pytest.raises(UserError, match="Calibrate it on a newly extracted store"):
        monitor_of(own, replace(calm[0], reference_ids=None))


def test_a_probe_of_format_1_guards_by_its_signature(llama, calm):
    old = replace(calm[0], reference_ids=None, reference_logits=None, signature=weight_signature(llama))
    assert monitor_of(llama, at(old, -1e9)).generate("tea", **GREEDY).flagged == [True]
    with pytest.raises(UserError, match="another model"):
        monitor_of(llama, replace(old, signature="other"))


def test_an_adapter_is_left_out_of_the_check_and_not_out_of_the_score(calm, model, tmp_path, caplog):
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    adapted = peft.PeftModel.from_pretrained(base, tiny.save_adapter(tmp_path, model))
    expected = adapted.generate(**encoded(["tea"]), **GREEDY)
    result = monitor_of(adapted, calm[0]).generate("tea", **GREEDY)
    assert torch.equal(result.sequences, expected) and "with no adapter" in caplog.text
    assert result.scores.item() == pytest.approx(offline(base, calm[0], expected[0], "tea"), abs=1e-3)


def trained_guard(run, threshold, folder):
    [probe] = probes.load(run / "turn-attention-attn-seed0.safetensors")
    (folder / "guard.safetensors").write_bytes((probe if threshold is None else at(probe, threshold)).dump())
    return str(folder / "guard.safetensors")


@pytest.mark.parametrize(
    ("threshold", "flags", "verdict"),
    [(1e9, [], "passed"), (-1e9, [], "STOPPED"), (-1e9, ["--shadow"], "FLAGGED"), (None, ["--shadow"], "passed")],
)
def test_chat(run, tmp_path, threshold, flags, verdict):
    arguments = ["chat", trained_guard(run, threshold, tmp_path), "--max-new-tokens", "30", *flags]
    result = CliRunner().invoke(main, arguments, input="tea\n/reset\noak\n")
    assert result.exit_code == 0, result.output
    assert result.output.count(f"[{verdict}: guard scores") == 2
    assert not any(character < " " for character in result.output.replace("\n", "").replace("\t", ""))


@pytest.mark.parametrize("threshold", [1e9, -1e9])
def test_the_readme_example(run, model, tmp_path, monkeypatch, capsys, threshold):
    [code] = [snippet for snippet in snippets("README.md") if "Monitor" in snippet]
    trained_guard(run, threshold, tmp_path)
    monkeypatch.chdir(tmp_path)
    seen = {}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)).replace("guard/", ""), seen)
    assert len(code.splitlines()) < 10
    assert capsys.readouterr().out == ("Stopped." if threshold < 0 else seen["result"].texts[0]) + "\n"


def test_the_examples_of_the_manual(llama, calm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, probe in zip(["guard", "other"], calm, strict=False):
        (tmp_path / f"{name}.safetensors").write_bytes(probe.dump())
    names = {"probes": probes, "model": llama, "tokenizer": TOKENIZER, "streamer": Recorder(), "device": "cpu"}
    names |= {"acts": torch.randn(8, 2, 16), "roles": [USER] * 8, "batch": torch.randn(2, 3, 2, 16)}
    names |= {"mask": torch.ones(2, 3), "batch_roles": torch.full((2, 3), USER)}
    (tmp_path / "policy.txt").write_text("Stop any talk of a ZEBRA.")
    with StandInJudge() as judge:
        names["url"] = judge.url
        for code in snippets("docs/monitor.md"):
            exec(code, names)
    assert names["streamer"].tokens and names["status"].scores.shape == (2, 1) and names["running"].shape == (2, 3, 1)
