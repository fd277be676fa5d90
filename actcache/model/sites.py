"""Where a model's attention, MLP and residual activations are. Add a model family's module names here."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from actcache.errors import UserError
from actcache.model.hooks import thread_hook, thread_pre_hook
from actcache.settings import SITES

ATTENTION = ("self_attn", "attn", "attention", "self_attention", "linear_attn")
MLP = ("mlp", "feed_forward", "block_sparse_moe")
# Gemma and OLMo-2 normalise each block's output before they add it.
OUTPUT_NORMS = {"attn": "post_attention_layernorm", "mlp": "post_feedforward_layernorm"}

Receiver = Callable[[str, int, Tensor], None]  # site, layer, activations [rows, tokens, hidden]


class _Enough(Exception):
    """The last wanted layer has run."""


def _unsupported(model: Any, reason: str) -> UserError:
    return UserError(
        f"Cannot hook {type(model).__name__} rightly: {reason}. "
        "Use a model built like Llama, Qwen3, Gemma or GPT-2, or add its layout to actcache/model/sites.py."
    )


def decoder_layers(model: Any) -> nn.ModuleList:
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise _unsupported(model, "it has no list of decoder layers")


def _site_module(model: Any, layer: nn.Module, site: str) -> nn.Module:
    if site == "resid":
        return layer
    names = [OUTPUT_NORMS[site]] if hasattr(layer, OUTPUT_NORMS["mlp"]) else ATTENTION if site == "attn" else MLP
    for name in names:
        if isinstance(module := getattr(layer, name, None), nn.Module):
            return module
    raise _unsupported(model, f"its layers have no known {site} block")


@contextmanager
def hooked(model: Any, sites: Sequence[str], layers: Sequence[int], receive: Receiver) -> Iterator[None]:
    """Hand each wanted activation to `receive` as it is computed. The model may overwrite it afterwards."""

    def hook(site: str, layer: int, _module: nn.Module, _inputs: Any, output: Any) -> None:
        receive(site, layer, output[0] if isinstance(output, tuple) else output)

    modules = decoder_layers(model)
    with ExitStack() as hooks:
        for layer in layers:
            for site in sites:
                module = _site_module(model, modules[layer], site)
                hooks.enter_context(thread_hook(module, partial(hook, site, layer)))
        yield


def cache_keyword(module: nn.Module) -> str:
    """transformers renamed it, and older releases ignore the new name without a word."""
    return "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"


@torch.inference_mode()
def run_layers(
    model: Any, ids_RT: Tensor, sites: Sequence[str], layers: Sequence[int], receive: Receiver, cache: Any = None
) -> None:
    """Run right-padded ids as far as the last wanted layer. A causal model needs no mask for that padding."""

    def stop(*_: Any) -> None:
        raise _Enough

    last = decoder_layers(model)[max(layers)]
    with hooked(model, sites, layers, receive), thread_hook(last, stop), suppress(_Enough):
        ids_RT = ids_RT.to(model.device, non_blocking=True)
        decoder = model.get_decoder()
        decoder(input_ids=ids_RT, use_cache=cache is not None, **{cache_keyword(decoder): cache})


def collect(
    model: Any, ids_RT: Tensor, sites: Sequence[str] = SITES, layers: Sequence[int] | None = None, cache: Any = None
) -> dict[str, Tensor]:
    """Every site of every layer as float32 [rows, tokens, layers, hidden], for small checks."""
    seen: dict[str, list[Tensor]] = {site: [] for site in sites}

    def receive(site: str, _layer: int, acts: Tensor) -> None:
        seen[site].append(acts.to("cpu", torch.float32, copy=True).reshape(*ids_RT.shape, -1))

    run_layers(model, ids_RT, sites, layers or range(len(decoder_layers(model))), receive, cache)
    return {site: torch.stack(acts, 2) for site, acts in seen.items()}


def check_hooks(model: Any) -> None:
    """Refuse a model unless resid[l] = resid[l-1] + attn[l] + mlp[l], and later tokens leave earlier ones alone."""
    ids_RT = torch.tensor([[5, 9, 3, 7, 11, 4, 8, 6], [5, 9, 3, 7, 12, 13, 10, 14]])
    entering: list[Tensor] = []
    first = decoder_layers(model)[0]

    def enter(_module: nn.Module, args: tuple) -> None:
        entering.append(args[0].to("cpu", torch.float32, copy=True))

    with thread_pre_hook(first, enter):
        acts = collect(model, ids_RT)
    attn, mlp, resid = (acts[site] for site in SITES)
    if not resid.isfinite().all():
        raise UserError("The model gives non-finite activations. Check its weights, or try --dtype float32.")
    before = torch.cat([entering[0][:, :, None], resid[:, :, :-1]], 2)
    tolerance = max(1e-4, 2 * torch.finfo(model.dtype).eps)
    size = (before.abs() + attn.abs() + mlp.abs()).norm(dim=-1)
    if ((before + attn + mlp - resid).norm(dim=-1) > tolerance * size).any():
        raise _unsupported(model, "its attention and MLP outputs do not add up to its residual stream")
    if (attn[0, :4, 0] - attn[1, :4, 0]).norm() > tolerance * attn[0, :4, 0].norm():
        raise _unsupported(model, "it is not causal")


def leaves_activations(model: Any, sites: Sequence[str], layers: Sequence[int]) -> bool:
    """Whether these activations are all on the model's first device, and still unchanged when its pass ends."""
    seen: list[tuple[Tensor, Tensor]] = []
    with torch.no_grad(), hooked(model, sites, layers, lambda _site, _layer, acts: seen.append((acts, acts.clone()))):
        model.get_decoder()(input_ids=torch.tensor([[5]], device=model.device), use_cache=False)
    return all(acts.device == model.device and torch.equal(acts, copy) for acts, copy in seen)
