"""Files on a local disk, `s3://` or `gs://`, and locks on them."""

from tfx_convoy.storage.store import (
    HIDDEN,
    DamagedFileError,
    DocumentT,
    MissingFileError,
    Store,
    absolute,
    file_digest,
    find_files,
    is_local,
    local_copy,
    open_input,
    reporting,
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
    "local_copy",
    "open_input",
    "reporting",
]
