"""Gives a worker its own devices. It all has to happen before the first TensorFlow op."""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

import tensorflow as tf

from tfx_convoy.config.deployment import ASKED_FOR_GPUS
from tfx_convoy.config.options import split_evenly
from tfx_convoy.config.placement import Placement
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import InputError
from tfx_convoy.run.events import Assignment
from tfx_convoy.system import tpu
from tfx_convoy.training import keras_internals
from tfx_convoy.training.collectives.mpi import World
from tfx_convoy.training.process import cuda


def choose_placement(
    assignment: Assignment, gpus: int, notice: Callable[[str], None], world: World | None = None
) -> Placement:
    job, (_, neighbours) = assignment.job, place_of(assignment, world)
    has_asked = job.cluster.resources.gpus if job.cluster else os.environ.get(ASKED_FOR_GPUS)
    if has_asked and not gpus:
        raise InputError(
            f"the job has asked for GPUs, but no GPU can be used on {socket.gethostname()}; "
            "check the driver, and install tensorflow[and-cuda] or use the gpu or tfx-gpu image"
        )
    if tpu.has_chips():
        notice("This machine's TPU stays idle. It takes jax[tpu] and --strategy tpu.")
    placement = Placement.choose(job.distribution, gpus, job.global_batch_size, notice, neighbours)
    if has_asked and placement.device_type == "CPU":
        raise InputError(
            f"the job has asked for GPUs, but {socket.gethostname()} has {gpus} for {neighbours} "
            "workers; ask for more, or start fewer workers"
        )
    if placement.device_type == "GPU" and job.recipe and not job.distribution.deterministic_ops:
        notice("On GPUs, a resume gives the very same bits only with --deterministic-ops.")
    return placement


def claim_devices(
    assignment: Assignment, notice: Callable[[str], None], world: World | None = None
) -> Placement:
    """CPUs or GPUs."""
    if assignment.job.distribution.deterministic_ops:
        tf.config.experimental.enable_op_determinism()
    cuda.load_cusolver()
    gpus = tf.config.list_physical_devices("GPU")
    if not gpus and cuda.count_gpus():
        notice("TensorFlow cannot use this machine's GPUs; for that, install tensorflow[and-cuda].")
    placement = choose_placement(assignment, len(gpus), notice, world)
    place, _ = place_of(assignment, world)
    on_gpus = placement.device_type == "GPU"
    own = [gpus[device] for device in placement.devices_of(place)] if on_gpus else []
    tf.config.set_visible_devices(own, "GPU")
    for gpu in own:
        tf.config.experimental.set_memory_growth(gpu, True)
    if not on_gpus and placement.devices_per_worker > 1:
        parts = [tf.config.LogicalDeviceConfiguration()] * placement.devices_per_worker
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    return placement


def compiling_as_asked(job: JobSpec, placement: Placement) -> AbstractContextManager[None]:
    """A model that leaves `jit_compile` to Keras is compiled on GPUs, unless --no-xla says not."""
    is_on_gpus = placement.device_type == "GPU" and not placement.mesh
    return keras_internals.auto_jit_only_if(job.distribution.xla and is_on_gpus)


def place_of(assignment: Assignment, world: World | None = None) -> tuple[int, int]:
    """The worker's number among those that share its devices, and how many they are."""
    cluster = assignment.job.cluster
    if cluster and cluster.kind == "slurm":  # which gives each task its own
        return 0, 1
    if world:
        return world.local_rank, world.local_size
    return assignment.neighbours.index(assignment.rank), len(assignment.neighbours)


def pin(place: int, neighbours: int) -> None:
    """Threads that start later inherit it."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) >= neighbours:
        own = split_evenly(len(cores), neighbours)[place]
        os.sched_setaffinity(0, cores[own.start : own.stop])


def switch_threads_sooner() -> None:
    """The reader's thread may hold the interpreter when a sum needs it, by default for 5 ms."""
    sys.setswitchinterval(2e-4)
