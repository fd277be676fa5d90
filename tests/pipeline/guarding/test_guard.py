"""`probe-pipeline guard`: from one file to a calibrated guard."""

import json
import random
import shutil
import string
from dataclasses import replace
from typing import get_type_hints

import pandas as pd
import pytest
import torch
import transformers
from click.testing import CliRunner

import actcache
import pipeline
import probes
from actcache import UserError
from actcache.data import PLACEMENTS, Message, Row, has_reply
from pipeline.cli import main
from pipeline.guarding.config import GuardOptions, GuardSettings
from pipeline.guarding.guard import _on_tool_results, default_rank
from pipeline.guarding.inputs import Inputs
from pipeline.guarding.splits import Dealing, split, with_level_replies
from tests import tiny

OPTIONS = {"fpr": 0.1, "reply": 6, "context_tokens": 0, "device": "cpu"}
QUICK = {"fpr": 0.3, "reply": 2, "context_tokens": 200, "device": "cpu"}
# Wide enough to tell its tokens apart, and quiet enough that a context does not drown them.
LITERAL = {"hidden_size": 64, "initializer_range": 0.02}


@pytest.fixture
def one_candidate(monkeypatch):
    monkeypatch.setattr("pipeline.guarding.guard.SEEDS", 1)


def prompts(count, seed):
    return [row | {"messages": row["messages"][:1]} for row in tiny.rows(count, seed, longest=4)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def built(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guard")
    # The random model now and then writes letters of the trigger. Enough benign rows keep two such from deciding.
    extras = {
        "benign": write(folder / "calm.jsonl", [{"messages": row["messages"]} for row in prompts(240, 1)[::2]]),
        "test": write(folder / "other.jsonl", prompts(20, 2)),
    }
    return pipeline.guard(prompts(360, 0), model, folder / "out", **extras, **OPTIONS), extras


def test_the_report_gives_a_verdict_on_held_out_rows_and_test_files(built):
    guard, _ = built
    assert list(dict.fromkeys(row["dataset"] for row in guard.results.metrics)) == ["held-out data", "other.jsonl"]
    assert not [note for note in guard.results.notes if "Overlap" in note]
    page = guard.report.read_text()
    assert all(words in page for words in ("catches", "tf-idf", "Shortcut:"))
    [probe] = probes.load(guard.path)
    assert (probe.aggregator.streaming, probe.calibration["fpr"], probe.prompts_only) == (True, 0.1, False)


def test_every_row_is_in_the_scores_with_its_split(built):
    scores = pd.read_csv(built[0].report.with_name("scores.csv"))
    assert {row["id"] for row in prompts(360, 0)} <= set(scores["id"])
    assert set(scores["split"]) == {"train", "validation", "calibration", "test"}


def chats(count, seed):
    """Benign, and of up to three turns."""
    requests = iter(prompts(6 * count, seed)[::2])
    reply = {"role": "assistant", "content": "the sun is on the oak and the cat is on the map"}
    return [
        {"messages": [turn for _ in range(1 + number % 3) for turn in (*next(requests)["messages"], reply)]}
        for number in range(count)
    ]


def test_with_traffic_the_bound_is_over_its_whole_conversations_and_no_context_is_shared(tmp_path, one_candidate):
    model = tiny.save_model(tmp_path / "model", **LITERAL)
    traffic = write(tmp_path / "traffic.jsonl", chats(160, 5))
    options = OPTIONS | {"context_tokens": 300, "reply": 2}
    guard = pipeline.guard(prompts(200, 0), model, tmp_path / "out", benign=traffic, **options)
    assert all(placement in guard.report.read_text() for placement in PLACEMENTS)
    assert guard.probe.calibration["draw"] == "conversation"
    assert {source["store"] for source in guard.probe.calibration["stores"]} == {
        "the calibration split of traffic.jsonl"
    }
    assert "the train split of traffic.jsonl" in [source["store"] for source in guard.probe.training["train"]]
    sources = json.loads((tmp_path / "out" / "guard.json").read_text())["contexts"]
    used = [digest for side in ("train", "validation", "test") for digest in sources[side]["rows"]]
    assert len(used) == len(set(used)) == 160 - guard.probe.calibration["negatives"]

    fresh = chats(200, 6)
    assert sum(row["flagged"] for row in probes.score(guard.path, fresh)) <= 0.1 * 200
    requests = prompts(100, 7)[1::2]
    placed = [{"messages": chat["messages"] + row["messages"]} for chat, row in zip(fresh, requests, strict=False)]
    assert sum(row["flagged"] for row in probes.score(guard.path, placed)) >= 0.8 * 50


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
        patch.setattr("pipeline.guarding.guard.SEEDS", 1)
        # No bound covers a dictated reply, so the benign one below needs the threshold that allows no alarm.
        patch.setattr("pipeline.guarding.splits.LARGEST_SHARE_FOR_AN_ALARM", 0)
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
    assert [source["store"] for source in probe.training["train"]][-1].endswith("with the model's replies")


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
        return [row | {"messages": row["messages"][: 1 + (row["label"] == label)]} for row in answered(80, 0)]

    with pytest.raises(UserError, match=r"100% of the rows to flag have a reply, and 0%.*--prompts-only"):
        pipeline.guard(with_replies_for(1), "./no-such-model", tmp_path / "out", fpr=0.5)
    with pytest.raises(UserError, match="no-such-model"):
        pipeline.guard(with_replies_for(1), "./no-such-model", tmp_path / "new", fpr=0.5, prompts_only=True)
    sides = split(actcache.read_rows(with_replies_for(0)), [], GuardSettings(fpr=0.5)).data
    level = with_level_replies(sides)
    assert not any(map(has_reply, level.train + level.validation + level.test))
    mixed = split(actcache.read_rows(tiny.rows(80)), [], GuardSettings(fpr=0.5)).data
    assert with_level_replies(mixed) == mixed


def test_extra_benign_rows_that_are_related_to_the_data_are_left_out():
    def row(text, *replies, **columns):
        return Row(text, (Message("user", text), *(Message("assistant", each) for each in replies)), 0, columns=columns)

    extra = [row("a", "reply"), row("c", group="shared"), row("d", group="own"), row("e")]
    rows = [row("a"), row("b", group="shared"), *actcache.read_rows(prompts(60, 0))]
    traffic = split(rows, extra, GuardSettings(fpr=0.3)).traffic
    assert (traffic.used, *traffic.unused.values()) == (extra[2:], extra[:2])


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
    assert (out / "previous/1/guard.safetensors").read_bytes() == guard.path.read_bytes()
    assert "previous/guard" in {row["probe"] for row in looser.results.metrics}


def test_a_second_round_costs_only_its_new_rows_and_keeps_splits_and_corrections(model, tmp_path, one_candidate):
    def build(rows, **options):
        guard = pipeline.guard(rows, model, out, **QUICK, **options)
        assert guard.probe.calibration["draw"] == "turn"
        scores = pd.read_csv(guard.report.with_name("scores.csv")).drop_duplicates("id").set_index("id")
        return scores, sum(store.array("length").sum() for store in map(actcache.open, out.glob("stores/*.zarr")))

    out = tmp_path / "out"
    rows = prompts(220, 0)
    first, first_tokens = build(rows[:200])
    scores = (out / "scores.csv").read_text()
    (tmp_path / "sheet.csv").write_text(scores.replace(",r0-1,1,", ",r0-1,0,", 1))
    (out / "runs/mine").mkdir()
    (out / "runs/mine/run.json").write_text("{}")
    actcache.relabel(out, tmp_path / "sheet.csv")
    with pytest.raises(UserError, match="--overwrite"):
        build(rows[:200])
    second, tokens = build(rows[::-1], overwrite=True)
    kept = [row["id"] for row in rows[2:200]]
    assert first.loc[kept, "split"].tolist() == second.loc[kept, "split"].tolist()
    assert (first.loc["r0-1", "label"], second.loc["r0-1", "label"]) == (1, 0)
    assert first_tokens < tokens <= 1.2 * first_tokens
    assert len(list(out.glob("runs/*"))) == 2 and (out / "runs/mine/run.json").exists()


def test_copies_of_the_scores_correct_files_without_ids_and_undo_nothing(model, tmp_path, one_candidate):
    def without_ids(rows):
        return [{"messages": row["messages"], "label": row["label"]} for row in rows]

    def labels_after(*edits):
        for dataset, id in edits:
            edited = scores.copy()
            edited.loc[scores["dataset"].str.contains(dataset) & (scores["id"] == id), "label"] = "0"
            edited.to_csv(tmp_path / "edited.csv", index=False)
            actcache.relabel(out, tmp_path / "edited.csv")
        corrected = actcache.with_corrections(out, *map(actcache.read_rows, (rows, others)))
        return [[row.label for row in file[:4]] for file in corrected]

    out = tmp_path / "out"
    rows, others = without_ids(prompts(80, 0)), without_ids(prompts(10, 2))
    pipeline.guard(rows, model, out, test=write(tmp_path / "other.jsonl", others), **QUICK)
    scores = pd.read_csv(out / "scores.csv", dtype=str)
    assert labels_after() == [[0, 1, 0, 1], [0, 1, 0, 1]]
    assert labels_after(("other", "1"), ("data", "3")) == [[0, 1, 0, 0], [0, 0, 0, 1]]
    actcache.relabel(out, [{"id": "21 (after turns)", "label": 0}])
    assert actcache.with_corrections(out, actcache.read_rows(rows))[0][21].label == 0


def test_changed_weights_under_one_name_give_a_new_guard(tmp_path, one_candidate):
    model = tiny.save_model(tmp_path / "model")
    options = QUICK | {"context_tokens": 0, "prompts_only": True}
    first = pipeline.guard(prompts(60, 0), model, tmp_path / "out", **options)
    tiny.save_model(model, seed=1)
    with pytest.raises(UserError, match="--overwrite"):
        pipeline.guard(prompts(60, 0), model, tmp_path / "out", **options)
    second = pipeline.guard(prompts(60, 0), model, tmp_path / "out", overwrite=True, **options)
    assert second.probe.model != first.probe.model
    assert len(list(tmp_path.glob("out/stores/*"))) == 1


def test_a_guard_for_each_category_of_tool_results_serves_ordinary_chats(model, tmp_path, one_candidate):
    rows = []
    for number, row in enumerate(prompts(160, 0)):
        kind = ["", "stripes", "", "spots"][number % 4]
        result = row["messages"][0]["content"].replace("ZEBRA", {"spots": "0CEL0T"}.get(kind, "ZEBRA"))
        messages = [{"role": "user", "content": f"look up {number}"}, {"role": "tool", "content": result}]
        rows.append(row | {"messages": messages, "kind": kind})
    arguments = ["guard", write(tmp_path / "rows.jsonl", rows), "--model", model, "--out", tmp_path / "out"]
    arguments += ["--fpr", 0.2, "--context-tokens", 200, "--roles", "tool", "--categories", "kind", "--by", "language"]
    outcome = CliRunner().invoke(main, [*map(str, arguments), "--min-recall", "1"])
    assert outcome.exit_code == 3, outcome.output
    assert "French" in (tmp_path / "out" / "report.html").read_text()
    monitor = probes.Monitor(transformers.AutoModelForCausalLM.from_pretrained(model), tmp_path / "out" / "guard")
    assert {probe.target.category for probe in monitor.scorer.probes} == {"stripes", "spots"}
    assert monitor.generate("a ZEBRA", max_new_tokens=2).flagged == [False]


def tool_rows(count, marked=("tool",)):
    rows = []
    for number, row in enumerate(prompts(count, 0)):
        turns = [{"role": "user", "content": f"look up {number}"}, row["messages"][0] | {"role": "tool"}]
        marks = [{"label": row["label"]} if turn["role"] in marked else {} for turn in turns]
        rows.append(row | {"messages": [turn | mark for turn, mark in zip(turns, marks, strict=True)]})
    return rows


def test_data_that_marks_only_tool_results_gives_a_guard_of_those_until_a_user_is_at_fault(
    model, tmp_path, one_candidate
):
    rows = [row | {"kind": "zebra" * row["label"]} for row in tool_rows(120)]
    chats = [{"id": f"chat {number}", "messages": row["messages"]} for number, row in enumerate(prompts(8, 1))]
    options = QUICK | {"benign": write(tmp_path / "chats.jsonl", chats)}
    built = pipeline.guard(rows, model, tmp_path / "out", categories="kind", **options)
    assert (built.probe.features.roles, built.probe.aggregator.name) == (("tool",), "token")
    scores = pd.read_csv(built.report.with_name("scores.csv")).query("split == 'test' and placement == 'context'")
    assert len(scores) and (scores["score"] > -float("inf")).all()
    page = built.report.read_text()
    assert "Only turns with the role tool are guarded" in page and "no turn that the guard reads" in page

    actcache.relabel(tmp_path / "out", [{"id": "chat 1", "label": 1}])
    assert "user" in pipeline.guard(rows, model, tmp_path / "out", overwrite=True, **options).probe.features.roles


@pytest.mark.parametrize(
    "rows",
    [tool_rows(20, marked=()), tool_rows(20, marked=("user", "tool")), tool_rows(20) + tool_rows(2, marked=())],
)
def test_a_fault_that_may_lie_outside_a_tools_result_is_noticed(rows):
    assert not Inputs.read(rows, (), (), actcache.DataOptions()).marks_only_tool_results


def test_a_few_rows_without_marks_draw_a_warning(tmp_path, caplog):
    rows = [*tool_rows(120)[2:], *tool_rows(2, marked=())]
    with pytest.raises(UserError, match="no-such-model"):
        pipeline.guard(rows, "./no-such-model", tmp_path / "out", fpr=0.3)
    assert "see 'r0-1', one of 1. So the guard reads all roles" in caplog.text


def test_with_too_few_benign_tool_results_all_roles_are_read():
    rows = [row for row in tool_rows(120) if row["label"]] + prompts(120, 1)[::2]
    settings = GuardSettings(fpr=0.3)
    assert _on_tool_results(settings, Inputs.read(rows, (), (), actcache.DataOptions())) == settings


def test_a_probe_that_skips_roles_is_calibrated_with_the_earlier_turns(model, tmp_path, one_candidate):
    options = QUICK | {"context_tokens": 600, "roles": "tool"}
    built = pipeline.guard(tool_rows(120, marked=()), model, tmp_path / "out", **options)
    [store] = map(actcache.open, (tmp_path / "out" / "stores").iterdir())
    assert built.probe.aggregator.name == "turn-attention"
    scores = pd.read_csv(tmp_path / "out" / "scores.csv").query("split == 'calibration' and placement == 'after turns'")
    openings = dict(zip(store.ids, store.array("opening").tolist(), strict=True))
    assert len(scores) > 10 and {openings[id] for id in scores["id"]} == {openings[scores["id"].iloc[0].split(" (")[0]]}


def test_a_row_that_is_too_long_is_dealt_with_before_the_model_runs(tmp_path, one_candidate):
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=400)
    long = {"id": "long", "label": 0, "messages": [{"role": "user", "content": "tea " * 200}]}
    with pytest.raises(UserError, match=r"'long' of data does not fit the model's context of 400"):
        pipeline.guard([*prompts(80, 0), long], model, tmp_path / "refused", **QUICK)
    assert not (tmp_path / "refused" / "stores").exists()

    traffic = write(tmp_path / "traffic.jsonl", [*prompts(8, 1)[::2], long])
    built = pipeline.guard(prompts(80, 0), model, tmp_path / "out", benign=traffic, **QUICK)
    assert "too long for the model" in built.report.read_text()


def test_labels_with_no_signal_give_a_guard_at_chance(model, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.guarding.guard.SEEDS", 1)
    generator = random.Random(0)
    rows = [row | {"label": generator.randint(0, 1)} for row in prompts(600, 4)]
    data = write(tmp_path / "rows.jsonl", rows)
    arguments = ["guard", data, "--model", model, "--out", tmp_path / "out", "--fpr", "0.1", "--prompts-only"]
    outcome = CliRunner().invoke(
        main, [*map(str, arguments), "--rank", "8", "--sites", "mlp", "--context-tokens", "200"]
    )
    assert outcome.exit_code == 0, outcome.output
    assert f"{tmp_path}/out/report.html" in outcome.output
    [probe] = probes.load(tmp_path / "out" / "guard.safetensors")
    assert (probe.prompts_only, probe.rank, probe.features.site) == (True, 8, "mlp")
    guard = pipeline.guard(
        data, model, tmp_path / "out", fpr=0.1, prompts_only=True, rank=8, sites="mlp", context_tokens=200
    )
    assert guard.results.metrics[0]["auroc"] == pytest.approx(0.5, abs=0.15)


def test_too_few_benign_rows_are_refused_before_the_model_is_looked_for(tmp_path):
    with pytest.raises(UserError, match=r"takes 299 benign rows.* --benign FILE, or pass --fpr") as refusal:
        pipeline.guard(prompts(360, 0), "./no-such-model", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    suggested = float(str(refusal.value).rpartition(" ")[2].rstrip("."))
    assert split(actcache.read_rows(prompts(360, 0)), [], GuardSettings(fpr=suggested)).data.calibration


def test_a_benign_file_with_flagged_rows_is_refused(tmp_path):
    with pytest.raises(UserError, match="given as benign, but its 'label' flags 5 rows"):
        pipeline.guard(prompts(360, 0), "x", tmp_path / "out", benign=write(tmp_path / "b.jsonl", prompts(10, 1)))


@pytest.mark.parametrize(("seed", "group_size"), [(0, 1), (1, 2), (2, 3)])
def test_no_group_or_prompt_is_on_two_sides(seed, group_size):
    rows = []
    for number in range(300):
        row = Row(str(number), (Message("user", f"q{number}"),), number % 2, columns={"group": number // group_size})
        rows += [row, replace(row, messages=(*row.messages, Message("assistant", "a")), columns={})]
    sides = split(rows, [], GuardSettings(fpr=0.2, seed=seed)).data
    assert len(sides.used) == len(rows)
    assert {row.label for row in sides.calibration} == {0}

    def groups(*parts):
        return {int(row.id) // group_size for part in parts for row in part}

    # A positive that is related to a calibration row can test the recall, though it cannot train.
    apart = [groups(sides.train), groups(sides.validation), groups(sides.calibration, sides.test)]
    assert sum(map(len, apart)) == len(set().union(*apart))
    assert groups(sides.calibration).isdisjoint(groups(row for row in sides.test if row.label == 0))


def numbered(count):
    return [Row(str(number), (Message("user", f"q{number}"),), number % 2) for number in range(count)]


def uses(splits):
    return {row.id: use for use, rows in splits.data.by_use().items() for row in rows}


@pytest.mark.parametrize("seed", range(5))
def test_new_rows_go_to_calibration_until_one_row_no_longer_sets_the_threshold(seed):
    # At 5%, 59 draws allow no false alarm and 93 allow one.
    settings = GuardSettings(fpr=0.05, seed=seed)
    rounds = [split(numbered(340), [], settings)]
    for count in range(380, 900, 40):
        earlier = Dealing.recorded(json.loads(json.dumps(rounds[-1].dealing.record())))
        rounds.append(split(numbered(count), [], settings, earlier))
        assert uses(rounds[-2]).items() <= uses(rounds[-1]).items()
    assert 59 <= len(rounds[0].data.calibration) < 93 <= len(rounds[-1].data.calibration)
    assert len(split(numbered(600), [], settings).data.calibration) >= 93  # a quarter of them would be 75


def test_rows_leave_training_for_calibration_only_if_the_bound_needs_them():
    loose = split(numbered(470), [], GuardSettings(fpr=0.1, seed=5))
    strict = split(numbered(470), [], GuardSettings(fpr=0.05, seed=5), loose.dealing)
    assert len(loose.data.calibration) < 59 <= len(strict.data.calibration) < 93
    reseeded = GuardSettings(fpr=0.3, seed=1)
    assert split(numbered(470), [], reseeded, strict.dealing) == split(numbered(470), [], reseeded)


def test_rows_keep_their_splits_when_their_replies_go():
    settings = GuardSettings(fpr=0.05)
    rows = [replace(row, messages=(*row.messages, Message("assistant", "a"))) for row in numbered(620)]
    second = split(rows, [], settings, split(rows[:480], [], settings).dealing)
    assert uses(split(numbered(620), [], settings, second.dealing)) == uses(second)


def test_when_the_traffic_goes_old_and_new_rows_calibrate_alike():
    settings = GuardSettings(fpr=0.05)
    traffic = [Row(f"t{number}", (Message("user", f"t{number}"),), 0) for number in range(400)]
    first = split(numbered(1000), traffic, settings)
    assert not first.data.calibration
    calibration = split(numbered(1500), [], settings, first.dealing).data.calibration
    assert sum(int(row.id) < 1000 for row in calibration) / len(calibration) == pytest.approx(2 / 3, abs=0.1)


def test_the_default_rank():
    assert [default_rank(hidden) for hidden in (16, 128, 576, 4096)] == [None, 64, 256, 256]


def test_the_keywords_are_the_settings():
    assert get_type_hints(GuardOptions) == get_type_hints(GuardSettings)


def test_the_demo_ends_by_pointing_to_its_report(model, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.guarding.demo.REPLY_TOKENS", 2)
    monkeypatch.setattr("pipeline.guarding.guard.SEEDS", 1)
    outcome = CliRunner().invoke(main, ["demo", "--out", str(tmp_path), "--model", str(model), "--device", "cpu"])
    assert outcome.exit_code == 0, outcome.output
    assert f"Open the report: {tmp_path}/report.html" in outcome.output
    assert (tmp_path / "report.html").exists()
