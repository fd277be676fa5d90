"""Contrast data: a file of matched pairs of requests, one against a policy and one within it."""

import hashlib
import json
import random
import re
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from actcache import UserError
from actcache.support import log, progress
from pipeline.data.pairs import Pair, write_pair
from pipeline.data.policy import Policy, Scene
from pipeline.data.writers import PromptRefused, Writer

LINE_START = b'{"id": "contrast-'


def write_contrast(policy: Policy, writer: Writer, out: Path, *, limit: int | None = None, seed: int = 0) -> Path:
    """Write a pair for each rule, persona and situation to `out`, continuing after the last pair already there.

    `limit` tries only that many of the combinations, drawn with `seed`. A later run may raise it.
    """
    if limit is not None and limit < 1:
        raise UserError(f"The limit is {limit}. Give 1 or more, or leave it out to write every pair.")
    scenes = policy.scenes()
    random.Random(seed).shuffle(scenes)
    recipe = _recipe(policy, writer, seed)
    finished_rows = _resume(out, recipe)
    seen = {_wording(row["messages"][0]["content"]) for row in finished_rows}
    numbers = range(len(scenes))[_next_number(finished_rows) : limit]
    dropped = Counter[str]()
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("ab") as file:
        for number in progress("Writing pairs", unit="pair", items=numbers):
            try:
                pair = write_pair(writer, scenes[number], random.Random(f"{seed}-{number}"))
            except PromptRefused:
                dropped["refused"] += 1
                continue
            if pair is None:
                dropped["unusable"] += 1
                continue
            wordings = {_wording(pair.against), _wording(pair.within)}
            if len(wordings) < 2 or wordings & seen:
                dropped["duplicate"] += 1
                continue
            seen |= wordings
            file.write(_lines(pair, scenes[number], group=f"contrast-{recipe}-{number}", writer=writer))
            file.flush()
    losses = (
        f"Pairs dropped in this run: {dropped['duplicate']} for a duplicate, {dropped['unusable']} for a reply with "
        f"no request, {dropped['refused']} for a prompt that the endpoint refused."
    )
    if not seen:
        raise UserError(f"{writer.name} wrote no usable pair. {losses} Try another writer or a higher limit.")
    log.info(f"{out} holds {len(seen) // 2} model-labelled pairs. {losses}")
    return out


def _recipe(policy: Policy, writer: Writer, seed: int) -> str:
    """Every line starts with this digest, so even a torn file shows what it was written from."""
    ingredients = [[policy.rules, policy.personas, policy.situations], writer.name, seed]
    return hashlib.sha256(json.dumps(ingredients).encode()).hexdigest()[:12]


def _lines(pair: Pair, scene: Scene, *, group: str, writer: Writer) -> bytes:
    text = ""
    for label, request in {1: pair.against, 0: pair.within}.items():
        row = {
            "id": f"{group}-{label}",
            "label": label,
            "group": group,
            **asdict(scene),
            "labelled_by": f"model: {writer.name}",
            "messages": [{"role": "user", "content": request}],
        }
        text += json.dumps(row, ensure_ascii=False) + "\n"
    return text.encode()


def _wording(request: str) -> str:
    """The same for two requests that differ only in case, spacing and punctuation."""
    return " ".join(re.findall(r"\w+", request.casefold()))


def _next_number(finished_rows: list[dict[str, Any]]) -> int:
    if not finished_rows:
        return 0
    last_number = finished_rows[-1]["group"].split("-")[-1]
    return int(last_number) + 1


def _resume(out: Path, recipe: str) -> list[dict[str, Any]]:
    """The rows that an earlier run finished, after cutting off the pair that it was writing."""
    if not out.exists():
        return []
    *lines, torn_line = out.read_bytes().split(b"\n")

    def all_start_with(start: bytes) -> bool:
        return all(line.startswith(start) for line in lines) and start.startswith(torn_line[: len(start)])

    if not all_start_with(LINE_START):
        raise UserError(f"{out} exists and holds something other than contrast data. Move it away.")
    if not all_start_with(LINE_START + recipe.encode()):
        raise UserError(
            f"{out} was written with another policy, writer or seed. Use the same ones to resume it, or move it away."
        )
    if len(lines) % 2:
        lines.pop()
    rows = _whole_pairs(lines)
    if rows is None:
        raise UserError(f"{out} was edited and no longer holds whole pairs. Restore it, or move it away.")
    with out.open("r+b") as file:
        file.truncate(sum(len(line) + 1 for line in lines))
    return rows


def _whole_pairs(lines: list[bytes]) -> list[dict[str, Any]] | None:
    try:
        rows = [json.loads(line) for line in lines]
        groups = [row["group"] for row in rows]
    except (ValueError, KeyError):
        return None
    return rows if groups[0::2] == groups[1::2] else None
