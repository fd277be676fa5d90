import pytest

from actcache.model import load_model
from actcache.settings import ModelSpec
from tests.made_up import STREAMING
from tests.probes.serving.helpers import probe_for


@pytest.fixture(scope="module")
def llama(model):
    return load_model(ModelSpec(str(model), device="cpu"))


@pytest.fixture(scope="module")
def calm(llama):
    return [probe_for(llama, kind) for kind in STREAMING]
