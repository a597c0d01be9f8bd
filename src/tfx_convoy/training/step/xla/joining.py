"""Starts JAX on a worker's CPUs, GPUs or TPU chips, and joins the workers' processes."""

import math
import os
from collections.abc import Callable

import jax
import tensorflow as tf

from tfx_convoy.config.placement import Placement
from tfx_convoy.errors import InputError
from tfx_convoy.run.events import Assignment
from tfx_convoy.system import tpu
from tfx_convoy.training.process import cluster, cuda, hardware


def start(assignment: Assignment, notice: Callable[[str], None]) -> Placement:
    """Return once every peer has arrived. TensorFlow is left with the host's CPU."""
    tf.config.set_visible_devices([], "GPU")
    if assignment.job.distribution.strategy == "tpu":
        return _on_tpu(assignment, notice)
    return _on_cpus_or_gpus(assignment, notice)


def _on_cpus_or_gpus(assignment: Assignment, notice: Callable[[str], None]) -> Placement:
    placement = hardware.choose_placement(assignment, cuda.count_gpus(), notice)
    if placement.device_type == "CPU":
        _use_cpus(placement.devices_per_worker)
        _meet(assignment)
        return placement
    own = list(placement.devices_of(hardware.place_of(assignment)[0]))
    jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))
    _meet(assignment, own)
    if jax.default_backend() != "gpu":
        raise InputError(
            "this machine has GPUs, and JAX finds none; install jax[cuda12] or jax[cuda13], or set "
            "CUDA_VISIBLE_DEVICES to nothing to train on the CPU"
        )
    return placement


def _on_tpu(assignment: Assignment, notice: Callable[[str], None]) -> Placement:
    """A worker has all the devices of its host. How many those are, only the runtime knows."""
    job, asked = assignment.job, assignment.job.distribution.devices_asked
    is_rehearsal = os.environ.get("JAX_PLATFORMS") == "cpu"
    if is_rehearsal:
        notice("JAX_PLATFORMS is cpu, so CPU devices stand in for the TPU's.")
        _use_cpus((job.cluster and job.cluster.resources.tpus) or asked or 1)
    else:
        jax.config.update("jax_platforms", "tpu,cpu")
    _meet(assignment)
    try:
        count = jax.local_device_count()
    except RuntimeError as error:
        raise _not_started(" ".join(str(error).partition("(set JAX_")[0].split())) from error
    if asked not in (None, count):
        raise InputError(
            f"strategy tpu uses all {count} devices of a host, not {asked}; "
            "leave out --devices-per-worker, or change --mesh"
        )
    if (hosts := jax.process_count()) != job.distribution.workers:
        raise InputError(f"the TPU slice has {hosts} hosts; give that as --workers")
    return Placement.of(job.distribution, count, "CPU" if is_rehearsal else "TPU")


def _not_started(cause: str) -> Exception:
    if tpu.has_chips():  # which a killed worker holds for a while, so a restart may help
        return OSError(f"the TPU did not start, for which it needs jax[tpu]: {cause}")
    return InputError(
        f"strategy tpu found no TPU on this machine ({cause}); run on a TPU VM with jax[tpu] "
        "installed, as in the image's tpu target, or choose another strategy"
    )


def _use_cpus(devices: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)


def _meet(assignment: Assignment, own_gpus: list[int] | None = None) -> None:
    """Rank 0 is the coordinator."""
    job = assignment.job
    if job.distribution.workers == 1:
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM
    cluster.wait_for_chief(assignment)
    jax.distributed.initialize(
        assignment.addresses[0],
        job.distribution.workers,
        assignment.rank,
        local_device_ids=own_gpus,
        cluster_detection_method="deactivate",  # which would ask cloud metadata hosts
        initialization_timeout=math.ceil(2 * job.recovery.startup_timeout_seconds),
        heartbeat_timeout_seconds=max(100, cluster.heartbeat_seconds(assignment)),
    )
