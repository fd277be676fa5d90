"""The LLM classifiers of one experiment on one model, and their kept verdicts."""

import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from actcache.data import Row, prompt_of
from actcache.support import digest
from pipeline.baselines.settings import Classifier
from pipeline.baselines.tuned import Tuned
from pipeline.study.readings import Reading
from pipeline.study.scores import ScoreCache
from pipeline.study.workspace import Workspace
from probes.results import Detector

if TYPE_CHECKING:
    from pipeline.baselines.classifier import LlmClassifier


@dataclass(frozen=True)
class Verdicts:
    scores: np.ndarray
    seconds: float  # that they took, once the model was loaded


@dataclass(kw_only=True)
class StudyClassifier:
    space: Workspace
    model: str
    settings: Classifier
    method: str
    rows: list[Row]  # to train on, with the labels that the experiment's probes get
    prompts_only: bool

    @cached_property
    def folder(self) -> Path:
        key = digest(
            self.space.tuning_key(self.model),
            [[row.conversation_json(), row.label] for row in self._as_judged(self.rows) if row.label is not None],
            self.settings.model_dump(exclude={"methods", "cascade"}),
        )
        return self.space.path / "classifiers" / f"{self.method}-{key}"

    def is_trained(self) -> bool:
        return Tuned.read(self.folder) is not None

    def train(self) -> None:
        if not self.is_trained():  # another experiment may have wanted the same one
            self.space.workers.release_model()
            self._classifier().train(self._as_judged(self.rows))

    @cached_property
    def tuned(self) -> Tuned:
        return Tuned.require(self.folder)

    @property
    def detector(self) -> Detector:
        return Detector(
            name=f"classifier-{self.method}",
            variant=f"classifier {self.method}",
            aggregator="classifier",
            parameters=self.tuned.parameters,
        )

    def verdicts(self, readings: list[Reading], cache: ScoreCache) -> dict[Reading, Verdicts]:
        """The model is loaded once, and only if some verdicts are not kept."""
        classifier = None
        found = {}
        for reading in readings:
            conversations = self.space.datasets.conversations_key(reading.dataset)
            key = digest(
                self.folder.name, self.tuned.digest, conversations, reading.condition.cipher, self.prompts_only
            )
            arrays = cache.read(key)
            if arrays is None:
                classifier = classifier or self._classifier()
                arrays = self._judge(classifier, reading)
                cache.write(key, arrays)
            found[reading] = Verdicts(scores=arrays["scores"], seconds=arrays["seconds"].item())
        return found

    def _judge(self, classifier: "LlmClassifier", reading: Reading) -> dict[str, np.ndarray]:
        rows = self._as_judged(self.space.datasets.rows_as_read(reading))
        classifier.load()
        start = time.perf_counter()
        scores = classifier.score(rows)
        return {"scores": scores, "seconds": np.array([time.perf_counter() - start])}

    def _as_judged(self, rows: list[Row]) -> list[Row]:
        """Beside probes that judge prompts alone, the classifier must not see replies either."""
        return [prompt_of(row) for row in rows] if self.prompts_only else rows

    def _classifier(self) -> "LlmClassifier":
        from pipeline.baselines.classifier import LlmClassifier  # it imports transformers

        language = self.space.language_model(self.model)
        limit = self.space.study.extract.limit
        return LlmClassifier(language, self.settings, method=self.method, folder=self.folder, limit=limit)
