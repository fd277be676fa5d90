"""What the tables compare: detectors, and the variants that they are seeds of."""

from dataclasses import dataclass
from typing import NamedTuple

from probes.core.probe import Probe

NO_SITE = "-"


class Variant(NamedTuple):
    """The detectors that differ only in their seed. The tables for people give it one row."""

    name: str
    site: str
    category: str

    @property
    def label(self) -> str:
        """The name and site, for a table of one category."""
        return self.name if self.site == NO_SITE else f"{self.name} ({self.site})"

    @property
    def full_label(self) -> str:
        return f"{self.category}: {self.label}" if self.category else self.label


@dataclass(frozen=True, kw_only=True)
class Detector:
    """A probe, or anything else that gives each exchange a score."""

    name: str
    variant: str  # shared by its other seeds
    aggregator: str
    site: str = NO_SITE
    seed: int = 0
    streaming: bool = False
    parameters: int = 0
    threshold: float | None = None
    category: str = ""  # what it flags, if it is one of a probe for each category
    run: str = ""  # where several runs are compared
    family: str = ""  # the variant without its run and layers
    layer: int | None = None  # where probes on single layers are compared
    is_chosen: bool = False  # to be deployed for its run and category; never decided by the scores under test
    probe: Probe | None = None

    @property
    def key(self) -> Variant:
        return Variant(name=self.variant, site=self.site, category=self.category)
