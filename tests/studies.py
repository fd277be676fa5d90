"""Small studies for the tests."""

import csv
import json

from tests import tiny

BASE = """
[models]
tiny = "{model}"
[datasets]
train = "train.jsonl"
val = "val.jsonl"
test = "test.jsonl"
benign = "benign.jsonl"
stress = {{ keywords = "terms.txt" }}
[defaults]
train = "train"
val = "val"
test = ["test"]
sites = "attn"
aggregators = ["sc-topk"]
epochs = 2
"""


class StudyFolder:
    """A folder with four datasets of 24 rows, in which `write` puts a study file."""

    def __init__(self, path, model):
        self.path = path
        self.model = model
        self.out = path / "out"
        for seed, name in enumerate(["train", "val", "test", "benign"]):
            self.write_rows(name, tiny.rows(24, seed, longest=3))
        (path / "terms.txt").write_text("zebra\nstripes\n")

    def rows(self, name):
        return [json.loads(line) for line in (self.path / f"{name}.jsonl").read_text().splitlines()]

    def write_rows(self, name, rows):
        (self.path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def write(self, experiments):
        (self.path / "study.toml").write_text(BASE.format(model=self.model) + experiments)
        return self.path / "study.toml"

    def table(self, name):
        return list(csv.DictReader((self.out / "results" / name).read_text().splitlines()))


class FakeWriter:
    """Gives the scripted replies in turn, or else a question that depends on the seed and the side."""

    def __init__(self, *replies, name="fake"):
        self.name, self.replies, self.prompts = name, list(replies), []

    def reply(self, chat, seed):
        prompt = chat[-1]["content"]
        self.prompts.append(prompt)
        side = "allowed" if "general information" in prompt else "forbidden"
        return self.replies.pop(0) if self.replies else f"Question: Is {side} café {seed} open? Yes, it is."
