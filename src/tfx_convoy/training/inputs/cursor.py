"""A fit's place among the epochs and executions that Keras's own loop would go through."""

import contextlib
import itertools

import tensorflow as tf

from tfx_convoy.training.fit_internals import Bookmark, Execution, FitData


class Cursor:
    def __init__(self, data: FitData) -> None:
        self.epoch = self.batch = 0
        self.calls = 0
        """Those that Keras would have made of its train function in this epoch."""
        self._data, self._epochs = data, data.each_epoch()
        self._execution: Execution | None = None

    def next_epoch(self) -> bool:
        """Tell whether there is one."""
        if found := next(self._epochs, None):
            (self.epoch, self._executions), self._execution, self.calls = found, None, 0
        return bool(found)

    def jump(self, start: Bookmark) -> None:
        """Keras then begins a pass, in which the feed has yet to seek."""
        self._executions.close()
        self._epochs.close()
        self._epochs = self._data.each_epoch(start)
        self.next_epoch()
        self.calls = start.calls

    def execution(self) -> Execution | None:
        """Return the next one of this epoch, until `advance` is called."""
        self._execution = self._execution or next(self._executions, None)
        self.batch = self._execution.batch if self._execution else self.batch
        return self._execution

    def advance(self, steps: int) -> None:
        """Note that so many batches have been read. If none has, the data has ended."""
        assert self._execution
        calls = steps if self._execution.steps == 1 else min(1, steps)
        for _ in itertools.islice(self._executions, max(0, calls - 1)):
            pass
        self.batch = self._execution.batch + calls * self._execution.steps
        self._execution, self.calls = None, self.calls + calls
        if not steps:
            with contextlib.suppress(StopIteration):
                self._executions.throw(tf.errors.OutOfRangeError(None, None, "End of sequence"))

    def end_epoch(self) -> None:
        self._executions.close()

    def close(self) -> None:
        self._epochs.close()
