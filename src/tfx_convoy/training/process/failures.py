"""Words a worker's error, and says whether a restart could help."""

import linecache
import os
import re
import shutil

import tensorflow as tf

from tfx_convoy.config.module_sources import describe_user_error, offline_note
from tfx_convoy.config.placement import Placement
from tfx_convoy.errors import ConvoyError, InputError, LastingStorageError, graph_error_cause
from tfx_convoy.run import rundir
from tfx_convoy.run.events import Assignment, Failure
from tfx_convoy.storage import lack_of_space
from tfx_convoy.training import graphs
from tfx_convoy.training.collectives.sockets import PeerLostError

_NEARLY_FULL_BYTES = 1 << 20
_PEER_LOST = re.compile(f"Collective ops is aborted|{PeerLostError.__name__}")  # inside a graph
_PEER_ERRORS = (
    PeerLostError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)
# What a Python function inside the graph raises if it is wrong, and not only unlucky.
_MISTAKE = re.compile(r"\b(Assertion|Attribute|Index|Key|Name|UnboundLocal|ZeroDivision)Error\b")
_WRONG_GRAPH = (
    tf.errors.FailedPreconditionError,
    tf.errors.InvalidArgumentError,
    tf.errors.UnimplementedError,
)


def _users_line(error: BaseException, user_files: set[str]) -> str:
    """TensorFlow's message has the stack of the failed op's making, or of a Python function."""
    places = re.findall(r'File "([^"]+)", line (\d+)', str(error))
    node = re.search(r"(?:Detected at node|\{\{node) '?([\w/.-]+)", str(error))
    # The stack of a copy holds a program's call of `fit`, which says less than the original's.
    is_raised = isinstance(error, tf.errors.UnknownError)
    places += graphs.places_of(node[1]) if node and not is_raised else []
    theirs = [(file, int(number)) for file, number in places if file in user_files]
    if not theirs:
        return f"\nThe op is {node[1]}." if node else ""
    file, number = theirs[-1]
    return f'\n  File "{file}", line {number}\n    {linecache.getline(file, number).strip()}'


def _is_about_scratch(error: BaseException, assignment: Assignment) -> bool:
    """A failed write seldom names its file, and then the folder's free space has to tell."""
    folder = assignment.scratch_folder
    if isinstance(error, ConvoyError) or folder in str(error):
        return folder in str(error)
    return shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES


def describe(error: BaseException, assignment: Assignment, placement: Placement | None) -> Failure:
    if (full := lack_of_space(error)) and _is_about_scratch(error, assignment):
        folder = os.path.dirname(assignment.scratch_folder)
        return Failure.of(
            LastingStorageError(
                f"cannot write in the temporary folder {folder}: {full}; "
                "free some space there or set TMPDIR, then run again"
            )
        )
    if isinstance(error, ConvoyError):
        return Failure.of(error)
    job, who = assignment.job, f"rank {assignment.rank}"
    log = rundir.rank_log(job.run_dir, assignment.term, assignment.rank)
    if full:
        said = f"{who} cannot write: {full}; free some space, then run again; see {log}"
        return Failure.of(LastingStorageError(said))
    cause = str(error)
    if isinstance(error, tf.errors.OpError):
        cause = graph_error_cause(error.message)
    if isinstance(error, _PEER_ERRORS) or _PEER_LOST.search(str(error)):
        return Failure(message=f"{who} lost contact with a peer; see {log}", collateral=True)
    message = f"{who} raised {type(error).__name__}: {cause}; see {log}"
    is_mistake = isinstance(error, tf.errors.UnknownError) and _MISTAKE.search(cause)
    if is_mistake or isinstance(error, _WRONG_GRAPH):
        line = _users_line(error, job.module.paths)
        problem = "the model cannot run on this data"
        return Failure.of(
            InputError(
                f"{problem}:{line}\n{cause}; see {log}"
                if line
                else f"{problem}: {cause}; see {log}"
            )
        )
    if job.recipe is None:
        trace = describe_user_error(error, job.module.paths)
        message = f"{message}\n{trace or ''}".rstrip()
        note = offline_note(message) if assignment.private_network else ""
        return Failure(message=message + note, one_retry=True)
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
    # A connection or a device may fail alike many times, and still recover.
    may_pass = isinstance(error, OSError) or type(error).__module__.startswith(("mpi4py", "jax"))
    is_of_model = not (may_pass or isinstance(error, tf.errors.InternalError))
    return Failure(message=message, one_retry=is_of_model)
