"""Where jobs train: here, one on each worker, or each on all workers, which then sum their gradients."""

import os
import socket
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import distributed

from actcache import UserError, Workers
from actcache.support import pick_device, progress
from probes.training.job import Job, Replica, Trained
from probes.training.trainer import train

POLL_SECONDS = 0.2
MEETING_TIMEOUT = timedelta(minutes=5)


class _Address(NamedTuple):
    host: str
    port: int


def check_data_parallel(workers: Workers, device: str) -> None:
    """Refuse `--data-parallel` where it cannot work."""
    if not workers.is_cluster:
        raise UserError("--data-parallel needs --workers or --scheduler.")
    # A cluster's workers may have other devices than this machine, so they check again.
    if device.startswith("mps") or (device == "auto" and not workers.scheduler):
        _refuse_mps(torch.device(device) if device != "auto" else pick_device(device))


def _refuse_mps(device: torch.device) -> None:
    if device.type == "mps":
        raise UserError("--data-parallel cannot sum gradients on Apple's GPU. Leave it out, or use --device cpu.")


def train_jobs(jobs: Sequence[Job], workers: Workers, data_parallel: bool) -> Iterator[tuple[Job, list[Trained]]]:
    """Each job with its results, as they finish."""
    if not (jobs and workers.is_cluster):
        return ((job, train(job)) for job in jobs)
    if data_parallel:
        finished: Iterator = ((job, train_together(job, workers)) for job in jobs)
    else:
        replica = Replica(workers_here=min(len(jobs), _most_workers_on_a_machine(workers)))
        finished = workers.map(partial(train, replica=replica), jobs)
    return iter(progress("Fitting", len(jobs), unit="bank", items=finished))


def _most_workers_on_a_machine(workers: Workers) -> int:
    hosts = [address.rpartition(":")[0] for address in workers.addresses]
    return max(Counter(hosts).values(), default=1)


def train_together(job: Job, workers: Workers) -> list[Trained]:
    """One bank on all workers at once. Each reads its own parts."""
    client = workers.client
    addresses = workers.addresses
    meeting_point = client.submit(_free_port, workers=addresses[:1], pure=False).result()
    workers_here = _most_workers_on_a_machine(workers)
    futures = []
    for index, address in enumerate(addresses):
        task = partial(_train_as_replica, job, Replica(index, len(addresses), workers_here), meeting_point)
        futures.append(client.submit(task, workers=[address], pure=False))
    try:
        while not all(future.status == "finished" for future in futures):
            _raise_if_broken(futures, has_lost_worker=not set(addresses) <= set(workers.addresses))
            time.sleep(POLL_SECONDS)
        return futures[0].result()
    finally:
        client.cancel(futures)


def _raise_if_broken(futures: Sequence[Any], has_lost_worker: bool) -> None:
    """One process's failure breaks the others' connections, so the error that names a cause comes first."""
    errors = [future.exception() for future in futures if future.status == "error"]
    for error in errors:
        if isinstance(error, UserError | OSError):
            raise error
    if has_lost_worker or len(errors) == len(futures):
        raise UserError(f"Data-parallel training lost a worker ({errors[:1]}). Run the command again; it resumes.")


def _free_port() -> _Address:
    from distributed import get_worker

    with socket.create_server((get_worker().ip, 0)) as listener:
        return _Address(*listener.getsockname()[:2])


def _train_as_replica(job: Job, replica: Replica, meeting_point: _Address) -> list[Trained] | None:
    device = pick_device(job.device)
    _refuse_mps(device)
    # Given no socket, torch would listen on every interface.
    listener = socket.create_server(meeting_point).detach() if replica.leads else None
    rendezvous = distributed.TCPStore(
        host_name=meeting_point.host,
        port=meeting_point.port,
        world_size=replica.size,
        is_master=replica.leads,
        timeout=MEETING_TIMEOUT,
        master_listen_fd=listener,
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if meeting_point.host.startswith("127."):  # a cluster on loopback keeps its collectives there
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, socket.if_indextoname(1))
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=rendezvous, rank=replica.index, world_size=replica.size)
    try:
        trained = train(job, replica)
    finally:
        distributed.destroy_process_group()
    return trained if replica.leads else None
