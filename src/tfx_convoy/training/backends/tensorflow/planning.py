"""Checks the split of a model module, chooses its program, and tells the user what follows."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import listed
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.status import WARNING
from tfx_convoy.training.model.survey import run_step
from tfx_convoy.training.model.user_model import UserModel
from tfx_convoy.training.reduce.reducer import Reducer
from tfx_convoy.training.split.check import SplitPlan, StepOn, check_split
from tfx_convoy.training.split.planning import stored_plan, warn_of_unshared_work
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
    model, features, sample = user_model.model, user_model.features, user_model.sample

    def on_sample(step: Callable[[Any], Any], parse: Callable[[Any], Any]) -> StepOn:
        return lambda rows: run_step(
            step, parse(tf.constant([sample[n % len(sample)] for n in range(rows)]))
        )

    def check() -> SplitPlan:
        train = on_sample(model.train_step, features.parse_for_training)
        test = on_sample(model.test_step, features.parse) if job.eval_files else None
        return check_split(model, user_model.survey, job.training.global_batch_size, train, test)

    return stored_plan(run, str(len(user_model.callbacks.changes)), check, workers, reporter)


def choose_per_row(
    user_model: UserModel, plan: SplitPlan, replicas: int, notice: Callable[[str], None]
) -> bool:
    reason = user_model.survey.needs_whole_batch or (plan.gathers and "a layer uses all_gather")
    if replicas == 1:
        return not reason
    if plan.couplings or (reason and not plan.training):
        warn_of_unshared_work(plan, notice)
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
