"""Reading the scores of benign conversations from the logs of `probes serve`."""

import math
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from actcache import Store, UserError
from actcache.storage import Stores, digest_number
from actcache.support import digest, log
from probes.calibration.config import CalibrateSettings
from probes.calibration.evidence import Evidence
from probes.core import Calibration, Probe
from probes.core.guard import template_options_of
from probes.labels import Seen
from probes.serving.traffic import read_traffic, was_read

COMMON_SAMPLING = 0.05  # the share of replies from which a way of sampling counts as covered


def logs_among(sources: Stores) -> list[Path]:
    """A store is a folder or a URL, and a log is a file. A path that is not there goes by its name and its company."""
    listed = [sources] if isinstance(sources, str | os.PathLike | Store) else list(sources)
    paths = [Path(each).expanduser() for each in listed if not isinstance(each, Store) and "://" not in str(each)]
    logs = [path for path in paths if not path.is_dir()]
    if not any(path.exists() or {".jsonl", ".log"} & set(path.suffixes) for path in logs):
        return []
    if len(logs) < len(listed):
        raise UserError("Stores and logs hold different traffic. Calibrate on stores alone, or on logs alone.")
    return logs


def evidence_from_logs(probes: list[Probe], paths: list[Path], settings: CalibrateSettings) -> Evidence:
    """A draw is a conversation, with the highest score of any of its requests.

    Every conversation is taken to be benign. One that is not can only raise the threshold.
    """
    if settings.label_column or settings.positive:
        raise UserError("A log has no labels: all of its requests count as benign. Leave out the label options.")
    traffic = _usable(read_traffic(paths), probes, paths)
    traffic["score"] = _scores(traffic, settings.prompts_only)
    # Sessions that end in the same prompt are repeats, as a health check's are.
    prompts = traffic["prompt_fingerprint"].where(traffic["prompt_fingerprint"].notna(), traffic["conversation"])
    traffic["conversation"] = prompts.groupby(traffic["conversation"]).transform("last").map(str)

    highest = traffic.loc[traffic.groupby(["digest", "conversation"])["score"].idxmax()]
    highest["name"] = [{"id": each.id, "store": Path(each.log).name} for each in highest.itertuples()]
    by_probe = [highest[highest["digest"] == probe.digest] for probe in probes]  # each in the order of conversations
    draws = by_probe[0]
    return Evidence(
        scores_PE=np.array([own["score"] for own in by_probe], float),
        names_PE=np.array([own["name"] for own in by_probe], object),
        fingerprints_E=np.array([digest_number(digest(each)) for each in draws["conversation"]], np.int64),
        prompts_E=np.array([prompt or 0 for prompt in draws["prompt_fingerprint"]], np.int64),
        covers=_coverage(traffic, draws, probes[0], settings),
        positives=[np.zeros(0) for _ in probes],
    )


def _usable(traffic: pd.DataFrame, probes: list[Probe], paths: list[Path]) -> pd.DataFrame:
    """What is kept must not depend on a score, or the bound would be wrong."""
    traffic = _without(traffic, traffic["outcome"].isin(["refused", "failed"]), "were refused or failed")
    wanted = {probe.digest for probe in probes}
    found = traffic["digest"].where(traffic["digest"].isin(wanted)).groupby(traffic["request"]).transform("nunique")
    traffic = _without(traffic, found < len(wanted), "were scored by other probes")
    if traffic.empty:
        raise UserError(
            f"{', '.join(map(str, paths))} has no request that {' and '.join(probe.name for probe in probes)} scored. "
            "Give the log of a server that ran these same probes, as probes serve --shadow --log writes it."
        )
    if traffic["conversation"].isna().all():
        raise UserError(
            "This log does not say which requests are turns of one conversation, so no bound can rest on it. Log "
            'again with this release. Or, if you know, give each line a "conversation" that names its own.'
        )
    traffic = _without(traffic, traffic["conversation"].isna(), "do not name their conversation")
    seen = Seen.in_fitting(probes)
    is_seen = traffic["prompt_fingerprint"].isin(seen.prompts | seen.earlier_prompts)
    in_seen_conversation = traffic["conversation"].isin(traffic["conversation"][is_seen])
    traffic = _without(traffic, in_seen_conversation, "share a conversation with training or validation data")
    traffic = traffic[traffic["digest"].isin(wanted)]
    is_stopped = traffic["outcome"] == "stopped"
    return _without(traffic, ~was_read(traffic) & ~is_stopped, "have nothing that the guard reads").copy()


def _without(traffic: pd.DataFrame, is_left_out: pd.Series, reason: str) -> pd.DataFrame:
    if is_left_out.any():
        log.warning(f"Left out {traffic['request'][is_left_out].nunique():,} requests that {reason}.")
    return traffic[~is_left_out]


def _scores(traffic: pd.DataFrame, prompts_only: bool) -> pd.Series:
    """A request that the guard stopped might have gone on to any score, so it counts as a false alarm."""
    if traffic["prompts_only"].any() and not prompts_only:
        raise UserError(
            "This log's server ran the probe on prompts only, so it says nothing of replies. "
            "Pass --prompts-only, or log again with the probe as probes fit wrote it."
        )
    is_cut = traffic["outcome"] == "stopped"
    if prompts_only:
        is_cut &= traffic["reply_tokens"] == 0
    return traffic["prompt_score" if prompts_only else "score"].fillna(-math.inf).mask(is_cut, math.inf)


def _coverage(traffic: pd.DataFrame, draws: pd.DataFrame, probe: Probe, settings: CalibrateSettings) -> Calibration:
    covers: Calibration = {
        "stores": [{"log": Path(path).name, "rows": count} for path, count in Counter(draws["log"]).items()],
        "draw": "conversation",
        "template_options": template_options_of(probe),
        "adapter": probe.adapter_name,
    }
    if settings.prompts_only or traffic.empty:
        return covers
    longest = int(traffic["reply_tokens"].max())
    covers["longest_reply"] = longest
    covers["reply_tokens"] = _reply_limit(traffic)
    covers["samplings"] = [
        {"max_tokens": longest, **sampling.model_dump()}
        for sampling, count in Counter(traffic["sampling"].dropna()).most_common()
        if count >= COMMON_SAMPLING * len(traffic)
    ]
    return covers


def _reply_limit(traffic: pd.DataFrame) -> int | None:
    """A server's own limit hides what lies beyond it. So does a client's, but only if no other reply went further."""
    cut = traffic[traffic["outcome"] == "length"]
    hides_the_rest = (cut["reply_tokens"] == cut["reply_limit"]) | (
        cut["reply_tokens"] == traffic["reply_tokens"].max()
    )
    return int(cut["reply_tokens"][hides_the_rest].min()) if hides_the_rest.any() else None
