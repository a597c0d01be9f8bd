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
from tfx_convoy.training.epochs import Epochs
from tfx_convoy.training.model.plain_data import Encoded
from tfx_convoy.training.model.user_model import UserModel
from tfx_convoy.training.model.warm_start import warm_start
from tfx_convoy.training.process.agent_client import AgentClient
from tfx_convoy.training.process.hardware import join
from tfx_convoy.training.reduce import mpi
from tfx_convoy.training.step.devices import Strategy
from tfx_convoy.training.step.state import restore_newest_good

_PACKING_THREADS = 4


def work(assignment: Assignment, agent: AgentClient) -> None:
    agent.enter("joining")
    world = mpi.join(assignment) if assignment.job.distribution.strategy == "mpi" else None
    train(assignment, agent, join(assignment, agent.notice, world))
    if world and assignment.has_external_ranks:
        world.leave()
        agent.finish()
        world.exit()


def train(
    assignment: Assignment,
    agent: AgentClient,
    strategy: Strategy,
    build: Callable[[], BaseReplica] | None = None,
) -> None:
    job = assignment.job
    run = RunDirectory(job.run_dir, assignment.term)
    agent.placed(strategy.placement)
    agent.count_exchanges = strategy.count_exchanges
    agent.catch_stop_signals()
    replica = build() if build else Replica(assignment, strategy, agent)

    agent.enter("packing")
    _pack_share(job, run, replica.user_model, strategy, agent)
    replica.wait_for_peers()

    agent.enter("restoring")
    data = {name: PackedSplit(run, name, files) for name, files in job.splits.items() if files}
    examples, recipe = data["train"], job.training
    schedule = Schedule.of(job, examples.records)
    restored, saved_callbacks = _restore(replica, run, assignment)
    step = restored.step if restored else 0
    if step > schedule.last_step:
        raise InputError(overshoot(run, step, schedule.last_step))
    chief = saver = None
    if strategy.is_chief or replica.state.is_spread:
        saver = Checkpointer(replica.state, run, assignment, restored, agent.send)
    if saver and strategy.is_chief:
        folder = f"{assignment.local_folder}/{rundir.TENSORBOARD}"
        profiler = Profiler(folder, job.diagnostics.profile_steps, agent.notice, replica.profiler)
        chief = Chief(Summaries(folder), profiler)
        _check_diagnostics(assignment, step, schedule.last_step, agent)
        agent.send(events.Restored(step=step, last_step=schedule.last_step, kept=saver.kept))

    evaluation = replica.evaluation(data["eval"]) if "eval" in data else None
    epochs = Epochs(replica, schedule, evaluation, chief, saver)
    epochs.begin(saved_callbacks)
    order = DataOrder.for_data(
        examples.records, examples.record_bytes, recipe.global_batch_size, recipe.seed
    )

    def read_from(first_step: int) -> list[Any]:
        pairs = zip(replica.feeds, replica.slots, strict=True)
        return [feed.start(examples, order, first_step, slots) for feed, slots in pairs]

    try:
        final_step = Loop(replica, epochs, read_from, schedule.last_step, chief, saver).run(step)
    except tf.errors.OpError as error:
        raise next((feed.error for feed in replica.feeds if feed.error), error) from None
    if final_step is None:
        agent.send(events.Preempted(was_told=True))
        return

    replica.export(run, saver, final_step, epochs.finish(final_step))


def _check_diagnostics(
    assignment: Assignment, step: int, last_step: int, agent: AgentClient
) -> None:
    for name, steps in assignment.job.diagnostics:
        if steps and steps[0] > last_step:
            raise InputError(f"{name} starts at {steps[0]}, after the last step, {last_step}")
        if steps and steps[1] <= step and assignment.attempt == 1:
            agent.notice(f"{name} has no effect any more: the run is past step {steps[1]}.")


def _restore(
    replica: BaseReplica, run: RunDirectory, assignment: Assignment
) -> tuple[CheckpointId | None, Encoded | None]:
    strategy, notice = replica.strategy, replica.agent.notice
    if assignment.checkpoints:
        return restore_newest_good(replica.state, strategy, run, assignment.checkpoints, notice)
    if assignment.job.base_model and (strategy.is_chief or replica.state.is_spread):
        user_model = replica.user_model
        notice(
            warm_start(
                user_model.model,
                assignment.job,
                user_model.transform_output,
                user_model.vocabulary_rows,
                strategy.whole,
            )
        )
    # The seed makes most initial weights equal already, but not those drawn without it.
    replica.state.take_from_chief(strategy)
    return None, None


def _pack_share(
    job: JobSpec, run: RunDirectory, user_model: UserModel, strategy: Strategy, agent: AgentClient
) -> None:
    def pack(item: tuple[Split, int, DataFile]) -> None:
        split, index, file = item
        if run.pack_manifest(split, index) is None:
            manifest = pack_file(run, split, index, file, user_model.features.check_records)
            agent.send(events.Packed(file=file.url, records=sum(manifest.part_records)))

    items = [(split, *item) for split, files in job.splits.items() for item in enumerate(files)]
    items.sort(key=lambda item: -item[2].size)  # dealt out in turn, the shares are about equal
    cores = len(os.sched_getaffinity(0))
    pool = ThreadPoolExecutor(max(1, min(_PACKING_THREADS, cores)), "convoy_pack")
    try:
        list(pool.map(pack, items[strategy.rank :: strategy.workers]))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
