"""`probes fit` and probe files, as a user meets them."""

import json
import subprocess
import sys
from pathlib import Path
from typing import get_type_hints

import numpy as np
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner

import actcache
import probes
from actcache import UserError
from probes.aggregators import DEFAULT_AGGREGATORS
from probes.bank import score_store
from probes.cli import main
from probes.core import OutputFolder
from probes.core.guard import probe_to_deploy
from probes.training import FitSettings, average_seeds, trainer, variants_of
from probes.training.cli import SWEPT
from probes.training.config import FitOptions, FitResources
from probes.training.plan import SETTING_TYPES
from tests import naive, tiny

QUICK = {"sites": "attn", "aggregators": "mean,sc-topk", "epochs": 2, "device": "cpu"}


def test_by_default_every_aggregator_learns_on_every_site(stores, tmp_path):
    fitted = probes.fit(stores["train"], tmp_path, device="cpu")
    assert {path.name for path in tmp_path.glob("*.safetensors")} == {
        f"{name}-{site}-seed0.safetensors" for name in DEFAULT_AGGREGATORS for site in ("attn", "mlp", "resid")
    }
    aurocs = probes.evaluate(fitted, stores["test"]).column("auroc")
    assert aurocs.min() > 0.6 and aurocs.mean() > 0.9  # chance is 0.5 ± 0.023


def test_an_editor_sees_every_option_of_fit():
    declared = get_type_hints(FitSettings) | get_type_hints(FitResources)
    listed = get_type_hints(FitOptions)
    assert {name: listed[name] for name in declared} == declared
    assert {name.replace("-", "_") for name in SWEPT} <= set(listed) - set(declared) <= set(SETTING_TYPES)


def test_a_sweep_trains_each_combination_and_gamma_only_once(stores, tmp_path):
    fitted = probes.fit(stores["val"], tmp_path, k=[2, 8], gamma="0.1,0.5", **QUICK)
    labels = ["mean", *(f"sc-topk k={k} gamma={gamma}" for k in (2, 8) for gamma in (0.1, 0.5))]
    assert [probe.variant for probe in fitted] == labels
    assert fitted[0].training["bank_size"] == 3
    assert torch.equal(fitted[1].weight, fitted[2].weight) and not torch.equal(fitted[1].weight, fitted[3].weight)
    scores = score_store(fitted, stores["val"]).score
    assert not np.allclose(scores[1], scores[2])


def test_early_stopping_keeps_each_probes_best_epoch(stores, tmp_path, monkeypatch):
    options = QUICK | {"val": stores["val"], "patience": 2}
    two_epochs = probes.fit(stores["train"], tmp_path / "short", **options | {"aggregators": "mean"})
    losses = iter([3, 9, 1, 8, 2, 7, 2, 6, 5, 4])  # mean's and sc-topk's in turn, until mean stops
    monkeypatch.setattr(trainer, "ranking_loss", lambda *_: next(losses))
    mean, top_k = probes.fit(stores["train"], tmp_path / "long", **options | {"epochs": 6})
    assert (mean.training["curves"]["val"], mean.training["best_epoch"], top_k.training["best_epoch"]) == (
        [3, 1, 2, 2],
        2,
        6,
    )
    torch.testing.assert_close(mean.weight, two_epochs[0].weight, atol=1e-5, rtol=1e-3)


def test_promise_5_a_finished_run_and_foreign_files_are_not_replaced(stores, tmp_path):
    [before, _] = probes.fit(stores["val"], tmp_path, **QUICK)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="differs in: epochs"):
        probes.fit(stores["val"], tmp_path, **QUICK | {"epochs": 1})
    assert torch.equal(probes.load(tmp_path)[0].weight, before.weight)
    probes.fit(stores["val"], tmp_path, overwrite=True, **QUICK | {"aggregators": "swim"})
    assert ([probe.variant for probe in probes.load(tmp_path)], (tmp_path / "notes.txt").read_text()) == (
        ["swim"],
        "mine",
    )
    (tmp_path / "mean-attn-seed0.safetensors").write_text("mine")
    with pytest.raises(UserError, match="not written by this command"):
        probes.fit(stores["val"], tmp_path, overwrite=True, **QUICK)
    with OutputFolder(tmp_path / "busy", "run.json").lock(), pytest.raises(UserError, match="Another process"):
        probes.fit(stores["val"], tmp_path / "busy", **QUICK)


def interrupt_validation(monkeypatch, at_call):
    """Stop a fit as Ctrl-C would, when it validates a probe for the `at_call`th time. Returns the calls so far."""
    calls = []
    ranking_loss = trainer.ranking_loss

    def counted(*scores):
        calls.append(scores)
        if len(calls) == at_call:
            raise KeyboardInterrupt
        return ranking_loss(*scores)

    monkeypatch.setattr(trainer, "ranking_loss", counted)
    return calls


def same_weights(first, second):
    return all(torch.equal(a.weight, b.weight) for a, b in zip(first, second, strict=True))


def probe_files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def test_promise_6_an_interrupted_fit_resumes_from_its_last_epoch(stores, tmp_path, monkeypatch):
    options = QUICK | {"aggregators": "swim", "sites": "attn,mlp", "epochs": 3, "patience": 3}
    unbroken = probes.fit(stores["train"], tmp_path / "whole", **options)
    calls = interrupt_validation(monkeypatch, at_call=5)
    with pytest.raises(KeyboardInterrupt):
        probes.fit(stores["train"], tmp_path / "run", **options)
    with pytest.raises(UserError, match="unfinished"):
        probes.load(tmp_path / "run")
    for _ in range(2):  # the second finds nothing to do
        resumed = probes.fit(stores["train"], tmp_path / "run", **options)
    assert len(calls) == 7  # only the interrupted epoch was done twice
    assert same_weights(unbroken, resumed)
    assert not list((tmp_path / "run").glob(".checkpoint*"))


def test_overwrite_deletes_nothing_until_the_new_run_is_complete(stores, tmp_path, monkeypatch):
    old = probes.fit(stores["val"], tmp_path, **QUICK)
    files = probe_files(tmp_path)
    options = QUICK | {"aggregators": "mean", "sites": "attn,mlp", "lr": 0.01, "overwrite": True}
    with pytest.raises(UserError, match="not available"):
        probes.fit(stores["val"], tmp_path, **options | {"device": "cdua"})
    calls = interrupt_validation(monkeypatch, at_call=4)  # after the new mean-attn-seed0 is trained
    with pytest.raises(KeyboardInterrupt):
        probes.fit(stores["val"], tmp_path, **options)
    assert probe_files(tmp_path) == files
    assert same_weights(probes.load(tmp_path), old)

    new = probes.fit(stores["val"], tmp_path, **options)
    assert len(calls) == 5
    assert same_weights(probes.load(tmp_path), new) and not torch.equal(new[0].weight, old[0].weight)
    names = {path.name for path in tmp_path.iterdir()} - {".lock"}
    assert names == {"run.json", "mean-attn-seed0.safetensors", "mean-mlp-seed0.safetensors"}


def test_a_kill_while_the_new_probes_get_their_names_never_leaves_a_mixed_run(stores, tmp_path, monkeypatch):
    probes.fit(stores["val"], tmp_path / "run", **QUICK)
    expected = probes.fit(stores["val"], tmp_path / "other", lr=0.01, **QUICK)
    rename = Path.replace

    def fail_on_the_second(path, target):
        if target.name.startswith("sc-topk"):
            raise KeyboardInterrupt
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", fail_on_the_second)
        probes.fit(stores["val"], tmp_path / "run", lr=0.01, overwrite=True, **QUICK)
    with pytest.raises(UserError, match="unfinished"):
        probes.load(tmp_path / "run")
    calls = interrupt_validation(monkeypatch, at_call=0)
    probes.fit(stores["val"], tmp_path / "run", lr=0.01, overwrite=True, **QUICK)
    assert same_weights(probes.load(tmp_path / "run"), expected) and not calls


def test_a_probe_of_the_replaced_run_is_not_taken_for_a_new_one(stores, tmp_path):
    [old, _] = probes.fit(stores["val"], tmp_path, **QUICK)
    files = probe_files(tmp_path)
    [new, _] = probes.fit(stores["val"], tmp_path, lr=0.01, overwrite=True, **QUICK)
    (tmp_path / f"{old.name}.safetensors").write_bytes(files[f"{old.name}.safetensors"])
    [again, _] = probes.fit(stores["val"], tmp_path, lr=0.01, **QUICK)
    assert again.training["key"] == new.training["key"] != old.training["key"]


def test_the_same_command_retrains_a_damaged_probe_file(stores, tmp_path):
    before = probes.fit(stores["val"], tmp_path, **QUICK)
    files = probe_files(tmp_path)
    (tmp_path / "mean-attn-seed0.safetensors").write_bytes(files["mean-attn-seed0.safetensors"][:-9])
    probes.fit(stores["val"], tmp_path, **QUICK)
    torch.testing.assert_close(probes.load(tmp_path)[0].weight, before[0].weight, atol=1e-5, rtol=1e-3)
    assert probe_files(tmp_path)["sc-topk-attn-seed0.safetensors"] == files["sc-topk-attn-seed0.safetensors"]


def test_promise_7_damaged_foreign_and_newer_probe_files_are_refused(run, tmp_path, monkeypatch):
    probe = probes.load(run)[0]
    path = tmp_path / "probe.safetensors"
    data = probe.dump()
    places = (data.index(b"variant") + 12, len(data) - 1)
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in places]
    for content in (*flipped, data[:-9], b"", safetensors.torch.save({"weight": torch.ones(1)})):
        path.write_bytes(content)
        with pytest.raises(UserError, match="not a probe file, or is damaged"):
            probes.load(path)
    with monkeypatch.context() as patch:
        patch.setattr("probes.core.probe.FORMAT_VERSION", 99)
        path.write_bytes(probe.dump())
    with pytest.raises(UserError, match="format 99"):
        probes.load(path)


@pytest.mark.parametrize("aggregator", ["sc-topk", "last-token"])
def test_the_paper_recipe_is_adamw_on_raw_features(stores, tmp_path, aggregator):
    train = stores["val"]  # under 128 rows, so that an epoch is one step and their order plays no part
    options = {"val": train, "recipe": "paper", "aggregators": aggregator, "sites": "attn", "device": "cpu"}
    [start] = probes.fit(train, tmp_path / "start", lr=0, epochs=1, **options)
    [fitted] = probes.fit(train, tmp_path / "run", **options)
    recipe = fitted.training["recipe"]
    assert (recipe["batch_size"], recipe["epochs"]) == (128, 10) and fitted.training["best_epoch"] > 2

    weight = start.weight.double().requires_grad_()
    bias = start.bias.double().requires_grad_()
    optimiser = torch.optim.AdamW([{"params": [weight]}, {"params": [bias], "weight_decay": 0}], lr=5e-5)
    exchanges = [(exchange.activations("attn").double().flatten(1), exchange.label) for exchange in train]
    for epoch in range(fitted.training["best_epoch"]):
        losses = [
            naive.loss(fitted.aggregator, features @ weight.flatten(1).T + bias, start.head, float(label))
            for features, label in exchanges
        ]
        loss = torch.stack(losses).mean()
        assert loss.item() == pytest.approx(fitted.training["curves"]["train"][epoch], rel=2e-3)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    assert (fitted.weight - weight).norm() < 0.05 * (weight - start.weight).norm()
    assert (fitted.bias - bias).norm() < 0.05 * (bias - start.bias).norm()


def test_rank_on_a_full_store_gives_the_probe_of_a_narrow_store(stores, model, tmp_path, caplog):
    narrow = actcache.extract(tiny.rows(96), model, tmp_path / "narrow", sites="attn", rank=8, device="cpu")
    options = QUICK | {"aggregators": "mean,mean-difference", "batch_size": 96, "epochs": 4}
    projected = probes.fit(stores["train"], tmp_path / "projected", rank=8, **options)
    stored = probes.fit(narrow, tmp_path / "stored", **options)
    assert [probe.rank for probe in projected + stored] == [8] * 4
    for first, second in zip(score_store(projected, narrow).score, score_store(stored, narrow).score, strict=True):
        assert np.corrcoef(first, second)[0, 1] > 0.99
    probes.fit(narrow, tmp_path / "paper", recipe="paper", **QUICK)
    assert "At rank 8 there are no raw features" in caplog.text


def test_each_layer_gets_the_probe_that_it_would_get_alone(stores, tmp_path):
    options = QUICK | {"aggregators": "swim,logistic"}
    each = probes.fit(stores["train"], tmp_path / "each", layers="each", **options)
    assert [probe.name for probe in each] == [
        f"{name}-attn-layer{layer}-seed0" for name in ("swim", "logistic") for layer in range(3)
    ]
    assert each[0].training["bank_size"] == 3
    alone = probes.fit(stores["train"], tmp_path / "alone", layers=1, **options)
    assert each[1].features == alone[0].features
    np.testing.assert_allclose(
        score_store([each[1], each[4]], stores["val"]).score, score_store(alone, stores["val"]).score, atol=0.02
    )


def test_the_costly_aggregators_are_no_default_when_probes_multiply():
    def names(**settings):
        return {variant.aggregator.name for variant in variants_of(FitSettings(**settings))}

    for settings in ({"layers": "each"}, {"categories": "kinds"}, {"hold_out": "source"}):
        assert names() - names(**settings) == {"rmattn", "multimax"}
    assert names(layers="each", aggregators="rmattn") == {"rmattn"}


def test_a_probe_records_its_validation_scores_prompts_and_reference(run, stores):
    fitted = probes.load(run)
    for probe, scores in zip(fitted, score_store(fitted, stores["val"]).score, strict=True):
        np.testing.assert_allclose(probe.validation_scores, scores, atol=0.05)
        assert probe.validation_labels.tolist() == stores["val"].labels.tolist()
        assert probe.reference_logits.shape == (len(probe.reference_ids), len(probe.bias))
    prompts = [*stores["train"].array("prompt_fingerprint"), *stores["val"].array("prompt_fingerprint")]
    assert set(fitted[0].seen_prompts.tolist()) == set(prompts)


def test_averaged_seeds_give_the_mean_of_their_logits(run, stores, tmp_path):
    fitted = probes.load(run)
    seeds = [probe for probe in fitted if probe.variant == "mean"]
    (tmp_path / "one.safetensors").write_bytes(average_seeds(seeds).dump())
    [averaged] = probes.load(tmp_path / "one.safetensors")
    acts = stores["val"][0].activations("attn")
    assert naive.score(averaged, acts) == pytest.approx(
        np.mean([naive.score(probe, acts) for probe in seeds]), abs=1e-4
    )
    torch.testing.assert_close(averaged.reference_logits, (seeds[0].reference_logits + seeds[1].reference_logits) / 2)
    with pytest.raises(UserError, match="hidden layer"):
        average_seeds([probe for probe in fitted if probe.variant == "rmattn"])
    with pytest.raises(UserError, match="differ in more than their seeds"):
        average_seeds(fitted)


def test_the_command_ends_with_the_best_streaming_probe_and_the_next_step(stores, tmp_path):
    out = str(tmp_path / "my run")
    arguments = ["fit", stores["train"].files.location, "--out", out, "--sites", "attn", "--epochs", "2"]
    result = CliRunner().invoke(main, [*arguments, "--aggregators", "attention,swim,leaky-attention,logistic"])
    ranking, steps = result.stdout.split("\n\n")
    rows = [line.split() for line in ranking.splitlines()[2:]]
    assert len(rows) == 4 and max(map(len, ranking.splitlines())) <= 80
    assert [row[-1] for row in rows] == sorted((row[-1] for row in rows), key=float)
    best = next(row[0] for row in rows if row[1] == "yes")
    assert probe_to_deploy(probes.load(out)).name == best
    assert f"'{out}/{best}.safetensors'" in steps and "probes calibrate" in steps


def test_limit_counts_training_rows(stores, tmp_path):
    [few, _] = probes.fit(stores["train"], tmp_path / "few", limit=20, **QUICK)
    [more, _] = probes.fit(stores["train"], tmp_path / "more", limit=40, **QUICK)
    assert (len(few.trained_on), len(more.trained_on)) == (20, 40)
    assert np.isin(few.trained_on, more.trained_on).all()
    assert torch.equal(few.validated_on, more.validated_on) and not np.isin(more.trained_on, few.validated_on).any()


def test_where_may_match_only_some_of_the_stores(stores, tmp_path):
    english = stores["val"].where({"language": "English"})
    [probe, _] = probes.fit([english, stores["train"]], tmp_path, where={"language": "French"}, **QUICK)
    french = stores["train"].where({"language": "French"}).array("fingerprint")
    assert sorted([*probe.trained_on.tolist(), *probe.validated_on.tolist()]) == sorted(french)


def test_rows_are_chosen_without_extracting_again(stores, tmp_path):
    [probe, _] = probes.fit(
        stores["train"], tmp_path, val=stores["val"], where={"language": "French"}, limit=30, **QUICK
    )
    assert len(probe.trained_on) == 30
    assert np.isin(probe.trained_on, stores["train"].where({"language": "French"}).array("fingerprint")).all()


def test_rows_of_which_a_probe_reads_nothing_do_not_train_it_and_are_never_flagged(stores, tmp_path, caplog):
    fitted = probes.fit(stores["train"], tmp_path, val=stores["val"], roles="assistant", **QUICK)
    assert "Leaving out 64 of the 96 training rows, which have no token with the role assistant" in caplog.text
    has_reply = stores["val"].array("has_reply")
    scores = score_store(fitted, stores["val"]).score
    assert np.isneginf(scores[:, ~has_reply]).all()
    np.testing.assert_allclose(scores[0, has_reply], fitted[0].validation_scores, atol=0.05)
    assert np.isneginf(score_store(fitted, stores["val"].select([1, 2])).score).all()


def test_overlap_is_reported(stores, tmp_path, caplog):
    probes.fit(stores["train"], tmp_path, val=stores["train"].select(np.arange(6)), **QUICK)
    assert "6 of the 6 exchanges of train ('r0-0', 'r0-1', 'r0-2') also occur in the training data" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregators": "sc-top"}, "Did you mean 'sc-topk'"),
        ({"gama": 0.5}, "Did you mean 'gamma'"),
        ({"k": "many"}, "Cannot read k"),
        ({"k": 0}, "k must be above 0"),
        ({"tau": 2}, "None of the aggregators"),
        ({"layers": "7"}, "no layer 7"),
        ({"roles": "tool"}, "no token with the role tool"),
        ({"memory": "8"}, "with its unit"),
        ({"epochs": 0}, "epochs must be above 0"),
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"device": "cdua"}, "'cdua' is not available"),
        ({"rank": 17}, "rank"),
        ({"limit": 33}, "there are only 32"),
        ({"where": {"langauge": "French"}}, "Did you mean 'language'"),
        ({"where": {"language": "french"}}, "No row of the training data"),
        ({"label_column": "language", "positive": "Frnch"}, "--positive names"),
        ({"categories": "topic"}, "Unknown column 'topic'"),
        ({"aggregators": "token"}, "No token has a label"),
        ({"aggregators": "logistic", "lr": 0.1}, "None of the aggregators"),
    ],
)
def test_bad_settings_name_their_cause(stores, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        probes.fit(stores["val"], tmp_path / "run", **QUICK | options)
    assert not (tmp_path / "run").exists()


def test_labels_must_be_there_and_of_both_classes(stores, model, tmp_path):
    unlabelled = actcache.extract([{"text": "tea"}, {"text": "oak"}], model, tmp_path / "store", device="cpu")
    for store, message in [(unlabelled, "have no label"), (stores["val"].select([0, 2, 4]), "one class only")]:
        with pytest.raises(UserError, match=message):
            probes.fit(store, tmp_path / "run", **QUICK)


def test_eval_refuses_other_models_sites_and_layers_but_not_an_adapter(run, model, tmp_path):
    def store(name, model=model, **options):
        return actcache.extract(tiny.rows(4), model, tmp_path / name, device="cpu", **options)

    for refused, message in [
        (store("a", tiny.save_model(tmp_path / "other", seed=3)), "another model"),
        (store("b", sites="mlp"), "attn is needed"),
        (store("c", layers="0,1"), "0-2 are needed"),
    ]:
        with pytest.raises(UserError, match=message):
            probes.evaluate(run, refused)
    adapted = probes.evaluate(
        run, [store("plain"), store("adapted", adapter=tiny.save_adapter(tmp_path / "lora", model))]
    )
    assert not np.allclose(*(dataset.scores.score for dataset in adapted.datasets))


def test_the_commands_end_to_end_without_transformers(stores, tmp_path):
    train, test = (stores[name].files.location for name in ("train", "test"))
    commands = [
        [
            "fit",
            train,
            "--out",
            "run",
            "--sites",
            "mlp",
            "--aggregators",
            "swim",
            "--epochs",
            "1",
            "--set",
            "bias-lr=0.1,0.2",
        ],
        [
            "calibrate",
            "run/swim-bias_lr0.1-mlp-seed0.safetensors",
            test,
            "--prompts-only",
            "--out",
            "guard.safetensors",
        ],
        ["eval", "guard.safetensors", test, "--out", "report", "--by", "language"],
        ["explain", "guard.safetensors", "--store", test, "--out", "page.html"],
    ]
    script = (
        "import json, sys; from probes.cli import main; from pipeline import cli; assert 'torch' not in sys.modules\n"
        "for command in json.loads(sys.argv[1]): main(command, standalone_mode=False)\n"
        "assert 'transformers' not in sys.modules"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, json.dumps(commands)], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "false alarm" in done.stdout and "\r" not in done.stderr
    assert (
        (tmp_path / "report/metrics.csv")
        .read_text()
        .startswith("probe,aggregator,streaming,site,seed,dataset,n_pos,n_neg,auroc,tpr_at_1pct_fpr,log_auroc,")
    )
    assert (tmp_path / "report/scores.csv").read_text().startswith("probe,dataset,id,label,score\nguard,test,r2-0,0,")


def test_a_mistake_is_one_message(tmp_path):
    result = CliRunner().invoke(main, ["fit", str(tmp_path / "none.zarr"), "--out", str(tmp_path / "run")])
    assert (result.exit_code, result.output.count("\n")) == (1, 1) and "is not an actcache store" in result.output


def test_wide_features_are_not_whitened(stores, tmp_path, monkeypatch):
    monkeypatch.setattr("probes.training.plan.WIDEST_WHITENED", 8)
    with pytest.raises(UserError, match=r"at most 8 features of a layer, and there are 16\. Pass --rank"):
        probes.fit(stores["train"], tmp_path, recipe="whitened")
