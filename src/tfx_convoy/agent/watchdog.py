"""Tells a hang from slow work, and names the rank that causes it."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tfx_convoy.config.options import Recovery
from tfx_convoy.run import events
from tfx_convoy.system.linux import ProcessStat, process_stat

# Below the time after which TensorFlow gives up on a silent peer, without saying which.
_FROZEN_SECONDS = 5.0
_STEPS_OF_PATIENCE = 10
_IDLE_TICKS = 0.1 * os.sysconf("SC_CLK_TCK")  # Heartbeats and health checks use fewer in a second.
# In any other phase a worker may rightly take as long as its model or data demands.
_PACED_PHASES = ("training", "evaluating", "waiting", "done")

Clock = Callable[[], float]
"""It is seconds since any fixed moment."""


class Hang(NamedTuple):
    ranks: list[int]
    problem: str

    def __str__(self) -> str:
        names = ", ".join(map(str, self.ranks))
        return f"rank{'s' if len(self.ranks) > 1 else ''} {names} {self.problem}"


@dataclass
class _Watched:
    rank: int
    pid: int
    phase: events.Phase = "starting"
    beat: events.Heartbeat = field(
        default_factory=lambda: events.Heartbeat(
            exchanges=0, batches=0, stacks=0, in_user_code=False
        )
    )
    cpu_ticks: int = -1
    # Seconds since the last:
    silent: float = 0  # It counts from the last sign of life.
    still: float = 0  # It counts from the last change of stack.
    in_phase: float = 0  # It counts from the last change of phase.
    ticks_while_still: int = 0
    exchanges_before_phase: int = 0

    @property
    def has_exchanged(self) -> bool:
        """Tell whether it has entered an exchange in this phase."""
        return self.beat.exchanges > self.exchanges_before_phase


class Watchdog:
    """Time passes only through `check`, so a suspended machine does not look like a hang."""

    def __init__(
        self,
        pids: list[int],
        recovery: Recovery,
        stat: Callable[[int], ProcessStat | None] = process_stat,
        *,
        is_on_mesh: bool = False,
    ) -> None:
        """On a mesh, a step counts as an exchange before it is compiled."""
        self._is_on_mesh = is_on_mesh
        self._workers = [_Watched(rank, pid) for rank, pid in enumerate(pids)]
        self._recovery = recovery
        self._stat = stat
        self._stalled, self._input_idle = 0.0, math.inf
        self._step_seconds = 0.0

    def observe(self, rank: int, event: events.Event) -> None:
        worker = self._workers[rank]
        worker.silent = 0
        match event:
            case events.Heartbeat():
                if (event.exchanges, event.batches) != (worker.beat.exchanges, worker.beat.batches):
                    self._stalled = worker.still = 0
                if event.is_input_busy:
                    self._input_idle = 0
                if event.is_input_busy and not event.in_user_code:
                    # This is so while tf.data fills a buffer.
                    self._stalled = worker.still = 0
                if event.stacks != worker.beat.stacks:
                    worker.still = 0
                worker.beat = event
            case events.PhaseChanged(phase=phase):
                worker.phase, worker.exchanges_before_phase = phase, worker.beat.exchanges
                self._stalled = worker.still = worker.in_phase = 0
            case events.Progress(steps=steps, seconds=seconds):
                self._step_seconds = seconds / steps

    def check(self, seconds_passed: float) -> Hang | None:
        self._stalled += seconds_passed
        self._input_idle += seconds_passed
        for worker in self._workers:
            if not worker.still:
                worker.ticks_while_still = 0
            worker.silent += seconds_passed
            worker.still += seconds_passed
            worker.in_phase += seconds_passed
            # A long call that holds the interpreter's lock stops heartbeats, but not the CPU.
            stat = self._stat(worker.pid)
            if stat and (stat.cpu_ticks != worker.cpu_ticks or stat.state == "D"):
                worker.ticks_while_still += stat.cpu_ticks - max(0, worker.cpu_ticks)
                worker.cpu_ticks, worker.silent = stat.cpu_ticks, 0
            # MPI holds that lock while it sleeps until the last rank has arrived.
            elif stat and stat.state == "S" and worker.phase == "joining":
                worker.silent = 0
        hang = self._frozen() or self._late() or self._stuck() or self._stall() or self._idle()
        return hang or self._unanswered_exchange()

    @property
    def _silence_limit(self) -> float:
        return min(_FROZEN_SECONDS, max(1, self._recovery.hang_timeout_seconds))

    def _frozen(self) -> Hang | None:
        limit = self._silence_limit
        ranks = [w.rank for w in self._workers if w.silent > limit]
        return Hang(ranks, f"froze: no sign of life for {limit:g} s") if ranks else None

    def _late(self) -> Hang | None:
        limit = self._recovery.startup_timeout_seconds
        problem = f"did not arrive within the start-up deadline of {limit:g} s"
        for meeting, before in (("joining", ("starting",)), ("waiting", ("joining", "building"))):
            if any(w.phase == meeting and w.in_phase > limit for w in self._workers):
                ranks = [w.rank for w in self._workers if w.phase in before]
                if meeting == "joining" and not ranks:
                    ranks = [w.rank for w in self._workers if w.phase == "joining"]
                if ranks:
                    return Hang(ranks, problem)
        return None

    def _stuck(self) -> Hang | None:
        for worker in self._workers:
            # While compiling, tracing is over, so the module's code can only be running in a step.
            in_a_step = worker.phase == "compiling"
            limit = self._step_limit if in_a_step else self._recovery.startup_timeout_seconds
            slow_phase = worker.phase not in (*_PACED_PHASES, "running")
            if slow_phase and worker.beat.in_user_code and worker.still > limit:
                where = f"on one line of the model module for {limit:.0f} s while {worker.phase}"
                return Hang([worker.rank], f"hung: {where}")
        return None

    @property
    def _step_limit(self) -> float:
        return max(self._recovery.hang_timeout_seconds, _STEPS_OF_PATIENCE * self._step_seconds)

    def _idle(self) -> Hang | None:
        """Outside fit a program hangs if no worker moves on or uses the processor."""
        limit = self._recovery.hang_timeout_seconds
        busy = [w for w in self._workers if w.phase not in ("waiting", "done")]
        for worker in busy:
            if worker.phase == "running" and worker.ticks_while_still > _IDLE_TICKS * limit:
                worker.still = 0
        if not busy or any(w.phase != "running" or w.still <= limit for w in busy):
            return None
        return Hang(
            [w.rank for w in busy], f"hung: idle on one line of the program for {limit:g} s"
        )

    def _stall(self) -> Hang | None:
        limit = self._step_limit
        if self._stalled <= limit or any(w.phase not in _PACED_PHASES for w in self._workers):
            return None
        # A frozen worker stalls the run too, and both limits can be reached at about one moment.
        if any(w.silent > self._silence_limit / 2 for w in self._workers):
            return None
        problem = f"hung: no progress for {limit:.0f} s"
        if self._input_idle <= limit:
            # A generator that runs and yields nothing may be filling a buffer, or caught in a loop.
            if self._stalled <= (limit := self._recovery.startup_timeout_seconds):
                return None
            problem = f"hung: the data gave no batch for {limit:.0f} s (see --startup-timeout)"
        behind = self._behind()
        culprits = [w for w in behind if w.beat.in_user_code] or behind
        return Hang([w.rank for w in culprits], problem)

    def _behind(self) -> list[_Watched]:
        """The others have entered an exchange that these have not reached."""
        fewest = min(w.beat.exchanges for w in self._workers)
        return [w for w in self._workers if w.beat.exchanges == fewest]

    def _unanswered_exchange(self) -> Hang | None:
        """Building and compiling may take any time, but an exchange must end."""
        unpaced, behind = [w for w in self._workers if w.phase not in _PACED_PHASES], self._behind()
        entered = [w for w in unpaced if w.has_exchanged]
        is_in_first_step = entered and all(w.phase == "compiling" for w in unpaced)
        is_idle = all(w.ticks_while_still <= _IDLE_TICKS * w.still for w in behind)
        # NCCL and MPI spin while they wait, so a busy worker has to be given longer.
        may_spin = is_in_first_step and entered == unpaced and not self._is_on_mesh
        if is_in_first_step and is_idle:
            limit = self._step_limit
        elif behind == self._workers and (may_spin or all(w.beat.in_exchange for w in behind)):
            limit = max(self._step_limit, self._recovery.startup_timeout_seconds)
        else:
            return None
        if not unpaced or min(self._stalled, *(w.still for w in behind)) <= limit:
            return None
        problem = f"hung: an exchange has not ended for {limit:.0f} s while {unpaced[0].phase}"
        return Hang([w.rank for w in behind], f"{problem}; check the network between the workers")
