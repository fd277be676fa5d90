"""Starting vLLM with a guard: its own server, or its `LLM` class."""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from actcache import UserError
from actcache.model import adapter_folder
from actcache.support import log, settings_from
from probes.core import Guard
from probes.serving.judge import judge_of
from probes.serving.request_log import RequestLog
from probes.serving.vllm_plugin.config import (
    KEY,
    MIDDLEWARE,
    REFUSAL_FILE,
    SCHEDULER,
    TEMPLATE_KEY,
    WORKER,
    GuardConfig,
    ServeSettings,
    check_config,
    check_version,
)
from probes.serving.vllm_plugin.guard import ServedGuard, served_checkpoint
from probes.serving.vllm_plugin.requests import is_own_adapter

Paths = str | os.PathLike | Sequence[str | os.PathLike]

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values of vLLM's --max-lora-rank
TEMPLATE_OPTIONS = "--default-chat-template-kwargs"
OUR_OPTIONS = ("--worker-cls", "--scheduler-cls", "--additional-config")


def vllm_arguments(probes: Paths, *, model: str | os.PathLike | None = None, **settings: Any) -> dict[str, Any]:
    """The keyword arguments that make a guarded `vllm.LLM`. `settings` are the fields of `ServeSettings`."""
    config = _config(probes, settings)
    return _engine_arguments(config, ServedGuard(config), model)


def serve(
    probes: Paths,
    vllm_options: Sequence[str] = (),
    *,
    model: str | os.PathLike | None = None,
    adapter: str | os.PathLike | None = None,
    **settings: Any,
) -> None:
    """Run `vllm serve` for the probes' model and adapter, with the guard, until it is stopped.

    `vllm_options` are words of its command line, and `settings` are the fields of `ServeSettings`.
    """
    config = _config(probes, settings)
    guard = ServedGuard(config)
    command = server_command(config, guard, vllm_options, model=model, adapter=adapter)
    # A bad path, policy or address is refused before the model loads.
    if config.settings.log:
        RequestLog(config.settings.log)
    judge_of(config.settings, config.settings.shadow)
    _announce(guard)
    _run(command, guard)


def server_command(
    config: GuardConfig,
    guard: Guard,
    vllm_options: Sequence[str],
    model: str | os.PathLike | None = None,
    adapter: str | os.PathLike | None = None,
) -> list[str]:
    """The command line of `vllm serve`."""
    given = {_option_in(word) for word in vllm_options}
    for option in OUR_OPTIONS:
        if option in given:
            raise UserError(
                f"The guard needs {option} for itself. Leave it out; other entries of the additional config can be "
                "given as --additional-config.NAME VALUE."
            )
    arguments = _engine_arguments(config, guard, model)
    defaults = {"--host": "127.0.0.1"}
    if "revision" in arguments:
        defaults["--revision"] = arguments["revision"]
    # Dotted, so that vLLM merges them with any that the operator gives in that form.
    for name, value in guard.template_options.items():
        defaults[f"{TEMPLATE_OPTIONS}.{name}"] = json.dumps(value)
    if guard.template_options and TEMPLATE_OPTIONS in given:
        raise UserError(f"The probe sets some template options. Give yours as {TEMPLATE_OPTIONS}.NAME VALUE.")
    defaults |= _adapter_options(guard, adapter)

    command = ["vllm", "serve", arguments["model"]]
    for option, value in defaults.items():
        if option not in given:
            command += [option, value]
    if arguments.get("enable_lora"):
        command.append("--enable-lora")
    command += vllm_options
    command += ["--worker-cls", WORKER, "--scheduler-cls", SCHEDULER, "--middleware", MIDDLEWARE]
    return [*command, f"--additional-config.{KEY}", json.dumps(config.entry())]


def _option_in(word: str) -> str:
    """The option that a word of a command line names, as vLLM reads it: `--a_b.c_d=1` is `--a-b.c_d`."""
    option, dot, key = word.partition("=")[0].partition(".")
    return option.replace("_", "-") + dot + key


def _config(probes: Paths, settings: dict[str, Any]) -> GuardConfig:
    """With absolute paths, which mean the same in each of vLLM's processes."""
    check_version()
    paths = [probes] if isinstance(probes, str | os.PathLike) else probes
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UserError("vLLM's processes read the probes from their files. Give paths.")
    chosen = settings_from(ServeSettings, settings)
    log_path = chosen.log and _absolute(chosen.log)
    chosen = replace(chosen, log=log_path, policy=chosen.policy and _absolute(chosen.policy))
    return GuardConfig(probes=[_absolute(path) for path in paths], settings=chosen)


def _absolute(path: str | os.PathLike) -> str:
    return str(Path(path).expanduser().absolute())


def _engine_arguments(config: GuardConfig, guard: Guard, model: str | os.PathLike | None) -> dict[str, Any]:
    recorded = guard.probes[0].model
    name = recorded.name if model is None else os.fspath(model)
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise UserError(f"There is no folder {name}. Say where the probe's model is with --model.")
    arguments: dict[str, Any] = {
        "model": name,
        "worker_cls": WORKER,
        "scheduler_cls": SCHEDULER,
        "additional_config": {KEY: config.entry()},
    }
    if name == recorded.name and recorded.revision:
        arguments["revision"] = recorded.revision
    if guard.probes[0].adapter_name:
        arguments["enable_lora"] = True
    return arguments


def _adapter_options(guard: Guard, adapter: str | os.PathLike | None) -> dict[str, str]:
    probe = guard.probes[0]
    name = probe.adapter_name if adapter is None else os.fspath(adapter)
    if not is_own_adapter(probe, name):
        needed = f"the adapter {probe.adapter_name}" if probe.adapter_name else "no adapter"
        raise UserError(f"{probe.name} was made with {needed}. Serve the same, or calibrate it on a store of this one.")
    if not name:
        return {}
    folder = adapter_folder(name)
    described = json.loads((folder / "adapter_config.json").read_bytes())
    rank = max([described.get("r", 1), *(described.get("rank_pattern") or {}).values()])
    served_name = Path(name).name if Path(name).expanduser().is_dir() else name
    log.info(f"Clients must ask for the model '{served_name}', which is the probe's adapter.")
    return {
        "--lora-modules": json.dumps({"name": served_name, "path": str(folder)}),
        "--max-lora-rank": str(next((allowed for allowed in LORA_RANKS if allowed >= rank), rank)),
    }


def _announce(guard: ServedGuard) -> None:
    if guard.shadow:
        log.warning("Shadow mode: every request is scored, and none is stopped.")
        return
    for probe in guard.probes:
        if probe.prompts_only:
            log.warning(f"{probe.name} judges prompts only. It leaves replies unguarded.")
    if guard.reply_limit is None:
        return
    covered = f"The bound on false alarms covers replies of up to {guard.reply_limit:,} tokens"
    if guard.max_reply is None:
        log.warning(f"{covered}. Longer ones are guarded too, but may be stopped more often.")
    else:
        log.warning(f"{covered}, so replies end there. Calibrate on longer ones, or pass --longer-replies.")


def _run(command: list[str], guard: Guard) -> None:
    with tempfile.TemporaryDirectory(prefix="actcache-serve-") as folder:
        refusal = Path(folder, "refusal.txt")
        os.environ[REFUSAL_FILE] = str(refusal)
        os.environ.setdefault("PROMETHEUS_MULTIPROC_DIR", folder)
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ["VLLM_USE_RUST_FRONTEND"] = "0"  # that one runs no middleware, and shows none of our metrics
        from vllm.entrypoints.cli.main import main  # only now, since it reads those variables as it loads

        sys.argv = _checked(command, guard)
        try:
            main()
        except Exception:
            if refusal.exists():
                raise UserError(refusal.read_text(encoding="utf-8")) from None
            raise


def _checked(command: list[str], guard: Guard) -> list[str]:
    """Read the command as vLLM will, and refuse what the guard cannot follow before any engine starts."""
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="vllm")
    ServeSubcommand().subparser_init(parser.add_subparsers())
    arguments = parser.parse_args(command[1:])
    arguments.model = arguments.model_tag
    vllm_config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config(headless=arguments.headless)
    check_config(vllm_config)
    template = served_template(arguments, vllm_config.model_config)
    served_checkpoint(guard, vllm_config.model_config, template, arguments.default_chat_template_kwargs)
    if arguments.chat_template:
        return [*command, f"--additional-config.{TEMPLATE_KEY}", json.dumps(template)]
    return command


def served_template(arguments: Any, model_config: Any) -> str | None:
    """The one that vLLM's server will render with, which may be one of vLLM's own."""
    from vllm.renderers.chat_utils import load_chat_template
    from vllm.renderers.hf import resolve_chat_template
    from vllm.tokenizers import cached_tokenizer_from_config

    tokenizer = cached_tokenizer_from_config(model_config)
    return resolve_chat_template(
        tokenizer, load_chat_template(arguments.chat_template), None, model_config=model_config
    )
