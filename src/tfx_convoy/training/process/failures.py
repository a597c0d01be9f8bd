"""Words a worker's error, and says whether a restart could help."""

import tensorflow as tf

from tfx_convoy.config.module_sources import describe_user_error
from tfx_convoy.config.placement import Placement
from tfx_convoy.errors import ConvoyError, InputError, graph_error_cause
from tfx_convoy.run import rundir
from tfx_convoy.run.events import Assignment, Failure

_PEER_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)


def describe(error: BaseException, assignment: Assignment, placement: Placement | None) -> Failure:
    if isinstance(error, ConvoyError):
        return Failure.of(error)
    job, who = assignment.job, f"rank {assignment.rank}"
    log = rundir.rank_log(job.run_dir, assignment.term, assignment.rank)
    cause = str(error)
    if isinstance(error, tf.errors.OpError):
        cause = graph_error_cause(error.message)
        if isinstance(error, _PEER_ERRORS) or "Collective ops is aborted" in error.message:
            return Failure(message=f"{who} lost contact with a peer; see {log}", collateral=True)
    message = f"{who} raised {type(error).__name__}: {cause}; see {log}"
    if job.recipe is None:
        trace = describe_user_error(error, job.module.paths)
        return Failure(message=f"{message}\n{trace or ''}".rstrip(), one_retry=True)
    if isinstance(error, tf.errors.InvalidArgumentError):
        return Failure.of(InputError(f"the model cannot run on this data: {cause}; see {log}"))
    # JAX has one class for all of its errors.
    is_full = isinstance(error, tf.errors.ResourceExhaustedError) or "RESOURCE_EXHAUSTED" in cause
    if is_full and placement:
        rows = len(placement.slots(job.recipe.global_batch_size)[0])
        said = " ".join(cause.split())
        return Failure.of(
            InputError(
                f"{who} ran out of {placement.device_type} memory with a batch of {rows} per "
                "replica; add devices, or lower --global-batch-size and make up for it with the "
                f"optimizer's gradient_accumulation_steps ({said:.300}); see {log}"
            )
        )
    return Failure(message=message)
