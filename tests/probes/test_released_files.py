"""A guard and a request log, as release 0.2.0 wrote them. Every later release must read them whole."""

import json

import numpy as np

import actcache
import probes
from probes.bank import score_store
from probes.serving.request_log import read_log
from tests.store_tools import FIXTURES

FOLDER = FIXTURES / "format-2"
EXPECTED = json.loads((FOLDER / "guard.json").read_text())


def test_a_guard_of_format_2_keeps_its_threshold_its_calibration_and_its_scores():
    [guard] = probes.load(FOLDER / "guard.safetensors")
    assert (guard.digest, guard.threshold) == (EXPECTED["digest"], EXPECTED["threshold"])
    assert {name: guard.calibration[name] for name in EXPECTED["calibration"]} == EXPECTED["calibration"]
    scores = score_store([guard], actcache.open(FOLDER / "full.zarr"), "cpu").score
    np.testing.assert_allclose(scores[0], EXPECTED["scores"], atol=0.01)


def test_a_request_log_keeps_every_field():
    written = [json.loads(line) for line in (FOLDER / "requests.jsonl").read_text().splitlines()]
    for request, line in zip(read_log(FOLDER / "requests.jsonl"), written, strict=True):
        fields = dict.fromkeys(line, True) | {"scores": {"__all__": {name for each in line["scores"] for name in each}}}
        assert request.model_dump(include=fields) == line
