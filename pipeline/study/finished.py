"""Knowing at once that a study has nothing left to do.

A run that ends leaves its findings beside two digests: one of all that it read, and one of the names, sizes and times
of all that it wrote. While both hold, another run has only to repeat those findings, and needs neither torch nor
transformers. Any difference leads to an ordinary run, which looks at each step.
"""

import json
from pathlib import Path
from typing import Any

from actcache.model import file_digest
from actcache.storage import open_files
from actcache.support import digest, parse, replace_file, seal, unseal
from pipeline.study.findings import Findings
from pipeline.study.workspace import LOCK, Workspace
from pipeline.versions import installed_versions

FINISHED = "finished.json"


def inputs_digest(space: Workspace) -> str:
    study = space.study
    return digest(
        repr(study),
        installed_versions(),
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
