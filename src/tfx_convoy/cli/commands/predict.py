"""`tfx-convoy predict` scores rows, with a model's folder or a server."""

import contextlib
import sys
from typing import Annotated

from typer import Argument, Context, Option

from tfx_convoy import storage
from tfx_convoy.cli.flags.csv import csv_format
from tfx_convoy.cli.flags.groups import first_from
from tfx_convoy.cli.flags.server import ADDRESS_HELP, Connection, connection, quietly
from tfx_convoy.data.tables.options import CsvFormat
from tfx_convoy.errors import InputError
from tfx_convoy.run.training_record import DEFAULT_SIGNATURE
from tfx_convoy.serving.batch.model_folder import lone_model_in, model_in
from tfx_convoy.serving.options import Server
from tfx_convoy.serving.rows import files_of_rows, read_rows
from tfx_convoy.system import imports


@first_from(connection)
@first_from(csv_format)
def predict(
    layout: CsvFormat,
    settings: Connection,
    context: Context,
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A model's folder, with a slash, or its name on a server."),
    ],
    rows_file: Annotated[
        str,
        Argument(metavar="ROWS", help="A CSV, Parquet, .json or .jsonl file, or a folder of them."),
    ],
    *,
    output: Annotated[
        str | None, Option(metavar="FILE", help="A .csv, .parquet or .jsonl file to write.")
    ] = None,
    key: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Copy it to the output. Repeatable.")
    ] = None,
    server: Annotated[str, Option(metavar="ADDRESS", help=ADDRESS_HELP)] = "127.0.0.1:8500",
    label: Annotated[str | None, Option(help="Such as stable or canary.")] = None,
    version: Annotated[
        int | None, Option(min=0, help="Default: the highest on a server, or stable in a folder.")
    ] = None,
    signature: str = DEFAULT_SIGNATURE,
) -> None:
    """Score rows, with a model's folder or a server. Without --output, print them as JSON."""
    from tfx_convoy.serving.batch.output import format_of, json_line, write_rows

    if label and version is not None:
        raise InputError("give either --label or --version, not both")
    asks_server = bool(settings) or _was_given(context, "server")
    if _is_folder(model) and asks_server:
        raise InputError(f"{model} is a folder, so no server is asked; leave out its settings")
    folder = model_in(model, label, version) if _is_folder(model) else None
    if not folder and not asks_server and lone_model_in(model):
        hint = f"asking the server for {model}. For the folder of that name, write ./{model}"
        print(f"tfx-convoy: {hint}", file=sys.stderr)
    address = Server(address=server, **settings)
    if output:
        format_of(output)
        if storage.absolute(output) in (file.url for file in files_of_rows(rows_file)):
            raise InputError(f"the output {output} would replace the rows; name another file")
    rows = read_rows(rows_file, layout, key or [])
    warnings: dict[str, None] = {}
    with quietly() as say, contextlib.ExitStack() as stack:
        with imports.for_serving():
            from tfx_convoy.serving.batch.local import loaded
            from tfx_convoy.serving.protocol.client import ModelSpec, connect
            from tfx_convoy.serving.scoring import score

        client = stack.enter_context(loaded(folder)) if folder else connect(address)
        scored = score(
            client, ModelSpec(model, version, label), signature, rows, warnings.setdefault
        )
        if output:
            sources = [file.url for file in files_of_rows(rows_file)]
            say(f"Wrote {write_rows(output, scored, sources):,} rows to {output}.")
        else:
            for row in scored:
                say(json_line(row))
    for text in warnings:
        print(f"tfx-convoy: {text}", file=sys.stderr)


def _is_folder(model: str) -> bool:
    """A name on a server has no slash, and may be that of a folder here by chance."""
    return "/" in model or model in (".", "..")


def _was_given(context: Context, flag: str) -> bool:
    source = context.get_parameter_source(flag)
    return source is not None and source.name != "DEFAULT"
