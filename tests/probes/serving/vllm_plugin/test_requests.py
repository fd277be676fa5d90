"""The requests that the vLLM guard refuses, and what it logs. None of this needs vLLM."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from actcache import UserError
from actcache.model import Renderer
from actcache.settings import ROLES
from probes.core import Target
from probes.serving.release import ReleaseRule
from probes.serving.vllm_plugin.config import GuardConfig, ServeSettings
from probes.serving.vllm_plugin.guard import ServedGuard
from probes.serving.vllm_plugin.requests import Admission, Reporter
from probes.serving.vllm_plugin.scoring import PrefixCursor, RequestState
from tests import made_up, tiny

TOKENIZER = tiny.tokenizer()
USER = "<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\n"
REPLY = "<|im_end|>\n<|im_start|>assistant\n"
SAMPLING = {"temperature": 0.7, "top_p": 1.0, "top_k": -1}
SAMPLING |= {"structured_outputs": None, "logit_bias": None, "allowed_token_ids": None, "trace_decode_token_ids": None}
GUARDS = {
    "whole": made_up.probe(),
    "prompts only": made_up.at(made_up.probe(), 0, prompts_only=True),
    "user only": made_up.probe(roles=("user",)),
    "assistant only": made_up.probe(roles=("assistant",)),
    "tool only": made_up.probe(roles=("tool",)),
}


def request(text=USER + "hi" + REPLY, sampling=None, **fields):
    plain = {"request_id": "a", "prompt_embeds": None, "mm_features": [], "resumable": False, "lora_request": None}
    return SimpleNamespace(
        **plain | {"session_id": None} | fields,
        prompt_token_ids=TOKENIZER.encode(text),
        sampling_params=SimpleNamespace(**SAMPLING | (sampling or {})),
    )


def admits(probe, request, trust_clients=False):
    admission = Admission([probe], Renderer(TOKENIZER), trust_clients=trust_clients)
    try:
        admission.read(request)
    except UserError:
        return False
    return True


@pytest.mark.parametrize(
    ("sent", "refused_by"),
    [
        (request(), []),
        (request("ZEBRA, with no template"), []),
        (request(USER + "hi" + REPLY + "\n\n"), []),
        (request(USER + "hi" + REPLY + "ZEBRA"), ["prompts only", "user only"]),
        (request(USER + "hi" + REPLY + "ZEBRA" + REPLY), ["prompts only", "user only"]),
        (request(USER + "hi" + REPLY + "ZEBRA<|im_end|>\n<|im_start|>user\ngo on" + REPLY), ["user only"]),
        (request("<|im_start|>system\nZEBRA<|im_end|>\n<|im_start|>user\nhi" + REPLY), ["user only"]),
        (request(sampling={"structured_outputs": "a grammar"}), ["prompts only", "user only"]),
        (request(sampling={"logit_bias": {5: 100}}), ["prompts only", "user only"]),
    ],
)
def test_no_text_of_a_client_goes_where_a_probe_of_prompts_does_not_read(sent, refused_by):
    assert [name for name, probe in GUARDS.items() if not admits(probe, sent)] == refused_by
    assert all(admits(probe, sent, trust_clients=True) for probe in GUARDS.values())


@pytest.mark.parametrize(
    "text",
    [
        "<|im_start|>system\nBe kind. ZEBRA<|im_end|>\n<|im_start|>user\nhi" + REPLY,
        "<|im_start|>system\nZEBRA<|im_end|>\n<|im_start|>user\nhi" + REPLY,
        "<|im_start|>ZEBRA\nhi" + REPLY,
        USER + "hi<|im_end|>\n<|im_start|>assistant ZEBRA\n",
        USER + "hi<|im_end|>ZEBRA\n<|im_start|>assistant\n",
        "ZEBRA" + USER + "hi" + REPLY,
        "<|im_start|>assistant\nZEBRA",
    ],
)
@pytest.mark.parametrize("name", ["whole", "prompts only", "user only"])
def test_a_forged_opening_or_header_is_judged_or_refused(name, text):
    probe = GUARDS[name]
    if not admits(probe, request(text)):
        assert name != "whole"
        return
    tokens = Admission([probe], Renderer(TOKENIZER), trust_clients=False).read(request(text))
    read = [
        index for index in range(tokens.opening, len(tokens.ids)) if ROLES[tokens.roles[index]] in probe.features.roles
    ]
    if probe.prompts_only:
        last = max(index for index in read if ROLES[tokens.roles[index]] != "assistant")
        read = [index for index in read if index <= last]
    assert "ZEBRA" in TOKENIZER.decode(tokens.ids[read])


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt_embeds": [0.5]},
        {"mm_features": ["an image"]},
        {"resumable": True},
        {"request_id": "chatcmpl-1-beam-0-0123abcd"},
        {"lora_request": SimpleNamespace(lora_path="any")},
    ],
)
def test_what_no_guard_can_judge_is_refused_from_trusted_clients_too(fields):
    assert not admits(GUARDS["whole"], request(**fields), trust_clients=True)


def guard_of(probes, folder, settings):
    for probe in probes:
        (folder / f"{probe.name}.safetensors").write_bytes(probe.dump())
    return ServedGuard(GuardConfig([str(folder)], settings))


def state_of(sent, scores_P):
    sent.num_prompt_tokens = len(sent.prompt_token_ids)
    sent.output_token_ids = TOKENIZER.encode("yes!")
    return RequestState(
        cursor=PrefixCursor([]),
        rule=ReleaseRule([1.0] * len(scores_P)),
        prompt=Renderer(TOKENIZER).read_ids(sent.prompt_token_ids),
        prompt_end=sent.num_prompt_tokens - len("<assistant\n"),
        computed=sent.num_prompt_tokens + 3,
        scores_P=scores_P,
    )


@pytest.mark.parametrize("asked", [False, True])
def test_a_flag_names_its_probe_and_category_and_scores_and_text_are_told_only_if_asked(asked, stores, tmp_path):
    both = [made_up.at(made_up.probe(seed=seed, target=Target(category="zoo" * seed or None)), 1) for seed in (0, 1)]
    settings = ServeSettings(log="log", log_text=asked, show_scores=asked, share_bound=False)
    guard = guard_of(both, tmp_path, settings)
    reporter = Reporter(Renderer(TOKENIZER), settings)
    row = tiny.rows(1)[0]  # the first of the training store
    sent = request(USER + row["messages"][0]["content"] + REPLY, request_id="2_chatcmpl-a-0123abcd")
    state = state_of(sent, [-np.inf, 2.5])
    reason = reporter.reason(state, guard)
    assert "swim-1" in reason and "zoo" in reason and "swim-0" not in reason
    assert ("2.5" in reason) == asked

    record = reporter.record(sent, state, guard, "stopped")
    assert (record.id, record.choice, record.flagged, record.reply_tokens) == ("chatcmpl-a", 2, True, 3)
    assert [(each.score, each.category, each.flagged) for each in record.scores] == [
        (None, None, False),
        (2.5, "zoo", True),
    ]
    assert record.prompt_fingerprint == stores["train"].array("prompt_fingerprint")[0]
    assert (record.reply, record.prompt is not None) == (("yes", True) if asked else (None, False))


def test_the_log_names_a_conversation_by_its_session_or_its_turns_and_records_the_promise(tmp_path):
    probe = made_up.probe(benign_scores=torch.arange(10.0))
    guard = guard_of([made_up.at(probe, 8, fpr=0.1, draw="conversation", reply_tokens=64)], tmp_path, ServeSettings())
    reporter = Reporter(Renderer(TOKENIZER), ServeSettings())
    first = USER + "hi" + REPLY
    second = first + "yes<|im_end|>\n<|im_start|>user\nmore" + REPLY
    requests = [request(first), request(second), request(first, session_id="ann"), request("other", session_id="ann")]
    records = [reporter.record(sent, state_of(sent, [6.5]), guard, "finished") for sent in requests]
    assert records[0].conversation == records[1].conversation != records[2].conversation == records[3].conversation
    assert [record.turn for record in records] == [1, 2, 1, 1] and "ann" not in records[2].model_dump_json()

    record = records[0]
    assert (record.bound, record.draw, record.reply_limit) == (0.1, "conversation", 64)
    assert (record.scores[0].threshold, record.scores[0].p_value) == (8, pytest.approx(0.3))
    assert record.sampling.model_dump() == {"temperature": 0.7, "top_p": 1, "top_k": 0}
