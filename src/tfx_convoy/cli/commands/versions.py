"""`tfx-convoy versions` lists a serving folder, and `promote` and `rollback` move its labels."""

import json
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, Option

from tfx_convoy.cli.flags.groups import first_from
from tfx_convoy.cli.flags.server import Folder, confirming_server, quietly
from tfx_convoy.serving.options import Label, Server
from tfx_convoy.supervisor import wording

if TYPE_CHECKING:
    from tfx_convoy.serving.registry import Lineage

LabelFlag = Annotated[Label, Option(case_sensitive=False)]


class _ListedVersion(NamedTuple):
    version: int
    labels: list[str]
    rolled_back: bool
    pushed_at: str | None
    lineage: "Lineage"

    def public_fields(self) -> dict[str, object]:
        fields = self._asdict()
        del fields["lineage"]
        return fields | self.lineage.model_dump(exclude={"exposure", "target"})

    def text(self) -> str:
        lineage, title = self.lineage, " ".join([str(self.version), *self.labels])
        if self.rolled_back:
            title += " (rolled back)"
        facts = {
            "pushed at": self.pushed_at,
            "run": lineage.run,
            "data": lineage.data,
            "spans": ", ".join(lineage.spans),
            "rows": ", ".join(f"{count:,} {split}" for split, count in lineage.rows.items()),
            "metrics": wording.metrics_line(lineage.metrics),
            "hyperparameters": wording.values_line(lineage.hyperparameters),
            "code": lineage.code,
            "mlflow run": lineage.mlflow_run,
            "model": lineage.model,
        }
        known = [(name, value) for name, value in facts.items() if value]
        lines = wording.aligned(known or [("origin", "unknown: another pusher made it")])
        return f"{title}\n{lines}"


def versions(
    folder: Folder,
    *,
    as_json: Annotated[bool, Option("--json", help="Print JSON, for programs.")] = False,
) -> None:
    """List a model's versions, with their labels and where each came from."""
    from tfx_convoy.serving.registry import Lineage, Registry

    registry = Registry(folder)
    registry.check_has_versions()
    labels, listed = registry.labels(), []
    for number in registry.versions():
        push = registry.history.pushes.get(number)
        moment = push and push.pushed_at and datetime.fromtimestamp(push.pushed_at, UTC)
        listed.append(
            _ListedVersion(
                version=number,
                labels=sorted((name for name, at in labels.items() if at == number), reverse=True),
                rolled_back=bool(push and push.rolled_back),
                pushed_at=moment.isoformat(timespec="seconds") if moment else None,
                lineage=push.lineage if push else Lineage(),
            )
        )
    if as_json:
        print(json.dumps([each.public_fields() for each in listed], indent=2))
    else:
        print(*(each.text() for each in listed), sep="\n")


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
