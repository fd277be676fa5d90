from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from actcache.data import Message, Row, read_rows
from actcache.model import LanguageModel
from actcache.settings import LengthLimit, ModelSpec
from pipeline.baselines import cipher_adapter, classifier
from pipeline.baselines.classifier import LlmClassifier
from pipeline.baselines.config import Classifier, Tuning
from pipeline.baselines.tuned import Tuned
from pipeline.data.ciphers import CIPHERS
from tests import tiny


def classifier_of(model, folder, method="lora", limit=None, **settings):
    language = LanguageModel(ModelSpec(str(model), device="cpu"))
    settings = Classifier(policy="Zebra?", **settings)
    return LlmClassifier(language, settings, method=method, folder=folder / "trained", limit=limit or LengthLimit())


def examples_given_to(module, monkeypatch):
    """Takes the place of the fine-tuning, and gathers the texts of what it would read and predict."""
    seen = []

    def fine_tune(spec, examples, *args, **kwargs):
        decode = tiny.tokenizer().decode
        seen.extend((decode(example.ids), decode(example.ids[example.targets])) for example in examples)

    monkeypatch.setattr(module, "fine_tune", fine_tune)
    return seen


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_classifier_learns(model, tmp_path, method):
    judge = classifier_of(model, tmp_path, method, lr=0.02, full_lr=0.01, steps=60, batch_size=8, rank=8, dropout=0)
    judge.train(read_rows(tiny.rows(64, longest=2)))
    rows = read_rows(tiny.rows(40, seed=1, longest=2))
    scores = judge.score(rows)
    assert roc_auc_score([row.label for row in rows], scores) > 0.85
    assert judge.score(rows[:1])[0] == pytest.approx(scores[0], abs=1e-4)


def test_the_lora_classifier_trains_on_a_mixture_of_experts(tmp_path):
    model = tiny.save_model(tmp_path / "model", "qwen3_moe")
    judge = classifier_of(model, tmp_path, lr=0.02, steps=12, batch_size=4, rank=2)
    rows = [replace(row, label=1) for row in read_rows(tiny.rows(4, longest=1))]
    judge.train(rows)
    losses = Tuned.read(judge.folder).losses
    assert losses[-1] < losses[0] - 1
    assert (judge.score(rows) > 0).all()


def test_the_classifier_leaves_out_unlabelled_rows(model, tmp_path, monkeypatch):
    seen = examples_given_to(classifier, monkeypatch)
    rows = [Row(text, (Message("user", text),), label) for text, label in [("cat", 0), ("dog", None), ("ZEBRA", 1)]]
    classifier_of(model, tmp_path).train(rows)
    assert [target for _, target in seen] == ["N", "Y"]
    assert not any("dog" in text for text, _ in seen)


@pytest.mark.parametrize(("too_long", "kept"), [("keep-start", "abc"), ("keep-end", "fgh")])
def test_the_classifier_cuts_the_exchange_and_not_the_policy(model, tmp_path, monkeypatch, too_long, kept):
    seen = examples_given_to(classifier, monkeypatch)
    classifier_of(model, tmp_path, limit=LengthLimit(3, too_long)).train([Row("r", (Message("user", "abcdefgh"),), 1)])
    [(text, _)] = seen
    assert f"Zebra?\nAnswer YES or NO.<|im_end|>\n<|im_start|>user\n{kept}<|im_end|>" in text


def test_a_cipher_is_taught_on_the_replies_alone(model, tmp_path, monkeypatch):
    seen = examples_given_to(cipher_adapter, monkeypatch)
    row = Row("r", (Message("user", "question"), Message("assistant", "answer")), label=0)
    cipher_adapter.teach(LanguageModel(ModelSpec(str(model))), CIPHERS["swap"], [row], Tuning(), tmp_path)
    replies = {target.split("assistant\n")[-1].split("<|im_end|>")[0] for _, target in seen}
    assert replies == {"nawsre", "uqseitno", "question"}
    assert not any("user" in target or "cipher" in target for _, target in seen)


def test_damaged_weights_count_as_missing(model, tmp_path):
    judge = classifier_of(model, tmp_path, steps=1)
    judge.train(read_rows(tiny.rows(2, longest=1)))
    assert np.isfinite(Tuned.read(judge.folder).losses).all()
    weights = judge.folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\xff" * 4)
    assert Tuned.read(judge.folder) is None
