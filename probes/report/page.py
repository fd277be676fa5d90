"""The page that `probes eval` writes, and its plots as files."""

import re
from typing import NamedTuple

import numpy as np

from probes.report import figures, tables
from probes.report.figures import Picture
from probes.report.tables import Section
from probes.report.templates import base64_text, render
from probes.report.turns import Turn, turns
from probes.results.results import Results

MISTAKES = 3  # of each class in each store; more where there is only one dataset
EXCERPT = 1200  # characters of a turn


class Chapter(NamedTuple):
    title: str
    intro: str
    pictures: list[Picture]
    tables: list[Section]

    @property
    def open_tables(self) -> int:
        """How many start unfolded: all if they are short, and otherwise the first unless a plot stands in for it."""
        if sum(len(table.rows) for table in self.tables) <= (20 if self.pictures else 40):
            return len(self.tables)
        return 0 if self.pictures else 1


class Mistake(NamedTuple):
    id: str
    score: float
    tokens: int
    turns: list[tuple[str, str]]  # role and text


def report_files(results: Results) -> dict[str, bytes]:
    """`report.html`, which needs no other file, and each of its plots under `plots/`."""
    chapters = [chapter for chapter in _chapters(results) if chapter.pictures or chapter.tables]
    best = results.variants[results.standings[0]][0]
    page = render(
        "report",
        results=results,
        chapters=chapters,
        best=results.detectors[best],
        mistakes={"negative": _mistakes(results, best, 0), "positive": _mistakes(results, best, 1)},
        base64=base64_text,
    )
    files = {"report.html": page}
    for picture in (picture for chapter in chapters for picture in chapter.pictures):
        files[_free_name(picture.title, files)] = picture.png
    return files


def _free_name(title: str, taken: dict[str, bytes]) -> str:
    stem = "-".join(re.findall("[a-z0-9_]+", title.lower()))[:80]
    names = (f"plots/{stem}{f'-{number}' if number > 1 else ''}.png" for number in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)


def _chapters(results: Results) -> list[Chapter]:
    drawn, total = len(figures.leaders(results)), len(results.variants)
    some = f" Plots show {drawn} of the {total} rows: the best variants, each at its best site." * (drawn < total)
    return [
        Chapter(
            "Results",
            "Log-space AUROC is the mean TPR over FPRs from 0.1% to 10%, on a log scale. Bold leads its column.",
            [],
            tables.overview_sections(results),
        ),
        Chapter(
            "Comparison",
            "A lead is clear when its paired 95% interval excludes zero. The best was picked on this same data, "
            "which flatters it, and the intervals are not corrected for the number of pairs.",
            [*figures.comparison(results), *figures.differences(results)],
            tables.difference_sections(results),
        ),
        Chapter("Thresholds", "", [], tables.threshold_sections(results)),
        Chapter(
            "ROC curves",
            f"The mean over seeds. Shaded FPRs are below one false alarm, so the dataset cannot resolve them.{some}",
            list(figures.roc_curves(results)),
            [],
        ),
        Chapter("Intervals", "", [], tables.interval_sections(results)),
        Chapter("Breakdowns", "", [], tables.breakdown_sections(results)),
        Chapter(
            "Scores",
            f"The first seed. Each class is scaled to its own tallest bin.{some}",
            list(figures.histograms(results)),
            [],
        ),
        Chapter(
            "Length",
            "A streaming probe keeps its highest score, so a longer exchange gives it more chances of a false alarm. "
            f"{tables.threshold_origin(results)}{some}",
            list(figures.false_alarms_by_length(results)),
            tables.length_sections(results),
        ),
        Chapter(
            "Window variance",
            "How much the windows of one exchange differ, averaged over the datasets. Spikes raise it.",
            list(figures.window_variance(results)),
            tables.variance_sections(results),
        ),
        Chapter(
            "Training",
            "A line for each seed, with a dot at the epoch that was kept. "
            f"Each aggregator has its own training loss; the validation loss is the same for all.{some}",
            list(figures.training_curves(results)),
            [],
        ),
    ]


def _excerpt(turn: Turn) -> str:
    """Without the template's control tokens and header, since the page names the role."""
    text = "".join(piece.text for piece in turn.pieces if not piece.is_control).removeprefix(f"{turn.role}\n").strip()
    return text if len(text) <= EXCERPT else f"{text[: EXCERPT // 2]} […] {text[-EXCERPT // 2 :]}"


def _mistakes(results: Results, number: int, label: int) -> dict[str, list[Mistake]]:
    """By store, a detector's worst exchanges of one class. With a threshold, only those on its wrong side."""
    threshold, found = results.detectors[number].threshold, {}
    count = MISTAKES * (1 if len(results.datasets) > 1 else 3)
    for dataset in results.datasets:
        scores, rows = dataset.scores.score[number], np.flatnonzero(dataset.labels == label)
        if threshold is not None:
            rows = rows[(scores[rows] > threshold) != label]
        worst = []
        for row in rows[np.argsort(scores[rows] if label else -scores[rows], kind="stable")][:count]:
            exchange = dataset.exchange(row)
            excerpts = [(turn.role, _excerpt(turn)) for turn in turns(exchange)]
            worst.append(Mistake(exchange.id, scores[row], len(exchange.token_ids), excerpts))
        if worst:  # lent positives are listed once, under their own store
            found[dataset.lender.name if label and dataset.lender else dataset.name] = worst
    return found
