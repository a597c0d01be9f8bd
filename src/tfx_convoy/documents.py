"""Base classes for validated settings and for the JSON documents that a run stores."""

import json
from typing import Any, Self

import pydantic

from tfx_convoy.errors import InputError

FORMAT_VERSION = 1


class Record(pydantic.BaseModel):
    # Validators are built on first use, which keeps the CLI's start-up short.
    model_config = pydantic.ConfigDict(extra="forbid", defer_build=True)


class Settings(Record):
    """Values that a user gives. A wrong one raises `InputError`."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            problems = "; ".join(self._describe(problem) for problem in error.errors())
            raise InputError(problems) from None

    @classmethod
    def _describe(cls, problem: Any) -> str:
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            return f"{cls.__name__} has no setting {name}; it has {', '.join(cls.model_fields)}"
        if problem["type"] == "missing":
            return f"{name} is required"
        return f"{name} is {problem['input']!r}: {problem['msg'].replace('Input', 'it', 1)}"


class NewerFormatError(InputError):
    """A document was written by a later release."""


class Document(Record):
    """A stored JSON file."""

    format_version: int = FORMAT_VERSION

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode()

    @classmethod
    def from_bytes(cls, data: bytes, source: str) -> Self:
        """Parse a document; damaged text raises ValueError."""
        fields = json.loads(data)
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if not isinstance(version, int):
            raise ValueError("it has no format version")
        if version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{source} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade tfx-convoy"
            )
        return cls.model_validate(fields)
