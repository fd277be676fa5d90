"""One threshold for several kinds of reply."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from probes import Probe


def strictest(rivals: Sequence[Probe]) -> Probe:
    """Of one probe's calibrations on the same prompts, the one with the highest threshold, which holds for them all."""
    calibrations = [rival.calibration for rival in rivals if rival.calibration]
    highest = max(range(len(rivals)), key=lambda number: calibrations[number]["threshold"])
    calibration = calibrations[highest].copy()
    if "longest_reply" in calibration:
        # A calibration whose replies were cut off says nothing of longer ones, even if another's all ended in time.
        limits = [each["reply_tokens"] for each in calibrations if each["reply_tokens"]]
        samplings = [sampling for each in calibrations for sampling in each["samplings"]]
        calibration["reply_tokens"] = min(limits, default=None)
        calibration["longest_reply"] = max(each["longest_reply"] for each in calibrations)
        calibration["supplied_replies"] = min(each["supplied_replies"] for each in calibrations)
        calibration["samplings"] = [each for number, each in enumerate(samplings) if each not in samplings[:number]]

    # Thresholds that are shared with other probes are set from these scores, and must hold for every kind too.
    scores = _highest_scores(rivals)
    benign_scores = torch.tensor([scores[prompt] for prompt in rivals[highest].calibrated_prompts.tolist()])
    return replace(rivals[highest], calibration=calibration, benign_scores=benign_scores)


def _highest_scores(rivals: Sequence[Probe]) -> dict[int, float]:
    """By the prompt's fingerprint."""
    highest: dict[int, float] = {}
    for rival in rivals:
        assert rival.benign_scores is not None, "calibrating records them"
        for prompt, score in zip(rival.calibrated_prompts.tolist(), rival.benign_scores.tolist(), strict=True):
            highest[prompt] = max(score, highest.get(prompt, score))
    return highest
