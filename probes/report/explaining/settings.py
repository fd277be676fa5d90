"""What a user chooses about the page."""

from collections.abc import Sequence
from dataclasses import dataclass

from actcache.settings import check_positive
from actcache.support import setting
from probes.labels import LabelSettings


@dataclass(frozen=True, kw_only=True)
class ExplainSettings(LabelSettings):
    ids: str | Sequence[str] = setting(
        (), "Show this exchange.  [default: the worst mistakes and clearest cases]", flag="--id", multiple=True
    )
    limit: int = setting(20, "How many exchanges to show.")
    fnr: bool = setting(False, "Add each token's false-negative rate, as a panel and as a way to colour the text.")
    device: str = setting("auto", "auto, cpu, cuda, cuda:1 or mps.")

    def __post_init__(self) -> None:
        check_positive(limit=self.limit)
