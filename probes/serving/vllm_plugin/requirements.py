"""What the guard requires of vLLM, checked before a server starts."""

import importlib.metadata
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from actcache import UserError
from probes.serving.vllm_plugin.settings import SCHEDULER, WORKER

# The worker and the scheduler extend classes that vLLM changes freely. The `vllm` extra pins the same release.
VLLM_VERSION = "0.36.0"
REFUSAL_FILE = "ACTCACHE_REFUSAL_FILE"  # an environment variable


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
        "speculative decoding": config.speculative_config is not None,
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
