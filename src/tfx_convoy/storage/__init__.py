"""Files on a local disk, `s3://` or `gs://`, and locks on them."""

from tfx_convoy.storage.failures import (
    DamagedFileError,
    MissingFileError,
    lack_of_space,
    outlasting,
    reporting,
)
from tfx_convoy.storage.files import (
    ByteRanges,
    absolute,
    file_digest,
    find_entries,
    find_files,
    is_local,
    is_on_disk,
    open_input,
    write_mark,
)
from tfx_convoy.storage.permissions import mode_for_copy
from tfx_convoy.storage.store import HIDDEN, DocumentT, Store, local_copy

__all__ = [
    "HIDDEN",
    "ByteRanges",
    "DamagedFileError",
    "DocumentT",
    "MissingFileError",
    "Store",
    "absolute",
    "file_digest",
    "find_entries",
    "find_files",
    "is_local",
    "is_on_disk",
    "lack_of_space",
    "local_copy",
    "mode_for_copy",
    "open_input",
    "outlasting",
    "reporting",
    "write_mark",
]
