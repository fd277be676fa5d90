"""Tests against a real vLLM, run on the CPU. `make test-vllm` builds their environment."""

import functools
import os

import cpu_stand_ins
import pytest

os.environ.update(cpu_stand_ins.ENVIRONMENT, VLLM_LOGGING_LEVEL="WARNING")  # before anything imports vLLM


@pytest.fixture(scope="session")
def subject_of(tmp_path_factory):
    """Gives a model family's `Subject`, made once."""
    from tests_vllm.subjects import make_subject

    return functools.cache(lambda family: make_subject(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def qwen(subject_of):
    """vLLM has a class of its own for Qwen3."""
    return subject_of("qwen3")
