"""A worker's work on a model_fn module: join, build, pack, restore, train, evaluate, export."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from tfx_convoy.config.spec import DataFile, JobSpec, Split
from tfx_convoy.data.order import DataOrder
from tfx_convoy.data.packed import PackedSplit, pack_file
from tfx_convoy.errors import InputError
from tfx_convoy.run import events, rundir
from tfx_convoy.run.events import Assignment
from tfx_convoy.run.rundir import CheckpointId, RunDirectory
from tfx_convoy.run.schedule import Schedule, overshoot
from tfx_convoy.training.backends.tensorflow.program import BaseReplica, Chief, Replica
from tfx_convoy.training.checkpoint.checkpointer import Checkpointer
from tfx_convoy.training.controller import Loop
from tfx_convoy.training.diagnostics.profiler import Profiler
from tfx_convoy.training.diagnostics.summaries import Summaries
from tfx_convoy.training.epochs import Rounds
from tfx_convoy.training.model.plain_data import Encoded
from tfx_convoy.training.model.user_model import Task
from tfx_convoy.training.model.warm_start import warm_start
from tfx_convoy.training.process.agent_client import Link
from tfx_convoy.training.process.hardware import join
from tfx_convoy.training.reduce import mpi
from tfx_convoy.training.step.devices import Strategy
from tfx_convoy.training.step.state import restore_newest_good

_PACKING_THREADS = 4


def work(assignment: Assignment, link: Link) -> None:
    link.enter("joining")
    world = mpi.join(assignment) if assignment.job.distribution.strategy == "mpi" else None
    train(assignment, link, join(assignment, link.notice, world))
    if world and assignment.has_outside_peers:
        world.leave()
        link.finish()
        world.exit()


def train(
    assignment: Assignment,
    link: Link,
    strategy: Strategy,
    build: Callable[[], BaseReplica] | None = None,
) -> None:
    job = assignment.job
    run = RunDirectory(job.run_dir, assignment.term)
    link.placed(strategy.placement)
    link.count_exchanges = strategy.count_exchanges
    link.catch_stop_signals()
    replica = build() if build else Replica(assignment, strategy, link)

    link.enter("packing")
    _pack_share(job, run, replica.task, strategy, link)
    replica.wait_for_peers()

    link.enter("restoring")
    data = {name: PackedSplit(run, name, files) for name, files in job.splits.items() if files}
    examples, recipe = data["train"], job.training
    schedule = Schedule.of(job, examples.records)
    restored, saved_callbacks = _restore(replica, run, assignment)
    step = restored.step if restored else 0
    if step > schedule.last_step:
        raise InputError(overshoot(run, step, schedule.last_step))
    chief = saver = None
    if strategy.is_chief or replica.state.is_spread:
        saver = Checkpointer(replica.state, run, assignment, restored, link.send)
    if saver and strategy.is_chief:
        folder = f"{assignment.local_folder}/{rundir.TENSORBOARD}"
        profiler = Profiler(folder, job.diagnostics.profile_steps, link.notice, replica.profiler)
        chief = Chief(Summaries(folder), profiler)
        _check_diagnostics(assignment, step, schedule.last_step, link)
        link.send(events.Restored(step=step, last_step=schedule.last_step, kept=saver.kept))

    evaluation = replica.evaluation(data["eval"]) if "eval" in data else None
    rounds = Rounds(replica, schedule, evaluation, chief, saver)
    rounds.begin(saved_callbacks)
    order = DataOrder.for_data(
        examples.records, examples.record_bytes, recipe.global_batch_size, recipe.seed
    )

    def read_from(first_step: int) -> list[Any]:
        pairs = zip(replica.feeds, replica.slots, strict=True)
        return [feed.start(examples, order, first_step, slots) for feed, slots in pairs]

    try:
        final_step = Loop(replica, rounds, read_from, schedule.last_step, chief, saver).run(step)
    except tf.errors.OpError as error:
        raise next((feed.error for feed in replica.feeds if feed.error), error) from None
    if final_step is None:
        link.send(events.Preempted(was_told=True))
        return

    replica.export(run, saver, final_step, rounds.finish(final_step))


def _check_diagnostics(assignment: Assignment, step: int, last_step: int, link: Link) -> None:
    for name, steps in assignment.job.diagnostics:
        if steps and steps[0] > last_step:
            raise InputError(f"{name} starts at {steps[0]}, after the last step, {last_step}")
        if steps and steps[1] <= step and assignment.attempt == 1:
            link.notice(f"{name} has no effect any more: the run is past step {steps[1]}.")


def _restore(
    replica: BaseReplica, run: RunDirectory, assignment: Assignment
) -> tuple[CheckpointId | None, Encoded | None]:
    strategy, notice = replica.strategy, replica.link.notice
    if assignment.checkpoints:
        return restore_newest_good(replica.state, strategy, run, assignment.checkpoints, notice)
    if assignment.job.base_model and (strategy.is_chief or replica.state.is_spread):
        task = replica.task
        notice(
            warm_start(
                task.model,
                assignment.job,
                task.transform_output,
                task.vocabulary_rows,
                strategy.whole,
            )
        )
    # The seed makes most initial weights equal already, but not those drawn without it.
    replica.state.take_from_chief(strategy)
    return None, None


def _pack_share(
    job: JobSpec, run: RunDirectory, task: Task, strategy: Strategy, link: Link
) -> None:
    def pack(item: tuple[Split, int, DataFile]) -> None:
        split, index, file = item
        if run.pack_manifest(split, index) is None:
            manifest = pack_file(run, split, index, file, task.features.check_records)
            link.send(events.Packed(file=file.url, records=sum(manifest.part_records)))

    items = [(split, *item) for split, files in job.splits.items() for item in enumerate(files)]
    items.sort(key=lambda item: -item[2].size)  # dealt out in turn, the shares are about equal
    cores = len(os.sched_getaffinity(0))
    pool = ThreadPoolExecutor(max(1, min(_PACKING_THREADS, cores)), "convoy_pack")
    try:
        list(pool.map(pack, items[strategy.rank :: strategy.workers]))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
