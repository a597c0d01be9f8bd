"""Files on a local disk, `s3://` or `gs://`, and locks on them."""

from tfx_convoy.storage.failures import DamagedFileError, MissingFileError, outlasting, reporting
from tfx_convoy.storage.store import (
    HIDDEN,
    DocumentT,
    Store,
    absolute,
    file_digest,
    find_files,
    is_local,
    is_on_disk,
    local_copy,
    open_input,
)

__all__ = [
    "HIDDEN",
    "DamagedFileError",
    "DocumentT",
    "MissingFileError",
    "Store",
    "absolute",
    "file_digest",
    "find_files",
    "is_local",
    "is_on_disk",
    "local_copy",
    "open_input",
    "outlasting",
    "reporting",
]
