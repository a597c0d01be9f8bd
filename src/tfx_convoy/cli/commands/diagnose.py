"""`tfx-convoy report` and `audit`."""

from typing import Annotated

from typer import Option

from tfx_convoy.cli.flags.groups import RunDir
from tfx_convoy.errors import InputError
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.storage import Store


def report(
    run_dir: RunDir,
    *,
    output: Annotated[str | None, Option(metavar="FILE", help="Default: DIR/report.html.")] = None,
) -> None:
    """Write one HTML page about a run: curves, speed, faults, and where the time went."""
    from tfx_convoy.supervisor.report import REPORT, render

    run = RunDirectory(run_dir)
    page, file = render(run), Store(output or run.url(REPORT))
    file.write("", page)
    print(file.root)


def audit(
    run_dir: RunDir,
    *,
    step: Annotated[list[int] | None, Option(help="List all of its records. Repeatable.")] = None,
    against: Annotated[
        str | None, Option(metavar="DIR", help="Compare its states with this run's, step by step.")
    ] = None,
) -> None:
    """Show which records each replica got, in a run that had --audit-steps."""
    if against and step:
        raise InputError("--against compares every step that both runs have; leave out --step")
    from tfx_convoy.training.diagnostics.audit import compare, describe

    run = RunDirectory(run_dir)
    for line in compare(run, RunDirectory(against)) if against else describe(run, step or []):
        print(line)
