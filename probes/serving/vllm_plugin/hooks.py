"""Hooks that project a model's activations on the probes' weights. Shapes: N tokens of a step, H hidden, C columns."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from actcache import UserError
from actcache.model import tap_of
from probes.core.projection import Projection

Reader = Callable[[tuple, Any], Tensor]  # from a module's inputs and output to the activations


class ProjectingHooks:
    """After a forward pass, the first N rows of `sums_NC` hold each token's logits, before the bias.

    A hook is one product added into that fixed buffer. It knows nothing of requests and never waits for the device,
    so torch.compile can trace it and a CUDA graph can replay it.
    If `is_partial`, the logits are the sum of this buffer over the `ranks` of tensor parallelism.
    """

    def __init__(self, model: nn.Module, config: Any, projection: Projection, max_tokens: int, ranks: int = 1) -> None:
        weight_CSLH = projection.weight_CSLH
        if config.hidden_size != weight_CSLH.shape[3] or config.num_hidden_layers <= projection.layers[-1]:
            probe = projection.probes[0]
            raise UserError(f"{probe.name} was trained on {probe.model.name}, and this is another model. Serve that.")
        # vLLM compiles on its largest step. The spare row keeps that from being traced as the whole buffer.
        self.sums_NC = weight_CSLH.new_empty(max_tokens + 1, len(weight_CSLH))
        self.clear()

        layers = _decoder_layers(model, config.num_hidden_layers)
        self.is_partial = any(_returns_a_part(layer, "attn") for layer in layers)
        share = 1 / ranks if self.is_partial else 1.0  # each rank's share of what all of them hold whole
        read = {plane for probe in projection.probes for plane in probe.features.planes}
        is_first = True
        for layer_index, layer in enumerate(projection.layers):
            for site_index, site in enumerate(projection.sites):  # in the order in which they run
                if (site, layer) not in read:
                    continue
                tap = tap_of(layers[layer], site, config)
                output_share = 1.0 if _returns_a_part(layers[layer], site) else share
                weight_HC = (tap.scale * output_share * weight_CSLH[:, site_index, layer_index]).T.contiguous()
                reader = _stream_reader(layers[layer], tap.stream, share / output_share) if site == "resid" else _block
                for module in tap.modules:
                    hook = _hook(reader, weight_HC, self.sums_NC, is_first)
                    _called_part(module, layers[layer]).register_forward_hook(hook)
                    is_first = False

    def clear(self) -> None:
        """Call before each pass. If the pass then skips the hooks, its logits are not finite, and nothing passes."""
        self.sums_NC.fill_(torch.nan)


def _decoder_layers(model: nn.Module, count: int) -> nn.ModuleList:
    for module in model.modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise UserError(f"Cannot find the layers of vLLM's {type(model).__name__}. Try --model-impl transformers.")


def _returns_a_part(layer: nn.Module, site: str) -> bool:
    """On NVIDIA, Qwen3.5's blocks return one rank's part of their output, and the next norm adds the parts up."""
    return getattr(layer, "use_fused_allreduce_norm" if site == "attn" else "mlp_output_is_partial", False)


def _called_part(module: nn.Module, layer: nn.Module) -> nn.Module:
    """On NVIDIA, Qwen3.5 goes round its linear attention's hooks. That block's output is its last projection's."""
    return getattr(module, "out_proj", module) if module is getattr(layer, "linear_attn", None) else module


def _hook(read: Reader, weight_HC: Tensor, sums_NC: Tensor, is_first: bool) -> Callable[..., None]:
    def project(_module: nn.Module, inputs: tuple, output: Any) -> None:
        logits_NC = read(inputs, output).flatten(0, -2) @ weight_HC
        rows_NC = sums_NC[: logits_NC.shape[0]]
        if is_first:
            rows_NC.copy_(logits_NC)
        else:
            rows_NC.add_(logits_NC)

    return project


def _block(inputs: tuple, output: Any) -> Tensor:
    if output is None:  # LFM2's convolution writes into its last argument
        return inputs[-1].float()
    return (output[0] if isinstance(output, tuple) else output).float()


def _stream_reader(layer: nn.Module, stream: int | None, residual_share: float) -> Reader:
    """Most of vLLM's own layers return their last block's output and the residual, for the next norm to add up."""
    has_added = hasattr(layer, "residual_multiplier")  # Granite-4 adds them itself, and returns the residual too

    def read(inputs: tuple, output: Any) -> Tensor:
        acts = _block(inputs, output)
        if not has_added and isinstance(output, tuple) and len(output) == 2 and output[1] is not None:
            acts = acts.add(output[1], alpha=residual_share)
        return acts if stream is None else acts[stream]

    return read
