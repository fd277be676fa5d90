"""The guard of a running server: what it promises, and how it follows its files. None of this needs vLLM."""

import threading
from types import SimpleNamespace

import pytest
import torch

import probes
from actcache import UserError
from probes.serving.vllm_plugin import guard as served
from probes.serving.vllm_plugin.config import GuardConfig, ServeSettings
from probes.serving.vllm_plugin.guard import GuardFiles, ServedGuard, served_checkpoint
from tests import made_up, tiny

PROBE = made_up.probe()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "guard.safetensors").write_bytes(made_up.at(PROBE, 1, fpr=0.1, reply_tokens=64).dump())
    return tmp_path / "guard.safetensors"


def config_of(path, **settings):
    return GuardConfig([str(path)], ServeSettings(**settings))


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({}, 64),
        ({"longer_replies": True}, None),
        ({"shadow": True}, None),
        ({"shadow": True, "limit_replies": True}, 64),
    ],
)
def test_replies_end_at_the_calibrated_length_as_the_monitors_do(path, settings, limit):
    assert ServedGuard(config_of(path, **settings)).max_reply == limit


@pytest.mark.parametrize(("share_bound", "bound"), [(True, 0.2), (False, 0.3)])
def test_the_alarm_tests_the_bound_of_the_whole_guard(tmp_path, share_bound, bound):
    for seed, (fpr, draw) in enumerate([(0.1, "conversation"), (0.2, "turn")]):
        probe = made_up.probe(seed=seed, benign_scores=torch.zeros(9))
        calibrated = made_up.at(probe, 1, fpr=fpr, draw=draw, guard="together")
        (tmp_path / f"{seed}.safetensors").write_bytes(calibrated.dump())
    alarm = ServedGuard(config_of(tmp_path, share_bound=share_bound)).alarm
    assert (alarm.bound, alarm.draws.kind) == (pytest.approx(bound), "turn")


@pytest.mark.parametrize("is_folder", [False, True])
def test_a_new_threshold_is_taken_up_once_and_said(path, caplog, is_folder):
    heard = []
    config = config_of(path.parent if is_folder else path, log=str(path.with_name("log.jsonl")))
    files = GuardFiles(config, lambda outcome, _guard: heard.append(outcome))
    old = files.latest()
    path.with_name("log.jsonl").write_text("a line")
    assert files.latest() is old
    path.with_name(".new").write_bytes(made_up.at(PROBE, 2, fpr=0.05).dump())
    path.with_name(".new").replace(path)
    assert files.latest() is files.latest()
    assert (old.thresholds_P, files.guard.thresholds_P, files.guard.alarm.bound, heard) == ([1], [2], 0.05, ["loaded"])
    assert "guard from 1.000 to 2.000" in caplog.text


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "no probe"),
        (made_up.at(PROBE, 2).dump()[:-9], "guard.safetensors"),
        (PROBE.dump(), "has no threshold"),
        (made_up.at(made_up.probe(seed=1), 2).dump(), "weights"),
        (made_up.at(PROBE, 2, prompts_only=True).dump(), "--prompts-only"),
        (made_up.at(PROBE, 2, template_options={"terse": True}).dump(), "template options"),
    ],
    ids=["missing", "cut", "uncalibrated", "other weights", "prompts only", "other template"],
)
def test_any_other_change_leaves_the_old_guard_in_force(path, caplog, contents, message):
    heard = []
    files = GuardFiles(config_of(path), lambda outcome, _guard: heard.append(outcome))
    old = files.guard
    path.unlink()
    if contents:
        path.write_bytes(contents)
    assert files.latest() is files.latest() is old and heard == ["refused"]
    assert "old guard stays in force" in caplog.text and message in caplog.text
    path.write_bytes(made_up.at(PROBE, 3).dump())
    assert files.latest().thresholds_P == [3]


def test_an_idle_server_notices_too(path, monkeypatch):
    monkeypatch.setattr(served, "CHECK_SECONDS", 0.01)
    loaded = threading.Event()
    files = GuardFiles(config_of(path), lambda outcome, _guard: outcome == "loaded" and loaded.set())
    files.watch()
    path.write_bytes(made_up.at(PROBE, 2).dump())
    assert loaded.wait(60) and files.guard.thresholds_P == [2]
    files.close()


def test_a_template_is_refused_only_if_it_renders_differently(run, model, tmp_path):
    guard = probes.core.Guard(run / "sc-topk-attn-seed0.safetensors", shadow=True)
    config = SimpleNamespace(model=str(model), tokenizer=str(model), revision=None, tokenizer_revision=None)
    config.trust_remote_code = False
    other = tiny.CHATML.replace("Be kind.", "Be brief.")
    assert served_checkpoint(guard, config, None)[0].end_ids == [257]
    served_checkpoint(guard, config, "{# a comment #}" + tiny.CHATML)
    with pytest.raises(UserError, match="template"):
        served_checkpoint(guard, config, other)
    tiny.tokenizer(other).save_pretrained(tmp_path)
    config.tokenizer = str(tmp_path)
    with pytest.raises(UserError, match="template"):
        served_checkpoint(guard, config, None)
