"""Runs the split check once for a run, chooses the program, and tells the user what follows."""

from collections.abc import Callable

import keras

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import listed
from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.status import WARNING
from tfx_convoy.training.model.user_model import UserModel
from tfx_convoy.training.reduce.reducer import Reducer, broadcast_bytes
from tfx_convoy.training.split.check import SplitPlan, check_split
from tfx_convoy.training.step.program import Reporter


def plan_split(
    job: JobSpec,
    user_model: UserModel,
    run: RunDirectory,
    replicas: int,
    workers: Reducer,
    reporter: Reporter,
) -> SplitPlan:
    """There is one for the first step, and one after each change that a callback makes to it."""
    if replicas == 1:
        return SplitPlan()
    name, plan = f"{rundir.SPLIT_CHECKS}/{len(user_model.callbacks.changes)}.json", None
    if workers.rank == 0 and not (plan := run.read_document(name, SplitPlan, replaceable=True)):
        size = job.training.global_batch_size
        plan = check_split(user_model, size, evaluates=bool(job.eval_files))
        run.write(name, plan.to_bytes())
    reporter.enter("waiting")
    text = broadcast_bytes(workers, plan.to_bytes() if plan else b"")
    reporter.enter("building")
    return SplitPlan.from_bytes(text, run.url(name))


def choose_per_row(
    user_model: UserModel, plan: SplitPlan, replicas: int, notice: Callable[[str], None]
) -> bool:
    reason = user_model.survey.needs_whole_batch or (plan.gathers and "a layer uses all_gather")
    if replicas == 1:
        return not reason
    if plan.couplings:
        outcome = "that part" if plan.training else "all of it"
        notice(
            f"{WARNING}Splitting the batch would change this model: {'; '.join(plan.couplings)}. "
            f"So each replica computes {outcome} on the whole batch, which gives the model of one "
            "worker, but gains no time there. "
            "To share out the work, let such a layer take the other rows from "
            "tfx_convoy.all_gather, or move that part into the loss."
        )
    elif reason and not plan.training:
        notice(
            f"{WARNING}The step calls no layer on the batch's rows, so there is no work to share "
            "out. The model is that of one worker, and comes no sooner."
        )
    elif reason:
        notice(f"Each worker reads the whole batch and computes its own rows, since {reason}.")
    elif norms := [
        layer.name
        for layer in user_model.survey.layers
        if isinstance(layer, keras.layers.BatchNormalization)
        and layer.trainable
        and not layer.synchronized
    ]:
        notice(
            f"{WARNING}Splitting the batch changes this model: each replica normalizes its own "
            f"rows in {listed(norms)}. For the model of one worker, give each BatchNormalization "
            "synchronized=True."
        )
    return not (reason or plan.couplings)
