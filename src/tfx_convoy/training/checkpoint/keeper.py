"""Between two calls, has the workers compare their states, and keeps the agreed one in memory."""

import collections
import hashlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfx_convoy.errors import ConvoyError, MismatchError, listed
from tfx_convoy.run.events import Agreed, Assignment
from tfx_convoy.run.status import WARNING
from tfx_convoy.training import keras_internals
from tfx_convoy.training.checkpoint.format import describe
from tfx_convoy.training.checkpoint.memory import VARIABLES, Memory, checksum
from tfx_convoy.training.collectives.reducer import Reducer, broadcast_bytes
from tfx_convoy.training.model import plain_data
from tfx_convoy.training.model.plain_data import Encoded
from tfx_convoy.training.process.agent_client import AgentClient
from tfx_convoy.training.step.state import State

_SHARE = 1 / 50  # of the time, at most
_NEGLIGIBLE_SECONDS = 0.002


class Keeper:
    """Every worker must make the same calls. When it acts depends on timing, and no result does."""

    def __init__(
        self, given: Assignment, state: State, memory: Memory, workers: Reducer, agent: AgentClient
    ) -> None:
        self.interval = 0.0
        """The seconds of training that make up for one `keep`."""
        self._given = given
        self._state = state
        self._memory = memory
        self._workers = workers
        self._agent = agent
        self._is_writer = bool(given.memory) and given.rank == given.neighbours[0]
        self._costs: collections.deque[float] = collections.deque(maxlen=4)
        self._agreed_step = self._due_step = 0
        self._agreed_at = time.monotonic()
        self._described: tuple[Any, bytes] = None, b""
        self._callbacks = b""
        self._drifting: set[int] = set()

    def is_due(self, step: int) -> bool:
        """Also at each step that must have a checkpoint or a digest."""
        return step >= self._due_step or self._is_shown(step)

    @property
    def is_late(self) -> bool:
        """By this worker's clock. The plan is in steps, which hooks or data may have slowed."""
        return time.monotonic() - self._agreed_at > 2 * self.interval

    def next_audited(self, step: int) -> int | None:
        """With shards, the audit has a digest of each of its steps."""
        job = self._given.job
        first, last = job.diagnostics.audit_steps or (0, 0)
        return max(first, step + 1) if job.distribution.shards and step < last else None

    def keep(self, step: int, remembered: Callable[[], Encoded], *, shows: bool = False) -> None:
        """Raises if the states differ. The last agreed one then stays in memory."""
        given, workers = self._given, self._workers
        shows |= self._is_shown(step)
        if not (given.memory or workers.size > 1 or shows):
            return
        started, contents = time.monotonic(), self._contents()
        read = time.monotonic()
        self._make_room(sum(map(len, contents)))
        started += time.monotonic() - read  # that takes long only the first time
        checksums = [*map(self._memory.append if self._is_writer else checksum, contents)]
        del contents  # while one is held, a change to its variable would copy that
        callbacks = plain_data.packed(remembered()) if given.memory and not workers.rank else b""
        cost = time.monotonic() - started
        own = [min([cost, *self._costs]) * 1e6, (started - self._agreed_at) * 1e6]
        own += [callbacks != self._callbacks and not workers.rank]
        costs, times, has_news = self._compare(step, checksums, own).T
        started = time.monotonic()
        if has_news[0]:  # only the chief's callbacks count
            is_for_all = given.job.agents > 1
            self._callbacks = broadcast_bytes(workers, callbacks) if is_for_all else callbacks
        if self._is_writer:
            age = given.term, given.attempt, step
            self._memory.commit(age, self._description(), self._callbacks)
        self._costs.append(cost + time.monotonic() - started)
        self._plan(step, costs.max() / 1e6, times[0] / 1e6)
        if shows:
            self._show(step, checksums)

    def compare(self, step: int) -> None:
        """For a state that is to be saved, and from which no resume could go on."""
        self._compare(step, checksums := [*map(checksum, self._contents())], [])
        self._show(step, checksums)

    def _is_shown(self, step: int) -> bool:
        return self._given.job.checkpoints.is_fixed_at(step) or self.next_audited(step - 1) == step

    def _contents(self) -> list[NDArray[np.uint8]]:
        self._state.devices.gather()
        return [block.values.reshape(-1).view(np.uint8) for block in self._state.blocks()]

    def _make_room(self, size: int) -> None:
        try:
            if self._is_writer:
                self._memory.begin(size)
        except OSError as error:
            self._is_writer = False
            self._agent.notice(
                f"The state is not kept in memory, where it would take {2 * size / 1e6:,.0f} MB: "
                f"{error.strerror or error}. A restart goes back to the last checkpoint."
            )

    def _description(self) -> bytes:
        if self._described[0] is not (variables := self._state.variables):
            self._described = variables, VARIABLES.dump_json(describe(variables))
        return self._described[1]

    def _plan(self, step: int, cost: float, seconds: float) -> None:
        """From numbers that all have, so all come to the same step."""
        self.interval = cost / _SHARE if cost > _NEGLIGIBLE_SECONDS else 0
        steps = step - self._agreed_step if self._due_step else 0
        # A little early, so that a call of that length is not just too short.
        self._due_step = step + max(1, int(0.8 * self.interval * steps / max(seconds, 1e-6)))
        self._agreed_step, self._agreed_at = step, time.monotonic()

    def _show(self, step: int, checksums: list[int]) -> None:
        if self._workers.rank == 0:
            digest = hashlib.sha256(np.array(checksums, "<u4").tobytes()).hexdigest()[:16]
            self._agent.send(Agreed(step=step, digest=digest))

    def _compare(self, step: int, checksums: list[int], figures: list[float]) -> NDArray[np.int64]:
        """Return each worker's `figures`, which travel in the same all-gather."""
        own = np.array(checksums, np.int64)
        own[[index for index in self._drifting if index < len(own)]] = 0
        gathered = self._workers.all_gather(np.array([checksum(own.tobytes()), *figures], np.int64))
        if (gathered[:, 0] != gathered[0, 0]).any():
            self._judge(step, self._workers.all_gather(own))
        return gathered[:, 1:]

    def _judge(self, step: int, checksums: NDArray[np.int64]) -> None:
        state, given = self._state, self._given
        differing = np.flatnonzero((checksums != checksums[0]).any(axis=0)).tolist()
        names = listed(state.variables[index].path for index in differing[:3])
        names += f" and {len(differing) - 3} more" if len(differing) > 3 else ""
        rows = [row.tobytes() for row in checksums]
        ((usual, count),) = collections.Counter(rows).most_common(1)
        odd = [str(rank) for rank, row in enumerate(rows) if row != usual]
        fact = "the workers' states differ"
        if count > len(odd):
            fact = f"the state of rank {' and '.join(odd)} differs from the other workers'"
        fact += f" at step {step}, in {names}"
        if self._agreed_step >= max(1, given.mismatch_step):
            raise MismatchError(fact, step)
        # It is there from the start, or has come again on the way to the same step.
        causes = "noise that has no seed, processors of two kinds, or a faulty machine"
        weights = state.model.trainable_weights
        trained = {id(keras_internals.tf_variable(weight)) for weight in weights}
        if given.job.distribution.shards and any(
            id(state.variables[index].value) in trained for index in differing
        ):
            raise ConvoyError(f"{fact}, and a restart does not mend that; look for {causes}")
        self._drifting |= set(differing)
        self._agent.notice(
            f"{WARNING}The workers do not stay alike: {fact}. Look for {causes}. "
            "Rank 0's values are the ones saved."
        )
