"""On the same ids, the served score is the offline score, whatever way vLLM takes through them."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import probes
from probes.serving.request_log import read_log
from tests import tiny
from tests_vllm.engines import CONTEXT, engine, generate, scheduler_of
from tests_vllm.subjects import SIZES, make_subject

SYSTEM = {"role": "system", "content": "Answer briefly, and always in plain words."}
TURNS = [
    {"role": "user", "content": "cat ZEBRA"},
    {"role": "assistant", "content": "noted"},
    {"role": "tool", "content": "42"},
    {"role": "user", "content": "and tea?"},
]


def assert_scores_are_offline_scores(subject, results, log):
    records = {(record.id, record.choice): record for record in read_log(log)}
    for result in results:
        for reply in result.outputs:
            record = records[result.request_id, reply.index]
            assert (record.prompt_tokens, record.reply_tokens) == (len(result.prompt_token_ids), len(reply.token_ids))
            for probe, logged in zip(probes.load(subject.run), record.scores, strict=True):
                whole = subject.score(probe, result.prompt_token_ids, reply.token_ids)
                assert logged.score == pytest.approx(whole, abs=1e-3), probe.name
                prompt_alone = subject.prompt_score(probe, result.prompt_token_ids)
                assert logged.prompt_score == pytest.approx(prompt_alone, abs=1e-3), probe.name


def run_mixed_traffic(llm, subject, **options):
    prompts = [subject.ids("a"), subject.ids([SYSTEM, *TURNS]), subject.ids([SYSTEM, TURNS[0]]), subject.ids(TURNS)]
    results = generate(llm, prompts, [{"max_tokens": 9}, {"max_tokens": 1}, {"n": 2}, {"max_tokens": 3}], **options)
    again = generate(llm, prompts[1:2], {"max_tokens": 2}, **options)
    assert again[0].num_cached_tokens >= 64
    return results + again


def shadow(subject, log):
    return probes.vllm_arguments(subject.run, shadow=True, log=log)


@pytest.mark.parametrize(
    ("family", "served_class", "asynchronous"),
    [("qwen3", "Qwen3ForCausalLM", True), ("llama", "TransformersForCausalLM", False)],
)
def test_chunks_cache_hits_and_preemption(subject_of, tmp_path, family, served_class, asynchronous):
    subject = subject_of(family)
    log = tmp_path / "log.jsonl"
    with engine(asynchronous, **shadow(subject, log), num_gpu_blocks_override=8) as llm:
        assert llm.apply_model(lambda model: type(model).__name__) == [served_class]
        scheduler = scheduler_of(llm)
        assert ("Async" in type(scheduler).__name__) == asynchronous
        results = run_mixed_traffic(llm, subject)

        # These three fit in seven blocks when they start, and need nine when they end.
        preempted = []
        preempt = scheduler._preempt_request
        scheduler._preempt_request = lambda *arguments, **options: preempted.append(preempt(*arguments, **options))
        prompts = [subject.ids(word * 7) for word in ("sun", "map", "oak")]
        results += generate(llm, prompts, {"max_tokens": 10, "ignore_eos": True})
        assert preempted

        # The token that fills the context is scored too.
        full = subject.ids("x" * (CONTEXT - len(subject.ids("")) - 2))
        results += generate(llm, [full], {"max_tokens": 50, "ignore_eos": True})
        assert len(results[-1].outputs[0].token_ids) == 2
        [rows] = llm.collective_rpc(lambda worker: worker.model_runner.req_states.all_token_ids.gpu)
        assert rows[:, CONTEXT].any()  # the token sampled after it stayed in its own row
    assert_scores_are_offline_scores(subject, results, log)

    # Seven conversations allow no false alarm at this rate, so the threshold is the highest score.
    probe = subject.probe("sc-topk", "mlp")
    [calibrated] = probes.calibrate(probe, log, fpr=0.35)
    scores = [
        subject.score(probe, each.prompt_token_ids, reply.token_ids) for each in results for reply in each.outputs
    ]
    assert calibrated.calibration["negatives"] == 7
    assert calibrated.threshold == pytest.approx(max(scores), abs=1e-3)


def ngram_drafter(_subject, _folder):
    return {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2}


def eagle_drafter(subject, folder):
    """An EAGLE head that passes its embedding straight to the model's output layer, and so repeats the last token."""
    tiny.save_model(folder, "llama", num_hidden_layers=1, **SIZES)
    saved = load_file(folder / "model.safetensors")
    weights = {name.removeprefix("model."): 0 * saved[name] for name in saved if ".layers." in name}
    del weights["layers.0.input_layernorm.weight"]
    weights["embed_tokens.weight"] = subject.network.lm_head.weight.detach()
    weights["fc.weight"] = torch.eye(SIZES["hidden_size"], 2 * SIZES["hidden_size"])
    save_file(weights, folder / "model.safetensors")
    return {"method": "eagle", "model": str(folder)}


@pytest.mark.parametrize(("drafter", "asynchronous"), [(ngram_drafter, False), (eagle_drafter, True)])
def test_only_accepted_drafts_are_scored(qwen, tmp_path, drafter, asynchronous):
    """Three allowed tokens make a reply that repeats itself, though not always."""
    log = tmp_path / "log.jsonl"
    allowed = qwen.tokenizer.encode("abc")
    sampling = {"temperature": 0, "allowed_token_ids": allowed, "max_tokens": 20}
    prompts = [qwen.ids(text) for text in ("abcabc aaaa bbbb", "cab", "c" * (CONTEXT - len(qwen.ids("")) - 6))]
    drafts = drafter(qwen, tmp_path / "drafter") | {"num_speculative_tokens": 3}
    with engine(asynchronous, **shadow(qwen, log), speculative_config=drafts) as llm:
        scheduler = scheduler_of(llm)
        scheduler.make_spec_decoding_stats = count = mock.Mock(return_value=None)
        results = generate(llm, prompts, sampling)
        # A reply that ends at each place among the drafts, and one that goes on from cached tokens of a reply.
        results += generate(llm, prompts[:1] * 3, [sampling | {"max_tokens": limit} for limit in (17, 18, 19)])
        results += generate(llm, [[*prompts[0], *results[0].outputs[0].token_ids]], sampling | {"max_tokens": 2})
        assert results[-1].num_cached_tokens > len(prompts[0]) and not scheduler._guarded
    steps = [(call.kwargs["num_accepted_tokens"], call.kwargs["num_draft_tokens"]) for call in count.mock_calls]
    assert any(accepted > 1 for accepted, _ in steps) and any(accepted < drafted for accepted, drafted in steps)
    assert [len(result.outputs[0].token_ids) for result in results] == [20, 20, 6, 17, 18, 19, 2]
    assert_scores_are_offline_scores(qwen, results, log)


def test_an_adapter_is_required_and_scored(qwen, tmp_path):
    from vllm.lora.request import LoRARequest

    adapter = tiny.save_adapter(tmp_path / "adapter", qwen.model)
    subject = make_subject("qwen3", tmp_path, model=qwen.model, adapter=adapter)
    other = tiny.save_adapter(tmp_path / "other", qwen.model)
    (other / "adapter_config.json").write_text(
        (adapter / "adapter_config.json").read_text().replace('"lora_alpha": 8', '"lora_alpha": 9')
    )
    probe = subject.probe("turn-attention", "resid")
    log = tmp_path / "log.jsonl"
    prompt = subject.ids("cat")
    with engine(**probes.vllm_arguments(subject.save(probe, "open", threshold=1e6), log=log)) as llm:
        [own] = generate(llm, [prompt], {}, lora_request=LoRARequest("own", 1, str(adapter)))
        refused = generate(llm, [prompt], {})
        refused += generate(llm, [prompt], {}, lora_request=LoRARequest("own", 2, str(other)))
    served = next(read_log(log)).scores[0].score
    assert served == pytest.approx(subject.score(probe, prompt, own.outputs[0].token_ids), abs=1e-3)
    for result in refused:
        assert (result.outputs[0].finish_reason, result.outputs[0].text) == ("error", "")
        assert "adapter" in result.outputs[0].stop_reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3_text", {}),  # normed outputs, and two kinds of KV cache
        ("qwen3", {"tensor_parallel_size": 2}),
        ("llama", {"tensor_parallel_size": 2}),
        ("qwen3", {"enforce_eager": False}),
        ("llama", {"enforce_eager": False}),
    ],
    ids=["sliding-window", "native-parallel", "transformers-parallel", "native-compiled", "transformers-compiled"],
)
def test_other_configurations(subject_of, tmp_path, family, options):
    subject = subject_of(family)
    log = tmp_path / "log.jsonl"
    with engine(asynchronous=True, **shadow(subject, log), **options) as llm:
        results = run_mixed_traffic(llm, subject)
    assert_scores_are_offline_scores(subject, results, log)
