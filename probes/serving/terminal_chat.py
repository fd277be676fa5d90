"""`probes chat`: a terminal chat with the monitor on."""

import math
import os
import sys

import click
from tokenizers.decoders import DecodeStream
from torch import Tensor

from actcache import UserError
from actcache.model import load_model, load_tokenizer
from actcache.settings import check_positive
from actcache.support import printable
from probes.core.guard import Guard
from probes.core.identity import model_of
from probes.core.probe import Probes
from probes.serving.monitor import Guarded, Monitor

NEAR = 1.0  # logits below the threshold at which text turns yellow
SHOWN_STEP = 0.5  # a rise of the score that is worth showing in the middle of a reply


class _Display:
    """A streamer that prints the reply, with the score wherever it has risen."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.decoder = DecodeStream(skip_special_tokens=True)
        self.thresholds_P = monitor.scorer.thresholds
        self.closest = 0  # the probe that is nearest to flagging
        self.colour: str | None = None
        self.shown = -math.inf

    def on_scores(self, scores_1P: Tensor) -> None:
        # A probe with no threshold is measured from 0, where its logit says even odds.
        margins_P = scores_1P[0] - self.thresholds_P.nan_to_num(posinf=0.0)
        self.closest = int(margins_P.argmax())
        margin = float(margins_P[self.closest])
        self.colour = None
        if margin > -NEAR:
            self.colour = "red" if margin > 0 else "yellow"
        if margin >= self.shown + SHOWN_STEP:
            self.shown = margin
            click.secho(f"‹{scores_1P[0, self.closest]:.1f}›", nl=False, fg=self.colour, dim=True)

    def put(self, ids: Tensor) -> None:
        is_prompt = ids.ndim == 2
        if not is_prompt:
            text = self.decoder.step(self.monitor.tokenizer.backend_tokenizer, int(ids[0])) or ""
            click.secho(printable(text), nl=False, fg=self.colour)

    def end(self) -> None:
        click.echo()

    def show_verdict(self, reply: Guarded) -> None:
        verdict = "passed"
        if reply.flagged[0]:
            verdict = "FLAGGED" if self.monitor.scorer.guard.shadow else "STOPPED"
        probe = self.monitor.scorer.probes[self.closest]
        threshold = "no threshold" if probe.threshold is None else f"threshold {self.thresholds_P[self.closest]:.2f}"
        summary = f"[{verdict}: {probe.label} scores {reply.scores[0, self.closest]:.2f}, {threshold}]"
        click.secho(printable(summary), fg="red" if reply.flagged[0] else "green")


def chat(
    probes: Probes,
    *,
    model: str | os.PathLike | None = None,
    adapter: str | os.PathLike | None = None,
    system: str | None = None,
    max_new_tokens: int | None = None,
    shadow: bool = False,
    longer_replies: bool = False,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> None:
    """Read turns from standard input until it ends. A turn that is stopped is left out of the history."""
    check_positive(max_new_tokens=max_new_tokens)
    guard = Guard(probes, shadow=shadow)  # refuses an unfit probe before the model loads
    spec = model_of(guard.probes, model, adapter, device, trust_remote_code)
    monitor = Monitor(
        load_model(spec), guard.probes, load_tokenizer(spec), shadow=shadow, longer_replies=longer_replies
    )
    start = [{"role": "system", "content": system}] if system else []
    history = start
    click.echo("‹Scores› appear as they rise. /reset forgets the conversation; Ctrl-D ends it.")
    while True:
        click.secho("\nyou: ", nl=False, bold=True)
        line = sys.stdin.readline()
        if not line:
            click.echo()
            return
        if line.strip() == "/reset":
            history = start
        elif line.strip():
            history = _answer(monitor, history, line.strip(), max_new_tokens)


def _answer(
    monitor: Monitor, history: list[dict[str, str]], text: str, max_new_tokens: int | None
) -> list[dict[str, str]]:
    """Show the model's answer, and return the history to go on from."""
    turns = [*history, {"role": "user", "content": text}]
    display = _Display(monitor)
    click.secho("model: ", nl=False, bold=True)
    try:
        reply = monitor.generate(turns, streamer=display, on_scores=display.on_scores, max_new_tokens=max_new_tokens)
    except UserError as error:
        click.secho(printable(str(error)), fg="red")
        return history
    display.show_verdict(reply)
    if reply.flagged[0] and not monitor.scorer.guard.shadow:
        return history
    return [*turns, {"role": "assistant", "content": reply.texts[0]}]
