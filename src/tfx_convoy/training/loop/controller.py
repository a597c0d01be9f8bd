"""The one training loop, which every worker runs. Start reading here.

A front end turns a model module, or a program's call of `fit`, into a `Task`. Then:

1. The task reads batches: packed records by their numbers, or what the program has given to `fit`.
2. Its `Step` is the model's own `train_step`, which the partitioner has rewritten for one replica.
   One call runs many steps, and the workers exchange their gradients inside it.
3. Between calls, `Hooks` runs the callbacks.
4. Then the `Saver` has the workers compare their states, and leaves a copy with the agent. Now and
   then it makes another, and writes it in the background.

A checkpoint holds the state before its step's epoch has ended. So a resume there ends that epoch
again, and reaches the same decisions.
"""

import time
from typing import Any

from tfx_convoy.run import events
from tfx_convoy.training.loop.task import Task
from tfx_convoy.training.model.callbacks import TRAIN_BATCH_HOOKS
from tfx_convoy.training.process.agent_client import AgentClient
from tfx_convoy.training.step.runner import StepsResult

# How steps are grouped into calls depends on timing, and has no effect on the result.
_CALL_SECONDS = 0.2
LONGEST_CALL_SECONDS = 5.0
"""A large state is kept less often, but a wish to stop must not wait for longer than this."""


class Controller:
    """All workers make the same calls in the same order, since many of them are exchanges."""

    def __init__(self, task: Task, agent: AgentClient) -> None:
        self.logs: dict[str, Any] = {}
        """Those of the last epoch that has ended."""
        self._task, self._hooks, self._agent = task, task.hooks, agent
        self._model = task.hooks.state.model
        self._call_length, self._report_at = 1, 0.0
        self._unreported: list[tuple[StepsResult, int, float]] = []
        """Each call's result, steps and seconds."""

    def train_from(self, step: int, *, is_resuming: bool) -> tuple[int, bool]:
        """Return the step reached, and whether training has ended. If not, that step is saved."""
        task, may_stop = self._task, is_resuming
        if not (is_resuming or self._begin_epoch(step, is_first=True)):
            return step, True
        while True:
            # As in `fit`, a callback's wish to stop counts only after a step.
            if (may_stop and self._model.stop_training) or task.has_ended_epoch(step):
                self._report()
                self.logs = task.end_epoch(step)
                self._hooks.call("on_epoch_end", task.epoch, self.logs)
                if self._model.stop_training or not self._begin_epoch(step, is_first=False):
                    return step, True
                may_stop = False
                continue
            self._hooks.call("on_train_batch_begin", task.batch, {})
            result = self._run_steps(step)
            if result.step == step:  # The data has ended.
                continue
            step, may_stop = result.step, True
            if self._hooks.watchers or self._hooks.uses("on_train_batch_end"):
                self._hooks.call("on_train_batch_end", task.batch - 1, task.logs())
            self._keep(result)
            if result.stop and not task.is_last(step):
                return step, False

    def _begin_epoch(self, step: int, *, is_first: bool) -> bool:
        if has_epoch := self._task.begin_epoch(step):
            self._hooks.call("on_epoch_begin", self._task.epoch, {}, before_first_step=is_first)
            if self._task.monitor:
                self._task.monitor.restart_clock()
        return has_epoch

    def _run_steps(self, step: int) -> StepsResult:
        """Make one call, up to the next step at which something is due."""
        task, agent, monitor = self._task, self._agent, self._task.monitor
        chosen = int(self._model.steps_per_execution or 1)
        length = chosen if chosen > 1 else self._call_length
        is_single = self._hooks.uses(*TRAIN_BATCH_HOOKS) or self._model.stop_training
        pauses = [step + (1 if is_single else length)]
        pauses += [task.saver.next_pause(step)] if task.saver else []
        pauses += [monitor.profiler.before(step)] if monitor else []
        if self._report_at and agent.phase in ("waiting", "evaluating"):
            agent.enter("training")  # The first call of all counts as start-up.
        started = time.monotonic()
        result = task.run(step, min(pauses), stop=agent.stop_requested.is_set())
        seconds, steps = time.monotonic() - started, result.step - step
        agent.enter("training")
        if not steps:
            return result
        if monitor:
            monitor.profiler.after(result.step)
        self._unreported.append((result, steps, seconds))
        # Calls of one step may come a thousand times a second, which is too often to tell of.
        if not is_single or result.has_compiled or time.monotonic() > self._report_at:
            self._report()
        if not result.has_compiled:
            keeper = task.saver and task.saver.keeper
            wanted = max(_CALL_SECONDS, min(keeper.interval if keeper else 0, LONGEST_CALL_SECONDS))
            self._call_length = max(1, min(int(wanted * steps / seconds), 4 * length))
        return result

    def _report(self) -> None:
        calls, self._unreported = self._unreported, []
        self._report_at = time.monotonic() + _CALL_SECONDS
        if calls and (monitor := self._task.monitor):
            last, steps = calls[-1][0], sum(count for _, count, _ in calls)
            loss = sum(result.mean_loss * count for result, count, _ in calls) / steps
            monitor.trained(last.step, steps, loss, self._task.learning_rate, last.rows)
        spent = events.StepSeconds()
        for result, _, seconds in (call for call in calls if not call[0].has_compiled):
            spent.input += result.input_seconds
            spent.exchange += result.exchange_seconds
            spent.compute += max(0, seconds - result.input_seconds - result.exchange_seconds)
        if spent.total:
            self._agent.send(events.Timed(spent=spent))

    def _keep(self, result: StepsResult) -> None:
        task, step = self._task, result.step
        is_leaving = result.stop or task.is_last(step)
        must_save = is_leaving or task.must_save(step)
        if (saver := task.saver) and saver.is_save_due(
            step, task.remembered, must_keep=result.must_keep, must_save=must_save
        ):
            self._report()
            saver.save(step, task.remembered())
            task.note_save(step)
            if is_leaving:
                saver.wait()
            else:
                self._agent.enter("training")
