import csv
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner

import actcache
import probes
from actcache import UserError
from actcache.model.loading import load_model
from actcache.model.sites import collect
from actcache.settings import ModelSpec
from probes.bank.scoring import score_store
from probes.cli import main
from tests import naive, tiny
from tests.manual import snippets

PROMPTS = ["tea", "a much longer line about a cat, a dog and an oak", "sun and map"]
OPENING = len(tiny.tokenizer().encode("<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\n"))
GREEDY = {"max_new_tokens": 12, "do_sample": False}


def at(probe, threshold):
    return replace(probe, calibration={"threshold": float(threshold)})


def never_flagging(loaded):
    return [at(probe, 1e9) for probe in loaded if probe.aggregator.streaming and probe.seed == 0]


def encoded(prompts=PROMPTS):
    tokenizer = tiny.tokenizer()
    tokenizer.padding_side = "left"
    chats = [[{"role": "user", "content": text}] for text in prompts]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")


def offline(model, probe, ids):
    acts = collect(model, ids[None])
    return naive.score(
        probe, torch.cat([acts[site][0, OPENING:, probe.features.layers] for site in probe.features.sites], 1)
    )


class Recorder:
    def __init__(self):
        self.tokens, self.ended = [], 0

    def put(self, ids):
        self.tokens += [ids.tolist()] if ids.ndim == 1 else []

    def end(self):
        self.ended += 1


@pytest.fixture(scope="module")
def llama(model):
    return load_model(ModelSpec(str(model), device="cpu"))


@pytest.fixture(scope="module")
def calm(run):
    return never_flagging(probes.load(run))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("with_adapter", [False, True])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_live_scores_equal_offline_scores(family, with_adapter, device, tmp_path):
    folder = tiny.save_model(tmp_path / "model", family)
    adapter = str(tiny.save_adapter(tmp_path / "adapter", folder)) if with_adapter else None
    rows, exact = tiny.rows(12), {"device": device, "dtype": "float32"}
    store = actcache.extract(rows, folder, tmp_path / "store", adapter=adapter, part_tokens=1024, **exact)
    fitted = never_flagging(
        probes.fit(store, tmp_path / "run", val=store, sites="attn,mlp+resid", epochs=1, device=device)
    )
    model = load_model(ModelSpec(str(folder), adapter=adapter, **exact))
    monitor, inputs = probes.Monitor(model, fitted), encoded()
    result = monitor.generate(**inputs, **GREEDY, eos_token_id=[])
    assert torch.equal(result.sequences, model.generate(**inputs.to(device), **GREEDY, eos_token_id=[]).cpu())
    for ids, attended, scores in zip(result.sequences, inputs["attention_mask"], result.scores, strict=True):
        own = ids[int((attended == 0).sum()) :]
        assert scores.tolist() == pytest.approx([offline(model, probe, own) for probe in fitted], abs=2e-3)

    # The ids of a stored row, as a prompt, score as the store does.
    seen, ids = [], tiny.tokenizer().apply_chat_template(rows[0]["messages"], return_tensors="pt")["input_ids"]
    monitor.generate(ids, max_new_tokens=1, on_scores=seen.append)
    assert seen[0][0].tolist() == pytest.approx(score_store(fitted, store, device).score[:, 0], abs=0.03)


def rising(llama, probe):
    """A probe under which the first row's score rises above all, the scores [tokens + 1, rows], and the result."""
    for sign in (1, -1):
        for seed in range(20):
            weight = torch.randn(probe.weight.shape, generator=torch.Generator().manual_seed(seed))
            trial, seen = replace(probe, weight=sign * weight, aggregator=type(probe.aggregator)(window=1, gamma=1)), []
            result = probes.Monitor(llama, trial).generate(**encoded(), **GREEDY, on_scores=seen.append)
            scores = torch.stack(seen)[:, :, 0]
            if scores[-1, 0] > scores[1, 0] and scores[-1, 0] > scores[-1, 1:].max():
                return trial, scores, result
    raise AssertionError("no rising score")


@pytest.mark.parametrize("flag_is_last", [False, True])
def test_a_flagged_row_stops_before_its_token_while_the_others_go_on(llama, calm, flag_is_last):
    probe, scores, free = rising(llama, next(probe for probe in calm if probe.aggregator.name == "swim"))
    token = int(scores[:, 0].argmax())  # counted from 1
    streamer, budget = Recorder(), token if flag_is_last else 12
    monitor = probes.Monitor(llama, at(probe, scores[-1, 0] - 1e-3))
    result = monitor.generate(**encoded(), max_new_tokens=budget, streamer=streamer)
    expected = free.sequences[:, -12:][:, :budget].clone()
    expected[0, token - 1 :] = 258
    assert result.flagged == [True, False, False]
    assert torch.equal(result.sequences[:, -budget:], expected)
    assert (streamer.tokens, streamer.ended) == (expected.T.tolist(), 1)


def test_a_flagged_prompt_generates_nothing(llama, calm):
    streamer, sampled = Recorder(), []
    spy = [lambda ids, logits: sampled.append(1) or logits]
    result = probes.Monitor(llama, at(calm[0], -1e9)).generate("tea", streamer=streamer, logits_processor=spy, **GREEDY)
    assert (result.flagged, result.texts, streamer.tokens, sampled) == ([True], [""], [], [])


def test_a_finished_row_scores_its_end_token_and_no_padding(llama, calm):
    monitor, inputs = probes.Monitor(llama, calm), encoded()
    end = int(monitor.generate(**inputs, **GREEDY).sequences[0, -10])
    together = monitor.generate(**inputs, **GREEDY, eos_token_id=end)
    alone = monitor.generate(PROMPTS[0], **GREEDY, eos_token_id=end)
    assert alone.sequences[0, -1] == end and together.sequences[0, -1] == 258
    assert together.texts[0] == alone.texts[0]
    expected = [offline(llama, probe, alone.sequences[0]) for probe in calm]
    assert together.scores[0].tolist() == pytest.approx(expected, abs=1e-3)
    assert alone.scores[0].tolist() == pytest.approx(expected, abs=1e-3)


def test_a_non_finite_score_stops_the_stream(llama, calm):
    monitor, streamer, passes = probes.Monitor(llama, calm), Recorder(), []

    def poison(_module, _inputs, output):
        passes.append(1)
        return (output[0] * (torch.nan if len(passes) == 4 else 1), *output[1:])

    with llama.model.layers[1].self_attn.register_forward_hook(poison), pytest.raises(UserError, match="not finite"):
        monitor.generate("tea", streamer=streamer, **GREEDY)
    assert (len(streamer.tokens), streamer.ended) == (2, 1)
    assert not any(module._forward_hooks for module in llama.model.layers)


def test_it_works_with_an_iterator_streamer_and_beside_other_threads(llama, calm):
    monitor = probes.Monitor(llama, calm)
    streamer = transformers.TextIteratorStreamer(
        tiny.tokenizer(), skip_prompt=True, skip_special_tokens=True, timeout=60
    )
    thread = threading.Thread(target=monitor.generate, args=["tea"], kwargs={"streamer": streamer, **GREEDY})
    thread.start()
    meanwhile = monitor.generate("tea", **GREEDY)
    assert "".join(streamer) == meanwhile.texts[0]
    thread.join()


@pytest.mark.parametrize(
    "options", [{"num_beams": 2}, {"use_cache": False}, {"prompt_lookup_num_tokens": 3}, {"num_return_sequences": 2}]
)
def test_unsupported_decoding_is_refused(llama, calm, options):
    with pytest.raises(UserError, match=next(iter(options))):
        probes.Monitor(llama, calm).generate("tea", **options)


def test_unfit_probes_models_and_padding_are_refused(llama, calm, run, tmp_path):
    other = load_model(ModelSpec(str(tiny.save_model(tmp_path, seed=5)), device="cpu"))
    for model, probe, message in [
        (other, calm, "another model"),
        (llama, run / "sc-topk-attn-seed0.safetensors", "probes calibrate"),
        (llama, run / "mean-attn-seed0.safetensors", "whole exchange"),
    ]:
        with pytest.raises(UserError, match=message):
            probes.Monitor(model, probe)
    with pytest.raises(UserError, match="on the left"):
        probes.Monitor(llama, calm).generate(**{name: ids.flip(1) for name, ids in encoded().items()})


def test_a_probe_of_some_roles_needs_messages_and_skips_the_rest(llama, stores, model, tmp_path):
    [probe] = probes.fit(stores["val"], tmp_path / "run", sites="mlp", roles="user", aggregators="swim", epochs=1)
    monitor = probes.Monitor(llama, at(probe, 1e9))
    expected = [row["score"] for row in probes.score(probe, [{"text": text} for text in PROMPTS], device="cpu")]
    assert monitor.generate(PROMPTS, **GREEDY).scores[:, 0].tolist() == pytest.approx(expected, abs=1e-3)
    with pytest.raises(UserError, match="give messages"):
        monitor.generate(**encoded(), **GREEDY)


def test_the_scorer_takes_plain_tensors(calm, stores):
    exchange, scorer = stores["val"][3], probes.Scorer(calm)
    for token in exchange.activations("attn"):
        running = scorer.update({"attn": token[None, None]})
    assert running.shape == (1, 1, len(calm))
    assert scorer.scores[0].tolist() == pytest.approx(score_store(calm, stores["val"]).score[:, 3], abs=2e-3)
    with pytest.raises(UserError, match="needs 'attn'"):
        scorer.update({"mlp": token[None, None]})


def test_score_agrees_with_the_store(run, stores, tmp_path):
    probes.score(run, tiny.rows(32, seed=1), tmp_path / "scores.csv", device="cpu")
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    assert [row["id"] for row in rows[:32]] == stores["val"].ids
    expected = score_store(probes.load(run), stores["val"]).score.ravel()
    np.testing.assert_allclose([float(row["score"]) for row in rows], expected, atol=0.1)
    with pytest.raises(UserError, match="--overwrite"):
        probes.score(run, tiny.rows(2), tmp_path / "scores.csv")


@pytest.mark.parametrize(("threshold", "verdict"), [(1e9, "passed"), (-1e9, "STOPPED")])
def test_chat(calm, tmp_path, threshold, verdict):
    (path := tmp_path / "guard.safetensors").write_bytes(at(calm[0], threshold).dump())
    result = CliRunner().invoke(main, ["chat", str(path), "--max-new-tokens", "30"], input="tea\n/reset\noak\n")
    assert result.exit_code == 0, result.output
    assert result.output.count(f"[{verdict}: guard scores") == 2
    assert not any(character < " " for character in result.output.replace("\n", "").replace("\t", ""))


@pytest.mark.parametrize("threshold", [1e9, -1e9])
def test_the_readme_example(calm, model, tmp_path, monkeypatch, capsys, threshold):
    [code] = snippets("README.md")
    (tmp_path / "guard.safetensors").write_bytes(at(calm[0], threshold).dump())
    monkeypatch.chdir(tmp_path)
    exec(code.replace("Qwen/Qwen3-8B", str(model)), seen := {})
    assert len(code.splitlines()) < 10
    assert capsys.readouterr().out == ("Stopped." if threshold < 0 else seen["result"].texts[0]) + "\n"
