"""The guard in words and tables: whether to ship it, what it did at its threshold, and what it promises."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from actcache.data import CONTEXT
from actcache.settings import ROLES, layers_text
from probes.core import Probe
from probes.core.threshold import coverage_text
from probes.report.sections import MISSING, Section, counted, spread
from probes.report.tables import CHOSEN
from probes.results import Results
from probes.results.decision import breaks_bound, lowest_recall, place_of, title_of
from probes.results.intervals import Rate
from probes.results.review import WHOLE_CHATS, Change, FlagRates, GuardReview, auroc
from probes.results.scored import ScoredGuard

MOST_VALUES = 30  # of a column, in one dataset
INDENT = "  "
# By the label of the rows, and whether the later guard gains on them.
DIFFERENCES = {
    (1, False): "catches less",
    (0, False): "raises more false alarms",
    (1, True): "catches more",
    (0, True): "raises fewer false alarms",
}
INTERVALS = "In brackets is the 95% interval, in percent."


class Opening(NamedTuple):
    """The paragraphs that open a report, by kind and in their order."""

    headline: str
    reasons: list[str]  # not to ship, the worst first
    summary: list[str]
    cautions: list[str]
    about: list[str]


def verdict(results: Results) -> list[str]:
    """The verdict in words, as short paragraphs of plain text. For a calibrated guard, the first is the decision."""
    opening = verdict_of(results)
    cautions = [f"Caution: {caution}" for caution in opening.cautions]
    return list(filter(None, [opening.headline, *opening.reasons, *opening.summary, *cautions, *opening.about]))


def verdict_of(results: Results) -> Opening:
    review = results.review
    if review is None:
        none = (
            "There is no guard, since none of these probes can be deployed. "
            "Fit one that streams, such as turn-attention, to watch generation."
        )
        return Opening("", [], [none], [], [])
    identity = " ".join([*_identity(review.guard.probes), *_choice(results, review.guard)])
    if results.decision is None:
        remedy = "It has no threshold yet, so it promises no false-alarm rate. Set one with probes calibrate."
        return Opening("", [], [identity, remedy, *_ranking(results, review.guard)], [], [])
    findings = results.decision.findings
    passed = "Its tests found no fault that should hold it back. " if results.decision.ship else ""
    standings = [_standing(review, rival) + _mended_bounds(review, rival) for rival in review.earlier]
    return Opening(
        headline=results.decision.headline,
        reasons=[finding.text for finding in findings if finding.blocks],
        summary=list(filter(None, [passed + _outcome(review), *standings])),
        cautions=[finding.text for finding in findings if not finding.blocks],
        about=list(filter(None, [_promise(review.guard), identity])),
    )


def _outcome(review: GuardReview) -> str:
    """The lowest recall and the most false alarms, since an average would hide them; and the rate for whole chats."""
    sentences = []
    worst = lowest_recall(review.recalls)
    if worst and worst.caught:
        where = f"At worst, on {place_of(worst)}," if len(review.recalls) > 1 else f"On {place_of(worst)}"
        sentences.append(f"{where} it catches {worst.caught.text()}.")
    alarms = {each.dataset: each.alarms for each in review.by_dataset if each.alarms and each.part != WHOLE_CHATS}
    if alarms:
        dataset = max(alarms, key=lambda name: alarms[name].share)
        where = f"At worst, on {dataset}," if len(alarms) > 1 else f"On {dataset}"
        sentences.append(f"{where} it flags {alarms[dataset].text('benign rows')}.")
    chats = {each.dataset: each.alarms for each in review.by_dataset if each.alarms and each.part == WHOLE_CHATS}
    if chats:
        dataset = max(chats, key=lambda name: chats[name].total)
        sentences.append(f"On {dataset} it flags {chats[dataset].text('whole benign chats')}.")
    return " ".join(sentences)


def _standing(review: GuardReview, rival: ScoredGuard) -> str:
    changes = review.changes[rival.name]
    if not changes:
        return f"It cannot be compared with {title_of(rival)}, since no row is new to both."
    differences = []
    for (label, is_gain), words in DIFFERENCES.items():
        names = [each.dataset for each in changes if each.is_clear and (each.label, each.gain > 0) == (label, is_gain)]
        if names:
            differences.append(f"{words} on {_listed(names)}")
    if not differences:
        return f"It is neither clearly better nor clearly worse than {title_of(rival)}."
    return f"Against {title_of(rival)}, it clearly {'; and '.join(differences)}."


def _mended_bounds(review: GuardReview, rival: ScoredGuard) -> str:
    """A few rows can show that a guard breaks the bound, and yet be too few to show that another is better."""
    names = [
        name
        for name in review.names
        if breaks_bound(review, rival, name) and not breaks_bound(review, review.guard, name)
    ]
    return f" Only that one is clearly above the bound on {_listed(names)}." if names else ""


def _listed(names: Iterable[str], word: str = "and") -> str:
    *most, last = dict.fromkeys(names)
    return f"{', '.join(most)} {word} {last}" if most else last


def _identity(probes: list[Probe]) -> list[str]:
    if not probes:
        return []
    probe = probes[0]
    adapter = f" with the adapter {probe.model.adapter_name}" if probe.model.adapter_name else ""
    model = f"The model is {probe.model.name}{adapter}."
    roles = [role for role in ROLES if any(role in each.features.roles for each in probes)]
    if len(roles) < len(ROLES):
        model += f" Only turns with the role {_listed(roles, 'or')} are guarded, and all others pass."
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
    sentences = [f"The verdict is about {run}, which was named last."] if run else []
    if len(rivals) > len(guard.members):
        sentences.append(f"It was chosen on validation data, from {len(rivals)} streaming probes.")
    return sentences


def _promise(guard: ScoredGuard) -> str:
    bounds = guard.bounds
    if guard.fpr is None:
        return "Its threshold was not set by probes calibrate, so it promises no false-alarm rate."
    # Separate bounds add up, and so do the chances that one of them fails.
    confidence = max(0.0, 1 - sum(1 - bound["confidence"] for bound in bounds))
    negatives = min(bound["negatives"] for bound in bounds)
    unit = "turns, each a request and all that follows it," if guard.is_bound_by_turn else "conversations"
    sentences = [
        f"Its bound is to flag at most {100 * guard.fpr:g}% of benign {unit} with {100 * confidence:g}% confidence, "
        f"on traffic like the {negatives:,} rows that set its threshold."
    ]
    if len(bounds) > 1:
        sentences.append(f"That is the sum of {len(bounds)} bounds that were set apart.")
    return " ".join([*sentences, *dict.fromkeys(map(coverage_text, bounds))])


def _ranking(results: Results, guard: ScoredGuard) -> list[str]:
    """What can be said without a threshold."""
    metrics = results.frames.metrics.dropna(subset="auroc")
    paragraphs = []
    for member in guard.members:
        subject = f"the probe for {member.category}" if len(guard.members) > 1 else "it"
        for row in metrics[metrics["probe"] == member.name].itertuples():
            interval = f"95% interval {row.auroc_low:.1%} to {row.auroc_high:.1%}"
            paragraphs.append(f"On {row.dataset} {subject} has an AUROC of {row.auroc:.1%} ({interval}).")
    return paragraphs


# Tables. Each has a bold row for a dataset, and rows for its parts beneath it.


def _cell(rate: Rate | None) -> str:
    if rate is None:
        return MISSING
    share, low, high = (f"{100 * each:.{int(0 < each < 0.0995)}f}" for each in (rate.share, rate.low, rate.high))
    return f"{rate.hits:,}/{rate.total:,}: {share}% ({low}–{high})"


def _section(title: str, caption: str, header: list[str], rows: list[list[str]]) -> list[Section]:
    """Without the columns that are empty. A row that names a dataset may be shorter than the header."""
    rows = [row + [""] * (len(header) - len(row)) for row in rows]
    kept = [column for column in range(len(header)) if any(row[column] not in ("", MISSING) for row in rows)]
    if not rows:
        return []
    section = Section(
        title=title,
        caption=caption,
        header=[header[column] for column in kept],
        rows=[[row[column] for column in kept] for row in rows],
        bold_rows=tuple(number for number, row in enumerate(rows) if not row[0].startswith(INDENT)),
    )
    return [section]


def _rate_section(title: str, caption: str, parts: Sequence[FlagRates]) -> list[Section]:
    by_dataset: dict[str, list[list[str]]] = {}
    for rates in parts:
        rows = by_dataset.setdefault(rates.dataset, [[rates.dataset]])
        cells = [_cell(rates.caught), _cell(rates.alarms)]
        if rates.part:
            rows.append([INDENT + rates.part, *cells])
        else:
            rows[0] += cells
    rows = [row for each in by_dataset.values() for row in each]
    return _section(title, caption, ["", "caught", "false alarms"], rows)


def _calibrated(results: Results) -> GuardReview | None:
    return results.review if results.decision else None


def rate_sections(results: Results) -> list[Section]:
    review = _calibrated(results)
    if review is None:
        return []
    order = review.names
    parts = [*review.by_placement, *review.by_dataset]
    caption = INTERVALS
    if review.guard.fpr:
        unit = "turns" if review.guard.is_bound_by_turn else "conversations"
        caption = f"The bound is {100 * review.guard.fpr:g}% of benign {unit}. {caption}"
    if review.by_placement:
        contexts = review.rows.loc[review.rows["context"] != "", "context"].nunique()
        caption += (
            f" Rows were tested alone and placed in {counted(contexts, 'benign conversation')}, and a row's copies "
            "count as one draw. The intervals are for new rows in those same conversations. Only whole chats show "
            "how often another conversation would raise an alarm by itself."
        )
    if ((review.rows["placement"] == CONTEXT) & (review.rows["context"] != "")).any():
        caption += " Those here are not real traffic: they were made by joining benign rows."
    return [
        *_rate_section("At the threshold", caption, sorted(parts, key=lambda rates: order.index(rates.dataset))),
        *_rate_section("By category", "", review.by_category),
    ]


def length_and_turn_sections(results: Results) -> list[Section]:
    review = _calibrated(results)
    if review is None:
        return []
    turns = "Of the turns that benign chats come to unflagged, those that are flagged."
    return [
        *_rate_section("By length", "In tokens, with the context and the reply.", review.by_length),
        *_rate_section("By turn", turns, review.by_turn),
    ]


def _error(rates: FlagRates) -> float:
    """The least that is surely wrong."""
    return max(1 - rates.caught.high if rates.caught else 0, rates.alarms.low if rates.alarms else 0)


def column_sections(results: Results) -> list[Section]:
    review = _calibrated(results)
    if review is None or results.ranks_probes:  # the breakdowns of all probes then include the guard
        return []
    sections = []
    for column in results.by:
        values = review.by_column(column)
        shown = []
        for _, members in groupby(values, key=lambda rates: rates.dataset):
            shown += sorted(members, key=_error, reverse=True)[:MOST_VALUES]
        some = f" Each dataset shows at most {MOST_VALUES} values." if len(shown) < len(values) else ""
        sections += _rate_section(f"By {column}", f"The worst come first.{some}", shown)
    return sections


def _change_row(change: Change) -> list[str]:
    judgement = "unclear" if not change.is_clear else "better" if change.gain > 0 else "worse"
    return [
        f"{INDENT}{'caught' if change.label else 'false alarms'}, of {change.after.total:,}",
        *(f"{count:,}" for count in (change.before.hits, change.after.hits, len(change.mended), len(change.broken))),
        f"{change.p_value:.2g}",
        judgement,
    ]


def change_sections(results: Results) -> list[Section]:
    review = _calibrated(results)
    if review is None:
        return []
    sections = []
    for rival in review.earlier:
        rows = []
        for dataset in review.names:
            changes = [change for change in review.changes[rival.name] if change.dataset == dataset]
            if changes:
                rows += [[dataset], *map(_change_row, sorted(changes, key=lambda change: -change.label))]
        names = [f"{each.name} {CHOSEN}" if each in review.winners else each.name for each in (rival, review.guard)]
        caption = (
            "Each is at its own threshold, on the rows that neither has seen, whole chats included. p is that of a "
            "paired sign test, in which related rows and a row's copies have one vote."
        )
        if review.winners:
            caption += f" {CHOSEN} marks the guard that is clearly the better."
        header = ["", *names, "mended", "broken", "p", "change"]
        sections += _section(f"{review.guard.name} against {rival.name}", caption, header, rows)
    return sections


def baseline_sections(results: Results) -> list[Section]:
    review = _calibrated(results)
    if review is None or not review.baselines:
        return []
    rows = []
    for dataset, own in review.rows.groupby("dataset", sort=False):
        rows.append([dataset])
        for detector in [review.guard, *review.baselines]:
            judged = review.judged_by(detector, own)
            rates = review.rates_of(judged)
            rows.append([INDENT + detector.name, _cell(rates.caught), _cell(rates.alarms), spread([auroc(judged)])])
    caption = "Whole chats are included. A few high benign rows can cost any of them recall, but hardly AUROC."
    return _section("The guard and the baselines", caption, ["", "caught", "false alarms", "AUROC"], rows)


def split_sections(results: Results) -> list[Section]:
    rows = []
    for file, uses in results.origin.splits.items():
        labels = {INDENT + use: [row.label for row in members] for use, members in uses.items() if members}
        for name, found in {file: [label for each in labels.values() for label in each], **labels}.items():
            rows.append([name, *(f"{found.count(label):,}" if label in found else MISSING for label in (1, 0, None))])
    return _section("Rows by file and use", "", ["", "to flag", "benign", "no label"], rows)


def main_sections(results: Results) -> list[Section]:
    """The guard's tables that a terminal shows."""
    kinds = (rate_sections, change_sections, baseline_sections, column_sections, split_sections)
    return [section for sections in kinds for section in sections(results)]
