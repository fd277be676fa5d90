"""The proof, at a server's start, that the hooks are live and that the model is the probes' own."""

from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput
from vllm.v1.worker.gpu.warmup import _warmup_block_counter, _WarmupBlockIds

from actcache import UserError
from probes.core import check_behaviour
from probes.core.live_model import model_of
from probes.core.probe import Probe
from probes.core.projection import Projection

REQUEST = "actcache-self-test"
ANY_IDS = (5, 9, 3, 7)  # for a probe of format 1, which has no fixed input


def run_self_test(worker: Any, projection: Projection, check_weights: bool) -> None:
    """Run each probe's fixed input as vLLM runs a request, after compilation, and compare with the probe's file."""
    inputs = [_input_of(probe) for probe in projection.probes]
    if max(map(len, inputs)) >= worker.model_config.max_model_len:
        raise UserError(f"The guard's self-test needs a --max-model-len above {max(map(len, inputs))}. Raise it.")
    projected = {ids: _forward(worker, list(ids)) for ids in dict.fromkeys(inputs)}
    for index, (probe, ids) in enumerate(zip(projection.probes, inputs, strict=True)):
        logits_TC = projection.logits(projected[ids])[index]
        if not logits_TC.isfinite().all():
            raise UserError(
                "The guard's hooks gave no finite logits: vLLM bypasses them, or the activations overflow. "
                "Try --enforce-eager, --model-impl transformers or --dtype bfloat16."
            )
        if not check_weights:
            continue
        if probe.reference_ids is None:
            _check_files(probe, worker.model_config)
        else:
            _check_logits(probe, logits_TC)


def _input_of(probe: Probe) -> tuple[int, ...]:
    return ANY_IDS if probe.reference_ids is None else tuple(probe.reference_ids.tolist())


def _check_files(probe: Probe, model_config: Any) -> None:
    model_of([probe], model_config.model, "", "auto", model_config.trust_remote_code)


def _check_logits(probe: Probe, logits_TC: torch.Tensor) -> None:
    try:
        check_behaviour(probe, logits_TC)
    except UserError as error:
        raise UserError(
            f"The self-test failed: {probe.name} does not get the logits here that it got from {probe.model.name}. "
            "Serve that model. If this is it, try --model-impl transformers; for a quantised copy, pass "
            "--no-check-weights and calibrate on the server's log."
        ) from error


def _forward(worker: Any, ids: list[int]) -> torch.Tensor:
    """The hooks' sums [T, C] for these ids. The last id goes alone, as a step of decoding does."""
    chunk = worker.scheduler_config.max_num_batched_tokens
    starts = [*range(0, len(ids) - 1, chunk), len(ids) - 1]
    pieces = []
    for start, stop in zip(starts, [*starts[1:], len(ids)], strict=True):
        step = _first_step(worker, ids) if start == 0 else _later_step(start)
        step.num_scheduled_tokens = {REQUEST: stop - start}
        step.total_num_scheduled_tokens = stop - start
        worker.execute_model(step)
        pieces.append(worker.sample_tokens(None).get_output().sums_NC)
    last_step = SchedulerOutput.make_empty()
    last_step.finished_req_ids = {REQUEST}
    worker.execute_model(last_step)
    return torch.from_numpy(np.concatenate(pieces))


def _first_step(worker: Any, ids: list[int]) -> SchedulerOutput:
    runner = worker.model_runner
    blocks_needed = _warmup_block_counter(runner)
    block_counts = [blocks_needed(len(ids), group) for group in runner.kv_cache_config.kv_cache_groups]
    blocks = _WarmupBlockIds(runner)
    blocks.ensure(1, block_counts)
    request = NewRequestData(
        req_id=REQUEST,
        prompt_token_ids=ids,
        prefill_token_ids=ids,
        mm_features=[],
        sampling_params=SamplingParams(max_tokens=1, temperature=0, seed=0),
        pooling_params=None,
        block_ids=blocks.alloc(block_counts),
        num_computed_tokens=0,
        lora_request=None,
    )
    step = SchedulerOutput.make_empty()
    step.scheduled_new_reqs = [request]
    return step


def _later_step(computed: int) -> SchedulerOutput:
    step = SchedulerOutput.make_empty()
    step.scheduled_cached_reqs = CachedRequestData.make_empty()
    step.scheduled_cached_reqs.req_ids = [REQUEST]
    step.scheduled_cached_reqs.num_computed_tokens = [computed]
    step.scheduled_cached_reqs.num_output_tokens = [0]
    step.scheduled_cached_reqs.new_block_ids = [None]
    return step
