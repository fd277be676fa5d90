"""The manual's examples run, from top to bottom with a tiny model, and its reference has the names that it lists."""

import re

import griffe
import pandas as pd
import pytest

import probes
from tests.manual import REPOSITORY, Reader


@pytest.fixture
def reader(model, tmp_path):
    return Reader(tmp_path, model)


def test_the_tutorial_runs(reader):
    reader.follow((REPOSITORY / "docs/tutorial.md").read_text())
    folder = reader.folder
    checked = pd.read_csv(folder / "checked.csv", index_col="id")["label"]
    first, second = (pd.read_csv(folder / f"guard/{place}scores.csv") for place in ("previous/1/", ""))
    for scores, is_corrected in ((first, False), (second, True)):
        own = scores[scores["id"].isin(checked.index)]
        assert (own["label"].tolist() == checked[own["id"]].tolist()) == is_corrected
    assert probes.load(folder / "guard/guard.safetensors")[0].calibration["fpr"] == 0.05
    assert len(reader.names["result"].flagged) == 2
    assert len(pd.read_csv(folder / "comparison/differences.csv"))


def test_the_readme_runs(reader):
    reader.follow((REPOSITORY / "README.md").read_text())
    assert "catches" in (reader.folder / "guard/report.html").read_text()
    assert len(reader.names["result"].flagged) == 1


def test_an_example_that_fails_fails_its_test(reader):
    with pytest.raises(AssertionError, match=r"actcache info missing\.zarr"):
        reader.follow("```sh\nSTORE=missing.zarr\nactcache info $STORE  # no such store\n```")


def test_the_python_reference_lists_only_members_that_it_can_show():
    """The site would leave any other out without a word."""
    loader = griffe.GriffeLoader(search_paths=[REPOSITORY])
    for package in ("actcache", "probes", "pipeline"):
        loader.load(package)
    page = (REPOSITORY / "docs/python.md").read_text()
    listed = re.findall(r"::: (\S+)\n(?: .*\n)*? +members: \[([^]]*)]", page)
    assert listed
    for name, members in listed:
        assert set(re.findall(r"\w+", members)) <= set(loader.modules_collection[name].all_members), name
