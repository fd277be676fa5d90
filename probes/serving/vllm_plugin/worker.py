"""vLLM's worker, with hooks on its model. Shapes: N tokens of a step, C columns."""

import dataclasses
from typing import Any

import numpy as np
from vllm.platforms import current_platform

# First, since vLLM's CPU worker adapts the modules below as it loads.
if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlainWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as PlainWorker

from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor

from probes.core.probe import load
from probes.core.projection import Projection
from probes.serving.vllm_plugin.hooks import ProjectingHooks
from probes.serving.vllm_plugin.requirements import check_config, reporting_refusal
from probes.serving.vllm_plugin.self_test import run_self_test
from probes.serving.vllm_plugin.settings import KEY, GuardConfig


@dataclasses.dataclass(slots=True, kw_only=True)
class ProjectedOutput(ModelRunnerOutput):
    """A step's output, with the hooks' sums for its tokens: request after request, in the order of `req_ids`."""

    sums_NC: np.ndarray
    starts: list[int]  # the position in its request of each request's first token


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
            uva_instead_of_gpu=True,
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
        starts = batch.num_computed_tokens_np.tolist()
        # Queued ahead of vLLM's copy of the sampled tokens, so it is complete by the time that anyone reads those.
        sums_NC = self.hooks.sums_NC[: batch.num_tokens].to("cpu", non_blocking=True, copy=True)

        pending = super().sample_tokens(grammar_output)
        plain = pending.model_runner_output
        fields = {field.name: getattr(plain, field.name) for field in dataclasses.fields(plain)}
        pending.model_runner_output = ProjectedOutput(**fields, sums_NC=sums_NC.numpy(), starts=starts)
        return pending
