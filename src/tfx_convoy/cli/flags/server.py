"""The flags that say how to reach a server, and quiet for the commands that do."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from typer import Option

ADDRESS_HELP = "HOST:PORT for gRPC, http://HOST:PORT for REST; grpcs:// or https:// for TLS."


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
) -> dict[str, Any]:
    """Those of `Server`'s settings that are given."""
    tls = {"ca_file": ca_file, "cert_file": cert_file, "key_file": key_file}
    settings = {"deadline_seconds": deadline, **tls}
    return {name: value for name, value in settings.items() if value is not None}


@contextlib.contextmanager
def quietly() -> Iterator[Callable[[str], None]]:
    """Hide what TensorFlow prints as it is imported, and yield a way to the terminal."""
    from tfx_convoy.supervisor import terminal

    with tempfile.TemporaryFile() as noise, terminal.noise_diverted() as divert_to:
        divert_to(noise)
        yield terminal.console().print
