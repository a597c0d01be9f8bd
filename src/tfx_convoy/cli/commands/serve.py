"""`tfx-convoy serve` starts TF Serving or the preview server on a serving folder."""

import os
import shlex
import shutil
from typing import Annotated, Literal

from typer import Argument, Option

from tfx_convoy.cli.flags.server import quietly
from tfx_convoy.errors import InputError
from tfx_convoy.system import imports

_LOOPBACK = "127.0.0.1"
_MAX_REQUEST_MB = 16


def serve(
    folder: Annotated[str, Argument(metavar="DIR", help="The folder that Pusher pushes to.")],
    *,
    server: Annotated[
        Literal["auto", "native", "docker", "preview"],
        Option(case_sensitive=False, help="auto takes the first of the others that is here."),
    ] = "auto",
    host: Annotated[str | None, Option(help="For docker and preview. Default: loopback.")] = None,
    port: Annotated[int, Option(min=0, max=65535, help="For gRPC.")] = 8500,
    rest_port: Annotated[int, Option(min=0, max=65535)] = 8501,
    image: Annotated[str | None, Option(help="For docker. Default: tensorflow/serving.")] = None,
    max_request_mb: Annotated[
        int | None, Option(min=1, max=2000, help=f"For preview. Default: {_MAX_REQUEST_MB}.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would start.")] = False,
) -> None:
    """Start TF Serving on the pushed models, or a preview server where it is missing."""
    from tfx_convoy.serving import launch

    kind = launch.available_kind() if server == "auto" else server
    unfit = {
        "--host": host and kind == "native",
        "--image": image and kind != "docker",
        "--max-request-mb": max_request_mb and kind != "preview",
    }
    for flag in (flag for flag, is_unfit in unfit.items() if is_unfit):
        raise InputError(f"the {kind} server has no {flag}; leave it out, or choose --server")
    serving = launch.Serving.of(folder, host or _LOOPBACK, port, rest_port, prepare=not dry_run)
    if not dry_run:
        launch.check_ports(serving)
    if kind == "preview" and dry_run:
        print(f"The preview server would serve {serving.config_file or serving.folder}.")
    elif kind == "preview":
        with quietly() as say:
            with imports.for_serving():
                from tfx_convoy.serving.preview import server as preview

            preview.serve(serving, (max_request_mb or _MAX_REQUEST_MB) << 20, say)
    elif kind == "docker":
        _become(launch.docker_command(serving, image or launch.IMAGE), dry_run)
    else:
        _become(launch.native_command(serving), dry_run, "It listens on every interface.")


def _become(command: list[str], dry_run: bool, *warnings: str) -> None:
    if not dry_run and not shutil.which(command[0]):
        raise InputError(f"{command[0]} is not installed; install it, or use --server preview")
    print(shlex.join(command), flush=True)
    if not dry_run:
        print(*warnings, flush=True)
        os.execvp(command[0], command)
