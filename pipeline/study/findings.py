"""What an experiment found, across its models, in a form that is quick to save and to show."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from actcache.support import markdown_text
from probes.report import METRIC_NAMES, Section, wrapped


@dataclass(frozen=True, kw_only=True)
class Findings:
    name: str  # of the experiment
    warnings: list[str]  # why the figures may be wrong, such as test rows that were trained on
    caveats: list[str]  # what the datasets are too small for, and which rows were borrowed or left out
    comparison: list[dict[str, Any]]  # the rows of results.csv
    sections: list[Section]  # the tables of results.md

    def text(self) -> str:
        """For a terminal: the warnings, and of the metrics only log-space AUROC."""
        left_out = {title for metric, title in METRIC_NAMES.items() if metric != "log_auroc"}
        parts = [f"# {self.name}"]
        parts += [wrapped(warning) for warning in self.warnings]
        parts += [section.text() for section in self.sections if section.title not in left_out]
        return "\n\n".join(parts)

    def markdown(self) -> str:
        parts = [f"# {markdown_text(self.name)}"]
        parts += [f"**Warning.** {markdown_text(warning)}" for warning in self.warnings]
        parts += [section.markdown() for section in self.sections]
        parts += [markdown_text(caveat) for caveat in self.caveats]
        return "\n\n".join(parts)

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"sections": [section._asdict() for section in self.sections]}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        fields = dict(saved)
        fields["sections"] = [Section(**section) for section in saved["sections"]]
        return cls(**fields)
