"""Joins the commands, and turns errors into a message and an exit status."""

import importlib.metadata
import sys
from typing import Annotated

import typer

from tfx_convoy.cli.commands import (
    clean,
    cluster,
    diagnose,
    init,
    judge,
    launch,
    predict,
    remote,
    run,
    serve,
    status,
    train,
    verify,
    versions,
)
from tfx_convoy.errors import ConvoyError, StoppedError

app = typer.Typer(
    help="Train Keras 3 models on several workers, alone or in a TFX pipeline, and serve them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (train.train, train.tune):
    app.command(context_settings={"allow_extra_args": True})(command)
for command in (
    launch.launch,
    status.status,
    cluster.cancel,
    cluster.join,
    diagnose.report,
    diagnose.audit,
    init.init,
    run.run,
    run.accept,
    run.skip,
    remote.submit,
    verify.verify,
    serve.serve,
    predict.predict,
    versions.versions,
    versions.promote,
    versions.rollback,
    judge.judge,
    clean.clean,
):
    app.command()(command)
app.command("compile")(run.compile_)
app.add_typer(remote.schedule, name="schedule")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print("tfx-convoy", importlib.metadata.version("tfx-convoy"))
        raise typer.Exit


@app.callback()
def _common_flags(
    *,
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Show the release and exit."),
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="tfx-convoy")
    except ConvoyError as error:
        label = "" if isinstance(error, StoppedError) else "error: "
        print(f"tfx-convoy: {label}{error}", file=sys.stderr)
        sys.exit(error.exit_code)
