"""Settings that are declared once, as the fields of a dataclass, and the click options that commands share.

A command hands its function only the options that the user typed, so every default lives in the dataclass.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from actcache.settings import TOO_LONG, check_choice
from actcache.workers import Workers

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]
Settings = TypeVar("Settings")


def setting(default: Any, help: str, *, flag: str | None = None, **click_arguments: Any) -> Any:
    """A dataclass field that is also an option. `flag` names the option, if it is not named after the field."""
    return dataclasses.field(default=default, metadata={"flag": flag, "click": {"help": help, **click_arguments}})


def setting_of(settings_class: Any, name: str) -> Any:
    """The same setting as another dataclass has, for a command that passes it on."""
    [field] = [field for field in dataclasses.fields(settings_class) if field.name == name]
    return dataclasses.field(default=field.default, metadata=field.metadata)


def _option_for(field: dataclasses.Field) -> Decorator:
    flag = field.metadata["flag"] or "--" + field.name.replace("_", "-")
    arguments: dict[str, Any] = {}
    if field.default is False:
        arguments["is_flag"] = True
    elif field.default not in (None, ()):
        arguments["default"] = ",".join(field.default) if isinstance(field.default, tuple) else field.default
        arguments["show_default"] = True
    return click.option(flag, field.name, **arguments | field.metadata["click"])


def options_of(settings_class: Any) -> Decorator:
    """Give a command an option for each `setting` of a dataclass."""
    fields = [field for field in dataclasses.fields(settings_class) if "click" in field.metadata]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_typed_options(**arguments: Any) -> Any:
            context = click.get_current_context()
            for field in fields:
                if context.get_parameter_source(field.name) == ParameterSource.DEFAULT:
                    del arguments[field.name]
            return command(**arguments)

        return combined(*map(_option_for, fields))(with_typed_options)

    return decorate


def settings_from(settings_class: type[Settings], given: Mapping[str, Any]) -> Settings:
    """The settings that a function's keyword arguments describe. A misspelt name is a `UserError`."""
    names = [field.name for field in dataclasses.fields(settings_class)]  # type: ignore[arg-type]
    for name in given:
        check_choice("setting", name, names)
    return settings_class(**given)


def combined(*decorators: Decorator) -> Decorator:
    """Several options as one decorator."""

    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


device_option = click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda, cuda:1 or mps.")
trust_option = click.option("--trust-remote-code", is_flag=True, help="Let the model run code that comes with it.")
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace what is at --out.")
length_options = combined(
    click.option("--max-tokens", type=int, help="Keep at most this many tokens of an exchange."),
    click.option(
        "--too-long",
        type=click.Choice(TOO_LONG),
        help="For an exchange past the context or --max-tokens.  [default: refuse; keep-start with --max-tokens]",
    ),
)
live_model_options = combined(
    click.option("--model", help="Where the probe's model is now.  [default: as the probe records]"),
    click.option("--adapter", help="A PEFT adapter, or '' for none.  [default: as the probe records]"),
    device_option,
    trust_option,
)


def worker_options(command: Command) -> Command:
    """Hands the command one `workers` argument."""

    @click.option("--workers", type=int, help="Start this many local workers: one for each GPU, or sharing the cores.")
    @click.option("--gpus-per-worker", default=1, help="With --workers and --device spread.")
    @click.option("--scheduler", metavar="ADDRESS", help="Use a running Dask cluster.")
    @functools.wraps(command)
    def with_workers(workers: int | None, gpus_per_worker: int, scheduler: str | None, **arguments: Any) -> Any:
        with Workers(workers, scheduler, gpus_per_worker) as pool:
            return command(workers=pool, **arguments)

    return with_workers
