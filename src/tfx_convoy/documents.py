"""Base classes for validated settings and for the JSON documents that a run stores."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pydantic

from tfx_convoy.errors import InputError

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

Migration = Callable[[dict[str, Any]], dict[str, Any]]
"""It turns a document's JSON into that of its next format version."""


class Record(pydantic.BaseModel):
    # Validators are built on first use, which keeps the CLI's start-up short.
    model_config = pydantic.ConfigDict(extra="forbid", defer_build=True)

    @classmethod
    def build_all(cls) -> None:
        """Build the validators of this class and all below it, for a process that is to fork."""
        cls.model_rebuild()
        for kind in cls.__subclasses__():
            kind.build_all()


class Settings(Record):
    """Values that a user gives. A wrong one raises `InputError`."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)

    def __init__(self, **values: object) -> None:
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            problems = "; ".join(self._describe(problem) for problem in error.errors())
            raise InputError(problems) from None

    @classmethod
    def _describe(cls, problem: "ErrorDetails") -> str:
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            return f"{cls.__name__} has no setting {name}; it has {', '.join(cls.model_fields)}"
        if problem["type"] == "missing":
            return f"{name} is required"
        return f"{name} is {problem['input']!r}: {problem['msg'].replace('Input', 'it', 1)}"


class NewerFormatError(InputError):
    """A document was written by a later release."""


def unchanged(fields: dict[str, Any]) -> dict[str, Any]:
    """Migrate to a version that only adds fields with defaults, or bars older readers."""
    return fields


class Document(Record):
    """A stored JSON file. Each kind has a format version of its own.

    To change a kind's fields or their meaning, append a migration, which raises its version.
    """

    migrations: ClassVar[tuple[Migration, ...]] = ()
    """They lead from version 1 to 2, from 2 to 3, and so on."""

    format_version: int = 1

    @classmethod
    def newest_version(cls) -> int:
        return len(cls.migrations) + 1

    @pydantic.model_validator(mode="before")
    @classmethod
    def _migrate(cls, fields: Any) -> Any:
        """Migrate here, so that it also happens to a document inside another."""
        if not isinstance(fields, dict):
            return fields
        version = fields.get("format_version", cls.newest_version())
        cls._check_version(version, f"a stored {cls.__name__}")
        for migrate in cls.migrations[version - 1 :]:
            try:
                fields = migrate(fields)
            except (LookupError, TypeError) as error:
                raise ValueError(f"it is no document of version {version}: {error!r}") from None
        return fields | {"format_version": cls.newest_version()}

    @classmethod
    def _check_version(cls, version: object, source: str) -> None:
        if not isinstance(version, int) or version < 1:
            raise ValueError("it has no format version")
        if version > cls.newest_version():
            raise NewerFormatError(
                f"{source} has format version {version}, and this release reads up to "
                f"{cls.newest_version()}; upgrade tfx-convoy"
            )

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode()

    @classmethod
    def from_bytes(cls, data: bytes, source: str) -> Self:
        """Parse a document; damaged text raises ValueError."""
        fields = json.loads(data)
        version = fields.get("format_version") if isinstance(fields, dict) else None
        cls._check_version(version, source)
        return cls.model_validate(fields)
