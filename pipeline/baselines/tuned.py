"""The folder that a fine-tuning leaves: the weights, and how they came about."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from actcache import UserError
from actcache.model import file_digest
from actcache.support import digest, parse, seal, unseal

RECORD = "training.json"


@dataclass(frozen=True)
class Tuned:
    parameters: int  # how many were trained
    seconds: float
    losses: list[float]  # at each step
    versions: dict[str, str]  # of the libraries that trained it
    digest: str = ""  # of the folder's other files

    def save(self, folder: Path, pretrained: Sequence[Any]) -> None:
        """Write this record with a model and perhaps its tokenizer. The folder gets its name once it is complete."""
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            staged = Path(scratch, "model")
            for part in pretrained:
                part.save_pretrained(staged)
            record = asdict(self) | {"digest": _digest_of_files(staged)}
            (staged / RECORD).write_text(json.dumps(seal(record)))
            if folder.exists():
                shutil.rmtree(folder)
            staged.rename(folder)

    @staticmethod
    def read(folder: Path) -> "Tuned | None":
        """None if the folder is missing or damaged."""
        if not (folder / RECORD).is_file():
            return None
        record = unseal(parse((folder / RECORD).read_bytes()))
        if record is None or record["digest"] != _digest_of_files(folder):
            return None
        return Tuned(**record)

    @staticmethod
    def require(folder: Path) -> "Tuned":
        tuned = Tuned.read(folder)
        if tuned is None:
            raise UserError(f"{folder} is missing or damaged. Run the study again to train it.")
        return tuned


def _digest_of_files(folder: Path) -> str:
    paths = [path for path in folder.glob("[!.]*") if path.is_file() and path.name != RECORD]
    return digest({path.name: file_digest(path) for path in paths})
