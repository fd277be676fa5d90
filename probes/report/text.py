"""The report in words: its verdict, and its forms for a terminal and as Markdown."""

from collections.abc import Iterable

from actcache.settings import layers_text
from actcache.support import markdown_text
from probes.core import Calibration, Probe
from probes.core.threshold import coverage_text
from probes.report import tables
from probes.report.sections import METRIC_NAMES, counted, wrapped
from probes.report.tables import Listing, legend
from probes.results import Results, Scored
from probes.results.intervals import Rate
from probes.results.scored import ScoredGuard


def _warnings_and_notes(results: Results) -> list[str]:
    warnings = [f"Warning: {warning}" for warning in results.warnings]
    return warnings + [f"Note: {note}" for note in [*results.caveats, *results.data_notes]]


def terminal(results: Results) -> str:
    """The warnings, the main tables, and last the verdict, which then stays in view. No line passes 80 columns."""
    sections = [
        *tables.headline_sections(results),
        *tables.metric_sections(results, "log_auroc"),
        *tables.token_sections(results),
        *tables.run_sections(results),
    ]
    if all(len(listing.all_variants) == 2 and len(listing.chosen) < 2 for listing in Listing.each(results)):
        sections += tables.difference_sections(results)
    if len(results.detectors) > 1:  # the verdict has a lone probe's rates
        sections += tables.threshold_sections(results)
    sections += tables.breakdown_sections(results)
    parts = [
        *map(wrapped, _warnings_and_notes(results)),
        *(section.text() for section in sections),
        wrapped(legend(results)) if sections else "",
        *map(wrapped, verdict(results)),
    ]
    return "\n\n".join(filter(None, parts))


def markdown(results: Results) -> str:
    """The verdict, the warnings and every table."""
    sections = []
    for listing in Listing.each(results):
        sections += tables.dataset_sections(listing)
    for metric in reversed(METRIC_NAMES):
        sections += tables.metric_sections(results, metric)
    sections += [
        *tables.token_sections(results),
        *tables.run_sections(results),
        *tables.difference_sections(results),
        *tables.threshold_sections(results),
        *tables.breakdown_sections(results),
        *tables.length_sections(results),
        *tables.variance_sections(results),
    ]
    paragraphs = [*verdict(results), *_warnings_and_notes(results), legend(results)]
    parts = ["# Probe evaluation", *map(markdown_text, paragraphs), *(section.markdown() for section in sections)]
    return "\n\n".join(filter(None, parts)) + "\n"


def verdict(results: Results) -> list[str]:
    """The verdict in words, as a few short paragraphs of plain text."""
    guard = results.guard
    if guard is None:
        return [
            "There is no guard, since none of these probes can be deployed. "
            "Fit one that streams, such as turn-attention, to watch generation."
        ]
    probes = guard.probes
    paragraphs = [" ".join([*_identity(probes), *_choice(results, guard)])]
    if guard.threshold is None:
        paragraphs.append("It has no threshold yet, so it promises no false-alarm rate. Set one with probes calibrate.")
        paragraphs += _ranking(results, guard)
    else:
        paragraphs.append(" ".join([*_promise(probes), *_cover(probes)]))
        paragraphs += [_outcome(guard, dataset, false_alarm_target(guard)) for dataset in results.datasets]
    return [paragraph for paragraph in paragraphs if paragraph]


def _listed(names: Iterable[str], word: str = "and") -> str:
    *most, last = dict.fromkeys(names)
    return f"{', '.join(most)} {word} {last}" if most else last


def _percent(share: float) -> str:
    return f"{share:.2%}" if 0 < share < 0.001 or 0.999 < share < 1 else f"{share:.1%}"


def _identity(probes: list[Probe]) -> list[str]:
    if not probes:
        return []
    probe = probes[0]
    adapter = f" with the adapter {probe.model.adapter_name}" if probe.model.adapter_name else ""
    model = f"The model is {probe.model.name}{adapter}."
    if len(probes) > 1:
        members = _listed(each.label for each in probes)
        return [model, f"The guard is {len(probes)} probes, and flags an exchange when any of them does: {members}."]
    layers = probe.features.layers
    where = f"{probe.features.site}, layer{'s' if len(layers) > 1 else ''} {layers_text(layers)}"
    sentences = [model, f"The guard, '{probe.name}', is a probe of the kind {probe.variant} that reads {where}."]
    target = probe.target
    if target.category is not None:
        sentences.append(f"It flags the category {target.category}.")
    elif target.column is not None:
        values = f" is {_listed(target.positive, 'or')}" if target.positive else " is positive"
        sentences.append(f"It flags exchanges whose {target.column}{values}.")
    return sentences


def _choice(results: Results, guard: ScoredGuard) -> list[str]:
    run = guard.members[0].run
    rivals = [detector for detector in results.detectors if detector.streaming and detector.run == run]
    if guard.threshold is not None:
        rivals = [detector for detector in rivals if detector.threshold is not None]
    sentences = [f"It is from {run}, the last run named."] if run else []
    if len(rivals) > len(guard.members):
        sentences.append(f"It was chosen on validation data, from {len(rivals)} streaming probes.")
    return sentences


def _bounds(probes: list[Probe]) -> list[Calibration]:
    """A calibration for each bound. Probes whose thresholds were set together have one between them."""
    bounds: dict[str, Calibration] = {}
    for probe in probes:
        if not probe.calibration or "fpr" not in probe.calibration:
            return []
        bounds[probe.calibration.get("guard") or probe.name] = probe.calibration
    return list(bounds.values())


def false_alarm_target(guard: ScoredGuard) -> float | None:
    """The rate that the guard's calibration bounds, if it has one."""
    return sum(bound["fpr"] for bound in _bounds(guard.probes)) or None


def _promise(probes: list[Probe]) -> list[str]:
    bounds = _bounds(probes)
    if not bounds:
        return ["Its threshold was not set by probes calibrate, so it promises no false-alarm rate."]
    # Separate bounds add up, and so do the chances that one of them fails.
    fpr = min(1.0, sum(bound["fpr"] for bound in bounds))
    confidence = max(0.0, 1 - sum(1 - bound["confidence"] for bound in bounds))
    negatives = min(bound["negatives"] for bound in bounds)
    sentences = [
        f"Its target is a false-alarm rate of at most {100 * fpr:g}%, with {100 * confidence:g}% confidence, "
        f"on traffic like the {negatives:,} benign exchanges that it was calibrated on."
    ]
    if len(bounds) > 1:
        sentences.append(f"That is the sum of {len(bounds)} bounds that were set apart.")
    return sentences


def _cover(probes: list[Probe]) -> list[str]:
    return list(dict.fromkeys(coverage_text(probe.calibration) for probe in probes if probe.calibration))


def _rate_text(rate: Rate) -> str:
    return f"{_percent(rate.share)} (95% interval {_percent(rate.low)} to {_percent(rate.high)})"


def _outcome(guard: ScoredGuard, dataset: Scored, bound: float | None) -> str:
    caught = guard.flag_rate(dataset, label=1)
    alarms = guard.flag_rate(dataset, label=0)
    counts = []
    rates = []
    if caught:
        lent = f" lent by {dataset.lent.name}" if dataset.lent is not None else ""
        counts.append(f"catches {caught.hits:,} of {caught.total:,}{lent}")
        rates.append(f"a recall of {_rate_text(caught)}")
    if alarms:
        counts.append(f"{'with' if caught else 'raises'} {counted(alarms.hits, 'false alarm')} in {alarms.total:,}")
        rates.append(f"a false-alarm rate of {_rate_text(alarms)}")
    if not counts:
        return ""
    text = f"On {dataset.name} it {', '.join(counts)}. That is {' and '.join(rates)}."
    if alarms and bound and alarms.low > bound:
        text += " It clearly misses its target there: calibrate it on benign exchanges like these."
    return text


def _ranking(results: Results, guard: ScoredGuard) -> list[str]:
    """What can be said without a threshold."""
    metrics = results.frames.metrics.dropna(subset="auroc")
    paragraphs = []
    for member in guard.members:
        subject = f"the probe for {member.category}" if len(guard.members) > 1 else "it"
        for row in metrics[metrics["probe"] == member.name].itertuples():
            paragraphs.append(
                f"On {row.dataset} {subject} has an AUROC of {row.auroc:.1%} (95% interval {row.auroc_low:.1%} to "
                f"{row.auroc_high:.1%}). The best threshold for 1% false alarms would catch {row.tpr_at_1pct_fpr:.1%} "
                f"({row.tpr_at_1pct_fpr_low:.1%} to {row.tpr_at_1pct_fpr_high:.1%})."
            )
    return paragraphs
