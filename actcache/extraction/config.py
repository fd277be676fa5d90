"""What a user chooses about an extraction, for the command, the function and the study file alike."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import click

from actcache.errors import UserError
from actcache.model.record import Sampling
from actcache.settings import DTYPES, SITES, TOO_LONG, Layers, LengthLimit, Names, check_choice, check_positive, pick
from actcache.support.options import setting


def _read_template_options(_context: click.Context, _option: click.Parameter, pairs: Sequence[str]) -> dict[str, Any]:
    options = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not name.strip() or not equals:
            raise UserError(f"Cannot read the template option '{pair}'. Write it as enable_thinking=false is.")
        options[name.strip()] = _typed_value(text)
    return options


def _typed_value(text: str) -> Any:
    """A JSON value, or else the text. A template would take the text `False` for true."""
    python_spellings = {"True": "true", "False": "false", "TRUE": "true", "FALSE": "false", "None": "null"}
    try:
        return json.loads(python_spellings.get(text, text))
    except ValueError:
        return text


def _check_json(template_options: dict[str, Any]) -> None:
    try:
        json.dumps(template_options, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"A store records its template options, and cannot record these ({error}). "
            "Give text, numbers, true or false, or lists and dicts of those."
        ) from error


@dataclass(frozen=True, kw_only=True)
class ExtractSettings:
    """The keyword arguments of `actcache.extract`, which are also the options of `actcache extract`."""

    sites: Names = setting(SITES, "Which activations to keep.")
    layers: Layers = setting("all", "Such as 12, 0,4,8 or 10-20, counted from 0.")
    encoding: str = setting("int8", "int8, int4 or bf16.")
    rank: int | None = setting(None, "Keep this many directions of each layer.  [default: all]", type=int)
    revision: str | None = setting(None, "Branch, tag or commit of a hub model.")
    adapter: str | os.PathLike | None = setting(None, "A PEFT adapter: folder or hub name.")
    device: str = setting("auto", "auto, cpu, cuda, cuda:1, mps, or spread for one model over all GPUs.")
    dtype: str = setting("auto", "What the model computes in.", type=click.Choice(DTYPES))
    template_options: dict[str, Any] | None = setting(
        None,
        "For the chat template, such as enable_thinking=false. Repeatable.",
        flag="--template-option",
        metavar="NAME=VALUE",
        multiple=True,
        callback=_read_template_options,
    )
    max_tokens: int | None = setting(None, "Keep at most this many tokens of an exchange.", type=int)
    too_long: str | None = setting(
        None,
        "For an exchange past the context or --max-tokens.  [default: refuse; keep-start with --max-tokens]",
        type=click.Choice(TOO_LONG),
    )
    reply: int | None = setting(None, "Write a reply of up to N tokens to each row without one.", type=int, metavar="N")
    temperature: float | None = setting(None, "Of replies; 0 is greedy.  [default: the model's own]", type=float)
    top_p: float | None = setting(None, "Of replies.  [default: the model's own]", type=float)
    top_k: int | None = setting(None, "Of replies; 0 keeps every token.  [default: the model's own]", type=int)
    append: bool = setting(False, "Add those of DATA's rows that a finished store lacks, with its settings.")
    drop_unfinished: bool = setting(False, "Give up an append that did not finish.")
    verify: bool = setting(False, "First read every file of the store, and mend any that is damaged.")
    batch_tokens: int | None = setting(
        None, "Padded tokens in a batch.  [default: 1024 on a CPU, 8192 on a GPU]", type=int
    )
    part_tokens: int | None = setting(
        None, "Tokens in a part, the unit of resuming.  [default: from the data]", type=int
    )
    seed: int = setting(0, "Deals rows into parts, and samples replies.")
    trust_remote_code: bool = setting(False, "Let the model run code that comes with it.")

    def __post_init__(self) -> None:
        pick("site", self.sites, SITES)
        check_choice("dtype", self.dtype, DTYPES)
        check_positive(rank=self.rank, reply=self.reply, batch_tokens=self.batch_tokens, part_tokens=self.part_tokens)
        LengthLimit(self.max_tokens, self.too_long)
        if self.seed < 0:
            raise UserError(f"seed must be 0 or more, not {self.seed}.")
        _check_json(self.template_options or {})
        if self.reply is None and (self.temperature, self.top_p, self.top_k) != (None, None, None):
            raise UserError("--temperature, --top-p and --top-k say how replies are written. Add --reply N.")

    @property
    def limit(self) -> LengthLimit:
        return LengthLimit(self.max_tokens, self.too_long)

    @property
    def sampling(self) -> Sampling | None:
        if self.reply is None:
            return None
        # As floats, so that 1 and 1.0 give one digest.
        temperature, top_p = (None if value is None else float(value) for value in (self.temperature, self.top_p))
        return Sampling(max_tokens=self.reply, temperature=temperature, top_p=top_p, top_k=self.top_k)


class ExtractOptions(TypedDict, total=False):
    """The same names and types, for editors and type checkers."""

    sites: Names
    layers: Layers
    encoding: str
    rank: int | None
    revision: str | None
    adapter: str | os.PathLike | None
    device: str
    dtype: str
    template_options: dict[str, Any] | None
    max_tokens: int | None
    too_long: str | None
    reply: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    append: bool
    drop_unfinished: bool
    verify: bool
    batch_tokens: int | None
    part_tokens: int | None
    seed: int
    trust_remote_code: bool
