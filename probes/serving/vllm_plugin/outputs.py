"""Taking vLLM's outputs of a step apart, and putting those that may leave together again."""

from typing import Any, NamedTuple

import numpy as np
from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import LogprobsLists

RESPONSES_ID = "resp_"  # how the ids of /v1/responses begin


class Parcel(NamedTuple):
    """One output of one request, with its share of the logprobs that vLLM packs for a whole step."""

    output: EngineCoreOutput
    logprobs: LogprobsLists | None = None


def unpack(batch: EngineCoreOutputs) -> list[Parcel]:
    """Empty a batch."""
    parcels = []
    for index, output in enumerate(batch.outputs):
        logprobs = None if batch.packed_logprobs is None else batch.packed_logprobs.slice_request(index)
        parcels.append(Parcel(output, logprobs))
    batch.outputs = []
    batch.packed_logprobs = None
    return parcels


def pack(parcels: list[Parcel], batch: EngineCoreOutputs) -> None:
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


def flagged_ending(request: Any, reason: str, withheld: list[Parcel]) -> Parcel:
    """vLLM has no `content_filter`. Its `abort`, unlike `stop`, cannot be taken for a complete reply or tool call."""
    if request.request_id.startswith(RESPONSES_ID):  # that API has no field for a reason
        return error_ending(request, f"This request was {reason}.", is_clients_fault=True)
    output = _ending(request, FinishReason.ABORT, reason)
    # vLLM's own metrics and usage need what the withheld outputs would have told them, apart from the tokens.
    events = [event for parcel in withheld for event in parcel.output.events or []]
    output.events = events + (output.events or [])
    output.prefill_stats = withheld[0].output.prefill_stats if withheld else request.take_prefill_stats()
    return Parcel(output)


def error_ending(request: Any, message: str, is_clients_fault: bool) -> Parcel:
    """HTTP 400 if the fault is the client's, and otherwise 500."""
    output = _ending(request, FinishReason.ERROR, message)
    output.error = RequestError(code="validation_error" if is_clients_fault else "guard_error", message=message)
    return Parcel(output)


def _ending(request: Any, finish_reason: FinishReason, stop_reason: str) -> EngineCoreOutput:
    return EngineCoreOutput(
        request_id=request.request_id,
        new_token_ids=[],
        finish_reason=finish_reason,
        stop_reason=stop_reason,
        events=request.take_events(),
        trace_headers=request.trace_headers,
    )
