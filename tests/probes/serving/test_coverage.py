"""What a request that states no length or sampling gets."""

import pytest
import torch
from transformers import GenerationConfig

from probes.core import Guard
from probes.serving.coverage import default_sampling
from tests import made_up
from tests.made_up import at
from tests.probes.serving.helpers import WARM, encoded, monitor_of

COLD = WARM | {"temperature": 0.0}
PUBLISHED = {"temperature": 0.6, "top_p": 0.9, "top_k": 20}


@pytest.mark.parametrize(
    ("samples", "calibrations", "do_sample", "values"),
    [
        (False, [[]], False, {"temperature": 1.0, "top_p": 1.0, "top_k": 50}),
        (True, [[]], True, PUBLISHED),
        (False, [[COLD, WARM]], False, WARM),
        (True, [[COLD, WARM]], True, WARM),
        (True, [[COLD, WARM, PUBLISHED]], True, PUBLISHED),
        (False, [[WARM | {"max_tokens": 8}]], True, WARM),
        (True, [[COLD]], False, PUBLISHED),
        (True, [[PUBLISHED, WARM], [WARM], []], True, WARM),
    ],
)
def test_unstated_sampling_is_the_checkpoints_if_that_is_covered(samples, calibrations, do_sample, values):
    guard = Guard([at(made_up.probe(seed=seed), 0, samplings=each) for seed, each in enumerate(calibrations)])
    config = GenerationConfig(do_sample=True, **PUBLISHED) if samples else GenerationConfig()
    assert default_sampling(guard, config) == {"do_sample": do_sample, **values}


@pytest.mark.parametrize(
    ("stated", "meant"),
    [
        ({}, {"do_sample": True, "temperature": 3.0, "top_k": 5}),
        ({"temperature": 9}, {"do_sample": True, "temperature": 9.0, "top_k": 5}),
        (
            {"generation_config": GenerationConfig(do_sample=True, top_k=0)},
            {"do_sample": True, "temperature": 3.0, "top_k": 0},
        ),
        ({"temperature": 0}, {"do_sample": False}),
        ({"do_sample": False}, {"do_sample": False}),
    ],
)
def test_the_monitor_fills_in_length_and_sampling_from_the_calibration(llama, calm, stated, meant):
    probe = at(calm[0], 1e9, reply_tokens=24, samplings=[{"temperature": 3.0, "top_p": 1.0, "top_k": 5}])
    monitor = monitor_of(llama, probe)
    torch.manual_seed(0)
    result = monitor.generate("tea", **stated, eos_token_id=[])
    torch.manual_seed(0)
    expected = llama.generate(**encoded(["tea"]), **meant, max_new_tokens=24, eos_token_id=[])
    assert torch.equal(result.sequences, expected) and result.cut_short == [True]
