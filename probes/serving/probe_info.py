"""`probes info`: what a probe file holds."""

from dataclasses import asdict
from typing import Any

from actcache import UserError
from actcache.settings import ROLES, layers_text
from probes.core import Probe, Probes, Target, load
from probes.core.guard import template_options_of
from probes.core.threshold import bound_text, coverage_text


def info(probe: Probes) -> dict[str, Any]:
    """A description of one probe, as a dict of JSON values."""
    loaded = load(probe)
    if len(loaded) > 1:
        raise UserError(f"There are {len(loaded)} probes. Name one probe's file, such as {loaded[0].path}.")
    return _facts(loaded[0])


def _facts(probe: Probe) -> dict[str, Any]:
    return {
        "name": probe.name,
        "digest": probe.digest,
        "model": asdict(probe.model),
        "aggregator": probe.aggregator.name,
        "settings": asdict(probe.aggregator),
        "streaming": probe.aggregator.streaming,
        "site": probe.features.site,
        "layers": list(probe.features.layers),
        "roles": list(probe.features.roles),
        "rank": probe.rank,
        "seed": probe.seed,
        "target": {
            name: list(value) if isinstance(value, tuple) else value for name, value in vars(probe.target).items()
        },
        "template_options": template_options_of(probe),
        "checks_behaviour": probe.reference_ids is not None,
        "training": {name: value for name, value in probe.training.items() if name != "curves"},
        "threshold": probe.threshold,
        "calibration": probe.calibration,
    }


def description(probe: Probe) -> dict[str, str]:
    """The same in words, by heading. What does not apply is left out."""
    model = probe.model
    features = probe.features
    reads = f"{features.site} of layers {layers_text(features.layers)}"
    if probe.rank:
        reads += f", trained at rank {probe.rank}"
    if features.roles != ROLES:
        reads += f", in {' and '.join(features.roles)} turns only"
    lines = {
        "probe": probe.name,
        "model": model.name + (f" at {model.revision[:8]}" if model.revision else ""),
        "adapter": probe.adapter_name or "",
        "flags": _target_text(probe.target),
        "reads": reads,
        "aggregator": probe.aggregator.name,
        "settings": _pairs(asdict(probe.aggregator)),
        "template": _pairs(template_options_of(probe)),
        "trained on": _sources(probe.training.get("train", [])),
        "chosen on": _sources(probe.training.get("val", [])),
    }
    if probe.calibration:
        lines["threshold"] = f"{probe.threshold:.3f}"
    if probe.calibration and "fpr" in probe.calibration:
        lines["set on"] = _sources(probe.calibration["stores"])
        lines["bound"] = bound_text(probe.calibration)
        lines["covers"] = coverage_text(probe.calibration)
    lines["serving"] = _serving_text(probe)
    return {heading: text for heading, text in lines.items() if text}


def _target_text(target: Target) -> str:
    if target.category is not None:
        return f"the category {target.category}"
    return f"rows whose {target.column or 'label'} is {' or '.join(target.positive) or 'positive'}"


def _serving_text(probe: Probe) -> str:
    if not probe.aggregator.streaming:
        return "It needs the whole exchange, so it cannot guard generation."
    if probe.threshold is None:
        return "It can run in shadow mode. To stop anything it needs a threshold from probes calibrate."
    if probe.reference_ids is None:
        return "Ready. It knows its model only by a sample of the weights; calibrate on a new store for a full check."
    return "Ready."


def _pairs(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def _sources(sources: list[dict[str, Any]]) -> str:
    return ", ".join(f"{source['rows']:,} rows of {source.get('store') or source['log']}" for source in sources)
