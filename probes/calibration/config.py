"""What a user chooses about a calibration."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from actcache import UserError
from actcache.extraction import ExtractSettings
from actcache.settings import check_positive
from actcache.support import setting, setting_of
from probes.core.bounds import allowed_alarms, check_bound, negatives_needed
from probes.labels import LabelSettings

__all__ = ["REPLY_TOKENS", "CalibrateOptions", "CalibrateSettings", "allowed_alarms", "negatives_needed"]

REPLY_TOKENS = 1024


@dataclass(frozen=True, kw_only=True)
class CalibrateSettings(LabelSettings):
    fpr: float = setting(0.01, "The false-positive rate not to exceed.")
    confidence: float = setting(0.95, "How sure that bound must be.")
    prompts_only: bool = setting(False, "Make a guard that judges prompts, and leaves replies unguarded.")
    reply: int | None = setting(
        None, f"The longest reply to serve.  [default: the stores' --reply, or {REPLY_TOKENS:,}]", type=int, metavar="N"
    )
    temperature: float | None = setting(
        None, "Of the replies that you serve; 0 is greedy.  [default: cover both greedy and sampled ones]", type=float
    )
    top_p: float | None = setting_of(ExtractSettings, "top_p")
    top_k: int | None = setting_of(ExtractSettings, "top_k")
    own_replies: bool = setting(False, "This model wrote the rows' replies as you serve it, so it need write no more.")
    cache: str | os.PathLike | None = setting(
        None, "Keep the replies that the model writes here, for another run.", metavar="DIR"
    )
    seed: int = setting(0, "Samples replies.")
    model: str | os.PathLike | None = setting(None, "Where the stores' model is now.  [default: as they record]")
    trust_remote_code: bool = setting_of(ExtractSettings, "trust_remote_code")
    device: str = setting_of(ExtractSettings, "device")

    def __post_init__(self) -> None:
        check_bound(self.fpr, self.confidence)
        check_positive(reply=self.reply)
        if self.own_replies and (self.reply, self.temperature, self.top_p, self.top_k) != (None, None, None, None):
            raise UserError("With --own-replies no reply is written. Leave out --reply and the sampling options.")


class CalibrateOptions(TypedDict, total=False):
    """The fields of `CalibrateSettings`, as keyword arguments."""

    label_column: str | None
    positive: str | int | Sequence[str | int]
    fpr: float
    confidence: float
    prompts_only: bool
    reply: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    own_replies: bool
    cache: str | os.PathLike | None
    seed: int
    model: str | os.PathLike | None
    trust_remote_code: bool
    device: str
