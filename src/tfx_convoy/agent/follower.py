"""Any other node's agent starts and ends workers as the leading one says."""

import contextlib
import math
import select
import socket
import time

from tfx_convoy.agent.gang import Gang
from tfx_convoy.agent.log_uploader import LogUploader
from tfx_convoy.agent.network.messages import (
    Attempt,
    Hello,
    Message,
    Prepare,
    Ready,
    Relayed,
    Signal,
    Vital,
    Vitals,
    message_parser,
)
from tfx_convoy.agent.node import Node
from tfx_convoy.agent.standby import StandbyError
from tfx_convoy.agent.stop import StopRequest
from tfx_convoy.errors import ConvoyError, StorageError
from tfx_convoy.run import launch as files
from tfx_convoy.run.events import HEARTBEAT_SECONDS, Channel, Command, Failure
from tfx_convoy.run.launch import Launch, MeetingPoint
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.system import tls

_CONNECT_SECONDS = 3.0


class Follower:
    def __init__(self, launch: Launch, node: Node, stop: StopRequest) -> None:
        self.own_addresses: list[str] = []
        """It is the one from which it has reached a chief, if it has."""
        self._launch = launch
        self._number = node.number
        self._node = node
        self._stop = stop
        self._may_lead = bool(launch.job.distribution.min_workers)
        self._is_over = False
        self._gang = Gang()
        self._logs = LogUploader(RunDirectory(launch.job.run_dir), node.local_folder)
        self._reported: tuple[float, object] = (0, None)

    def run(self, grace_seconds: float = math.inf) -> bool:
        """Return True once the launch is over, or False if no chief has been in reach.

        Raises `StoppedError` if this node must go sooner.
        """
        self._node.warm_up()
        try:
            while chief := self._find_chief(grace_seconds):
                if self._serve(chief):
                    chief.connection.detach()  # The chief waits for it to close with this process.
                    return True
                is_frozen = chief.is_open  # Its kernel would take a new connection too.
                chief.close()
                if is_frozen:
                    return False
                self._end_workers()
                time.sleep(HEARTBEAT_SECONDS)
            return self._is_over
        finally:
            self._end_workers()

    def close(self) -> None:
        self._logs.close()

    def _find_chief(self, grace_seconds: float) -> Channel[Message] | None:
        """Return None once the launch or the grace time is over."""
        folder, job = self._launch.folder, self._launch.job
        patience = job.seconds_for_a_node * (job.recovery.max_restarts + 2)
        started, problem = time.monotonic(), "it has not started"
        while time.monotonic() < started + patience:
            point = None
            with contextlib.suppress(StorageError):
                if {files.END, files.STOP} & set(present := self._launch.files()):
                    self._is_over = True
                    return None
                if files.MEETING_POINT in present:
                    point = folder.read_document(files.MEETING_POINT, MeetingPoint)
            self._stop.raise_if_made()
            for host in point.hosts if point else ():
                assert point
                try:
                    return self._connect(host, point)
                except OSError as error:
                    problem = f"{host}, port {point.port}: {error.strerror or error}"
            if time.monotonic() >= started + grace_seconds:
                return None
            time.sleep(0.1 if folder.is_on_disk else 1)
        raise ConvoyError(
            f"node {self._number} could not reach node 0 in {patience:g} s ({problem}); let the "
            "nodes connect to each other on any TCP port, or give node 0 another --host"
        )

    def _connect(self, host: str, point: MeetingPoint) -> Channel[Message]:
        connection = socket.create_connection((host, point.port), _CONNECT_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # This side sends all the time, so the kernel can tell when the chief is out of reach.
        limit = int(2000 * self._launch.job.recovery.node_timeout_seconds)  # It is in milliseconds.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit)
        self.own_addresses = [connection.getsockname()[0]]
        chief = Channel(tls.secured(connection, point.token.encode()), message_parser())
        chief.send(Hello(node=self._number, host=socket.gethostname()))
        return chief

    def _serve(self, chief: Channel[Message]) -> bool:
        """Return True if dismissed, and False if the connection has ended or fallen silent."""
        heard, timeout = time.monotonic(), 2 * self._launch.job.recovery.node_timeout_seconds
        while chief.is_open and not (self._may_lead and time.monotonic() - heard > timeout):
            lines = filter(None, [worker.connection() for worker in self._gang.workers])
            select.select([chief.connection, *lines], [], [], 0.05)
            for message in chief.drain():
                if isinstance(message, Command):
                    return True
                try:
                    self._obey(message, chief)
                except StandbyError as error:
                    chief.send(Failure(message=f"on node {self._number}, {error}"))
                except StorageError as error:
                    chief.send(Failure.of(error))
                heard = time.monotonic()
            self._report(chief)
            self._logs.tick()
        return False

    def _obey(self, message: Message, chief: Channel[Message]) -> None:
        def while_preparing() -> None:
            self._stop.raise_if_made()
            self._report(chief)

        workers = {worker.rank: worker for worker in self._gang.workers}
        match message:
            case Prepare():
                self._end_workers()
                self._node.prepare(while_preparing)
                chief.send(Ready(ports=self._node.ports()))
            case Attempt():
                self._gang.add(self._node.start(message))
            case Relayed(rank=rank, event=event) if rank in workers:
                workers[rank].send(event)
            case Signal(rank=rank, number=number) if rank in workers:
                workers[rank].signal(number)

    def _report(self, chief: Channel[Message]) -> None:
        # Exits first, so that the chief hears a worker's last words before it hears of its end.
        codes = [worker.reap() for worker in self._gang.workers]
        for rank, event in self._gang.receive():
            chief.send(Relayed(rank=rank, event=event))
        now, news = time.monotonic(), (codes, self._stop.cause)
        if now - self._reported[0] > HEARTBEAT_SECONDS or news != self._reported[1]:
            self._reported = now, news
            workers = {
                worker.rank: Vital(pid=worker.pid, stat=worker.stat(), exit_code=worker.exit_code)
                for worker in self._gang.workers
            }
            chief.send(
                Vitals(
                    workers=workers, is_leaving=bool(self._stop.cause), wants_answer=self._may_lead
                )
            )

    def _end_workers(self) -> None:
        self._gang.kill()
        self._gang = Gang()
