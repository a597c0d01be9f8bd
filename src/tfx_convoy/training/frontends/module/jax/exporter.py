"""Builds the model again on the TensorFlow backend, gives it the trained weights, and exports it.

It reads an `Order` from its input, and prints events.
"""

import os
import sys
import tempfile
import traceback
from collections.abc import Callable

from tfx_convoy.documents import Record
from tfx_convoy.run import events, rundir
from tfx_convoy.run.rundir import CheckpointId, Metrics, RunDirectory
from tfx_convoy.system import linux
from tfx_convoy.training.checkpoint.format import SavedState
from tfx_convoy.training.checkpoint.restore import check_fits
from tfx_convoy.training.export.saved_model import export, try_export
from tfx_convoy.training.frontends.module.tensorflow.builder import TensorFlowBuilder
from tfx_convoy.training.model.module import blaming_module
from tfx_convoy.training.model.survey import Survey
from tfx_convoy.training.model.user_model import build_user_model
from tfx_convoy.training.process import failures
from tfx_convoy.training.step.state import RunState


class Handover(CheckpointId):
    """The final weights, which averaging or a callback may have changed since the last save."""

    @property
    def folder(self) -> str:
        return f"{rundir.HANDOVER}/term-{self.term}-attempt-{self.attempt}"


class Order(Record):
    assignment: events.Assignment
    weights: Handover | None
    """None to only try the export."""
    metrics: Metrics
    replicas: int


def _export(order: Order, notice: Callable[[str], None]) -> None:
    job = order.assignment.job
    run, rows = RunDirectory(job.run_dir, order.assignment.term), job.training.global_batch_size
    with blaming_module(job.module, "the model cannot be built on TensorFlow, for the export"):
        user_model = build_user_model(
            job, rows // order.replicas, order.replicas, lambda _: None, TensorFlowBuilder()
        )
    if order.weights is None:
        try_export(user_model, job, notice)
        return
    state = RunState(user_model.model, job.training, order.replicas, Survey())
    saved = SavedState(run, order.weights)
    check_fits(saved, state, saved.run)
    for index, variable in enumerate(state.variables):
        variable.assign(saved.values(index))
    export(user_model, run, job, order.weights.step, order.metrics, notice)


def main() -> None:
    linux.die_with_parent(int(sys.argv[1]))
    order = Order.model_validate_json(sys.stdin.buffer.read())
    tempfile.tempdir = order.assignment.scratch_folder
    with open(os.dup(1), "w") as chief:
        os.dup2(2, 1)  # what the module prints belongs in the log

        def send(event: events.Event) -> None:
            print(event.model_dump_json(), file=chief, flush=True)

        try:
            _export(order, lambda text: send(events.Notice(text=text)))
        except Exception as error:
            traceback.print_exc()
            send(failures.describe(error, order.assignment, None))


if __name__ == "__main__":
    main()
