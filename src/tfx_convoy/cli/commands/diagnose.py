"""`tfx-convoy report` writes a page about a run, and `audit` shows the rows of its steps."""

from typing import Annotated

from typer import Option

from tfx_convoy.cli.flags.groups import RunDir
from tfx_convoy.errors import InputError
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.storage import Store, mode_for_copy


def report(
    run_dir: RunDir,
    *,
    output: Annotated[str | None, Option(metavar="FILE", help="Default: DIR/report.html.")] = None,
) -> None:
    """Write one HTML page about a run, a search, or all the runs of a pipeline."""
    from tfx_convoy.nights.overview import pipeline_in
    from tfx_convoy.supervisor.report import REPORT, render

    run = RunDirectory(run_dir)
    file = Store(output or run.url(REPORT))
    if overview := pipeline_in(run):
        from tfx_convoy.nights import page

        # It quotes the data, as the records do.
        records = [overview.store.url(name) for name in overview.store.files("")]
        file.with_mode(mode_for_copy(records[-1:], file.root)).write("", page.render(overview))
    else:
        file.write("", render(run))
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
