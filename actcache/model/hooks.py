"""Hooks for a model that several threads use at once. Each hook acts only for the thread that set it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn

_changing_hooks = threading.Lock()  # torch numbers its hooks with a counter that has no lock


def thread_hook(module: nn.Module, hook: Callable[[nn.Module, tuple, Any], None]) -> AbstractContextManager[None]:
    """Call `hook(module, inputs, output)` after each pass that this thread makes through the module."""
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
