"""Results as tables for people: in percent, as a mean and deviation over seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from actcache.support import markdown_text, table
from probes.results.results import Key, Results, Table

METRIC_NAMES = {"auroc": "AUROC", "tpr_at_1pct_fpr": "TPR at 1% FPR", "log_auroc": "Log-space AUROC"}
MOST_PAIRS = 45  # rows of a table


class Section(NamedTuple):
    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    best: frozenset[tuple[int, int]] = frozenset()  # the row and column of each cell that leads its column

    def __str__(self) -> str:
        caption = f"{markdown_text(self.caption)}\n\n" if self.caption else ""
        return f"## {markdown_text(self.title)}\n\n{caption}{table(self.header, self.rows)}"


def label(key: Key) -> str:
    variant, site = key
    return variant if site == "-" else f"{variant} ({site})"


def spread(values: Sequence[float] | np.ndarray, scale: float = 100, digits: int = 1) -> str:
    values = scale * np.array([value for value in values if value == value])
    if not len(values):
        return "-"
    return f"{values.mean():.{digits}f}" + (f" ± {values.std(ddof=1):.{digits}f}" if len(values) > 1 else "")


def _is_streaming(results: Results, key: Key) -> bool:
    return results.detectors[results.variants[key][0]].streaming


def _percent(results: Results) -> str:
    seeds = max(map(len, results.variants.values()))
    return f"Percent, ± the deviation over {seeds} seeds." if seeds > 1 else "Percent."


def _estimate(row: dict, with_interval: bool) -> str:
    text = f"{100 * row['mean']:.1f}" + (f" ± {100 * row['deviation']:.1f}" if row["seeds"] > 1 else "")
    return text + (f" ({100 * row['low']:.1f} to {100 * row['high']:.1f})" if with_interval else "")


def _pivot(results: Results, title: str, caption: str, columns: dict[str, Table], with_interval: bool) -> Section:
    """One line for each variant and site. Each column holds rows of the summary, in that order."""
    header = ["probe", "site", "streaming"]
    rows = [
        [*key, "yes" if _is_streaming(results, key) else "no", *(_estimate(cell, with_interval) for cell in cells)]
        for key, *cells in zip(results.variants, *columns.values(), strict=True)
    ]
    means = np.array([[cell["mean"] for cell in cells] for cells in columns.values()]).T
    leaders = np.argwhere((means == means.max(0)) & (means > means.min(0))).tolist()
    best = frozenset((row, len(header) + column) for row, column in leaders)
    return Section(title, caption, [*header, *columns], rows, best)


def summary_rows(results: Results, dataset: str | None, metric: str) -> Table:
    return [row for row in results.summary if (row["dataset"], row["metric"]) == (dataset, metric)]


def _dataset_names(results: Results) -> list[str]:
    return list(dict.fromkeys(row["dataset"] for row in results.summary))


def dataset_sections(results: Results) -> list[Section]:
    """All three metrics with their 95% intervals, a table for each dataset and one for their average."""
    sizes = {
        each.name: "{:,} positives, {:,} negatives".format(*(side.shape[1] for side in each.sides()))
        for each in results.ranked
    }
    sections = []
    for name in _dataset_names(results):
        columns = {heading: summary_rows(results, name, metric) for metric, heading in METRIC_NAMES.items()}
        caption = f"{sizes.get(name, 'Each dataset counts equally')}. {_percent(results)} 95% interval in brackets."
        sections.append(_pivot(results, name, caption, columns, with_interval=True))
    return sections


def metric_section(results: Results, metric: str) -> Section:
    """One metric, with a column for each dataset."""
    columns = {name: summary_rows(results, name, metric) for name in _dataset_names(results)}
    return _pivot(results, METRIC_NAMES[metric], _percent(results), columns, with_interval=False)


def overview_sections(results: Results) -> list[Section]:
    """The headline: a table for each metric, or the one table of a lone dataset."""
    if len(results.ranked) < 2:
        return dataset_sections(results)
    return [metric_section(results, metric) for metric in reversed(METRIC_NAMES)]


def interval_sections(results: Results) -> list[Section]:
    """The intervals that the overview leaves out."""
    return dataset_sections(results) if len(results.ranked) > 1 else []


class Lead(NamedTuple):
    """How far one variant is ahead of another in overall log-space AUROC, in percentage points."""

    ahead: Key
    behind: Key
    points: float
    low: float
    high: float


def leads(results: Results) -> list[Lead]:
    place, found = {key: number for number, key in enumerate(results.standings)}, []
    for row in results.differences:
        if (row["dataset"], row["metric"]) == (results.overall, "log_auroc"):
            first, second = (row["first"], row["first_site"]), (row["second"], row["second_site"])
            points, low, high = (100 * row[name] for name in ("difference", "low", "high"))
            if place[first] > place[second]:
                first, second, points, low, high = second, first, 0 - points, 0 - high, 0 - low  # no negative zero
            found.append(Lead(first, second, points, low, high))
    return sorted(found, key=lambda lead: (place[lead.ahead], place[lead.behind]))


def leads_of_best(results: Results) -> list[Lead]:
    return [lead for lead in leads(results) if lead.ahead == results.standings[0]]


def difference_sections(results: Results) -> list[Section]:
    """The best against each of the others, then the streaming probes of each site against one another."""
    of_best = leads_of_best(results)
    streaming = [
        lead
        for lead in sorted(leads(results), key=lambda lead: lead.ahead[1])
        if lead.ahead[1] == lead.behind[1] and all(_is_streaming(results, key) for key in (lead.ahead, lead.behind))
    ]
    groups = {"The best against the others": of_best}
    if len(streaming) <= MOST_PAIRS and not set(streaming) <= set(of_best):
        groups["Streaming probes of one site"] = streaming
    return [
        Section(
            f"{title}: {results.overall}",
            "Log-space AUROC in percentage points, on the same resamples. differences.csv has more pairs and metrics.",
            ["ahead", "behind", "lead", "95% interval", "verdict"],
            [
                [label(ahead), label(behind), f"{points:.1f}", f"{low:+.1f} to {high:+.1f}", _verdict(low)]
                for ahead, behind, points, low, high in group
            ],
        )
        for title, group in groups.items()
        if group
    ]


def _verdict(low: float) -> str:
    return "clear lead" if low > 0 else "no clear difference"


class _Measure(NamedTuple):
    heading: str
    column: str  # of `Results.metrics`
    scale: float
    digits: int
    caption: str


def _filled(title: str, caption: str, names: list[str], columns: dict[str, list[str]], keys: list) -> list[Section]:
    """A table without its empty rows and columns, if anything is left."""
    columns = {heading: cells for heading, cells in columns.items() if set(cells) != {"-"}}
    rows = [[*key, *cells] for key, *cells in zip(keys, *columns.values(), strict=True) if set(cells) - {"-"}]
    return [Section(title, caption, [*names, *columns], rows)] if rows else []


def _measure_sections(results: Results, measures: list[_Measure], title: str) -> list[Section]:
    """One table while it stays short; otherwise one for each measure, with the datasets across."""
    keys, names, cells = list(results.variants), [dataset.name for dataset in results.datasets], {}
    for heading, column, scale, digits, _ in measures:
        cells[heading] = {
            name: [spread(values[seeds], scale, digits) for seeds in results.variants.values()]
            for name, values in zip(names, results.column(column), strict=True)
        }
    if len(keys) == 1 or len(names) == 1:
        columns = {heading: [cell for name in names for cell in cells[heading][name]] for heading in cells}
        lines = [(*key, name) for name in names for key in keys]
        caption = " ".join(dict.fromkeys(measure.caption for measure in measures))
        return _filled(title, caption, ["probe", "site", "dataset"], columns, lines)
    return [
        section
        for heading, *_, caption in measures
        for section in _filled(f"{title}: {heading}", caption, ["probe", "site"], cells[heading], keys)
    ]


def threshold_sections(results: Results) -> list[Section]:
    measures = [
        _Measure("FPR", "fpr", 100, 1, "Rates are in percent."),
        _Measure("TPR", "tpr", 100, 1, "Rates are in percent."),
        _Measure("tokens until the flag", "median_tokens_to_flag", 1, 0, "Tokens are a median over caught positives."),
    ]
    return _measure_sections(results, measures, "At the calibrated threshold")


def variance_sections(results: Results) -> list[Section]:
    measures = [
        _Measure(f"{kind}, {side}", f"{kind}_variance_{side[:3]}", 1, digits, "Within an exchange, on average.")
        for kind, digits in (("logit", 2), ("probability", 4))
        for side in ("positives", "negatives")
    ]
    return _measure_sections(results, measures, "Window variance")


def sliced(results: Results, rows: Table) -> dict[tuple[str, str], dict[str, dict[Key, Table]]]:
    """The rows of `breakdowns` or `by_length` by dataset and column, then by value, then by variant: its seeds."""
    key_of = {results.detectors[number].name: key for key, seeds in results.variants.items() for number in seeds}
    found: dict[tuple[str, str], dict[str, dict[Key, Table]]] = {}
    for row in rows:
        values = found.setdefault((row["dataset"], row["column"]), {})
        values.setdefault(row["value"], {key: [] for key in results.variants})[key_of[row["probe"]]].append(row)
    return found


def threshold_origin(results: Results) -> str:
    origins = {
        "set for 1% FPR on each dataset" if detector.threshold is None else "calibrated"
        for detector in results.detectors
    }
    return f"Thresholds are {', or else '.join(sorted(origins))}."


def _sliced_sections(results: Results, rows: Table, measures: dict[str, str]) -> list[Section]:
    borrowers, sections = {dataset.name for dataset in results.datasets if dataset.lender}, []
    for (dataset, column), values in sliced(results, rows).items():
        for measure, name in measures.items():
            lines = []
            for value, variants in values.items():
                first = next(iter(variants.values()))[0]
                cells = [spread([row[measure] for row in seeds]) for seeds in variants.values()]
                if set(cells) != {"-"}:
                    lines.append([value or "(blank)", f"{first['n_pos']:,}", f"{first['n_neg']:,}", *cells])
            if not lines or (measure == "tpr" and dataset in borrowers):  # lent positives are the same in every line
                continue
            header = [column, "positives", "negatives", *map(label, results.variants)]
            if len(results.variants) > max(len(lines), 3):  # the longer side goes down the page
                header, *lines = map(list, zip(header, *lines, strict=True))
            caption = _percent(results) + (f" {threshold_origin(results)}" if measure in ("fpr", "tpr") else "")
            sections.append(Section(f"{name} by {column}: {dataset}", caption, header, lines))
    return sections


def breakdown_sections(results: Results) -> list[Section]:
    measures = {"auroc": "AUROC", "log_auroc": "Log-space AUROC", "fpr": "FPR", "tpr": "TPR"}
    return _sliced_sections(results, results.breakdowns, measures)


def length_sections(results: Results) -> list[Section]:
    return _sliced_sections(results, results.by_length, {"fpr": "FPR"})


def _notes(results: Results) -> list[str]:
    return [f"Note: {markdown_text(note)}" for note in results.notes]


def terminal(results: Results) -> str:
    """The notes come last, where they stay in view."""
    sections = overview_sections(results) + threshold_sections(results) + breakdown_sections(results)
    return "\n\n".join([*map(str, sections), *_notes(results)])


def markdown(results: Results) -> str:
    kinds = (
        overview_sections,
        interval_sections,
        difference_sections,
        threshold_sections,
        breakdown_sections,
        length_sections,
        variance_sections,
    )
    sections = [str(section) for kind in kinds for section in kind(results)]
    return "\n\n".join(["# Probe evaluation", *_notes(results), *sections]) + "\n"
