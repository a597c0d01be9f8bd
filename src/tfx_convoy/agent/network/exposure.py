"""Tells whether a job's workers open ports that admit anyone, as TensorFlow, JAX and MPI do."""

import glob
import os

from tfx_convoy.config.spec import JobSpec


def opens_unguarded_ports(job: JobSpec, *, has_own_strategy: bool = False) -> bool:
    """It follows the TensorFlow back end's `join`, but must be known before a worker starts."""
    distribution = job.distribution
    if distribution.strategy == "mpi":
        return not job.has_external_ranks
    if distribution.workers == 1:
        return distribution.strategy == "multi-worker"
    if distribution.is_on_mesh or has_own_strategy or not distribution.share_fit:
        return True
    return not distribution.shards and (
        (distribution.devices_per_worker or 1) > 1 or _may_have_gpus()
    )


def _may_have_gpus() -> bool:
    """Asking the driver would take a second, and a process that has asked cannot fork a worker."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(map(glob.glob, ["/dev/nvidia[0-9]*", "/dev/dxg", "/dev/kfd"]))
