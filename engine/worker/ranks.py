"""The collectives between the ranks of one replica, on torch.distributed: NCCL on GPUs and gloo on CPUs."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta

import psutil
import torch
from torch import Tensor, distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from headrace.engine.worker.protocol import Load, Rendezvous

# The engine's watchdog ends a stuck group. Torch's own limit must not end one that waits for a slow load.
COLLECTIVE_TIMEOUT = timedelta(hours=6)
MOST_ROWS_TO_GATHER = 16


def join_group(load: Load, announce: Callable[[Rendezvous], None], backend: str) -> None:
    """Rank 0 opens the store on a free port of its own address, and the engine passes that on to the others."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == load.host for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
    size = load.settings.tensor_parallel
    if meeting := load.rendezvous:
        store = TCPStore(meeting.host, meeting.port, size, timeout=COLLECTIVE_TIMEOUT)
    else:
        listener = socket.create_server((load.host, 0))  # torch itself would listen on every interface
        port = listener.getsockname()[1]
        store = TCPStore(
            load.host, port, size, True, COLLECTIVE_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        announce(Rendezvous(load.host, port))
    distributed.init_process_group(backend, store=store, rank=load.rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)


class DistributedRanks:
    """After `join_group`. Every rank ends each call with the same bits."""

    def __init__(self, size: int, *, deterministic: bool = True) -> None:
        self._size = size
        self._deterministic = deterministic

    def sum(self, x: Tensor) -> None:
        """all_reduce adds in an order that depends on an element's place, which matters from three ranks on."""
        size = self._size
        if size == 2 or not self._deterministic:
            distributed.all_reduce(x)
        elif len(x) <= MOST_ROWS_TO_GATHER or x.numel() % size:
            x.copy_(_sum_in_order(self.gather(x)))
        else:  # the same sums for less traffic: each rank adds up its own stretch
            parts = torch.empty_like(x).view(size, -1)
            distributed.all_to_all_single(parts, x.view(size, -1))
            distributed.all_gather_into_tensor(x.view(-1), _sum_in_order(parts))

    def gather(self, x: Tensor) -> Tensor:
        parts = x.new_empty((self._size, *x.shape))
        distributed.all_gather_into_tensor(parts.view(-1), x.view(-1))
        return parts


def _sum_in_order(parts: Tensor) -> Tensor:
    total = parts[0].to(torch.float32, copy=True)
    for part in parts[1:]:
        total += part
    return total.to(parts.dtype)
