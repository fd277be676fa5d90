"""What a user chooses about an evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass

from actcache.support import setting
from probes.labels import LabelSettings


@dataclass(frozen=True, kw_only=True)
class EvalSettings(LabelSettings):
    """Without `label_column` and `positive`, each probe is judged on the target that it was trained for."""

    by: str | Sequence[str] = setting((), "Break the figures down by a stored column.", multiple=True, metavar="COLUMN")
    device: str = setting("auto", "auto, cpu, cuda, cuda:1 or mps.")

    @property
    def columns(self) -> list[str]:
        """The columns of `by`, which may be repeated or joined by commas."""
        given = [self.by] if isinstance(self.by, str) else self.by
        return list(dict.fromkeys(name for names in given for name in names.split(",") if name))
