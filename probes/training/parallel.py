"""One bank trained on all workers at once. Each reads its own parts, and they sum their gradients."""

import os
import socket
import time
from datetime import timedelta

import torch
from torch import distributed

from actcache import UserError, Workers
from actcache.support import pick_device
from probes.training.trainer import Job, Trained, train

POLL_SECONDS = 0.2


def _meeting_point() -> tuple[str, int]:
    from distributed import get_worker

    with socket.create_server((get_worker().ip, 0)) as listener:
        return listener.getsockname()[:2]


def _train_rank(job: Job, rank: int, ranks: int, host: str, port: int) -> list[Trained] | None:
    device = pick_device(job.device)
    # Given no socket, torch would listen on every interface.
    listener = socket.create_server((host, port)).detach() if rank == 0 else None
    store = distributed.TCPStore(host, port, ranks, rank == 0, timedelta(minutes=5), master_listen_fd=listener)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if host.startswith("127."):  # a cluster on loopback keeps its collectives there
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, socket.if_indextoname(1))
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=ranks
    )
    try:
        trained = train(job, rank, ranks)
    finally:
        distributed.destroy_process_group()
    return trained if rank == 0 else None


def train_together(job: Job, workers: Workers) -> list[Trained]:
    client, addresses = workers.client, workers.addresses
    host, port = client.submit(_meeting_point, workers=addresses[:1], pure=False).result()
    futures = [
        client.submit(_train_rank, job, rank, len(addresses), host, port, workers=[address], pure=False)
        for rank, address in enumerate(addresses)
    ]
    try:
        while not all(future.status == "finished" for future in futures):
            errors = [future.exception() for future in futures if future.status == "error"]
            if own := [error for error in errors if isinstance(error, UserError | OSError)]:
                raise own[0]
            if len(errors) == len(futures) or not set(addresses) <= set(workers.addresses):
                raise UserError(
                    f"Data-parallel training lost a worker ({errors[:1]}). Run the command again; it resumes."
                )
            time.sleep(POLL_SECONDS)
        return futures[0].result()
    finally:
        client.cancel(futures)
