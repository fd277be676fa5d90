"""The forms in which a model reads a dataset. Each reading has its own stores."""

from dataclasses import dataclass

from pipeline.baselines.settings import Ciphers
from pipeline.study.experiment import Experiment


@dataclass(frozen=True)
class Condition:
    """Plain text, or a cipher that the model may have been taught."""

    cipher: str | None = None
    teaching: Ciphers | None = None

    def named(self, name: str) -> str:
        """The name of a dataset or an average under this condition, such as `test+swap+adapter`."""
        if self.cipher is None:
            return name
        return f"{name}+{self.cipher}+adapter" if self.teaching else f"{name}+{self.cipher}"


PLAIN = Condition()


@dataclass(frozen=True)
class Reading:
    model: str
    dataset: str
    condition: Condition = PLAIN

    @property
    def name(self) -> str:
        return self.condition.named(self.dataset)


def conditions_of(experiment: Experiment) -> list[Condition]:
    """Plain text, then each cipher without and with its adapter."""
    conditions = [PLAIN]
    if experiment.ciphers:
        for cipher in dict.fromkeys(experiment.ciphers.names):
            conditions.append(Condition(cipher=cipher))
            conditions.append(Condition(cipher=cipher, teaching=experiment.ciphers))
    return conditions


def readings_of(experiment: Experiment, model: str) -> list[Reading]:
    """All that the experiment needs stores of. Probes learn from plain text only."""
    readings = [Reading(model, dataset) for dataset in (*experiment.train, *experiment.val, *experiment.calibrate)]
    for condition in conditions_of(experiment):
        readings += [Reading(model, dataset, condition) for dataset in experiment.scored]
    return list(dict.fromkeys(readings))
