"""Follows one attempt, and finds the cause of its end among all that goes wrong with it."""

import signal
import time
from collections.abc import Callable

from tfx_convoy.agent.gang import Gang
from tfx_convoy.agent.network.peers import Peer
from tfx_convoy.agent.recorder import StatusRecorder
from tfx_convoy.agent.stop import StopRequest
from tfx_convoy.agent.watchdog import Clock, Watchdog
from tfx_convoy.agent.workers import Worker
from tfx_convoy.config.placement import Placement
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import InputError
from tfx_convoy.run import rundir
from tfx_convoy.run.events import Command, Event, Failure, Placed, Preempted
from tfx_convoy.system.linux import describe_exit

TICK_SECONDS = 0.05
_LONGEST_TICK_SECONDS = 1.0  # A longer one means that the agent itself was paused.
_ROOT_CAUSE_SECONDS = 2.0
# Each round looks at every node. A round for each message would cost the square of their count.
_REST_SECONDS_PER_NODE = 3e-4


class Watch:
    def __init__(
        self,
        job: JobSpec,
        gang: Gang,
        peers: list[Peer],
        recorder: StatusRecorder,
        stop: StopRequest,
        preemption: StopRequest,
        clock: Clock,
    ) -> None:
        self._job = job
        self._clock = clock
        self._gang = gang
        self._peers = peers
        self._recorder = recorder
        self._stop = stop
        self._preemption = preemption
        ranks = [worker.rank for worker in gang.workers]
        self._watchdog = Watchdog(
            ranks,
            job.recovery,
            lambda rank: gang.workers[rank].stat(),
            is_on_mesh=job.distribution.is_on_mesh,
        )
        self._reports: dict[int, Failure] = {}
        self._placements: dict[int, Placement] = {}

    def until_end(self, tick: Callable[[], None], term: int) -> Failure | None:
        """Return None if no fault ended the attempt."""
        gang = self._gang
        reported_at = None
        told_to_stop = False
        last_tick = self._clock()
        while True:
            time.sleep(_REST_SECONDS_PER_NODE * len(self._peers))
            gang.wait(TICK_SECONDS)
            # Exits first: whatever a worker said before it ended is then sure to be read below.
            exited = [worker for worker in gang.workers if worker.reap() is not None]
            lost = [peer for peer in self._peers if peer.is_lost]
            for rank, event in gang.receive():
                self._observe(rank, event)
            for peer in self._peers:
                if peer.is_leaving:
                    self._preemption.make(f"{peer} got SIGTERM")
            self._recorder.update_workers(gang.workers)
            tick()
            now = self._clock()
            passed, last_tick = min(now - last_tick, _LONGEST_TICK_SECONDS), now
            if any(peer.is_quiet for peer in self._peers):  # That is no worker's fault.
                passed = 0

            if all(worker.phase == "done" for worker in gang.workers):
                gang.dismiss()
                return None
            if failure := self._unannounced_end(exited, lost):
                return failure
            if self._reports:
                reported_at = reported_at or time.monotonic()
                cause = min(self._reports.values(), key=lambda f: (f.collateral, f.restartable))
                if not cause.collateral or time.monotonic() - reported_at > _ROOT_CAUSE_SECONDS:
                    return cause
            elif hang := self._watchdog.check(passed):
                gang.log_stacks(hang.ranks)
                log = rundir.rank_log(self._job.run_dir, term, hang.ranks[0])
                return Failure(message=f"{hang}; the Python stack is in {log}")

            if self._stop.cause or self._preemption.cause:
                if not told_to_stop:
                    gang.tell(Command(kind="stop"))
                    told_to_stop = True
                if self._nothing_to_save():
                    return None

    def _observe(self, rank: int, event: Event) -> None:
        self._watchdog.observe(rank, event)
        self._recorder.record(rank, event)
        match event:
            case Failure():
                self._reports[rank] = event
            case Preempted(was_told=was_told):
                self._preemption.make(
                    f"{'another rank' if was_told else f'rank {rank}'} got SIGTERM"
                )
            case Placed(placement=placement):
                self._placements[rank] = placement
                for other, theirs in self._placements.items():
                    if theirs != placement:
                        raise InputError(
                            f"the nodes differ: rank {other} would train on {theirs}, rank {rank} "
                            f"on {placement}; give every node the same number of GPUs"
                        )

    def _unannounced_end(self, exited: list[Worker], lost: list[Peer]) -> Failure | None:
        for worker in exited:
            if worker.rank not in self._reports:
                assert worker.exit_code is not None
                if worker.exit_code == -signal.SIGTERM:
                    self._preemption.make(f"rank {worker.rank} got SIGTERM")
                return Failure(message=f"rank {worker.rank} {describe_exit(worker.exit_code)}")
        for peer in self._peers:
            if peer.failure:
                return peer.failure
        if lost:
            return Failure(message=f"{lost[0]} has ended, or is out of reach")
        return None

    def _nothing_to_save(self) -> bool:
        recorder = self._recorder
        if recorder.status.step > recorder.saved_step and self._gang.has_trained:
            return False
        return self._gang.workers[0].phase not in ("training", "saving", "done")
