"""Hooks that project a model's activations on the probes' weights. Shapes: N tokens of a step, H hidden, C columns."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from actcache import UserError
from actcache.model import tap_of
from probes.core.projection import Projection


class ProjectingHooks:
    """After a forward pass, the first N rows of `sums_NC` hold each token's logits, before the bias.

    A hook is one product added into that fixed buffer. It knows nothing of requests and never waits for the device,
    so torch.compile can trace it and a CUDA graph can replay it.
    """

    def __init__(self, model: nn.Module, config: Any, projection: Projection, max_tokens: int) -> None:
        weight_CSLH = projection.weight_CSLH
        if config.hidden_size != weight_CSLH.shape[3] or config.num_hidden_layers <= projection.layers[-1]:
            probe = projection.probes[0]
            raise UserError(f"{probe.name} was trained on {probe.model.name}, and this is another model. Serve that.")
        # vLLM compiles on its largest step. The spare row keeps that from being traced as the whole buffer.
        self.sums_NC = weight_CSLH.new_empty(max_tokens + 1, len(weight_CSLH))
        self.clear()

        layers = _decoder_layers(model, config.num_hidden_layers)
        read = {plane for probe in projection.probes for plane in probe.features.planes}
        is_first = True
        for layer_index, layer in enumerate(projection.layers):
            for site_index, site in enumerate(projection.sites):  # in the order in which they run
                if (site, layer) not in read:
                    continue
                tap = tap_of(layers[layer], site, config)
                weight_HC = (tap.scale * weight_CSLH[:, site_index, layer_index]).T.contiguous()
                for module in tap.modules:
                    module.register_forward_hook(_hook(site, tap.stream, weight_HC, self.sums_NC, is_first=is_first))
                    is_first = False

    def clear(self) -> None:
        """Call before each pass. If the pass then skips the hooks, its logits are not finite, and nothing passes."""
        self.sums_NC.fill_(torch.nan)


def _decoder_layers(model: nn.Module, count: int) -> nn.ModuleList:
    for module in model.modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise UserError(f"Cannot find the layers of vLLM's {type(model).__name__}. Try --model-impl transformers.")


def _hook(site: str, stream: int | None, weight_HC: Tensor, sums_NC: Tensor, is_first: bool) -> Callable[..., None]:
    def project(_module: nn.Module, _inputs: Any, output: Any) -> None:
        acts = _activations(site, output)
        if stream is not None:
            acts = acts[stream]
        logits_NC = acts.flatten(0, -2) @ weight_HC
        rows_NC = sums_NC[: logits_NC.shape[0]]
        if is_first:
            rows_NC.copy_(logits_NC)
        else:
            rows_NC.add_(logits_NC)

    return project


def _activations(site: str, output: Any) -> Tensor:
    if not isinstance(output, tuple):
        return output.float()
    if site == "resid" and len(output) == 2 and output[1] is not None:
        # vLLM's own layers leave their last addition to the next layer's norm.
        return output[0].float() + output[1].float()
    return output[0].float()
