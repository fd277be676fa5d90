"""The scored exchanges that thresholds are set from. Shapes: P probes, E exchanges."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probes.core import Calibration


@dataclass(frozen=True)
class Evidence:
    """Independent benign exchanges that no probe has seen, from stores or from a server's logs."""

    scores_PE: np.ndarray  # infinite where only a lower limit is known
    fingerprints_E: np.ndarray  # all different
    prompts_E: np.ndarray  # the fingerprints of their prompts
    covers: Calibration  # what kind of exchanges they are, and where they came from
    positives: list[np.ndarray]  # for each probe, its scores on exchanges that it should flag, if there were any
    names_PE: np.ndarray | None = None  # the `id` and `store` of the row that gave each score
    groups: Sequence[int] = ()  # the hashes of their groups
