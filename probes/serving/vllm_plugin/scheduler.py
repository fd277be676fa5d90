"""vLLM's scheduler, with the guard between its outputs and the clients."""

import logging
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler as PlainScheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import Request, RequestStatus

from actcache import UserError
from probes.serving.judge import Review, judge_of
from probes.serving.release import ReleaseRule
from probes.serving.request_log import LoggedRequest, Outcome, RequestLog
from probes.serving.scorer import Scorer
from probes.serving.vllm_plugin import metrics
from probes.serving.vllm_plugin.config import TEMPLATE_KEY, GuardConfig, check_config, reporting_refusal
from probes.serving.vllm_plugin.guard import GuardFiles, ServedGuard, served_checkpoint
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


class StepOutput(NamedTuple):
    """One output of one request, with its share of the logprobs that vLLM packs for a whole step."""

    output: EngineCoreOutput
    logprobs: LogprobsLists | None = None


@dataclass(eq=False, slots=True)
class _Guarded:
    """A request from its arrival until its last output has left, which may be after vLLM has finished it."""

    request: Request
    guard: ServedGuard
    state: RequestState
    ending: RequestStatus | None = None  # how vLLM would have finished it, before its last token had a pass
    is_closed: bool = False


class Scheduler(PlainScheduler):
    def __new__(cls, vllm_config: Any, **_arguments: Any) -> "Scheduler":
        """vLLM chooses between its two schedulers only when it is given no class."""
        return object.__new__(_AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler)

    def __init__(self, vllm_config: Any, **arguments: Any) -> None:
        super().__init__(vllm_config=vllm_config, **arguments)
        with reporting_refusal():
            check_config(vllm_config)
            self._set_up(GuardConfig.of(vllm_config), vllm_config)
        self._guarded: dict[str, _Guarded] = {}
        self._steps: deque[dict[str, _Guarded]] = deque()  # the requests of each step that is under way
        self._judged: set[_Guarded] = set()  # those that wait for a verdict
        self._outbox: dict[int, list[StepOutput]] = defaultdict(list)  # by client
        self._is_log_failing = False

    def _set_up(self, config: GuardConfig, vllm_config: Any) -> None:
        settings = config.settings
        self._files = GuardFiles(config, on_reload=metrics.count_reload)
        guard = self._files.guard
        template = vllm_config.additional_config.get(TEMPLATE_KEY)
        checkpoint, self._renderer = served_checkpoint(guard, vllm_config.model_config, template)
        self._end_ids = list(checkpoint.end_ids)
        prefixes = PrefixLogitCache(
            block_size=self.hash_block_size,
            capacity=2 * self.kv_cache_config.num_blocks,
            is_cached=self._is_cached,
        )
        scorer = Scorer(guard.probes, rows=0, shadow=settings.shadow, share_bound=settings.share_bound)
        self._scorer = RequestScorer(scorer, prefixes)
        self._admission = Admission(guard.probes, self._renderer, trust_clients=settings.trust_clients)
        self._reporter = Reporter(self._renderer, settings)
        self._judge = judge_of(settings, settings.shadow)
        self._log = RequestLog(settings.log) if settings.log else None
        metrics.start(settings.mode, guard)
        self._files.watch()

    def shutdown(self) -> None:
        self._files.close()
        super().shutdown()

    def _is_cached(self, block_hash: Hashable) -> bool:
        groups = range(len(self.kv_cache_config.kv_cache_groups))
        return any(self.kv_cache_manager.block_pool.get_cached_block(block_hash, [group]) for group in groups)

    def add_request(self, request: Request) -> None:
        guard = self._files.latest()
        ask_judge = partial(self._ask_judge, request.request_id) if self._judge else None
        rule = ReleaseRule(guard.thresholds_P, shadow=guard.shadow, ask_judge=ask_judge)
        cursor = PrefixCursor(request.block_hashes)
        try:
            state = self._scorer.open(self._admission.read(request), cursor, rule)
        except Exception as error:  # whatever a client sends, it must end that request and not the server
            state = RequestState(cursor, rule, prompt=None, problem=_problem(error))
        if guard.max_reply is not None:
            request.max_tokens = min(request.max_tokens, guard.max_reply)
        _add_end_ids(request.sampling_params, self._end_ids)
        guarded = _Guarded(request, guard, state)
        self._guarded[request.request_id] = guarded
        super().add_request(request)
        if state.must_stop or request.resumable:
            self._stop(guarded)

    def _ask_judge(self, request_id: str) -> Review:
        guarded = self._guarded[request_id]
        assert self._judge is not None and guarded.state.prompt is not None
        reply = guarded.request.all_token_ids[guarded.request.num_prompt_tokens : guarded.state.computed]
        return self._judge.review(guarded.state.prompt.with_reply(np.array(reply, np.int32)), self._renderer.encoder)

    def has_requests(self) -> bool:
        """The engine must go on stepping, to hear a verdict."""
        return bool(self._judged) or super().has_requests()

    def schedule(self, *arguments: Any, **options: Any) -> Any:
        if self.num_spec_tokens:
            for request in self.running:
                if self._guarded[request.request_id].ending is not None:
                    request.spec_token_ids = []  # vLLM may have made no drafts for this extra step, only their slots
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
        stepped = self._steps.popleft() if scheduler_output.num_scheduled_tokens else {}
        accepted = _accepted_rows(scheduler_output, model_runner_output) if stepped else {}
        for id, sampled in zip(accepted, model_runner_output.sampled_token_ids or [], strict=True):
            if sampled and stepped[id].ending is not None:  # its last token has had its pass, and no more may follow
                self.finish_requests(id, stepped[id].ending)

        batches = super().update_from_output(scheduler_output, model_runner_output)

        for client, batch in batches.items():
            for output in _unpack(batch):
                self._hold(client, output)
        self._scorer.read([_tokens_of(each, model_runner_output, accepted[id]) for id, each in stepped.items()])
        for guarded in [*stepped.values(), *self._judged]:
            self._settle(guarded)
        for client, outputs in self._outbox.items():
            _pack(outputs, batches.setdefault(client, EngineCoreOutputs()))
        self._outbox.clear()
        return batches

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

    def _hold(self, client: int, held: StepOutput) -> None:
        guarded = self._guarded.get(held.output.request_id)
        if guarded is None:  # vLLM has ended it with an error of its own, so its new token will never be scored
            held.output.new_token_ids = []
            self._outbox[client].append(StepOutput(held.output))
            return
        if guarded.ending is not None:
            held.output.finish_reason = RequestStatus.get_finished_reason(guarded.ending)
        guarded.state.held.append(HeldOutput(held, needs=guarded.request.num_tokens))

    def _settle(self, guarded: _Guarded) -> None:
        """Act on a request's new scores, or on its verdict."""
        if guarded.is_closed:
            return
        state = guarded.state
        if state.rule.is_waiting:
            state.rule.poll()
        if state.must_stop:
            self._stop(guarded)
            return
        if released := state.release():
            self._outbox[guarded.request.client_index] += released
        if state.is_complete:
            self.finish_requests(guarded.request.request_id, guarded.ending)  # a judge needs none of its memory
        if state.rule.is_waiting:
            self._judged.add(guarded)
        elif state.is_complete:
            self._close(guarded, OUTCOMES[guarded.ending])
        else:
            self._judged.discard(guarded)

    def _stop(self, guarded: _Guarded) -> None:
        request = guarded.request
        state = guarded.state
        if state.problem is None:
            withheld = [held.output.output for held in state.held]
            ending = _flagged_ending(request, self._reporter.reason(state, guarded.guard), withheld)
        else:
            ending = _error_ending(request, state.problem, is_clients_fault=state.prompt is None)
        self._outbox[request.client_index].append(StepOutput(ending))
        self._close(guarded, "stopped")
        self.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def _free_request(self, request: Request, delay_free_blocks: bool = False) -> Any:
        """A request that does not end as its reply did was aborted, or has failed."""
        guarded = self._guarded.get(request.request_id)
        if guarded is not None and request.status != guarded.ending:
            self._close(guarded, OUTCOMES.get(request.status, "failed"))
        return super()._free_request(request, delay_free_blocks)

    def _close(self, guarded: _Guarded, outcome: Outcome) -> None:
        """Every request comes here once, however it ends."""
        guarded.is_closed = True
        del self._guarded[guarded.request.request_id]
        self._judged.discard(guarded)
        state = guarded.state
        self._scorer.close(state)
        if state.problem is not None:
            outcome = "refused" if state.prompt is None else "failed"
        try:
            self._report(self._reporter.record(guarded.request, state, guarded.guard, outcome), guarded.guard)
            self._is_log_failing = False
        except Exception as error:  # a full disk must neither take the server down nor flood its output
            metrics.LOST_LINES.inc()
            if not self._is_log_failing:
                logger.error(f"The guard cannot log requests, and counts them in actcache_lost_log_lines: {error}")
            self._is_log_failing = True

    def _report(self, record: LoggedRequest, guard: ServedGuard) -> None:
        metrics.count(record, guard)
        was_read = any(entry.score is not None for entry in record.scores)  # the bound is over no other request
        if guard is self._files.guard and guard.alarm and record.conversation and was_read:
            metrics.watch_rate(guard.alarm, record.conversation, record.flagged)
        if self._log is not None:
            self._log.write(record)


class _AsyncScheduler(Scheduler, AsyncScheduler):
    """Schedules a step while the one before it still runs."""


def _add_end_ids(sampling: Any, end_ids: list[int]) -> None:
    """vLLM knows only the end tokens of the tokenizer and the generation config, and not the template's."""
    sampling.update_from_generation_config({"eos_token_id": end_ids}, sampling.eos_token_id)
    sampling._stop_token_ids_set = frozenset(sampling.stop_token_ids)


def _accepted_rows(step: Any, output: Any) -> dict[str, range]:
    """Each request's rows of the worker's output, without those of the drafts that were rejected."""
    rows = {}
    first = 0
    for id, sampled in zip(output.req_ids, output.sampled_token_ids, strict=True):
        stop = first + step.num_scheduled_tokens[id]
        rejected = len(step.scheduled_spec_decode_tokens.get(id, ())) - len(sampled[1:])
        rows[id] = range(first, stop - rejected)
        first = stop
    return rows


def _tokens_of(guarded: _Guarded, output: Any, rows: range) -> ProjectedTokens:
    """vLLM may have dropped a token that was run: a draft past the reply's end, or one of a step scheduled ahead."""
    start = int(output.positions_N[rows.start])
    kept = max(min(len(rows), guarded.request.num_tokens - start), 0)
    return ProjectedTokens(guarded.state, start, output.sums_NC[rows.start : rows.start + kept])


def _problem(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    logger.error("The guard could not read a prompt.", exc_info=error)
    return "The guard could not read this prompt."


def _unpack(batch: EngineCoreOutputs) -> list[StepOutput]:
    """Empty a batch."""
    outputs = []
    for index, output in enumerate(batch.outputs):
        logprobs = None if batch.packed_logprobs is None else batch.packed_logprobs.slice_request(index)
        outputs.append(StepOutput(output, logprobs))
    batch.outputs = []
    batch.packed_logprobs = None
    return outputs


def _pack(outputs: list[StepOutput], batch: EngineCoreOutputs) -> None:
    """Fill an empty batch."""
    batch.outputs = [each.output for each in outputs]
    shares = [each.logprobs for each in outputs if each.logprobs is not None]
    if not shares:
        return
    rows = [0 if each.logprobs is None else len(each.logprobs.logprobs) for each in outputs]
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


def _flagged_ending(request: Request, reason: str, withheld: list[EngineCoreOutput]) -> EngineCoreOutput:
    """The engine has no `content_filter`. Its `abort`, unlike `stop`, cannot pass for a whole reply or tool call."""
    output = _ending(request, FinishReason.ABORT, reason)
    # vLLM's own metrics and usage need what the withheld outputs would have told them, apart from the tokens.
    output.events = [event for each in [*withheld, output] for event in each.events or []]
    output.prefill_stats = withheld[0].prefill_stats if withheld else request.take_prefill_stats()
    return output


def _error_ending(request: Request, message: str, is_clients_fault: bool) -> EngineCoreOutput:
    """HTTP 400 if the fault is the client's, and otherwise 500."""
    output = _ending(request, FinishReason.ERROR, message)
    output.error = RequestError(code="validation_error" if is_clients_fault else "guard_error", message=message)
    return output


def _ending(request: Request, finish_reason: FinishReason, stop_reason: str) -> EngineCoreOutput:
    return EngineCoreOutput(
        request_id=request.request_id,
        new_token_ids=[],
        finish_reason=finish_reason,
        stop_reason=stop_reason,
        events=request.take_events(),
        trace_headers=request.trace_headers,
    )
