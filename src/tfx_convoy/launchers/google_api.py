"""Connects to Vertex AI's services, and turns their errors into ours."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tfx_convoy.errors import InputError
from tfx_convoy.launchers.platform import PassingError

REQUEST_SECONDS = 60


def is_here(endpoint: str | None) -> bool:
    return (endpoint or "").rpartition(":")[0] in ("127.0.0.1", "localhost", "[::1]")


def connect(client_class: Any, region: str, endpoint: str | None) -> Any:
    """A server on this machine, such as an emulator, gets neither TLS nor credentials."""
    import grpc

    if is_here(endpoint):
        channel = grpc.insecure_channel(endpoint, [("grpc.enable_http_proxy", 0)])
        return client_class(transport=client_class.get_transport_class("grpc")(channel=channel))
    with translated():
        address = endpoint or f"{region}-aiplatform.googleapis.com"
        return client_class(client_options={"api_endpoint": address})


@contextlib.contextmanager
def translated() -> Iterator[None]:
    from google.api_core import exceptions
    from google.auth import exceptions as auth

    try:
        yield
    except (auth.DefaultCredentialsError, auth.RefreshError, exceptions.Unauthenticated) as error:
        raise InputError(
            f"Google Cloud does not know who you are ({error}); "
            "run gcloud auth application-default login"
        ) from None
    except (exceptions.ServerError, exceptions.Aborted, exceptions.TooManyRequests) as error:
        raise PassingError(f"Vertex AI cannot take the request now: {error.message}") from None
    except exceptions.GoogleAPICallError as error:
        raise InputError(f"Vertex AI refused the request: {error.message}") from None
