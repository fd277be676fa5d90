"""Probes as rows of the tables: what each is called there, and which are chosen to be deployed."""

from collections import Counter
from collections.abc import Sequence

from actcache.settings import layers_text
from probes.core import Probe
from probes.core.deployment import is_deployable, probes_to_deploy, validation_loss
from probes.results.detector import Detector


def _family(probe: Probe) -> str:
    if probe.target.left_out is None:
        return probe.variant
    column, value = probe.target.left_out
    return f"{probe.variant} without {column}={value}"


def _kind(probe: Probe) -> tuple:
    """Equal for probes that differ at most in their seed and layers."""
    return probe.run, _family(probe), probe.features.site, probe.target.category


def _in_layer_sweeps(probes: Sequence[Probe]) -> set[Probe]:
    """The probes that are beside others of their kind on other layers."""
    layer_sets: dict[tuple, set[tuple[int, ...]]] = {}
    for probe in probes:
        layer_sets.setdefault(_kind(probe), set()).add(probe.features.layers)
    return {probe for probe in probes if len(layer_sets[_kind(probe)]) > 1}


def _variant_names(probes: Sequence[Probe], swept: set[Probe]) -> list[str]:
    """Seeds of one variant share a name. A probe that the user renamed, or that has a twin, goes by its own."""
    renamed = {probe for probe in probes if len(probes) > 1 and f"seed{probe.seed}" not in probe.name}
    copies = Counter((_kind(probe), probe.features.layers, probe.seed) for probe in probes if probe not in renamed)
    with_twins = {(kind, layers) for (kind, layers, _seed), count in copies.items() if count > 1}
    names = []
    for probe in probes:
        layers = probe.features.layers
        if probe in renamed:
            names.append(probe.name)
        elif (_kind(probe), layers) in with_twins:
            names.append(probe.name.replace(f"-seed{probe.seed}", ""))
        else:
            name = f"{probe.run}/{_family(probe)}" if probe.run else _family(probe)
            if probe in swept:
                name += f" layer {layers[0]}" if len(layers) == 1 else f" layers {layers_text(layers)}"
            names.append(name)
    return names


def _best_guard(probes: Sequence[Probe]) -> list[Probe]:
    """The best deployable probes in validation, one for each category: of the calibrated ones, if there are any."""
    deployable = [probe for probe in probes if is_deployable(probe)]
    calibrated = [probe for probe in deployable if probe.calibration]
    guards: dict[str | None, list[Probe]] = {}
    for probe in calibrated:
        guards.setdefault((probe.calibration or {}).get("guard"), []).append(probe)
    if guards and None not in guards:  # probes whose thresholds were set together stay together
        return min(guards.values(), key=lambda members: (-len(members), sum(map(validation_loss, members))))
    return probes_to_deploy(calibrated or deployable)


def _chosen(probes: Sequence[Probe]) -> set[Probe]:
    """The probes to deploy, of each run."""
    chosen = set()
    for run in {probe.run for probe in probes}:
        chosen.update(_best_guard([probe for probe in probes if probe.run == run]))
    return chosen


def detectors_of(probes: Sequence[Probe]) -> list[Detector]:
    swept = _in_layer_sweeps(probes)
    chosen = _chosen(probes)
    detectors = []
    for probe, variant in zip(probes, _variant_names(probes, swept), strict=True):
        layers = probe.features.layers
        detector = Detector(
            name=probe.name,
            variant=variant,
            aggregator=probe.aggregator.name,
            site=probe.features.site,
            seed=probe.seed,
            streaming=probe.aggregator.streaming,
            parameters=probe.weight.numel() + probe.bias.numel() + probe.head.numel(),
            threshold=probe.threshold,
            category=probe.target.category or "",
            run=probe.run,
            family=_family(probe),
            layer=layers[0] if probe in swept and len(layers) == 1 else None,
            is_chosen=probe in chosen,
            probe=probe,
        )
        detectors.append(detector)
    return detectors
