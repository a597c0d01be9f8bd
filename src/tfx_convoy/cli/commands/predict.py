"""`tfx-convoy predict`."""

import json
import sys
from typing import Annotated, Any

from typer import Argument, Option

from tfx_convoy.cli.flags.csv import csv_format
from tfx_convoy.cli.flags.groups import first_from
from tfx_convoy.cli.flags.server import ADDRESS_HELP, connection, quietly
from tfx_convoy.data.tables.options import CsvFormat
from tfx_convoy.errors import InputError
from tfx_convoy.run.training_record import DEFAULT_SIGNATURE
from tfx_convoy.serving.options import Server
from tfx_convoy.serving.rows import read_rows
from tfx_convoy.system import imports


@first_from(connection)
@first_from(csv_format)
def predict(
    layout: CsvFormat,
    settings: dict[str, Any],
    model: Annotated[str, Argument(metavar="MODEL", help="Its name on the server.")],
    rows_file: Annotated[
        str, Argument(metavar="ROWS", help="A CSV, Parquet, .json or .jsonl file.")
    ],
    *,
    server: Annotated[str, Option(metavar="ADDRESS", help=ADDRESS_HELP)] = "127.0.0.1:8500",
    label: Annotated[str | None, Option(help="Such as stable or canary.")] = None,
    version: Annotated[
        int | None, Option(min=0, help="Default: the highest that is loaded.")
    ] = None,
    signature: str = DEFAULT_SIGNATURE,
) -> None:
    """Send rows to a served model, and print a line of JSON for each."""
    if label and version is not None:
        raise InputError("give either --label or --version, not both")
    address, rows = Server(address=server, **settings), read_rows(rows_file, layout)
    warnings: list[str] = []
    with quietly() as say:
        with imports.for_serving():
            from tfx_convoy.serving.client import Target, connect
            from tfx_convoy.serving.scoring import score

        target = Target(model, version, label)
        for outputs in score(connect(address), target, signature, rows, warnings.append):
            say(json.dumps(outputs))
    for text in warnings:
        print(f"tfx-convoy: {text}", file=sys.stderr)
