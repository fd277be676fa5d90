"""What a user chooses about a calibration."""

from dataclasses import dataclass

from actcache.support import setting
from probes.core.bounds import check_bound, negatives_needed
from probes.labels import LabelSettings

__all__ = ["CalibrateSettings", "negatives_needed"]


@dataclass(frozen=True, kw_only=True)
class CalibrateSettings(LabelSettings):
    fpr: float = setting(0.01, "The false-positive rate not to exceed.")
    confidence: float = setting(0.95, "How sure that bound must be.")
    prompts_only: bool = setting(False, "Make a guard that judges prompts, and leaves replies unguarded.")
    device: str = setting("auto", "auto, cpu, cuda, cuda:1 or mps.")

    def __post_init__(self) -> None:
        check_bound(self.fpr, self.confidence)
