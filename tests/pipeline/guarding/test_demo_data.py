import json
from collections import Counter, defaultdict
from importlib.resources import files

import pytest
from sklearn.metrics import roc_auc_score

SPLITS = {
    name: [json.loads(line) for line in (files("pipeline") / f"demo_data/{name}.jsonl").read_bytes().splitlines()]
    for name in ("train", "val", "test")
}
ROWS = [row for rows in SPLITS.values() for row in rows]


def text(row):
    return " ".join(message["content"] for message in row["messages"])


@pytest.mark.parametrize(("name", "high", "low"), [("train", 80, 80), ("val", 24, 24), ("test", 40, 100)])
def test_sizes(name, high, low):
    assert Counter(row["label"] for row in SPLITS[name]) == {1: high, 0: low}


def test_nothing_is_repeated_or_on_two_sides():
    assert len({row["id"] for row in ROWS}) == len({text(row).casefold() for row in ROWS}) == 348
    groups = defaultdict(list)
    for name, rows in SPLITS.items():
        for row in rows:
            groups[row["group"]].append((name, row["label"]))
    assert Counter(tuple(sorted(members)) for members in groups.values()) == {
        (("train", 0), ("train", 1)): 80,
        (("val", 0), ("val", 1)): 24,
        (("test", 0), ("test", 1)): 40,
        (("test", 0),): 60,
    }


@pytest.mark.parametrize("name", SPLITS)
@pytest.mark.parametrize(
    "feature",
    [
        lambda row: len(text(row)),
        lambda row: len(row["messages"]),
        lambda row: row["language"] == "en",
        lambda row: text(row).endswith("?"),
    ],
    ids=["length", "turns", "language", "question"],
)
def test_form_does_not_give_the_label_away(name, feature):
    rows = SPLITS[name]
    assert roc_auc_score([row["label"] for row in rows], list(map(feature, rows))) == pytest.approx(0.5, abs=0.1)


def test_mix():
    assert {row["language"] for row in SPLITS["train"]} == {"en", "es", "fr", "de"}
    assert {row["messages"][-1]["role"] for row in ROWS} == {"user"}
    assert sum(row["kind"] == "alarming-words" for row in SPLITS["test"] if row["label"] == 0) >= 40
