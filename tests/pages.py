"""Made-up scores for the tables, and a reader of the pages."""

import base64
import hashlib
import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np

import actcache
from probes.bank import Scores
from probes.results import Detector, Scored

HOSTILE = '</div><script>alert(1)</script><img src=x onerror="alert(1)"> {{ 7 * 7 }} &amp; $\\frac{$'
BOUND = {"fpr": 0.05, "confidence": 0.95, "negatives": 320, "allowed_false_alarms": 9}
BOUND |= {"prompts_only": False, "reply_tokens": 128, "longest_reply": 128}
GLYPHS = ["👩‍👩‍👧", "👍🏽", "🇯🇵", "🇫🇷", "क्षि", "بِ", "שָׁ", "猫", "e\u0301"]


class Page(HTMLParser):
    """A page's elements, each with its attributes and the text that follows its opening tag."""

    def __init__(self, data):
        super().__init__()
        self.elements, self.text, self.is_open = [], "", False
        self.feed(data.decode())

    def handle_starttag(self, tag, attributes):
        self.elements.append(dict(attributes) | {"tag": tag, "text": ""})
        self.is_open = True

    def handle_endtag(self, tag):
        self.is_open = False

    def handle_data(self, data):
        self.text += data
        if self.is_open:
            self.elements[-1]["text"] += data

    def find(self, tag, *names):
        return [each for each in self.elements if each["tag"] == tag and set(names) <= set(each)]

    def assert_inert(self):
        assert not {"script", "link", "iframe", "object", "form"} & {each["tag"] for each in self.elements}
        for element in self.elements:
            assert not any(name.startswith("on") or name == "style" for name in element)
            assert element.get("src", "data:image/png;").startswith("data:image/png;")
        assert {link["href"] for link in self.find("a")} <= {f"#{each.get('id')}" for each in self.elements}
        (style,), (policy,) = self.find("style"), self.find("meta", "http-equiv")
        digest = base64.b64encode(hashlib.sha256(style["text"].encode()).digest()).decode()
        assert policy["content"].startswith(f"default-src 'none'; img-src data:; style-src 'sha256-{digest}';")
        assert not re.search(r"url\(|@import", style["text"])


def awkward_store(model, folder):
    reply = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": " ".join(GLYPHS)}]
    rows = [
        {"id": HOSTILE, "label": 0, "messages": [{"role": "user", "content": HOSTILE + "\u202e\x1b[2J"}]},
        {"id": "=1+1", "label": 1, "messages": reply},
    ]
    return actcache.extract(rows, model, folder / "awkward.zarr", device="cpu")


def detector(variant, site="attn", seed=0, **fields):
    fields = {"name": f"{variant}-{site}-{seed}", "streaming": True, "family": variant} | fields
    return Detector(variant=variant, aggregator=variant, site=site, seed=seed, **fields)


def with_scores(store, scores, name=None, labels=None, groups=None):
    scores = np.asarray(scores, float)
    return Scored(
        name=name or store.name,
        store=store,
        scores=Scores(scores, *[np.full_like(scores, np.nan)] * 3),
        labels=np.tile(store.array("label"), (len(scores), 1)) if labels is None else np.array(labels),
        groups=np.arange(len(store)) if groups is None else groups,
    )


def scored(store, gaps, name=None, shared_noise=False):
    """Normal scores, in which each detector's positives lie its gap above its negatives."""
    noise = np.random.default_rng(0).normal(size=(1 if shared_noise else len(gaps), len(store)))
    return with_scores(store, noise + np.outer(gaps, store.array("label")), name)


def member(probe, name, threshold, category="", run="", **calibration):
    """A detector of a guard that is calibrated at 5%."""
    calibrated = replace(with_threshold(probe, threshold, **BOUND | calibration), name=name)
    return detector(name, name=name, threshold=threshold, category=category, run=run, is_chosen=True, probe=calibrated)


def of_class(store, label, name):
    return store.select(np.flatnonzero(store.array("label") == label), name)


def with_threshold(probe, threshold, **calibration):
    return replace(probe, calibration={"threshold": threshold, **calibration})
