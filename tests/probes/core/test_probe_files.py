import json
import shutil
from dataclasses import fields, replace

import pytest
import torch
from click.testing import CliRunner

import actcache
import probes
from actcache import UserError
from probes.cli import main
from probes.core import Probe, Target, identity
from tests import made_up
from tests.manual import REPOSITORY

FORMAT_1 = REPOSITORY / "tests" / "fixtures" / "format-1"


def saved(probe, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(probe.dump())
    return path


def test_a_file_keeps_every_field(tmp_path):
    whole = {"calibrated_on", "calibrated_prompts", "seen_prompts", "reference_ids", "trained_on", "validated_on"}
    whole |= {"seen_earlier_prompts", "seen_groups", "calibrated_groups"}
    probe = made_up.probe(
        "rmattn",
        name="all",
        target=Target("kind", ("a", "b"), "topic", "pets", ("source", "web")),
        rank=2,
        template_options={"enable_thinking": False},
        calibration={"threshold": 0.5, "prompts_only": True},
        validation_labels=torch.tensor([0, 1], dtype=torch.int8),
        **{name: torch.randint(2**56, (3,)) for name in whole},
        **{name: torch.randn(2) for name in ("validation_scores", "reference_logits", "benign_scores")},
    )
    [read] = probes.load(saved(probe, tmp_path / "all.safetensors"))
    for name in {field.name for field in fields(Probe)} - {"path"}:
        value = getattr(probe, name)
        assert torch.equal(getattr(read, name), value) if torch.is_tensor(value) else getattr(read, name) == value


def test_the_digest_follows_what_changes_a_score():
    probe = made_up.probe("swim")
    assert made_up.at(replace(probe, name="other"), 1).digest == probe.digest
    changed = [
        replace(probe, bias=probe.bias + 1e-3),
        made_up.probe("swim", settings={"gamma": 0.2}),
        made_up.probe("swim", site="mlp"),
        made_up.probe("swim", roles=("user",)),
    ]
    assert len({probe.digest, *(each.digest for each in changed)}) == 5


def test_a_file_of_format_1_keeps_its_scores_live_and_when_saved_again(tmp_path):
    [old] = probes.load(FORMAT_1 / "probe.safetensors")
    assert (old.target, old.rank, old.reference_ids, old.prompts_only) == (Target(), None, None, False)
    expected = json.loads((FORMAT_1 / "expected.json").read_text())["scores"]
    for source in (old, saved(old, tmp_path / "new.safetensors")):
        for exchange, score in zip(actcache.open(FORMAT_1 / "store.zarr"), expected, strict=True):
            scorer = probes.Scorer(source, shadow=True)
            scorer.update({"attn": exchange.activations("attn")[None]})
            assert scorer.scores.item() == pytest.approx(score, abs=0.01)


def test_runs_with_the_same_names_load_side_by_side(tmp_path):
    folders = [tmp_path / "a" / "run", tmp_path / "b" / "run", tmp_path / "other"]
    for folder in folders:
        saved(made_up.probe(), folder / "swim.safetensors")
    assert [probe.name for probe in probes.load(folders[1:])] == ["run/swim", "other/swim"]
    loaded = probes.load([probes.load(folder) for folder in folders[:2]])
    assert [(probe.run, probe.name) for probe in loaded] == [("a/run", "a/run/swim"), ("b/run", "b/run/swim")]
    assert [probe.name for probe in probes.load(loaded)] == ["a/run/swim", "b/run/swim"]
    with pytest.raises(UserError, match="Give each probe once"):
        probes.load([folders[0], folders[0]])


def test_half_a_guard_is_not_loaded(tmp_path):
    saved(made_up.probe(), tmp_path / "swim.safetensors")
    (tmp_path / "calibration.json").write_text('{"finished": false}')
    with pytest.raises(UserError, match="unfinished"):
        probes.load(tmp_path)


def test_the_remedy_for_a_damaged_file_works(run, stores, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    damaged = copy / "swim-attn-seed0.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-9])
    with pytest.raises(UserError, match="delete it and then repeat the command"):
        probes.load(copy)
    damaged.unlink()
    probes.fit(stores["train"], copy, val=stores["val"], sites="attn", seeds=2, epochs=4, device="cpu")
    assert len(probes.load(copy)) == len(probes.load(run))


@pytest.mark.parametrize(("model", "revision"), [(None, "c0ffee"), ("owner/first", "c0ffee"), ("owner/mirror", None)])
def test_a_commit_is_asked_only_of_its_own_repository(monkeypatch, model, revision):
    recorded = replace(made_up.MODEL, name="owner/first", revision="c0ffee")
    monkeypatch.setattr(identity, "identify", lambda spec: recorded)
    assert identity.model_of([made_up.probe(model=recorded)], model, None, "cpu", False).revision == revision


def test_info(tmp_path):
    covers = {"fpr": 0.05, "confidence": 0.95, "negatives": 80, "allowed_false_alarms": 0, "prompts_only": False}
    covers |= {"stores": [{"store": "benign", "rows": 80}], "longest_reply": 70, "reply_tokens": 64}
    probe = made_up.at(made_up.probe(target=Target(category="pets\x1b[2J")), 1.5, **covers)
    path = saved(probe, tmp_path / "guard.safetensors")
    text = CliRunner().invoke(main, ["info", str(path)]).output
    assert max(map(len, text.splitlines())) <= 80 and "\x1b" not in text
    for fact in ("made-up", "category pets", "1.500", "80 rows of benign", "at most 5%", "up to 64 tokens"):
        assert fact in " ".join(text.split())
    facts = json.loads(CliRunner().invoke(main, ["info", str(path), "--json"]).output)
    assert facts == probes.info(path) and facts["threshold"] == 1.5
    assert "sc-topk" in CliRunner().invoke(main, ["info", str(FORMAT_1 / "probe.safetensors")]).output
