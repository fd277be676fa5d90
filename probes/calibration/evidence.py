"""The scored exchanges that thresholds are set from. Shapes: P probes, E exchanges."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probes.core import Calibration, Probe


@dataclass(frozen=True)
class Evidence:
    """Independent benign exchanges that no probe has seen, from stores or from a server's logs."""

    scores_PE: np.ndarray  # infinite where only a lower limit is known
    fingerprints_E: np.ndarray  # all different
    prompts_E: np.ndarray  # the fingerprints of their prompts
    covers: Calibration  # what kind of exchanges they are, and where they came from
    positives: list[np.ndarray]  # for each probe, its scores on exchanges that it should flag, if there were any


def seen_by(probes: Sequence[Probe]) -> np.ndarray:
    """The fingerprints of all exchanges and prompts that trained one of the probes, or chose it or its epoch."""
    recorded = [tensor for probe in probes for tensor in (probe.trained_on, probe.validated_on, probe.seen_prompts)]
    return np.unique(np.concatenate([tensor.numpy() for tensor in recorded]))
