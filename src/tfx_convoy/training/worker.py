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
from tfx_convoy.core.rundir import Metrics, RunDirectory
from tfx_convoy.core.spec import DataFile, JobSpec, Split
from tfx_convoy.training import loop, state
from tfx_convoy.training.checkpointer import Checkpointer
from tfx_convoy.training.data.feed import Feed, record_batches
from tfx_convoy.training.data.order import DataOrder
from tfx_convoy.training.data.packed import PackedSplit, pack_file
from tfx_convoy.training.evaluation import evaluate
from tfx_convoy.training.export import export
from tfx_convoy.training.link import Link
from tfx_convoy.training.module import blaming_module
from tfx_convoy.training.objective import Objective
from tfx_convoy.training.seeds import Seeds
from tfx_convoy.training.step import TrainStep
from tfx_convoy.training.strategy import Strategy, join
from tfx_convoy.training.summaries import Summaries
from tfx_convoy.training.task import Task, build_task

_PACKING_THREADS = 4
_PEER_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)
_OFFLINE_NOTE = (
    "Local workers run in a private network; to let the module download, "
    "pass --no-private-network, or Distribution(private_network=False)."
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
    job, rank = assignment.job, assignment.rank
    batch_size, slots = job.recipe.global_batch_size, job.replica_slots[rank]
    run = RunDirectory(job.run_dir, assignment.term)

    link.enter("joining")
    strategy = join(assignment, link.notice)
    link.count_exchanges = strategy.count_exchanges
    link.catch_stop_signals()

    link.enter("building")
    note = _OFFLINE_NOTE if assignment.private_network else ""
    with blaming_module(job.module, "the model cannot train on this data", note):
        task = build_task(job, rank, link.notice)
        model = task.model
        objective = Objective(model, strategy, len(slots), batch_size)
        seeds = Seeds(model, job.recipe.seed, rank)
        feed = Feed(task.features.parse, len(slots))
        train_step = TrainStep(model, objective, seeds, strategy, feed.batch_spec, link.notice)
    _wait_for_peers(strategy, link)

    link.enter("packing")
    _pack_share(job, run, task, strategy, link)
    _wait_for_peers(strategy, link)

    link.enter("restoring")
    data = {name: PackedSplit(run, name, files) for name, files in job.splits.items() if files}
    restored = None
    if assignment.checkpoints:
        restored = state.restore_newest_good(
            model, strategy, run, assignment.checkpoints, link.notice
        )
    else:
        state.start_from_chief(model, strategy)
    step = restored.step if restored else 0
    chief = None
    if strategy.is_chief:
        chief = loop.Chief(
            Checkpointer(model, run, assignment, restored, link.send),
            Summaries(f"{assignment.local_folder}/{rundir.TENSORBOARD}"),
        )
        link.send(events.Restored(step=step, kept=chief.checkpointer.kept))

    train_data = data["train"]
    order = DataOrder.for_data(
        train_data.records, train_data.record_bytes, batch_size, job.recipe.seed
    )
    iterator = feed.start(record_batches(train_data, order, step, slots))
    try:
        finished = loop.train(job, model, train_step, iterator, step, link, chief)
    except tf.errors.OpError as error:
        raise feed.error or error from None
    if not finished:
        return
    # A peer that failed in evaluation would otherwise end the chief's last save.
    _wait_for_peers(strategy, link)

    # After the last save, so that more steps later go on from the weights that were trained.
    model.optimizer.finalize_variable_values(model.trainable_weights)
    seeds.set_for(job.steps)
    metrics: Metrics = {}
    if eval_data := data.get("eval"):
        rows = min(eval_data.records, (job.eval_steps or eval_data.records) * batch_size)
        metrics = evaluate(
            task, objective, strategy, link, eval_data, rows=rows, batch_size=len(slots)
        )
    if chief:
        link.enter("exporting")
        link.send(events.Evaluated(metrics=metrics))
        chief.summaries.write("validation", job.steps, metrics)
        seeds.set_for(job.steps)
        export(task, run, assignment, metrics)


def _wait_for_peers(strategy: Strategy, link: Link) -> None:
    link.enter("waiting")
    strategy.barrier()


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
