"""The report as text: for a terminal, and as Markdown."""

from actcache.support import markdown_text
from probes.report import tables, verdicts
from probes.report.sections import METRIC_NAMES, Section, wrapped
from probes.report.tables import Listing, legend
from probes.results import Results


def _warnings_and_notes(results: Results) -> list[str]:
    warnings = [f"Warning: {warning}" for warning in results.warnings]
    return warnings + [f"Note: {note}" for note in [*results.caveats, *results.data_notes]]


def _main_rankings(results: Results) -> list[Section]:
    sections = [
        *tables.headline_sections(results),
        *tables.metric_sections(results, "log_auroc"),
        *tables.token_sections(results),
        *tables.run_sections(results),
    ]
    if all(len(listing.all_variants) == 2 and len(listing.chosen) < 2 for listing in Listing.each(results)):
        sections += tables.difference_sections(results)
    return [*sections, *tables.threshold_sections(results), *tables.breakdown_sections(results)]


def _all_rankings(results: Results) -> list[Section]:
    sections = []
    for listing in Listing.each(results):
        sections += tables.dataset_sections(listing)
    for metric in reversed(METRIC_NAMES):
        sections += tables.metric_sections(results, metric)
    return [
        *sections,
        *tables.token_sections(results),
        *tables.run_sections(results),
        *tables.difference_sections(results),
        *tables.threshold_sections(results),
        *tables.breakdown_sections(results),
        *tables.length_sections(results),
        *tables.variance_sections(results),
    ]


def terminal(results: Results) -> str:
    """The verdict, the notes and the main tables, within 80 columns. It ends with what should stay in view."""
    rankings = _main_rankings(results) if results.ranks_probes else []
    body = [
        *map(wrapped, _warnings_and_notes(results)),
        *(section.text() for section in [*verdicts.main_sections(results), *rankings]),
        wrapped(legend(results)) if rankings else "",
    ]
    paragraphs = verdicts.verdict(results)
    verdict = list(map(wrapped, paragraphs))
    parts = [*verdict, *body, wrapped(" ".join(paragraphs[:2]))] if results.decision else body + verdict
    return "\n\n".join(filter(None, parts))


def markdown(results: Results) -> str:
    """The verdict, the warnings and every table."""
    paragraphs = [*verdicts.verdict(results), *_warnings_and_notes(results)]
    sections = [*verdicts.main_sections(results), *verdicts.length_and_turn_sections(results)]
    if results.ranks_probes:
        paragraphs.append(legend(results))
        sections += _all_rankings(results)
    parts = ["# Probe evaluation", *map(markdown_text, paragraphs), *(section.markdown() for section in sections)]
    return "\n\n".join(filter(None, parts)) + "\n"
