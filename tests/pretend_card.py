"""A pretend CUDA card, on which the code for a GPU runs on a machine that has none.

Its tensors are ordinary ones whose storage carries a tag, so values, autograd and threads all work. It raises where
CUDA raises for mixing devices, and counts each place where the host would wait for a real card. It cannot show races
between streams, or speed. Triton's kernels do not run on it: tests/probes/bank/test_kernels.py covers those.
"""

import inspect
import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CARD = torch.device("cuda", 0)
MEMORY = 16 << 30
ROOT = Path(__file__).parents[1]
OUR_FOLDERS = tuple(f"{ROOT / name}/" for name in ("actcache", "probes", "pipeline", "benchmarks", "tests"))

# Their result, or its shape, depends on values that are on the card.
NEED_VALUES = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal", "allclose"),
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
}
MAY_MIX_DEVICES = {
    *("view_as", "expand_as", "reshape_as", "grad", "backward"),
    *("__set__", "_has_compatible_shallow_copy_type"),
}
ON_CARD_PROPERTIES = {"device": CARD, "is_cuda": True, "is_cpu": False}


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


def memory_of(tensor):
    """card, pinned or host."""
    return getattr(tensor.untyped_storage(), "pretend_memory", "host")


def is_on_card(tensor):
    return memory_of(tensor) == "card"


def tagged(result, memory):
    for tensor in tensors_in(result):
        tensor.untyped_storage().pretend_memory = memory
    return result


def names_card(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class PretendCard(TorchFunctionMode):
    """`waits` counts the host's waits by the line of this project that caused each."""

    def __init__(self):
        super().__init__()
        self.waits = Counter()
        self.recording = None  # the calls of a graph that is being captured

    def wait(self, cause):
        if self.recording is not None:
            raise RuntimeError(f"A graph cannot be captured while the host waits: {cause}.")
        frame = inspect.currentframe()
        while frame and (frame.f_code.co_filename == __file__ or not frame.f_code.co_filename.startswith(OUR_FOLDERS)):
            frame = frame.f_back
        place = f"{Path(frame.f_code.co_filename).relative_to(ROOT)}:{frame.f_lineno}" if frame else "a library"
        self.waits[f"{place} {cause}"] += 1

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__":
            field = getattr(function.__self__, "__name__", "")
            return ON_CARD_PROPERTIES[field] if field in ON_CARD_PROPERTIES and is_on_card(args[0]) else function(*args)
        if name in ("device", "_parse_to", "untyped_storage"):
            return function(*args, **kwargs)
        if name == "pin_memory":
            return tagged(args[0].clone(), "pinned")
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if kwargs.get("device") is not None or kwargs.get("pin_memory"):
            return self._create(name, function, args, kwargs)
        tensors = tensors_in([args, kwargs])
        if not any(map(is_on_card, tensors)):
            return function(*args, **kwargs)
        if self.recording is not None:
            self.recording.append(partial(function, *args, **kwargs))
        return self._run_on_card(name, function, args, kwargs, tensors)

    def _move(self, name, tensor, *args, device=None, dtype=None, non_blocking=False, copy=False, **_):
        if name in ("cpu", "cuda"):
            device = name
        for argument in args:
            if isinstance(argument, Tensor):
                device = CARD if is_on_card(argument) else argument.device
                dtype = argument.dtype
            elif isinstance(argument, torch.dtype):
                dtype = argument
            elif isinstance(argument, bool):
                non_blocking = argument
            elif argument is not None:
                device = argument
        ends_on_card = is_on_card(tensor) if device is None else names_card(device)
        crosses = ends_on_card != is_on_card(tensor)
        if crosses and not non_blocking:
            self.wait("upload" if ends_on_card else "download")
        if ends_on_card:
            return tagged(tensor.to(dtype=dtype, copy=copy or crosses), "card")
        return tensor.to(device, dtype, copy=copy or crosses)

    def _create(self, name, function, args, kwargs):
        if kwargs.pop("pin_memory", False):
            return tagged(function(*args, **kwargs), "pinned")
        device = kwargs["device"]
        if name in ("tensor", "as_tensor"):
            return self._move("to", function(*args, **kwargs | {"device": "cpu"}), device)
        if not names_card(device):
            return function(*args, **kwargs)
        if kwargs.get("generator") is not None:
            raise RuntimeError("A generator of the CPU cannot fill a tensor on the card.")
        return tagged(function(*args, **kwargs | {"device": "cpu"}), "card")

    def _run_on_card(self, name, function, args, kwargs, tensors):
        on_host = [tensor for tensor in tensors if tensor.ndim and not is_on_card(tensor)]
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the card cannot become an array. Copy it to the host first.")
        if name == "copy_":
            non_blocking = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
            if on_host and not (non_blocking and memory_of(on_host[0]) == "pinned"):
                self.wait("copy")
            return function(*args, **kwargs)
        if name == "__setitem__":
            self._check_assignment(*args)
            return function(*args)
        if name == "__getitem__":
            self._check_index(*args)
        elif on_host and name not in MAY_MIX_DEVICES:
            raise RuntimeError(f"{name} was given tensors on both the card and the host.")
        has_counts = name == "repeat_interleave" and len(tensors) > 1 and "output_size" not in kwargs
        if name in NEED_VALUES or has_counts or (name == "where" and len(args) == 1):
            self.wait(name)

        result = function(*args, **kwargs)
        if name == "backward":
            for leaf in _leaves_of(tensors[0]):
                tagged(leaf.grad, memory_of(leaf))
        return tagged(result, "card")

    def _check_index(self, tensor, index, masks_wait=True):
        for part in index if isinstance(index, tuple) else [index]:
            if isinstance(part, Tensor) and is_on_card(part):
                if not is_on_card(tensor):
                    raise RuntimeError("A tensor on the host was indexed with one on the card.")
                if part.dtype == torch.bool and masks_wait:
                    self.wait("mask")
            elif isinstance(part, list | np.ndarray | Tensor) and np.ndim(part):
                self.wait("index from the host")

    def _check_assignment(self, tensor, index, value):
        self._check_index(tensor, index, masks_wait=isinstance(value, Tensor))
        if isinstance(value, Tensor) and value.ndim and is_on_card(value) != is_on_card(tensor):
            parts = index if isinstance(index, tuple) else [index]
            if any(isinstance(part, list | np.ndarray | Tensor) for part in parts):
                raise RuntimeError("Values cannot be scattered from one device to another.")
            self.wait("copy")


def _leaves_of(loss):
    """Autograd makes their gradients out of the card's sight."""
    nodes = [loss.grad_fn]
    seen = set(nodes)
    for node in nodes:
        earlier = {source for source, _ in node.next_functions if source is not None} - seen
        seen |= earlier
        nodes += earlier
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _stand_ins(card):
    """What replaces the functions of `torch.cuda`."""

    def nothing(*_, **__):
        return None

    def returning(value):
        return lambda *_, **__: value

    def synchronize(*_):
        card.wait("synchronize")

    class Queue:
        """A stream or an event. All work is done as it is queued."""

        __init__ = record = wait = wait_stream = wait_event = nothing
        query = returning(True)

        def synchronize(self):
            synchronize()

        def record_event(self, *_):
            return self

    class Graph(list):
        """It repeats its calls on the tensors that they had, so only their writes in place show."""

        def replay(self):
            for call in self:
                call()

    @contextmanager
    def capturing(graph):
        card.recording = graph
        try:
            yield
        finally:
            card.recording = None

    properties = SimpleNamespace(name="Pretend card", total_memory=MEMORY, major=9, minor=0, multi_processor_count=132)
    properties.memory_clock_rate = 2_619_000
    properties.memory_bus_width = 5120
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "mem_get_info": (MEMORY * 7 // 8, MEMORY),
        "get_device_properties": properties,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_name": properties.name,
        "current_stream": Queue(),
        "max_memory_allocated": 0,
        "reset_peak_memory_stats": None,
    }
    idle = ["_lazy_init", "empty_cache", "set_device", "manual_seed_all", "get_rng_state", "set_rng_state"]
    return (
        {name: returning(answer) for name, answer in answers.items()}
        | dict.fromkeys(idle, nothing)
        | {"Stream": Queue, "Event": Queue, "stream": nullcontext, "device": nullcontext, "synchronize": synchronize}
        | {"CUDAGraph": Graph, "graph": capturing}
    )


@contextmanager
def pretend_card():
    """Within it, this thread and any that it starts see one CUDA card."""
    card = PretendCard()
    run = threading.Thread.run

    def run_with_card(thread):
        with card:
            run(thread)

    with pytest.MonkeyPatch.context() as patch:
        # This imports transformers' models before a card seems to exist, so that they look for no kernels of one.
        patch.setattr("transformers.modeling_utils.caching_allocator_warmup", lambda *_, **__: None)
        patch.setattr("probes.bank.matmul.find_spec", lambda _: None)
        patch.setattr(Tensor, "record_stream", lambda *_: None)
        patch.setattr(threading.Thread, "run", run_with_card)
        for name, stand_in in _stand_ins(card).items():
            patch.setattr(torch.cuda, name, stand_in)
        with card:
            yield card
