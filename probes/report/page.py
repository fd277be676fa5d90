"""The report's page and its plots as files, and the filling of any page so that a dataset's text stays text."""

import base64
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

import actcache
from actcache.support import printable
from probes.core import csv_bytes
from probes.report import figures, tables, verdicts
from probes.report.excerpts import Quotes, anchor_of, mistake_quotes, threshold_quotes
from probes.report.figures import layer_curves
from probes.report.plots import Picture
from probes.report.sections import METRIC_NAMES, Section, counted
from probes.report.tables import Listing, leaders, legend
from probes.results import Results
from probes.results.review import GuardReview


class IdList(NamedTuple):
    title: str
    anchors: list[tuple[str, str | None]]  # each row's id, and where the page quotes it


@dataclass(kw_only=True)
class Chapter:
    title: str
    intro: str = ""
    pictures: list[Picture] = field(default_factory=list)
    tables: list[Section] = field(default_factory=list)
    id_lists: list[IdList] = field(default_factory=list)
    quotes: list[Quotes] = field(default_factory=list)
    is_diagnostic: bool = True  # these come last, folded

    @property
    def is_empty(self) -> bool:
        return not (self.pictures or self.tables or self.quotes)


def report_page(results: Results) -> bytes:
    """The report as one HTML page that needs no other file."""
    return report_files(results)["report.html"]


def report_files(results: Results) -> dict[str, bytes]:
    """The contents of `report.html`, and of each of its plots under `plots/`."""
    chapters = _guard_chapters(results, results.review) if results.review else []
    if results.ranks_probes:
        chapters += [*_rankings(results), *_diagnostics(results)]
    chapters = [chapter for chapter in chapters if not chapter.is_empty]
    page = render(
        "report",
        results=results,
        verdict=verdicts.verdict_of(results),
        chapters=chapters,
        counted=counted,
        base64=base64_text,
    )
    files = {"report.html": page}
    for chapter in chapters:
        for picture in chapter.pictures:
            files[_free_name(picture.title, taken=files)] = picture.png
    return files


def guard_files(results: Results) -> dict[str, bytes]:
    """What a guard's folder holds of its report: `report.html`, and `scores.csv` with a line for every row."""
    assert results.review, "these are the results of a guard"
    return {"report.html": report_page(results), "scores.csv": csv_bytes(results.review.scores_table())}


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


def _changed_rows(review: GuardReview) -> list[IdList]:
    lists = []
    for rival in review.earlier:
        for change in review.changes[rival.name]:
            outcomes = ("Now missed", "Now caught") if change.label else ("New false alarms", "No longer flagged")
            for outcome, rows in zip(outcomes, (change.broken, change.mended), strict=True):
                anchors = [(id, anchor_of(line) if rows is change.broken else None) for line, id in rows["id"].items()]
                against = f", against {rival.name}" if len(review.earlier) > 1 else ""
                lists.append(IdList(f"{outcome} on {change.dataset}{against} ({len(rows):,})", anchors))
    return [each for each in lists if each.anchors]


def _guard_chapters(results: Results, review: GuardReview) -> list[Chapter]:
    doubt = "" if results.decision else " The guard has no threshold, so these need not all be mistakes."
    chapters = [
        Chapter(
            title="Recall and false alarms",
            intro="Recall is the share of the rows to flag that the guard catches. A false alarm is a benign row that "
            "it flags. In the plot, each class of each dataset is scaled to its own tallest bar.",
            pictures=list(figures.guard_histograms(review)) if results.decision else [],
            tables=verdicts.rate_sections(results),
        ),
        Chapter(
            title="Against the earlier guard", tables=verdicts.change_sections(results), id_lists=_changed_rows(review)
        ),
        Chapter(
            title="Against simple baselines",
            intro="Each was trained on the guard's rows, and got its threshold from the same benign ones. tf-idf sees "
            "only which words occur, and length only how long the prompt is.",
            tables=verdicts.baseline_sections(results),
        ),
        Chapter(
            title="By kind of row",
            tables=[*verdicts.length_and_turn_sections(results), *verdicts.column_sections(results)],
        ),
        Chapter(
            title="Rows that set the threshold",
            intro="These benign rows scored highest in calibration. One that is mislabelled raises the threshold, "
            "and so costs recall.",
            quotes=threshold_quotes(review, results.device),
        ),
        Chapter(
            title="Mistakes",
            intro=f"The worst come first, and the tokens that score highest are marked.{doubt}",
            quotes=mistake_quotes(review, results.device),
        ),
        Chapter(
            title="ROC curve",
            intro="What the guard would catch at each false-alarm rate. "
            "Shaded rates are below one false alarm, so the data cannot resolve them.",
            pictures=list(figures.guard_curves(results)),
        ),
        Chapter(title="Where the rows went", tables=verdicts.split_sections(results)),
    ]
    return [replace(chapter, is_diagnostic=False) for chapter in chapters]


def _rankings(results: Results) -> list[Chapter]:
    return [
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
