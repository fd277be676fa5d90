"""The probes' columns of each forward pass of a model. Shapes: R rows, T tokens, H hidden, C columns."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from actcache import UserError
from actcache.model import hooked, thread_hook
from probes.core.projection import Projection


class Tap:
    """Hands `on_pass` the projected activations [R, T, C] of each pass that this thread makes.

    `must_copy` is for a model that overwrites its activations, or holds them on several devices.
    """

    def __init__(self, projection: Projection, rows: int, must_copy: bool, on_pass: Callable[[Tensor], None]) -> None:
        self.projection = projection
        self.rows = rows
        self.must_copy = must_copy
        self.on_pass = on_pass
        self.weights_HC = {
            (site, layer): projection.weight_CSLH[:, site_number, layer_number].T
            for site_number, site in enumerate(projection.sites)
            for layer_number, layer in enumerate(projection.layers)
        }
        self.held: dict[tuple[str, int], Tensor] = {}  # of the pass under way

    @contextmanager
    def on(self, model: Any) -> Iterator[None]:
        with (
            hooked(model, self.projection.sites, self.projection.layers, self._receive),
            thread_hook(model.get_decoder(), self._after_pass),
        ):
            yield

    def _receive(self, site: str, layer: int, acts: Tensor) -> None:
        """One token's activations wait for a single product. A prompt's are too large, and are projected at once."""
        acts_RTH = acts if acts.ndim == 3 else acts.unflatten(0, (self.rows, -1))
        if acts_RTH.shape[1] > 1:
            weight_HC = self.weights_HC[site, layer]
            self.held[site, layer] = acts_RTH.to(weight_HC) @ weight_HC
        elif self.must_copy:
            self.held[site, layer] = acts_RTH.to(self.projection.weight_CSLH.device, copy=True)
        else:
            self.held[site, layer] = acts_RTH

    def _after_pass(self, *_: Any) -> None:
        if len(self.held) != len(self.weights_HC):
            raise UserError("The model ran without its hooks, as a compiled one does. Use it uncompiled.")
        held = [self.held.pop(plane) for plane in self.weights_HC]
        if held[0].shape[1] > 1:
            self.on_pass(torch.stack(held).sum(0))
        else:
            self.on_pass(self.projection(torch.cat(held, -1)))
