"""What a user chooses about an extraction."""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from actcache.errors import UserError

SITES = ("attn", "mlp", "resid")
ROLES = ("system", "user", "assistant", "tool", "other")
DTYPES = ("auto", "bfloat16", "float32")
TOO_LONG = ("refuse", "keep-start", "keep-end")

Names = str | Sequence[str]
Layers = str | int | Sequence[int]


@dataclass(frozen=True)
class ModelSpec:
    """Which model to load, and how."""

    name: str  # hub name or folder
    revision: str | None = None  # branch, tag or commit of a hub model
    adapter: str | None = None  # PEFT adapter, by hub name or folder
    device: str = "auto"  # auto, spread (over all GPUs), or a torch device
    dtype: str = "auto"
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        check_choice("dtype", self.dtype, DTYPES)


@dataclass(frozen=True)
class LengthLimit:
    """What to do with an exchange that is longer than `max_tokens` or the model's context."""

    max_tokens: int | None = None
    too_long: str | None = None  # None: keep-start if max_tokens is given, else refuse

    def __post_init__(self) -> None:
        if self.too_long is None:
            object.__setattr__(self, "too_long", "keep-start" if self.max_tokens else "refuse")
        check_choice("--too-long value", str(self.too_long), TOO_LONG)
        check_positive(max_tokens=self.max_tokens)


def check_choice(what: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        close = difflib.get_close_matches(str(value), list(choices), 1)
        hint = f" Did you mean '{close[0]}'?" if close else ""
        raise UserError(f"Unknown {what} '{value}'.{hint} Choose from: {', '.join(choices)}.")


def check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < float("inf"):
            raise UserError(f"{name} must be above 0, not {value}.")


def pick(what: str, names: Names, choices: Collection[str]) -> tuple[str, ...]:
    """The named choices, once each and in their own order. A string is a comma-separated list."""
    names = [name.strip() for name in names.split(",")] if isinstance(names, str) else names
    for name in names or [""]:
        check_choice(what, name, choices)
    return tuple(choice for choice in choices if choice in names)


def pick_layers(layers: Layers, available: Sequence[int]) -> tuple[int, ...]:
    """Resolve `all`, `12`, `0,4,8`, `10-20` (inclusive) or a list of numbers."""
    if layers == "all":
        return tuple(available)
    chosen: set[int] = set()
    text = str(layers) if isinstance(layers, str | int) else ",".join(map(str, layers))
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", item)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise UserError(f"Cannot read the layers '{layers}'. Write all, 12, 0,4,8 or 10-20.")
        chosen.update(span)
    missing = chosen - set(available)
    if missing:
        raise UserError(f"There is no layer {layers_text(missing)}. Choose from: {layers_text(available)}.")
    return tuple(sorted(chosen))


def layers_text(layers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for layer in sorted(layers):
        if runs and layer == runs[-1][-1] + 1:
            runs[-1].append(layer)
        else:
            runs.append([layer])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
