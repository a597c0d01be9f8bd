"""`tfx-convoy submit` and `schedule` hand a compiled pipeline to its orchestrator."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from tfx_convoy.cli.flags.assignments import Parameters, mapping
from tfx_convoy.cli.flags.groups import first_from
from tfx_convoy.errors import InputError
from tfx_convoy.schedules.base import Orchestrator, Schedule, checked_cron, named, read_request

Compiled = Annotated[Path, Argument(metavar="FILE", help="What tfx-convoy compile wrote.")]
Account = Annotated[str | None, Option(help="The identity that the tasks run as.")]
Name = Annotated[str, Argument(metavar="NAME", help="The schedule's name, or its id.")]

schedule = Typer(help="Run a compiled pipeline on a schedule.", no_args_is_help=True)


def _connect(
    *,
    host: Annotated[str | None, Option(metavar="URL", help="Kubeflow Pipelines' address.")] = None,
    namespace: Annotated[
        str | None, Option(help="Kubeflow: your profile, if it has users.")
    ] = None,
    project: Annotated[str | None, Option(help="Vertex AI: the project.")] = None,
    region: Annotated[str | None, Option(help="Vertex AI: the region.")] = None,
    endpoint: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Vertex AI: another address for its API.")
    ] = None,
) -> Orchestrator:
    from tfx_convoy.schedules.kubeflow import Kubeflow
    from tfx_convoy.schedules.vertex import VertexPipelines

    if host and not (project or region or endpoint):
        return Kubeflow(host, namespace)
    if project and region and not (host or namespace):
        return VertexPipelines(project, region, endpoint)
    raise InputError("give either --host for Kubeflow, or --project and --region for Vertex AI")


@first_from(_connect)
def submit(
    orchestrator: Orchestrator,
    file: Compiled,
    *,
    param: Parameters = None,
    service_account: Account = None,
) -> None:
    """Start one run of a compiled pipeline."""
    request = read_request(file, orchestrator.target, mapping("--param", param), service_account)
    print(f"Submitted {request.name}: {orchestrator.submit(request)}")


@schedule.command()
@first_from(_connect)
def apply(
    orchestrator: Orchestrator,
    file: Compiled,
    *,
    cron: Annotated[str, Option(help="Five fields, in UTC, as in '30 2 * * *'.")],
    name: Annotated[str | None, Option(help="Default: the pipeline's.")] = None,
    param: Parameters = None,
    service_account: Account = None,
) -> None:
    """Create a schedule, or update the one of that name. Its runs never overlap."""
    request = read_request(file, orchestrator.target, mapping("--param", param), service_account)
    name, cron = name or request.name, checked_cron(cron)
    old = named(orchestrator.schedules(), name)
    orchestrator.apply(request, name, cron, old)
    note = " It is paused." if old and old.is_paused else ""
    print(f"{'Updated' if old else 'Created'} the schedule {name}: {cron} (UTC).{note}")


@schedule.command("list")
@first_from(_connect)
def list_(orchestrator: Orchestrator) -> None:
    """Show the schedules."""
    rows = [
        f"{each.name:<24} {each.cron:<16} {'paused' if each.is_paused else 'active'}  {each.id}"
        for each in orchestrator.schedules()
    ]
    print("\n".join(rows) or "There are no schedules.")


@schedule.command()
@first_from(_connect)
def pause(orchestrator: Orchestrator, name: Name) -> None:
    """Start no more runs. One that is under way goes on."""
    orchestrator.set_paused(_found(orchestrator, name), True)
    print(f"Paused {name}.")


@schedule.command()
@first_from(_connect)
def resume(orchestrator: Orchestrator, name: Name) -> None:
    """Start runs again. Of those that were missed, only Kubeflow makes up for one: the last."""
    orchestrator.set_paused(_found(orchestrator, name), False)
    print(f"Resumed {name}.")


@schedule.command()
@first_from(_connect)
def delete(orchestrator: Orchestrator, name: Name) -> None:
    """Delete a schedule. Its models and artifacts stay."""
    orchestrator.delete(_found(orchestrator, name))
    print(f"Deleted {name}.")


def _found(orchestrator: Orchestrator, name: str) -> Schedule:
    schedules = orchestrator.schedules()
    found = next((each for each in schedules if each.id == name), None) or named(schedules, name)
    if found is None:
        names = ", ".join(each.name for each in schedules) or "none"
        raise InputError(f"there is no schedule {name}; there are: {names}")
    return found
