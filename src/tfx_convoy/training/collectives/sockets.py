"""All-reduces arrays over TCP, with a connection between each two workers."""

import contextlib
import select
import socket
import ssl
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfx_convoy.system import tls
from tfx_convoy.training.collectives.reducer import (
    SMALL_BYTES,
    Reducer,
    add_in_order,
    aligned,
    ready_soon,
)

_RANK_BYTES = 4

Arrays = Mapping[int, NDArray[Any]]
"""By the rank that each goes to, or comes from."""


class PeerLostError(ConnectionError):
    """Another worker's failure says more."""


def reach(address: str) -> socket.socket:
    """Waits until something listens there."""
    host, _, port = address.rpartition(":")
    while True:
        with contextlib.suppress(OSError):
            return socket.create_connection((host.strip("[]"), int(port)))
        time.sleep(0.01)


def connect_all(addresses: Sequence[str], rank: int, secret: bytes) -> list[socket.socket | None]:
    """A connection for each rank but this. The port closes once all have passed its gate."""
    connections: list[socket.socket | None] = [None] * len(addresses)
    hosts = [address.rpartition(":")[0].strip("[]") for address in addresses]
    own = (
        "127.0.0.1" if set(hosts) == {"127.0.0.1"} else "",
        int(addresses[rank].rpartition(":")[2]),
    )
    family = socket.AF_INET6 if ":" in hosts[rank] else socket.AF_INET
    listener = socket.create_server(own, family=family, backlog=socket.SOMAXCONN)
    with contextlib.closing(tls.Acceptor(listener, secret)) as gate:
        for other in range(rank):
            connections[other] = _introduced(addresses[other], rank, secret)
        while connections.count(None) > 1:
            connection = gate.admitted.get()
            if len(caller := connection.recv(_RANK_BYTES)) == _RANK_BYTES:
                connections[int.from_bytes(caller)] = connection
    for other, each in enumerate(connections):
        if each and hosts[other] == hosts[rank]:  # What stays on the machine needs no encryption.
            each = connections[other] = socket.socket(fileno=each.detach())
        if each:
            each.setblocking(False)
    return connections


def _introduced(address: str, rank: int, secret: bytes) -> socket.socket:
    """A crowd of strangers at the gate may push us out, so it tries until the agent gives up."""
    while True:
        with contextlib.suppress(OSError), reach(address) as plain:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = tls.secured(plain, secret)
            connection.sendall(rank.to_bytes(_RANK_BYTES))
            return connection
        time.sleep(0.01)


class Sockets(Reducer):
    """Each member adds up a share in the order of the ranks, so the bits are shared memory's."""

    is_remote = True

    def __init__(self, connections: Sequence[socket.socket | None]) -> None:
        self.rank, self.size = connections.index(None), len(connections)
        self._peers = {rank: each for rank, each in enumerate(connections) if each}

    def all_reduce(self, array: NDArray[Any]) -> NDArray[Any]:
        flat = np.ascontiguousarray(array).reshape(-1)
        if array.nbytes * (self.size - 1) >= SMALL_BYTES:
            return self.all_gather_rows(self.reduce_scatter(flat), flat.size).reshape(array.shape)
        return self._add_dealt([flat] * self.size).reshape(array.shape)

    def reduce_scatter(self, array: NDArray[Any]) -> NDArray[Any]:
        return self._add_dealt(self.shares(np.ascontiguousarray(array)))

    def all_gather_rows(self, own: NDArray[Any], rows: int) -> NDArray[Any]:
        whole = aligned((int(rows), *own.shape[1:]), own.dtype)
        shares = self.shares(whole)
        shares[self.rank][...] = own
        self._swap([shares[self.rank]] * self.size, shares)
        return whole

    def all_gather(self, array: NDArray[Any]) -> NDArray[Any]:
        return self.all_gather_rows(array[None], self.size)

    def all_to_all(self, rows: NDArray[Any]) -> NDArray[Any]:
        dealt = rows.copy()
        self._swap(self.shares(np.ascontiguousarray(rows)), self.shares(dealt))
        return dealt

    def broadcast(self, array: NDArray[Any], root: int = 0) -> NDArray[Any]:
        copy = array.copy()
        if self.rank == root:
            self._exchange(dict.fromkeys(self._peers, copy), {})
        else:
            self._exchange({}, {root: copy})
        return copy

    def _add_dealt(self, for_each: list[NDArray[Any]]) -> NDArray[Any]:
        own = for_each[self.rank]
        rows = [own if n == self.rank else aligned(own.shape, own.dtype) for n in range(self.size)]
        self._swap(for_each, rows)
        add_in_order(rows, total := rows[0 if self.rank else 1])
        return total

    def _swap(self, given: list[NDArray[Any]], taken: list[NDArray[Any]]) -> None:
        self._exchange({n: given[n] for n in self._peers}, {n: taken[n] for n in self._peers})

    def _exchange(self, given: Arrays, taken: Arrays) -> None:
        """All at once, since a peer may take ours only after it has sent its own."""
        sending, receiving = (
            {self._peers[n]: each.reshape(-1).view(np.uint8).data for n, each in some.items()}
            for some in (given, taken)
        )
        ready = [*sending, *receiving]
        while True:
            for connection in ready:
                _move(sending, connection, connection.send)
                _move(receiving, connection, connection.recv_into)
            if not (waiting := {each.fileno(): each for each in (*sending, *receiving)}):
                return
            poller = select.poll()
            for each in waiting.values():
                wanted = select.POLLOUT * (each in sending) | select.POLLIN * (each in receiving)
                poller.register(each, wanted)
            is_small = all(len(rest) < SMALL_BYTES for rest in receiving.values()) and not sending
            ready = [waiting[n] for n, _ in (ready_soon(poller) if is_small else poller.poll())]


def _move(rests: dict[socket.socket, memoryview], connection: socket.socket, move: Any) -> None:
    """As many bytes as can go without waiting. Under TLS, one call moves only one record."""
    rest = rests.pop(connection, None)
    while rest:
        try:
            if not (moved := move(rest)):
                raise ConnectionError("it has closed the connection")
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            rests[connection] = rest
            return
        except OSError as error:
            raise PeerLostError(str(error)) from None
        rest = rest[moved:]


class NodesFirst(Sockets):
    """Sums inside each node first, so that a node sends each number once, not once a worker."""

    def __init__(self, connections: Sequence[socket.socket | None], node: Reducer) -> None:
        super().__init__(connections)
        self._node = node
        self._counterparts = Sockets(connections[node.rank :: node.size])

    def all_reduce(self, array: NDArray[Any]) -> NDArray[Any]:
        if array.nbytes < SMALL_BYTES:
            return self._counterparts.all_reduce(self._node.all_reduce(array))
        own = self._counterparts.all_reduce(self._node.reduce_scatter(array.reshape(-1)))
        return self._node.all_gather_rows(own, array.size).reshape(array.shape)
