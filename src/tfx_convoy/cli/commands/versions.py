"""`tfx-convoy versions`, `promote` and `rollback`."""

import json
from datetime import UTC, datetime
from typing import Annotated, Any

from typer import Argument, Option

from tfx_convoy.cli.flags.groups import first_from
from tfx_convoy.cli.flags.server import Folder, confirming_server, quietly
from tfx_convoy.serving.options import Label, Server
from tfx_convoy.supervisor import wording

LabelFlag = Annotated[Label, Option(case_sensitive=False)]


def versions(
    folder: Folder,
    *,
    as_json: Annotated[bool, Option("--json", help="Print JSON, for programs.")] = False,
) -> None:
    """List a model's versions, with their labels and where each came from."""
    from tfx_convoy.serving.registry import Lineage, Registry

    registry = Registry(folder)
    registry.check_has_versions()
    labels = registry.labels()
    listed: list[dict[str, Any]] = []
    for number in registry.versions():
        push = registry.history.pushes.get(number)
        moment = push and push.pushed_at and datetime.fromtimestamp(push.pushed_at, UTC)
        listed.append(
            {
                "version": number,
                "labels": sorted((n for n, at in labels.items() if at == number), reverse=True),
                "rolled_back": bool(push and push.rolled_back),
                "pushed_at": moment.isoformat(timespec="seconds") if moment else None,
                **(push.lineage if push else Lineage()).model_dump(exclude={"exposure", "target"}),
            }
        )
    if as_json:
        print(json.dumps(listed, indent=2))
        return
    for each in listed:
        print(each["version"], *each["labels"], *["(rolled back)"] * each["rolled_back"])
        each["metrics"] = wording.metrics_line(each["metrics"])
        each["hyperparameters"] = wording.values_line(each["hyperparameters"])
        each["spans"] = ", ".join(each["spans"])
        each["rows"] = ", ".join(f"{count:,} {split}" for split, count in each["rows"].items())
        names = ["pushed_at", "run", "data", "spans", "rows", "metrics", "hyperparameters"]
        names += ["code", "mlflow_run", "model"]
        rows = [(name.replace("_", " "), each[name]) for name in names if each[name]]
        print(wording.aligned(rows or [("origin", "unknown: another pusher made it")]))


@first_from(confirming_server)
def promote(
    server: Server | None,
    folder: Folder,
    version: Annotated[int | None, Argument(help="Default: the canary.")] = None,
    *,
    label: LabelFlag = "stable",
) -> None:
    """Give a version a label."""
    from tfx_convoy.serving import promotion

    with quietly() as say:
        promotion.promote(folder, version, label, server, say)


@first_from(confirming_server)
def rollback(server: Server | None, folder: Folder, *, label: LabelFlag = "stable") -> None:
    """Go back to the stable version before this one, or end a canary."""
    from tfx_convoy.serving import promotion

    with quietly() as say:
        promotion.roll_back(folder, label, server, say)
