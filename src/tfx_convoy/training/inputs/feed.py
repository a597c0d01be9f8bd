"""Reads a program's data in rounds of several batches, which the workers make in turns.

They take turns only while they are known to hold the same data. If not, each makes every batch,
and where those differ, the chief's count.

A worker makes whole batches, and an all-to-all deals out their rows. Making only its own rows would
spare that exchange. But a map after `batch` may mix rows, padding depends on all of them, and a
PyDataset makes only whole batches.
"""

import collections
import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfx_convoy.config.options import split_evenly
from tfx_convoy.errors import listed
from tfx_convoy.system import threads
from tfx_convoy.training import graphs
from tfx_convoy.training.collectives.reducer import Reducer
from tfx_convoy.training.inputs.batches import EVERYONE, Arrays, Batches, exchanged, measurer
from tfx_convoy.training.inputs.source import Element, Place, Source, chained, checksum
from tfx_convoy.training.process.agent_client import AgentClient

UNREPEATABLE = (
    "The program's data cannot be repeated, as with noise that has no seed. All workers train on "
    "rank 0's batches, and a resume gets the weights and the optimizer back, but other batches."
)
# A round is long enough to make up for its exchanges, and short enough to wait for.
_ROUND_SECONDS, _ROUND_BYTES, _ROUND_BATCHES = 0.2, 16 << 20, 1024
_ABSENT = -1


class Change(NamedTuple):
    name: str
    can_undo: bool


class Guard(Protocol):
    """Watches the state of the Python that makes batches."""

    has_state: bool
    """Whether an earlier start of the program has found that there is one."""

    def begin(self, *, after_hooks: bool) -> int:
        """Note the state, and return its checksum."""

    def change(self) -> Change | None: ...

    def undo(self) -> None: ...

    def start_over(self) -> NoReturn:
        """Have the program run from its top, and know of the state then."""


class Made(NamedTuple):
    arrays: Arrays
    facts: list[int]
    """They are its checksum, and then its lengths."""


@dataclass
class Round:
    """What one worker has read."""

    asked: int
    place: Place | None
    mark: int
    elements: list[Element] = field(default_factory=list)
    made: dict[int, Made] = field(default_factory=dict)
    change: Change | None = None
    seconds: float = 0.0


class Feed:
    """Keras takes it for a dataset and for its iterator. All workers make the same calls."""

    def __init__(
        self,
        source: Source,
        workers: Reducer,
        agent: AgentClient,
        guard: Guard | None,
        is_sharded: Callable[[], bool],
    ) -> None:
        """`is_sharded` is asked if the first batches differ. If so, a batch is all workers'."""
        self.source, self.place, self.index = source, Place(), 0
        """The place is at or before the index, which counts the batches taken in this pass."""
        self.has_batch_hooks = self.joins = False
        self.has_state = False
        """Whether making a batch changes something of the program's."""
        self.basis: int | None = None
        """It covers the first batch and its making, if all workers define the data alike."""
        self._workers, self._agent, self._guard = workers, agent, guard
        self._is_sharded, self._measure = is_sharded, measurer(source.spec)
        self._in_turns = self._has_ended = False
        self._size, self._rounds, self._after_hooks = 1, 0, True
        self._ready = collections.deque[Batches]()
        self._ahead: Future[Round] | None = None
        self._reader = ThreadPoolExecutor(1, threads.READER)
        self._makers = ThreadPoolExecutor(source.threads, threads.READER)
        if guard and guard.has_state:
            self._stop_sharing("making a batch changes the program's state")
            self.has_state, source.can_seek = True, False
            source.keep_order(None)

    def __iter__(self) -> "Feed":
        self._drop_read_ahead()
        self.source.begin_pass()
        self.index, self._has_ended, self._after_hooks = 0, False, True
        return self

    def __next__(self) -> Any:
        """Keras may look at a first batch, in a pass that it then drops."""
        self.source.mark()
        if element := self.source.read():
            return graphs.shaped_like(self.source.spec, element.make())
        raise StopIteration

    def close(self) -> None:
        self.end_pass()
        self._reader.shutdown()
        self._makers.shutdown()

    @contextlib.contextmanager
    def between_reads(self) -> Iterator[None]:
        """Inside this, none of the program's code runs in the background."""
        if self._ahead and self.source.runs_python:
            with self._agent.reading():
                self._ahead.exception()
        yield

    def end_pass(self) -> Any:
        self._drop_read_ahead()
        return self.source.end_pass()

    def _drop_read_ahead(self) -> None:
        if self._ahead:
            self._ahead.exception()
        self._ahead = None
        self._ready.clear()

    def seek(self, place: Place, index: int) -> None:
        self._drop_read_ahead()
        with self._agent.reading():
            self.source.seek(place, index)
        self.place, self.index, self._has_ended, self._after_hooks = place, index, False, True

    def note_hooks(self) -> None:
        """Call it when an epoch begins."""
        self._after_hooks = True

    def peek(self, wanted: int, left: int | None) -> Batches | None:
        """Return the next ones, or None at the end. No more than `left` are read, if it is given.

        Where reading changes the program's state, only the `wanted` ones are read.
        """
        if self._ready and not self._ready[0].left:
            self._ready.popleft()
        if not (self._ready or self._has_ended):
            is_prompt = self.has_state or (self.has_batch_hooks and self.source.runs_python)
            least = self._workers.size if self._in_turns else 1
            most = min(self._size, max(wanted, least)) if is_prompt else self._size
            with self._agent.reading():
                ahead, self._ahead = self._ahead, None
                own = ahead.result() if ahead else self._read(min(most, max(wanted, left or most)))
                count = self._agree(own)
            rest = self._size if left is None else left - count
            if rest > 0 and self._rounds > 1 and not (is_prompt or self.has_state):
                self._ahead = None if self._has_ended else self._read_ahead(min(self._size, rest))
        return self._ready[0] if self._ready else None

    def _read_ahead(self, count: int) -> Future[Round]:
        return self._reader.submit(self._read, count)

    def advance(self, count: int) -> list[int]:
        """Take so many of those that `peek` has returned, and return their checksums."""
        batches = self._ready[0]
        batches.done, self.index = batches.done + count, self.index + count
        return batches.checksums[batches.done - count : batches.done]

    def _turns(self, count: int) -> list[int]:
        """The first turn moves on with each round, since short rounds leave some with none."""
        size = self._workers.size
        shares = enumerate(split_evenly(count, size), self._rounds)
        return [turn % size for turn, share in shares for _ in share]

    def _read(self, count: int) -> Round:
        source, after_hooks, self._after_hooks = self.source, self._after_hooks, False
        guard = None if self.has_state else self._guard
        mark = source.mark()
        mark ^= guard.begin(after_hooks=after_hooks) if guard else 0
        is_kept = source.can_seek and not self._workers.rank
        own = Round(count, source.place(after_hooks=after_hooks) if is_kept else None, mark)
        started = time.monotonic()
        own.elements = [*itertools.islice(iter(source.read, None), count)]
        self._make(own)
        own.seconds, own.change = time.monotonic() - started, guard.change() if guard else None
        if guard and own.change and own.change.can_undo and not self._is_in_order:
            guard.undo()
        return own

    def _make(self, own: Round) -> None:
        def make(place: int) -> Made:
            tensors = own.elements[place].make()
            arrays = [*map(np.asarray, tensors)]
            self._agent.count_input()
            return Made(arrays, [checksum(tensors), *self._measure(arrays)])

        turns = enumerate(self._turns(len(own.elements)))
        due = [n for n, rank in turns if rank == self._workers.rank or not self._in_turns]
        due = [place for place in due if place not in own.made]
        each = self._makers.map if self.source.is_lazy and self.source.threads > 1 else map
        own.made |= dict(zip(due, each(make, due), strict=True))

    def _wish(self, own: Round) -> int:
        """Return the size that this worker would like the next round to have."""
        size = max(1, sum(x.nbytes for made in own.made.values() for x in made.arrays))
        factor = min(4, _ROUND_BYTES / size, _ROUND_SECONDS / max(own.seconds, 1e-6))
        wished = int(factor * own.asked) if len(own.elements) >= self._size else self._size
        unit = self._workers.size * self.source.threads if self.source.is_lazy else 1
        return max(unit, min(wished, _ROUND_BATCHES) // unit * unit)

    def _agree(self, own: Round) -> int:
        """Make a round's batches ready, and return their number."""
        table = np.full((own.asked, 1 + len(tf.nest.flatten(self.source.spec))), _ABSENT)
        for place, made in own.made.items():
            table[place] = made.facts
        basis = chained(own.mark, *(each.checksum for each in own.elements))
        head = [
            len(own.elements),
            basis,
            (own.change and 2 - own.change.can_undo) or 0,
            self._wish(own),
        ]
        gathered = self._workers.all_gather(np.concatenate([head, table.reshape(-1)]))
        (counts, bases, changes, wishes), tables = gathered[:, :4].T, gathered[:, 4:]
        if changes.any() and not self._keeps_round(own.change, can_undo=changes.max() < 2):
            return self._agree(self._read(1))
        is_alike = (bases == bases[0]).all() and (counts == counts[0]).all()
        if self._in_turns and not is_alike:
            self._stop_sharing("the workers' data is not defined alike")
            self._make(own)
            return self._agree(own)
        count = int(counts[0])
        self._queue(own, tables.reshape(-1, *table.shape)[:, :count])
        if not self._rounds and self._ready:
            self._begin(self._ready[0], basis if is_alike else None)
        self.place, self._has_ended = own.place or Place(), count < own.asked
        self._size, self._rounds = int(wishes.min()), self._rounds + 1
        return count

    @property
    def _is_in_order(self) -> bool:
        """Whether the round has run the program's Python just as Keras would have by now."""
        return not (self._rounds or self.source.reorders)

    def _keeps_round(self, change: Change | None, *, can_undo: bool) -> bool:
        """Making a batch has changed the program's state, so the workers cannot take turns."""
        assert self._guard
        if not (can_undo or self._is_in_order):
            self._guard.start_over()
        self._stop_sharing(f"making a batch changes {change.name if change else 'the program'}")
        self.has_state = True
        self.source.can_seek &= can_undo
        if not self._is_in_order:
            self.source.keep_order(self.index)
        return self._is_in_order

    def _begin(self, first: Batches, basis: int | None) -> None:
        """Every worker has made the first batch, which shows noise that has no seed."""
        source, is_alike = self.source, basis is not None
        if basis is not None and not self.joins:
            self.basis = basis if first.differ else chained(basis, first.checksums[0])
        if source.unshared:
            self._tell(f"it up to its {listed(source.unshared)}, which no rule shares out")
        if source.is_lazy and not (is_alike or first.differ):
            self._stop_sharing("the workers' data is not defined alike")
        self._in_turns = source.is_lazy and is_alike and self._workers.size > 1
        self._in_turns &= not (first.differ or self.has_state)

    def _stop_sharing(self, cause: str) -> None:
        self._in_turns = False
        self._tell(f"it, since {cause}")

    def _tell(self, what: str) -> None:
        if self._workers.size > 1 and not self._workers.rank:
            self._agent.notice(
                f"The input is slower than it could be: each worker makes all of {what}."
            )

    def _queue(self, own: Round, tables: NDArray[Any]) -> None:
        """`tables` has each worker's facts of each batch."""
        places = np.arange(tables.shape[1])
        differ = (tables[..., 0] != tables[0, :, 0]).any(0) & (not self._in_turns)
        owners = (
            self._turns(len(places)) if self._in_turns else np.where(differ, 0, EVERYONE).tolist()
        )
        facts = tables[np.maximum(owners, 0, dtype=int, casting="unsafe"), places].tolist()
        made = [own.made[n].arrays if n in own.made else None for n in places.tolist()]
        self.joins = self.joins or (not self._rounds and differ.any() and self._is_sharded())
        spec = (
            tf.nest.map_structure(_of_any_size, self.source.spec)
            if self.joins
            else self.source.spec
        )
        for place in np.flatnonzero(differ) if self.joins else ():
            made[place] = arrays = self._joined(made[place] or [])
            facts[place][1:], owners[place], differ[place] = self._measure(arrays), EVERYONE, False
        kinds = [(tuple(each[1:]), odd) for each, odd in zip(facts, differ.tolist(), strict=True)]
        for (lengths, odd), alike in itertools.groupby(places.tolist(), kinds.__getitem__):
            first, *rest = alike
            some = slice(first, first + 1 + len(rest))
            checksums = [each[0] for each in facts[some]]
            self._ready.append(Batches(spec, lengths, checksums, owners[some], made[some], odd))

    def _joined(self, own: Arrays) -> Arrays:
        parts = filter(None, exchanged(self._workers, [own] * self._workers.size))
        batches = [graphs.shaped_like(self.source.spec, map(tf.constant, each)) for each in parts]
        whole = tf.nest.map_structure(
            lambda *x: None if x[0] is None else tf.concat(x, 0), *batches
        )
        return [*map(np.asarray, graphs.tensors_in(whole))]


def _of_any_size(spec: Any) -> Any:
    is_dense = isinstance(spec, tf.TensorSpec) and spec.shape.rank
    return tf.TensorSpec([None, *spec.shape[1:]], spec.dtype) if is_dense else spec
