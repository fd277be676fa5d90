"""Where a model's attention, MLP and residual activations are, and the check that they really are there.

Add a model family's module names here. Shapes: R rows, T tokens, H hidden.
"""

import inspect
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn

from actcache.errors import UserError
from actcache.settings import SITES

# A layer's block is the first of these that it has. Whatever mixes tokens counts as attention, a convolution too.
BLOCKS = {
    "attn": ("self_attn", "attn", "attention", "self_attention", "linear_attn", "mamba", "conv", "short_conv"),
    "mlp": ("mlp", "feed_forward", "block_sparse_moe"),
}
# Granite-4 adds this to the output of its experts, or has it alone.
SHARED_MLP = "shared_mlp"
# Some families normalise each block's output before they add it. They are known by the second name.
OUTPUT_NORMS = (
    {"attn": "post_attention_layernorm", "mlp": "post_feedforward_layernorm"},  # Gemma, OLMo-2
    {"attn": "post_self_attn_layernorm", "mlp": "post_mlp_layernorm"},  # dense GLM-4
)
# A layer of Nemotron-H has one block, its mixer. It is an MLP if its class's name has one of these words.
MIXER = "mixer"
MLP_WORDS = ("mlp", "moe")
# Two rows that begin alike.
TRIAL_IDS = [[5, 9, 3, 7, 11, 4, 8, 6], [5, 9, 3, 7, 12, 13, 10, 14]]
ALIKE = 4

_changing_hooks = threading.Lock()  # torch numbers its hooks with a counter that has no lock
_switching_cudnn = threading.Lock()
_cudnn_before: list[bool] = []

Receiver = Callable[[str, int, Tensor], None]  # site, layer, activations [rows, tokens, hidden]


@dataclass(frozen=True)
class Tap:
    """A site in one layer: `scale` times the sum of these modules' outputs. With no modules it is zero."""

    modules: tuple[nn.Module, ...]
    scale: float = 1.0
    stream: int | None = None  # which of several residual streams, if the output stacks them as Gemma-3n's does


class _Enough(Exception):
    """The last wanted layer has run."""


def unsupported(name: str, reason: str, site: str | None = None) -> UserError:
    other_sites = f"Leave {site} out of --sites, use" if site in BLOCKS else "Use"
    return UserError(
        f"Cannot hook {name} rightly: {reason}. {other_sites} a family that docs/models.md lists, "
        "or add this one's layout to actcache/model/sites.py."
    )


def decoder_layers(model: Any) -> nn.ModuleList:
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise unsupported(type(model).__name__, "it has no list of decoder layers")


def _children(layer: nn.Module, names: Sequence[str]) -> list[nn.Module]:
    candidates = [getattr(layer, name, None) for name in names]
    return [module for module in candidates if isinstance(module, nn.Module)]


def find_tap(layer: nn.Module, site: str, config: Any) -> Tap | None:
    """Where the site is in this decoder layer, going by the names of its modules. `config` is the text model's."""
    if site == "resid":
        return Tap(modules=(layer,), stream=getattr(config, "altup_active_idx", None))
    for norms in OUTPUT_NORMS:
        if _children(layer, [norms["mlp"]]):
            modules = _children(layer, [norms[site]])
            return Tap(modules=tuple(modules)) if modules else None
    for mixer in _children(layer, [MIXER]):
        is_mlp = any(word in type(mixer).__name__.lower() for word in MLP_WORDS)
        return Tap(modules=(mixer,) if is_mlp == (site == "mlp") else ())
    modules = _children(layer, BLOCKS[site])[:1]
    if site == "mlp":
        modules += _children(layer, [SHARED_MLP])
    scale = getattr(config, "residual_multiplier", None) or 1.0  # Granite
    return Tap(modules=tuple(modules), scale=scale) if modules else None


def tap_of(layer: nn.Module, site: str, config: Any) -> Tap:
    """As `find_tap`, but a layer without the site is refused."""
    tap = find_tap(layer, site, config)
    if tap is None:
        raise unsupported(type(layer).__name__, f"it has no known {site} block", site)
    return tap


def known_sites(model: Any) -> list[str]:
    """The sites whose modules every layer has."""
    config = model.config.get_text_config()
    return [site for site in SITES if all(find_tap(layer, site, config) for layer in decoder_layers(model))]


class _Listener:
    """The hook on a tap's modules. It passes the site's activations on once all of them have run."""

    def __init__(self, tap: Tap, site: str, layer: int, receive: Receiver) -> None:
        self.tap = tap
        self.site = site
        self.layer = layer
        self.receive = receive
        self.outputs: list[Tensor] = []

    def __call__(self, _module: nn.Module, _inputs: Any, output: Any) -> None:
        self.outputs.append(output[0] if isinstance(output, tuple) else output)
        if len(self.outputs) < len(self.tap.modules):
            return
        acts = self.outputs.pop()
        while self.outputs:
            acts = acts + self.outputs.pop()
        if not self.tap.modules:
            acts = torch.zeros_like(acts)
        if self.tap.stream is not None:
            acts = acts[self.tap.stream]
        if self.tap.scale != 1:
            acts = acts * self.tap.scale
        self.receive(self.site, self.layer, acts)


@contextmanager
def hooked(model: Any, sites: Sequence[str], layers: Sequence[int], receive: Receiver) -> Iterator[None]:
    """Hand `receive` each wanted activation that this thread computes. The model may overwrite it afterwards."""
    config = model.config.get_text_config()
    modules = decoder_layers(model)
    with ExitStack() as hooks:
        for layer in layers:
            for site in sites:
                tap = tap_of(modules[layer], site, config)
                listener = _Listener(tap, site, layer, receive)
                for module in tap.modules or [modules[layer]]:  # zeros take their shape from the layer's output
                    hooks.enter_context(thread_hook(module, listener))
        yield


@contextmanager
def attention_kernels() -> Iterator[None]:
    """Keep torch from cuDNN's attention, which builds a plan for each new shape, and ours nearly all differ.

    The switch is the whole process's, so it is put back when the last of our threads leaves.
    """
    with _switching_cudnn:
        _cudnn_before.append(torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _switching_cudnn:
            torch.backends.cuda.enable_cudnn_sdp(_cudnn_before.pop())


def cache_keyword(module: nn.Module) -> str:
    """transformers renamed it, and older releases ignore the new name without a word."""
    return "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"


@torch.inference_mode()
def run_layers(
    model: Any,
    ids_RT: Tensor,
    sites: Sequence[str],
    layers: Sequence[int],
    receive: Receiver,
    cache: Any = None,
    **inputs: Tensor,
) -> None:
    """Run right-padded ids as far as the last wanted layer. A causal model needs no mask for that padding."""

    def stop(*_: Any) -> None:
        raise _Enough

    decoder = model.get_decoder()
    last = decoder_layers(model)[max(layers)]
    ids_RT = ids_RT.to(model.device, non_blocking=True)
    with attention_kernels(), hooked(model, sites, layers, receive), thread_hook(last, stop), suppress(_Enough):
        decoder(input_ids=ids_RT, use_cache=cache is not None, **{cache_keyword(decoder): cache}, **inputs)


def collect(
    model: Any, ids_RT: Tensor, sites: Sequence[str] = SITES, layers: Sequence[int] | None = None, cache: Any = None
) -> dict[str, Tensor]:
    """Each site as float32 [rows, tokens, layers, hidden] on the CPU, for small checks. All layers by default."""
    layers = range(len(decoder_layers(model))) if layers is None else layers
    seen: dict[str, dict[int, Tensor]] = {site: {} for site in sites}

    def receive(site: str, layer: int, acts: Tensor) -> None:
        seen[site][layer] = acts.to("cpu", torch.float32, copy=True).reshape(*ids_RT.shape, -1)

    run_layers(model, ids_RT, sites, layers, receive, cache)
    for site in sites:
        if len(seen[site]) < len(set(layers)):
            raise unsupported(type(model).__name__, f"its {site} block runs without its hooks", site)
    return {site: torch.stack([seen[site][layer] for layer in layers], dim=2) for site in sites}


def thread_hook(module: nn.Module, hook: Callable[[nn.Module, tuple, Any], None]) -> AbstractContextManager[None]:
    """Call `hook(module, inputs, output)` after each pass that this thread, and no other, makes through the module."""
    return _registered(module.register_forward_hook, hook)


def thread_pre_hook(module: nn.Module, hook: Callable[[nn.Module, tuple], None]) -> AbstractContextManager[None]:
    """Call `hook(module, inputs)` before each pass that this thread makes through the module."""
    return _registered(module.register_forward_pre_hook, hook)


@contextmanager
def _registered(register: Callable[..., Any], hook: Callable[..., None]) -> Iterator[None]:
    """Never with `with_kwargs`: torch would give such a hook the wrong arguments while another thread removes it."""
    thread = threading.get_ident()

    def in_own_thread(*arguments: Any) -> None:
        if threading.get_ident() == thread:
            hook(*arguments)

    with _changing_hooks:
        handle = register(in_own_thread)
    try:
        yield
    finally:
        with _changing_hooks:
            handle.remove()


class _Stream:
    """The values that the residual stream takes within one layer, among the other inputs of the layer's modules."""

    def __init__(self, layer: nn.Module, shape: tuple[int, ...], hooks: ExitStack) -> None:
        self.layer = layer
        self.shape = shape
        self.inputs: list[Tensor] = []
        self.before_mlp: list[Tensor] = []
        self.laurel: list[Tensor] = []
        for module in (layer, *layer.children()):
            hooks.enter_context(thread_pre_hook(module, lambda _, inputs: self._keep(inputs, self.inputs)))
        if hasattr(layer, "altup") and hasattr(layer, "laurel"):
            self._watch_gemma_3n(layer, hooks)

    def _watch_gemma_3n(self, layer: Any, hooks: ExitStack) -> None:
        """It adds a LAuReL branch beside attention and divides by √2, and after the MLP it mixes its streams."""
        for hook in (
            thread_hook(layer.laurel, lambda _, _inputs, output: self._keep([output], self.laurel)),
            thread_pre_hook(layer.pre_feedforward_layernorm, lambda _, inputs: self._keep(inputs, self.before_mlp)),
            thread_pre_hook(layer.altup.router_norm, lambda _, inputs: self._keep(inputs, self.inputs)),
        ):
            hooks.enter_context(hook)

    def _keep(self, values: Sequence[Any], kept: list[Tensor]) -> None:
        if values and isinstance(values[0], Tensor) and values[0].shape == self.shape:
            kept.append(values[0].to("cpu", torch.float32, copy=True))

    def states(self, output_RTH: Tensor) -> list[Tensor]:
        states = [*self.inputs, output_RTH]
        scalar = getattr(self.layer, "layer_scalar", None)  # Gemma-4 ends a layer by multiplying the stream
        if isinstance(scalar, Tensor):
            states.append(output_RTH / scalar.float().cpu())
        for mixed_RTH, laurel_RTH in zip(self.before_mlp, self.laurel, strict=True):
            states.append(mixed_RTH * math.sqrt(2) - laurel_RTH)
        return [state for state in states if state.any()]  # zero plus a block's output is the input of its norm


def check_hooks(model: Any, sites: Sequence[str] = SITES) -> None:
    """Refuse a model unless it is causal, and each of these blocks' outputs is added to its residual stream."""
    name = type(model).__name__
    config = model.config.get_text_config()
    layers = decoder_layers(model)
    for site in sites:
        for layer in layers:
            tap_of(layer, site, config)

    ids_RT = torch.tensor(TRIAL_IDS)
    with ExitStack() as hooks:
        streams = [_Stream(layer, (*ids_RT.shape, config.hidden_size), hooks) for layer in layers]
        acts = collect(model, ids_RT, known_sites(model))
    if acts["resid"].shape[-1] != config.hidden_size:
        raise unsupported(name, "its layers pass on more than one residual stream")
    if not acts["resid"].isfinite().all():
        raise UserError("The model gives non-finite activations. Check its weights, or try --dtype float32.")

    tolerance = max(1e-4, 2 * torch.finfo(model.dtype).eps)
    first_RTH = acts.get("attn", acts["resid"])[:, :ALIKE, 0]
    if (first_RTH[0] - first_RTH[1]).norm() > tolerance * first_RTH[0].norm():
        raise unsupported(name, "it is not causal")

    for number, stream in enumerate(streams):
        states = stream.states(acts["resid"][:, :, number])
        blocks = {site: acts[site][:, :, number] for site in acts if site != "resid"}
        # Both together first: where they run side by side, the stream never holds just one of them.
        if _are_added(list(blocks.values()), states, tolerance):
            continue
        for site in blocks:
            if site in sites and not _are_added([blocks[site]], states, tolerance):
                raise unsupported(name, f"its {site} outputs do not add up to its residual stream", site)


def _are_added(terms: list[Tensor], states: list[Tensor], tolerance: float) -> bool:
    """Whether some state of the stream is another one plus these terms, for every token."""
    if not any(term.any() for term in terms):
        return True
    total_RTH = torch.stack(terms).sum(0)
    magnitude_RTH = torch.stack(terms).abs().sum(0)
    for before_RTH, after_RTH in permutations(states, 2):
        error_RT = (before_RTH + total_RTH - after_RTH).norm(dim=-1)
        if (error_RT <= tolerance * (before_RTH.abs() + magnitude_RTH).norm(dim=-1)).all():
            return True
    return False


@torch.no_grad()
def leaves_activations(model: Any, sites: Sequence[str], layers: Sequence[int]) -> bool:
    """Whether these activations are all on the model's first device, and still unchanged when its pass ends."""
    originals: list[Tensor] = []
    copies: list[Tensor] = []

    def receive(_site: str, _layer: int, acts: Tensor) -> None:
        originals.append(acts)
        copies.append(acts.clone())

    with attention_kernels(), hooked(model, sites, layers, receive):
        model.get_decoder()(input_ids=torch.tensor([[5]], device=model.device), use_cache=False)
    return all(acts.device == model.device for acts in originals) and all(map(torch.equal, originals, copies))
