"""The report's page and its plots as files, and the filling of any page so that a dataset's text stays text."""

import base64
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

import actcache
from actcache.support import printable
from probes.report import figures, tables
from probes.report.excerpts import worst_mistakes
from probes.report.figures import layer_curves
from probes.report.plots import Picture
from probes.report.sections import METRIC_NAMES, Section, counted
from probes.report.tables import Listing, leaders, legend
from probes.report.text import verdict
from probes.results import Results


@dataclass(kw_only=True)
class Chapter:
    title: str
    intro: str = ""
    pictures: list[Picture] = field(default_factory=list)
    tables: list[Section] = field(default_factory=list)
    is_diagnostic: bool = True  # these come last, folded


def report_page(results: Results) -> bytes:
    """The report as one HTML page that needs no other file."""
    return report_files(results)["report.html"]


def report_files(results: Results) -> dict[str, bytes]:
    """The contents of `report.html`, and of each of its plots under `plots/`."""
    chapters = [each for each in [*_findings(results), *_diagnostics(results)] if each.pictures or each.tables]
    guard = results.guard
    page = render(
        "report",
        results=results,
        guard=guard,
        verdict=verdict(results),
        false_alarms=worst_mistakes(results, guard, label=0) if guard else [],
        misses=worst_mistakes(results, guard, label=1) if guard else [],
        chapters=chapters,
        counted=counted,
        base64=base64_text,
    )
    files = {"report.html": page}
    for chapter in chapters:
        for picture in chapter.pictures:
            files[_free_name(picture.title, taken=files)] = picture.png
    return files


def _free_name(title: str, taken: Iterable[str]) -> str:
    stem = "-".join(re.findall("[a-z0-9_]+", title.lower()))[:80]
    name = f"plots/{stem}.png"
    number = 1
    while name in taken:
        number += 1
        name = f"plots/{stem}-{number}.png"
    return name


def _overall_sections(results: Results) -> list[Section]:
    sections = []
    for listing in Listing.each(results):
        sections += tables.dataset_sections(listing)[:1]
    return sections


def _findings(results: Results) -> list[Chapter]:
    return [
        Chapter(
            title="ROC curve",
            intro="What the guard would catch at each false-alarm rate. "
            "Shaded rates are below one false alarm, so the data cannot resolve them.",
            pictures=list(figures.guard_curves(results)),
            is_diagnostic=False,
        ),
        Chapter(
            title="Results",
            intro="TPR is the share of positives caught, and FPR the share of negatives flagged. Log-space AUROC is "
            f"the mean TPR over FPRs from 0.1% to 10%, on a log scale. {legend(results)}",
            tables=[*tables.run_sections(results), *_overall_sections(results), *tables.token_sections(results)],
            is_diagnostic=False,
        ),
        Chapter(
            title="Layers",
            intro=f"A probe on each single layer, on {results.overall}. Any band is the deviation over seeds. "
            "A layer that is picked from these plots needs fresh data to be judged on.",
            pictures=list(layer_curves(results)),
            is_diagnostic=False,
        ),
        Chapter(title="Breakdowns", tables=tables.breakdown_sections(results), is_diagnostic=False),
    ]


def _by_dataset(results: Results) -> Chapter:
    chapter = Chapter(title="Each dataset")
    for metric in reversed(METRIC_NAMES):
        chapter.tables += tables.metric_sections(results, metric)
    for listing in Listing.each(results):
        chapter.tables += tables.dataset_sections(listing)[1:]
    return chapter


def _comparison(results: Results) -> Chapter:
    chapter = Chapter(
        title="Probes compared",
        intro="A lead is clear when its paired 95% interval excludes zero. "
        "The intervals are not corrected for the number of pairs.",
        tables=tables.difference_sections(results),
    )
    for listing in Listing.each(results):
        chapter.pictures += [*figures.comparison(listing), *figures.differences(listing)]
    return chapter


def _diagnostics(results: Results) -> list[Chapter]:
    drawn = len(leaders(results))
    some = f" Plots show {drawn} of the {len(results.variants)} variants." if drawn < len(results.variants) else ""
    return [
        _by_dataset(results),
        _comparison(results),
        Chapter(title="Each probe at its threshold", tables=tables.threshold_sections(results)),
        Chapter(
            title="ROC curves of all probes",
            intro=f"The mean over seeds.{some}",
            pictures=list(figures.variant_curves(results)),
        ),
        Chapter(
            title="Scores",
            intro=f"The first seed. Each class is scaled to its own tallest bin.{some}",
            pictures=list(figures.histograms(results)),
        ),
        Chapter(
            title="Length",
            intro="A streaming probe keeps its highest score, so a longer exchange gives it more chances of a false "
            f"alarm. {tables.threshold_origin(results)}{some}",
            pictures=list(figures.false_alarms_by_length(results)),
            tables=tables.length_sections(results),
        ),
        Chapter(
            title="Window variance",
            intro="How much the windows of one exchange differ, averaged over the datasets. Spikes raise it.",
            pictures=list(figures.window_variance(results)),
            tables=tables.variance_sections(results),
        ),
        Chapter(
            title="Training",
            intro="A line for each seed, with a dot at the epoch that was kept. "
            f"Each aggregator has its own training loss; the validation loss is the same for all.{some}",
            pictures=list(figures.training_curves(results)),
        ),
    ]


def _spelled_out(value: Any) -> Any:
    """Escaping leaves control characters alone, and some of them reorder the text around them."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return printable(value.replace("\r\n", "\n"))


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("probes.report", "html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_spelled_out,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def base64_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def render(page: str, **context: Any) -> bytes:
    """`page`.html with its styles inside. The policy allows those styles and embedded images, and nothing else."""
    environment = _environment()
    style = "\n".join(environment.get_template(f"{name}.css").render(context) for name in ("base", page))
    digest = base64_text(hashlib.sha256(style.encode()).digest())
    policy = f"default-src 'none'; img-src data:; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    template = environment.get_template(f"{page}.html")
    html = template.render(context, style=Markup(style), policy=Markup(policy), version=actcache.__version__)
    return html.encode(errors="backslashreplace")
