"""A temporary folder that goes when its owner does, even by SIGKILL."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

_JANITOR = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$1"'


class Scratch(NamedTuple):
    folder: str
    hold: int
    """It is a descriptor. After a kill, the folder stays until all who have it are gone."""


@contextlib.contextmanager
def scratch_folder() -> Iterator[Scratch]:
    with (
        tempfile.TemporaryDirectory(prefix="tfx-convoy-") as folder,
        subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, "tfx-convoy-janitor", folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # A kill of the owner's group then spares it.
        ) as janitor,
    ):
        assert janitor.stdin
        try:
            yield Scratch(folder, janitor.stdin.fileno())
        finally:
            janitor.kill()
