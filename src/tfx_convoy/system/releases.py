"""Refuses a release of Keras or TensorFlow whose private parts the workers do not know."""

from importlib import metadata

from packaging.requirements import Requirement

from tfx_convoy.errors import InputError

_LIBRARIES = ("keras", "tensorflow")


def require_supported_releases() -> None:
    """Installing another package can replace them, and pip then only warns."""
    own = _installed("tfx-convoy")
    for needed in map(Requirement, own.requires or () if own else ()):
        found = _installed(needed.name) if needed.name in _LIBRARIES else None
        if found and not needed.specifier.contains(found.version, prereleases=True):
            raise InputError(
                f"{needed.name} {found.version} is installed, which tfx-convoy does not support; "
                f"run pip install '{needed}'"
            )


def _installed(name: str) -> metadata.Distribution | None:
    """A checkout on the path has no record, nor has a build under a name like tensorflow-cpu."""
    return next(iter(metadata.distributions(name=name)), None)
