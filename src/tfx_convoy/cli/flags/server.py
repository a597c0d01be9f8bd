"""Declares the flags that say how to reach a server, and hides TensorFlow's noise."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Annotated, TypedDict, cast

from typer import Argument, Option

from tfx_convoy.cli.flags.groups import first_from
from tfx_convoy.errors import InputError
from tfx_convoy.serving.options import Server

ADDRESS_HELP = "HOST:PORT for gRPC, http://HOST:PORT for REST; grpcs:// or https:// for TLS."
Folder = Annotated[str, Argument(metavar="DIR", help="The folder that Pusher pushes to.")]
Address = Annotated[
    str | None,
    Option(metavar="ADDRESS", help=f"Move the label only once it answers. {ADDRESS_HELP}"),
]
LoadTimeout = Annotated[float | None, Option(metavar="SECONDS", help="Default: 300.")]


class Connection(TypedDict, total=False):
    """It has those of `Server`'s settings that are given."""

    deadline_seconds: float
    load_timeout_seconds: float
    ca_file: str
    cert_file: str
    key_file: str


def connection(
    *,
    deadline: Annotated[
        float | None, Option(metavar="SECONDS", help="For one request. Default: 10.")
    ] = None,
    ca_file: Annotated[
        str | None, Option(metavar="PEM", help="Trust this in place of the system's.")
    ] = None,
    cert_file: Annotated[
        str | None, Option(metavar="PEM", help="The client's certificate.")
    ] = None,
    key_file: Annotated[str | None, Option(metavar="PEM", help="The client's private key.")] = None,
) -> Connection:
    tls = {"ca_file": ca_file, "cert_file": cert_file, "key_file": key_file}
    settings = {"deadline_seconds": deadline, **tls}
    return cast(Connection, {name: value for name, value in settings.items() if value is not None})


@first_from(connection)
def confirming_server(
    settings: Connection, *, server: Address = None, load_timeout: LoadTimeout = None
) -> Server | None:
    if load_timeout is not None:
        settings["load_timeout_seconds"] = load_timeout
    if server is None and settings:
        raise InputError("a deadline, timeout or certificate is given, but no --server; add it")
    return None if server is None else Server(address=server, **settings)


@contextlib.contextmanager
def quietly() -> Iterator[Callable[[str], None]]:
    """Hide what TensorFlow prints as it is imported, and yield a way to the terminal."""
    from tfx_convoy.supervisor import terminal

    with tempfile.TemporaryFile() as noise, terminal.noise_diverted() as divert_to:
        divert_to(noise)
        yield terminal.console().print
