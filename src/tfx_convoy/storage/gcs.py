"""What Google Cloud Storage does otherwise than the other stores."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from tfx_convoy.errors import InputError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem


def check_not_zonal(fs: "AbstractFileSystem", path: str) -> None:
    bucket, kind = path.partition("/")[0], None
    with contextlib.suppress(Exception):  # Many accounts may write objects, and not ask this.
        kind = fs.call("GET", "b/{}", bucket, json_out=True)["locationType"]
    if kind == "zone":
        raise InputError(
            f"gs://{bucket} is a zonal bucket, which shows an object before it is whole; "
            "use a regional or multi-region bucket"
        )


def delete_empty_folders(fs: "AbstractFileSystem", path: str, guard: Callable[[], None]) -> None:
    """A hierarchical bucket keeps them, and TF Serving would take one for a version."""
    with contextlib.suppress(Exception):  # Nothing of ours reads an empty folder.
        found = fs.find(path, withdirs=True, detail=True)
        folders = {name for name, info in found.items() if info["type"] == "directory"}
        for name in sorted(folders, reverse=True):
            if "/" in name.strip("/"):  # It would otherwise be the bucket itself.
                guard()
                fs.rmdir(name)
