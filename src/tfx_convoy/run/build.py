"""Records what a module has taken from outside its code, so that a change there is noticed."""

import secrets
from collections.abc import Iterable
from typing import Self

from tfx_convoy.documents import Document
from tfx_convoy.storage.marks import content_marks


class Build(Document):
    salt: str
    """The marks are salted, since a file may hold a secret."""
    files: dict[str, str]
    """It has a mark of the content of each local file that the module has read."""
    digests: dict[str, str]
    """They are those of the parts of a model_fn's model, as it was before the first step."""

    @classmethod
    def of(cls, paths: Iterable[str], digests: dict[str, str]) -> Self:
        salt = secrets.token_hex(16)
        return cls(salt=salt, files=content_marks(sorted(paths), salt), digests=digests)

    def changed_files(self) -> list[str]:
        """One that is gone does not count, since it may be on the nodes alone."""
        now = content_marks(sorted(self.files), self.salt)
        return [path for path, mark in now.items() if mark != self.files[path]]
