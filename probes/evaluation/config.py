"""What a user chooses about `probes eval` and `probes explain`."""

from collections.abc import Sequence
from dataclasses import dataclass

from actcache import UserError
from actcache.settings import check_positive
from actcache.support import setting
from probes.labels import LabelSettings

DO_NOT_SHIP = 3  # an exit status; 1 and 2 are those of errors


@dataclass(frozen=True, kw_only=True)
class EvalSettings(LabelSettings):
    """Without `label_column` and `positive`, each probe is judged on the target that it was trained for."""

    by: str | Sequence[str] = setting((), "Break the figures down by a stored column.", multiple=True, metavar="COLUMN")
    min_recall: float | None = setting(
        None,
        "The share that the guard must catch in every dataset, placement and category. With this option, the exit "
        f"status is {DO_NOT_SHIP} if the decision is not to ship.",
        type=float,
        metavar="R",
    )
    device: str = setting("auto", "auto, cpu, cuda, cuda:1 or mps.")

    def __post_init__(self) -> None:
        if self.min_recall is not None and not 0 <= self.min_recall <= 1:
            raise UserError(f"--min-recall must lie between 0 and 1, not {self.min_recall}. 90% is 0.9.")

    @property
    def columns(self) -> list[str]:
        """The columns of `by`, which may be repeated or joined by commas."""
        given = [self.by] if isinstance(self.by, str) else self.by
        return list(dict.fromkeys(name for names in given for name in names.split(",") if name))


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
