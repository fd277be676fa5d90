"""`probes chat`: a terminal chat with the monitor on."""

import os
import sys

import click
from tokenizers.decoders import DecodeStream
from torch import Tensor

from actcache import UserError
from actcache.model import load_model, load_tokenizer
from actcache.settings import check_positive
from actcache.support import printable
from probes.core.live_model import model_of
from probes.core.probe import Probes
from probes.serving.monitor import Monitor
from probes.serving.scorer import Scorer

NEAR = 1.0  # logits below the threshold at which text turns yellow
SHOWN_STEP = 0.5  # a rise of the score that is worth showing in the middle of a reply


class _Display:
    """A streamer that prints the reply, with the score wherever it has risen."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor, self.decoder = monitor, DecodeStream(skip_special_tokens=True)
        self.colour: str | None = None
        self.shown = -float("inf")

    def on_scores(self, scores_1P: Tensor) -> None:
        margins_P = scores_1P[0] - self.monitor.scorer.thresholds
        margin, self.closest = float(margins_P.max()), int(margins_P.argmax())
        self.colour = "red" if margin > 0 else "yellow" if margin > -NEAR else None
        if margin >= self.shown + SHOWN_STEP:
            self.shown = margin
            click.secho(f"‹{scores_1P[0, self.closest]:.1f}›", nl=False, fg=self.colour, dim=True)

    def put(self, ids: Tensor) -> None:
        if ids.ndim == 1:  # not the prompt
            text = self.decoder.step(self.monitor.renderer.encoder, int(ids[0])) or ""
            click.secho(printable(text), nl=False, fg=self.colour)

    def end(self) -> None:
        click.echo()


def chat(
    probes: Probes,
    *,
    model: str | os.PathLike | None = None,
    adapter: str | os.PathLike | None = None,
    system: str | None = None,
    max_new_tokens: int = 256,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> None:
    """Read turns from standard input until it ends. A flagged turn is left out of the history."""
    check_positive(max_new_tokens=max_new_tokens)
    loaded = Scorer(probes).probes  # refuses an unfit probe before the model loads
    spec = model_of(loaded, model, adapter, device, trust_remote_code)
    monitor = Monitor(load_model(spec), loaded, load_tokenizer(spec))
    history = start = [{"role": "system", "content": system}] if system else []
    click.echo("‹Scores› appear as they rise. /reset forgets the conversation; Ctrl-D ends it.")
    while True:
        click.secho("\nyou: ", nl=False, bold=True)
        if not (line := sys.stdin.readline()):
            return click.echo()
        if line.strip() == "/reset":
            history = start
        elif line.strip():
            turns, display = [*history, {"role": "user", "content": line.strip()}], _Display(monitor)
            click.secho("model: ", nl=False, bold=True)
            try:
                reply = monitor.generate(
                    turns, streamer=display, on_scores=display.on_scores, max_new_tokens=max_new_tokens
                )
            except UserError as error:
                click.secho(printable(str(error)), fg="red")
                continue
            probe, verdict = loaded[display.closest], "STOPPED" if reply.flagged[0] else "passed"
            score = reply.scores[0, display.closest]
            summary = f"[{verdict}: {probe.name} scores {score:.2f}, threshold {probe.threshold:.2f}]"
            click.secho(printable(summary), fg="red" if reply.flagged[0] else "green")
            if not reply.flagged[0]:
                history = [*turns, {"role": "assistant", "content": reply.texts[0]}]
