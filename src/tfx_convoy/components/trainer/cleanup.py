"""Deletes a Trainer's run directory, but only once the orchestrator has recorded the model.

That comes after the executor has returned. A crash between the two finds the finished run again.
"""

import contextlib
import functools
import itertools
import secrets

from tfx.orchestration.portable import execution_publish_utils
from tfx.types import Artifact

from tfx_convoy.errors import ConvoyError
from tfx_convoy.run import deletion, rundir
from tfx_convoy.storage import Store

_RUN, _TOKEN = "run_dir", "run_token"


def delete_once_recorded(run_dir: str, model: Artifact) -> None:
    run, token = Store(run_dir), secrets.token_hex(8)
    run.write(rundir.PUBLISHED, token.encode())
    model.set_string_custom_property(_RUN, run.root)
    model.set_string_custom_property(_TOKEN, token)
    _follow_publishing()


def delete_run_of(artifact: Artifact) -> None:
    """Delete the run of any artifact on record. The token protects a later run in that folder."""
    if not artifact.has_custom_property(_TOKEN):
        return
    with contextlib.suppress(ConvoyError):  # It may be gone, and no task should fail over it.
        run = rundir.RunDirectory(artifact.get_string_custom_property(_RUN))
        if run.read(rundir.PUBLISHED).decode() == artifact.get_string_custom_property(_TOKEN):
            deletion.delete_run(run)


@functools.cache
def _follow_publishing() -> None:
    """TFX has no hook for this. In a compiled pipeline, the next task cleans up instead."""
    publish = execution_publish_utils.publish_succeeded_execution

    def publish_and_delete(*args: object, **kwargs: object) -> object:
        outputs, execution = publish(*args, **kwargs)
        for artifact in itertools.chain.from_iterable((outputs or {}).values()):
            delete_run_of(artifact)
        return outputs, execution

    execution_publish_utils.publish_succeeded_execution = publish_and_delete
