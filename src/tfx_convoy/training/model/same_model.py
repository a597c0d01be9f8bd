"""Refuses to resume a module whose code is the same, but which builds another model this time."""

from collections.abc import Iterable

from tfx_convoy.errors import InputError, listed
from tfx_convoy.run import rundir
from tfx_convoy.run.build import Build
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.training import digests
from tfx_convoy.training.model.user_model import UserModel


def check_same_model(
    run: RunDirectory, built: UserModel, files_read: Iterable[str], *, is_resuming: bool
) -> None:
    """For the chief, before any state is restored. It records the build for the next resume."""
    before = run.read_document(rundir.BUILD, Build, replaceable=True) if is_resuming else None
    changed, survey = before.changed_files() if before else [], built.survey
    now = {"vocabularies on tensorflow": digests.of_tables(*survey.traces)}
    # With no changed file behind them, other numbers are those of a draw that has no seed.
    if changed or not before:
        weights = (digests.of_array(weight.numpy()) for weight in built.model.weights)
        now["constants or ops on tensorflow"] = digests.of_parts(
            map(digests.of_trace, survey.traces)
        )
        now["initial weights on tensorflow"] = digests.of_parts(weights)
    known = before.digests if before else {}
    if others := [
        name.rpartition(" on ")[0] for name in now if known.get(name, now[name]) != now[name]
    ]:
        cause = f", since {listed(changed)} has changed" if changed else ""
        raise InputError(
            f"{run.root} holds a run that was made differently: the module now builds a model with "
            f"other {' and '.join(others)}{cause}. Go back to what it read then, or use a new run "
            "directory."
        )
    if changed or not now.keys() <= known.keys():
        run.write(rundir.BUILD, Build.of(files_read, known | now).to_bytes())
