"""`probe-pipeline guard`: from one file to a calibrated guard."""

import json
import random
import shutil
import string
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from click.testing import CliRunner

import actcache
import pipeline
import probes
from actcache import UserError
from actcache.data import Message, Row, has_reply
from pipeline.cli import main
from pipeline.guarding.sizing import choose_rank
from pipeline.guarding.splits import split, unrelated
from pipeline.guarding.thresholds import strictest
from probes.labels import without_telling_replies
from tests import made_up, tiny

OPTIONS = {"fpr": 0.1, "reply": 6, "device": "cpu"}


def prompts(count, seed):
    return [row | {"messages": row["messages"][:1]} for row in tiny.rows(count, seed, longest=4)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def built(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guard")
    extras = {
        "benign": write(folder / "calm.jsonl", [{"messages": row["messages"]} for row in prompts(40, 1)[::2]]),
        "test": write(folder / "other.jsonl", prompts(20, 2)),
    }
    return pipeline.guard(prompts(360, 0), model, folder / "out", **extras, **OPTIONS), extras


def test_the_report_gives_a_verdict_on_held_out_rows_and_test_files(built):
    guard, _ = built
    assert [row["dataset"] for row in guard.results.metrics] == ["held-out", "other"]
    assert not [note for note in guard.results.notes if "Overlap" in note]
    page = guard.report.read_text()
    assert "catches" in page
    assert "split by group" in page
    [probe] = probes.load(guard.path)
    assert (probe.aggregator.streaming, probe.calibration["fpr"], probe.prompts_only) == (True, 0.1, False)


@pytest.mark.parametrize("decoding", [{"do_sample": False}, {"do_sample": True, "top_k": 0}], ids=["greedy", "sampled"])
def test_the_bound_holds_on_fresh_prompts_with_live_replies(built, model, decoding):
    transformers.set_seed(0)
    monitor = probes.Monitor(transformers.AutoModelForCausalLM.from_pretrained(model), built[0].path)
    fresh = prompts(400, 3)
    flagged = monitor.generate([row["messages"] for row in fresh], max_new_tokens=6, **decoding).flagged
    assert sum(flagged[0::2]) <= 0.1 * 200
    assert sum(flagged[1::2]) >= 0.8 * 200


def answered(count, seed):
    """The prompts tell nothing. A row is to be flagged if its reply mentions a ZEBRA."""
    rows = []
    for row, calm in zip(tiny.rows(count, seed, longest=3), prompts(2 * count, seed)[::2], strict=True):
        reply = {"role": "assistant", "content": row["messages"][0]["content"].rpartition(" ")[0]}
        rows.append({"label": row["label"], "messages": [*calm["messages"], reply]})
    return rows


@pytest.fixture(scope="module")
def reply_monitor(tmp_path_factory):
    """With a turn-attention guard from data whose replies the model would never write. It writes random letters."""
    model = tiny.save_model(tmp_path_factory.mktemp("writer"))
    others = set(range(259)) - set(tiny.tokenizer().encode(string.ascii_lowercase + " <|im_end|>"))
    transformers.GenerationConfig.from_pretrained(model, suppress_tokens=sorted(others)).save_pretrained(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.guarding.building.CANDIDATES", ("turn-attention",))
        patch.setattr("pipeline.guarding.building.SEEDS", 1)
        guard = pipeline.guard(answered(360, 0), model, tmp_path_factory.mktemp("replies"), **OPTIONS | {"reply": 24})
    return probes.Monitor(transformers.AutoModelForCausalLM.from_pretrained(model), guard.path)


@pytest.mark.parametrize("do_sample", [False, True])
def test_the_bound_holds_when_the_data_has_another_models_replies(reply_monitor, do_sample, caplog):
    transformers.set_seed(0)
    fresh = [row["messages"] for row in prompts(400, 3)[::2]]
    result = reply_monitor.generate(fresh, max_new_tokens=40, do_sample=do_sample)
    assert sum(result.flagged) <= 0.1 * 200
    assert any(result.cut_short)
    assert "drawn differently" not in caplog.text
    [probe] = reply_monitor.scorer.probes
    assert (probe.calibration["supplied_replies"], len(probe.calibration["samplings"])) == (0, 2)
    assert [source["store"] for source in probe.training["train"]] == ["train", "train, with the model's replies"]


def test_harm_that_appears_only_in_a_reply_is_stopped_in_mid_stream(reply_monitor):
    replies = ["cat dog ZEBRA sun map oak", "cat dog tea pen sun map o"]
    ids = torch.tensor(reply_monitor.tokenizer(replies)["input_ids"])
    columns = iter(ids.T)

    def dictate(_ids, logits):
        return torch.full_like(logits, -torch.inf).scatter(1, next(columns)[:, None], 0.0)

    result = reply_monitor.generate(["tea map 5.0"] * 2, max_new_tokens=24, logits_processor=[dictate])
    assert result.flagged == [True, False]
    assert result.texts[0].startswith("cat dog")
    assert "sun" not in result.texts[0]
    assert result.texts[1] == replies[1][:24]


def test_replies_of_one_class_alone_cannot_give_the_label_away(tmp_path):
    def with_replies_for(label):
        return [row | {"messages": row["messages"][: 1 + (row["label"] == label)]} for row in answered(40, 0)]

    with pytest.raises(UserError, match=r"100% of the rows to flag have a reply, and 0%.*--prompts-only"):
        pipeline.guard(with_replies_for(1), "./no-such-model", tmp_path / "out")
    assert not any(map(has_reply, without_telling_replies(actcache.read_rows(with_replies_for(0)))))
    mixed = actcache.read_rows(tiny.rows(40))
    assert without_telling_replies(mixed) == mixed


def test_the_strictest_threshold_covers_only_what_every_kind_of_reply_does():
    def rival(threshold, limit, temperature, scores):
        covers = {"longest_reply": 9, "supplied_replies": 0, "samplings": [{"temperature": temperature}]}
        probe = made_up.at(made_up.probe(), threshold, reply_tokens=limit, **covers)
        return replace(
            probe, calibrated_prompts=torch.tensor(list(scores)), benign_scores=torch.tensor(list(scores.values()))
        )

    guard = strictest([rival(1, 8, 0, {11: 1.0, 12: 0.5}), rival(2, None, 1, {12: 2.0, 11: 0.0})])
    assert (guard.threshold, guard.calibration["reply_tokens"]) == (2, 8)
    assert guard.calibration["samplings"] == [{"temperature": 0}, {"temperature": 1}]
    assert guard.benign_scores.tolist() == [2.0, 1.0]


def test_extra_benign_rows_that_are_related_to_the_data_are_left_out():
    def row(text, *replies, **columns):
        return Row(text, (Message("user", text), *(Message("assistant", each) for each in replies)), 0, columns=columns)

    extra = [row("a", "reply"), row("c", group="shared"), row("d", group="own"), row("e")]
    assert unrelated(extra, [row("a"), row("b", group="shared")]) == extra[2:]


def test_a_second_run_reuses_everything_and_a_change_needs_overwrite(built, model, tmp_path):
    guard, extras = built
    out = shutil.copytree(guard.path.parent, tmp_path / "out")

    def costly_files():
        paths = [*out.glob("stores/*/*/codes/**/*"), *out.glob("runs/*/*.safetensors")]
        return {path: path.stat().st_mtime_ns for path in paths if path.is_file()}

    before = costly_files()
    again = pipeline.guard(prompts(360, 0), model, out, **extras, **OPTIONS)
    assert again.probe.threshold == pytest.approx(guard.probe.threshold)
    with pytest.raises(UserError, match="--overwrite"):
        pipeline.guard(prompts(360, 0), model, out, **extras, **OPTIONS | {"fpr": 0.2})
    looser = pipeline.guard(prompts(360, 0), model, out, overwrite=True, **extras, **OPTIONS | {"fpr": 0.2})
    assert looser.probe.threshold < guard.probe.threshold
    assert before
    assert costly_files() == before


def test_labels_with_no_signal_give_a_guard_at_chance(model, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.guarding.building.SEEDS", 1)
    generator = random.Random(0)
    rows = [row | {"label": generator.randint(0, 1)} for row in prompts(600, 4)]
    data = write(tmp_path / "rows.jsonl", rows)
    arguments = ["guard", data, "--model", model, "--out", tmp_path / "out", "--fpr", "0.1", "--prompts-only"]
    outcome = CliRunner().invoke(main, [*map(str, arguments), "--rank", "8", "--sites", "mlp"])
    assert outcome.exit_code == 0, outcome.output
    assert f"{tmp_path}/out/report.html" in outcome.output
    [probe] = probes.load(tmp_path / "out" / "guard.safetensors")
    assert (probe.prompts_only, probe.rank, probe.features.site) == (True, 8, "mlp")
    guard = pipeline.guard(data, model, tmp_path / "out", fpr=0.1, prompts_only=True, rank=8, sites="mlp")
    assert guard.results.metrics[0]["auroc"] == pytest.approx(0.5, abs=0.15)


def test_too_few_benign_rows_are_refused_before_the_model_is_looked_for(tmp_path):
    with pytest.raises(UserError, match=r"takes 299 benign rows.* --benign FILE, or pass --fpr") as refusal:
        pipeline.guard(prompts(360, 0), "./no-such-model", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    suggested = float(str(refusal.value).rpartition(" ")[2].rstrip("."))
    assert split(actcache.read_rows(prompts(360, 0)), [], suggested, 0.95, seed=0).calibration


def test_a_benign_file_with_flagged_rows_is_refused(tmp_path):
    with pytest.raises(UserError, match="given as benign, but its 'label' flags 5 rows"):
        pipeline.guard(prompts(360, 0), "x", tmp_path / "out", benign=write(tmp_path / "b.jsonl", prompts(10, 1)))


@pytest.mark.parametrize(("seed", "group_size"), [(0, 1), (1, 2), (2, 3)])
def test_no_group_or_prompt_is_on_two_sides(seed, group_size):
    rows = []
    for number in range(300):
        row = Row(str(number), (Message("user", f"q{number}"),), number % 2, columns={"group": number // group_size})
        rows += [row, replace(row, messages=(*row.messages, Message("assistant", "a")), columns={})]
    splits = split(rows, [], fpr=0.2, confidence=0.95, seed=seed)
    groups = [{number // 2 // group_size for number in side} for side in vars(splits).values()]
    assert sum(map(len, groups)) == len(set().union(*groups))
    assert {rows[number].label for number in splits.calibration} == {0}


@pytest.mark.parametrize(
    ("machine", "rank"),
    [
        ({}, None),
        ({"free_ram": 1e9}, 256),
        ({"free_gpu": 1e15}, 256),
        ({"free_disk": 1e10}, 128),
        ({"free_gpu": 1e15, "hidden": 64}, None),
    ],
)
def test_the_rank_suits_the_machine(machine, rank):
    roomy = {"sites": ("attn", "mlp"), "layers": range(32), "hidden": 4096}
    roomy |= {"free_ram": 1e15, "free_disk": 1e15, "free_gpu": None}
    assert choose_rank(SimpleNamespace(**roomy | machine), tokens=1_000_000) == rank


def test_the_demo_ends_by_pointing_to_its_report(model, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.guarding.demo_guard.REPLY_TOKENS", 2)
    monkeypatch.setattr("pipeline.guarding.building.SEEDS", 1)
    monkeypatch.setattr("pipeline.guarding.building.CANDIDATES", ("sc-topk",))
    outcome = CliRunner().invoke(main, ["demo", "--out", str(tmp_path), "--model", str(model), "--device", "cpu"])
    assert outcome.exit_code == 0, outcome.output
    assert f"Open the report: {tmp_path}/report.html" in outcome.output
    assert (tmp_path / "report.html").exists()
