"""The one policy for when the state is compared, kept in memory, and saved."""

import sys
from collections.abc import Callable

import numpy as np

from tfx_convoy.run.events import Assignment
from tfx_convoy.run.rundir import CheckpointId, RunDirectory
from tfx_convoy.storage.permissions import PUBLIC
from tfx_convoy.training.checkpoint.checkpointer import Checkpointer
from tfx_convoy.training.checkpoint.keeper import Keeper
from tfx_convoy.training.checkpoint.memory import Memory
from tfx_convoy.training.collectives.reducer import Reducer
from tfx_convoy.training.model.plain_data import Encoded
from tfx_convoy.training.process.agent_client import AgentClient
from tfx_convoy.training.step.state import State


class Saver:
    """Every worker must make one once the state is restored, and make the same calls."""

    def __init__(
        self,
        given: Assignment,
        state: State,
        memory: Memory,
        workers: Reducer,
        agent: AgentClient,
        restored: CheckpointId | None,
        mode: int = PUBLIC,
    ) -> None:
        self._options, self._state = given.job.checkpoints, state
        self._workers, self._agent = workers, agent
        self.keeper = Keeper(given, state, memory, workers, agent)
        self.checkpointer: Checkpointer | None = None
        """The chief has one, and with sharded variables every worker."""
        if workers.rank == 0 or state.is_sharded:
            self.checkpointer = Checkpointer(
                state,
                RunDirectory(given.job.run_dir, given.term).with_mode(mode),
                self._options,
                agent.send,
                attempt=given.attempt,
                restored=restored,
                rank=workers.rank,
                writers=workers.size if state.is_sharded else 1,
                seconds_between_faults=given.seconds_between_faults,
            )

    @property
    def is_late(self) -> bool:
        return self.keeper.is_late

    def next_pause(self, step: int) -> int:
        """Return the next step that must have a checkpoint or a digest."""
        audited = self.keeper.next_audited(step)
        return min(self._options.next_fixed(step) or sys.maxsize, audited or sys.maxsize)

    def is_save_due(
        self, step: int, remembered: Callable[[], Encoded], *, must_keep: bool, must_save: bool
    ) -> bool:
        """Keep the state if that is due, since only one on which all have agreed may be saved."""
        if not (must_save or must_keep or self.keeper.is_due(step)):
            return False
        self.keeper.keep(step, remembered, shows=must_save)
        if not self.checkpointer:
            return False
        is_due = self.checkpointer.is_due(step)
        if self._state.is_sharded:  # All save together, and their clocks differ.
            is_due = bool(self._workers.broadcast(np.array(is_due)))
        return is_due or must_save

    def save(self, step: int, remembered: Encoded) -> None:
        """Return as soon as the state is copied."""
        if self.checkpointer:
            self._agent.enter("saving")
            self._state.devices.gather()
            self.checkpointer.save(step, remembered)

    def wait(self) -> None:
        if self.checkpointer:
            self._agent.enter("saving")
            self.checkpointer.wait()
