"""`evaluate`: which rows count, what the probes are called, and the tables."""

import csv
import itertools
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from sklearn.metrics import roc_auc_score

import actcache
import probes
from actcache import UserError
from probes.bank import score_store
from probes.cli import main
from probes.core import OutputFolder, Target
from probes.evaluation import EvalSet
from probes.evaluation.datasets import borrow
from probes.report import terminal, verdict
from probes.results import Detector, Results
from tests import tiny
from tests.pages import detector, of_class, scored, with_scores, with_threshold


@pytest.fixture(scope="module")
def probe(run):
    return probes.load(run / "sc-topk-attn-seed0.safetensors")[0]


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    monkeypatch.setattr("probes.evaluation.evaluate.report_files", lambda results: {})


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def command(*arguments):
    result = CliRunner().invoke(main, ["eval", *map(str, arguments), "--device", "cpu"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_intervals_hold_the_estimate_and_narrow_with_more_data(stores):
    results = Results(detectors=[detector("a")], datasets=[scored(stores["val"], [1]), scored(stores["test"], [1])])
    small, large = results.metrics
    assert large["auroc"] == pytest.approx(
        roc_auc_score(stores["test"].array("label"), results.datasets[1].scores[0][0])
    )
    assert all(row["auroc_low"] < row["auroc"] < row["auroc_high"] for row in (small, large))
    # Hanley and McNeil's standard error for 320 of each class at an AUROC of 0.76 is 0.019.
    assert large["auroc_high"] - large["auroc_low"] == pytest.approx(2 * 1.96 * 0.019, rel=0.15)
    assert small["auroc_high"] - small["auroc_low"] > 0.2


def test_pairing_finds_a_lead_that_separate_intervals_hide(stores):
    dataset = scored(stores["test"], [1.0, 1.15, 1.0], shared_noise=True)
    results = Results(detectors=[detector("worse"), detector("better"), detector("twin")], datasets=[dataset])
    worse, better, _ = results.metrics
    assert better["auroc_low"] < worse["auroc"] < better["auroc"] < worse["auroc_high"]
    lead, twin, _ = (row for row in results.differences if row["metric"] == "auroc")
    assert (lead["first"], lead["second"], lead["clear"]) == ("better", "worse", True)
    assert lead["difference"] == pytest.approx(better["auroc"] - worse["auroc"])
    assert (twin["difference"], twin["clear"]) == (0, False)


def test_a_large_run_pairs_within_each_site_and_with_the_chosen(stores):
    detectors = [detector(f"v{n}", site, is_chosen=(site, n) == ("a", 0)) for site in "abc" for n in range(9)]
    results = Results(detectors=detectors, datasets=[scored(stores["val"], np.linspace(0, 1, 27))])
    assert len(results.differences) == 3 * (3 * 36 + 18)


def test_breakdowns_measure_each_slice(stores):
    dataset = scored(stores["test"], [1])
    results = Results(detectors=[detector("a", threshold=0.5)], datasets=[dataset], by=["language"])
    french = np.array(stores["test"].column("language")) == "French"
    (scores,) = dataset.scores.score
    (labels,) = dataset.labels
    (row,) = (row for row in results.breakdowns if row["value"] == "French")
    assert row["auroc"] == pytest.approx(roc_auc_score(labels[french], scores[french]))
    assert row["fpr"] == pytest.approx((scores[french & (labels == 0)] > 0.5).mean())
    assert re.search(rf"French +160 +160 +{100 * row['fpr']:.1f}", terminal(results))
    assert sum(row["n_neg"] for row in results.by_length) == 320


def test_lent_positives_make_a_benign_dataset_rankable(probe, stores):
    benign = of_class(stores["test"], 0, "benign")
    assert "Lend it positives" in probes.evaluate(probe, benign, device="cpu").notes[0]
    results = probes.evaluate(probe, benign, positives=stores["train"], by="language", device="cpu")
    assert [results.metrics[0][name] for name in ("n_pos", "n_neg")] == [48, 320]
    assert [row["n_pos"] for row in results.breakdowns] == [48, 48]
    assert "ZEBRA" in results.datasets[0].lent[0].text
    assert "The positives of benign are lent by train." in results.notes
    assert "48 of the 48 exchanges of train" in results.warnings[0]


def test_each_category_borrows_only_what_it_lacks(stores):
    store = stores["val"].select(np.arange(3))
    own = with_scores(store, [[1, 2, 3], [4, 5, 6]], labels=[[1, 0, 0], [0, 0, 0]])
    lender = with_scores(store, [[7, 8, 9], [10, 11, 12]], labels=[[1, 0, 0], [0, 1, 0]])
    borrowed = borrow(own, lender)
    assert [borrowed.sides(number).positives.tolist() for number in (0, 1)] == [[1], [11]]
    assert [borrowed.sides(number).negatives.tolist() for number in (0, 1)] == [[2, 3], [4, 5, 6]]


def test_overlap_with_any_data_that_shaped_the_probe_is_a_warning(probe, stores):
    calibrated = replace(probe, calibrated_on=torch.from_numpy(stores["test"].array("fingerprint")[:5]))
    results = probes.evaluate(calibrated, list(stores.values()), device="cpu")
    warnings = " ".join(results.warnings)
    assert re.search(r"96 of the 96 exchanges of train \([^)]*\) also occur in the training or validation", warnings)
    assert re.search(r"32 of the 32 exchanges of val \([^)]*\) also occur in the training or validation", warnings)
    assert re.search(r"5 of the 640 exchanges of test \([^)]*\) also occur in the calibration data", warnings)
    assert "train has 48 negatives, too few to resolve 1% FPR" in " ".join(results.notes)
    assert re.search(r"0\.1% FPR.*test \(320\)", results.notes[-1])
    assert probes.evaluate(probe, stores["test"], device="cpu").warnings == []


def test_a_known_prompt_with_another_reply_is_overlap_too(probe, model, tmp_path):
    prompt = [{"role": "user", "content": "tea"}]
    rows = [
        {"label": 0, "messages": prompt},
        {"label": 1, "messages": [*prompt, {"role": "assistant", "content": "a"}]},
    ]
    store = actcache.extract(rows, model, tmp_path / "pair.zarr", sites="attn", device="cpu")
    calibrated = replace(probe, calibrated_prompts=torch.from_numpy(store.array("prompt_fingerprint")[:1]))
    (warning,) = probes.evaluate(calibrated, store.select([1]), device="cpu").warnings
    assert "the calibration data, or share a prompt" in warning


def test_sets_in_several_stores_with_other_detectors_and_named_averages(run, probe, model, tmp_path):
    rows = tiny.rows(12, seed=7)
    attn, mlp = (actcache.extract(rows, model, tmp_path / site, sites=site, device="cpu") for site in ("attn", "mlp"))
    on_mlp = replace(probe, name="mlp-seed0", features=replace(probe.features, site="mlp"))
    labels = attn.array("label")
    sets = [
        EvalSet(name=name, stores=[attn, mlp], other_scores={"judge": sign * labels})
        for name, sign in {"right": 1, "wrong": -1, "unsure": 0}.items()
    ]
    asked = []

    def score_with(some, store):
        asked.append((some[0].features.site, store.sites[0]))
        return score_store(some, store, "cpu")

    judge = Detector(name="judge", variant="judge", aggregator="classifier")
    averages = {"two": ["right", "unsure"], "one": ["wrong"]}
    results = probes.evaluate([probe, on_mlp], sets, others=[judge], averages=averages, score_with=score_with)
    assert set(asked) == {("attn", "attn"), ("mlp", "mlp")}
    summary = results.frames.summary.query("variant == 'judge' and metric == 'auroc'")
    expected = {"right": 1, "wrong": 0, "unsure": 0.5, "two": 0.75, "one": 0}
    assert summary.set_index("dataset")["mean"].to_dict() == expected
    assert results.overall == "two" and "judge" not in [each.name for each in results.guard.members]
    with pytest.raises(UserError, match="dataset to average 'rihgt'"):
        probes.evaluate(probe, sets, averages={"all": ["rihgt"]})


def test_the_guard_is_the_best_streaming_probe_in_validation(run, stores):
    losses = {"attention": 0.1, "swim": 0.3, "sc-topk": 0.2}
    for order in (losses, dict(zip(losses, [0.1, 0.2, 0.3], strict=True))):
        loaded = [probes.load(run / f"{name}-attn-seed0.safetensors")[0] for name in order]
        rivals = [replace(each, training={"val_loss": order[each.variant]}) for each in loaded]
        (chosen,) = probes.evaluate(rivals, stores["val"], device="cpu").guard.members
        assert order[chosen.variant] == 0.2


@pytest.mark.parametrize("second", ["swim-attn-seed0", "swim-attn-seed1", "sc-topk-attn-seed0"])
def test_renamed_probes_go_by_their_names(run, stores, tmp_path, second):
    shutil.copy(run / "swim-attn-seed0.safetensors", tmp_path / "old.safetensors")
    shutil.copy(run / f"{second}.safetensors", tmp_path / "new.safetensors")
    files = [tmp_path / "old.safetensors", tmp_path / "new.safetensors"]
    output = command(*files, stores["val"].files.location, "--out", tmp_path / "report")
    assert "old (attn)" in output and "new (attn)" in output and "Paired differences" in output
    assert {row["variant"] for row in read_csv(tmp_path / "report" / "summary.csv")} == {"old", "new"}


def test_a_calibrated_copy_beside_its_run_is_the_guard_and_leaves_the_seeds_together(run, stores):
    seeds = probes.load(sorted(run.glob("swim-*")))
    guard = replace(seeds[0], name="guard", calibration={"threshold": 0.0})
    results = probes.evaluate([*seeds, guard], stores["val"], device="cpu")
    assert [row["variant"] for row in results.metrics] == ["swim", "swim", "guard"]
    assert [member.name for member in results.guard.members] == ["guard"]


def test_runs_are_told_apart_and_compared(run, stores, tmp_path):
    for name in ("before", "after"):
        (tmp_path / name).mkdir()
        for file in run.glob("swim-*"):
            shutil.copy(file, tmp_path / name)
    output = command(tmp_path / "before", tmp_path / "after", stores["val"].files.location, "--out", tmp_path / "out")
    assert "Run against run" in output
    summary = read_csv(tmp_path / "out" / "summary.csv")
    assert {(row["variant"], row["seeds"]) for row in summary} == {("before/swim", "2"), ("after/swim", "2")}
    for row in read_csv(tmp_path / "out" / "differences.csv"):
        assert (row["first"], row["second"], row["clear"]) == ("after/swim", "before/swim", "False")
        assert float(row["low"]) <= float(row["difference"]) == 0 <= float(row["high"])


@pytest.fixture(scope="module")
def marked(model, tmp_path_factory):
    """Rows with spans on ZEBRA and tea, a topic, and a verdict in words. The last four have no label of any kind."""
    rows = tiny.rows(24, seed=9)
    for number, row in enumerate(rows):
        message = row["messages"][0]
        row["verdict"] = ["keep", "block", "review"][number % 3]
        row["topic"] = ["cats", "dogs"][number // 2 % 2] if row["label"] else None
        found = re.finditer("ZEBRA", message["content"])
        message["spans"] = [{"start": match.start(), "end": match.end()} for match in found]
        if number >= 20:
            row["label"] = row["topic"] = None
            del message["spans"]
    return actcache.extract(rows, model, tmp_path_factory.mktemp("marked") / "marked.zarr", sites="attn", device="cpu")


def test_unlabelled_rows_are_left_out_and_counted(probe, marked):
    results = probes.evaluate(probe, marked, device="cpu")
    (row,) = results.metrics
    scores = [each["score"] for each in results.scores]
    assert [row["n_pos"], row["n_neg"], row["n_unlabelled"]] == [10, 10, 4]
    assert row["auroc"] == pytest.approx(roc_auc_score(np.arange(20) % 2, scores[:20]))
    assert [each["label"] for each in results.scores[18:]] == [0, 1, None, None, None, None]
    assert "4 of the 24 rows of marked have no label" in results.notes[0]
    with pytest.raises(UserError, match=r"No row of marked has a label.*probes score"):
        probes.evaluate(probe, marked.select(np.arange(20, 24)))


def test_any_column_can_be_the_label(run, probe, marked, tmp_path):
    file = run / f"{probe.name}.safetensors"
    command(file, marked.files.location, "--label-column", "verdict", "--positive", "block", "--out", tmp_path)
    expected = [int(number % 3 == 1) for number in range(24)]
    assert [int(row["label"]) for row in read_csv(tmp_path / "scores.csv")] == expected
    trained_so = replace(probe, target=Target(column="verdict", positive=("block",)))
    assert [row["label"] for row in probes.evaluate(trained_so, marked, device="cpu").scores] == expected
    with pytest.raises(UserError, match="blok"):
        probes.evaluate(probe, marked, label_column="verdict", positive="blok")


def test_each_category_has_its_own_labels_and_table(probe, marked):
    pair = [
        replace(probe, name=f"{topic}-seed0", target=Target(category_column="topic", category=topic))
        for topic in ("cats", "dogs")
    ]
    results = probes.evaluate(pair, marked, device="cpu")
    (scores, _) = results.datasets[0].scores.score
    for row in results.metrics:
        labels = [topic == row["category"] for topic in marked.column("topic")[:20]]
        assert row["auroc"] == pytest.approx(roc_auc_score(labels, scores[:20]))
    assert [row["category"] for row in results.metrics] == ["cats", "dogs"]
    assert results.differences == [] and len(results.guard.members) == 2
    assert "category cats" in terminal(results) and "category dogs" in terminal(results)


def test_benign_data_needs_neither_the_values_to_flag_nor_the_categories(probe, marked, stores, tmp_path):
    blocking = replace(probe, target=Target(column="verdict", positive=("block",)))
    unblocked = marked.where({"verdict!": "block"})
    assert probes.evaluate(blocking, unblocked, device="cpu").metrics[0]["n_neg"] == 16
    assert probes.explain(blocking, unblocked, tmp_path / "page.html", limit=1, device="cpu").exists()

    for_cats = replace(probe, target=Target(category_column="topic", category="cats"))
    assert probes.evaluate(for_cats, of_class(stores["val"], 0, "benign"), device="cpu").metrics[0]["n_neg"] == 16
    with pytest.raises(UserError, match="topic"):
        probes.evaluate(for_cats, stores["val"], device="cpu")


def test_a_row_of_a_category_that_the_guard_lacks_is_no_false_alarm(probe, marked):
    for_cats = replace(probe, target=Target(category_column="topic", category="cats"))
    results = probes.evaluate(with_threshold(for_cats, -1e9), marked, device="cpu")
    assert re.search("catches 5 of 5 .* flags 10 of 10 ", " ".join(verdict(results)))


def test_token_auroc_ranks_the_labelled_tokens(probe, marked, stores):
    logits = []
    labels = []
    for exchange in list(marked)[:20]:
        own = (exchange.activations("attn") * probe.weight[0]).sum((1, 2)).numpy()
        known = exchange.token_labels() >= 0
        logits += own[known].tolist()
        labels += [text in "ZEBRA" for text in np.array(exchange.token_texts)[known]]
    results = probes.evaluate(probe, marked, device="cpu")
    assert results.metrics[0]["token_auroc"] == pytest.approx(roc_auc_score(labels, logits), abs=0.003)
    assert "Token AUROC" in terminal(results)
    assert "token_auroc" not in probes.evaluate(probe, stores["val"], device="cpu").metrics[0]


def test_probes_on_single_layers_are_named_by_their_layer(probe, stores):
    singles = [
        replace(
            probe,
            name=f"sc-topk-attn-layer{layer}-seed0",
            features=replace(probe.features, layers=(layer,)),
            weight=probe.weight[:, layer : layer + 1],
        )
        for layer in (0, 2)
    ]
    metrics = probes.evaluate([probe, *singles], stores["val"], device="cpu").metrics
    assert [row["variant"] for row in metrics] == ["sc-topk layers 0-2", "sc-topk layer 0", "sc-topk layer 2"]
    assert [row["layer"] for row in metrics] == [None, 0, 2]


def test_results_are_never_written_into_a_store(probe, marked):
    with pytest.raises(UserError, match="is a store"):
        probes.evaluate(probe, marked, marked.files.location)
    with pytest.raises(UserError, match="is a store"):
        probes.fit(marked, marked.files.location)


def test_the_tables_hold_plain_python_values(probe, stores):
    results = probes.evaluate(probe, stores["val"], by="language", device="cpu")
    for table in (results.metrics, results.scores, results.summary, results.breakdowns, results.by_length):
        assert {type(value) for row in table for value in row.values()} <= {str, int, float, bool, type(None)}
    assert results.metrics[0]["threshold"] is None and results.differences == []
    assert list(results.scores[0]) == ["probe", "dataset", "id", "label", "score"]


class Killed(BaseException):
    pass


def test_a_kill_at_any_step_leaves_old_or_new_files_and_never_both(tmp_path, monkeypatch):
    old = dict.fromkeys(["a.csv", "b.csv", "plots/old.png"], b"old")
    new = dict.fromkeys(["a.csv", "b.csv", "plots/new.png"], b"new")
    steps_left = [0]

    def dying(function):
        def step(*arguments, **options):
            steps_left[0] -= 1
            if steps_left[0] < 0:
                raise Killed
            return function(*arguments, **options)

        return step

    for steps in itertools.count():
        folder = tmp_path / str(steps)
        OutputFolder(folder, "report.json").replace_all(old)
        (folder / "mine.txt").write_text("mine")
        steps_left[0] = steps
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", dying(Path.replace))
            patch.setattr(Path, "unlink", dying(Path.unlink))
            try:
                OutputFolder(folder, "report.json").replace_all(new)
                break
            except Killed:
                pass
        left = {name: (folder / name).read_bytes() for name in old | new if (folder / name).exists()}
        assert len(set(left.values())) <= 1
        assert left in (old, new) or json.loads((folder / "report.json").read_text())["finished"] is False
        OutputFolder(folder, "report.json").replace_all(new)
        assert {name for name in [*old, *new, "mine.txt"] if (folder / name).exists()} == {*new, "mine.txt"}
    assert steps > 10
