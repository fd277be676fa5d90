"""The guard's part of vLLM's API server: each API's own ending for a flagged reply, and a request's defaults.

vLLM's engine knows no content filter, and its handlers offer no hook for one, so a few of their functions are wrapped.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from openai.types.responses import ResponseErrorEvent
from openai.types.responses.response import IncompleteDetails
from vllm.entrypoints.anthropic import serving as anthropic
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.exceptions import GenerationError, VLLMValidationError
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import RequestState as OutputState

from actcache import UserError
from probes.serving.coverage import default_sampling
from probes.serving.vllm_plugin.config import GuardConfig, reporting_refusal
from probes.serving.vllm_plugin.guard import ServedGuard, served_checkpoint
from probes.serving.vllm_plugin.launch import served_template
from probes.serving.vllm_plugin.requests import FLAGGED, TRUST
from probes.serving.vllm_plugin.tool_results import check_tool_results, trusts_tool_role

CONTENT_FILTER = "content_filter"
ERRORS = (VLLMValidationError, GenerationError)  # what a refusal and a failure in the engine become


class Middleware:
    """ASGI middleware, by which vLLM loads this module into each API server. It acts once, as the server starts."""

    def __init__(self, app: Any) -> None:
        self.app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            try:
                with reporting_refusal():
                    _install(scope["app"].state)
            except Exception as error:  # if it were raised, the server would start all the same
                await send({"type": "lifespan.startup.failed", "message": str(error)})
                raise
        await self.app(scope, receive, send)


def _install(state: Any) -> None:
    config = GuardConfig.of(state.vllm_config)
    guard = ServedGuard(config)
    model_config = state.vllm_config.model_config
    template = served_template(state.args, model_config)
    checkpoint, renderer = served_checkpoint(guard, model_config, template, state.args.default_chat_template_kwargs)

    if model_config.generation_config == "auto":  # or else the operator has chosen
        _fill_in_sampling(state, default_sampling(guard, checkpoint.generation_config), model_config)
    _wrap(OutputState, "_new_completion_output", _filtered_output)
    _wrap(OpenAIServingResponses, "_generate_with_builtin_tools", _noting_filter)
    _wrap(OpenAIServingResponses, "responses_full_generator", _filtered_response)
    _wrap(OpenAIServingResponses, "responses_stream_generator", _with_error_event)
    _wrap(anthropic.AnthropicServingMessages, "messages_full_converter", _without_cut_calls)
    anthropic._to_anthropic_stop_reason = partial(_anthropic_stop_reason, anthropic._to_anthropic_stop_reason)
    anthropic.AnthropicDelta = _AnthropicDelta
    if checkpoint.stop_strings:
        _wrap(AsyncLLM, "generate", partial(_with_stop_strings, list(checkpoint.stop_strings)))
    if any(map(trusts_tool_role, guard.probes)) and not (guard.shadow or config.settings.trust_clients):
        if model_config.hf_config.model_type == "gpt_oss":  # whose chats vLLM renders by Harmony
            raise UserError(f"For gpt-oss, a tool's result that would hide from the guard cannot be refused. {TRUST}")
        check = partial(_checking_tool_results, renderer.control_tokens, model_config)
        _wrap(OnlineRenderer, "preprocess_chat", check)


def _fill_in_sampling(state: Any, sampling: dict[str, Any], model_config: Any) -> None:
    """Each API's handler has its own copy of the settings that a request gets if it states none."""
    if not sampling.pop("do_sample"):
        sampling["temperature"] = 0
    defaults = {name: model_config.override_generation_config.get(name, value) for name, value in sampling.items()}
    for handler in state._state.values():
        if hasattr(handler, "default_sampling_params"):
            handler.default_sampling_params |= defaults


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method by `wrapper`, which gets the original, bound to its object, before the call's arguments."""
    original = getattr(owner, name)
    setattr(owner, name, lambda self, *arguments, **options: wrapper(partial(original, self), *arguments, **options))


def _filtered_output(make: Any, *arguments: Any, **options: Any) -> Any:
    """The chat and completions APIs pass this reason on as it is."""
    output = make(*arguments, **options)
    if output.finish_reason == "abort" and str(output.stop_reason).startswith(FLAGGED):
        output.finish_reason = CONTENT_FILTER
    return output


def _noting_filter(generate: Any, *, context: Any, **options: Any) -> Any:
    """The Responses API marks a reply, and its last item, as incomplete only if it was cut for its length."""
    append = context.append_output

    def append_output(result: Any) -> None:
        if result.outputs and result.outputs[0].finish_reason == CONTENT_FILTER:
            result.outputs[0].finish_reason = "length"
            context.is_filtered = True
        append(result)

    context.append_output = append_output
    return generate(context=context, **options)


async def _filtered_response(
    respond: Any, request: Any, sampling: Any, results: Any, context: Any, *rest: Any, **options: Any
) -> Any:
    response = await respond(request, sampling, results, context, *rest, **options)
    if getattr(context, "is_filtered", False) and hasattr(response, "incomplete_details"):
        response.incomplete_details = IncompleteDetails(reason=CONTENT_FILTER)
    return response


async def _with_error_event(stream: Any, *arguments: Any, **options: Any) -> AsyncIterator[Any]:
    """vLLM drops the connection when the engine refuses a streamed response, or fails it."""
    count = 0
    try:
        async with aclosing(stream(*arguments, **options)) as events:
            async for event in events:
                yield event
                count += 1
    except Exception as error:
        # vLLM's own handling of a `GenerationError` raises another error.
        cause = next((each for each in (error, error.__context__) if isinstance(each, ERRORS)), None)
        if cause is None:
            raise
        code = "invalid_request_error" if isinstance(cause, VLLMValidationError) else "server_error"
        yield ResponseErrorEvent(type="error", code=code, message=str(cause), param=None, sequence_number=count)


class _AnthropicDelta(anthropic.AnthropicDelta):
    stop_reason: str | None = None  # vLLM's list of them lacks `refusal`


def _anthropic_stop_reason(convert: Any, finish_reason: str | None, *arguments: Any, **options: Any) -> Any:
    return ("refusal", None) if finish_reason == CONTENT_FILTER else convert(finish_reason, *arguments, **options)


def _without_cut_calls(convert: Any, response: Any) -> Any:
    """The Messages API holds a call's arguments as an object, which half of their text cannot give."""
    if response.choices[0].finish_reason == CONTENT_FILTER:
        response.choices[0].message.tool_calls = []
    return convert(response)


def _with_stop_strings(
    stop_strings: list[str], generate: Any, prompt: Any, sampling_params: Any, *rest: Any, **options: Any
) -> Any:
    """vLLM ignores a checkpoint's stop strings, at which the calibrated replies ended."""
    if sampling_params.detokenize and not sampling_params.ignore_eos:
        sampling_params.stop = list(dict.fromkeys([*sampling_params.stop, *stop_strings]))
        if not sampling_params.include_stop_str_in_output:
            sampling_params.output_text_buffer_length = max(map(len, sampling_params.stop)) - 1
    return generate(prompt, sampling_params, *rest, **options)


def _checking_tool_results(
    controls: list[str], model_config: Any, render: Any, request: Any, messages: Any, *rest: Any, **options: Any
) -> Any:
    tokenizing = options.get("tok_params") or request.build_tok_params(model_config)
    try:
        check_tool_results(messages, controls, may_truncate=tokenizing.truncate_prompt_tokens is not None)
    except UserError as error:
        raise VLLMValidationError(f"{error} {TRUST}") from None
    return render(request, messages, *rest, **options)
