import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from click.testing import CliRunner

import actcache
import pipeline
import probes
from actcache import UserError
from actcache.extraction import recorder
from pipeline.cli import main
from pipeline.data.ciphers import CIPHERS, encipher
from pipeline.study import report, scores, trial
from probes.core import Probe
from probes.report.text import markdown
from tests import tiny
from tests.manual import REPOSITORY
from tests.studies import FakeWriter, StudyFolder

METRIC_FIGURE = report.metric_figure


def leave_out_presentation(monkeypatch):
    """Pages and figures take seconds. One test has the figures and report.md."""
    monkeypatch.setattr("probes.evaluation.evaluate.report_files", lambda results: {})
    monkeypatch.setattr("probes.evaluation.evaluate.markdown", lambda results: "")
    monkeypatch.setattr("pipeline.study.report.metric_figure", lambda comparison, metric: b"")


@pytest.fixture
def study(model, tmp_path, monkeypatch):
    leave_out_presentation(monkeypatch)
    return StudyFolder(tmp_path, model)


@pytest.fixture(scope="module")
def first_run(model, tmp_path_factory):
    study = StudyFolder(tmp_path_factory.mktemp("study"), model)
    with pytest.MonkeyPatch.context() as monkeypatch:
        leave_out_presentation(monkeypatch)
        pipeline.run(study.write("[experiments.a]"), study.out, device="cpu")
    return study.out


@pytest.fixture
def begun(study, first_run):
    """The study's folder starts as a run of a plain `[experiments.a]` leaves it."""
    study.write("[experiments.a]")
    shutil.copytree(first_run, study.out)


@pytest.fixture
def run(study, monkeypatch):
    """Runs a study, and returns how often it loaded the model, and the sizes of its fits and passes of scoring."""
    loads = spy(monkeypatch, recorder, "load_model")
    fits = spy(monkeypatch, trial, "make_probes")
    passes = spy(monkeypatch, scores, "score_store")

    def run(text):
        for calls in (loads, fits, passes):
            calls.clear()
        pipeline.run(study.write(text), study.out, device="cpu")
        return len(loads), [len(args[1]) for args in fits], [len(args[0]) for args in passes]

    return run


def spy(monkeypatch, owner, name):
    calls = []
    original = getattr(owner, name)

    def recording(*args, **kwargs):
        calls.append(args)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, recording)
    return calls


def means(study, experiment="a", metric="auroc"):
    rows = [row for row in study.table(f"{experiment}/results.csv") if row["metric"] == metric]
    return {(row["variant"], row["dataset"]): float(row["mean"]) for row in rows}


def view(study, dataset, sites="attn", **settings):
    """What the study's cache holds of a dataset's file."""
    cache = actcache.Cache(study.out / "stores", study.model, sites=sites, **settings)
    return cache.find(study.path / f"{dataset}.jsonl", dataset)


def chunks_of(store):
    return sorted(store.glob("attn/codes/c.*"))


def to_do(study):
    return [step.description for step in pipeline.dry_run(study.path / "study.toml", study.out) if not step.done]


def flip_a_bit(path, keep_time=False):
    before = path.stat()
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if keep_time else -1] ^= 0x40
    path.write_bytes(data)
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_study_does_only_what_is_missing(study, run):
    first = "[experiments.a]\nseeds = 2\n[experiments.b]\nsettings = { k = [2, 8], gamma = [0.1, 0.5] }\n"
    steps = pipeline.dry_run(study.write(first), study.out)
    assert not study.out.exists()
    assert sum(bool(step.disk_bytes) for step in steps) == 3
    assert run(first) == (1, [3], [2, 3])  # both experiments in one fit
    assert run(first) == (0, [], [])
    assert run(first.replace("0.5", "0.7")) == (0, [], [2])
    assert run(first.replace("[2, 8]", "[2, 4, 8]")) == (0, [1], [2])
    assert run(first.replace("seeds = 2", 'sites = ["attn", "mlp"]')) == (1, [1], [1])
    assert sorted(actcache.open(store).sites for store in study.out.glob("stores/*")) == [("attn",), ("mlp",)]
    study.write_rows("test", tiny.rows(10, seed=7))
    assert run(first) == (1, [], [2, 3])
    assert len({row["variant"] for row in study.table("b/results.csv")}) == 4
    assert len(list(study.out.glob("results/a/tiny/probes/*"))) == 2


def test_a_study_gives_the_figures_of_the_commands(study, run, begun, model, tmp_path):
    run('[experiments.a]\ncalibrate = "benign"\nfpr = 0.3\nprompts_only = true')
    stores = {
        name: actcache.extract(study.path / f"{name}.jsonl", model, tmp_path / f"{name}.zarr", sites="attn")
        for name in ("train", "val", "test", "benign")
    }
    fitted = probes.fit(stores["train"], tmp_path / "run", val=stores["val"], aggregators="sc-topk", epochs=2)
    calibrated = probes.calibrate(fitted, stores["benign"], fpr=0.3, prompts_only=True)
    [expected] = probes.evaluate(calibrated, stores["test"]).metrics
    [found] = study.table("a/tiny/metrics.csv")
    for column in ("auroc", "log_auroc", "threshold", "fpr", "tpr"):
        assert float(found[column]) == pytest.approx(expected[column], abs=1e-5)


def test_a_finished_study_repeats_its_findings_without_torch(study, begun):
    path = study.write('[experiments.a]\ntest = "train"')
    arguments = ["run", str(path), "--out", str(study.out)]
    first = CliRunner().invoke(main, arguments)
    script = (
        f"import sys; from pipeline.cli import main; main({arguments}, standalone_mode=False); "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    again = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert again.stdout == first.stdout
    assert "Overlap" in again.stdout
    assert to_do(study) == []
    (study.out / "results/a/results.md").unlink()
    assert to_do(study) == ["tiny: report on a"]


def test_an_interrupted_study_resumes(study, monkeypatch):
    path = study.write('[experiments.a]\nsites = ["attn", "mlp"]')
    make_probes = trial.make_probes

    def stop_after_one_bank(*args):
        yield next(make_probes(*args))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trial, "make_probes", stop_after_one_bank)
        pipeline.run(path, study.out)
    assert to_do(study) == ["tiny: fit 1 probes", "tiny: report on a"]
    pipeline.run(path, study.out)
    assert {row["site"] for row in study.table("a/results.csv")} == {"attn", "mlp"}


def test_scores_follow_the_weights_and_are_checked_when_read(study, run, begun):
    [path] = study.out.glob("probes/*")
    probe = Probe.read(path)
    path.write_bytes(replace(probe, weight=-probe.weight).dump())  # the same settings, trained to another end
    assert run("[experiments.a]") == (0, [], [1])
    expected = [row["score"] for row in probes.evaluate(path, view(study, "test")).scores]

    def reported():
        return [float(row["score"]) for row in study.table("a/tiny/scores.csv")]

    assert reported() == pytest.approx(expected)
    first, second = study.out.glob("scores/*")
    swapped = first.read_bytes(), second.read_bytes()
    second.write_bytes(swapped[0])
    first.write_bytes(swapped[1])
    assert run("[experiments.a]") == (0, [], [1])
    for kept in (first, second):
        flip_a_bit(kept)
    assert run("[experiments.a]") == (0, [], [1])
    assert reported() == pytest.approx(expected)


def test_kept_results_carry_the_versions_that_made_them(study, run, begun, monkeypatch):
    monkeypatch.setattr("actcache.support.extras.version", lambda name: "99")
    assert run("[experiments.a]") == (0, [], [])
    record = json.loads((study.out / "results/a/tiny/settings.json").read_text())
    versions = record["versions"]
    kept = [*versions["stores"].values(), *versions["probes"].values(), *versions["scores"]]
    assert len(kept) == 5
    assert "99" not in {each["torch"] for each in kept}
    assert versions["report"]["torch"] == "99"
    assert record["experiment"]["epochs"] == 2


def test_overlap_is_said_in_the_results_and_the_terminal(study, begun):
    experiments = {
        "apart": "",
        "tested": 'test = "train"',
        "lent": 'test = "stress"\npositives = "train"',
        "calibrated": 'calibrate = "test"\nfpr = 0.3\nprompts_only = true',
    }
    (study.path / "terms.txt").write_text("zebra")
    text = "".join(f"[experiments.{name}]\n{keys}\n" for name, keys in experiments.items())
    findings = pipeline.run(study.write(text), study.out)
    for name, side in {"tested": "training", "lent": "training", "calibrated": "calibrated the guard"}.items():
        for shown in (findings[name].text(), (study.out / "results" / name / "results.md").read_text()):
            [warning, _] = shown.split("Log-space AUROC", 1)
            assert "Overlap" in warning and side in " ".join(warning.split())
    assert "Overlap" not in findings["apart"].text()


def test_damage_is_mended(study, run, begun):
    expected = means(study)
    [probe] = study.out.glob("probes/*")
    flip_a_bit(probe)
    assert run("[experiments.a]") == (0, [1], [])
    [store] = study.out.glob("stores/*")
    for damage in (chunks_of(store)[0].unlink, (store / "zarr.json").unlink):
        damage()
        run("[experiments.a]")
        assert actcache.verify(store) == []
    assert means(study) == expected


def test_rot_in_a_large_store_is_mended_once_it_is_read(study, run, begun, monkeypatch):
    monkeypatch.setattr("actcache.storage.inspection.CHECK_ALL_BYTES", 0)
    [store] = study.out.glob("stores/*")
    for chunk in chunks_of(store):
        flip_a_bit(chunk, keep_time=True)
    assert run("[experiments.a]\nseeds = 2") == (1, [1, 1], [1])
    assert actcache.verify(store) == []


def test_new_labels_and_columns_need_no_model(study, run, begun):
    before = means(study)["sc-topk", "test"]
    study.write_rows("test", [row | {"label": 1 - row["label"], "batch": "new"} for row in study.rows("test")])
    assert to_do(study)[0] == "tiny: relabel or mend attn of test"
    assert run('[experiments.a]\nby = "batch"') == (0, [], [])
    assert means(study)["sc-topk", "test"] == pytest.approx(1 - before)
    assert {row["value"] for row in study.table("a/tiny/breakdowns.csv")} == {"new"}
    rows = study.rows("train")
    study.write_rows("train", [row | {"label": None} for row in rows[:4]] + rows[4:])
    assert run("[experiments.a]") == (0, [1], [1])


def test_a_grown_dataset_costs_only_its_new_rows(study, run, begun):
    study.write_rows("test", tiny.rows(3, seed=9) + study.rows("test"))
    run("[experiments.a]")
    [store] = study.out.glob("stores/*")
    assert len(actcache.open(store)) == 3 * 24 + 3
    assert [row["id"] for row in study.table("a/tiny/scores.csv")] == [row["id"] for row in study.rows("test")]


def test_datasets_that_differ_only_in_labels_train_apart(study, run, begun):
    study.write_rows("benign", [row | {"label": 1 - row["label"]} for row in study.rows("train")])
    closed_form = 'aggregators = "mean-difference"\n'
    run(f'[experiments.a]\n{closed_form}[experiments.b]\ntrain = "benign"\n{closed_form}')
    [usual] = means(study, "a").values()
    [inverted] = means(study, "b").values()
    assert usual > 0.7
    assert inverted == pytest.approx(1 - usual)


def test_the_settings_of_extract_reach_the_stores(study, run):
    extract = "[extract]\nrank = 4\nreply = 3\ntemperature = 0\ntemplate_options = { enable_thinking = false }\n"
    run(extract + '[experiments.a]\ncalibrate = "benign"\nfpr = 0.3')
    store = view(study, "benign", rank=4, reply=3, temperature=0, template_options={"enable_thinking": False})
    assert (store.rank, store.template_options) == (4, {"enable_thinking": False})
    assert store.array("has_reply").all()
    [probe] = probes.load(study.out / "results/a/tiny/probes")
    assert probe.threshold is not None and not probe.prompts_only


def test_the_settings_of_fit_reach_the_probes(study):
    for name in ("train", "val", "test"):
        rows = study.rows(name)
        study.write_rows(name, [row | {"kinds": [row["language"]] if row["label"] else []} for row in rows])
    text = """
    [experiments.column]
    label_column = "language"
    positive = "French"
    [experiments.categories]
    categories = "kinds"
    [experiments.layers]
    layers = "each"
    [experiments.transfer]
    hold_out = "language"
    """
    findings = pipeline.run(study.write(text), study.out)
    french = [int(row["language"] == "French") for row in study.rows("test")]
    assert [int(row["label"]) for row in study.table("column/tiny/scores.csv")] == french
    assert {row["category"] for row in findings["categories"].comparison} >= {"English", "French"}
    assert len(means(study, "layers")) == 3
    assert len(means(study, "transfer")) == 1
    [transfer] = [section for section in findings["transfer"].sections if section.title == "Transfer"]
    assert [row[3] for row in transfer.rows] == ["English", "French"]


def test_subsets_domains_classifiers_and_cascades(study, begun, monkeypatch):
    monkeypatch.setattr("pipeline.study.report.metric_figure", METRIC_FIGURE)
    monkeypatch.setattr("probes.evaluation.evaluate.markdown", markdown)
    text = """
    [experiments.a]
    test = ["test", "stress"]
    positives = "test"
    domains = { both = ["test", "stress"] }
    subsets = { english = { where = { language = "English" } }, matched = { size = "english" } }
    classifier = { policy = "Is there a zebra?", methods = ["lora", "full"], cascade = [0, 1] }
    """
    findings = pipeline.run(study.write(text), study.out, device="cpu")["a"]
    table = means(study)
    variants = {variant for variant, _ in table}
    assert variants == {"sc-topk english", "sc-topk matched", "classifier lora", "classifier full"}
    both = (table["classifier lora", "test"] + table["classifier lora", "stress"]) / 2
    assert table["classifier lora", "both"] == pytest.approx(both)
    [cascade] = [section for section in findings.sections if section.title == "Cascade"]
    probe_alone, classifier_alone = (float(row[5]) / 100 for row in cascade.rows[:2])
    assert probe_alone == pytest.approx(table["sc-topk english", "both"], abs=1e-3)
    assert classifier_alone == pytest.approx(both, abs=1e-3)
    trained = probes.load(study.out / "results/a/tiny/probes")
    assert [probe.training["train"][0]["rows"] for probe in trained] == [12, 12]
    breakdowns = {(row["column"], row["value"]) for row in study.table("a/tiny/breakdowns.csv")}
    assert ("term", "zebra") in breakdowns
    assert sum(column == "context" for column, _ in breakdowns) == 12
    assert "classifier lora" in (study.out / "results/a/tiny/report.md").read_text()
    assert (study.out / "results/a/auroc.png").read_bytes().startswith(b"\x89PNG")


def test_a_cipher_study_has_one_average(study, run):
    text = """
    [experiments.a]
    test = ["test", "benign"]
    ciphers = { teach = "train", names = "swap", steps = 2, batch_size = 2, lr = 0.01 }
    """
    assert run(text)[0] == 2  # the model, and the model with its adapter
    table = {dataset: mean for (_, dataset), mean in means(study).items()}
    summary = [row for row in study.table("a/tiny/summary.csv") if row["metric"] == "auroc"]
    assert table == {row["dataset"]: float(row["mean"]) for row in summary}
    for suffix in ("", "+swap", "+swap+adapter"):
        assert table[f"average{suffix}"] == pytest.approx((table[f"test{suffix}"] + table[f"benign{suffix}"]) / 2)
    rows = encipher(actcache.read_rows(study.path / "test.jsonl"), CIPHERS["swap"])
    cache = actcache.Cache(study.out / "stores", study.model, sites="attn")
    [adapter] = study.out.glob("adapters/*")
    plain = view(study, "test")[1]
    enciphered = cache.find(rows, "test")[1]
    adapted = cache.find(rows, "test", adapter=adapter)[1]
    assert "ZEBRA" in plain.text and "EZRBA" in enciphered.text and enciphered.text == adapted.text
    assert not np.allclose(enciphered.activations("attn"), adapted.activations("attn"))


def test_models_are_compared_on_contrast_data_that_is_written_once(study, run, monkeypatch):
    writer = FakeWriter()
    monkeypatch.setattr("pipeline.study.steps.LocalWriter", lambda *args: writer)
    other = tiny.save_model(study.path / "other", seed=1)
    text = f"""
    [datasets.advice]
    contrast = {{ policy = "{REPOSITORY}/examples/policy.toml", writer = "fake", limit = 3 }}
    [models.other]
    name = "{other}"
    [experiments.a]
    test = "advice"
    """
    study.write(text)
    assert to_do(study)[0] == "write the contrast data advice"
    assert run(text) == (2, [1, 1], [1, 1])
    assert run(text + "seeds = 2") == (0, [1, 1], [1, 1])
    assert len(writer.prompts) == 6
    assert {row["model"] for row in study.table("a/results.csv")} == {"tiny", "other"}
    assert study.table("a/tiny/scores.csv") != study.table("a/other/scores.csv")


def benign_chat(number, *turns, **columns):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    return {"id": f"chat-{number}", "label": 0, "messages": messages, **columns}


CALIBRATED = '[experiments.a]\ncalibrate = "benign"\nfpr = 0.3\nprompts_only = true\n'  # which takes 9 draws


@pytest.mark.parametrize("relation", ["prompt", "group"])
def test_a_study_that_passes_its_check_has_enough_benign_rows_to_calibrate(study, relation):
    """Each file has 12 distinct rows. Four of them share one prompt, or three share a group with training."""
    rows = [benign_chat(number, f"question {number}", "yes") for number in range(9)]
    if relation == "prompt":
        rows += [benign_chat(9 + number, "question 0", f"answer {number}") for number in range(3)]
    else:
        rows += [benign_chat(9 + number, f"other {number}", "yes", group=f"g{number}") for number in range(3)]
        study.write_rows("train", [row | {"group": f"g{number}"} for number, row in enumerate(study.rows("train"))])
    study.write_rows("benign", rows[:8] + rows[9:])
    with pytest.raises(UserError, match=r"needs at least 9 distinct benign rows .* has 8"):
        pipeline.dry_run(study.write(CALIBRATED), study.out)

    study.write_rows("benign", rows)
    pipeline.run(study.write(CALIBRATED), study.out)
    [probe] = probes.load(study.out / "results/a/tiny/probes")
    assert probe.calibration["negatives"] == 9


def test_a_shortage_that_only_the_stores_show_is_refused_before_training(study, begun):
    rows = study.rows("benign")
    study.write_rows("benign", [row | {"language": "French"} for row in rows[:20]] + rows[20:])
    trained = set(study.out.glob("probes/*"))
    with pytest.raises(UserError, match=r"In experiments\.a: .*needs at least 9 distinct benign rows .* has 2"):
        pipeline.run(study.write(CALIBRATED + 'label_column = "language"\npositive = "French"'), study.out)
    assert set(study.out.glob("probes/*")) == trained


def test_a_threshold_is_set_on_the_models_own_replies(study, run, begun):
    text = '[experiments.a]\ncalibrate = "benign"\nfpr = 0.3\nreply = 3\n'
    run(text)
    [probe] = probes.load(study.out / "results/a/tiny/probes")
    assert probe.calibration["reply_tokens"] == 3
    assert sorted(sampling["temperature"] > 0 for sampling in probe.calibration["samplings"]) == [False, True]
    loads, _, _ = run(text + "seeds = 2")
    assert loads == 0


@pytest.mark.parametrize("dataset", ["chats", None])
def test_rows_are_placed_in_contexts_that_no_other_use_shares(study, monkeypatch, dataset):
    chats = [benign_chat(number, f"tell me of <{number}>", f"it is <{number}>") for number in range(40)]
    for number, name in enumerate(["train", "val", "benign", "test"]):
        marked = [
            row | {"messages": [{"role": "user", "content": f"<{100 * number + 100 + index}> {row['label']}"}]}
            for index, row in enumerate(study.rows(name))
        ]
        study.write_rows(name, marked)
    study.write_rows("chats", chats + study.rows("train") + study.rows("test"))
    extracted = spy(monkeypatch, actcache.Cache, "extract")
    contexts = f'dataset = "{dataset}"' if dataset else ""
    text = f'[datasets.chats]\ndata = "chats.jsonl"\n[contexts]\ntokens = 150\n{contexts}\n'
    findings = pipeline.run(study.write(text + CALIBRATED), study.out)["a"]

    marks = {name: set(re.findall(r"<(\d+)>", str([row.messages for row in rows]))) for _, rows, name in extracted}
    assert len(marks) == 4
    for first, second in combinations(marks.values(), 2):
        assert not first & second
    assert all(any(int(mark) < 100 for mark in each) == bool(dataset) for each in marks.values())
    assert {row["value"] for row in study.table("a/tiny/breakdowns.csv")} == set(actcache.data.PLACEMENTS)
    [probe] = probes.load(study.out / "results/a/tiny/probes")
    assert probe.training["train"][0]["rows"] > 3 * 24
    assert (probe.calibration["negatives"], probe.calibration["draw"]) == (12, "turn")
    assert not [warning for warning in findings.warnings if "Overlap" in warning]


def test_a_study_says_when_its_data_gives_the_label_away(study, run, caplog):
    study.write_rows("train", [row | {"source": f"site {row['label']}"} for row in tiny.rows(80, longest=3)])
    run("[experiments.a]")
    assert any(message.startswith("Shortcut:") and "source" in message for message in caplog.messages)
