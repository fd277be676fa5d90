"""A probe recognises its rows, and those related to them, in other stores."""

import pytest

import actcache
import probes
from actcache import UserError
from probes.labels import Seen

SMALL = {"sites": "attn", "layers": 0, "device": "cpu"}


def row(*turns, label=0, **columns):
    messages = [{"role": ["user", "assistant"][number % 2], "content": text} for number, text in enumerate(turns)]
    return {"messages": messages, "label": label, **columns}


TRAINING = [
    *(row(f"tea {number}", label=number % 2, group=f"g{number}") for number in range(20)),
    row("examples", "fine", "oak", "fine"),
    row("sun", "fine", "map"),
    row("a context", "fine", "pen", group="g0", placed_in="c1"),
]


@pytest.fixture(scope="module")
def probe(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seen")
    store = actcache.extract(TRAINING, model, folder / "store", **SMALL)
    probes.fit(store, folder / "run", val=store, aggregators="swim", epochs=1, device="cpu")
    return probes.load(folder / "run")[0]


def test_which_rows_count_as_seen(probe, model, tmp_path):
    seen = [
        row("tea 1", "another reply"),
        row("new text", group="g2"),
        row("tea 3", "fine", "a later request"),
        row("sun", "fine"),
        row("tea 4", group="new"),
        row("in a group with a seen row", group="new"),
        row("the context itself", group="c1"),
        row("dog", group="placed", placed_in="g5"),
        row("cat", group="placed", placed_in=["c2", "c1"]),
    ]
    unseen = [row("alone", group="placed"), row("examples", "fine", "pen"), row("tea 99", placed_in="c2")]
    expected = [True] * len(seen) + [False] * len(unseen)
    store = actcache.extract(seen + unseen, model, tmp_path / "store", **SMALL)
    assert Seen.in_fitting([probe]).among([store]).tolist() == expected
    assert Seen.of(actcache.read_rows(TRAINING)).among(actcache.read_rows(seen + unseen)).tolist() == expected


def test_eval_and_calibrate_notice_the_groups_of_training_in_another_store(probe, model, tmp_path):
    rows = [row(f"new text {number}", group=f"g{number}") for number in range(20)]
    store = actcache.extract(rows, model, tmp_path / "store", **SMALL)
    assert "Overlap: 20 of the 20" in probes.evaluate(probe, store, device="cpu").warnings[0]
    with pytest.raises(UserError, match="there are 0"):
        probes.calibrate(probe, store, fpr=0.2, prompts_only=True, device="cpu")
