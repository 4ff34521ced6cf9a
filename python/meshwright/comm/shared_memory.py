"""The transport for CPU ranks on one host, over the shared memory of cc/comm."""

import os
import secrets
from typing import Any

import torch
from torch import Tensor, get_num_threads

from meshwright.comm.members import Members
from meshwright.comm.transport import Transport
from meshwright.ops import native

_CPU = torch.device("cpu")
# Data is staged in cells. What a thread handles of them should stay in its core's own cache. Where
# ranks take turns on cores each round costs context switches, and fewer rounds matter more.
_CELL_BYTES_PER_THREAD = 256 << 10
_CELL_BYTES_TAKING_TURNS = 1 << 20
_MOST_THREADS = 16  # more add no memory bandwidth


class SharedMemoryUnavailableError(OSError):
    """Raised on every member, if any of them cannot reach the group's memory."""


class SharedMemoryTransport(Transport):
    """`cores` is this rank's share of the host's cores; below 1 it never spins while it waits."""

    name = "shm"

    def __init__(self, members: Members, cores: float) -> None:
        super().__init__(members.rank, len(members.ranks), _CPU)
        self._members = members
        self.endpoint = _connect(members, cores)

    def barrier(self) -> None:
        self.endpoint.meet("barrier")

    def agree_on_pieces(self, call: str, received: list[int], sent: list[int]) -> int:
        """Checks the sizes of an all-to-all against the peers'. Returns the largest of all."""
        own = torch.tensor([received, sent], device=_CPU)
        table = own.new_empty(self.size, 2, self.size)
        self._all_gather(call, table, own)
        all_received, all_sent = zip(*table.tolist(), strict=True)
        self._members.check_pieces(call, all_received, all_sent)
        return max(map(max, all_sent))

    def _all_reduce(self, call: str, tensor: Tensor, op: str) -> None:
        self.endpoint.all_reduce(call, tensor, op, get_num_threads())

    def _reduce_scatter(self, call: str, output: Tensor, input: Tensor, add: bool) -> None:
        self.endpoint.reduce_scatter(call, output, input, add, get_num_threads())

    def _all_gather(self, call: str, output: Tensor, input: Tensor) -> None:
        self.endpoint.all_gather(call, output, input, get_num_threads())

    def _all_to_all(
        self, call: str, output: Tensor, input: Tensor, received: list[int], sent: list[int]
    ) -> None:
        longest = self.agree_on_pieces(call, received, sent)
        self.endpoint.all_to_all(call, output, input, received, sent, longest, get_num_threads())

    def _broadcast(self, call: str, data: Tensor, source: int) -> None:
        self.endpoint.broadcast(call, data, source, get_num_threads())

    def _send(self, call: str, data: Tensor, peer: int) -> None:
        self.endpoint.send(call, data, peer, get_num_threads())

    def _receive(self, call: str, data: Tensor, peer: int) -> None:
        self.endpoint.receive(call, data, peer, get_num_threads())


def _connect(members: Members, cores: float) -> Any:
    """The first member creates the memory, and the others open it through its process."""
    endpoint = problem = None

    def attach(name: str, owner: list[int] | None, cell_bytes: int) -> None:
        nonlocal endpoint, problem
        try:
            endpoint = native.extension(_CPU).comm.Endpoint(
                name,
                owner,
                members.ranks,
                members.rank,
                cell_bytes,
                members.timeout,
                cores >= 1,
                members.poll,
                members.watch.report,
            )
        except OSError as error:
            problem = f"rank {members.ranks[members.rank]} failed in {error}"

    offer = None
    if members.rank == 0:
        name = f"meshwright-{secrets.token_hex(8)}"
        threads = min(get_num_threads(), _MOST_THREADS)
        cell_bytes = _CELL_BYTES_PER_THREAD * threads if cores >= 1 else _CELL_BYTES_TAKING_TURNS
        attach(name, None, cell_bytes)
        if endpoint is not None:
            offer = [name, [os.getpid(), endpoint.descriptor], cell_bytes]
    offer = members.exchange("connecting over shared memory", offer)[0]
    if members.rank != 0 and offer is not None:
        attach(*offer)
    if problems := list(filter(None, members.exchange("opening shared memory", problem))):
        raise SharedMemoryUnavailableError("; ".join(problems))
    return endpoint
