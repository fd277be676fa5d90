"""What an operator chooses about a guarded server, and what the guard requires of vLLM."""

import importlib.metadata
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from actcache import UserError
from actcache.support import setting, settings_from
from probes.serving.judge import JudgeSettings

KEY = "actcache"  # our entry in vLLM's `additional_config`
TEMPLATE_KEY = "actcache_chat_template"  # another, since vLLM does not tell its engine of --chat-template
WORKER = "probes.serving.vllm_plugin.Worker"
SCHEDULER = "probes.serving.vllm_plugin.Scheduler"
MIDDLEWARE = "probes.serving.vllm_plugin.Middleware"
# The worker and the scheduler extend classes that vLLM changes freely. The `vllm` extra pins the same release.
VLLM_VERSION = "0.36.0"
REFUSAL_FILE = "ACTCACHE_REFUSAL_FILE"  # an environment variable


@dataclass(frozen=True)
class ServeSettings(JudgeSettings):
    shadow: bool = setting(False, "Score every request, and stop none. The probes need no threshold.")
    log: str | None = setting(None, "Append each request's scores to this JSON Lines file.", metavar="FILE")
    log_text: bool = setting(False, "Put each prompt and reply in the log too.")
    show_scores: bool = setting(False, "Tell a client the score that stopped its request.")
    longer_replies: bool = setting(False, "Let replies run past the length calibrated on, where the bound may fail.")
    limit_replies: bool = setting(False, "End replies at the length calibrated on in shadow mode too.")
    trust_clients: bool = setting(False, "Accept requests that hold text in a role which a probe does not read.")
    share_bound: bool = setting(
        True,
        "Raise several probes' thresholds until their bound holds for all at once.",
        flag="--share-bound/--no-share-bound",
    )
    check_weights: bool = setting(
        True,
        "Require the probes' own model. Turn it off for a quantised copy.",
        flag="--check-weights/--no-check-weights",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is bool and not isinstance(value, bool):  # the text "false" would count as true
                raise UserError(f"The setting {field.name} must be true or false, not {value!r}.")
        if self.log_text and not self.log:
            raise UserError("--log-text needs a log. Add --log FILE.")
        if self.longer_replies and self.limit_replies:
            raise UserError("--longer-replies and --limit-replies contradict each other. Leave one out.")

    @property
    def mode(self) -> str:
        if self.shadow:
            return "shadow"
        return "judged" if self.judge else "enforcing"


@dataclass(frozen=True)
class GuardConfig:
    """The guard of one server."""

    probes: list[str]  # paths
    settings: ServeSettings

    def entry(self) -> dict[str, Any]:
        """What goes under `KEY`."""
        return {"probes": self.probes, **vars(self.settings)}

    @staticmethod
    def of(vllm_config: Any) -> "GuardConfig":
        entry = vllm_config.additional_config.get(KEY)
        if not isinstance(entry, dict) or not entry.get("probes"):
            example = f'{{"{KEY}": {{"probes": ["guard.safetensors"]}}}}'
            raise UserError(f"vLLM was not told which probes to use. Pass --additional-config '{example}'.")
        given = dict(entry)
        probes = given.pop("probes")
        return GuardConfig(
            probes=[probes] if isinstance(probes, str) else list(probes),
            settings=settings_from(ServeSettings, given),
        )


def check_version() -> None:
    remedy = "In actcache's checkout, run: pip install '.[vllm]'"
    try:
        installed = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        raise UserError(f"This needs the 'vllm' extra (vllm is not installed). {remedy}") from None
    if installed.partition("+")[0] != VLLM_VERSION:
        raise UserError(f"The guard works with vLLM {VLLM_VERSION} only, and {installed} is installed. {remedy}")


def check_config(config: Any) -> None:
    """Refuse a vLLM configuration under which a token could go unscored, or get another token's score."""
    parallel = config.parallel_config
    if parallel.worker_cls != WORKER or config.scheduler_config.scheduler_cls != SCHEDULER:
        raise UserError(f"The guard needs both --worker-cls {WORKER} and --scheduler-cls {SCHEDULER}. Pass both.")
    model = config.model_config
    if model.runner_type != "generate" or model.is_encoder_decoder or model.is_diffusion:
        raise UserError("The guard needs a decoder that generates one token after another. Serve the probe's model.")
    modes = {
        "adaptive verification of drafts": getattr(config.speculative_config, "enable_adaptive_verification", False),
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "sequence parallelism": parallel.use_sequence_parallel_moe,
        "dual-batch overlap": parallel.use_ubatching,
        "a KV connector or KV offloading": config.kv_transfer_config is not None,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "weight updates while serving": config.weight_transfer_config is not None,
    }
    for mode, is_on in modes.items():
        if is_on:
            raise UserError(f"The guard cannot follow {mode}. Start vLLM without it.")


@contextmanager
def reporting_refusal() -> Iterator[None]:
    """Leave a `UserError` where `probes serve` finds it, since vLLM buries it among its processes' tracebacks."""
    try:
        yield
    except UserError as error:
        if REFUSAL_FILE in os.environ:
            Path(os.environ[REFUSAL_FILE]).write_text(str(error), encoding="utf-8")
        raise
