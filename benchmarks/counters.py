"""Counting what some work asks of the host. Counts are the same on a busy machine as on a quiet one."""

import sys
import threading
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

import psutil
from torch.utils._python_dispatch import TorchDispatchMode

PRODUCT_FILES = ("matmul.py", "kernels.py")


class Calls:
    """Calls of Python functions and of built-in ones. It sees the threads that start while it is entered."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._is_counting = False

    def __enter__(self) -> "Calls":
        threading.setprofile(self._see)
        return self

    def __exit__(self, *_: object) -> None:
        threading.setprofile(None)

    def _see(self, _frame: FrameType, event: str, _argument: Any) -> None:
        if self._is_counting and event in ("call", "c_call"):
            self._counts[threading.get_ident()] += 1

    def of(self, work: Callable[[], object]) -> dict[str, int]:
        self._counts.clear()
        self._is_counting = True
        sys.setprofile(self._see)
        try:
            work()
        finally:
            sys.setprofile(None)
            self._is_counting = False
        own = self._counts.pop(threading.get_ident())
        return {"Python calls on the feeding thread": own, "Python calls on other threads": self._counts.total()}


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = {"Launches in the products": 0, "Other launches": 0}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not operator.is_view:
            self.counts["Launches in the products" if _is_in_a_product() else "Other launches"] += 1
        return operator(*args, **kwargs or {})


def _is_in_a_product() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith(PRODUCT_FILES):
        frame = frame.f_back
    return frame is not None


def launches(work: Callable[[], object]) -> dict[str, int]:
    """Calls of torch's operators, but for views. A GPU has a few fused kernels in place of those in the products."""
    with _Operators() as operators:
        work()
    return operators.counts


def reads(work: Callable[[], object]) -> dict[str, int]:
    """System calls that read, as Linux counts them."""
    before = psutil.Process().io_counters().read_count
    work()
    return {"Reads": psutil.Process().io_counters().read_count - before}
