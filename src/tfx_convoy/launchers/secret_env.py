"""Fetches, on a node, the secrets that a job names only by their places."""

import base64
import functools

from tfx_convoy import storage
from tfx_convoy.config.clusters import SECRET_VERSION
from tfx_convoy.errors import InputError, LastingStorageError, StorageError, require_extra

_SECRET_MANAGER = "https://secretmanager.googleapis.com/v1"
_REQUEST_SECONDS = 30


def fetch_secrets(places: dict[str, str]) -> dict[str, str]:
    found = {}
    for name, place in places.items():
        try:
            value = storage.outlasting(functools.partial(_read, place))
            found[name] = value.decode().removesuffix("\n")  # Editors add a line break.
        except (LastingStorageError, UnicodeDecodeError) as error:
            cause = error if isinstance(error, StorageError) else f"{place} is not UTF-8 text"
            raise InputError(f"this node cannot get secret_env.{name}: {cause}") from None
    return found


def _read(place: str) -> bytes:
    if not SECRET_VERSION.fullmatch(place):
        return storage.Store(place).read("")
    require_extra("gcs", "google.auth", purpose="Secret Manager")
    import google.auth
    from google.auth.transport.requests import AuthorizedSession

    with storage.reporting("read", place):
        credentials, _ = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])
        url = f"{_SECRET_MANAGER}/{place}:access"
        answer = AuthorizedSession(credentials).get(url, timeout=_REQUEST_SECONDS)
        if answer.status_code in (400, 403, 404):
            raise LastingStorageError(
                f"Secret Manager answers {answer.status_code} for {place}; check the name, and "
                "give the job's service account the role roles/secretmanager.secretAccessor"
            )
        answer.raise_for_status()
        return base64.b64decode(answer.json()["payload"]["data"])
