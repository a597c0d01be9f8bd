"""A worker that runs a script as `python SCRIPT` would."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from tfx_convoy.errors import InputError
from tfx_convoy.run import rundir
from tfx_convoy.run.events import Assignment
from tfx_convoy.run.rundir import Result, RunDirectory
from tfx_convoy.storage import reporting
from tfx_convoy.training.frontends.program.driver import run_program
from tfx_convoy.training.model.module import prepare_module
from tfx_convoy.training.process.agent_client import AgentClient


def work(assignment: Assignment, agent: AgentClient) -> None:
    job, script = assignment.job, assignment.job.script
    assert script
    if os.path.isdir(script.working_dir):
        os.chdir(script.working_dir)
    else:
        agent.notice(
            f"{socket.gethostname()} has no {script.working_dir}, so the script runs in "
            f"{os.getcwd()} there. What it writes by a relative path stays on that node."
        )
    del sys.modules["__main__"]
    importer, module = prepare_module(job.module, "__main__")
    module.__spec__ = None  # A spawned process then imports the script from its file.
    sys.argv = [str(module.__file__), *script.resolved_arguments()]
    sys.path.insert(0, job.module.folder)

    def run_script() -> None:
        log = Path(assignment.local_folder, rundir.output_log(assignment.term))
        with contextlib.nullcontext() if assignment.rank else _printing_to(log):
            try:
                importer.exec_module(module)
            except SystemExit as leaving:
                if leaving.code:
                    how = "status " if isinstance(leaving.code, int) else ""
                    raise InputError(f"{job.module.main} exited with {how}{leaving.code}") from None

    result = run_program(assignment, agent, module, run_script, [])
    if assignment.rank == 0:
        agent.enter("exporting")
        run = RunDirectory(job.run_dir, assignment.term)
        _spare_foreign_result(run, agent)
        run.write(rundir.RESULT, result.to_bytes())


def _spare_foreign_result(run: RunDirectory, agent: AgentClient) -> None:
    """A script that writes into the run directory may well have chosen the same name."""
    if run.exists(rundir.RESULT) and not run.read_document(rundir.RESULT, Result, replaceable=True):
        run.copy_from(run, rundir.RESULT, name := f"result-of-term-{run.term}.json")
        agent.notice(f"The run needs the name {rundir.RESULT}, so the script's file is now {name}.")


@contextlib.contextmanager
def _printing_to(log: Path) -> Iterator[None]:
    """Of standard error only Python's, since the rest is TensorFlow's noise."""
    with reporting("write", str(log)):
        file = log.open("ab", buffering=0)
    with file:
        os.dup2(file.fileno(), 1)
    with contextlib.redirect_stderr(sys.stdout):
        yield
