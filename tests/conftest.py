import pytest
import torch
from hypothesis import settings

import actcache
from tests import tiny
from tests.pretend_card import pretend_card

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # the tensors are tiny


@pytest.fixture
def card():
    """The pretend card, even where there is a real one."""
    with pretend_card() as card:
        yield card


@pytest.fixture(autouse=True)
def some_card(request):
    """A test that is marked `cuda` runs on the pretend card if there is no real one."""
    if request.node.get_closest_marker("cuda") and not torch.cuda.is_available():
        request.getfixturevalue("card")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny Llama."""
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def stores(model, tmp_path_factory):
    """Finished train, val and test stores of several parts each. Tests must not change them."""
    folder = tmp_path_factory.mktemp("stores")
    return {
        name: actcache.extract(tiny.rows(count, seed), model, folder / f"{name}.zarr", part_tokens=part, device="cpu")
        for seed, (name, count, part) in enumerate([("train", 96, 256), ("val", 32, 256), ("test", 640, 4096)])
    }


@pytest.fixture(scope="session")
def run(stores, tmp_path_factory):
    """The folder of a finished run: every aggregator on `attn`, two seeds. Tests must not change it."""
    import probes

    folder = tmp_path_factory.mktemp("run")
    probes.fit(stores["train"], folder, val=stores["val"], sites="attn", seeds=2, epochs=4, device="cpu")
    return folder
