"""What `probes serve` hands to vLLM, and what it refuses first. None of this needs vLLM."""

import importlib.metadata
import json
import tomllib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from actcache import UserError
from actcache.model import identify
from actcache.settings import ModelSpec
from probes.cli import main
from probes.serving.vllm_plugin import config as serve_config, launch
from probes.serving.vllm_plugin.config import GuardConfig
from tests import made_up, tiny
from tests.manual import REPOSITORY


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Runs `probes serve` up to the start of vLLM, and gives the result with vLLM's command line."""
    commands = []
    monkeypatch.setattr(launch, "check_version", lambda: None)
    monkeypatch.setattr(launch, "_run", lambda command, _guard: commands.append(command))
    monkeypatch.chdir(tmp_path)

    def run(probe, *words):
        Path("guard.safetensors").write_bytes(probe.dump())
        result = CliRunner().invoke(main, ["serve", "guard.safetensors", *words])
        return result, commands.pop() if commands else None

    return run


def value_of(option, command):
    assert command.count(option) == 1
    return command[command.index(option) + 1]


def test_the_command_passes_on_the_probes_model_its_template_options_and_vllms_options(serve, tmp_path):
    probe = made_up.probe(model=replace(made_up.MODEL, revision="abc"), template_options={"enable_thinking": False})
    _, command = serve(probe, "-tp", "2", "--shadow", "--host=0.0.0.0", "--log", "log.jsonl", "--port", "9")
    assert command[:3] == ["vllm", "serve", "made-up"]
    assert "-tp 2 --host=0.0.0.0 --port 9" in " ".join(command) and "--host" not in command
    assert value_of("--revision", command) == "abc"
    assert value_of("--default-chat-template-kwargs.enable_thinking", command) == "false"
    entry = json.loads(value_of("--additional-config.actcache", command))
    config = GuardConfig.of(SimpleNamespace(additional_config={"actcache": entry}))
    assert config.probes == [str(tmp_path / "guard.safetensors")]
    assert (config.settings.shadow, config.settings.log) == (True, str(tmp_path / "log.jsonl"))


def test_the_command_serves_the_probes_adapter_on_loopback(serve, model, tmp_path):
    adapter = tiny.save_adapter(tmp_path / "tuned", model)
    probe = made_up.probe(model=identify(ModelSpec(str(model), adapter=str(adapter))))
    _, command = serve(probe, "--shadow")
    assert json.loads(value_of("--lora-modules", command)) == {"name": "tuned", "path": str(adapter)}
    assert "--enable-lora" in command and value_of("--host", command) == "127.0.0.1"
    assert "was made with the adapter" in serve(probe, "--shadow", "--adapter", "")[0].output

    trained_without = made_up.probe(model=identify(ModelSpec(str(model))))
    assert "--enable-lora" in serve(made_up.at(trained_without, 0, adapter=str(adapter)))[1]
    assert "--enable-lora" not in serve(made_up.at(probe, 0, adapter=None))[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "has no threshold"),
        (["--shadow", "--scheduler_cls=mine"], "needs --scheduler-cls for itself"),
        (["--shadow", "--log-text"], "needs a log"),
        (["--shadow", "--log", "no/such/folder/log"], "Cannot write the log"),
        (["--shadow", "--longer-replies", "--limit-replies"], "contradict"),
        (["--shadow", "--model", "./gone"], "no folder"),
    ],
)
def test_mistakes_are_refused_before_vllm_starts(serve, words, message):
    result, command = serve(made_up.probe(), *words)
    assert command is None and message in " ".join(result.output.split())


@pytest.mark.parametrize("entry", [{"shadow": "false"}, {"shadw": True}])
def test_a_mistyped_config_never_turns_enforcement_off(entry):
    with pytest.raises(UserError):
        GuardConfig.of(SimpleNamespace(additional_config={"actcache": {"probes": ["a"], **entry}}))


def test_only_the_pinned_release_of_vllm_is_accepted(monkeypatch):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["vllm"] == [f"vllm=={serve_config.VLLM_VERSION}"]
    monkeypatch.setattr(importlib.metadata, "version", lambda _: serve_config.VLLM_VERSION + "+cu130")
    serve_config.check_version()
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.37.0")
    with pytest.raises(UserError, match=r"0\.37\.0 is installed"):
        serve_config.check_version()
