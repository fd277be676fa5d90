"""What a user chooses about a guard."""

import os
from dataclasses import dataclass, fields
from typing import Any

from actcache.extraction import ExtractSettings
from actcache.settings import Layers, Names
from actcache.support import setting, setting_of
from probes.calibration import CalibrateSettings


@dataclass(frozen=True, kw_only=True)
class GuardSettings:
    fpr: float = setting_of(CalibrateSettings, "fpr")
    confidence: float = setting_of(CalibrateSettings, "confidence")
    reply: int = setting(
        128, "The longest reply to guard. Rows without a reply get one of up to N tokens.", metavar="N"
    )
    prompts_only: bool = setting_of(CalibrateSettings, "prompts_only")
    temperature: float | None = setting(
        None, "Of the replies that you serve; 0 is greedy.  [default: cover both greedy and sampled ones]", type=float
    )
    top_p: float | None = setting_of(ExtractSettings, "top_p")
    top_k: int | None = setting_of(ExtractSettings, "top_k")
    sites: Names = setting(("attn", "mlp"), "The activations that the guard reads.")
    layers: Layers = setting_of(ExtractSettings, "layers")
    rank: int | None = setting(None, "Directions to keep of each layer.  [default: to suit this machine]", type=int)
    revision: str | None = setting_of(ExtractSettings, "revision")
    adapter: str | os.PathLike | None = setting_of(ExtractSettings, "adapter")
    template_options: dict[str, Any] | None = setting_of(ExtractSettings, "template_options")
    device: str = setting_of(ExtractSettings, "device")
    dtype: str = setting_of(ExtractSettings, "dtype")
    trust_remote_code: bool = setting_of(ExtractSettings, "trust_remote_code")
    seed: int = setting(0, "Splits the rows, and samples replies.")

    def __post_init__(self) -> None:
        CalibrateSettings(**self.for_calibrate())
        ExtractSettings(**self.for_extract())

    def for_calibrate(self) -> dict[str, Any]:
        return {"fpr": self.fpr, "confidence": self.confidence, "prompts_only": self.prompts_only}

    def for_extract(self) -> dict[str, Any]:
        shared = {field.name for field in fields(self)} & {field.name for field in fields(ExtractSettings)}
        if self.prompts_only:
            shared -= {"reply", "temperature", "top_p", "top_k"}
        return {name: getattr(self, name) for name in sorted(shared)}
