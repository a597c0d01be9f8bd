"""Clients for S3 and GCS that give up on a store which has stopped answering.

Left alone, their nested retries wait for six minutes or more. This file has our only use of their
private methods, which test_real_stores.py pins.
"""

import asyncio
import functools
import time
from collections.abc import Coroutine
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

SILENCE_SECONDS = 45.0
_LEAST_SECONDS = 5.0  # Each request gets this long, so that a store which has come back is noticed.
_DOWNLOAD_GAP_SECONDS = 10.0  # gcsfs tries six times, and pauses for 36 s in all.


class _Patience:
    """Times the silence of one store over all requests, since many wait in line for one another."""

    def __init__(self) -> None:
        self._silent_since: float | None = None

    async def answer_to(self, request: Coroutine[object, object, object]) -> object:
        started, task = time.monotonic(), asyncio.ensure_future(request)
        self._silent_since = self._silent_since or started
        try:
            while not (await asyncio.wait([task], timeout=_LEAST_SECONDS / 5))[0]:
                now = time.monotonic()
                self._silent_since = self._silent_since or now
                if now > max(self._silent_since + SILENCE_SECONDS, started + _LEAST_SECONDS):
                    raise ConnectionError(0, f"no answer for {now - self._silent_since:.0f} s")
        finally:
            task.cancel()
        self._silent_since = None
        return task.result()


class _Patient:
    @functools.cached_property
    def patience(self) -> _Patience:
        return _Patience()


@functools.cache
def _s3_class() -> type["AbstractFileSystem"]:
    import fsspec.asyn

    class S3(_Patient, fsspec.get_filesystem_class("s3")):  # type: ignore[misc]
        async def _call_s3(self, *args: object, **kwargs: object) -> object:
            return await self.patience.answer_to(super()._call_s3(*args, **kwargs))

        call_s3 = fsspec.asyn.sync_wrapper(_call_s3)

    return S3


@functools.cache
def _gcs_class() -> type["AbstractFileSystem"]:
    import fsspec

    class Gcs(_Patient, fsspec.get_filesystem_class("gs")):  # type: ignore[misc]
        async def _request(self, method: str, path: str, *args: object, **kwargs: object) -> object:
            request = super()._request(method, path, *args, **kwargs)
            # A large download may rightly take long, so only the gaps in it are timed.
            return await (request if "alt=media" in path else self.patience.answer_to(request))

    return Gcs


def client_for(scheme: str) -> "AbstractFileSystem":
    """Listings are not cached, since other processes write to the same folders."""
    if scheme == "s3":
        # Or s3fs would ask for an object's size before each read, to see whether to divide it.
        return _s3_class()(use_listings_cache=False, max_concurrency=1)
    import aiohttp
    import fsspec.config

    gaps = aiohttp.ClientTimeout(sock_connect=_LEAST_SECONDS, sock_read=_DOWNLOAD_GAP_SECONDS)
    settings = fsspec.config.apply_config(_gcs_class(), {"use_listings_cache": False})
    return _gcs_class()(**{"requests_timeout": gaps} | settings)
