"""Checking on a loaded model that its sites are what their definitions say. Shapes: R rows, T tokens, H hidden."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn

from actcache.errors import UserError
from actcache.model.hooks import thread_hook, thread_pre_hook
from actcache.model.sites import collect, decoder_layers, hooked, known_sites, tap_of, unsupported
from actcache.settings import SITES

# Two rows that begin alike.
TRIAL_IDS = [[5, 9, 3, 7, 11, 4, 8, 6], [5, 9, 3, 7, 12, 13, 10, 14]]
ALIKE = 4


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

    with hooked(model, sites, layers, receive):
        model.get_decoder()(input_ids=torch.tensor([[5]], device=model.device), use_cache=False)
    return all(acts.device == model.device for acts in originals) and all(map(torch.equal, originals, copies))
