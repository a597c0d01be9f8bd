"""`tfx-convoy judge` decides about a canary by logged requests."""

import sys
from typing import Annotated

from typer import Option

from tfx_convoy import storage
from tfx_convoy.cli.flags.csv import csv_format
from tfx_convoy.cli.flags.groups import first_from
from tfx_convoy.cli.flags.server import Folder, confirming_server, quietly
from tfx_convoy.config.options import Problem
from tfx_convoy.data.tables.options import CsvFormat
from tfx_convoy.gate.options import TOLERANCE
from tfx_convoy.serving.judging.order import JudgeOptions
from tfx_convoy.serving.options import Server
from tfx_convoy.system import imports


@first_from(confirming_server)
@first_from(csv_format)
def judge(
    layout: CsvFormat,
    server: Server | None,
    folder: Folder,
    *,
    rows: Annotated[
        str, Option(metavar="FILE", help="Logged requests: TFRecords, or what predict takes.")
    ],
    label_key: Annotated[
        str | None, Option(metavar="KEY", help="The column with the true outcome.")
    ] = None,
    labels: Annotated[
        str | None, Option(metavar="FILE", help="Labels that came later, joined by --key.")
    ] = None,
    key: Annotated[
        str | None, Option(metavar="COLUMN", help="Names a request or an entity.")
    ] = None,
    task: Annotated[
        Problem | None, Option(case_sensitive=False, help="Default: that of the pipeline.")
    ] = None,
    tolerance: Annotated[float, Option(help="The share of the loss that it may lose.")] = TOLERANCE,
    apply: Annotated[bool, Option("--apply", help="Promote or roll back by the verdict.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON, for programs.")] = False,
) -> None:
    """Compare the canary with stable on logged requests: promote, rollback or wait."""
    options = JudgeOptions(
        serving_dir=storage.absolute(folder),
        requests=rows,
        label_key=label_key,
        labels=labels,
        key=key,
        task=task,
        tolerance=tolerance,
        csv_format=layout,
        apply=apply,
        server=server,
    )
    said: list[str] = []
    with quietly():
        with imports.for_serving():
            from tfx_convoy.serving.judging.trial import judge_canary

        judgement = judge_canary(options, said.append)
    print(judgement.model_dump_json(indent=2) if as_json else "\n".join(judgement.lines()))
    for line in said:
        print(line, file=sys.stderr if as_json else sys.stdout)
