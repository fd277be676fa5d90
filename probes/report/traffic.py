"""`probes report`: a page on served traffic, from the logs of `probes serve`."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.ticker import PercentFormatter

from actcache import UserError
from actcache.support import replace_file
from probes.core.outputs import new_file
from probes.report.page import Chapter, base64_text, render
from probes.report.plots import BLACK, BLUE, GREY, ORANGE, Picture, finish, plot
from probes.report.sections import MISSING, Section, counted
from probes.results.intervals import Rate, percent, rate_of
from probes.serving.request_log import DrawKind
from probes.serving.traffic import Draws, RateAlarm, read_traffic, was_read

PERIODS = 24  # at most, in the plot over time
DRAWS_PER_PERIOD = 30  # at least, on average
SHOWN_PROBES = 8
SHOWN_CONVERSATIONS = 10
TURN_EDGES = (0, 1, 2, 4, 8, 16, 32, math.inf)
TOKEN_EDGES = (0, 128, 512, 2048, 8192, math.inf)
CLOCK = "%Y-%m-%d %H:%M:%S"


class TrafficSummary(NamedTuple):
    headline: str
    paragraphs: list[str]
    style: str = ""  # `ship` or `hold`


def report_traffic(
    logs: str | os.PathLike | Sequence[str | os.PathLike], out: str | os.PathLike, *, overwrite: bool = False
) -> Path:
    """Write one HTML page on the traffic in logs of `probes serve`, and return its path.

    It shows the flagged share over time against the bound, and the scores against the calibration's, by length and
    by turn. It holds no text of any request.
    """
    path = new_file(out, overwrite)
    paths = [logs] if isinstance(logs, str | os.PathLike) else list(logs)
    if any(Path(each).expanduser().resolve() == path.resolve() for each in paths):
        raise UserError(f"{out} is one of the logs. Give another --out.")
    traffic = read_traffic(paths)
    scored = traffic[was_read(traffic)].dropna(subset=["digest", "time"]).copy()
    if scored.empty:
        raise UserError(f"{', '.join(map(str, paths))} has no request that was scored. Give a log that has.")
    notes = _notes(traffic, scored)
    scored["conversation"] = scored["conversation"].fillna(scored["id"])
    scored["guard"] = _guard_numbers(scored)
    scored = scored.join(_draws(scored), on="request")
    latest = scored[scored["guard"] == scored["guard"].iloc[-1]]

    probes = [own for _, own in latest.groupby("digest", sort=False)]
    if len(probes) > SHOWN_PROBES:
        notes.append(f"Only the first {SHOWN_PROBES} of {len(probes):,} probes are shown.")
    if len(latest) < len(scored):
        notes.append("The guard changed within these logs. Only the plot over time and the outcomes cover its past.")
    chapters = [*_rate_chapter(scored), *map(_probe_chapter, probes[:SHOWN_PROBES]), _outcomes_chapter(traffic)]
    replace_file(path, render("traffic", summary=_summary(latest), notes=notes, chapters=chapters, base64=base64_text))
    return path


def _notes(traffic: pd.DataFrame, scored: pd.DataFrame) -> list[str]:
    names = ", ".join(Path(each).name for each in traffic["log"].unique())
    first, last = (f"{time:{CLOCK}}" for time in traffic["time"].agg(["min", "max"]))
    notes = [
        f"{names}: {counted(traffic['request'].nunique(), 'request')} from {first} to {last} UTC.",
        "A log has no labels, so flags include the requests that deserved them.",
    ]
    if scored["conversation"].isna().any():
        notes.append("Some lines do not name their conversation. Each counts as one, so the intervals are too narrow.")
    return notes


def _guard_numbers(scored: pd.DataFrame) -> pd.Series:
    """The same for requests that met the same probes at the same thresholds."""
    entries = scored.groupby(["digest", "threshold", "bound"], dropna=False).ngroup()
    hashes = pd.Series(pd.util.hash_array(entries.to_numpy()), scored.index)
    return pd.Series(pd.factorize(hashes.groupby(scored["request"]).transform("sum"))[0], scored.index)


def _draws(scored: pd.DataFrame) -> pd.DataFrame:
    """For each request, its `draw_number` and whether the alarm `is_raised` after it, as a server would find them."""
    rows = {}
    for _, own in scored.drop_duplicates("request").groupby("guard"):
        bound = own["bound"].iloc[0]
        kind = _draw_kind(own)
        alarm = None if math.isnan(bound) else RateAlarm(bound, kind)
        add = alarm.add if alarm else Draws(kind).add
        for request, conversation, is_flagged in zip(own["request"], own["conversation"], own["flagged"], strict=True):
            rows[request] = (add(conversation, is_flagged) or math.nan, bool(alarm and alarm.is_raised))
    return pd.DataFrame.from_dict(rows, orient="index", columns=["draw_number", "is_raised"])


def _draw_kind(of_one_guard: pd.DataFrame) -> DrawKind:
    return of_one_guard["draw"].iloc[0] or "conversation"


def _by_draw(scored: pd.DataFrame) -> pd.DataFrame:
    return scored.groupby(["guard", "draw_number"]).agg({"time": "first", "flagged": "any", "bound": "first"})


def _could_flag(scored: pd.DataFrame) -> pd.Series:
    """Whether each request met a guard with a threshold, which a log of release 0.2.0 shows only by its flags."""
    return (scored["threshold"].notna() | scored["flagged"]).groupby(scored["guard"]).transform("any")


def _rate(is_flagged: pd.Series) -> Rate:
    return rate_of(is_flagged.to_numpy(), np.arange(len(is_flagged)))


def _summary(latest: pd.DataFrame) -> TrafficSummary:
    draws = _by_draw(latest)
    last = latest.iloc[-1]
    noun = _draw_kind(latest)
    if not _could_flag(latest).any():
        advice = "To set one from the benign ones, run probes calibrate on these logs."
        return TrafficSummary("No threshold yet", [f"The logs hold {counted(len(draws), noun)}. {advice}"])
    rate = _rate(draws["flagged"])
    found = f"The guard flagged {rate.text(noun + 's')}."
    if math.isnan(last["bound"]):
        return TrafficSummary("The log records no bound", [found])
    paragraphs = [f"{found} Its bound is {percent(last['bound'])}."]
    if latest["is_raised"].any():
        state = "is still raised" if last["is_raised"] else "has ended since"
        raised = latest["time"][latest["is_raised"]].iloc[0]
        paragraphs.append(f"The alarm on that rate went off at {raised:{CLOCK}} UTC, and {state}.")
    if last["is_raised"] or rate.low > last["bound"]:
        advice = "Read the highest-scoring conversations. If they are benign, calibrate on a log of shadow mode."
        return TrafficSummary("Flags are clearly above the bound", [*paragraphs, advice], "hold")
    if rate.share > last["bound"]:
        return TrafficSummary("Flags are above the bound, but that may be chance", paragraphs)
    return TrafficSummary("Flags are within the bound", paragraphs, "ship")


def _rate_chapter(scored: pd.DataFrame) -> list[Chapter]:
    draws = _by_draw(scored[_could_flag(scored)])
    if draws.empty:
        return []
    title = "Flagged share over time"
    intro = "Each point covers the conversations, or turns, that began in one period, with a 95% interval."
    return [Chapter(title="The rate", intro=intro, pictures=[Picture(title, _rate_plot(draws, title))])]


@plot
def _rate_plot(axes: Axes, draws: pd.DataFrame, title: str) -> None:
    count = int(np.clip(len(draws) // DRAWS_PER_PERIOD, 1, PERIODS))
    periods = draws.groupby([pd.cut(draws["time"].astype("int64"), count), "guard"], observed=True)
    times = periods["time"].mean()
    rates = [_rate(own["flagged"]) for _, own in periods]
    values, lows, highs = np.array([(rate.share, rate.low, rate.high) for rate in rates]).T
    legend = {"flagged": axes.errorbar(times, values, [values - lows, highs - values], fmt="o-", color=BLUE, ms=4)[0]}
    bounds = draws.dropna(subset="bound").groupby("guard").agg({"time": ["min", "max"], "bound": "first"})
    for first, last, bound in bounds.itertuples(index=False):
        [legend["bound"]] = axes.plot([first, last], [bound, bound], "--", color=ORANGE)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="time (UTC)", ylim=(0, None))
    axes.grid(axis="y")
    finish(axes, title, legend)


def _probe_chapter(own: pd.DataFrame) -> Chapter:
    read = own.dropna(subset="score")
    chapter = Chapter(title=f"Scores of {own['probe'].iloc[-1]}")
    if len(read) < len(own):
        chapter.intro = f"It read no token of {counted(len(own) - len(read), 'request')}."
    if read.empty:
        return chapter
    title = "Scores against the calibration's" if read["p_value"].notna().any() else "Scores"
    chapter.pictures.append(Picture(title, _tail_plot(own, title)))
    lengths = read["prompt_tokens"] + read["reply_tokens"]
    for name, unit, values, edges in [
        ("By length", "tokens", lengths, TOKEN_EDGES),
        ("By turn", "turn", read["turn"], TURN_EDGES),
    ]:
        groups = {_range_text(key): rows for key, rows in read.groupby(pd.cut(values, edges), observed=True)}
        if groups:
            chapter.pictures.append(Picture(name, _spread_plot(groups, own["threshold"].iloc[-1], unit, name)))
            chapter.tables.append(_spread_table(groups, unit, name))
    chapter.tables.append(_highest_table(read))
    return chapter


def _range_text(interval: pd.Interval) -> str:
    if math.isinf(interval.right):
        return f"over {interval.left:,.0f}"
    return f"{interval.right:,.0f}" if interval.length == 1 else f"{interval.left + 1:,.0f}–{interval.right:,.0f}"


@plot
def _tail_plot(axes: Axes, own: pd.DataFrame, title: str) -> None:
    highest = own.groupby("draw_number")["score"].max()
    served = highest.dropna().sort_values(ascending=False)
    shares = np.arange(1, len(served) + 1) / len(highest)
    legend = {"served": axes.step(served, shares, where="post", color=BLUE)[0]}
    calibration = own[own["p_value"] > 0].sort_values("score")
    if len(calibration):
        [legend["calibration"]] = axes.plot(calibration["score"], calibration["p_value"], color=GREY)
    threshold, bound = own[["threshold", "bound"]].iloc[-1]
    if not math.isnan(threshold):
        legend["threshold"] = axes.axvline(threshold, color=BLACK, linestyle=":")
    if not math.isnan(bound):
        legend["bound"] = axes.axhline(bound, color=ORANGE, linestyle="--")
    axes.set(xlabel="score", ylabel=f"{_draw_kind(own)}s that score at least that", yscale="log")
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    axes.yaxis.set_minor_formatter("")
    axes.grid()
    finish(axes, title, legend)


@plot
def _spread_plot(axes: Axes, groups: dict[str, pd.DataFrame], threshold: float, unit: str, title: str) -> None:
    scores = [rows["score"] for rows in groups.values()]
    boxes = axes.boxplot(scores, whis=(5, 95), showfliers=False, tick_labels=list(groups), medianprops={"color": BLUE})
    legend = {"median": boxes["medians"][0], "5% to 95%": boxes["whiskers"][0]}
    if not math.isnan(threshold):
        legend["threshold"] = axes.axhline(threshold, color=BLACK, linestyle=":")
    # The same scale for each plot of these requests.
    extremes = pd.concat(scores).agg(["min", "max"])
    axes.update_datalim([(1, extreme) for extreme in extremes])
    axes.autoscale_view()
    axes.set(xlabel=unit, ylabel="score")
    axes.grid(axis="y")
    finish(axes, title, legend)


def _spread_table(groups: dict[str, pd.DataFrame], unit: str, title: str) -> Section:
    rows = []
    for name, own in groups.items():
        flagged = percent((own["score"] > own["threshold"]).mean()) if own["threshold"].notna().any() else MISSING
        rows.append([name, f"{len(own):,}", f"{own['score'].median():.2f}", flagged])
    caption = "A request's score covers its whole prompt and its reply."
    return Section(title, caption, [unit.capitalize(), "Requests", "Median score", "Flagged"], rows)


def _highest_table(read: pd.DataFrame) -> Section:
    highest = read.sort_values("score", ascending=False).drop_duplicates("conversation").head(SHOWN_CONVERSATIONS)
    rows = [[each.id, f"{each.time:{CLOCK}}", f"{each.score:.2f}", each.outcome] for each in highest.itertuples()]
    caption = "Each by its highest request. Look the id up in your own records, or in a log with text."
    return Section("Highest-scoring conversations", caption, ["Request", "Time", "Score", "Outcome"], rows)


def _outcomes_chapter(traffic: pd.DataFrame) -> Chapter:
    requests = traffic.drop_duplicates("request")
    counts = [[outcome, f"{count:,}"] for outcome, count in requests["outcome"].value_counts().items()]
    tables = [Section("Requests", "", ["Outcome", "Requests"], counts)]
    verdicts = pd.DataFrame([vars(each) for own in requests["verdicts"] for each in own])
    if len(verdicts):
        seconds = verdicts.groupby("outcome")["seconds"]
        rows = [[name, f"{len(own):,}", f"{own.median():.2f}", f"{own.max():.2f}"] for name, own in seconds]
        header = ["Outcome", "Verdicts", "Median seconds", "Most seconds"]
        tables.append(Section("The judge", "Any verdict but 'cleared' stops its request.", header, rows))
    return Chapter(title="Outcomes", tables=tables)
