"""Holds the leading agent's connections to the agents of the other nodes.

The workers' addresses are the two ends of these connections, so no platform's host list is needed.
"""

import contextlib
import ipaddress
import secrets
import select
import socket
import time
from collections.abc import Callable

from tfx_convoy.agent.network.messages import (
    Heard,
    Hello,
    Prepare,
    Ready,
    Relayed,
    Vital,
    Vitals,
    message_parser,
)
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.run.events import HEARTBEAT_SECONDS, Channel, Command, Event, Failure
from tfx_convoy.run.launch import MeetingPoint
from tfx_convoy.system.tls import Acceptor

_QUIET_SECONDS = 4 * HEARTBEAT_SECONDS
_SEND_SECONDS = 2.0
_LEAVE_SECONDS = 30.0
_EXIT_SECONDS = 1.0
_REJOIN_SECONDS = 3.0  # A lost chief's nodes have this long to find the next.


def _for_tensorflow(address: str) -> str:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        return str(ip.ipv4_mapped or f"[{ip}]")
    return address


class Peer:
    def __init__(self, connection: socket.socket, address: str, timeout: float) -> None:
        self._timeout = timeout
        connection.settimeout(_SEND_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.channel = Channel(connection, message_parser())
        # The two ends of a working connection are addresses that the workers can use too.
        self.address = _for_tensorflow(address)
        self.chiefs_address = _for_tensorflow(connection.getsockname()[0])
        self.hello: Hello | None = None
        self.ports: list[int] | None = None
        self.events: dict[int, list[Event]] = {}
        self.vitals: dict[int, Vital] = {}
        self.failure: Failure | None = None
        self.is_leaving = False
        self._heard = time.monotonic()

    @property
    def host(self) -> str:
        return self.hello.host if self.hello else self.address

    @property
    def number(self) -> int:
        assert self.hello
        return self.hello.node

    def __str__(self) -> str:
        return f"node {self.number} ({self.host})"

    @property
    def is_lost(self) -> bool:
        self.listen()
        return not self.channel.is_open or time.monotonic() - self._heard > self._timeout

    @property
    def is_quiet(self) -> bool:
        """It has missed a few reports, so what is known of its workers is out of date."""
        return time.monotonic() - self._heard > _QUIET_SECONDS

    def prepare(self) -> None:
        self.ports = self.failure = None
        self.channel.send(Prepare())

    def listen(self) -> None:
        for message in self.channel.drain():
            self._heard = time.monotonic()
            match message:
                case Hello():
                    self.hello = self.hello or message
                case Ready(ports=ports):  # What came before was about the last attempt.
                    self.ports, self.events, self.vitals = ports, {}, {}
                case Relayed(rank=rank, event=event):
                    self.events.setdefault(rank, []).append(event)
                case Vitals():
                    self.vitals, self.is_leaving = message.workers, message.is_leaving
                    if message.wants_answer:
                        self.channel.send(Heard())
                case Failure():
                    self.failure = message


class Peers:
    """A job of one node has no peers, and opens no port."""

    def __init__(self, job: JobSpec, own_number: int) -> None:
        self._wanted = [node for node in range(job.agents) if node != own_number]
        self._spare = job.agents - job.least_agents
        self._grace = job.node_grace_seconds
        self._awaited_until: dict[int, float] = {}
        self._taking_part: list[Peer] = []
        self._timeout = job.recovery.node_timeout_seconds
        self._gate: Acceptor | None = None
        self._unnamed: list[Peer] = []
        """The gate has admitted these, and they have yet to say which node they are."""
        self._known: dict[int, Peer] = {}

    @property
    def is_any_leaving(self) -> bool:
        return any(peer.is_leaving for peer in self._known.values())

    def open(self, hosts: list[str], *, takes_over: bool = False) -> MeetingPoint:
        patience = _REJOIN_SECONDS if takes_over else max(_REJOIN_SECONDS, self._grace)
        self._awaited_until = dict.fromkeys(self._wanted, time.monotonic() + patience)
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        listener = socket.create_server(
            ("", 0), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN
        )
        token = secrets.token_hex(32)
        self._gate = Acceptor(listener, token.encode())
        return MeetingPoint(hosts=hosts, port=listener.getsockname()[1], token=token)

    def gather(self, tick: Callable[[list[int]], Failure | None]) -> list[Peer] | Failure:
        """Wait until enough nodes are ready for an attempt. `tick` is told which are absent."""
        asked: list[Peer] = []
        self._taking_part = []
        while True:
            self._admit()
            for peer in self._known.values():
                if peer not in asked:
                    asked.append(peer)
                    peer.prepare()
                if peer.failure:
                    return peer.failure
            absent = [node for node in self._wanted if node not in self._known]
            may_go_on = len(absent) <= self._spare and all(
                time.monotonic() > self._awaited_until[node] for node in absent
            )
            if may_go_on and all(peer.ports for peer in self._known.values()):
                self._taking_part = [peer for _, peer in sorted(self._known.items())]
                return self._taking_part
            if failure := tick(absent if len(absent) > self._spare else []):
                return failure
            time.sleep(0.01)

    def newcomer(self) -> Peer | None:
        """Return a node that has come during the attempt, and is ready to start workers."""
        if len(self._taking_part) == len(self._wanted):
            return None
        before = list(self._known.values())
        self._admit()
        waiting = [peer for peer in self._known.values() if peer not in self._taking_part]
        for peer in (peer for peer in waiting if peer not in before):
            peer.prepare()
        return next((peer for peer in waiting if peer.ports), None)

    def _admit(self) -> None:
        for node, peer in list(self._known.items()):
            if peer not in self._taking_part and (peer.is_lost or peer.is_leaving):
                self._known.pop(node).channel.close()
                self._awaited_until[node] = time.monotonic() + self._grace
        while self._gate and not self._gate.admitted.empty():
            connection = self._gate.admitted.get()
            try:
                self._unnamed.append(Peer(connection, connection.getpeername()[0], self._timeout))
            except OSError:
                connection.close()
        for peer in [peer for peer in self._unnamed if peer.is_lost or peer.hello]:
            self._unnamed.remove(peer)
            hello = peer.hello
            # A replacement that comes while the old node still answers has to try again.
            if hello and hello.node in self._wanted and hello.node not in self._known:
                self._known[hello.node] = peer
            else:
                peer.channel.close()

    def dismiss(self) -> None:
        """Return once all have left: some platforms end a job as soon as its chief exits."""
        self._taking_part = []
        self._admit()
        for peer in self._known.values():
            peer.channel.send(Command(kind="leave"))
        deadline = time.monotonic() + _LEAVE_SECONDS
        for peer in self._known.values():
            while peer.channel.is_open and (seconds := deadline - time.monotonic()) > 0:
                with contextlib.suppress(OSError):
                    select.select([peer.channel.connection], [], [], seconds)
                peer.listen()
        if self._known:  # A process's sockets close a moment before its end shows.
            time.sleep(_EXIT_SECONDS)

    def close(self) -> None:
        for peer in [*self._known.values(), *self._unnamed]:
            peer.channel.close()
        if self._gate:
            self._gate.close()
