"""Where work runs: in this process, on a local Dask cluster, or on an existing one."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, Self, TypeVar

from actcache.errors import UserError
from actcache.settings import check_positive

Item = TypeVar("Item")
Result = TypeVar("Result")

WAIT_SECONDS = 600  # for a cluster's first worker
TASKS_PER_WORKER = 3  # enough to keep all busy, without the whole job in the scheduler
# A new worker imports the user's script before it gets its environment, so torch may have taken every core by then.
_KEEP_THREAD_SHARE = """
import os, torch
torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
"""
_TASK_LOCK = threading.Lock()
_releases: list[Callable[[], None]] = []


class Workers:
    """Pass one to several calls, and they share its cluster and its loaded model.

    `count` starts that many local workers, each with `gpus_per_worker` GPUs or a share of the cores.
    `scheduler` is the address of a running cluster. With neither, work runs in this process.
    """

    def __init__(self, count: int | None = None, scheduler: str | None = None, gpus_per_worker: int = 1) -> None:
        if count is not None and scheduler:
            raise UserError("Give --workers or --scheduler, not both.")
        check_positive(workers=count, gpus_per_worker=gpus_per_worker)
        self.count = count
        self.scheduler = scheduler
        self.gpus_per_worker = gpus_per_worker
        self.is_cluster = bool(count or scheduler)
        self._resources = ExitStack()
        self._client: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()
        self._client = None
        _release_model()

    def release_model(self) -> None:
        """Free the memory of the loaded model, here and on the workers."""
        _release_model()
        if self._client:
            self._client.run(_release_model)

    @property
    def client(self) -> Any:
        """The Dask client. The cluster starts on first use, so a command with nothing to do ends quickly."""
        from distributed import Client

        if self._client is None:
            cluster = self.scheduler or self._start_cluster()
            try:
                self._client = self._resources.enter_context(Client(cluster, set_as_default=False))
                self._client.wait_for_workers(self.count or 1, timeout=WAIT_SECONDS)
            except (OSError, ValueError) as error:
                raise UserError(f"No workers at {self.scheduler}: {error}. Start the cluster first.") from error
        return self._client

    @property
    def addresses(self) -> list[str]:
        return sorted(self.client.nthreads())

    def _start_cluster(self) -> Any:
        import dask
        from distributed import Nanny, Scheduler, SpecCluster

        # Dask would set these to one thread, in this process too.
        self._resources.enter_context(dask.config.set({"distributed.nanny.pre-spawn-environ": {}}))
        environments = worker_environments(self.count or 1, self.gpus_per_worker)
        loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
        options = {"host": "127.0.0.1", "nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL}
        options["preload"] = [_KEEP_THREAD_SHARE]
        workers = {
            number: {"cls": Nanny, "options": options | {"env": environment}}
            for number, environment in enumerate(environments)
        }
        scheduler = {"cls": Scheduler, "options": loopback | {"port": 0}}
        return self._resources.enter_context(SpecCluster(workers, scheduler, silence_logs=logging.CRITICAL))

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[tuple[Item, Result]]:
        """Each item with its result, as they finish. A task may run twice, so it must be safe to repeat."""
        if not self.is_cluster:
            yield from ((item, function(item)) for item in items)
            return
        from distributed import KilledWorker, as_completed

        waiting = iter(items)
        running: dict[Any, Item] = {}
        finished = as_completed(loop=self.client.loop)

        def top_up() -> None:
            wanted = TASKS_PER_WORKER * max(1, len(self.addresses))
            for item in islice(waiting, max(0, wanted - len(running))):
                future = self.client.submit(_alone, function, _Opaque(item), pure=False)
                running[future] = item
                finished.add(future)

        try:
            top_up()
            for future in finished:
                result = future.result()
                item = running.pop(future)
                top_up()
                yield item, result
        except KilledWorker as error:
            raise UserError(
                "Workers keep dying on one task, most often for lack of memory. "
                "Give them more, or lower --batch-tokens, and run the command again."
            ) from error
        finally:
            self.client.cancel(list(running))

    def call(self, function: Callable[[Item], Result], item: Item) -> Result:
        [(_, result)] = self.map(function, [item])
        return result


def on_release(release: Callable[[], None]) -> None:
    """Have `release` called in this process whenever workers let go of their model."""
    _releases.append(release)


def _release_model() -> None:
    for release in _releases:
        release()


class _Opaque:
    """Keeps Dask from searching an argument for tasks."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _alone(function: Callable[[Any], Result], item: _Opaque) -> Result:
    """A worker may have many threads, but its model and its hooks serve one task at a time."""
    with _TASK_LOCK:
        return function(item.value)


def worker_environments(count: int, gpus_per_worker: int) -> list[dict[str, str]]:
    import torch

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    shared = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(max(1, cores // count)))
    found = torch.cuda.device_count()
    if not found:
        return [shared] * count
    if count * gpus_per_worker > found:
        raise UserError(
            f"{count} workers need {count * gpus_per_worker} GPUs, and there are {found}. "
            "Lower --workers, or set CUDA_VISIBLE_DEVICES= for CPU workers."
        )
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(found)))).split(",")
    shares = [gpus[number * gpus_per_worker :][:gpus_per_worker] for number in range(count)]
    return [shared | {"CUDA_VISIBLE_DEVICES": ",".join(share)} for share in shares]


@contextmanager
def using(workers: Workers | int | None) -> Iterator[Workers]:
    """The caller's workers, or our own for the length of one call."""
    if isinstance(workers, Workers):
        yield workers
    else:
        with Workers(workers) as own:
            yield own
