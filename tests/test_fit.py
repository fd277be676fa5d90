"""`probes fit` and probe files, as a user meets them."""

import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner

import actcache
import probes
from actcache import UserError
from probes.aggregators import AGGREGATORS
from probes.bank.scoring import score_store
from probes.cli import main
from probes.core import probe as probe_module
from probes.core.outputs import OutputFolder
from probes.labels import splits
from probes.training import trainer as training
from tests import tiny

QUICK = {"sites": "attn", "aggregators": "mean,sc-topk", "epochs": 2, "device": "cpu"}


def test_by_default_every_aggregator_learns_on_every_site(stores, tmp_path):
    fitted = probes.fit(stores["train"], tmp_path, device="cpu")
    assert {path.name for path in tmp_path.glob("*.safetensors")} == {
        f"{name}-{site}-seed0.safetensors" for name in AGGREGATORS for site in ("attn", "mlp", "resid")
    }
    aurocs = probes.evaluate(fitted, stores["test"]).column("auroc")
    assert aurocs.min() > 0.6 and aurocs.mean() > 0.9  # chance is 0.5 ± 0.023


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
    monkeypatch.setattr(training, "ranking_loss", lambda *_: next(losses))
    mean, top_k = probes.fit(stores["train"], tmp_path / "long", **options | {"epochs": 6})
    assert (mean.training["curves"]["val"], mean.training["best_epoch"], top_k.training["best_epoch"]) == (
        [3, 1, 2, 2],
        2,
        6,
    )
    torch.testing.assert_close(mean.weight, two_epochs[0].weight, atol=1e-5, rtol=1e-3)


def test_promise_6_an_interrupted_fit_resumes_from_its_last_epoch(stores, tmp_path, monkeypatch):
    options = QUICK | {"sites": "attn,mlp", "epochs": 3, "patience": 3}
    unbroken, epochs, run_epoch = (
        probes.fit(stores["train"], tmp_path / "whole", **options),
        [],
        training.Trainer.train_epoch,
    )

    def interrupt_the_fifth(self, bank, active, epoch, advance):
        epochs.append(epoch)
        if len(epochs) == 5:
            raise KeyboardInterrupt
        return run_epoch(self, bank, active, epoch, advance)

    monkeypatch.setattr(training.Trainer, "train_epoch", interrupt_the_fifth)
    with pytest.raises(KeyboardInterrupt):
        probes.fit(stores["train"], tmp_path / "run", **options)
    with pytest.raises(UserError, match="unfinished"):
        probes.load(tmp_path / "run")
    for _ in range(2):  # the second finds nothing to do
        resumed = probes.fit(stores["train"], tmp_path / "run", **options)
    assert epochs == [0, 1, 2, 0, 1, 1, 2]
    assert all(torch.equal(a.weight, b.weight) for a, b in zip(unbroken, resumed, strict=True))
    assert not list((tmp_path / "run").glob(".checkpoint*"))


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


def test_promise_7_damaged_foreign_and_newer_probe_files_are_refused(run, tmp_path, monkeypatch):
    probe, path = probes.load(run)[0], tmp_path / "probe.safetensors"
    data = probe.dump()
    flipped = [
        data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (data.index(b"variant") + 12, len(data) - 1)
    ]
    for content in (*flipped, data[:-9], b"", safetensors.torch.save({"weight": torch.ones(1)})):
        path.write_bytes(content)
        with pytest.raises(UserError, match="not a probe file, or is damaged"):
            probes.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(probe_module, "FORMAT_VERSION", 99)
        path.write_bytes(probe.dump())
    with pytest.raises(UserError, match="format 99"):
        probes.load(path)


def test_the_held_out_share_is_stratified_and_keeps_groups_and_twins_whole(model, tmp_path):
    rows = [row | {"group": f"g{number // 4}"} if number < 40 else row for number, row in enumerate(tiny.rows(60))]
    store = actcache.extract(rows + rows[40:], model, tmp_path / "store", layers=0, device="cpu")
    [train], [val] = splits.hold_out([store], seed=0)
    assert len(train) + len(val) == 80 and 12 <= len(val) <= 20 and 0.4 <= val.array("label").mean() <= 0.6
    assert set(train.column("group")) & set(val.column("group")) <= {None}
    assert not set(train.ids) & set(val.ids)


def test_rows_are_chosen_without_extracting_again(stores, tmp_path):
    [probe, _] = probes.fit(
        stores["train"], tmp_path, val=stores["val"], where={"language": "French"}, limit=30, **QUICK
    )
    assert len(probe.trained_on) == 30
    assert np.isin(probe.trained_on, stores["train"].where({"language": "French"}).array("fingerprint")).all()


def test_overlap_is_reported(stores, tmp_path, caplog):
    probes.fit(stores["train"], tmp_path, val=stores["train"].select(np.arange(6)), **QUICK)
    assert "6 of the 6 exchanges of train also occur in the training data" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregators": "sc-top"}, "Did you mean 'sc-topk'"),
        ({"gama": 0.5}, "Did you mean 'gamma'"),
        ({"k": "many"}, "Cannot read k"),
        ({"k": 0}, "k must be above 0"),
        ({"tau": 2}, "None of the aggregators"),
        ({"layers": "7"}, "no layer 7"),
        ({"roles": "assistant"}, "no token with the role assistant"),
        ({"memory": "8"}, "with its unit"),
        ({"epochs": 0}, "epochs must be above 0"),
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
        ["calibrate", "run/swim-bias_lr0.1-mlp-seed0.safetensors", test, "--out", "guard.safetensors"],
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
    assert "At the calibrated threshold" in done.stdout and "\r" not in done.stderr
    assert (
        (tmp_path / "report/metrics.csv")
        .read_text()
        .startswith("probe,aggregator,streaming,site,seed,dataset,n_pos,n_neg,auroc,tpr_at_1pct_fpr,log_auroc,")
    )
    assert (tmp_path / "report/scores.csv").read_text().startswith("probe,dataset,id,label,score\nguard,test,r2-0,0,")


def test_a_mistake_is_one_message(tmp_path):
    result = CliRunner().invoke(main, ["fit", str(tmp_path / "none.zarr"), "--out", str(tmp_path / "run")])
    assert (result.exit_code, result.output.count("\n")) == (1, 1) and "is not an actcache store" in result.output
