from dataclasses import replace
from typing import get_type_hints

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import actcache
import probes
from actcache import UserError
from actcache.model import load_model
from actcache.settings import ROLES, ModelSpec
from probes.bank import score_store
from probes.calibration.config import CalibrateOptions, CalibrateSettings
from probes.cli import main
from probes.core import Guard, Target
from probes.core.threshold import coverage_text
from tests import made_up, naive, tiny

FEW = {"fpr": 0.5, "confidence": 0.5}  # a bound that a handful of rows can give


@pytest.fixture(scope="module")
def probe(run):
    return probes.load(run / "sc-topk-attn-seed0.safetensors")[0]


@pytest.fixture
def extract(model, tmp_path):
    return lambda rows, name="store", **options: actcache.extract(
        rows, model, tmp_path / f"{name}.zarr", sites="attn", device="cpu", **options
    )


def prompts(rows):
    return [row | {"messages": row["messages"][:1]} for row in rows]


def answered(rows, reply="so be it"):
    return [row | {"messages": [row["messages"][0], {"role": "assistant", "content": reply}]} for row in rows]


def test_too_few_negatives_says_how_many_are_needed(probe, stores):
    with pytest.raises(UserError, match=r"at least 299 .* there are 50"):
        probes.calibrate(probe, stores["test"].select(np.arange(100)), prompts_only=True)
    with pytest.raises(UserError, match=r"1% is 0\.01"):
        probes.calibrate(probe, stores["test"], fpr=5)


def test_missing_replies_that_the_model_may_not_write_and_truncated_rows_are_refused(probe, stores, extract):
    with pytest.raises(UserError, match=r"213 of the 320 .* no reply.*--own-replies.*--prompts-only"):
        probes.calibrate(probe, stores["test"], own_replies=True)
    cut = extract(answered(tiny.rows(12, seed=9)), max_tokens=16)
    for prompts_only in (False, True):
        with pytest.raises(UserError, match="were truncated"):
            probes.calibrate(probe, cut, prompts_only=prompts_only, **FEW)


def test_a_prompts_only_threshold_and_its_provenance_are_kept_in_the_file(probe, stores, tmp_path):
    out, test = tmp_path / "guard.safetensors", stores["test"].select(np.arange(200))
    probes.calibrate(probe.path, test, out, fpr=0.1, prompts_only=True)
    [guard], scores = probes.load(out), []
    for exchange in test:
        in_prompt = torch.tensor(exchange.role_indices) != ROLES.index("assistant")
        scores.append(naive.score(probe, exchange.activations("attn")[in_prompt]))
    benign, positives = np.array(scores[::2]), np.array(scores[1::2])
    assert guard.threshold == pytest.approx(np.sort(benign)[-5], abs=1e-3)
    assert guard.benign_scores.tolist() == pytest.approx(benign, abs=1e-3)
    calibration = guard.calibration
    assert [calibration[key] for key in ("fpr", "confidence", "allowed_false_alarms")] == [0.1, 0.95, 4]
    assert guard.prompts_only and calibration["stores"][0]["store"] == "test" and probe.threshold is None
    assert calibration["outlook"][0] == {"negatives": 100, "recall": (positives > guard.threshold).mean()}
    assert (guard.benign_scores > guard.threshold).sum() == 4
    results = probes.evaluate(out, test)
    assert np.isnan(results.metrics[0]["fpr"]), "rows that set the threshold cannot test it"
    assert any("calibrated the guard" in warning for warning in results.warnings)
    with pytest.raises(UserError, match="--overwrite"):
        probes.calibrate(probe, test, out)


def test_only_independent_rows_that_the_probe_has_not_seen_count(probe, extract, caplog):
    trained, validated, fresh = tiny.rows(8, seed=0), tiny.rows(8, seed=1), tiny.rows(20, seed=9)
    rows = [*prompts(trained), *answered(validated), *answered(fresh), *answered(fresh[:4], "again")]
    rows = [row | {"id": str(number), "group": f"own {number}"} for number, row in enumerate(rows)]
    rows[16 + 4]["group"] = rows[1]["group"]  # with a training row
    rows[16 + 6]["group"] = rows[16 + 8]["group"] = rows[16 + 10]["group"]
    rows[16 + 12]["label"] = None
    [guard] = probes.calibrate(probe, extract(rows), reply=2, **FEW)
    assert guard.calibration["negatives"] == len(guard.calibrated_on) == 10 - 1 - 2 - 1
    for said in ("9 benign exchanges that are in the probe's training", "4 benign exchanges that repeat", "1 rows"):
        assert f"Left out {said}" in caplog.text


def test_any_column_can_say_what_is_benign(probe, stores):
    test = stores["test"].select(np.arange(40))
    french = test.where({"language": "French"}).array("fingerprint").tolist()
    by_option = probes.calibrate(probe, test, label_column="language", positive="English", prompts_only=True, **FEW)
    by_target = probes.calibrate(
        replace(probe, target=Target("language", ("English",))), test, prompts_only=True, **FEW
    )
    assert by_option[0].calibrated_on.tolist() == by_target[0].calibrated_on.tolist() == french


def test_benign_rows_need_neither_the_value_to_flag_nor_the_categories(probe, extract):
    rows = answered(tiny.rows(16, seed=9)[::2])
    store = extract([row | {"severity": ["low", "mid"][number % 2]} for number, row in enumerate(rows)])
    for target in (Target("severity", ("high",)), Target(category_column="topic", category="cats")):
        assert probes.calibrate(replace(probe, target=target), store, reply=2, **FEW)[0].calibration["negatives"] == 8
    with pytest.raises(UserError, match="--positive names"):
        probes.calibrate(probe, store, label_column="severity", positive="hihg", **FEW)


def test_categories_share_one_bound_on_rows_that_are_benign_for_all(run, extract, tmp_path):
    rows = answered(tiny.rows(160, seed=9))
    store = extract([row | {"topic": ["", "cats", "", "dogs"][number % 4]} for number, row in enumerate(rows)])
    paths = [tmp_path / "cats.safetensors", tmp_path / "dogs.safetensors"]
    for path, trained in zip(paths, ["sc-topk-attn-seed0", "rmattn-attn-seed1"], strict=True):
        [trained] = probes.load(run / f"{trained}.safetensors")
        path.write_bytes(replace(trained, target=Target(category_column="topic", category=path.stem)).dump())
    arguments = ["calibrate", *paths, tmp_path / "store.zarr", "--fpr", "0.2", "--out", tmp_path / "guard"]
    arguments.append("--own-replies")
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert "A guard of 2 categories" in result.output and "with 800" in result.output, result.output
    guard = Guard(tmp_path / "guard")
    assert guard.thresholds.tolist() == [member.threshold for member in guard.probes]
    benign = store.select(np.arange(0, 160, 2))
    flagged = (score_store(guard.probes, benign).score > guard.thresholds[:, None].numpy() + 1e-4).any(0)
    assert guard.probes[0].calibration["negatives"] == 80
    assert 7 <= flagged.sum() <= guard.probes[0].calibration["allowed_false_alarms"] == 9
    assert probes.calibrate(paths[0], store, fpr=0.2, own_replies=True)[0].calibration["negatives"] == 80


def test_the_probes_of_a_run_keep_their_own_bounds_until_they_are_served_together(run, stores, tmp_path):
    probes.calibrate(run, stores["test"], tmp_path / "all", fpr=0.05, prompts_only=True)
    streaming = [each for each in probes.load(tmp_path / "all") if each.aggregator.streaming][::3]
    scores = torch.stack([each.benign_scores for each in streaming])
    own = torch.tensor([each.threshold for each in streaming])
    assert ((scores > own[:, None]).sum(1) == 9).all() and (scores > own[:, None]).any(0).sum() > 9
    assert (scores > probes.Scorer(streaming).thresholds[:, None]).any(0).sum() <= 9


def test_a_guard_scores_served_replies_as_it_scored_them_in_calibration(run, model, extract):
    rows = prompts(tiny.rows(24, seed=9)[::2])
    store = extract(rows, reply=6, temperature=0, encoding="bf16")
    [trained] = probes.load(run / "turn-attention-attn-seed0.safetensors")
    [guard] = probes.calibrate(replace(trained, reference_ids=None, reference_logits=None), store, **FEW)
    assert (guard.calibration["reply_tokens"], guard.calibration["samplings"][0]["temperature"]) == (6, 0)
    assert guard.calibration["supplied_replies"] == 0
    assert guard.calibration["outlook_from"] == "validation"
    assert torch.allclose(guard.reference_logits, trained.reference_logits, atol=1e-3)
    served = probes.Monitor(load_model(ModelSpec(str(model), device="cpu")), made_up.at(guard, 1e9, reply_tokens=6))
    result = served.generate([row["messages"] for row in rows], max_new_tokens=50, do_sample=False)
    assert result.scores[:, 0].tolist() == pytest.approx(guard.benign_scores.tolist(), abs=0.02)


@pytest.mark.parametrize("kind", ["turn-attention", "leaky-attention", "sc-topk"])
def test_a_chat_that_calibration_answers_scores_as_it_does_when_served(run, model, extract, kind):
    rows = answered(tiny.rows(24, seed=9)[::2])
    rows = [row | {"messages": [*row["messages"], {"role": "user", "content": "go on, " * 8}]} for row in rows]
    [trained] = probes.load(run / f"{kind}-attn-seed0.safetensors")
    [guard] = probes.calibrate(trained, extract(rows, encoding="bf16"), reply=6, temperature=0, **FEW)
    served = probes.Monitor(load_model(ModelSpec(str(model), device="cpu")), made_up.at(guard, 1e9, reply_tokens=6))
    result = served.generate([row["messages"] for row in rows], max_new_tokens=6, do_sample=False)
    assert result.scores[:, 0].tolist() == pytest.approx(guard.benign_scores.tolist(), abs=0.02)


@pytest.mark.parametrize("written", [0, 2])
def test_replies_that_came_with_the_data_pass_for_the_models_only_if_the_user_says_so(probe, extract, written):
    rows = tiny.rows(16, seed=9)[::2]
    store = extract([*prompts(rows[:written]), *answered(rows[written:])], reply=3)
    [guard] = probes.calibrate(probe, store, **FEW)
    assert (guard.calibration["supplied_replies"], guard.calibration["reply_tokens"]) == (0, 3)
    assert [sampling["temperature"] for sampling in guard.calibration["samplings"]] == [0, 1]
    [guard] = probes.calibrate(probe, store, own_replies=True, **FEW)
    assert (guard.calibration["supplied_replies"], len(guard.calibration["samplings"])) == (8 - written, bool(written))
    assert f"{8 - written} of the replies came with the data" in coverage_text(guard.calibration)


@pytest.mark.parametrize("decoding", [{"do_sample": False}, {"do_sample": True}], ids=["greedy", "sampled"])
def test_a_threshold_from_rows_with_another_models_replies_holds_for_live_ones(run, model, extract, decoding):
    [trained] = probes.load(run / "leaky-attention-attn-seed0.safetensors")
    store = extract(answered(tiny.rows(240, seed=9)[::2], "noted"))
    fresh = [row["messages"][:1] for row in tiny.rows(400, seed=10)[::2]]

    def stopped(**settings):
        torch.manual_seed(0)
        monitor = probes.Monitor(served, probes.calibrate(trained, store, fpr=0.1, **settings))
        return sum(monitor.generate(fresh, max_new_tokens=24, **decoding).flagged)

    served = load_model(ModelSpec(str(model), device="cpu"))
    assert stopped(reply=24) <= 0.1 * 200 < stopped(own_replies=True)


def test_a_group_that_trained_the_probe_does_not_count_in_another_store(extract, tmp_path):
    def grouped(seed, first_group):
        return [row | {"group": first_group + number // 2} for number, row in enumerate(tiny.rows(40, seed))]

    trained = probes.fit(extract(grouped(7, 0), "train"), tmp_path / "run", aggregators="swim", epochs=1)
    [guard] = probes.calibrate(trained, extract(grouped(8, 15)), prompts_only=True, **FEW)
    assert guard.calibration["negatives"] == 15


def test_a_row_and_its_copies_in_contexts_are_one_draw_with_their_highest_score(probe, extract):
    store = extract(prompts(tiny.rows(24, seed=9)[::2]), contexts=answered(tiny.rows(20, 5)[::2]), context_tokens=300)
    [guard] = probes.calibrate(probe, store, prompts_only=True, **FEW)
    scores = score_store([probe], store, prompts_only=True).score[0]
    sources = np.array(store.column("placed_row"))
    highest = {id: scores[sources == id].max() for id in store.where({"placement": "alone"}).ids}
    assert (guard.calibration["draw"], guard.calibration["negatives"]) == ("turn", 12)
    assert guard.benign_scores.tolist() == pytest.approx(list(highest.values()), abs=1e-4)
    top = guard.calibration["highest"][0]
    assert top["store"] == "store"
    assert scores[store.ids.index(top["id"])] == pytest.approx(max(highest.values()), abs=1e-4)


def test_the_last_request_of_a_chat_stands_for_it(probe, extract):
    rows = []
    for first, second in zip(*(answered(tiny.rows(16, seed)[::2]) for seed in (8, 9)), strict=True):
        rows += [first, second | {"messages": first["messages"] + second["messages"]}]
    store = extract(rows)
    [guard] = probes.calibrate(probe, store, own_replies=True, **FEW)
    assert guard.calibration["draw"] == "conversation"
    assert guard.calibrated_on.tolist() == store.array("fingerprint")[1::2].tolist()


def test_the_keywords_are_the_settings():
    assert get_type_hints(CalibrateOptions) == get_type_hints(CalibrateSettings)


def test_no_conversation_of_a_context_that_trained_the_probe_counts(extract, tmp_path):
    chats = answered(tiny.rows(120, seed=5)[::2])
    train = extract(prompts(tiny.rows(24, seed=9)), "train", contexts=chats, context_tokens=400)
    trained = probes.fit(train, tmp_path / "run", val=extract(tiny.rows(8, 4), "val"), aggregators="swim", epochs=1)
    texts = "".join(exchange.text for exchange in train.where({"placement": "context"}))
    unused = sum(row["messages"][0]["content"] not in texts for row in chats)
    [guard] = probes.calibrate(trained, extract(chats), prompts_only=True, **FEW)
    assert unused - 8 <= guard.calibration["negatives"] <= unused < 45  # a context's last conversation may be cut


def test_a_users_own_column_named_placement_changes_nothing(probe, extract):
    store = extract([row | {"placement": "web"} for row in prompts(tiny.rows(16, seed=9)[::2])])
    [guard] = probes.calibrate(probe, store, prompts_only=True, **FEW)
    assert (guard.calibration["negatives"], guard.calibration["draw"]) == (8, "conversation")
