"""What each experiment found, and knowing at once that a study has nothing left to do.

A run that ends leaves its findings beside two digests: one of all that it read, and one of the names, sizes and times
of all that it wrote. While both hold, another run has only to repeat those findings, and needs neither torch nor
transformers. Any difference leads to an ordinary run, which looks at each step.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from actcache.model import file_digest
from actcache.storage import open_files
from actcache.support import digest, library_versions, markdown_text, parse, replace_file, seal, unseal
from pipeline.study.workspace import LOCK, Workspace
from probes.report import METRIC_NAMES, Section, wrapped

FINISHED = "finished.json"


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


def inputs_digest(space: Workspace) -> str:
    study = space.study
    return digest(
        repr(study),
        library_versions(),
        [space.model_key(model) for model in study.models if study.experiments_of(model)],
        [_dataset_digest(space, name) for name in study.used_datasets],
    )


def _dataset_digest(space: Workspace, name: str) -> str:
    """Of a file's bytes, which is quicker than reading its rows."""
    dataset = space.study.datasets[name]
    origin = dataset.contrast.policy if dataset.contrast else dataset.keywords or dataset.data
    path = Path(str(origin))
    if dataset.data and not path.is_file():
        return digest([repr(row) for row in space.datasets.rows(name)])
    return file_digest(path)


def _outputs_digest(space: Workspace) -> str:
    listings: dict[str, Any] = {}
    for location in (str(space.path), space.stores_location):
        entries = open_files(location).entries()
        listings[location] = {name: entry for name, entry in entries if name not in (FINISHED, LOCK)}
    return digest(listings)


def save_findings(space: Workspace, inputs: str, findings: dict[str, Findings]) -> None:
    """`inputs` is the `inputs_digest` from before the run, so that a file edited meanwhile is noticed next time."""
    record = {
        "inputs": inputs,
        "outputs": _outputs_digest(space),
        "findings": {name: found.as_json() for name, found in findings.items()},
    }
    replace_file(space.path / FINISHED, json.dumps(seal(record)).encode())


def saved_findings(space: Workspace, inputs: str) -> dict[str, Findings] | None:
    """The last run's findings, if nothing has changed since."""
    path = space.path / FINISHED
    record = unseal(parse(path.read_bytes())) if path.is_file() else None
    if record is None or record["inputs"] != inputs or record["outputs"] != _outputs_digest(space):
        return None
    return {name: Findings.from_json(found) for name, found in record["findings"].items()}
