"""Runs the workers of all nodes, and on a fault replaces them all.

An error on one worker poisons the collectives of every other, so recovery means new processes.
"""

import collections
import re
import secrets
import time

from tfx_convoy.agent.gang import Gang
from tfx_convoy.agent.network.messages import Attempt
from tfx_convoy.agent.network.peers import Peer, Peers
from tfx_convoy.agent.node import Node
from tfx_convoy.agent.publisher import Publisher
from tfx_convoy.agent.recorder import StatusRecorder
from tfx_convoy.agent.standby import StandbyError
from tfx_convoy.agent.stop import StopRequest
from tfx_convoy.agent.watch import TICK_SECONDS, Watch
from tfx_convoy.agent.watchdog import Clock
from tfx_convoy.agent.workers import RemoteWorker
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import InputError, StorageError, error_named
from tfx_convoy.run import rundir
from tfx_convoy.run.events import Failure
from tfx_convoy.run.rundir import RunDirectory

_LONGEST_PAUSE_SECONDS = 30
_LATE_SECONDS = 15
_PATIENCE_WITH_CRASHES = 3  # It is a multiple of the patience with exceptions.


def _gist(failure: Failure) -> str:
    """Leave out the rank that came first, and the temporary folder of the attempt."""
    return re.sub(r"rank.\d+|/tmp\w+", "", failure.message)


def _nodes(numbers: list[int]) -> str:
    return f"node{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers))}"


class RestartLoop:
    def __init__(
        self,
        job: JobSpec,
        run: RunDirectory,
        recorder: StatusRecorder,
        publisher: Publisher,
        stop: StopRequest,
        node: Node,
        peers: Peers,
        clock: Clock,
    ) -> None:
        self._job = job
        self._run = run
        self._recorder = recorder
        self._publisher = publisher
        self._stop = stop
        self._node = node
        self._peers = peers
        self._clock = clock
        self._count = self._mismatch_step = 0
        self._has_newcomer = False
        self._excused = collections.Counter[bool]()

    def run(self) -> None:
        """Return once the model is exported; raise if the run stops or fails."""
        status, failure = self._recorder.status, None
        if status.faults_in_a_row:  # An earlier chief of this launch has counted them.
            self._check_patience(Failure(message=status.restart_log[-1].cause))
        while True:
            kept, saved = self._kept_by_run_fn(), status.saved
            # Where a platform replaces what it has preempted, that only interrupts the run.
            goes_on = self._job.cluster and not self._job.has_external_ranks
            preemption = StopRequest() if goes_on else self._stop
            earlier, failure = failure, self._attempt(preemption)
            while failure and failure.is_planned:
                if failure.needs_own_strategy:
                    self._node.allow_own_strategy()
                failure = self._attempt(preemption)
            if failure and not failure.restartable:
                raise failure.as_error()
            self._mismatch_step = (failure and failure.mismatch_step) or self._mismatch_step
            if failure is None and (result := self._run.finished_result(self._job)):
                status.state, status.metrics = "finished", result.metrics
                return
            self._stop.raise_if_made()
            has_kept_more = self._kept_by_run_fn() != kept
            has_saved = status.saved != saved
            if preemption.cause:
                # Or a daemon that ends the largest process could restart the run for ever.
                is_planned = self._peers.is_any_leaving or self._has_newcomer
                if not (is_planned or has_kept_more or has_saved):
                    status.faults_in_a_row += 1
                    self._check_patience(Failure(message=preemption.cause))
                self._recorder.restart(preemption.cause)
                continue
            failure = failure or Failure(message="the exported model went missing")
            if self._job.has_external_ranks:  # MPI cannot be joined a second time
                status.needs_new_ranks = True
                advice = "" if self._job.cluster else "\nLaunch it again to resume."
                raise error_named(failure.error, failure.message + advice)
            faults = status.faults_in_a_row = 1 if has_kept_more else status.faults_in_a_row + 1
            if failure.one_retry and faults > 1 and earlier and _gist(earlier) == _gist(failure):
                raise InputError(f"the same error came twice: {failure.message}")
            self._check_patience(failure)
            if not self._job.recipe and (failure.one_retry or (has_kept_more and not has_saved)):
                self._check_excuses(failure)
            self._recorder.restart(failure.message.splitlines()[0])
            if failure.error == StorageError.__name__:  # An outage needs time, not new processes.
                self._pause(min(2**faults - 2, _LONGEST_PAUSE_SECONDS))

    def _check_patience(self, failure: Failure) -> None:
        if (faults := self._recorder.status.faults_in_a_row) > self._job.recovery.max_restarts:
            raise error_named(
                failure.error,
                f"gave up after {faults - 1} restarts in a row with no new checkpoint "
                f"(see --max-restarts): {failure.message}",
            )

    def _check_excuses(self, failure: Failure) -> None:
        """What a program writes before it fails need not be progress."""
        self._excused[failure.one_retry] += 1
        limit = self._job.recovery.max_restarts * (
            1 if failure.one_retry else _PATIENCE_WITH_CRASHES
        )
        if self._excused[failure.one_retry] > limit:
            raise error_named(
                failure.error,
                f"gave up after {limit} restarts of a program that keeps failing, whatever it "
                f"writes in between (see --max-restarts): {failure.message}",
            )

    def _kept_by_run_fn(self) -> object:
        """A run_fn reports no saves."""
        return self._job.run_fn and self._run.files(rundir.WORK)

    def _attempt(self, preemption: StopRequest) -> Failure | None:
        """Run one gang of workers to its end. None means that no fault ended it."""
        self._count += 1
        gang, self._has_newcomer = Gang(), False

        def tick() -> None:
            self._publisher.tick()
            # In any other phase, a restart would lose work or gain nothing.
            if (peer := self._peers.newcomer()) and gang.workers[0].phase == "training":
                self._has_newcomer = True
                preemption.make(f"{peer} has joined")

        try:
            self._node.prepare(self._idle)
            if notice := self._node.open_ports_notice:
                self._recorder.notice(notice)
            peers = self._gather()
            if isinstance(peers, Failure):
                return peers
            self._start(gang, peers)
            self._recorder.begin_attempt(gang.workers)
            watch = Watch(
                self._job, gang, peers, self._recorder, self._stop, preemption, self._clock
            )
            try:
                return watch.until_end(tick, self._run.term or 0)
            finally:
                gang.kill()
                for rank, event in gang.receive():
                    self._recorder.record(rank, event)
                self._recorder.update_workers(gang.workers)
        except StandbyError as error:
            return Failure(message=str(error))
        except StorageError as error:
            return Failure.of(error)
        finally:
            gang.kill()

    def _pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            self._idle()
            time.sleep(TICK_SECONDS)

    def _idle(self) -> None:
        self._stop.raise_if_made()
        self._publisher.tick()

    def _gather(self) -> list[Peer] | Failure:
        started, limit = time.monotonic(), self._job.seconds_for_a_node

        def tick(absent: list[int]) -> Failure | None:
            self._idle()
            waited = time.monotonic() - started
            who = _nodes(absent)
            if absent and waited > _LATE_SECONDS:
                self._recorder.notice(
                    f"Waiting for {who} to start, and to connect to node {self._node.number}."
                )
            if absent and waited > limit:
                late = f"did not connect within the start-up deadline of {limit:g} s"
                return Failure(message=f"{who} {late}; nodes must reach each other on any TCP port")
            return None

        return self._peers.gather(tick)

    def _start(self, gang: Gang, peers: list[Peer]) -> None:
        assert self._run.term
        own = peers[0].chiefs_address if peers else "127.0.0.1"
        addresses = [f"{own}:{port}" for port in self._node.ports()]
        addresses += [f"{peer.address}:{port}" for peer in peers for port in peer.ports or ()]
        attempt = Attempt(
            term=self._run.term,
            number=self._count,
            nodes=[self._node.number, *(peer.number for peer in peers)],
            addresses=addresses,
            secret=secrets.token_hex(16),
            checkpoints=rundir.oldest_first(
                [*self._recorder.status.saved, *self._run.checkpoints()]
            ),
            seconds_between_faults=self._recorder.seconds_between_faults,
            mismatch_step=self._mismatch_step,
            has_own_strategy=self._node.has_own_strategy,
        )
        if absent := sorted(set(range(self._job.agents)) - set(attempt.nodes)):
            self._recorder.notice(
                f"Going on without {_nodes(absent)}, on {len(addresses)} of the "
                f"{self._job.distribution.workers} workers."
            )
        gang.add(self._node.start(attempt))
        for number, peer in enumerate(peers, 1):
            peer.channel.send(attempt)
            gang.add(RemoteWorker(rank, peer) for rank in self._job.ranks_of(number))
