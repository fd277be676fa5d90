"""Where a model's attention, MLP and residual activations are. Add a model family's module names here."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from actcache.errors import UserError
from actcache.model.hooks import thread_hook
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

    decoder = model.get_decoder()
    last = decoder_layers(model)[max(layers)]
    ids_RT = ids_RT.to(model.device, non_blocking=True)
    with hooked(model, sites, layers, receive), thread_hook(last, stop), suppress(_Enough):
        decoder(input_ids=ids_RT, use_cache=cache is not None, **{cache_keyword(decoder): cache})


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
