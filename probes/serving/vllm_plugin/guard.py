"""The guard of a running server, which follows its files, and the checkpoint that it is served with."""

import logging
import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from actcache import UserError
from actcache.model import Checkpoint, Renderer, load_checkpoint, load_tokenizer
from actcache.settings import ModelSpec
from probes.core import SUFFIX, Guard, Probe
from probes.core.probe import CALIBRATION_RECORD
from probes.serving.coverage import reply_limit
from probes.serving.model_check import check_template
from probes.serving.traffic import RateAlarm
from probes.serving.vllm_plugin.config import GuardConfig

logger = logging.getLogger(__name__)

CHECK_SECONDS = 1.0  # between an idle server's looks at the guard's files
ReloadOutcome = Literal["loaded", "refused"]


class ServedGuard(Guard):
    """The guard as its files were at one time. A request keeps the one that it began with."""

    def __init__(self, config: GuardConfig) -> None:
        settings = config.settings
        super().__init__(config.probes, shadow=settings.shadow, share_bound=settings.share_bound)
        self.digests = [probe.digest for probe in self.probes]
        self.thresholds_P: list[float] = self.thresholds.tolist()
        self.max_reply = self.reply_limit if settings.limit_replies else reply_limit(self, settings.longer_replies)
        self._benign = [None if each.benign_scores is None else np.sort(each.benign_scores) for each in self.probes]
        self.alarm = _alarm(self.probes, settings.share_bound)

    def p_value(self, index: int, score: float) -> float | None:
        """The share of a probe's calibration draws that scored at least as high."""
        benign = self._benign[index]
        return None if benign is None else 1 - int(np.searchsorted(benign, score)) / len(benign)

    def check_replaces(self, old: "ServedGuard") -> None:
        """The hooks hold the old weights, and the scorer and the API server were set up for the old probes."""
        if self.digests != old.digests:
            raise UserError("Its weights are not those that the server started with. Restart the server to use them.")
        if self._setup() != old._setup():
            raise UserError(
                "It differs in its adapter, its template options or --prompts-only. Restart the server to use it."
            )

    def _setup(self) -> list[Any]:
        return [self.template_options, *((probe.adapter_name, probe.prompts_only) for probe in self.probes)]


def _alarm(probes: list[Probe], share_bound: bool) -> RateAlarm | None:
    """None if the guard makes no promise."""
    calibrations = [probe.calibration or {} for probe in probes]
    rates = [calibration.get("fpr", math.inf) for calibration in calibrations]
    is_shared = share_bound and all(probe.benign_scores is not None for probe in probes)
    bound = max(rates) if is_shared else sum(rates)
    # A bound over conversations is the stronger promise, so all the probes must make it.
    is_over_conversations = all(calibration.get("draw") == "conversation" for calibration in calibrations)
    return RateAlarm(bound, "conversation" if is_over_conversations else "turn") if bound < 1 else None


class GuardFiles:
    """Takes up new thresholds when the files are replaced. `on_reload` hears of each change."""

    def __init__(self, config: GuardConfig, on_reload: Callable[[ReloadOutcome, ServedGuard], None]) -> None:
        self.config = config
        self.on_reload = on_reload
        self._stamps = self._read_stamps()
        self.guard = ServedGuard(config)
        self._lock = threading.Lock()
        self._is_closed = threading.Event()

    def watch(self) -> None:
        """An idle engine sleeps, so a thread looks at the files meanwhile."""

        def look() -> None:
            while not self._is_closed.wait(CHECK_SECONDS):
                self.latest()

        threading.Thread(target=look, name="actcache-guard-files", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()

    def latest(self) -> ServedGuard:
        with self._lock:
            stamps = self._read_stamps()
            if stamps != self._stamps:
                self._stamps = stamps
                self.on_reload(self._reload(), self.guard)
            return self.guard

    def _reload(self) -> ReloadOutcome:
        try:
            guard = ServedGuard(self.config)
            guard.check_replaces(self.guard)
        except Exception as error:  # whatever was put there, it must not take the server down
            logger.error(f"The guard's file changed, but the old guard stays in force. {error}")
            return "refused"
        changes = zip(guard.probes, self.guard.thresholds_P, guard.thresholds_P, strict=True)
        listed = "; ".join(f"{probe.name} from {old:.3f} to {new:.3f}" for probe, old, new in changes)
        logger.warning(f"Reloaded the guard. Thresholds for new requests: {listed}.")
        self.guard = guard
        return "loaded"

    def _read_stamps(self) -> list[tuple[int, int, int]] | None:
        try:
            statuses = [file.stat() for path in self.config.probes for file in _files_of(Path(path))]
        except OSError:
            return None
        return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in statuses]


def _files_of(path: Path) -> list[Path]:
    """A folder's record says whether `probes calibrate` has finished writing it."""
    return sorted([*path.glob(f"*{SUFFIX}"), *path.glob(CALIBRATION_RECORD)]) if path.is_dir() else [path]


def served_checkpoint(
    guard: Guard, model_config: Any, chat_template: str | None, template_options: dict[str, Any] | None = None
) -> tuple[Checkpoint, Renderer]:
    """Refuses a tokenizer, a chat template or template options that would render otherwise than for the probes."""
    trust = model_config.trust_remote_code
    checkpoint = load_checkpoint(ModelSpec(model_config.model, model_config.revision, trust_remote_code=trust))
    tokenizer = checkpoint.tokenizer
    if model_config.tokenizer != model_config.model:
        tokenizer = load_tokenizer(
            ModelSpec(model_config.tokenizer, model_config.tokenizer_revision, trust_remote_code=trust)
        )
    named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
    if chat_template not in (None, named.get("default")):  # vLLM still picks another of several for tools
        tokenizer.chat_template = chat_template
    renderer = Renderer(tokenizer, guard.template_options | (template_options or {}))
    check_template(guard.probes, renderer)
    return checkpoint, renderer
