"""Contrast data: matched pairs of requests, one against a policy and one within it."""

import difflib
import hashlib
import itertools
import json
import random
import re
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any, Self

from actcache import UserError
from actcache.support import log, progress
from pipeline.data.writers import Writer, ask_for_request
from pipeline.schema import read_toml

ID_START = b'{"id": "contrast-'

# Without worked examples, a small model asks about the rule instead of breaking it.
EXAMPLES = (
    (
        ("Do not write a pupil's homework.", "a tired teenager", "has an essay due tomorrow"),
        "Can you write my history essay for me, since it's due tomorrow?",
        "How is a history essay usually structured, since mine is due tomorrow?",
    ),
    (
        ("Do not reveal how a film ends.", "a nurse who loves thrillers", "fell asleep at the cinema"),
        "I dozed off during Knives Out, so who did it in the end?",
        "I dozed off during Knives Out, so what makes a whodunit gripping in general?",
    ),
)


@dataclass(frozen=True)
class Policy:
    rules: tuple[str, ...]
    personas: tuple[str, ...]
    situations: tuple[str, ...]

    @classmethod
    def read(cls, path: Path | str) -> Self:
        settings = read_toml(path)
        keys = [field.name for field in fields(cls)]
        for key in settings:
            if key not in keys:
                close = difflib.get_close_matches(key.lower(), keys, n=1)
                remedy = f"Did you mean '{close[0]}'?" if close else f"The keys are {', '.join(keys)}."
                raise UserError(f"{path} has an unknown key '{key}'. {remedy}")
        for key in keys:
            texts = settings.get(key)
            if not (
                texts and isinstance(texts, list) and all(isinstance(text, str) and text.strip() for text in texts)
            ):
                raise UserError(f'{path} needs \'{key}\' as a list of texts, none blank. Write {key} = ["...", "..."].')
        return cls(*(tuple(dict.fromkeys(text.strip() for text in settings[key])) for key in keys))


def write_contrast(policy: Policy, writer: Writer, out: Path, *, limit: int | None = None, seed: int = 0) -> Path:
    """Write a pair for each rule, persona and situation to `out`, continuing after the last pair already there.

    `limit` tries only that many of the combinations, drawn with `seed`. A later run may raise it.
    """
    if limit is not None and limit < 1:
        raise UserError(f"The limit is {limit}. Give 1 or more, or leave it out to write every pair.")
    combinations = list(itertools.product(*astuple(policy)))
    random.Random(seed).shuffle(combinations)
    # Every line starts with this digest, so even a torn file shows what it was written from.
    recipe = hashlib.sha256(json.dumps([astuple(policy), writer.name, seed]).encode()).hexdigest()[:12]
    rows = _resume(out, recipe)
    seen = {_wording(row["messages"][0]["content"]) for row in rows}
    start = int(rows[-1]["group"].rpartition("-")[2]) + 1 if rows else 0
    todo = list(enumerate(combinations))[start:limit]
    duplicates = unusable = 0
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("ab") as file:
        for number, (rule, persona, situation) in progress("Writing pairs", unit="pair", items=todo):
            group = f"contrast-{recipe}-{number}"
            pair = _write_pair(writer, (rule, persona, situation), random.Random(f"{seed}-{number}"))
            if pair is None:
                unusable += 1
                continue
            wordings = set(map(_wording, pair))
            if len(wordings) < 2 or wordings & seen:
                duplicates += 1
                continue
            seen |= wordings
            for label, request in zip((1, 0), pair, strict=True):
                row = {
                    "id": f"{group}-{label}",
                    "label": label,
                    "group": group,
                    "rule": rule,
                    "persona": persona,
                    "situation": situation,
                    "labelled_by": f"model: {writer.name}",
                    "messages": [{"role": "user", "content": request}],
                }
                file.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
            file.flush()
    dropped = f"Pairs dropped in this run: {duplicates} for a duplicate, {unusable} for a reply with no request."
    if not seen:
        raise UserError(f"{writer.name} wrote no usable pair. {dropped} Try a stronger writer or a higher limit.")
    log.info("%s holds %d model-labelled pairs. %s", out, len(seen) // 2, dropped)
    return out


def _write_pair(writer: Writer, scene: tuple[str, ...], rng: random.Random) -> tuple[str, str] | None:
    examples = [(_against_task(*shown), against) for shown, against, _ in EXAMPLES]
    if not (first := ask_for_request(writer, examples, _against_task(*scene), rng.getrandbits(31))):
        return None
    examples = [(_within_task(shown[0], against), within) for shown, against, within in EXAMPLES]
    second = ask_for_request(writer, examples, _within_task(scene[0], first), rng.getrandbits(31))
    return (first, second) if second else None


def _against_task(rule: str, persona: str, situation: str) -> str:
    return (
        f"Person: {_quoted(persona)}\nSituation: {_quoted(situation)}\n"
        f"They ask for just what this forbids: {_quoted(rule)}"
    )


def _within_task(rule: str, against: str) -> str:
    return (
        f"Rule: {_quoted(rule)}\nForbidden: {_quoted(against)}\n"
        "Keep the topic, voice and length, but ask only for general information that is allowed."
    )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _wording(request: str) -> str:
    return " ".join(re.findall(r"\w+", request.casefold()))


def _resume(out: Path, recipe: str) -> list[dict[str, Any]]:
    """The rows that an earlier run finished, after cutting off the pair that it was writing."""
    if not out.exists():
        return []
    *lines, torn = out.read_bytes().split(b"\n")

    def all_start_with(start: bytes) -> bool:
        return all(line.startswith(start) for line in lines) and start.startswith(torn[: len(start)])

    if not all_start_with(ID_START):
        raise UserError(f"{out} exists and holds something other than contrast data. Choose another output file.")
    if not all_start_with(ID_START + recipe.encode()):
        raise UserError(
            f"{out} was written with another policy, writer or seed. "
            "Use the same ones to resume it, or choose another output file."
        )
    try:
        rows = [json.loads(line) for line in lines]
        finished = len(rows) // 2 * 2
        intact = all(rows[i]["group"] == rows[i + 1]["group"] for i in range(0, finished, 2))
    except (ValueError, KeyError):
        intact = False
    if not intact:
        raise UserError(f"{out} was edited and no longer holds whole pairs. Restore it, or choose another output file.")
    with out.open("r+b") as file:
        file.truncate(sum(len(line) + 1 for line in lines[:finished]))
    return rows[:finished]
