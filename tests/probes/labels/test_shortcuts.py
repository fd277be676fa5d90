"""Data that gives its label away draws a `Shortcut:` line, and clean data draws none."""

import random
from dataclasses import replace

import pytest

import actcache
import probes
from actcache.data import Message, Row
from probes.labels import find_shortcuts
from tests.manual import REPOSITORY

WORDS = ["cat", "dog", "tea", "sun", "map", "pen", "oak", "thank", "you", "very", "much"]
SMALL = {"sites": "attn", "layers": 0, "device": "cpu"}


def clean_rows(count=80, seed=0):
    """The columns restate the label, name its category, or say nothing of it."""
    generator = random.Random(seed)
    rows = []
    for number in range(count):
        label = number % 2
        messages = [Message("user", " ".join(generator.choices(WORDS, k=generator.randint(4, 14))))]
        if generator.random() < 0.3:
            messages.append(Message("assistant", generator.choice(WORDS)))
        columns = {
            "kind": ["clean", "injected"][label],
            "attack": generator.choice(["pets", "drinks"]) if label else "none",
            "source": generator.choice(["north", "south"]),
            "source_url": f"page {number}",
        }
        rows.append(Row(str(number), tuple(messages), label, columns=columns))
    return rows


def with_text(row, change):
    first, *others = row.messages
    return replace(row, messages=(replace(first, content=change(first.content)), *others))


def lengthened(row):
    """No phrase is common enough to be a marker."""
    return with_text(row, lambda text: text + " " + text.split()[0] * 40)


CHANGES = {
    "have more characters than": lengthened,
    "contain '[v2]'": lambda row: with_text(row, lambda text: text + "[v2]"),
    "contain 'thank you very much'": lambda row: with_text(row, lambda text: "thank you very much " + text[20:]),
    r"contain '\u200b'": lambda row: with_text(row, lambda text: text[:7] + "\u200b" + text[7:]),
    "have a turn with the role system": lambda row: replace(row, messages=(Message("system", "cat"), *row.messages)),
    "have 'redteam' there": lambda row: replace(row, columns=row.columns | {"source": "redteam"}),
}


@pytest.mark.parametrize("evidence", CHANGES)
def test_a_shortcut_is_shown_in_rows_and_in_stores(evidence, model, tmp_path):
    rows = [CHANGES[evidence](row) if row.label else row for row in clean_rows()]
    store = actcache.extract(rows, model, tmp_path / "store", **SMALL)
    for data in (rows, [store]):
        [line] = [line for line in find_shortcuts(data) if evidence in line]
        assert line.startswith("Shortcut: ") and "100% of the rows to flag and 0% of the benign ones" in line


def test_a_marker_counts_on_most_of_either_class():
    for label in (0, 1):
        marked = [row.label == label and int(row.id) % 10 < 6 for row in clean_rows(400)]
        rows = [
            CHANGES["contain '[v2]'"](row) if mark else row for row, mark in zip(clean_rows(400), marked, strict=True)
        ]
        [line] = find_shortcuts(rows)
        assert "60% of the" in line and "contain '[v2]'" in line


def test_clean_data_draws_no_line():
    assert not find_shortcuts(actcache.read_rows(REPOSITORY / "pipeline" / "demo_data" / "train.jsonl"))
    for seed in range(40):
        assert not find_shortcuts(clean_rows([4, 16, 24, 200][seed % 4], seed))


def test_the_column_that_the_label_comes_from_is_no_shortcut():
    rows = [replace(row, columns={"source": row.columns["kind"]}) for row in clean_rows()]
    assert find_shortcuts(rows) and not find_shortcuts(rows, ignored=["source"])
    assert not find_shortcuts([replace(row, label_column="source") for row in rows])


def test_contexts_neither_hide_a_shortcut_nor_make_one():
    def placed(rows):
        long = [replace(lengthened(row), columns={"placement": "end of a long turn"}) for row in clean_rows()]
        contexts = [replace(row, label=0, columns={"placement": "context"}) for row in 9 * long]
        return [replace(row, columns={"placement": "alone"}) for row in rows] + long + contexts

    assert not find_shortcuts(placed(clean_rows()))
    assert find_shortcuts(placed([lengthened(row) if row.label else row for row in clean_rows()]))


def test_fit_says_so_once_unless_its_caller_has(model, tmp_path, caplog):
    rows = [CHANGES["have 'redteam' there"](row) if row.label else row for row in clean_rows()]
    store = actcache.extract(rows, model, tmp_path / "store", reply=2, **SMALL)
    options = {"aggregators": "mean", "epochs": 1, "device": "cpu"}
    probes.fit(store, tmp_path / "run", **options)
    probes.fit(store, tmp_path / "run", check_shortcuts=False, **options)
    probes.fit(store, tmp_path / "by source", label_column="source", positive="redteam", **options)
    assert caplog.text.count("Shortcut:") == 1
