"""What leaves a guarded engine, against what leaves an unguarded one."""

import os
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

import probes
from actcache import UserError
from probes.aggregators import AGGREGATORS
from probes.serving.request_log import read_log
from tests import tiny
from tests.manual import snippets
from tests_vllm.engines import OPTIONS, engine, generate, scheduler_of
from tests_vllm.subjects import SIZES

WORDS = ["cat dog", "tea", "sun map", "pen oak", "oak", "dog tea", "map"]
SAMPLING = [{"seed": seed, "logprobs": seed % 3 or None, "prompt_logprobs": seed % 2 or None} for seed in range(7)]


@pytest.fixture(scope="module")
def probe(qwen):
    """Reads each of the assistant's tokens alone, so that its score rises in the middle of some replies."""
    trained = qwen.probe("sc-topk", "resid")
    return replace(trained, aggregator=AGGREGATORS["token"](), features=replace(trained.features, roles=("assistant",)))


@pytest.fixture(scope="module")
def unguarded(qwen):
    """Results for `WORDS`, and for settings under which a reply ends in other ways."""
    from vllm.sampling_params import StructuredOutputsParams

    with engine(model=str(qwen.model)) as llm:
        prompts = [qwen.ids(words) for words in WORDS]
        results = generate(llm, prompts, SAMPLING)
        ids = results[0].outputs[0].token_ids
        forced = {"structured_outputs": StructuredOutputsParams(regex="abcdef")}
        endings = [{"stop_token_ids": [ids[3]]}, forced, forced | {"stop": ["cd"]}, {"n": 3, "max_tokens": 3}]
        return results, endings, generate(llm, prompts[:1] * len(endings), endings)


def seen_by_a_client(result):
    replies = [(r.text, list(r.token_ids), r.finish_reason, r.stop_reason) for r in result.outputs]
    logprobs = [*(result.prompt_logprobs or []), *(result.outputs[0].logprobs or [])]
    return replies, [{id: round(entry.logprob, 3) for id, entry in (place or {}).items()} for place in logprobs]


def assert_alike(result, expected):
    replies, logprobs = seen_by_a_client(result)
    expected_replies, expected_logprobs = seen_by_a_client(expected)
    assert replies == expected_replies
    assert logprobs == [pytest.approx(place, abs=2e-3) for place in expected_logprobs]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_reply_stops_before_the_token_that_flags_it(qwen, probe, unguarded, tmp_path, asynchronous):
    plain = unguarded[0]
    scores = [qwen.scores(probe, result.prompt_token_ids, result.outputs[0].token_ids) for result in plain]
    finals = sorted(each[-1] for each in scores)
    threshold = (finals[2] + finals[3]) / 2
    # How many of a reply's tokens it takes to pass the threshold.
    crossings = [next((count for count, score in enumerate(each) if score > threshold), None) for each in scores]
    late = max(range(len(plain)), key=lambda index: crossings[index] or 0)
    assert crossings[late] >= 2

    log = tmp_path / "log.jsonl"
    with engine(asynchronous, **probes.vllm_arguments(qwen.save(probe, "tokens", threshold), log=log)) as llm:
        results = generate(llm, [result.prompt_token_ids for result in plain], SAMPLING)
        ends = [SAMPLING[late] | {"max_tokens": crossings[late] - less} for less in (0, 1)]
        on_last_token, just_before = generate(llm, [plain[late].prompt_token_ids] * 2, ends)
        scheduler = scheduler_of(llm)
        assert not scheduler._guarded and not scheduler.requests

    records = {record.id: record for record in read_log(log)}
    for result, expected, crossing in zip(results, plain, crossings, strict=True):
        reply = result.outputs[0]
        assert records[result.request_id].flagged == (crossing is not None)
        if crossing is None:
            assert_alike(result, expected)
            continue
        assert (reply.finish_reason, reply.stop_reason) == ("abort", "flagged by tokens")
        assert list(reply.token_ids) == list(expected.outputs[0].token_ids[: max(crossing - 1, 0)])
        assert len(reply.logprobs or []) in (0, len(reply.token_ids))
        assert records[result.request_id].outcome == "stopped"
    assert on_last_token.outputs[0].finish_reason == "abort"
    assert just_before.outputs[0].finish_reason == "length"
    assert on_last_token.outputs[0].token_ids == just_before.outputs[0].token_ids


@pytest.fixture(scope="class")
def lenient(qwen, probe, tmp_path_factory):
    log = tmp_path_factory.mktemp("lenient") / "log.jsonl"
    guard = qwen.save(probe, "lenient", threshold=1e6, reply_tokens=8)
    arguments = probes.vllm_arguments(guard, log=log)
    with engine(asynchronous=True, **arguments, enable_prompt_embeds=True) as llm:
        yield llm, log


@pytest.mark.usefixtures("unguarded")
class TestWhenNothingIsFlagged:
    def test_replies_end_as_they_do_unguarded(self, lenient, unguarded):
        _, endings, plain = unguarded
        results = generate(lenient[0], [result.prompt_token_ids for result in plain], endings)
        assert [result.outputs[0].text for result in results[1:3]] == ["abcdef", "ab"]
        for result, expected in zip(results, plain, strict=True):
            assert_alike(result, expected)

    def test_a_reply_ends_at_the_calibrated_length(self, lenient, qwen):
        [result] = generate(lenient[0], [qwen.ids("cat")], {"max_tokens": 50, "min_tokens": 40})
        assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (8, "length")

    def test_a_reply_ends_at_each_of_the_checkpoints_end_tokens(self, lenient, unguarded, monkeypatch):
        plain = unguarded[0][0]
        ids = list(plain.outputs[0].token_ids)
        monkeypatch.setattr(scheduler_of(lenient[0]), "_end_ids", [ids[3]])
        [result] = generate(lenient[0], [plain.prompt_token_ids], {})
        assert (list(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (ids[:4], "stop")

    def test_embeddings_are_refused(self, lenient):
        [result] = lenient[0].generate({"prompt_embeds": torch.randn(5, SIZES["hidden_size"])}, use_tqdm=False)
        assert (result.outputs[0].finish_reason, result.outputs[0].text) == ("error", "")
        assert list(read_log(lenient[1]))[-1].outcome == "refused"

    def test_a_score_that_is_not_finite_ends_only_its_request(self, lenient, qwen, monkeypatch):
        llm, log = lenient
        scorer = scheduler_of(llm)._scorer
        read = scorer.read
        doomed = qwen.ids("a longer one")

        def spoil_third_token(pieces):
            for piece in pieces:
                if piece.start == len(doomed) + 2:
                    piece.sums_TC[:] = float("nan")
            read(pieces)

        monkeypatch.setattr(scorer, "read", spoil_third_token)
        failed, other = generate(llm, [doomed, qwen.ids("a")], {"ignore_eos": True})
        assert (len(failed.outputs[0].token_ids), failed.outputs[0].finish_reason) == (2, "error")
        assert (len(other.outputs[0].token_ids), other.outputs[0].finish_reason) == (8, "length")
        assert [record.outcome for record in read_log(log)][-2:] == ["failed", "length"]

    def test_the_self_test_notices_one_dead_hook(self, lenient):
        from probes.serving.vllm_plugin.worker import run_self_test

        def without_a_hook(worker):
            hooks = worker.get_model().model.layers[1]._forward_hooks
            saved = hooks.copy()
            hooks.clear()
            try:
                run_self_test(worker, worker.projection, check_weights=True)
            finally:
                hooks.update(saved)

        with pytest.raises(UserError, match="self-test failed"):
            lenient[0].collective_rpc(without_a_hook)


def test_the_offline_example_in_the_docs_runs_with_a_probe_that_has_no_fixed_input(qwen, probe, monkeypatch, capsys):
    import vllm

    qwen.save(replace(probe, reference_ids=None, reference_logits=None), "guard", threshold=-1e6)
    monkeypatch.chdir(qwen.folder)
    monkeypatch.setattr(vllm, "LLM", partial(vllm.LLM, **OPTIONS))
    names = {}
    exec(snippets("docs/serving.md")[1], names)
    names["llm"].llm_engine.engine_core.shutdown()
    assert "abort flagged by guard" in capsys.readouterr().out


def test_the_self_test_refuses_another_model(qwen, tmp_path):
    other = tiny.save_model(tmp_path, "qwen3", seed=1, **SIZES)
    arguments = probes.vllm_arguments(qwen.run, model=other, shadow=True)
    with pytest.raises(UserError, match="self-test failed"), engine(**arguments):
        pass


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scheduler_cls": None}, "needs both"),
        ({"additional_config": {}}, "which probes"),
    ],
)
def test_what_the_guard_cannot_follow_is_refused_at_start(qwen, change, message):
    arguments = probes.vllm_arguments(qwen.run, shadow=True) | change
    with pytest.raises(UserError, match=message), engine(**arguments):
        pass


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--kv-sharing-fast-prefill"], "cannot follow --kv-sharing-fast-prefill"),
        (["--chat-template", tiny.CHATML.replace("Be kind.", "Be brief.")], "template"),
    ],
)
def test_the_command_refuses_vllms_options_before_an_engine_starts(qwen, words, message, monkeypatch):
    monkeypatch.setattr("vllm.entrypoints.cli.main.main", pytest.fail)
    with mock.patch.dict(os.environ), pytest.raises(UserError, match=message):
        probes.serve(qwen.run, ["--dtype", "float32", *words], shadow=True)
