"""What a user chooses about a guard."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, TypedDict

from actcache import UserError
from actcache.data import CONTEXT_TOKENS, Row
from actcache.extraction import ExtractSettings
from actcache.settings import ROLES, Layers, ModelSpec, Names, pick
from actcache.support import setting, setting_of
from probes.calibration import REPLY_TOKENS, CalibrateSettings
from probes.evaluation import EvalSettings
from probes.training import FitSettings

TRAINING_REPLY_TOKENS = 32  # enough to learn how the model's replies look; the threshold is set on whole ones


@dataclass(frozen=True, kw_only=True)
class GuardSettings:
    fpr: float = setting_of(CalibrateSettings, "fpr")
    confidence: float = setting_of(CalibrateSettings, "confidence")
    context_tokens: int = setting(
        CONTEXT_TOKENS, "Also place rows in benign conversations of up to N tokens; 0 places nothing.", metavar="N"
    )
    reply: int = setting(REPLY_TOKENS, "The longest reply to serve, and to set the threshold on.", metavar="N")
    prompts_only: bool = setting_of(CalibrateSettings, "prompts_only")
    temperature: float | None = setting_of(CalibrateSettings, "temperature")
    top_p: float | None = setting_of(CalibrateSettings, "top_p")
    top_k: int | None = setting_of(CalibrateSettings, "top_k")
    roles: Names | None = setting(
        None, "Whose tokens the guard reads.  [default: tool if the data marks only tools' results, and else all]"
    )
    categories: str | None = setting_of(FitSettings, "categories")
    by: str | Sequence[str] = setting_of(EvalSettings, "by")
    min_recall: float | None = setting_of(EvalSettings, "min_recall")
    sites: Names = setting(("attn", "mlp"), "The activations that the guard reads.")
    layers: Layers = setting_of(ExtractSettings, "layers")
    rank: int | None = setting(None, "Directions to keep of each layer.  [default: half, up to 256]", type=int)
    revision: str | None = setting_of(ExtractSettings, "revision")
    adapter: str | os.PathLike | None = setting_of(ExtractSettings, "adapter")
    template_options: dict[str, Any] | None = setting_of(ExtractSettings, "template_options")
    device: str = setting_of(ExtractSettings, "device")
    dtype: str = setting_of(ExtractSettings, "dtype")
    trust_remote_code: bool = setting_of(ExtractSettings, "trust_remote_code")
    seed: int = setting(0, "Splits and places the rows, and samples replies.")

    def __post_init__(self) -> None:
        if self.context_tokens < 0:
            raise UserError(f"--context-tokens must be 0 or more, not {self.context_tokens}.")
        if self.roles is not None:
            pick("role", self.roles, ROLES)
        CalibrateSettings(**self.for_calibrate())
        ExtractSettings(**self.for_extract(), **self.short_replies())
        EvalSettings(by=self.by, min_recall=self.min_recall)

    @property
    def read_roles(self) -> tuple[str, ...]:
        return pick("role", self.roles or ROLES, ROLES)

    @property
    def reads_replies(self) -> bool:
        return not self.prompts_only and "assistant" in self.read_roles

    def reads(self, row: Row) -> bool:
        """Whether the guard would read any of that row, once the model has answered it."""
        if self.reads_replies or "other" in self.read_roles:
            return True
        return any(message.role in self.read_roles for message in row.messages)

    @property
    def probe_device(self) -> str:
        return "auto" if self.device == "spread" else self.device

    def model_spec(self, model: str | os.PathLike) -> ModelSpec:
        adapter = os.fspath(self.adapter) if self.adapter else None
        return ModelSpec(os.fspath(model), self.revision, adapter, self.device, self.dtype, self.trust_remote_code)

    def for_calibrate(self) -> dict[str, Any]:
        return self._named({field.name for field in fields(self)} & {field.name for field in fields(CalibrateSettings)})

    def for_extract(self) -> dict[str, Any]:
        """Without replies, which only some rows get."""
        of_the_model = ["revision", "adapter", "template_options", "device", "dtype", "trust_remote_code"]
        return self._named({"sites", "layers", "rank", "seed", *of_the_model})

    def whole_replies(self) -> dict[str, Any]:
        return self._named({"reply", "temperature", "top_p", "top_k"}) if self.reads_replies else {}

    def short_replies(self) -> dict[str, Any]:
        return self.whole_replies() | {"reply": min(self.reply, TRAINING_REPLY_TOKENS)} if self.reads_replies else {}

    def _named(self, names: set[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in sorted(names)}


class GuardOptions(TypedDict, total=False):
    """The fields of `GuardSettings`, as keyword arguments."""

    fpr: float
    confidence: float
    context_tokens: int
    reply: int
    prompts_only: bool
    temperature: float | None
    top_p: float | None
    top_k: int | None
    roles: Names | None
    categories: str | None
    by: str | Sequence[str]
    min_recall: float | None
    sites: Names
    layers: Layers
    rank: int | None
    revision: str | None
    adapter: str | os.PathLike | None
    template_options: dict[str, Any] | None
    device: str
    dtype: str
    trust_remote_code: bool
    seed: int
