import csv
import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import pipeline
from actcache import UserError
from actcache.data.reading import read_rows
from actcache.extraction import recorder
from actcache.settings import LengthLimit, ModelSpec
from pipeline.baselines.classifier import LlmClassifier
from pipeline.cli import main
from pipeline.study import workspace
from pipeline.study.study_file import Classifier
from probes.results.metrics import ranking_metrics
from probes.training import fitting
from tests import tiny

EXAMPLES = Path(__file__).parent.parent / "examples"
BASE = """
[models]
tiny = "{model}"
[datasets]
train = "train.jsonl"
val = "val.jsonl"
test = "test.jsonl"
stress = {{ keywords = "terms.txt" }}
[defaults]
train = "train"
val = "val"
test = ["test"]
sites = "attn"
aggregators = ["sc-topk"]
epochs = 2
"""


@pytest.fixture
def study(model, tmp_path, monkeypatch):
    """Writes a study file with these experiments. Pages are left out: they have their own tests, and take seconds."""
    for seed, name in enumerate(["train", "val", "test"]):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, tiny.rows(24, seed, longest=3))))
    (tmp_path / "terms.txt").write_text("zebra\nstripes\n")
    monkeypatch.setattr("probes.evaluation.evaluating.report_files", lambda results: {})

    def write(experiments):
        (tmp_path / "study.toml").write_text(BASE.format(model=model) + experiments)
        return tmp_path / "study.toml"

    return write


def spy(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append((args, kwargs)) or original(*args, **kwargs))
    return calls


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_a_study_does_only_what_is_missing(study, tmp_path, monkeypatch):
    loads, banks = spy(monkeypatch, recorder, "load_model"), spy(monkeypatch, fitting, "train")
    extractions, out = spy(monkeypatch, workspace.Workspace, "extract"), tmp_path / "out"

    def run(text):
        for calls in (loads, banks, extractions):
            calls.clear()
        pipeline.run(study(text), out, device="cpu")
        return len(loads), [sites for (_, _, sites), _ in extractions], [len(job.members) for (job,), _ in banks]

    first = "[experiments.a]\nseeds = 2\n[experiments.b]\nsettings = { k = [2, 8], gamma = [0.1, 0.5] }\n"
    steps = pipeline.dry_run(study(first), out)
    assert not out.exists() and sum(bool(step.disk_bytes) for step in steps) == 3
    assert run(first) == (1, [("attn",)] * 3, [3])  # both experiments in one bank
    assert run(first) == run(first.replace("0.5", "0.7")) == (0, [], [])
    assert run(first.replace("[2, 8]", "[2, 4, 8]")) == (0, [], [1])
    assert run(first.replace("seeds = 2", 'sites = ["attn", "mlp"]')) == (1, [("mlp",)] * 3, [1])
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, tiny.rows(10, seed=7))))
    assert run(first) == (1, [("attn",)], [])
    assert len({row["variant"] for row in rows_of(out / "results/b/results.csv")}) == 4
    record = json.loads((out / "results/a/tiny/settings.json").read_text())
    assert record["experiment"]["seeds"] == 2 and "torch" in record["versions"]
    assert len(list((out / "results/a/tiny/probes").iterdir())) == 2


def test_an_interrupted_study_resumes(study, tmp_path, monkeypatch):
    path, train = study('[experiments.a]\nsites = ["attn", "mlp"]'), fitting.train

    def stop_at_mlp(job):
        if job.features.site == "mlp":
            raise KeyboardInterrupt
        return train(job)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fitting, "train", stop_at_mlp)
        pipeline.run(path, tmp_path / "out")
    todo = [step.description for step in pipeline.dry_run(path, tmp_path / "out") if not step.done]
    assert todo == ["tiny: fit 1 probes", "tiny: report on a"]
    result = CliRunner().invoke(main, ["run", str(path), "--out", str(tmp_path / "out")])
    assert result.exit_code == 0 and "| tiny  | sc-topk | mlp " in result.output


def test_every_kind_of_experiment(study, tmp_path):
    text = """
    [experiments.stress]
    test = ["test", "stress"]
    positives = "test"
    calibrate = "val"
    fpr = 0.3
    domains = { both = ["test", "stress"] }
    subsets = { english = { where = { language = "English" } }, matched = { size = "english" } }
    classifier = { policy = "Is there a zebra?", methods = ["lora", "full"], cascade = [0, 1] }
    [experiments.cipher]
    ciphers = { teach = "train", names = "swap", steps = 2, batch_size = 2, lr = 0.01 }
    """
    findings, results = pipeline.run(study(text), tmp_path / "out", device="cpu"), tmp_path / "out/results"
    table = {
        (row["variant"], row["dataset"]): float(row["mean"])
        for row in rows_of(results / "stress/results.csv")
        if row["metric"] == "auroc"
    }
    assert {variant for variant, _ in table} == {
        "sc-topk english",
        "sc-topk matched",
        "classifier lora",
        "classifier full",
    }
    assert table["classifier lora", "both"] == pytest.approx(
        (table["classifier lora", "test"] + table["classifier lora", "stress"]) / 2
    )
    probe_alone, classifier_alone = (float(row[5]) / 100 for row in findings["stress"].cascade.rows[:2])
    assert [probe_alone, classifier_alone] == pytest.approx(
        [table["sc-topk english", "both"], table["classifier lora", "both"]], abs=1e-3
    )
    breakdowns = {(row["column"], row["value"]) for row in rows_of(results / "stress/tiny/breakdowns.csv")}
    assert ("term", "zebra") in breakdowns and sum(column == "context" for column, _ in breakdowns) == 12
    plain, without, adapted = findings["cipher"].by_model["tiny"].datasets
    assert [each.name for each in (plain, without, adapted)] == ["test", "test+swap", "test+swap+adapter"]
    assert "ZEBRA" in plain.text(1) and "EZRBA" in without.text(1) and without.text(1) == adapted.text(1)
    assert not np.allclose(without.scores.score, adapted.scores.score)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_classifier_learns(model, tmp_path, method):
    settings = Classifier(policy="Zebra?", lr=0.02, full_lr=0.01, steps=60, batch_size=8, rank=8, dropout=0)
    classifier = LlmClassifier(
        ModelSpec(str(model), device="cpu"), settings, method, tmp_path / "trained", LengthLimit()
    )
    classifier.train(read_rows(tiny.rows(64, longest=2)))
    rows = read_rows(tiny.rows(40, seed=1, longest=2))
    scores = classifier.score(rows)
    assert ranking_metrics(scores[1::2], scores[::2])["auroc"] > 0.85
    assert classifier.score(rows[:1])[0] == pytest.approx(scores[0], abs=1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[experiments.a]\nseed = 2", "Did you mean 'seeds'"),
        ("[experiment.a]", "Did you mean 'experiments'"),
        ('[experiments.a]\nseeds = "two"', "experiments.a.seeds must be a whole number"),
        ('[experiments.a]\ntest = "tset"', "Did you mean 'test'"),
        ("[experiments.a]\nsettings = { gama = 1 }", "Did you mean 'gamma'"),
        ("[experiments.a]\nclassifier = { rank = 2 }", "needs the key 'policy'"),
        ('[experiments."../a"]', "must be up to 64 letters"),
        ("[experiments.a", "not valid TOML"),
    ],
)
def test_mistakes_name_their_key(study, text, message):
    with pytest.raises(UserError, match=message):
        pipeline.Study.read(study(text))


def test_a_folder_of_other_files_is_refused(study, tmp_path):
    with pytest.raises(UserError, match="not a study's folder"):
        pipeline.run(study("[experiments.a]"), tmp_path)


@pytest.mark.parametrize(
    "path",
    [*EXAMPLES.glob("*study.toml"), *(EXAMPLES.parent / "benchmarks").glob("*.toml")],
    ids=lambda path: path.name,
)
def test_the_shipped_studies_are_valid(path):
    assert pipeline.Study.read(path).experiments


def test_the_demo_ends_by_pointing_to_its_report(model, tmp_path):
    result = CliRunner().invoke(main, ["demo", "--model", str(model), "--out", str(tmp_path), "--device", "cpu"])
    assert result.exit_code == 0, result.output
    assert result.output.count("| sc-topk ") == 3 and Path(result.output.split()[-1]).read_text().startswith("<!")
