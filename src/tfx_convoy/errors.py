"""These failures are shown as a message, without a traceback."""

import importlib.util
from collections.abc import Iterable
from typing import ClassVar

_NAMES_SHOWN = 50


class ConvoyError(Exception):
    """The run failed. The message names the cause and, where there is one, the remedy."""

    exit_code: ClassVar[int] = 1


class InputError(ConvoyError):
    """The settings, the data or the model module are wrong, so a retry would not help."""

    exit_code = 2


class DivergedError(ConvoyError):
    """The loss, the gradients or the weights are no longer finite."""


class MismatchError(ConvoyError):
    """The workers' states differ, as after a fault in one's memory or processor."""

    def __init__(self, message: str, step: int) -> None:
        super().__init__(message)
        self.step = step


class StorageError(ConvoyError):
    """A file system or object store refused a request, perhaps only for now."""


class LastingStorageError(StorageError):
    """A refusal that a restart would not change, such as a full disk or a missing permission."""


class SupersededError(ConvoyError):
    """Another process has taken over the run directory."""


class NotBlessedError(ConvoyError):
    """Nothing failed, but Evaluator or the serving check refused the model."""

    exit_code = 3


class StoppedError(ConvoyError):
    """The run was asked to stop, and can be resumed."""

    exit_code = 75  # EX_TEMPFAIL


class RelaunchError(StoppedError):
    """A cluster's node must go, and the run goes on once the platform has started another."""

    exit_code = 143  # A TFJob replaces only those Pods that end above 127.


class OutageError(RelaunchError):
    """A cluster's node could not reach the store. Another may, but the platform should count it."""

    exit_code = 200


class UnsharedError(ConvoyError):
    """A cluster's node does not see the run directory, and so has no other way to tell."""

    exit_code = 66  # EX_NOINPUT


def error_named(name: str, message: str) -> ConvoyError:
    """Rebuild an error that crossed a process boundary as text."""
    known: list[type[ConvoyError]] = [InputError, DivergedError, SupersededError]
    known += [StorageError, LastingStorageError, OutageError]
    return {error.__name__: error for error in known}.get(name, ConvoyError)(message)


def listed(names: Iterable[str]) -> str:
    """Join them for a message."""
    ordered = sorted(names)
    more = f" and {len(ordered) - _NAMES_SHOWN} more" if len(ordered) > _NAMES_SHOWN else ""
    return (", ".join(ordered[:_NAMES_SHOWN]) or "nothing") + more


def graph_error_cause(message: str) -> str:
    """TensorFlow puts a stack of the op's creation before the cause, and node names after it."""
    return message.partition("\n\t [[")[0].strip().rpartition("\n")[2].strip()


def require_utf8(role: str, text: str) -> None:
    """Our documents are JSON, which cannot hold other bytes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        shown = text.encode(errors="surrogateescape").decode(errors="backslashreplace")
        raise InputError(f"{role} {shown} is not valid UTF-8; use a name that is") from None


def require_extra(extra: str, module: str, purpose: str) -> None:
    parts = module.split(".")  # Looking for a module imports its parents.
    names = (".".join(parts[: depth + 1]) for depth in range(len(parts)))
    if not all(map(importlib.util.find_spec, names)):
        raise InputError(f"{purpose} needs the [{extra}] extra: install tfx-convoy[{extra}]")
