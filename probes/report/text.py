"""The report as text: for a terminal, and as Markdown."""

from actcache.support import markdown_text
from probes.report import comparisons, tables
from probes.report.listing import Listing, legend
from probes.report.sections import METRIC_NAMES, wrapped
from probes.report.verdicts import verdict
from probes.results import Results


def _warnings_and_notes(results: Results) -> list[str]:
    warnings = [f"Warning: {warning}" for warning in results.warnings]
    return warnings + [f"Note: {note}" for note in [*results.caveats, *results.data_notes]]


def terminal(results: Results) -> str:
    """The warnings, the main tables, and last the verdict, which then stays in view. No line passes 80 columns."""
    sections = [
        *tables.headline_sections(results),
        *tables.metric_sections(results, "log_auroc"),
        *tables.token_sections(results),
        *comparisons.run_sections(results),
    ]
    if all(len(listing.all_variants) == 2 and len(listing.chosen) < 2 for listing in Listing.each(results)):
        sections += comparisons.difference_sections(results)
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
        *comparisons.run_sections(results),
        *comparisons.difference_sections(results),
        *tables.threshold_sections(results),
        *tables.breakdown_sections(results),
        *tables.length_sections(results),
        *tables.variance_sections(results),
    ]
    paragraphs = [*verdict(results), *_warnings_and_notes(results), legend(results)]
    parts = ["# Probe evaluation", *map(markdown_text, paragraphs), *(section.markdown() for section in sections)]
    return "\n\n".join(filter(None, parts)) + "\n"
