"""vLLM's scheduler, with the guard between its outputs and the clients."""

import logging
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler as PlainScheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import Request, RequestStatus

from actcache import UserError
from actcache.model import Renderer, load_tokenizer
from actcache.settings import ModelSpec
from probes.serving.request_log import Outcome, RequestLog
from probes.serving.scorer import Scorer
from probes.serving.vllm_plugin import metrics
from probes.serving.vllm_plugin.config import GuardConfig, check_config, reporting_refusal
from probes.serving.vllm_plugin.requests import Admission, Reporter
from probes.serving.vllm_plugin.scoring import (
    HeldOutput,
    PrefixCursor,
    PrefixLogitCache,
    ProjectedTokens,
    RequestScorer,
    RequestState,
)

logger = logging.getLogger(__name__)

OUTCOMES: dict[RequestStatus, Outcome] = {
    RequestStatus.FINISHED_STOPPED: "finished",
    RequestStatus.FINISHED_REPETITION: "finished",
    RequestStatus.FINISHED_LENGTH_CAPPED: "length",
    RequestStatus.FINISHED_ABORTED: "aborted",
}
RESPONSES_ID = "resp_"  # how the ids of /v1/responses begin


class StepOutput(NamedTuple):
    """One output of one request, with its share of the logprobs that vLLM packs for a whole step."""

    output: EngineCoreOutput
    logprobs: LogprobsLists | None = None


@dataclass(slots=True)
class _Guarded:
    request: Request
    state: RequestState
    ending: RequestStatus | None = None  # how vLLM would have finished it, before its last token had a pass
    was_stopped: bool = False


class Scheduler(PlainScheduler):
    def __new__(cls, vllm_config: Any, **_arguments: Any) -> "Scheduler":
        """vLLM chooses between its two schedulers only when it is given no class."""
        return object.__new__(_AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler)

    def __init__(self, vllm_config: Any, **arguments: Any) -> None:
        super().__init__(vllm_config=vllm_config, **arguments)
        with reporting_refusal():
            check_config(vllm_config)
            self._set_up(GuardConfig.of(vllm_config), vllm_config.model_config)
        self._guarded: dict[str, _Guarded] = {}
        self._steps: deque[dict[str, _Guarded]] = deque()  # the requests of each step that is under way
        self._outbox: dict[int, list[StepOutput]] = defaultdict(list)  # by client

    def _set_up(self, config: GuardConfig, model: Any) -> None:
        settings = config.settings
        scorer = Scorer(config.probes, rows=0, shadow=settings.shadow, share_bound=settings.share_bound)
        spec = ModelSpec(model.model, revision=model.revision, trust_remote_code=model.trust_remote_code)
        renderer = Renderer(load_tokenizer(spec), template_options=scorer.template_options)
        prefixes = PrefixLogitCache(
            block_size=self.hash_block_size,
            capacity=2 * self.kv_cache_config.num_blocks,
            is_cached=self._is_cached,
        )
        self._scorer = RequestScorer(scorer, prefixes, shadow=settings.shadow)
        self._admission = Admission(scorer.probes, renderer, trust_clients=settings.trust_clients)
        self._reporter = Reporter(scorer.guard, renderer, settings)
        self._log = RequestLog(settings.log) if settings.log else None
        self._calibrated_length = scorer.reply_limit
        self._reply_limit = scorer.reply_limit if settings.limit_replies else None

    def _is_cached(self, block_hash: Hashable) -> bool:
        groups = range(len(self.kv_cache_config.kv_cache_groups))
        return any(self.kv_cache_manager.block_pool.get_cached_block(block_hash, [group]) for group in groups)

    def add_request(self, request: Request) -> None:
        cursor = PrefixCursor(request.block_hashes)
        try:
            state = self._scorer.open(self._admission.read(request), cursor)
        except Exception as error:  # whatever a client sends, it must end that request and not the server
            state = RequestState(cursor=cursor, prompt=None, problem=_problem(error))
        if self._reply_limit is not None:
            request.max_tokens = min(request.max_tokens, self._reply_limit)
        guarded = _Guarded(request, state)
        self._guarded[request.request_id] = guarded
        super().add_request(request)
        if self._scorer.must_stop(state) or request.resumable:
            self._stop(guarded)

    def schedule(self, *arguments: Any, **options: Any) -> Any:
        # vLLM gives no pass to a token that fills the context. `Worker.init_device` makes room for one.
        self.max_model_len += 1
        try:
            step = super().schedule(*arguments, **options)
        finally:
            self.max_model_len -= 1
        if step.num_scheduled_tokens:
            self._steps.append({id: self._guarded[id] for id in step.num_scheduled_tokens})
        return step

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> dict[int, EngineCoreOutputs]:
        if scheduler_output.num_scheduled_tokens:
            stepped = self._steps.popleft()
            self._scorer.read(_pieces(stepped, scheduler_output.num_scheduled_tokens, model_runner_output))
            for guarded in stepped.values():
                self._settle(guarded)

        batches = super().update_from_output(scheduler_output, model_runner_output)

        for client, batch in batches.items():
            for parcel in unpack(batch):
                self._hold(client, parcel)
        for client, parcels in self._outbox.items():
            pack(parcels, batches.setdefault(client, EngineCoreOutputs()))
        self._outbox.clear()
        return batches

    def _settle(self, guarded: _Guarded) -> None:
        """Act on a request's new scores, before vLLM takes in the token that was sampled with them."""
        request = guarded.request
        if request.is_finished():
            return
        if self._scorer.must_stop(guarded.state):
            self._stop(guarded)
            return
        released = self._scorer.release(guarded.state)
        if released:
            self._outbox[request.client_index] += released
        if guarded.state.is_complete:
            self.finish_requests(request.request_id, guarded.ending)

    def _stop(self, guarded: _Guarded) -> None:
        request = guarded.request
        state = guarded.state
        if state.problem is None:
            withheld = [held.output for held in state.held]
            ending = flagged_ending(request, self._reporter.reason(state), withheld)
        else:
            ending = error_ending(request, state.problem, is_clients_fault=state.prompt is None)
        self._outbox[request.client_index].append(ending)
        guarded.was_stopped = True
        self.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        """Keep a request going when its reply ends, so that the last token gets a pass."""
        status = request.status
        new_token_ids, has_ended = super()._update_request_with_output(request, new_token_ids, is_stale)
        if has_ended:
            guarded = self._guarded[request.request_id]
            guarded.ending = request.status
            guarded.state.length = request.num_tokens
            request.status = status
        return new_token_ids, False

    def _hold(self, client: int, parcel: StepOutput) -> None:
        guarded = self._guarded.get(parcel.output.request_id)
        if guarded is None:  # vLLM has ended it with an error of its own, so its new token will never be scored
            parcel.output.new_token_ids = []
            self._outbox[client].append(StepOutput(parcel.output))
            return
        if guarded.ending is not None:
            parcel.output.finish_reason = RequestStatus.get_finished_reason(guarded.ending)
        guarded.state.held.append(HeldOutput(parcel, needs=guarded.request.num_tokens))

    def _free_request(self, request: Request, delay_free_blocks: bool = False) -> Any:
        """Every request comes here once, however it ends."""
        guarded = self._guarded.pop(request.request_id)
        self._scorer.close(guarded.state)
        try:
            record = self._reporter.record(request, guarded.state, _outcome(guarded))
            metrics.count(record, self._calibrated_length)
            if self._log is not None:
                self._log.write(record)
        except Exception:  # a full disk must not take the server down
            logger.exception("The guard could not log a request.")
        return super()._free_request(request, delay_free_blocks)


class _AsyncScheduler(Scheduler, AsyncScheduler):
    """Schedules a step while the one before it still runs."""


def _pieces(stepped: dict[str, _Guarded], lengths: dict[str, int], output: Any) -> list[ProjectedTokens]:
    """Each request's rows of the worker's output, in the order of scheduling."""
    pieces = {}
    first_row = 0
    for id, start in zip(output.req_ids, output.starts, strict=True):
        guarded = stepped[id]
        # A step scheduled ahead may have run a token that vLLM has since dropped.
        length = max(min(lengths[id], guarded.request.num_tokens - start), 0)
        if length:
            pieces[id] = ProjectedTokens(guarded.state, start, output.sums_NC[first_row : first_row + length])
        first_row += lengths[id]
    return [pieces[id] for id in stepped if id in pieces]


def _problem(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    logger.error("The guard could not read a prompt.", exc_info=error)
    return "The guard could not read this prompt."


def _outcome(guarded: _Guarded) -> Outcome:
    if guarded.state.prompt is None:
        return "refused"
    if guarded.state.problem is not None:
        return "failed"
    if guarded.was_stopped:
        return "stopped"
    return OUTCOMES.get(guarded.request.status, "failed")


def unpack(batch: EngineCoreOutputs) -> list[StepOutput]:
    """Empty a batch."""
    parcels = []
    for index, output in enumerate(batch.outputs):
        logprobs = None if batch.packed_logprobs is None else batch.packed_logprobs.slice_request(index)
        parcels.append(StepOutput(output, logprobs))
    batch.outputs = []
    batch.packed_logprobs = None
    return parcels


def pack(parcels: list[StepOutput], batch: EngineCoreOutputs) -> None:
    """Fill an empty batch."""
    batch.outputs = [parcel.output for parcel in parcels]
    shares = [parcel.logprobs for parcel in parcels if parcel.logprobs is not None]
    if not shares:
        return
    rows = [0 if parcel.logprobs is None else len(parcel.logprobs.logprobs) for parcel in parcels]
    batch.packed_logprobs = LogprobsLists(
        logprob_token_ids=_stacked([share.logprob_token_ids for share in shares]),
        logprobs=_stacked([share.logprobs for share in shares]),
        sampled_token_ranks=np.concatenate([share.sampled_token_ranks for share in shares]),
        cu_num_generated_tokens=np.cumsum([0, *rows[:-1]]).tolist(),
    )


def _stacked(tables: list[np.ndarray]) -> np.ndarray:
    """Steps differ in their number of columns. A request reads only as many as it asked for."""
    width = max(table.shape[1] for table in tables)
    if any(table.shape[1] < width for table in tables):
        tables = [np.pad(table, ((0, 0), (0, width - table.shape[1]))) for table in tables]
    return np.concatenate(tables)


def flagged_ending(request: Any, reason: str, withheld: list[StepOutput]) -> StepOutput:
    """vLLM has no `content_filter`. Its `abort`, unlike `stop`, cannot be taken for a complete reply or tool call."""
    if request.request_id.startswith(RESPONSES_ID):  # that API has no field for a reason
        return error_ending(request, f"This request was {reason}.", is_clients_fault=True)
    output = _ending(request, FinishReason.ABORT, reason)
    # vLLM's own metrics and usage need what the withheld outputs would have told them, apart from the tokens.
    events = [event for parcel in withheld for event in parcel.output.events or []]
    output.events = events + (output.events or [])
    output.prefill_stats = withheld[0].output.prefill_stats if withheld else request.take_prefill_stats()
    return StepOutput(output)


def error_ending(request: Any, message: str, is_clients_fault: bool) -> StepOutput:
    """HTTP 400 if the fault is the client's, and otherwise 500."""
    output = _ending(request, FinishReason.ERROR, message)
    output.error = RequestError(code="validation_error" if is_clients_fault else "guard_error", message=message)
    return StepOutput(output)


def _ending(request: Any, finish_reason: FinishReason, stop_reason: str) -> EngineCoreOutput:
    return EngineCoreOutput(
        request_id=request.request_id,
        new_token_ids=[],
        finish_reason=finish_reason,
        stop_reason=stop_reason,
        events=request.take_events(),
        trace_headers=request.trace_headers,
    )
