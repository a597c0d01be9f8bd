"""One worker's life: join, build, pack, restore, train, evaluate, export."""

import contextlib
import os
import socket
import traceback
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from tfx_convoy.core import events, linux, rundir
from tfx_convoy.core.errors import ConvoyError, InputError
from tfx_convoy.core.events import Assignment, Failure
from tfx_convoy.core.rundir import CheckpointId, RunDirectory
from tfx_convoy.core.schedule import Schedule, overshoot
from tfx_convoy.core.spec import DataFile, JobSpec, Split
from tfx_convoy.training.checkpointer import Checkpointer
from tfx_convoy.training.data.feed import record_batches
from tfx_convoy.training.data.order import DataOrder
from tfx_convoy.training.data.packed import PackedSplit, pack_file
from tfx_convoy.training.evaluation import Evaluation
from tfx_convoy.training.export import export
from tfx_convoy.training.link import Link
from tfx_convoy.training.loop import Loop
from tfx_convoy.training.plain_data import Encoded
from tfx_convoy.training.replica import Chief, Replica
from tfx_convoy.training.rounds import Rounds
from tfx_convoy.training.state import restore_newest_good
from tfx_convoy.training.strategy import Strategy, join
from tfx_convoy.training.summaries import Summaries
from tfx_convoy.training.task import Task
from tfx_convoy.training.warm_start import warm_start

_PACKING_THREADS = 4
_PEER_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)


def main(connection: socket.socket, agent_pid: int) -> int:
    channel = events.Channel(connection)
    received: list[events.Event] | None = []
    while received == []:
        received = channel.receive()
    if received is None:
        return 1
    assignment, *commands = received
    assert isinstance(assignment, Assignment)
    linux.die_with_parent(agent_pid)
    link = Link(channel, assignment.job.module.paths, commands)
    try:
        _work(assignment, link)
    except Exception as error:
        link.send(_failure(error, assignment))
        with contextlib.suppress(OSError):
            traceback.print_exc()
        return 1
    link.enter("done")
    link.may_leave.wait()
    return 0


def _work(assignment: Assignment, link: Link) -> None:
    job = assignment.job
    run = RunDirectory(job.run_dir, assignment.term)
    link.enter("joining")
    strategy = join(assignment, link.notice)
    link.count_exchanges = strategy.count_exchanges
    link.catch_stop_signals()
    replica = Replica(assignment, strategy, link)

    link.enter("packing")
    _pack_share(job, run, replica.task, strategy, link)
    replica.wait_for_peers()

    link.enter("restoring")
    data = {name: PackedSplit(run, name, files) for name, files in job.splits.items() if files}
    train, recipe = data["train"], job.recipe
    schedule = Schedule.of(job, train.records)
    restored, saved_callbacks = _restore(replica, run, assignment)
    step = restored.step if restored else 0
    if step > schedule.last_step:
        raise InputError(overshoot(run, step, schedule.last_step))
    chief = None
    if strategy.is_chief:
        checkpointer = Checkpointer(replica.state, run, assignment, restored, link.send)
        chief = Chief(checkpointer, Summaries(f"{assignment.local_folder}/{rundir.TENSORBOARD}"))
        link.send(events.Restored(step=step, last_step=schedule.last_step, kept=checkpointer.kept))

    evaluation = None
    if "eval" in data:
        evaluation = Evaluation(job, replica.task, replica.objective, strategy, link, data["eval"])
    rounds = Rounds(replica, schedule, evaluation, chief)
    rounds.begin(saved_callbacks)
    order = DataOrder.for_data(
        train.records, train.record_bytes, recipe.global_batch_size, recipe.seed
    )
    iterator = replica.feed.start(record_batches(train, order, step, replica.slots))
    try:
        final_step = Loop(replica, rounds, iterator, schedule.last_step, chief).run(step)
    except tf.errors.OpError as error:
        raise replica.feed.error or error from None
    if final_step is None:
        return

    metrics = rounds.finish(final_step)
    if chief:
        link.enter("exporting")
        replica.seeds.set_for(final_step)
        export(replica.task, run, assignment, final_step, metrics, link.notice)


def _restore(
    replica: Replica, run: RunDirectory, assignment: Assignment
) -> tuple[CheckpointId | None, Encoded | None]:
    strategy, notice = replica.strategy, replica.link.notice
    if assignment.checkpoints:
        return restore_newest_good(replica.state, strategy, run, assignment.checkpoints, notice)
    if assignment.job.base_model and strategy.is_chief:
        notice(warm_start(replica.task.model, assignment.job, assignment.scratch_folder))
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
    cores = len(os.sched_getaffinity(0)) // strategy.replicas
    pool = ThreadPoolExecutor(max(1, min(_PACKING_THREADS, cores)), "convoy_pack")
    try:
        list(pool.map(pack, items[strategy.rank :: strategy.replicas]))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _failure(error: Exception, assignment: Assignment) -> Failure:
    if isinstance(error, ConvoyError):
        return Failure.of(error)
    who = f"rank {assignment.rank}"
    log = (
        f"{assignment.job.run_dir}/{rundir.LOGS}/term-{assignment.term}-rank-{assignment.rank}.log"
    )
    if not isinstance(error, tf.errors.OpError):
        return Failure(message=f"{who} raised {type(error).__name__}: {error}; see {log}")
    # TensorFlow puts a stack of the op's creation before the cause, and node names after it.
    cause = error.message.partition("\n\t [[")[0].strip().rpartition("\n")[2].strip()
    if isinstance(error, _PEER_ERRORS) or "Collective ops is aborted" in error.message:
        return Failure(message=f"{who} lost contact with a peer; see {log}", collateral=True)
    if isinstance(error, tf.errors.InvalidArgumentError):
        return Failure.of(InputError(f"the model cannot run on this data: {cause}; see {log}"))
    return Failure(message=f"{who} raised {type(error).__name__}: {cause}; see {log}")
