"""vLLM's worker, with hooks on its model and a self-test that proves them. Shapes: N tokens of a step, C columns."""

import dataclasses
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.platforms import current_platform

# First, since vLLM's CPU worker adapts the modules below as it loads.
if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlainWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as PlainWorker

from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor
from vllm.v1.worker.gpu.warmup import _warmup_block_counter, _WarmupBlockIds

from actcache import UserError
from probes.core import Probe, check_behaviour, load
from probes.core.identity import model_of
from probes.core.projection import Projection
from probes.serving.vllm_plugin.config import KEY, GuardConfig, check_config, reporting_refusal
from probes.serving.vllm_plugin.hooks import ProjectingHooks

REQUEST = "actcache-self-test"
ANY_IDS = (5, 9, 3, 7)  # for a probe of format 1, which has no fixed input


@dataclasses.dataclass(slots=True, kw_only=True)
class ProjectedOutput(ModelRunnerOutput):
    """A step's output, with the hooks' sums for its tokens: request after request, in the order of `req_ids`."""

    sums_NC: np.ndarray
    positions_N: np.ndarray  # in their requests. After a rejected draft, only the device knows them.


class Worker(PlainWorker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        with reporting_refusal():
            check_config(vllm_config)
            self.guard_config = GuardConfig.of(vllm_config)
            self.probes = load(self.guard_config.probes)
        # The key of vLLM's compile cache covers `additional_config`, but not the hooks that a cached graph holds.
        vllm_config.additional_config[f"{KEY}_digests"] = [probe.digest for probe in self.probes]
        super().__init__(vllm_config, *args, **kwargs)

    def init_device(self) -> None:
        super().init_device()
        # Scoring a token that fills the context samples one more, which vLLM would write into another request's row.
        states = self.model_runner.req_states
        states.all_token_ids = StagedWriteTensor(
            (states.max_num_reqs, states.max_model_len + 1),
            dtype=states.all_token_ids.dtype,
            device=self.device,
            uva_instead_of_gpu=hasattr(states.all_token_ids, "_uva_buf"),
        )

    def load_model(self, **kwargs: Any) -> None:
        super().load_model(**kwargs)
        model = self.model_runner.get_model()
        with reporting_refusal():
            self.projection = Projection(self.probes, self.device)
            self.hooks = ProjectingHooks(
                model=model.get_language_model() if hasattr(model, "get_language_model") else model,
                config=self.model_config.hf_text_config,
                projection=self.projection,
                max_tokens=self.scheduler_config.max_num_batched_tokens,
                ranks=self.parallel_config.tensor_parallel_size,
            )

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        with reporting_refusal():
            run_self_test(self, self.projection, check_weights=self.guard_config.settings.check_weights)
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        self.hooks.clear()
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        state = self.model_runner.execute_model_state
        if state is None:  # the forward pass failed, and vLLM reports that
            return super().sample_tokens(grammar_output)
        batch = state.input_batch
        sums_NC = self.hooks.sums_NC[: batch.num_tokens]
        if self.hooks.is_partial:
            sums_NC = tensor_model_parallel_all_reduce(sums_NC)
        # Queued ahead of vLLM's copy of the sampled tokens, so they are complete by the time that anyone reads those.
        sums_NC = sums_NC.to("cpu", non_blocking=True, copy=True)
        positions_N = batch.positions[: batch.num_tokens].to("cpu", non_blocking=True, copy=True)

        pending = super().sample_tokens(grammar_output)
        plain = pending.model_runner_output
        fields = {field.name: getattr(plain, field.name) for field in dataclasses.fields(plain)}
        pending.model_runner_output = ProjectedOutput(
            **fields, sums_NC=sums_NC.numpy(), positions_N=positions_N.numpy()
        )
        return pending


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
